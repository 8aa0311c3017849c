"""The own flow, from a model to a verified program."""
