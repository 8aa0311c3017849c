"""cond(p, f, g, x) = where(p, f(x), g(x)), which brings the layers of both branches into the main graph.

Our own lowering closes the branches again, so only one runs. ExecuTorch's partitioner never looks into a branch, so in
the plugin flow both do, and a cond is opened only where that is faster whichever branch is taken.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from xnnquant.annotation.rewrites.bodies import (
    BodyCopier,
    has_weights,
    items_of,
    private_body,
    replace_items,
    results_of,
)
from xnnquant.graph import attributes, marks
from xnnquant.graph.control_flow import COND, MAP, SCAN, enter_branch, join_branches
from xnnquant.graph.editing import Builder, editable_calls, is_editable
from xnnquant.graph.layers import CONV3D, CONVOLUTIONS, LINEAR, RECURRENT
from xnnquant.graph.nodes import (
    aten,
    calls,
    calls_to,
    example_shape,
    inputs_among,
    is_tensor,
    operand,
    operator_name,
    same_sizes,
    shape,
    value,
)

# Outside the delegate, one product takes at least as long as so many inside it.
_CONV_OUTSIDE = 64
_LINEAR_OUTSIDE = 4
_PRODUCTS_PER_ELEMENT = 32  # what any other operator counts as
# The position of the indices, which may be out of range where their branch is not taken.
_INDICES = {
    aten.embedding.default: 1,
    aten.index.Tensor: 1,
    aten.index_put.default: 1,
    aten.index_select.default: 2,
    aten.index_add.default: 2,
    aten.index_copy.default: 2,
    aten.gather.default: 2,
    aten.scatter.src: 2,
    aten.scatter.value: 2,
    aten.scatter_add.default: 2,
    aten.one_hot.default: 0,
}
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")


def open_branches(module: GraphModule) -> None:
    pending: list[tuple[Node, Node | None]] = [(node, None) for node in editable_calls(module, COND)]
    for cond, is_reached in pending:
        bodies = [private_body(module, operand(cond, position)) for position in (1, 2)]
        if has_weights(cond) and _can_open(cond, bodies) and _is_worth_opening(module, bodies):
            pending += _open(module, cond, bodies, is_reached)


def _can_open(cond: Node, bodies: Sequence[GraphModule]) -> bool:
    """Both branches must give results of the same sizes, and run on operands that are not meant for them."""
    pairs = zip(*map(results_of, bodies), strict=True)
    are_alike = all(is_tensor(one) and same_sizes(shape(one), shape(other)) for one, other in pairs)
    return is_editable(cond) and are_alike and not any(map(_may_fail, _all_calls(bodies)))


def _all_calls(bodies: Sequence[GraphModule]) -> list[Node]:
    graphs = [graph for body in bodies for graph in (body, *attributes.bodies(body))]
    return [node for graph in graphs for node in graph.graph.nodes if node.op == "call_function"]


def _may_fail(node: Node) -> bool:
    name = operator_name(node.target)
    if name in ("item", "local_scalar_dense", "assert_async") or (name.startswith("linalg_") and "norm" not in name):
        return True
    if not is_tensor(node):
        return False
    divides_integers = name in _DIVISIONS and is_tensor(node.args[1]) and not value(node).is_floating_point()
    has_sizes_of_inputs = any(has_free_unbacked_symbols(value(each)) for each in node.all_input_nodes)
    return divides_integers or (has_free_unbacked_symbols(value(node)) and not has_sizes_of_inputs)


def _is_worth_opening(module: GraphModule, bodies: Sequence[GraphModule]) -> bool:
    if not module.meta.get(marks.USER_LOWERS):
        return True
    everything = _all_calls(bodies)
    if any(calls(node, SCAN, MAP, *RECURRENT) for node in everything):  # their work depends on their steps
        return False
    return sum(_work(node, is_delegated=True) for node in everything) <= min(map(_least_work_outside, bodies))


def _least_work_outside(body: GraphModule) -> int:
    """On the cheapest way through it."""
    total = sum(_work(node, is_delegated=False) for node in body.graph.nodes if node.op == "call_function")
    for cond in calls_to(body, COND):
        total += min(_least_work_outside(attributes.fetch(body, operand(cond, side).target)) for side in (1, 2))
    return total


def _work(node: Node, *, is_delegated: bool) -> int:
    """In products inside the delegate."""
    if not is_tensor(node):
        return 0
    elements = math.prod(example_shape(node))
    if calls(node, *CONVOLUTIONS, *CONV3D):
        products = elements * math.prod(example_shape(operand(node, 1))[1:])
        return products if is_delegated else products * _CONV_OUTSIDE
    if calls(node, LINEAR, aten.matmul.default, aten.mm.default, aten.bmm.default):
        products = elements * example_shape(operand(node))[-1]
        return products if is_delegated else products * _LINEAR_OUTSIDE
    return elements * _PRODUCTS_PER_ELEMENT


def _open(
    module: GraphModule, cond: Node, bodies: Sequence[GraphModule], is_reached: Node | None
) -> list[tuple[Node, Node]]:
    """`is_reached` says whether the branch around this cond is taken. Returns the conds that were in its bodies."""
    emit = Builder(module, cond)
    is_true = _as_flag(emit, cond.args[0])
    operands: Any = cond.args[3]
    varying = list(dict.fromkeys(each for each in operands if is_tensor(each) and not marks.is_constant(each)))
    sides = []
    inner = []
    for body, is_taken in zip(bodies, (is_true, emit(aten.logical_not.default, is_true)), strict=True):
        if is_reached:
            is_taken = emit(aten.logical_and.default, is_reached, is_taken)
        fakes = [value(each) for each in (is_taken, *varying)]
        enter = emit.untraced(fakes, enter_branch, is_taken, varying)
        is_taken, *entered = items_of(emit, enter)
        inputs = dict(zip(varying, entered, strict=True))
        results = BodyCopier(emit, body).inline([inputs.get(each, each) for each in operands])
        sides.append([is_taken, *results])
        for node in _emitted_between(enter, cond):
            if node.target in _INDICES:
                _keep_indices_in_range(module, node, is_taken)
            elif node.target is COND:
                inner.append((node, is_taken))
    join = emit.untraced(value(cond), join_branches, *sides)
    replace_items(cond, items_of(emit, join))
    return inner


def _emitted_between(first: Node, last: Node) -> list[Node]:
    found = []
    node = first.next
    while node is not last:
        found.append(node)
        node = node.next
    return found


def _as_flag(emit: Builder, predicate: Any) -> Node:
    """A bool tensor without dimensions."""
    if not is_tensor(predicate):  # a comparison of sizes
        return emit(aten.scalar_tensor.default, predicate, dtype=torch.bool)
    if value(predicate).dtype != torch.bool:
        predicate = emit(aten.ne.Scalar, predicate, 0)
    return emit.reshape(predicate, [])


def _keep_indices_in_range(module: GraphModule, node: Node, is_taken: Node) -> None:
    emit = Builder(module, node)
    for indices in dict.fromkeys(inputs_among(node.args[_INDICES[node.target]])):
        if value(indices).dtype != torch.bool and not marks.is_constant(indices):
            node.replace_input_with(indices, emit(aten.mul.Tensor, indices, is_taken))


def select_by_where(module: GraphModule) -> None:
    """Write the open branches of a converted graph in plain operators. A `where` drops even a NaN of the other side."""
    for enter in calls_to(module, enter_branch):
        is_taken, operands = enter.args
        replace_items(enter, [is_taken, *operands])  # type: ignore[list-item, misc]
    for join in calls_to(module, join_branches):
        emit = Builder(module, join)
        sides: Any = join.args
        if_true, if_false = sides
        pairs = zip(value(join), if_true[1:], if_false[1:], strict=True)
        replace_items(join, [emit.untraced(fake, aten.where.self, if_true[0], *pair) for fake, *pair in pairs])
