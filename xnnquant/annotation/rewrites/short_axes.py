"""Slices and cats along a short last axis, as in decoding boxes, with that axis first.

The delegate copies a piece row by row, and a row of one or two numbers costs as much as one of forty. Elementwise work
does not depend on the order of the axes. So with T moving the last axis to the front,

    cat(f(x[..., :2]), g(x[..., 2:]), dim=-1) = T^-1 cat(f((T x)[:2]), g((T x)[2:]), dim=0)

and each piece is one long copy. A region of such operators is transposed if that saves more than its transposes cost.
"""

import math

import torch
from torch.fx import GraphModule, Node, map_arg

from xnnquant.annotation.rewrites.movement import unify_movement
from xnnquant.graph import marks
from xnnquant.graph.editing import Builder, is_editable
from xnnquant.graph.layouts import maybe_nhwc
from xnnquant.graph.nodes import arguments, aten, calls, has_fixed_sizes, is_float32, rank, shape

# Instructions on a Cortex-A76, rounded from the prices of "copy" and "float32 transpose" in `planning/cost_table.py`.
_COPIED_ROW = 23
_TRANSPOSE_CALL = 2000
_TRANSPOSED_ROW = 16
_TRANSPOSED_ELEMENT = 2


def put_short_axes_first(module: GraphModule) -> None:
    regions = [region for region in _regions(module) if _copying_work(region) > _transposing_work(region)]
    for region in regions:
        _transpose(module, region)
    if regions:
        module.graph.eliminate_dead_code()
        unify_movement(module)  # which merges these permutes with the model's own


def _regions(module: GraphModule) -> list[list[Node]]:
    """The slices and cats along a last axis, with the elementwise operators after them, in connected groups."""
    feature_maps = maybe_nhwc(module)  # in the delegate, another axis of these is last
    members: set[Node] = set()
    for node in module.graph.nodes:
        if node in feature_maps or not _can_be_transposed(node):
            continue
        is_elementwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        continues = is_elementwise and any(
            each in members and rank(each) == rank(node) for each in node.all_input_nodes
        )
        if continues or _cuts_last_axis(node):
            members.add(node)
    regions = []
    for node in module.graph.nodes:
        if node in members:
            regions.append(_take_region(node, members))
    return regions


def _can_be_transposed(node: Node) -> bool:
    tensors = (node, *node.all_input_nodes)
    if node.op != "call_function" or not all(is_float32(each) and has_fixed_sizes(each) for each in tensors):
        return False
    return rank(node) > 1 and is_editable(node) and marks.is_pure(node) and not marks.is_constant(node)


def _cuts_last_axis(node: Node) -> bool:
    if not calls(node, aten.slice.Tensor, aten.cat.default):
        return False
    given = arguments(node)
    return given["dim"] in (-1, rank(node) - 1) and given.get("step", 1) == 1


def _take_region(start: Node, members: set[Node]) -> list[Node]:
    """Remove from the `members` all that are connected with `start`. Slices of one tensor share its transpose."""
    region = [start]
    members.remove(start)
    for node in region:
        siblings = [user for source in node.all_input_nodes if not marks.is_constant(source) for user in source.users]
        for neighbour in (*node.all_input_nodes, *node.users, *siblings):
            if neighbour in members:
                members.remove(neighbour)
                region.append(neighbour)
    return sorted(region)


def _rows(node: Node) -> int:
    return math.prod(shape(node)[:-1])


def _copying_work(region: list[Node]) -> int:
    cuts = filter(_cuts_last_axis, region)
    return sum(_COPIED_ROW * _rows(node) * len(arguments(node).get("tensors", [node])) for node in cuts)


def _transposing_work(region: list[Node]) -> int:
    inside = set(region)
    entries = {source for node in region for source in node.all_input_nodes if source not in inside}
    exits = {node for node in region if not inside.issuperset(node.users)}
    work = 0
    for tensor in entries | exits:
        width = shape(tensor)[-1] if rank(tensor) else 1
        if width > 1 and not marks.is_constant(tensor):
            work += _TRANSPOSE_CALL + _rows(tensor) * (_TRANSPOSED_ROW + _TRANSPOSED_ELEMENT * width)
    return work


def _transpose(module: GraphModule, region: list[Node]) -> None:
    transposed: dict[tuple[Node, int], Node] = {}  # by the rank of its readers too, who may broadcast it
    for node in region:
        emit, dimensions = Builder(module, node), rank(node)
        for source in node.all_input_nodes:
            if (source, dimensions) not in transposed:
                padded = emit.reshape(source, [1] * (dimensions - rank(source)) + list(shape(source)))
                transposed[source, dimensions] = emit.permute(padded, [dimensions - 1, *range(dimensions - 1)])
        result = _with_last_axis_first(
            emit, node, {each: transposed[each, dimensions] for each in node.all_input_nodes}
        )
        restored = emit.permute(result, [*range(1, dimensions), 0])
        emit.replace(restored)
        transposed[restored, dimensions] = result


def _with_last_axis_first(emit: Builder, node: Node, sources: dict[Node, Node]) -> Node:
    if _cuts_last_axis(node):
        return emit(node.target, *map_arg(list((arguments(node) | {"dim": 0}).values()), sources.__getitem__))
    return emit(node.target, *map_arg(node.args, sources.__getitem__), **map_arg(node.kwargs, sources.__getitem__))
