"""A histogram of fixed size over a stream of tensors, and the ranges that can be read from it."""

import math

import torch
from torch import Tensor, nn

from xnnquant.config.grids import ActivationGrid

BINS = 4096
_TAIL = 1e-4  # what the percentile method clips at each end
_CANDIDATES = 40


class Histogram(nn.Module):
    """Equal bins over [-limit, limit].

    The limit is a power of two, so widening merges whole bins. The counts therefore do not depend
    on the order of the samples, and those of several ranks add up.
    """

    counts: Tensor
    limit: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("counts", torch.zeros(BINS, dtype=torch.int64))
        self.register_buffer("limit", torch.zeros(()))

    def add(self, tensor: Tensor, magnitude: float) -> None:
        if not 1e-30 < magnitude < 1e37:  # zeros need no range, and infinities have none
            return
        self.widen(2.0 ** math.frexp(magnitude)[1])
        # As torch.histc, in a quarter of its time.
        places = tensor.mul(BINS / 2 / float(self.limit)).floor_().to(torch.int16).add_(BINS // 2)
        in_memory_order = places.permute(places.dim_order()).flatten()
        self.counts += in_memory_order.bincount(minlength=BINS)

    def widen(self, limit: float) -> None:
        if limit <= self.limit:
            return
        if self.limit > 0:
            merged = int(min(limit / float(self.limit), BINS // 2))
            narrow = self.counts.view(-1, merged).sum(1)
            start = (BINS - len(narrow)) // 2
            self.counts.zero_()[start : start + len(narrow)] = narrow
        self.limit.fill_(limit)

    def _edges(self) -> Tensor:
        return torch.linspace(-1, 1, BINS + 1, dtype=torch.float64, device=self.limit.device) * self.limit

    def percentile_range(self, bounds: Tensor, tail: float = _TAIL) -> Tensor:
        cumulative = self.counts.cumsum(0).double() / self.counts.sum()
        first, last = torch.searchsorted(cumulative, cumulative.new_tensor([tail, 1 - tail]))
        estimate = self._edges()[torch.stack([first, last + 1])].float().clamp(bounds[0], bounds[1])
        # In a tensor that is nearly all zeros, the tail is the signal.
        return estimate if estimate.abs().max() > 4 * self.limit / BINS else bounds

    def least_error_range(self, bounds: Tensor, grid: ActivationGrid) -> Tensor:
        """The range with the least sum of squared rounding and clipping errors, over all pairs of ends."""
        edges, counts = self._edges(), self.counts.double()
        counts[BINS // 2] = 0  # mostly exact zeros, which no grid rounds
        fractions = torch.logspace(0, -1.3, _CANDIDATES, dtype=torch.float64, device=edges.device)
        lows, highs = bounds[0].clamp(max=0) * fractions, bounds[1].clamp(min=0) * fractions
        filled = counts.nonzero()[:, 0]
        centres, counts = ((edges[filled] + edges[filled + 1]) / 2).clamp(bounds[0], bounds[1]), counts[filled]
        below = (lows[:, None] - centres).clamp(min=0).square() @ counts
        above = (centres - highs[:, None]).clamp(min=0).square() @ counts
        scale, _ = grid.fit(lows[:, None], highs[None, :])
        best = int((below[:, None] + above[None, :] + counts.sum() * scale.square() / 12).argmin())
        return torch.stack([lows[best // _CANDIDATES], highs[best % _CANDIDATES]]).float()
