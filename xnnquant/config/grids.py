"""The integer grids that XNNPACK computes on, and how a range or a weight is fitted to one."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from xnnquant.graph.quantized import dynamic_grids

Rounding = Literal["ceil", "nearest", "floor"]

# The product of two scales is a bias scale, which must still be a normal float32.
SMALLEST_SCALE = 2.0**-50
_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.72, 0.64, 0.55, 0.45)


class _StraightThrough(torch.autograd.Function):
    """It gets the value in a list, since a result that is one of its inputs could never be written to."""

    @staticmethod
    def forward(_: Any, smooth: Tensor, rounded: list[Tensor]) -> Tensor:
        return rounded[0].detach()

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def straight_through(smooth: Tensor, rounded: Tensor) -> Tensor:
    """The value of `rounded` with the gradient of `smooth`."""
    return _StraightThrough.apply(smooth, [rounded]) if smooth.requires_grad else rounded


def to_power_of_two(scale: Tensor, rounding: Rounding | None) -> Tensor:
    if rounding is None:
        return scale
    exponent = {"ceil": torch.ceil, "nearest": torch.round, "floor": torch.floor}[rounding](scale.double().log2())
    return straight_through(scale, exponent.exp2().to(scale.dtype))


def fake_quantize(tensor: Tensor, scale: Tensor, low: Tensor | int, high: Tensor | int) -> Tensor:
    """Round to multiples of `scale` within [low, high] steps, with gradients for both tensor and scale."""
    steps = tensor / scale
    steps = straight_through(steps, steps.round())
    return torch.where(steps < low, low, torch.where(steps > high, high, steps)) * scale


class _RoundOnCpu(torch.autograd.Function):
    """As torch's own operator, which is not vectorized there, and keeps a mask even where it clips nothing."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, scale: Tensor, low: float, high: float, in_place: bool) -> Tensor:
        if in_place:
            context.mark_dirty(tensor)
        steps = (tensor.mul_ if in_place else tensor.mul)(1 / scale).round_()
        least, most = map(float, steps.aminmax()) if context.needs_input_grad[0] else (low, high)
        context.save_for_backward(None if low <= least and most <= high else (steps >= low).logical_and_(steps <= high))
        return steps.clamp_(low, high).mul_(scale)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        (is_inside,) = context.saved_tensors
        return gradient if is_inside is None else gradient.where(is_inside, 0), None, None, None, None


