"""Choose each static range among those of several estimators, by the noise that it sends to the output.

A tensor's own squared error is a poor guide: its rare large values may be what the next layers look for, or may not
matter at all. So each error is weighed by its gradient.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.observers.fake_quant import ActivationFakeQuant
from xnnquant.annotation.planning.planner import runs_static
from xnnquant.engine.calibration.dataset import Sample
from xnnquant.engine.calibration.observing import FEW_VALUES, open_ranges
from xnnquant.engine.calibration.quantized_layers import quantized_layers
from xnnquant.engine.calibration.sensitivity import gradients

# These are rules of thumb. Each sample costs a backward pass.
_FEWEST_BACKWARD_PASSES = 3
_MOST_BACKWARD_PASSES = 8
_AMPLE_VALUES = 1 << 20  # about as many as it takes to see the smallest tail
_LEAST_STATIC_SHARE = 0.1  # of the layers. Whisper-tiny's encoder has 2 of 26, whose ranges gain nothing.
_TAILS = (1e-6, 1e-5, 1e-4, 1e-3)
_BINS = 1024  # four for each of int8's steps
_CLIPPING_WEIGHT = 4.0  # clipping always errs the same way, so it adds up over neighbours where rounding cancels


def is_worthwhile(observed: GraphModule) -> bool:
    """The backward passes cost as much for a static stem as for a model that is static throughout."""
    layers = quantized_layers(observed)
    return sum(runs_static(each.node) for each in layers) >= _LEAST_STATIC_SHARE * len(layers)


def apply(observed: GraphModule, samples: Sequence[Sample]) -> int:
    """Returns how many ranges have changed."""
    # An answer has no histogram, since its extremes matter most.
    tensors = {
        tensor: each
        for tensor, each in open_ranges(observed).items()
        if each.histogram and each.histogram.counts.sum() >= FEW_VALUES
    }
    changed = 0
    for tensor, weighed in _weighed_histograms(observed, tensors, samples[:_MOST_BACKWARD_PASSES]).items():
        usual = tensors[tensor].own_range()
        tensors[tensor].fix_range(best := _best_range(tensors[tensor], usual, *weighed))
        changed += not best.equal(usual)
    return changed


def _weighed_histograms(
    module: GraphModule, tensors: dict[Node, ActivationFakeQuant], samples: Sequence[Sample]
) -> dict[Node, tuple[Tensor, Tensor]]:
    """For each tensor: some values, and the squared gradients of the elements nearest to each."""
    spans = {
        tensor: (1.5 * each.bounds.clamp(torch.tensor([-torch.inf, 0]), torch.tensor([0, torch.inf]))).tolist()
        for tensor, each in tensors.items()
    }
    sums = {tensor: torch.zeros(_BINS, dtype=torch.float64) for tensor in tensors}
    for count, found in enumerate(gradients(module, samples if tensors else (), tensors), 1):
        for tensor, (values, gradient) in found.items():
            values = values.clamp(*clip) if (clip := tensors[tensor].clip) else values
            weights = gradient.square().mul_(values != 0)  # no grid rounds a zero
            low, high = spans[tensor]
            # As torch.histogram, which takes several times as long.
            places = values.sub(low).mul_(_BINS / (high - low)).nan_to_num_(0).clamp_(0, _BINS - 1).to(torch.int16)
            order = places.dim_order()
            sums[tensor] += places.permute(order).flatten().bincount(weights.permute(order).flatten(), _BINS)
        if count < _FEWEST_BACKWARD_PASSES:
            continue
        if count * min(values.numel() for values, _ in found.values()) >= _AMPLE_VALUES:
            break
    return {
        tensor: (low + (high - low) * (torch.arange(_BINS) + 0.5) / _BINS, sums[tensor])
        for tensor, (low, high) in spans.items()
    }


def _best_range(fake_quant: ActivationFakeQuant, usual: Tensor, values: Tensor, weights: Tensor) -> Tensor:
    bounds, histogram = fake_quant.bounds, fake_quant.histogram
    ends = torch.stack([usual, bounds, *(histogram.percentile_range(bounds, tail) for tail in _TAILS if histogram)])
    if fake_quant.clip:  # the values at a reader's limit have no gradient, and would get one in a narrower range
        ends = torch.where(bounds == bounds.new_tensor(fake_quant.clip), bounds, ends)
    lows, highs = ends[:, 0].clamp(max=0), ends[:, 1].clamp(min=0)
    below, above = (
        (side.clamp(min=0).double().square() @ weights) for side in (lows[:, None] - values, values - highs[:, None])
    )
    steps, _ = fake_quant.grid.fit(lows[:, None], highs[None])
    best = int((_CLIPPING_WEIGHT * (below[:, None] + above[None]) + weights.sum() * steps.square() / 12).argmin())
    return torch.stack([lows[best // len(ends)], highs[best % len(ends)]])
