"""Rotary position embeddings in five operators in place of eight, for a model that takes one token at a time.

With the halves x = [a, b], cos = [c, d] and sin = [s, t] of the last axis,

    x cos + [-b, a] sin = a [c, t] + b [-s, d]

where a and b each multiply both halves of a table. All layers share those two tables, which also take up a factor that
follows, such as attention's scale. For one token, an operator costs more to start than to run.
"""

from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from xnnquant.graph import marks
from xnnquant.graph.constants import evaluate, is_constant_number
from xnnquant.graph.editing import Builder, can_reshape_to, computed_calls
from xnnquant.graph.marks import runs_half
from xnnquant.graph.nodes import arguments, aten, calls, is_float32, operand, rank, same_sizes, shape, sole_user

_MOST_AXES = 5  # the delegate takes six, and the halves need one


class _Rotation(NamedTuple):
    source: Node
    cos: Node
    sin: Node


def shorten_rotations(module: GraphModule) -> None:
    tables: dict[tuple[Node, Node, float], tuple[Node, Node]] = {}
    for total in computed_calls(module, aten.add.Tensor):
        rotation = _rotation_of(total)
        if rotation is None:
            continue
        last, factor = _with_its_factor(module, total)
        emit = Builder(module, total)
        key = rotation.cos, rotation.sin, factor
        if key not in tables:
            tables[key] = _tables(emit, rotation, factor)
        halves = _in_halves(emit, rotation.source)
        products = []
        for index, table in enumerate(tables[key]):
            half = emit(aten.slice_copy.Tensor, halves, rank(halves) - 2, index, index + 1)
            products.append(emit(aten.mul.Tensor, half, table))
        rotated = emit.reshape(emit(aten.add.Tensor, *products), shape(total))
        last.replace_all_uses_with(rotated)
    module.graph.eliminate_dead_code()


def _rotation_of(total: Node) -> _Rotation | None:
    if not all(_is_own(each, aten.mul.Tensor) for each in total.args) or total.kwargs or runs_half(total):
        return None
    source, cos = operand(total).args
    turned, sin = operand(total, 1).args
    if not (is_float32(source) and is_float32(cos) and is_float32(sin)) or not _is_turned(turned, source):
        return None
    if marks.is_constant(cos) or marks.is_constant(sin):  # the positions are fixed, so nothing is generated
        return None
    has_full_tables = same_sizes(shape(cos), shape(sin)) and same_sizes(shape(cos)[-1:], shape(source)[-1:])
    keeps_its_sizes = same_sizes(shape(total), shape(source)) and rank(source) <= _MOST_AXES
    if has_full_tables and keeps_its_sizes and can_reshape_to(shape(source)) and can_reshape_to(shape(cos)):
        return _Rotation(source, cos, sin)
    return None


def _is_own(node: object, target: object) -> bool:
    """Whether this is such a call in float32, which only one other reads."""
    return calls(node, target) and is_float32(node) and sole_user(node) is not None and not runs_half(node)


def _is_turned(node: object, source: Node) -> bool:
    """Whether this is [-b, a], for the halves of `source`."""
    if not isinstance(node, Node) or not _is_own(node, aten.cat.default):
        return False
    given = arguments(node)
    if len(given["tensors"]) != 2 or given["dim"] % rank(node) != rank(node) - 1:
        return False
    negated, first = given["tensors"]
    return _is_own(negated, aten.neg.default) and _is_half(first, source, 0) and _is_half(operand(negated), source, 1)


def _is_half(node: Node, source: Node, index: int) -> bool:
    if not calls(node, aten.slice.Tensor) or node.all_input_nodes != [source]:
        return False
    given, width = arguments(node), shape(source)[-1]
    if given["dim"] % rank(source) != rank(source) - 1 or not isinstance(width, int) or width % 2:
        return False
    taken = range(width)[given["start"] : given["end"] : given["step"]]
    return taken == range(index * width // 2, (index + 1) * width // 2)


def _with_its_factor(module: GraphModule, total: Node) -> tuple[Node, float]:
    """Its product with one constant number, if nothing else reads it, and that number."""
    product = sole_user(total)
    if not calls(product, aten.mul.Tensor) or runs_half(product) or not same_sizes(shape(product), shape(total)):
        return total, 1.0
    factor = product.args[1]
    if is_constant_number(factor):
        return product, float(evaluate(module, factor))
    return total, 1.0


def _tables(emit: Builder, rotation: _Rotation, factor: float) -> tuple[Node, Node]:
    cos, sin = _in_halves(emit, rotation.cos), _in_halves(emit, rotation.sin)

    def weighted(table: Node, first: float, second: float) -> Node:
        weights = factor * torch.tensor([first, second]).view(*[1] * (rank(table) - 2), 2, 1)
        return emit(aten.mul.Tensor, table, emit.constant(weights))

    for_the_first = emit(aten.add.Tensor, weighted(cos, 1, 0), weighted(sin, 0, 1))
    for_the_second = emit(aten.add.Tensor, weighted(sin, -1, 0), weighted(cos, 0, 1))
    return for_the_first, for_the_second


def _in_halves(emit: Builder, source: Node) -> Node:
    *others, width = shape(source)
    return emit.reshape(source, [*others, 2, width // 2])
