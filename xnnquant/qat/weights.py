"""Fake-quantize a weight as it will be deployed, while what is folded into it goes on as the model has it.

The deployed weight is D = f W + A, with a batch norm's factor f, say, and an adapter A. The call gets
W + (Q(D) - D) / f, so that the norm and the adapter complete it to Q(D), and all have the float model's gradients.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from xnnquant.graph.nodes import arguments, aten, calls, same_sizes, shape
from xnnquant.qat.calls import Call
from xnnquant.qat.formulas import Formula
from xnnquant.qat.sites import Run

_SWAPS = (aten.t.default, aten.transpose.int)  # each undoes itself
_RESHAPES = (aten.reshape.default, aten.alias.default, aten.unsqueeze.default, aten.squeeze.dim)

Undo = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Link:
    """One operator on the way from a call's weight to the deployed one."""

    target: Any
    rest: Formula  # its arguments after the first
    kwargs: dict[str, Any]

    @staticmethod
    def of(module: GraphModule, node: Node, model: nn.Module) -> "Link | None":
        """None for an operator whose effect on an error cannot be undone."""
        if calls(node, aten.mul.Tensor, aten.add.Tensor, aten.sub.Tensor):
            is_invertible = same_sizes(shape(node), shape(arguments(node)["self"]))
        else:
            is_invertible = calls(node, *_SWAPS, *_RESHAPES, aten.permute.default)
        return (
            Link(node.target, Formula(module, node.args[1:], model=model), dict(node.kwargs)) if is_invertible else None
        )

    def follow(self, weight: Tensor, run: Run) -> tuple[Tensor, Undo]:
        """The next form of the weight, and the way back for an error of that."""
        sizes = weight.shape
        if self.target == aten.mul.Tensor:  # a norm's statistics have moved by the time that checkpointing comes back
            factor = torch.as_tensor(run.notes.remember(lambda: self.rest([weight], run)[0].clone()))
            # A zero factor, as in a zero-initialized residual branch, leaves no error to undo.
            return weight * factor, lambda error: error * torch.where(factor.abs() > 1e-8, 1 / factor, 0)
        rest = self.rest([weight], run)
        result = self.target(weight, *rest, **self.kwargs)
        if self.target in _SWAPS:
            return result, lambda error: self.target(error, *rest)
        if self.target == aten.permute.default:
            return result, lambda error: error.movedim(tuple(range(len(sizes))), tuple(rest[0]))
        return result, lambda error: error.reshape(sizes)


@dataclass(frozen=True)
class RoundWeight:
    name: str
    links: tuple[Link, ...]

    def __call__(self, weight: Tensor, run: Run) -> Tensor:
        fake_quant = _reached(self.name, run)
        if not self.links:
            return fake_quant(weight, remember=run.notes.remember)
        deployed, ways_back = weight.detach().float(), []
        with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
            for link in self.links:
                deployed, undo = link.follow(deployed, run)
                ways_back.append(undo)
        error = fake_quant(deployed, remember=run.notes.remember) - deployed  # a learned scale has a gradient here
        for undo in reversed(ways_back):
            error = undo(error)
        return weight + error.to(weight.dtype)


@dataclass(frozen=True)
class RoundRows:
    """The body of a lookup. Each row has scales of its own, so the rest of a large table needs no work."""

    name: str

    def __call__(self, call: Call, run: Run) -> Tensor:
        given = (*call.args, *call.kwargs.values())
        indices = next(each for each in given if isinstance(each, Tensor) and not each.is_floating_point())
        return _reached(self.name, run).round_rows(call(), indices)


def _reached(name: str, run: Run) -> Any:
    fake_quant = run.fake_quants[name]
    if fake_quant.training or torch.is_grad_enabled():
        run.rounded_weights.add(name)
    return fake_quant
