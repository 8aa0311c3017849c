"""The trainable model, its traces and its checkpoints."""
