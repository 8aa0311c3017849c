"""What a detector does around its NMS, where the data decides how many rows there are.

x[mask] is x.index_select(0, mask.nonzero()), which takes one pass. The runtime's own kernel searches the mask again for
each element. And lowering fails on x[:k] if x may be shorter than k, so that is x[arange(min(n, k))].
"""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from xnnquant.graph import marks
from xnnquant.graph.editing import Builder, editable_calls, fake_mode
from xnnquant.graph.nodes import arguments, aten, is_tensor, least_of, operand, rank, shape, value
from xnnquant.runtime.suppression import is_suppression, most_read

_NO_END = 1 << 62  # export writes an open end as the largest int64


def simplify_selections(module: GraphModule) -> None:
    positions: dict[Node, Node] = {}  # of each mask, once, so that export still sees one count
    for node in filter(_masks_rows, editable_calls(module, aten.index.Tensor)):
        emit = Builder(module, node)
        (mask,) = arguments(node)["indices"]
        if mask not in positions:
            positions[mask] = _positions(emit, mask, shape(node)[0])
        if least_of(shape(mask)[0]) == 0:  # which index_select refuses
            node.update_arg(1, [positions[mask]])
        else:
            emit.replace(emit.untraced(value(node), aten.index_select.default, operand(node), 0, positions[mask]))
    for node in filter(_may_pass_an_end, editable_calls(module, aten.slice.Tensor)):
        _select_range(Builder(module, node), node)


def _masks_rows(node: Node) -> bool:
    mask, *others = arguments(node)["indices"]
    is_mask = is_tensor(mask) and value(mask).dtype == torch.bool and rank(mask) == 1
    return is_mask and not others and not marks.is_constant(mask) and rank(node) < 4  # which may be channels-last


def _positions(emit: Builder, mask: Node, count: Any) -> Node:
    with fake_mode(mask):
        column = torch.empty(count, 1, dtype=torch.int64, device=value(mask).device)
    return emit(aten.flatten.using_ints, emit.untraced(column, aten.nonzero.default, mask))


def _may_pass_an_end(node: Node) -> bool:
    given = arguments(node)
    length = shape(given["self"])[given["dim"]]
    ends = [given["start"] or 0, given["end"] or 0]
    if isinstance(length, int) or length.node.hint is not None or not all(isinstance(end, int) for end in ends):
        return False
    if given["step"] != 1 or (is_suppression(given["self"]) and most_read(given["self"])):
        return False
    return any(least_of(length) < abs(end) < _NO_END for end in ends)


def _select_range(emit: Builder, node: Node) -> None:
    given = arguments(node)
    length = emit(aten.sym_size.int, given["self"], given["dim"])

    def place(end: int) -> Node:
        if end < 0:
            return emit(torch.sym_max, emit(operator.add, length, end), 0)
        return emit(torch.sym_min, length, end) if end < _NO_END else length

    start = place(given["start"]) if given["start"] else 0
    end = length if given["end"] is None else place(given["end"])
    count = emit(torch.sym_max, emit(operator.sub, end, start), 0) if given["start"] else end
    positions = emit(aten.arange.default, count, device=value(node).device)
    if given["start"]:
        positions = emit(aten.add.Tensor, positions, start)
    emit.replace(emit(aten.index.Tensor, given["self"], [None] * (given["dim"] % rank(node)) + [positions]))
