"""What happens around one call of the model, so that it computes as the deployed program will.

The call is still the model's own, on other operands. It keeps its gradients, its hooks and its behaviour in training.
"""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch.nn.functional as F
from torch import Tensor, nn

from xnnquant.qat.calls import Call
from xnnquant.qat.matching import origin_of
from xnnquant.qat.torch_private import version_of

T = TypeVar("T")
_FORGETFUL = ("relu", "hardtanh", "relu6", "add", "sub")  # whose gradients can do without their results


class Notes:
    """What one call found in state that changes. When checkpointing runs it again, it finds the same."""

    def __init__(self, values: list[Any] | None = None) -> None:
        self.values = [] if values is None else values
        self._earlier = None if values is None else iter(values)

    def remember(self, find: Callable[[], T]) -> T:
        if self._earlier is not None:
            return next(self._earlier)
        self.values.append(found := find())
        return found


@dataclass
class LastShared:
    """The tensor that was last rounded for several readers, such as the input of attention's projections."""

    source: Callable[[], Tensor | None] = lambda: None
    circumstances: object = None
    result: Any = None


@dataclass
class Run:
    """What a site works with, for one call."""

    model: nn.Module
    fake_quants: Mapping[str, Any]
    rounded_weights: set[str]  # collects the names of those that training has reached
    observes: bool
    notes: Notes = field(default_factory=Notes)
    shared: LastShared = field(default_factory=LastShared)
    overwritable: Tensor | None = None  # a result that nothing has read or kept yet
    region: object = None  # a result is shared only within one checkpoint, and one mode of autograd


Body = Callable[[Call, Run], Any]


class Step(Protocol):
    def __call__(self, tensor: Tensor, run: Run, /) -> Tensor: ...


@dataclass(frozen=True)
class Round:
    name: str

    def __call__(self, tensor: Tensor, run: Run) -> Tensor:
        return run.fake_quants[self.name](tensor, run.notes.remember, run.observes, tensor is run.overwritable)


class CatchUp(Round):
    """Rounds an operand as its producer would have, if it comes from elsewhere, as in a call of a submodule."""

    def __call__(self, tensor: Tensor, run: Run) -> Tensor:
        is_rounded = run.notes.remember(lambda: self.name in origin_of(tensor).rounded_by)
        return tensor if is_rounded else super().__call__(tensor, run)


@dataclass(frozen=True, eq=False)
class Affine:
    factor: Tensor | None
    shift: Tensor | None = None

    def __call__(self, tensor: Tensor, run: Run) -> Tensor:
        if self.factor is not None:
            tensor = tensor * self.factor.to(tensor)
        return tensor if self.shift is None else tensor + self.shift.to(tensor)


@dataclass(frozen=True)
class Shared:
    """Steps that several calls take on one tensor. They keep one result for the backward pass."""

    name: str
    steps: tuple[Step, ...]

    def __call__(self, tensor: Tensor, run: Run) -> Tensor:
        last, version = run.shared, version_of(tensor)
        now = self.name, version, run.region
        if not run.notes.remember(
            lambda: last.source() is tensor and version is not None and last.circumstances == now
        ):
            last.source, last.circumstances, last.result = weakref.ref(tensor), now, take(self.steps, tensor, run)
        return last.result


def take(steps: Sequence[Step], tensor: Tensor, run: Run) -> Tensor:
    for step in steps:
        tensor = step(tensor, run)
    return tensor


def names_of(steps: Sequence[Step]) -> frozenset[str]:
    return frozenset(step.name for step in steps if isinstance(step, Round | Shared))


@dataclass
class Site:
    operands: dict[int, tuple[Step, ...]] = field(default_factory=dict)  # by position
    results: tuple[Step, ...] = ()  # for the first, if there are several
    body: Body | None = None  # takes the place of a call that is rounded inside
    weight: tuple[int, tuple[int, ...]] | None = None  # its position and its sizes

    def fits(self, operands: Sequence[Tensor]) -> bool:
        return self.weight is None or [each.shape for each in operands[self.weight[0] :][:1]] == [self.weight[1]]

    def __call__(self, call: Call, run: Run) -> Any:
        given = call.operands()
        operands = [take(self.operands.get(position, ()), each, run) for position, each in enumerate(given)]
        if not call.is_in_place:
            return self._compute(call.with_operands(operands), run)
        if call.name in _FORGETFUL and operands[0] is given[0] and not self.body:
            # Autograd keeps a ReLU's result, and not that of the equal clamp.
            is_relu = call.name == "relu"
            run.overwritable = F.hardtanh_(given[0], 0, math.inf) if is_relu else call.with_operands(operands)()
            result, run.overwritable = take(self.results, given[0], run), None
            return result if result is given[0] else given[0].copy_(result)
        # Autograd may keep the call's operand or its result, so the write comes last.
        operands[0] = operands[0].clone()
        if "inplace" in call.kwargs:
            call = call._replace(kwargs=call.kwargs | {"inplace": False})
        return given[0].copy_(self._compute(call.with_operands(operands), run))

    def _compute(self, call: Call, run: Run) -> Any:
        result = self.body(call, run) if self.body else call()
        if isinstance(result, Tensor) or not self.results:
            return take(self.results, result, run)
        return take(self.results, result[0], run), *result[1:]
