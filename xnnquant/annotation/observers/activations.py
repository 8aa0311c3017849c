"""The fake quantizers of activations: a static one finds a range, and a dynamic one leaves that to the runtime."""

import copy
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchao.quantization.pt2e import FakeQuantizeBase

from xnnquant.annotation.observers.base import NO_RANGE, FakeQuant, Remember, afresh, observing_part
from xnnquant.annotation.observers.histogram import Histogram
from xnnquant.config.grids import SMALLEST_SCALE, ActivationGrid, simulate_dynamic

WIDEST_CAT = 8  # times an operand's range, beyond which that operand has too few steps
MAY_KEEP_OWN_SCALE = "may_keep_own_scale"  # a buffer that only has to be there, so that checkpoints record it
_MOMENTUM = 0.01  # as in torchao's moving-average observers
_MOMENTUM_IF_HELD = 0.05  # a held range ignores small moves, so it can follow large ones faster


def _union(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first[0].minimum(second[0]), first[1].maximum(second[1])])


class ActivationFakeQuant(FakeQuant):
    """A static activation: it streams a range, and in QAT follows it with a moving average."""

    # The state is finite floats that start at zero, so an EMA of the `state_dict` averages only what was seen.
    weighted_bounds: Tensor
    seen: Tensor  # the weight of the above: 1 once there is data
    trained: Tensor  # 1 from the first training step
    agreed: Tensor  # the union over all ranks of a custom observer's range, or the range that training starts from
    slack: Tensor  # only if it is held: by what share of it batches may pass each end of that range

    def __init__(
        self,
        name: str,
        grid: ActivationGrid,
        method: str | nn.Module = "minmax",
        *,
        trains: bool = False,
        learns: bool = False,
        clip: tuple[float, float] | None = None,
    ) -> None:
        super().__init__(name, trains, () if learns else None)
        self.grid, self.clip = grid, clip
        self.quant_min, self.quant_max = grid.qmin, grid.qmax
        self.qscheme = torch.per_tensor_symmetric if grid.symmetric else torch.per_tensor_affine
        self.method = method if isinstance(method, str) else "custom"
        self.observer: Any = None if isinstance(method, str) else method
        self.histogram: Histogram | None = Histogram() if self.method in ("mse", "percentile") else None
        self.is_held = False
        self.extremes: Tensor | None = None  # those that it had seen when its range was fixed
        self.peers: list[ActivationFakeQuant] = []  # all that must end with one scale, such as a cat's inputs
        self.last_step: tuple[Tensor, Tensor] | None = None  # the bounds before this step, and its batch's
        self.register_buffer("weighted_bounds", torch.zeros(2))
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("trained", torch.zeros(()))
        self.register_buffer("agreed", torch.tensor(NO_RANGE))

    @property
    def bounds(self) -> Tensor:
        """The extremes seen, or their moving average."""
        return self.weighted_bounds / self.seen if self.has_data else self.agreed.new_tensor(NO_RANGE)

    def set_bounds(self, bounds: Tensor) -> None:
        is_empty = bounds[0] > bounds[1]
        self.weighted_bounds.copy_(bounds.where(~is_empty, 0))
        self.seen.copy_(~is_empty)

    def forget_range(self) -> None:
        """Start again without data. A user's own observer keeps what it has seen."""
        self.set_bounds(self.agreed.new_tensor(NO_RANGE))
        if self.histogram:
            self.histogram = Histogram()

    def fix_range(self, ends: Tensor) -> None:
        """Take this range in place of an estimate."""
        self.histogram = None
        self.observer = None
        if self.extremes is None:
            self.extremes = self.bounds
        self.set_bounds(ends)

    def take_range_of(self, other: "ActivationFakeQuant") -> None:
        """Go on from all that another one has seen of the same tensor."""
        self.set_bounds(other.bounds)
        self.histogram = copy.deepcopy(other.histogram)
        self.observer = copy.deepcopy(other.observer)
        self.extremes = other.extremes

    def hold(self) -> None:
        """Keep the range that training starts from, until the batches grow past it or shrink to under half of it."""
        self.is_held = True
        self.register_buffer("slack", torch.zeros_like(self.agreed))
        self.allow_own_scale(False)  # the start has been planned with data

    def allow_own_scale(self, is_allowed: bool) -> None:
        """Whether it and its peers give up their one scale while that is too coarse for it."""
        if is_allowed and not hasattr(self, MAY_KEEP_OWN_SCALE):
            self.register_buffer(MAY_KEEP_OWN_SCALE, torch.ones_like(self.seen))
        elif not is_allowed:
            self._buffers.pop(MAY_KEEP_OWN_SCALE, None)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        """Weights that were trained with one scale have adapted to it, so the checkpoint decides."""
        if f"{prefix}seen" in state_dict:
            self.allow_own_scale(prefix + MAY_KEEP_OWN_SCALE in state_dict)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def tolerate(self, extremes: Tensor) -> None:
        """The range clips such values on purpose, so they are no reason to widen it."""
        self.slack.copy_(self.slack.maximum((extremes / self.agreed - 1).nan_to_num(0, 0, 0)))

    @property
    def has_start(self) -> bool:
        return self.is_held and bool(self.agreed[0] <= self.agreed[1])

    def start_from(self, scale: float, zero_point: int) -> None:
        """Take the range that has this grid."""
        margins: dict[object, float] = {"ceil": 1 - 1e-5, "floor": 1 + 1e-5}  # so that it rounds to the same power
        step = scale * margins.get(self.grid.power_of_two, 1)
        self.set_bounds(self.agreed.new_tensor([(end - zero_point) * step for end in (self.quant_min, self.quant_max)]))
        self.agreed.copy_(self.bounds)
        self.trained.fill_(1)

    def forward(
        self, tensor: Tensor, remember: Remember = afresh, observes: bool = True, may_write: bool = False
    ) -> Tensor:
        if not tensor.numel():
            return tensor
        is_users = isinstance(self.observer, FakeQuantizeBase) and observing_part(self.observer) is self.observer
        if is_users and not self.is_held:
            self._widen(torch.stack(tensor.detach().float().aminmax()))
            return self.observer(tensor)  # the user's own fake quantizer
        estimates = remember(lambda: self._measure(tensor, observes))
        if not estimates:
            return tensor
        return self.grid.simulate(tensor.float(), *_learned_union(estimates), may_write=may_write).to(tensor.dtype)

    def _measure(self, tensor: Tensor, observes: bool) -> "dict[ActivationFakeQuant, Tensor]":
        """The ranges to round this tensor for, if it is to be rounded."""
        if observes and self.observer_enabled:
            if not self.training and tensor.grad_fn and self.has_start:  # a loop may train in eval mode
                batch = torch.stack(self._clipped(tensor.detach().float()).aminmax())
                tensor.register_hook(lambda _: self.track(self.bounds, batch))
            self._observe(tensor.detach().float())
        return self._shared_estimates() if self.fake_quant_enabled and self.has_range else {}

    def _observe(self, tensor: Tensor) -> None:
        in_training = self.trains and self.training
        if not in_training and self.trained:
            return
        tensor = self._clipped(tensor)
        batch = torch.stack([tensor.amin(), tensor.amax()])  # aminmax would copy a channels-last tensor
        if self.observer is not None and not self.is_held and batch.isfinite().all():
            observing_part(self.observer)(tensor)
            self.agreed.copy_(self.agreed.new_tensor(NO_RANGE))
        if not in_training:
            self._widen(batch)
            if self.histogram:
                self.histogram.add(tensor, float(batch.abs().max()))
            return
        if self.last_step:  # a second call within one step
            self.last_step = self.last_step[0], _union(self.last_step[1], batch)
        else:
            is_first = self.histogram and self.has_range and not self.trained
            self.last_step = self._estimate() if is_first else self.bounds, batch
        self.track(*self.last_step)
        self.trained.fill_(1)

    def _clipped(self, tensor: Tensor) -> Tensor:
        return tensor.clamp(*self.clip) if self.clip else tensor

    def _widen(self, batch: Tensor) -> None:
        self.set_bounds(_union(self.bounds, batch))

    def track(self, before: Tensor, batch: Tensor) -> None:
        """Move the range towards a batch's. An overflowed batch, as mixed precision makes, is skipped."""
        if self.is_held and before.equal(self.agreed):  # the first step
            self.tolerate(batch)
        moved = before.lerp(batch, _MOMENTUM_IF_HELD if self.is_held else _MOMENTUM)
        was_finite = before.abs() < math.inf
        self.set_bounds(moved.where(batch.abs() < math.inf, before).where(was_finite, batch))

    @property
    def has_data(self) -> bool:
        return float(self.seen) > 0

    @property
    def has_range(self) -> bool:
        return self.has_data and all(map(math.isfinite, self.weighted_bounds.tolist()))

    def _estimate(self) -> Tensor:
        if self.has_start:
            outwards = self.agreed.new_tensor([-1, 1])
            start, usual = self.agreed * outwards, self.bounds * outwards
            # Once outgrown, it catches up with the usual extremes, as in training without a start.
            grown = usual.minimum((usual / (1 + self.slack)).square() / start.clamp(min=SMALLEST_SCALE))
            return outwards * start.maximum(grown).minimum(2 * usual.clamp(min=0))
        if self.observer is not None and not self.is_held:
            if self.agreed[0] <= self.agreed[1]:
                return self.agreed.clone()
            scale, zero_point = self.observer.calculate_qparams()
            ends = self.bounds.new_tensor([self.grid.qmin, self.grid.qmax])
            return (ends - float(zero_point)) * float(scale)
        estimate = self._from_what_was_seen()
        return estimate if self.trains or self.trained else self._past_the_clip(estimate)

    def _past_the_clip(self, ends: Tensor) -> Tensor:
        """A whole zero point moves the grid by up to half a step. Were an end then short of the reader's limit, all the
        values that the reader cuts off would come out alike, and wrong.
        """
        if self.clip is None or not ends[0] < 0 < ends[1]:
            return ends
        limits = ends.new_tensor(self.clip)
        within = ends.clamp(*self.clip)
        step = (within[1] - within[0]) / max(self.grid.qmax - self.grid.qmin - 1, 1)
        return torch.where(within == limits, limits + ends.new_tensor([-0.5, 0.5]) * step, ends)

    def _from_what_was_seen(self) -> Tensor:
        if self.histogram is None or self.trained or not self.histogram.counts.any():
            return self.bounds
        if self.method == "percentile":
            return self.histogram.percentile_range(self.bounds)
        return self.histogram.least_error_range(self.bounds, self.grid)

    def own_range(self, learned: bool = True) -> Tensor:
        estimate = self._estimate()
        return estimate * self.learned_factor() if learned else estimate

    def _shared_estimates(self) -> "dict[ActivationFakeQuant, Tensor]":
        estimates = _estimates_of(self.peers)
        if not estimates or _are_too_different(estimates):
            return {self: self._estimate()}
        return estimates

    @property
    def has_left_its_peers(self) -> bool:
        """Whether each of them has a scale of its own for now."""
        is_allowed = any(hasattr(peer, MAY_KEEP_OWN_SCALE) for peer in self.peers)
        return is_allowed and _are_too_different(_estimates_of(self.peers))

    def shared_range(self) -> tuple[Tensor, Tensor]:
        return _learned_union(self._shared_estimates())

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        if not self.has_range:
            return super().calculate_qparams()
        scale, zero_point = self.grid.fit(*self.shared_range())
        return scale.detach().reshape(1), zero_point.int().reshape(1)


