"""The parts of `vision_language.py`: models that answer questions about pictures."""
