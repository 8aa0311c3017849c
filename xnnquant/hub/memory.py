"""Keeping the peak of memory down, between the stages of a large model's build."""

import gc

from xnnquant.graph import scratch


def give_back_memory() -> None:
    """What one stage has left in cycles, or has freed, goes back to the system before the next."""
    gc.collect()
    scratch.trim_heap()
