"""Making ranges agree across the ranks of `torch.distributed`, in a fixed number of collectives."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from xnnquant.errors import warn
from xnnquant.graph.torch_private import may_be_joining, running_ddp
from xnnquant.observers.points import NO_RANGE, ActivationPoint


def _union_over_ranks(ranges: list[Tensor], group: dist.ProcessGroup | None) -> Tensor:
    """Each [low, high] pair widened to cover every rank's. Negating the lows makes that one MAX."""
    signs = ranges[0].new_tensor([-1.0, 1.0])
    packed = (torch.stack(ranges) * signs).nan_to_num(math.inf, math.inf, -math.inf)
    dist.all_reduce(packed, dist.ReduceOp.MAX, group)
    return packed * signs


def _agree_on_custom_ranges(points: Sequence[ActivationPoint], group: dist.ProcessGroup | None) -> None:
    """The state of a user's observer is opaque, so the ranks take the union of their results."""
    if custom := [point for point in points if point.observer is not None]:
        ranges = [point.own_range(learned=False) if point.has_range else point.bounds for point in custom]
        for point, union in zip(custom, _union_over_ranks(ranges, group), strict=True):
            point.agreed.copy_(union)


def merge_statistics(points: Sequence[ActivationPoint]) -> None:
    """Leave each rank with what one process would have after seeing all the data."""
    if not points or not (dist.is_available() and dist.is_initialized()):
        return
    _agree_on_custom_ranges(points, None)
    for point, union in zip(points, _union_over_ranks([point.bounds for point in points], None), strict=True):
        point.set_bounds(union)
    if histograms := [point.histogram for point in points if point.histogram]:
        limits = torch.stack([histogram.limit for histogram in histograms])
        dist.all_reduce(limits, dist.ReduceOp.MAX)
        for histogram, limit in zip(histograms, limits.tolist(), strict=True):
            histogram.widen(limit)
        counts = torch.stack([histogram.counts for histogram in histograms])
        dist.all_reduce(counts)
        for histogram, total in zip(histograms, counts, strict=True):
            histogram.counts.copy_(total)


class StepReducer(nn.Module):
    """Ends a training forward under DistributedDataParallel by redoing each range update with the global batch."""

    _is_impure = True  # keeps FX from removing a call whose result nothing reads

    def __init__(self, points: list[ActivationPoint]) -> None:
        super().__init__()
        self.points = points

    def forward(self) -> None:
        ddp = running_ddp()
        steps = [point.last_step for point in self.points]
        for point in self.points:
            point.last_step = None
        # A forward without gradients may be an evaluation that the other ranks do not join.
        if ddp is None or not torch.is_grad_enabled() or not any(steps):
            return
        if may_be_joining(ddp):  # a rank that has run out of data would not take part
            warn(
                "Since DistributedDataParallel.join() allows no other collective, ranges follow one rank's data. "
                "Give every rank as many batches, as DistributedSampler does, and do without join()."
            )
            return
        nothing = self.points[0].bounds.new_tensor(NO_RANGE)
        batches = _union_over_ranks([step[1] if step else nothing for step in steps], ddp.process_group)
        for point, step, batch in zip(self.points, steps, batches, strict=True):
            if step:
                point.track(step[0], batch)
        _agree_on_custom_ranges(self.points, ddp.process_group)
