"""Resizes that the delegate lacks or gets wrong, as a matrix along each axis: y = A x B^T.

Each is linear, and treats the axes alone. So its matrix for one axis is what it makes of the identity. Where a size is
variable, the program computes a bicubic matrix itself: A[i, j] = cubic(distance from input j to output i).
The delegate's bilinear resize goes by the ratio of the sizes, and PyTorch's by the factor that they were rounded from.
"""

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from xnnquant.annotation.rewrites import non_finite
from xnnquant.annotation.rewrites.linear_maps import apply_banded_matrix
from xnnquant.annotation.rewrites.padding import pad_axis
from xnnquant.graph import marks
from xnnquant.graph.editing import Builder, editable_calls
from xnnquant.graph.layers import weight_of
from xnnquant.graph.nodes import (
    arguments,
    aten,
    calls,
    example_shape,
    is_float32,
    operand,
    rank,
    shape,
    symbolic_count,
    tensor_inputs,
    value,
)

_CUBIC = {aten.upsample_bicubic2d.vec: -0.75, aten._upsample_bicubic2d_aa.vec: -0.5}  # the kernel's slope at 1
_POOLS = (aten.adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d.default)
_RESIZES = {
    **dict.fromkeys(_CUBIC, "a bicubic resize"),
    **dict.fromkeys(_POOLS, "an adaptive pool"),
    aten._upsample_bilinear2d_aa.vec: "an antialiased resize",
    aten.upsample_bilinear2d.vec: "a bilinear resize",
}
_LONGEST_SIDE = 4096  # the identity and the matrix then take some 200 MB while they are computed
_CUBIC_REACH = 2
_TINY_WEIGHT = 2.0**-100


def resizes_to_matrices(module: GraphModule) -> None:
    for node in editable_calls(module, *_RESIZES):
        if not is_float32(node) or marks.is_constant(node) or rank(node) != 4 or not _needs_matrices(node):
            continue
        source = operand(node)
        resized = source
        # The axis that grows the least goes first, which leaves the least for the second.
        growths = {dim: example_shape(node)[dim] / example_shape(source)[dim] for dim in (2, 3)}
        for dim in sorted(growths, key=growths.__getitem__):
            if not has_a_fixed_matrix(node, dim):
                apply = _apply_computed_matrix if node.target in _CUBIC else _mix_neighbours
                resized = apply(Builder(module, node), resized, dim)
            elif (matrix := _matrix(node, dim)) is not None:
                resized = apply_banded_matrix(Builder(module, node), resized, matrix, dim, _RESIZES[node.target])
        if resized is not source:
            Builder(module, node).replace(resized)


def has_rounded_sizes(node: Node) -> bool:
    """Whether this linear resize of fixed sizes has a factor that is not their ratio."""
    given = arguments(node)
    sides = shape(operand(node))[2:]
    if given["align_corners"] or not given["scale_factors"] or symbolic_count(sides):
        return False
    pairs = zip(sides, given["scale_factors"], shape(node)[2:], strict=True)
    return not all(math.isclose(side * factor, result) for side, factor, result in pairs)


def has_a_fixed_matrix(node: Node, dim: int) -> bool:
    sides = [shape(operand(node))[dim], shape(node)[dim]]
    return not symbolic_count(sides) and max(sides) <= _LONGEST_SIDE


def _needs_matrices(node: Node) -> bool:
    are_fixed = all(has_a_fixed_matrix(node, dim) for dim in (2, 3))
    if node.target == aten.upsample_bilinear2d.vec:
        return has_rounded_sizes(node)
    can_be_computed = node.target in _CUBIC and not has_free_unbacked_symbols(value(node))
    if not are_fixed and not (can_be_computed and max(example_shape(operand(node))[2:]) <= _LONGEST_SIDE):
        return False
    # These keep their own kernels, since `banded.py` would have to take their products apart again.
    steps = non_finite.steps_before(operand(node), lambda step: [] if weight_of(step) else tensor_inputs(step))
    reads_an_input = any(step.op == "placeholder" and is_float32(step) for step in steps)
    if node.target in _POOLS and reads_an_input:
        return False
    return not any(calls(step, aten.log.default) or non_finite.has_non_finite_constants(step) for step in steps)


def _matrix(node: Node, dim: int) -> Tensor | None:
    """None if it changes nothing. A line that is read with a weight of zero gets a tiny one, so that its NaN counts."""
    identity = torch.eye(shape(operand(node))[dim])
    matrix = _resized_lines(node, dim, identity)
    if matrix.equal(identity):
        return None
    is_read = _resized_lines(node, dim, identity.fill_diagonal_(math.nan)).isnan()
    return matrix.masked_fill(is_read & (matrix == 0), _TINY_WEIGHT)


def _resized_lines(node: Node, dim: int, lines: Tensor) -> Tensor:
    """In float32, as the model computes its positions. The probe's height changes, or PyTorch might only copy it."""
    length = len(lines)
    options: dict[str, Any] = dict(list(arguments(node).items())[1:])
    if options.get("scale_factors"):
        options["scale_factors"] = [2.0, options["scale_factors"][dim - 2]]
    else:
        options["output_size"] = [2, shape(node)[dim]]
    resized = node.target(lines.view(length, 1, 1, length), *options.values())  # type: ignore[operator]
    return resized[:, 0, 0].T


