"""Small helpers for exported FX graphs."""
