"""Choose each static range among those of several estimators, by the noise that it sends to the output.

A tensor's own squared error is a poor guide: its rare large values may be what the next layers look for, or may not
matter at all. So each error is weighed by its gradient. The choices stay only if held-out samples bear them out.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from xnnquant.algorithms.technique import Request, Statistics
from xnnquant.calibration import gradients
from xnnquant.calibration.gains import Gain, decibels
from xnnquant.calibration.simulation import rounding_of
from xnnquant.capture.signature import Flat
from xnnquant.config.recovery import Recovery
from xnnquant.graph import marks
from xnnquant.graph.nodes import operand
from xnnquant.graph.torch_private import pytree
from xnnquant.observers.fake_quant import ActivationFakeQuant, PassThroughFakeQuant, fake_quant_at
from xnnquant.planning.decisions import decided_nodes
from xnnquant.rewrites.activations import clamp_bounds

_FEWEST_SAMPLES, _MOST_SAMPLES, _AMPLE_VALUES = 3, 8, 1 << 20  # each sample costs a backward pass
_TAILS = (1e-6, 1e-5, 1e-4, 1e-3)
_BINS = 1024
_CLIPPING_WEIGHT = 4.0  # clipping always errs the same way, so it adds up over neighbours where rounding cancels
_LEAST_GAIN_DB = 0.1
_FEW_VALUES = 4096


def wants(module: GraphModule, recovery: Recovery) -> list[Request]:
    return []


def apply(module: GraphModule, statistics: Statistics, recovery: Recovery) -> list[Gain]:
    schemes = [each.scheme for _, each in decided_nodes(module) if each.scheme and not each.scheme.is_dynamic]
    if (
        recovery.check_ranges is False
        or not statistics.held_out
        or any(s.inputs.method or s.outputs.method for s in schemes)
    ):
        return []  # a user who names an estimator gets that one
    if not (tensors := _open_ranges(module)):
        return []
    weighed = _weighed_histograms(module, tensors, statistics.samples[:_MOST_SAMPLES])
    before = {
        fake_quant: _with_headroom(fake_quant, tensor, weighed[tensor][2], statistics)
        for tensor, fake_quant in tensors.items()
    }
    after = {each: _best_range(each, before[each], *weighed[tensor][:2]) for tensor, each in tensors.items()}
    expected, noises = _run(module, statistics.held_out, rounds=False), []
    for ranges in (before, after):
        _set_ranges(ranges)
        actual = _run(module, statistics.held_out, rounds=True)
        noises.append(sum(_relative_noise(*pair) for pair in zip(expected, actual, strict=True)))
    if (gain := decibels(*noises)) > _LEAST_GAIN_DB:
        return [
            Gain(
                "ranges by their effect", f"{sum(not after[each].equal(before[each]) for each in after)} tensors", gain
            )
        ]
    _set_ranges(before)
    return []


def _open_ranges(module: GraphModule) -> dict[Node, ActivationFakeQuant]:
    """Those that are one tensor's alone."""
    found = {}
    for node in module.graph.find_nodes(op="call_module"):
        each = fake_quant_at(module, node)
        is_own = isinstance(each, ActivationFakeQuant) and not isinstance(each, PassThroughFakeQuant) and not each.peers
        if is_own and each.has_range and each.bounds.any() and not marks.is_constant(operand(node)):
            found[operand(node)] = each
    return found


