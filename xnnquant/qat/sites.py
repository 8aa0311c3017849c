"""What happens around one call of the model, so that it computes as the deployed program will.

The call is still the model's own, on other operands. It keeps its gradients, its hooks and its behaviour in training.
"""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from xnnquant.annotation.observers.activations import round_joined
from xnnquant.annotation.observers.fake_quant import Remember
from xnnquant.graph.nodes import aten
from xnnquant.qat.calls import NO_LAYER, TorchCall
from xnnquant.qat.torch_private import version_of

SWAPS = (aten.t.default, aten.transpose.int)  # each undoes itself
_FORGETFUL = ("relu", "hardtanh", "relu6", "add", "sub")  # whose gradients can do without their results

# For each tensor that a prepared model made, the last layer that it depends on, and the fake quantizers that it has
# passed since. This is kept beside the tensors, so that none carries it into a file.
ORIGINS, NO_ORIGIN = WeakIdKeyDictionary(), (NO_LAYER, frozenset[str]())


@dataclass
class Run:
    """What a site works with, for one call."""

    model: nn.Module
    fake_quants: Mapping[str, Any]
    rounded_weights: set[str]  # collects the names of those that training has reached
    observes: bool
    remember: Remember = lambda find: find()  # when checkpointing runs the call again, it finds the same state
    last_shared: list[Any] = field(default_factory=list)  # what `Shared` last rounded, when, and its result
    region: object = None  # a result is shared only within one checkpoint, and one mode of autograd
    overwritable: Tensor | None = None  # a result that nothing has read or kept yet

    def reach(self, name: str) -> Any:
        """The fake quantizer of a weight."""
        if (fake_quant := self.fake_quants[name]).training or torch.is_grad_enabled():
            self.rounded_weights.add(name)
        return fake_quant


Body = Callable[[TorchCall, Run], Any]
Step = Callable[[Tensor, Run], Tensor]


def take(steps: Sequence[Step], tensor: Tensor, run: Run) -> Tensor:
    for step in steps:
        tensor = step(tensor, run)
    return tensor


@dataclass(frozen=True)
class Round:
    name: str

    def __call__(self, tensor: Tensor, run: Run) -> Tensor:
        return run.fake_quants[self.name](tensor, run.remember, run.observes, tensor is run.overwritable)


@dataclass(frozen=True)
class RoundJoined:
    """Rounds a cat's operand to the scale of the result, if the operands have scales of their own."""

    names: tuple[str, ...]

    def __call__(self, tensor: Tensor, run: Run) -> Tensor:
        return round_joined(tensor, [run.fake_quants[name] for name in self.names], run.remember)


@dataclass(frozen=True)
class CatchUp(Round):
    """Rounds an operand as its producer would have, if it comes from elsewhere, as in a call of a submodule."""

    joined: RoundJoined | None = None  # if that producer is a cat

    def __call__(self, tensor: Tensor, run: Run) -> Tensor:
        if run.remember(lambda: self.name in ORIGINS.get(tensor, NO_ORIGIN)[1]):
            return tensor
        if self.joined and run.remember(lambda: run.fake_quants[self.name].has_left_its_peers):
            return self.joined(tensor, run)
        return super().__call__(tensor, run)


@dataclass(frozen=True)
class Shared(Round):
    """Steps that several calls take on one tensor, as attention's projections do. They keep one result."""

    steps: tuple[Step, ...]

    def __call__(self, tensor: Tensor, run: Run) -> Tensor:
        last, now = run.last_shared, (self.name, version := version_of(tensor), run.region)
        if not run.remember(lambda: bool(last) and last[0]() is tensor and version is not None and last[1] == now):
            last[:] = weakref.ref(tensor), now, take(self.steps, tensor, run)
        return last[2]


@dataclass(frozen=True, eq=False)
class Affine:
    factor: Tensor | None
    shift: Tensor | None = None

    def __call__(self, tensor: Tensor, run: Run) -> Tensor:
        if self.factor is not None:
            tensor = tensor * _shaped_for(tensor, self.factor)
        return tensor if self.shift is None else tensor + _shaped_for(tensor, self.shift)


