"""The report: each layer's error, size and time."""
