"""One reshape in place of two. In the delegate each is an operator, and for a small tensor all operators cost alike.

Two in a row are the second alone. A reshape after a permute that only splits axes, or adds or drops sizes of one, can
be done before the permute, by the reshape that stands there.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule, Node, map_arg

from xnnquant.annotation.rewrites.movement import permutation
from xnnquant.graph import marks
from xnnquant.graph.editing import Builder, can_reshape_to, computed_calls, is_editable
from xnnquant.graph.marks import runs_half
from xnnquant.graph.nodes import (
    arguments,
    aten,
    calls,
    is_float32,
    is_tensor,
    operand,
    rank,
    same_sizes,
    shape,
    sole_user,
    value,
)
from xnnquant.graph.quantized import is_quantization

_MOST_AXES = 6  # of a tensor in the delegate


def merge_reshapes(module: GraphModule) -> None:
    for node in computed_calls(module, aten.reshape.default):
        if not is_float32(node) or not can_reshape_to(shape(node)) or _is_beside_int8(node):
            continue
        source = operand(node)
        if _goes_with(source, aten.reshape.default, node):
            _skip_first(node, source)
        elif _goes_with(source, aten.permute.default, node) and _goes_with(operand(source), aten.reshape.default, node):
            _reshape_before_permute(Builder(module, node), node, source)
    module.graph.eliminate_dead_code()


def flatten_before_tangled_reshapes(module: GraphModule) -> None:
    """Where a variable size is cut across axes, tracing turns a fixed size into a formula that holds only for some."""
    for node in filter(is_tensor, computed_calls(module, aten.reshape.default)):
        # A size that is read from another tensor may have been fixed later, as by a linear.
        pairs = zip(map_arg(arguments(node)["shape"], value), shape(node), strict=True)
        if any(str(wanted).isdigit() and not isinstance(traced, int) for wanted, traced in pairs):
            node.update_arg(0, Builder(module, node)(aten.reshape.default, operand(node), [-1]))


def _is_beside_int8(node: Node) -> bool:
    return any(is_quantization(each.target) for each in (operand(node), *node.users))


def _goes_with(source: Node, target: object, reshape: Node) -> bool:
    """Whether this is such a call, in the precision of `reshape`, and serves nothing else."""
    if not calls(source, target) or not sole_user(source) or not is_editable(source) or marks.is_constant(source):
        return False
    return runs_half(source) == runs_half(reshape) and not _is_beside_int8(source)


def _skip_first(second: Node, first: Node) -> None:
    """Two that cancel stay, since a guard writes them to end the channels-last layout."""
    if not same_sizes(shape(operand(first)), shape(second)):
        second.update_arg(0, operand(first))
        first.graph.erase_node(first)


def _reshape_before_permute(emit: Builder, reshape: Node, permute: Node) -> None:
    groups = _split_into(shape(permute), shape(reshape))
    if groups is None or not 1 < rank(reshape) <= _MOST_AXES:
        return
    order = permutation(permute)
    # The axes of the result, in the order that they have before the permute.
    before = [axis for dim in sorted(order) for axis in groups[order.index(dim)]]
    source, sizes = operand(operand(permute)), [shape(reshape)[axis] for axis in before]
    if same_sizes(shape(source), tuple(sizes)) or before == sorted(before):
        return
    split = emit.reshape(source, sizes)
    if marks.DECISION in operand(permute).meta:  # it takes the first reshape's place, and the permute the second's
        split.meta[marks.DECISION] = operand(permute).meta[marks.DECISION]
    emit.replace(emit.permute(split, [before.index(axis) for axis in range(len(before))]))


def _split_into(sizes: Sequence[Any], parts: Sequence[Any]) -> list[list[int]] | None:
    """For each of the sizes, the positions of the parts whose product it is. None if a part spans several."""
    groups: list[list[int]] = []
    position = 0
    for size in sizes:
        group: list[int] = []
        while str(math.prod(parts[each] for each in group)) != str(size):
            if position == len(parts):
                return None
            group.append(position)
            position += 1
        groups.append(group)
    if groups:
        groups[-1] += range(position, len(parts))  # sizes of one
    return groups or None