def _mix_neighbours(emit: Builder, source: Node, dim: int) -> Node:
    """A linear resize along a side that is too long for a matrix."""
    emit.keep_float32("part of a long bilinear resize")
    last = shape(source)[dim] - 1
    step = 1 / arguments(emit.origin)["scale_factors"][dim - 2]
    centres = ((torch.arange(shape(emit.origin)[dim]) + 0.5) * step - 0.5).clamp(0, last)
    lower = centres.long()
    upper = (lower + 1).clamp(max=last)
    shares = (centres - lower).view(-1, *[1] * (3 - dim))

    def weighted(places: Tensor, weights: Tensor) -> Node:
        picked = emit(aten.index_select.default, source, dim, emit.constant(places))
        return emit(aten.mul.Tensor, picked, emit.constant(weights))

    return emit(aten.add.Tensor, weighted(lower, 1 - shares), weighted(upper, shares))


def _apply_computed_matrix(emit: Builder, source: Node, dim: int) -> Node:
    emit.keep_float32("part of a bicubic resize of variable size")
    node = emit.origin
    given = arguments(node)
    inputs = emit.sizes(source)[dim]
    outputs = given["output_size"][dim - 2] if given["output_size"] else _result_size(emit, dim)
    scale = _scale(emit, dim, inputs, outputs)
    centres = _count_up(emit, outputs, [1, 1, -1])
    is_antialiased = node.target == aten._upsample_bicubic2d_aa.vec
    if given["align_corners"] and not is_antialiased:
        centres = emit(aten.mul.Tensor, centres, scale)
    else:
        centres = emit(aten.sub.Tensor, emit(aten.mul.Tensor, emit(aten.add.Tensor, centres, 0.5), scale), 0.5)

    if is_antialiased:  # the kernel widens as the picture shrinks, and what lies outside does not count
        distances = emit(aten.sub.Tensor, _count_up(emit, inputs, [1, -1, 1]), centres)
        weights = _cubic(emit, emit(aten.div.Tensor, distances, emit(aten.clamp.default, scale, 1.0)))
        weights = emit(aten.div.Tensor, weights, emit(aten.sum.dim_IntList, weights, [1], True))
    else:
        source = pad_axis(emit, source, dim, "replicate", _CUBIC_REACH, _CUBIC_REACH)
        places = emit(aten.sub.Tensor, _count_up(emit, emit.sizes(source)[dim], [1, -1, 1]), float(_CUBIC_REACH))
        weights = _cubic(emit, emit(aten.sub.Tensor, places, centres))

    order = [0, 1, 2, 3] if dim == 3 else [0, 1, 3, 2]
    lines = emit.permute(source, order)
    *others, length = emit.sizes(lines)
    product = emit(aten.bmm.default, emit.reshape(lines, [1, emit.product(others), length]), weights)
    product.meta[marks.TAPS] = None if is_antialiased else 2 * _CUBIC_REACH
    return emit.permute(emit.reshape(product, [*others, outputs]), order)


def _result_size(emit: Builder, dim: int) -> int | Node:
    """Of a resize by factors."""
    size = shape(emit.origin)[dim]
    if isinstance(size, int):
        return size
    inputs = emit.sizes(operand(emit.origin))[dim]
    factor = arguments(emit.origin)["scale_factors"][dim - 2]
    if factor % 1 == 0:
        return emit.product([inputs, int(factor)])
    return emit(math.trunc, emit(operator.mul, emit(torch.sym_float, inputs), factor))


def _scale(emit: Builder, dim: int, inputs: int | Node, outputs: int | Node) -> Node:
    """How many inputs lie between two outputs."""
    given = arguments(emit.origin)

    def as_tensor(number: float | Node) -> Node:
        return emit(aten.full.default, [1, 1, 1], number, dtype=torch.float32, device=value(emit.origin).device)

    if given["align_corners"]:
        gaps = [emit(aten.sub.Tensor, as_tensor(size), 1.0) for size in (inputs, outputs)]
        ratio = emit(aten.div.Tensor, gaps[0], emit(aten.clamp.default, gaps[1], 1.0))
        return emit(aten.mul.Tensor, ratio, emit(aten.clamp.default, gaps[1], 0.0, 1.0))  # zero for a single output
    if given["scale_factors"]:
        return as_tensor(1 / given["scale_factors"][dim - 2])
    return emit(aten.div.Tensor, as_tensor(inputs), as_tensor(outputs))


def _count_up(emit: Builder, count: int | Node, sizes: list[int]) -> Node:
    return emit.reshape(emit(aten.arange.default, count, dtype=torch.float32, device=value(emit.origin).device), sizes)


def _cubic(emit: Builder, distances: Node) -> Node:
    """((a + 2) t - (a + 3)) t^2 + 1 up to 1, and a (t - 1) (t - 2)^2 up to 2. Both are zero at their ends."""
    slope = _CUBIC[emit.origin.target]
    lengths = emit(aten.abs.default, distances)
    near = emit(aten.clamp.default, lengths, 0.0, 1.0)
    inner = emit(aten.sub.Tensor, emit(aten.mul.Tensor, near, slope + 2), slope + 3)
    inner = emit(aten.add.Tensor, emit(aten.mul.Tensor, inner, emit(aten.mul.Tensor, near, near)), 1.0)
    past_two = emit(aten.sub.Tensor, emit(aten.clamp.default, lengths, 1.0, 2.0), 2.0)
    outer = emit(aten.mul.Tensor, emit(aten.add.Tensor, past_two, 1.0), slope)
    return emit(aten.add.Tensor, inner, emit(aten.mul.Tensor, outer, emit(aten.mul.Tensor, past_two, past_two)))
