"""The trainable model, which rounds its own calls as the deployed graph will, and its checkpoints."""
