"""Picking elements by whole rows, where the portable kernels would work out each element's address.

    x[i, j] = flatten(x)[n i + j]           for a second axis of n, with the positions as one list
    x[..., a::2] = (pairs of x)^T[a]

ExecuTorch's `index` copies whole rows only for one list of positions. Otherwise it takes 300 instructions an element.
"""

import math
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from xnnquant.annotation.rewrites.movement import can_slice
from xnnquant.graph import marks
from xnnquant.graph.constants import folded
from xnnquant.graph.editing import Builder, can_reshape_to, editable_calls
from xnnquant.graph.nodes import arguments, aten, example_shape, is_float32, operand, rank, shape, value

# Below these, the further operators cost what they save.
_FEWEST_INDEXED = 128
_FEWEST_STRIDED = 512
_MOST_COPIED = 128  # elements for each one that is picked, since the delegate copies a tensor to flatten it


def pick_whole_rows(module: GraphModule) -> None:
    for node in editable_calls(module, aten.index.Tensor):
        if _picks_at_least(node, _FEWEST_INDEXED):
            _index_by_one_list(Builder(module, node), node)
    transposed: dict[Node, Node] = {}
    for node in editable_calls(module, aten.slice.Tensor, aten.slice_copy.Tensor):
        if _picks_at_least(node, _FEWEST_STRIDED) and _takes_every_other(node):
            _slice_transposed_pairs(Builder(module, node), node, transposed)


def _elements(node: Node) -> int:
    return math.prod(example_shape(node))


def _picks_at_least(node: Node, elements: int) -> bool:
    if marks.is_constant(node) or has_free_unbacked_symbols(value(node)):
        return False
    return _elements(node) >= elements


def _index_by_one_list(emit: Builder, node: Node) -> None:
    source, given = arguments(node).values()
    axes = [axis for axis, index in enumerate(given) if index is not None]
    first, last = axes[0], axes[-1]
    indices = given[first : last + 1]
    if len(indices) > len(axes) or any(value(index).dtype != torch.int64 for index in indices):
        return
    if len(indices) == 1 and rank(indices[0]) == 1:
        return
    if len(indices) > 1 and (marks.is_constant(source) or _elements(source) > _MOST_COPIED * _elements(node)):
        return
    sizes = emit.sizes(source)
    positions = indices[0]
    for index, size in zip(indices[1:], sizes[first + 1 :], strict=False):
        from_the_start = emit(aten.remainder.Scalar, index, size)
        positions = emit(aten.add.Tensor, emit(aten.mul.Tensor, positions, size), from_the_start)
    listed = folded(emit, emit(aten.reshape.default, positions, [-1]))
    before, after = sizes[:first], sizes[last + 1 :]
    if len(indices) > 1:
        source = emit.reshape(source, [*before, emit.product(sizes[first : last + 1]), *after])
    picked = emit(aten.index.Tensor, source, [*given[:first], listed])
    emit.replace(emit.reshape(picked, [*before, *emit.sizes(positions), *after]))


def _takes_every_other(node: Node) -> bool:
    """Along the last axis, from its first or second element to its end."""
    given, source = arguments(node), operand(node)
    if given["step"] != 2 or given["dim"] not in (-1, rank(node) - 1) or given["start"] not in (None, 0, 1):
        return False
    is_delegated = is_float32(node) and can_slice(source, -1) and can_reshape_to(shape(node))
    return is_delegated and len(node.all_input_nodes) == 1 and shape(source)[-1] == 2 * shape(node)[-1]


def _slice_transposed_pairs(emit: Builder, node: Node, transposed: dict[Node, Node]) -> None:
    source = operand(node)
    if source not in transposed:
        transposed[source] = emit.permute(emit(aten.reshape.default, source, [-1, 2]), [1, 0])
    start: Any = arguments(node)["start"] or 0
    emit.replace(emit.reshape(emit.slice(transposed[source], 0, start, 1), shape(node)))
