"""Causal language models: all that knows Hugging Face's conventions. transformers is imported on first use."""
