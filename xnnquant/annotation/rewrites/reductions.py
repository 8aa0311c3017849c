"""Maxima, means and sums over any axes, as the pools that the delegate has.

With the reduced axes last, a tensor is a matrix of [rows, n]. As a feature map of [1, rows, n, 1], each row is a
channel, and its maximum or mean is a pool over the height. Also:

    min(x) = -max(-x)        sum(x) = n mean(x)        |x| = sqrt(sum(x x))

A mean over a feature map's channels is a pointwise conv, which needs no transposes. One over its height, where its
width varies, is an average pool.
"""

import math
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from xnnquant.annotation.rewrites import non_finite
from xnnquant.annotation.rewrites.pooling import ignores_indices, replace_values
from xnnquant.graph.editing import Builder, computed_calls
from xnnquant.graph.layouts import maybe_nhwc
from xnnquant.graph.nodes import (
    arguments,
    aten,
    example_shape,
    has_fixed_sizes,
    is_float32,
    operand,
    rank,
    shape,
    value,
)

_WITHOUT_INDICES = {aten.max.dim: aten.amax.default, aten.min.dim: aten.amin.default}
_FEWEST_ELEMENTS = 1024  # the portable kernels take ten instructions for each, and the further operators 10,000


def reduce_in_the_delegate(module: GraphModule) -> None:
    feature_maps = maybe_nhwc(module)
    # ExecuTorch's partitioner takes each `max` of a 4-D tensor, and its serializer then refuses most of them.
    for node in computed_calls(module, *_WITHOUT_INDICES):
        if ignores_indices(node):
            source, dim, keepdim = arguments(node).values()
            replace_values(node, Builder(module, node)(_WITHOUT_INDICES[node.target], source, [dim], keepdim))
    for node in computed_calls(module, aten.linalg_vector_norm.default):
        _spell_out_length(Builder(module, node), node)
    for node in computed_calls(module, aten.amax.default, aten.amin.default):
        if _is_worth_pooling(node):
            _pool_extremes(Builder(module, node), node)
    for node in computed_calls(module, aten.mean.dim, aten.sum.dim_IntList):
        if not _is_worth_pooling(node) or arguments(node)["dtype"]:
            continue
        if _is_mean(node) and operand(node) in feature_maps and _reduced_axes(node) == [1]:
            _convolve_channels(Builder(module, node), node)
        elif has_fixed_sizes(node) and _is_slow_sum(node):
            _pool_sum(Builder(module, node), node)
        elif _is_mean(node) and operand(node) in feature_maps and _is_over_the_height_of_a_strip(node):
            _pool_height(Builder(module, node), node)


def maximum_of_rows(emit: Builder, rows: Node, *, keeps_nans: bool = False) -> Node:
    """From [rows, n] to [rows, 1]. A pool keeps its channels from call to call, so variable rows are its batch."""
    count, length = shape(rows)
    grid = [1, count, length, 1] if isinstance(count, int) else [count, 1, length, 1]
    columns = emit.reshape(rows, grid)
    pooled = emit(aten.max_pool2d.default, columns, [length, 1], [length, 1])
    if keeps_nans:  # without their signs, infinities cannot cancel
        magnitudes = emit(aten.mean.dim, emit(aten.abs.default, columns), [2, 3], True)
        pooled = non_finite.with_nans_of(emit, pooled, magnitudes)
    return emit.reshape(pooled, [count, 1])


def _reduced_axes(node: Node) -> list[int]:
    source_rank = rank(operand(node))
    return sorted(dim % source_rank for dim in arguments(node)["dim"] or range(source_rank))


def _length(node: Node) -> Any:
    """How many elements make one result."""
    return math.prod(shape(operand(node))[dim] for dim in _reduced_axes(node))


def is_worth_reducing(source: Node) -> bool:
    if not is_float32(source) or has_free_unbacked_symbols(value(source)):
        return False
    return math.prod(example_shape(source)) >= _FEWEST_ELEMENTS


def _is_worth_pooling(node: Node) -> bool:
    return is_worth_reducing(operand(node)) and isinstance(_length(node), int) and _length(node) > 1


def _as_rows(emit: Builder, node: Node) -> Node:
    source, reduced = operand(node), _reduced_axes(node)
    kept = [dim for dim in range(rank(source)) if dim not in reduced]
    sizes = emit.sizes(source)
    rows = emit.product([sizes[dim] for dim in kept])
    return emit.reshape(emit.permute(source, kept + reduced), [rows, _length(node)])


def _result_sizes(emit: Builder, node: Node) -> list[Any]:
    sizes, reduced = emit.sizes(operand(node)), _reduced_axes(node)
    if arguments(node)["keepdim"]:
        return [1 if dim in reduced else size for dim, size in enumerate(sizes)]
    return [size for dim, size in enumerate(sizes) if dim not in reduced]


def _pool_extremes(emit: Builder, node: Node) -> None:
    if not rank(node):  # the delegate has no tensors without dimensions
        return
    rows = _as_rows(emit, node)
    keeps_nans = bool(non_finite.origins(operand(node)))
    if node.target == aten.amax.default:
        extremes = maximum_of_rows(emit, rows, keeps_nans=keeps_nans)
    else:
        extremes = emit(aten.neg.default, maximum_of_rows(emit, emit(aten.neg.default, rows), keeps_nans=keeps_nans))
    emit.replace(emit.reshape(extremes, _result_sizes(emit, node)))


def _is_slow_sum(node: Node) -> bool:
    """The portable mean is quick only along the last axes, and the sum along any that are neighbours."""
    sizes, reduced = shape(operand(node)), _reduced_axes(node)
    spanned = sizes[reduced[0] :] if _is_mean(node) else sizes[reduced[0] : reduced[-1] + 1]
    return rank(node) > 0 and math.prod(spanned) > _length(node)


def _is_mean(node: Node) -> bool:
    return node.target == aten.mean.dim


def _pool_sum(emit: Builder, node: Node) -> None:
    rows = _as_rows(emit, node)
    result = emit(aten.mean.dim, emit.reshape(rows, [1, *shape(rows), 1]), [2, 3], True)
    if not _is_mean(node):
        result = emit(aten.mul.Tensor, result, emit.scalar(_length(node), result))
    emit.replace(emit.reshape(result, shape(node)))


def _is_over_the_height_of_a_strip(node: Node) -> bool:
    _, channels, _, width = shape(operand(node))
    return _reduced_axes(node) == [2] and isinstance(channels, int) and not isinstance(width, int)


def _pool_height(emit: Builder, node: Node) -> None:
    window = [_length(node), 1]
    pooled = emit(aten.avg_pool2d.default, operand(node), window, window, [0, 0], False, False)
    emit.replace(emit.reshape(pooled, _result_sizes(emit, node)))


def _convolve_channels(emit: Builder, node: Node) -> None:
    channels = _length(node)
    weight = emit.constant(torch.full([1, channels, 1, 1], 1 / channels))
    result = emit(aten.conv2d.default, operand(node), weight)
    emit.replace(emit.reshape(result, _result_sizes(emit, node)))


def _spell_out_length(emit: Builder, node: Node) -> None:
    given = arguments(node)
    if is_float32(given["self"]) and given["ord"] == 2 and given["dim"] and not given["dtype"]:
        squares = emit(aten.mul.Tensor, given["self"], given["self"])
        emit.replace(non_finite.root(emit, emit(aten.sum.dim_IntList, squares, given["dim"], given["keepdim"])))