def _learned_union(estimates: dict[ActivationFakeQuant, Tensor]) -> tuple[Tensor, Tensor]:
    ranges = [found if each.log_gain is None else found * each.learned_factor() for each, found in estimates.items()]
    low, high = functools.reduce(_union, ranges)
    return low, high


def _estimates_of(fake_quants: Sequence[ActivationFakeQuant]) -> dict[ActivationFakeQuant, Tensor]:
    return {each: each._estimate() for each in fake_quants if each.has_range}


def _are_too_different(estimates: dict[ActivationFakeQuant, Tensor]) -> bool:
    at_stake = [ends for each, ends in estimates.items() if hasattr(each, MAY_KEEP_OWN_SCALE)]
    return span_ratio(map(span_of, estimates.values()), map(span_of, at_stake)) > WIDEST_CAT


def span_ratio(spans: Iterable[float], at_stake: Iterable[float]) -> float:
    """The widest span over the narrowest one at stake. One of zero has nothing to lose."""
    narrowest = min(filter(None, at_stake), default=None)
    return max(spans) / narrowest if narrowest else 1


def span_of(ends: Tensor) -> float:
    """The width of a range, with the zero that every grid holds."""
    low, high = ends.tolist()
    return max(high, 0) - min(low, 0)


def round_joined(tensor: Tensor, operands: Sequence[ActivationFakeQuant], remember: Remember) -> Tensor:
    """To the one scale of a float cat's result. While its operands share theirs, there is nothing to do."""

    def measure() -> dict[ActivationFakeQuant, Tensor]:
        is_needed = operands[0].has_left_its_peers and any(each.fake_quant_enabled for each in operands)
        return _estimates_of(operands) if is_needed else {}

    estimates = remember(measure)
    if not estimates or not tensor.numel():
        return tensor
    return operands[0].grid.simulate(tensor.float(), *_learned_union(estimates)).to(tensor.dtype)