@dataclass(frozen=True)
class ActivationGrid:
    qmin: int = -128
    qmax: int = 127
    symmetric: bool = False
    power_of_two: Rounding | None = None

    def fit(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and zero point that cover [low, high] and hold zero exactly."""
        low, high = low.clamp(max=0), high.clamp(min=0)
        if self.symmetric:
            scale = torch.maximum(low / self.qmin, high / self.qmax).clamp(min=SMALLEST_SCALE)
            zero_point = torch.zeros_like(scale)
        else:
            steps = self.qmax - self.qmin
            scale = (high / steps - low / steps).clamp(min=SMALLEST_SCALE)
            zero_point = (self.qmin - (low / scale).detach().round()).clamp(self.qmin, self.qmax)
        return to_power_of_two(scale, self.power_of_two), zero_point

    def simulate(self, tensor: Tensor, low: Tensor, high: Tensor, *, may_write: bool = False) -> Tensor:
        """With `may_write`, the result may be in `tensor`, or the caller may put it there."""
        scale, zero_point = self.fit(low, high)
        if scale.requires_grad or scale.dim():
            tensor = tensor.clone() if may_write else tensor  # the scale's gradient needs it as it is
            return fake_quantize(tensor, scale, self.qmin - zero_point, self.qmax - zero_point)
        if tensor.is_cpu:
            zero = float(zero_point)
            return _RoundOnCpu.apply(tensor, scale, self.qmin - zero, self.qmax - zero, may_write)
        return torch.fake_quantize_per_tensor_affine(tensor, scale, zero_point.int(), self.qmin, self.qmax)


def simulate_dynamic(tensor: Tensor, span: tuple[int, ...] = (-1,)) -> Tensor:
    """Quantize as the runtime does for a dynamic layer. Each range covers the dimensions in `span`."""
    plain = tensor.detach()
    scale, zero_point = dynamic_grids(plain, span, 0, 255, SMALLEST_SCALE)
    # In the converted graph's order of operations, since the rows of a 4-bit table are full of ties.
    steps = (plain * (1 / scale)).round_().clamp_(-zero_point, 255 - zero_point)
    return straight_through(tensor, steps.mul_(scale))


@dataclass(frozen=True)
class WeightGrid:
    """Symmetric, with one scale in all (`axis` is None), for each channel, or for each group of a row."""

    qmin: int = -127
    qmax: int = 127
    axis: int | None = 0
    group_size: int | None = None
    power_of_two: Rounding | None = None

    @property
    def bits(self) -> int:
        """XNNPACK packs exactly one range into 4 bits."""
        return 4 if (self.qmin, self.qmax) == (-8, 7) else 8

    def blocks(self, weight: Tensor) -> Tensor:
        """`weight` with one row for each scale."""
        if self.axis is None:
            return weight.reshape(1, -1)
        if self.group_size:
            return weight.reshape(-1, self.group_size)
        return weight.transpose(0, self.axis).flatten(1)

    def unblock(self, blocks: Tensor, like: Tensor) -> Tensor:
        if self.axis:
            return blocks.reshape(like.transpose(0, self.axis).shape).transpose(0, self.axis).contiguous()
        return blocks.reshape(like.shape)

    def covering_scale(self, weight: Tensor) -> Tensor:
        """For each block, the least scale that clips nothing."""
        return self.scale_between(*self.bounds(weight))

    def least_error_scale(self, weight: Tensor, importance: Tensor | None = None) -> Tensor:
        """For each block, the scale with the least squared error, which may clip. `importance` weighs each element."""
        blocks, covering = self.blocks(weight), self.covering_scale(weight)
        weighing = None if importance is None else self.blocks(importance)
        best, least = covering, torch.full_like(covering, torch.inf)
        for shrink in _SHRINKS:
            step = (scale := self.deployable(covering * shrink))[:, None]
            errors = (blocks / step).round_().clamp_(self.qmin, self.qmax).mul_(step).sub_(blocks).square_()
            error = (errors if weighing is None else errors.mul_(weighing)).sum(1)
            best, least = torch.where(error < least, scale, best), least.minimum(error)
        return torch.where(least.isfinite(), best, self.deployable(covering))

    def bounds(self, weight: Tensor) -> Tensor:
        """The least values of the blocks, and the greatest."""
        blocks = self.blocks(weight.detach())
        return torch.stack([blocks.amin(1), blocks.amax(1)]).float()

    def scale_between(self, low: Tensor, high: Tensor) -> Tensor:
        scale = torch.maximum(low / self.qmin, high / self.qmax)
        # Any scale holds a block of zeros. Its neighbours' keeps the bias and the runtime's ratios in range.
        return torch.where(scale > 0, scale, scale.max())

    def follow(self, scale: Tensor, weight: Tensor) -> Tensor:
        """`scale` while it suits each block, so that its integers stay. Beyond that it moves with the block."""
        low, high = self.bounds(weight)
        needed = torch.maximum(low / self.qmin, high / self.qmax) / scale
        finer = needed.log2().ceil().exp2().where((needed > 0) & (needed < 1 / 4), 1)  # still has the old grid's points
        return scale * finer.maximum(needed - self.tolerated_excess)

    @property
    def tolerated_excess(self) -> float:
        """How far a block may outgrow its range, as a share of that, before `follow` widens it."""
        return 1 / 16 + 0.5 / self.qmax

    def deployable(self, scale: Tensor) -> Tensor:
        """The nearest scale that the program stores exactly. Group scales are bfloat16 there."""
        scale = to_power_of_two(scale.clamp(min=SMALLEST_SCALE), self.power_of_two)
        return straight_through(scale, scale.bfloat16().float()) if self.group_size else scale

    def quantize(self, weight: Tensor, scale: Tensor) -> Tensor:
        steps = (self.blocks(weight) / scale[:, None]).round_().clamp_(self.qmin, self.qmax)
        return self.unblock(steps.to(torch.int8), weight)

    def dequantize(self, data: Tensor, scale: Tensor) -> Tensor:
        return self.unblock(self.blocks(data).to(scale.dtype, copy=True).mul_(scale[:, None]), data)

    def simulate(self, weight: Tensor, scale: Tensor | None = None) -> Tensor:
        if scale is None:
            scale = self.deployable(self.covering_scale(weight))
        if scale.requires_grad:
            return self.unblock(fake_quantize(self.blocks(weight), scale[:, None], self.qmin, self.qmax), weight)
        steps = (self.blocks(weight.detach()) / scale[:, None]).round_().clamp_(self.qmin, self.qmax)
        return straight_through(weight, self.unblock(steps.mul_(scale[:, None]), weight))
