"""Branches and loops in the open form, where their layers are nodes of the main graph, and the engine sees them.

A branch is computed whether it is taken or not. If not, `IdleBranches` hides its values from every measurement:

    cond(p, f, g, x) = join_branches(f(enter_branch(p, x)), g(enter_branch(not p, x)))

A loop runs twice. `record_loop` runs it in float, and gathers each layer's inputs over all steps. The main graph
applies the layer to those at once. `replay_loop` runs the loop again, and adds to each layer's result what the main
graph's differs from the recorded one. In float that is nothing. Once the layer is quantized it is its error, which so
travels through the later steps much as it will in the program.

`runtime/bodies.py` closes both again, so a program takes one branch, and runs a loop once.
"""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.graph.nodes import calls_to, operand
from xnnquant.graph.quantized import is_quantization
from xnnquant.graph.torch_private import pytree

COND = torch.ops.higher_order.cond
SCAN = torch.ops.higher_order.scan
MAP = torch.ops.higher_order.map_impl


def enter_branch(is_taken: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
    """`is_taken`, and the operands. All that is computed from them belongs to the branch."""
    return [is_taken, *operands]


def join_branches(if_true: Sequence[Tensor], if_false: Sequence[Tensor]) -> list[Tensor]:
    """Each list has its branch's `is_taken`, and then its results."""
    return [torch.where(if_true[0], *pair) for pair in zip(if_true[1:], if_false[1:], strict=True)]


def record_loop(
    body: GraphModule, carries: Sequence[Tensor], sequences: Sequence[Tensor], others: Sequence[Any], layer_count: int
) -> list[Tensor]:
    """For each layer its inputs and then its results, with all steps joined along the first dimension.

    The body takes the carries, one step of each sequence, the others, and an error for each layer. It returns the next
    carries, its outputs, and each layer's input and result.
    """
    recorded = []
    for step in zip(*sequences, strict=True):
        results = body(*carries, *step, *others, *[0.0] * layer_count)
        carries = results[: len(carries)]
        recorded.append(results[len(results) - 2 * layer_count :])
    return [torch.cat(steps) for steps in zip(*recorded, strict=True)]


def replay_loop(
    body: GraphModule,
    carries: Sequence[Tensor],
    sequences: Sequence[Tensor],
    others: Sequence[Any],
    recorded: Sequence[Tensor],
    layer_results: Sequence[Tensor],
) -> list[Tensor]:
    """The last carries and the stacked outputs, as from a scan whose layers have given these results."""
    length = len(sequences[0])
    errors = [(given - exact).tensor_split(length) for given, exact in zip(layer_results, recorded[1::2], strict=True)]
    outputs = []
    for index, step in enumerate(zip(*sequences, strict=True)):
        results = body(*carries, *step, *others, *(error[index] for error in errors))
        carries = results[: len(carries)]
        outputs.append(results[len(carries) : len(results) - len(recorded)])
    return [*carries, *(torch.stack(steps) for steps in zip(*outputs, strict=True))]


OPEN_FORMS = (enter_branch, join_branches, record_loop, replay_loop)


def nodes_between(enter: Node, leave: Node) -> set[Node]:
    """An open body's nodes. Those that do not depend on its inputs are left out, and so are computed before it."""
    found = set()
    pending = list(enter.users)
    while pending:
        node = pending.pop()
        if node is not leave and node not in found:
            found.add(node)
            pending += node.users
    return found


def enters_of(join: Node) -> list[Node]:
    sides: Any = join.args
    return [operand(results[0]) for results in sides]


class IdleBranches:
    """Turns each value of a branch that is not taken into zeros, which widen no range and add to no error."""

    def __init__(self, module: GraphModule) -> None:
        self._enters: dict[Node, Node] = {}  # of each node's innermost branch
        self._idle: set[tuple[Hashable, Node]] = set()
        for join in reversed(calls_to(module, join_branches)):
            for enter in enters_of(join):
                self._enters.update(dict.fromkeys([enter, *nodes_between(enter, join)], enter))

    def shown(self, node: Node, result: Any, run: Hashable = None) -> Any:
        """What to go on with. It must see each node's result in turn. `run` tells interleaved runs apart."""
        if node.target is enter_branch and not result[0]:
            self._idle.add((run, node))
        if not self._idle or not self.is_idle(node, run):
            return result
        if node.target is operator.getitem or is_quantization(node.target):  # a scale must not be zero
            return result
        return pytree.tree_map_only(Tensor, torch.zeros_like, result)

    def is_idle(self, node: Node, run: Hashable = None) -> bool:
        return (run, self._enters.get(node)) in self._idle
