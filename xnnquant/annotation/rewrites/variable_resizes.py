"""Nearest and bilinear resizes of pictures of variable size, which the delegate lacks, as copies of whole lines.

Along one axis and then the other, with p the position that each result reads, and f = p - floor(p):

    nearest: y[i] = x[p[i]]        bilinear: y[i] = (1 - f[i]) x[floor(p[i])] + f[i] x[ceil(p[i])]

The positions are what the resize itself makes of 0, 1, 2 and so on, so they follow all of its options. The portable
kernels take 12 and 79 instructions an element on Arm, and a copy of lines about one.
"""

import math

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from xnnquant.graph.constants import folded
from xnnquant.graph.editing import Builder, computed_calls
from xnnquant.graph.nodes import (
    arguments,
    aten,
    example_shape,
    is_float32,
    operand,
    same_sizes,
    shape,
    symbolic_count,
    value,
)

_NEAREST, _BILINEAR = aten.upsample_nearest2d.vec, aten.upsample_bilinear2d.vec
_FEWEST_ELEMENTS = {_NEAREST: 6000, _BILINEAR: 2000}  # the positions and the further operators cost that much
_LEAST_GROWTH = {_NEAREST: 2, _BILINEAR: 0.25}  # the whole input is transposed, however little of it is read
_LONG_PIXEL = 16  # channels, from which on a pixel is worth a copy of its own
_ORDINARY, _CHANNELS_LAST, _COLUMNS_FIRST = (0, 1, 2, 3), (0, 2, 3, 1), (0, 3, 1, 2)

Layout = tuple[int, ...]  # the picture's axes, in the order that a tensor has them


def resize_by_rows(module: GraphModule) -> None:
    for node in filter(_is_worth_it, computed_calls(module, _NEAREST, _BILINEAR)):
        emit = Builder(module, node)
        if _changes_nothing(node):
            emit.replace(emit(aten.mul.Tensor, operand(node), emit.scalar(1, node)))  # it may be an output
            continue
        if example_shape(node)[1] >= _LONG_PIXEL:
            layouts = {3: _CHANNELS_LAST, 2: _CHANNELS_LAST}
        else:
            layouts = {3: _COLUMNS_FIRST, 2: _ORDINARY}
        resized = operand(node)
        current: Layout = _ORDINARY
        for axis, layout in layouts.items():
            resized = _resized(emit, _rearranged(emit, resized, current, layout), layout.index(axis), axis)
            current = layout
        emit.replace(_rearranged(emit, resized, current, _ORDINARY))


def _is_worth_it(node: Node) -> bool:
    if not is_float32(node) or not symbolic_count(shape(node)) or has_free_unbacked_symbols(value(node)):
        return False
    if _changes_nothing(node):
        return True
    results = math.prod(example_shape(node))
    growth = results / max(math.prod(example_shape(operand(node))), 1)
    return results >= _FEWEST_ELEMENTS[node.target] and growth >= _LEAST_GROWTH[node.target]


def _changes_nothing(node: Node) -> bool:
    """As when a head brings each level of a pyramid to the finest one's size."""
    return arguments(node)["scale_factors"] is None and same_sizes(shape(node), shape(operand(node)))


def _rearranged(emit: Builder, tensor: Node, current: Layout, wanted: Layout) -> Node:
    if current == wanted:
        return tensor
    return emit(aten.permute_copy.default, tensor, [current.index(axis) for axis in wanted])


def _resized(emit: Builder, tensor: Node, dim: int, axis: int) -> Node:
    """Along the picture's `axis`, which this tensor has at `dim`."""
    length = emit.sizes(operand(emit.origin))[axis]
    positions = _positions(emit, length, axis)
    if emit.origin.target == _NEAREST:
        return _lines(emit, tensor, dim, positions)
    last = emit(aten.sub.Tensor, emit(aten.full.default, [1], length, dtype=torch.float32), emit.scalar(1, positions))
    positions = emit(aten.minimum.default, positions, folded(emit, last))  # which a rounding may have passed
    before = emit(aten.floor.default, positions)
    after = emit(aten.ceil.default, positions)
    share_after = emit(aten.sub.Tensor, positions, before)
    share_before = emit(aten.sub.Tensor, emit.scalar(1, positions), share_after)
    terms = []
    for places, shares in ((before, share_before), (after, share_after)):
        factors = emit(aten.reshape.default, shares, [-1 if each == dim else 1 for each in range(4)])
        terms.append(emit(aten.mul.Tensor, _lines(emit, tensor, dim, places), folded(emit, factors)))
    return emit(aten.add.Tensor, *terms)


def _positions(emit: Builder, length: int | Node, axis: int) -> Node:
    _, *names = arguments(emit.origin)
    options = {name: arguments(emit.origin)[name] for name in names}
    if options["output_size"]:
        options["output_size"] = [1, options["output_size"][axis - 2]]
    else:
        options["scale_factors"] = [1.0, options["scale_factors"][axis - 2]]
    steps = emit(aten.arange.default, length, dtype=torch.float32)
    row = folded(emit, emit(aten.reshape.default, steps, [1, 1, 1, -1]))
    return emit(aten.reshape.default, emit(emit.origin.target, row, *options.values()), [-1])


def _lines(emit: Builder, tensor: Node, dim: int, places: Node) -> Node:
    return emit(aten.index_select.default, tensor, dim, folded(emit, emit(aten.to.dtype, places, torch.int64)))
