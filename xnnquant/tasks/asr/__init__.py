"""The parts of `tasks/speech.py`, for ExecuTorch's `AsrRunner`."""
