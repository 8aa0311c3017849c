"""What the user asks for: presets, selectors and recipes."""
