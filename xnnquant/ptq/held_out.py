"""Which calibration samples are kept away from all fitting, to judge it."""

from collections.abc import Sequence

from torch import Tensor

from xnnquant.capture.signature import Flat

_ONE_IN, _MOST = 8, 8


def split(samples: Sequence[Flat]) -> tuple[list[Flat], list[Flat]]:
    """Those to fit to, and those held out. Ranges need the samples that hold an input's extremes."""
    needed = set()
    for leaves in zip(*samples, strict=True):
        if all(isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel() for leaf in leaves):
            lows, highs = zip(*(map(float, leaf.aminmax()) for leaf in leaves), strict=True)
            needed |= {lows.index(min(lows)), highs.index(max(highs))}
    spare = [index for index in range(1, len(samples)) if index not in needed]
    count = min(len(samples) // _ONE_IN, _MOST, len(spare))
    chosen = {spare[(2 * place + 1) * len(spare) // (2 * count)] for place in range(count)}
    return [each for index, each in enumerate(samples) if index not in chosen], [samples[i] for i in sorted(chosen)]
