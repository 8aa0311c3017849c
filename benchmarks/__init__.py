"""Measurements of xnnquant on real models. See docs/benchmark.md."""