def _shaped_for(tensor: Tensor, per_channel: Tensor) -> Tensor:
    """A 3-D conv is deployed as a 2-D one, so what was found for its channels lacks a dimension."""
    is_of_a_volume = tensor.dim() == 5 and per_channel.dim() >= 3
    return (per_channel.view(-1, 1, 1, 1) if is_of_a_volume else per_channel).to(tensor)


@dataclass(frozen=True)
class Link:
    """One operator on the way from a call's weight to the deployed one."""

    target: Any
    rest: Callable[[Sequence[Tensor], Run], Any]  # gives its arguments after the first
    kwargs: dict[str, Any]

    def follow(self, weight: Tensor, run: Run) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The next form of the weight, and the way back for an error of that."""
        sizes = weight.shape
        if self.target == aten.mul.Tensor:  # a norm's statistics have moved by the time that checkpointing comes back
            factor = torch.as_tensor(run.remember(lambda: self.rest([weight], run)[0].clone()))
            # A zero factor, as in a zero-initialized residual branch, leaves no error to undo.
            return weight * factor, lambda error: error * torch.where(factor.abs() > 1e-8, 1 / factor, 0)
        rest = self.rest([weight], run)
        result = self.target(weight, *rest, **self.kwargs)
        if self.target in SWAPS:
            return result, lambda error: self.target(error, *rest)
        if self.target == aten.permute.default:
            return result, lambda error: error.movedim(tuple(range(len(sizes))), tuple(rest[0]))
        return result, lambda error: error.reshape(sizes)


@dataclass(frozen=True)
class RoundWeight:
    """Rounds a weight as it will be deployed, while what is folded into it goes on as the model has it.

    The deployed weight is D = f W + A, with a batch norm's factor f, say, and an adapter A. The call gets
    W + (Q(D) - D) / f, so that the norm and the adapter complete it to Q(D), and all have the float model's gradients.
    """

    name: str
    links: tuple[Link, ...]

    def __call__(self, weight: Tensor, run: Run) -> Tensor:
        fake_quant = run.reach(self.name)
        if not self.links:
            return fake_quant(weight, remember=run.remember)
        deployed, ways_back = weight.detach().float(), []
        with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
            for link in self.links:
                deployed, undo = link.follow(deployed, run)
                ways_back.append(undo)
        error = fake_quant(deployed, remember=run.remember) - deployed  # a learned scale has a gradient here
        for undo in reversed(ways_back):
            error = undo(error)
        return weight + error.to(weight.dtype)


@dataclass(frozen=True)
class RoundRows:
    """The body of a lookup. Each row has scales of its own, so the rest of a large table needs no work."""

    name: str

    def __call__(self, call: TorchCall, run: Run) -> Tensor:
        given = (*call.args, *call.kwargs.values())
        indices = next(each for each in given if isinstance(each, Tensor) and not each.is_floating_point())
        return run.reach(self.name).round_rows(call(), indices)


@dataclass
class Site:
    operands: dict[int, tuple[Step, ...]] = field(default_factory=dict)  # by position
    results: tuple[Step, ...] = ()  # for the first, if there are several
    body: Body | None = None  # takes the place of a call that is rounded inside
    weight: tuple[int, tuple[int, ...]] | None = None  # its position and its sizes

    def fits(self, operands: Sequence[Tensor]) -> bool:
        return self.weight is None or [each.shape for each in operands[self.weight[0] :][:1]] == [self.weight[1]]

    def rounded_by(self, inherited: frozenset[str]) -> frozenset[str]:
        """The fake quantizers that the result has passed, given those that the operands had."""
        is_new = self.results or self.weight
        steps = self.results if is_new else [step for own in self.operands.values() for step in own]
        return frozenset(step.name for step in steps if isinstance(step, Round)).union(() if is_new else inherited)

    def __call__(self, call: TorchCall, run: Run) -> Any:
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

    def _compute(self, call: TorchCall, run: Run) -> Any:
        result = self.body(call, run) if self.body else call()
        if isinstance(result, Tensor) or not self.results:
            return take(self.results, result, run)
        return take(self.results, result[0], run), *result[1:]
