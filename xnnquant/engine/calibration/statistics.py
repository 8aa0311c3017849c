"""What the calibration sample shows about the channels of a graph's tensors."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.engine.calibration import runner
from xnnquant.engine.calibration.dataset import Sample
from xnnquant.graph import scratch

# How many positions of a tensor are sampled: at least _ROWS, and more where it has few channels. Both bound the time.
_ROWS = 512
_VALUES = 1 << 18
# The longest that a row counts as, in medians of the last rows. Without a limit, a 4-bit ViT-Tiny loses 0.2 dB.
_TIMES_TYPICAL = 6.0
_REMEMBERED = 256


class RowLimit:
    """Keeps a few huge tokens from deciding a statistic: a language model's first one, or a glitch in the data.

    A dynamic layer's relative error is the same at any size of a token. So such a token is shrunk, and not dropped.
    """

    def __init__(self) -> None:
        self._lengths = torch.zeros(0)

    def factors(self, rows: Tensor) -> Tensor:
        """For each row, what brings it down to the limit that these rows and the last ones set."""
        lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
        known = torch.cat([self._lengths.to(lengths), lengths[lengths > 0]])
        self._lengths = known[-_REMEMBERED:].clone()
        return (_TIMES_TYPICAL * known.median() / lengths).nan_to_num(1.0).clamp(max=1)


@dataclass(frozen=True)
class ChannelStatistics:
    """Kept for two halves of the sample, so that a choice made on one half can be tried on the other."""

    lows: Tensor  # [halves, channels]
    highs: Tensor
    rows: Tensor  # [positions, channels], drawn evenly from the sample
    halves: Tensor  # for each row, the half that it came from

    def rescaled(self, scale: Tensor | float, shift: Tensor | float = 0.0) -> "ChannelStatistics":
        lows, highs, rows = ((part - shift).div_(scale) for part in (self.lows, self.highs, self.rows))
        return ChannelStatistics(lows, highs, rows, self.halves)

    def crossed(self, half: int) -> "ChannelStatistics":
        """The extremes of one half with the rows of the other, which may exceed them as unseen data will."""
        unseen = self.halves != half
        if unseen.all() or not unseen.any():
            return self
        return ChannelStatistics(self.lows[half, None], self.highs[half, None], self.rows[unseen], self.halves[unseen])

    @property
    def low(self) -> Tensor:
        return self.lows.amin(0)

    @property
    def high(self) -> Tensor:
        return self.highs.amax(0)

    @property
    def magnitude(self) -> Tensor:
        return self.high.maximum(-self.low)

    @functools.cached_property
    def power(self) -> Tensor:
        return self.rows.square().mean(0)


class _Collector:
    def __init__(self, dim: int, sample_count: int, *, is_per_token: bool) -> None:
        self.limit = RowLimit() if is_per_token else None
        self.dim, self.sample_count, self.calls = dim, sample_count, 0
        self.extremes: dict[int, tuple[Tensor, Tensor]] = {}
        self.rows: list[tuple[int, Tensor]] = []

    def add(self, tensor: Tensor, generator: torch.Generator) -> None:
        columns = tensor.movedim(self.dim, -1).reshape(-1, tensor.shape[self.dim])
        columns = columns * self.limit.factors(columns) if self.limit else columns
        parts = columns.chunk(2) if self.sample_count == 1 else [columns]
        quota = -(-max(_ROWS, _VALUES // columns.shape[1]) // (self.sample_count * len(parts)))
        for part in parts:
            half, self.calls = self.calls % 2, self.calls + 1
            low, high = part.amin(0), part.amax(0)
            old_low, old_high = self.extremes.get(half, (low, high))
            self.extremes[half] = low.minimum(old_low), high.maximum(old_high)
            self.rows.append((half, part[torch.randperm(len(part), generator=generator)[:quota]]))

    def result(self) -> ChannelStatistics:
        lows, highs = (torch.stack(side) for side in zip(*self.extremes.values(), strict=True))
        halves = torch.cat([torch.full([len(rows)], half) for half, rows in self.rows])
        return ChannelStatistics(lows, highs, scratch.stored(torch.cat([rows for _, rows in self.rows])), halves)


class Request(NamedTuple):
    tensor: Node
    dim: int  # where its channels are
    is_per_token: bool = False  # each row is quantized on its own, so a huge one counts for no more


ByTensor = dict[tuple[str, int], ChannelStatistics]  # by the tensor's name and its channel dimension


def channel_statistics(graph: GraphModule, samples: Sequence[Sample], requests: Iterable[Request]) -> ByTensor:
    """From one pass over the samples. A tensor that was empty or not finite is left out."""
    collectors, generator = defaultdict[str, dict[int, _Collector]](dict), torch.Generator().manual_seed(0)
    for node, dim, is_per_token in sorted(requests, key=lambda request: not request.is_per_token):  # true extremes win
        collectors[node.name][dim] = _Collector(dim, len(samples), is_per_token=is_per_token)

    def visit(node: Node, tensor: Any) -> None:
        if tensor.numel():
            for collector in collectors[node.name].values():
                collector.add(tensor, generator)

    watched = {node for node in graph.graph.nodes if node.name in collectors}
    runner.run(graph, samples if collectors else (), visit, watched=watched)
    found = {(name, dim): each.result() for name, own in collectors.items() for dim, each in own.items() if each.rows}
    return {key: each for key, each in found.items() if each.magnitude.isfinite().all()}


def pooled(parts: Sequence[ChannelStatistics]) -> ChannelStatistics:
    """What one tensor would show that held the data of all these."""
    lows = torch.stack([part.lows.expand(2, -1) for part in parts]).amin(0)
    highs = torch.stack([part.highs.expand(2, -1) for part in parts]).amax(0)
    rows, halves = torch.cat([part.rows for part in parts]), torch.cat([part.halves for part in parts])
    return ChannelStatistics(lows, highs, rows, halves)
