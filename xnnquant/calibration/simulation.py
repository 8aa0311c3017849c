"""What a fake quantizer will do to its tensor in the program, for techniques that try things out before converting."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from xnnquant.observers.fake_quant import ActivationFakeQuant, DynamicFakeQuant, PassThroughFakeQuant, WeightFakeQuant
from xnnquant.observers.grids import ActivationGrid, simulate_dynamic

Rounding = Callable[[Tensor], Tensor]


def rounding_of(fake_quant: nn.Module) -> Rounding:
    """A static range is read once, now. Any other kind of module changes nothing."""
    if isinstance(fake_quant, WeightFakeQuant):
        return functools.partial(_rounded_weight, fake_quant)
    if isinstance(fake_quant, DynamicFakeQuant):
        return lambda tensor: simulate_dynamic(tensor, fake_quant.dims) if tensor.numel() else tensor
    is_static = isinstance(fake_quant, ActivationFakeQuant) and not isinstance(fake_quant, PassThroughFakeQuant)
    if isinstance(fake_quant, ActivationFakeQuant) and is_static and fake_quant.has_range:
        return static_rounding(fake_quant.grid, *fake_quant.shared_range())
    return lambda tensor: tensor


def static_rounding(grid: ActivationGrid, low: Tensor, high: Tensor) -> Rounding:
    step, zero_point = map(float, grid.fit(low, high))
    least, most = grid.qmin - zero_point, grid.qmax - zero_point
    return lambda tensor: torch.mul(tensor, 1 / step).round_().clamp_(least, most).mul_(step)


def _rounded_weight(fake_quant: WeightFakeQuant, weight: Tensor) -> Tensor:
    scale = fake_quant.scale_for(weight)
    return fake_quant.grid.dequantize(fake_quant.integers(weight, scale), scale)
