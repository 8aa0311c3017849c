"""Calibration, and the order of the recovery steps around it."""