class PassThroughFakeQuant(ActivationFakeQuant):
    """The result of moving int8 data, which keeps its input's scale and so needs no rounding.

    It records its extremes all the same, for the case that its input goes back to float.
    """

    # Only after a cat in QAT, whose operands may come to have scales of their own.
    operands: Sequence[ActivationFakeQuant] = ()
    is_read_as_int8 = False

    def __init__(self, name: str, grid: ActivationGrid, *, trains: bool = False) -> None:
        super().__init__(name, grid, trains=trains)
        self.disable_fake_quant()

    def cover(self, inputs: Sequence[ActivationFakeQuant]) -> None:
        """Take a range that holds all of theirs, since it records none in training."""
        if estimates := _estimates_of(inputs):
            self.set_bounds(torch.stack(_learned_union(estimates)).detach())

    def forward(
        self, tensor: Tensor, remember: Remember = afresh, observes: bool = True, may_write: bool = False
    ) -> Tensor:
        if self.observer_enabled and not self.trains and tensor.numel():
            self._observe(tensor.detach())
        return round_joined(tensor, self.operands, remember) if self.is_read_as_int8 else tensor


class DynamicFakeQuant(FakeQuant):
    """The input of a dynamic layer, whose range the runtime finds for each token, pixel or image."""

    is_dynamic = True

    def __init__(self, name: str, span: tuple[int, ...], *, trains: bool = False) -> None:
        super().__init__(name, trains)
        self.span = span

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "dims" in state:  # older pickles count the last dimensions
            state["span"] = tuple(range(-state.pop("dims"), 0))
        super().__setstate__(state)

    def forward(
        self, tensor: Tensor, remember: Remember = afresh, observes: bool = True, may_write: bool = False
    ) -> Tensor:
        if not self.fake_quant_enabled or not tensor.numel():
            return tensor
        return simulate_dynamic(tensor.float(), self.span).to(tensor.dtype)
