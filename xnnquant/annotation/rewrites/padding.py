"""Reflected, replicated and circular padding, which the delegate lacks, as a cat of the tensor's own slices.

Along one axis, a reflection by 2 is cat(x[2], x[1], x, x[-2], x[-3]). The axes take turns, which fills the corners.
"""

import torch
from torch.fx import GraphModule, Node

from xnnquant.graph import marks
from xnnquant.graph.editing import Builder, editable_calls
from xnnquant.graph.nodes import arguments, aten, has_fixed_sizes, is_float32, operand, rank, shape, symbolic_count

_MODES = {
    **{getattr(aten, f"reflection_pad{axes}d").default: "reflect" for axes in (1, 2, 3)},
    **{getattr(aten, f"replication_pad{axes}d").default: "replicate" for axes in (1, 2, 3)},
}
_MOST_LINES = 32  # of a margin: each is an operator of its own, which takes time to lower and room in the file
_MOST_CAT_INPUTS = 5  # lowering joins more than these in steps, each of which copies all before it


def pads_to_cats(module: GraphModule) -> None:
    for node in editable_calls(module, aten.pad.default, *_MODES):
        given = arguments(node)
        mode = _MODES.get(node.target) or given["mode"]
        amounts = given["pad" if node.target == aten.pad.default else "padding"]
        if mode == "constant" or not is_float32(node) or marks.is_constant(node) or symbolic_count(amounts):
            continue
        if not any(amounts) or (mode == "circular" and min(amounts) < 0):
            continue
        emit = Builder(module, node)
        padded = operand(node)
        for index in range(len(amounts) // 2):
            padded = pad_axis(emit, padded, rank(node) - 1 - index, mode, *amounts[2 * index : 2 * index + 2])
        emit.replace(padded)


def pad_axis(emit: Builder, source: Node, dim: int, mode: str, before: int, after: int) -> Node:
    """A negative amount crops."""
    margins = [
        _margin(emit, source, dim, mode, before, at_end=False),
        _margin(emit, source, dim, mode, after, at_end=True),
    ]
    if sum(map(len, margins)) >= _MOST_CAT_INPUTS:
        # The delegate takes no cat of one tensor with itself.
        margins = [[emit(aten.cat.default, parts, dim)] if len(set(parts)) > 1 else parts for parts in margins]
    if before < 0 or after < 0:
        source = _cut(emit, source, dim, max(-before, 0), min(after, 0) or None)
    parts = [*margins[0], source, *margins[1]]
    return emit(aten.cat.default, parts, dim) if len(parts) > 1 else source


def _margin(emit: Builder, source: Node, dim: int, mode: str, amount: int, *, at_end: bool) -> list[Node]:
    """Lines at the end are counted from there, which suits a variable size."""
    if amount <= 0:
        return []
    if mode == "circular":
        return [_cut(emit, source, dim, 0, amount) if at_end else _cut(emit, source, dim, -amount, None)]
    if mode == "replicate":
        lines = [-1 if at_end else 0] * amount
    else:
        lines = list(range(-2, -2 - amount, -1) if at_end else range(amount, 0, -1))

    # The slices of a variable size leave the delegate anyway.
    if amount > (_MOST_LINES if has_fixed_sizes(source) else _MOST_CAT_INPUTS // 2):
        edge = _cut(emit, source, dim, min(lines), max(lines) + 1 or None)
        return [emit(aten.index_select.default, edge, dim, emit.constant(torch.tensor(lines) - min(lines)))]
    cuts = {line: _cut(emit, source, dim, line, line + 1 or None) for line in dict.fromkeys(lines)}
    return [cuts[line] for line in lines]


def _cut(emit: Builder, source: Node, dim: int, start: int, end: int | None) -> Node:
    length = shape(source)[dim]
    if isinstance(length, int):
        start, end, _ = slice(start, end).indices(length)
    return emit(aten.slice.Tensor, source, dim, start, end)