def _weighed_histograms(
    module: GraphModule, tensors: dict[Node, ActivationFakeQuant], samples: Sequence[Flat]
) -> dict[Node, tuple[Tensor, Tensor, int]]:
    """For each tensor: some values, the squared gradients of the elements nearest to each, and its size."""
    generator, sizes = torch.Generator().manual_seed(0), {}
    spans = {
        tensor: (1.5 * each.bounds.clamp(torch.tensor([-torch.inf, 0]), torch.tensor([0, torch.inf]))).tolist()
        for tensor, each in tensors.items()
    }
    sums = {tensor: torch.zeros(_BINS, dtype=torch.float64) for tensor in tensors}
    for count, sample in enumerate(samples, 1):
        for tensor, (values, gradient) in gradients.backward(module, sample, tensors, generator).items():
            values = values.clamp(*clip) if (clip := tensors[tensor].clip) else values
            weights = gradient.square_().mul_(values != 0)  # no grid rounds a zero
            low, high = spans[tensor]
            sums[tensor] += torch.histogram(values.clamp(low, high), _BINS, range=(low, high), weight=weights).hist
            sizes[tensor] = values.numel()
        if count >= _FEWEST_SAMPLES and count * min(sizes.values()) >= _AMPLE_VALUES:
            break
    return {
        tensor: (low + (high - low) * (torch.arange(_BINS) + 0.5) / _BINS, sums[tensor], sizes[tensor])
        for tensor, (low, high) in spans.items()
    }


def _with_headroom(fake_quant: ActivationFakeQuant, tensor: Node, size: int, statistics: Statistics) -> Tensor:
    """The extreme of n values grows as the root of log n, so that of a few will soon be exceeded."""
    seen = max(size * len(statistics.samples), 8)
    if seen >= _FEW_VALUES:
        return fake_quant.own_range()
    wider = fake_quant.bounds * math.sqrt(math.log(4 * _FEW_VALUES) / math.log(seen))
    return wider.clamp(*clamp_bounds(tensor) or (-torch.inf, torch.inf)).clamp(
        *fake_quant.clip or (-torch.inf, torch.inf)
    )


def _best_range(fake_quant: ActivationFakeQuant, usual: Tensor, values: Tensor, weights: Tensor) -> Tensor:
    bounds, histogram = fake_quant.bounds, fake_quant.histogram
    if histogram is None or not histogram.counts.any() or histogram.counts.sum() < _FEW_VALUES:
        return usual  # an answer, whose extremes matter most, or too little to go by
    ends = torch.stack([usual, bounds, *(histogram.percentile_range(bounds, tail) for tail in _TAILS)])
    lows, highs = ends[:, 0].clamp(max=0), ends[:, 1].clamp(min=0)
    below, above = (
        (side.clamp(min=0).double().square() @ weights) for side in (lows[:, None] - values, values - highs[:, None])
    )
    steps, _ = fake_quant.grid.fit(lows[:, None], highs[None])
    best = int((_CLIPPING_WEIGHT * (below[:, None] + above[None]) + weights.sum() * steps.square() / 12).argmin())
    return torch.stack([lows[best // len(ends)], highs[best % len(ends)]])


def _set_ranges(ranges: dict[ActivationFakeQuant, Tensor]) -> None:
    for fake_quant, ends in ranges.items():
        fake_quant.histogram = None
        fake_quant.set_bounds(ends)


def _run(module: GraphModule, samples: Sequence[Flat], *, rounds: bool) -> list[Tensor]:
    """Each answer, over all samples."""
    roundings = {name: rounding_of(child) for name, child in module.named_children() if rounds}
    found: dict[Node, list[Tensor]] = {node: [] for node in gradients.answers(module)}

    class Rounder(Interpreter):
        def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
            return roundings[target](*args) if rounds else args[0]

        def run_node(self, node: Node) -> Any:
            result = super().run_node(node)
            if node in found:
                found[node].append(result.flatten())
            return result

    for sample in samples:
        Rounder(module).run(*pytree.tree_map_only(Tensor, Tensor.clone, sample), enable_io_processing=False)
    return [torch.cat(parts).nan_to_num(0, 0, 0) for parts in found.values()]


def _relative_noise(expected: Tensor, actual: Tensor) -> float:
    is_comparable = expected.shape == actual.shape and expected.any()
    return float((actual - expected).square().sum() / expected.square().sum()) if is_comparable else 0.0
