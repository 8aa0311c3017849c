"""Where pickles of earlier releases look for `Recovery`."""

from xnnquant.config.recovery import Recovery

__all__ = ["Recovery"]
