"""The delegate takes a softmax only over the last axis, and it takes for that whatever is last in its own layout.

It holds a conv's result as NHWC, so a softmax over the width would run over the channels. A reshape makes it restore
the layout first. Any other axis is transposed to the end and back. A short one stays where it is, since the kernel
takes some 180 instructions for each row:

    softmax(x) = e / sum(e), with e = exp(x - max(x)), where each of the few terms is a whole plane
    log_softmax(x) = (x - max(x)) - log(sum(e))
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from xnnquant.annotation.rewrites import non_finite
from xnnquant.annotation.rewrites.reductions import is_worth_reducing, maximum_of_rows
from xnnquant.graph.editing import Builder, computed_calls, editable_calls
from xnnquant.graph.layouts import maybe_nhwc
from xnnquant.graph.nodes import arguments, aten, has_fixed_sizes, is_float32, operand, rank, shape

SOFTMAXES = (aten.softmax.int, aten._softmax.default, aten.special_softmax.default, aten._safe_softmax.default)
_PLAIN_SOFTMAXES = SOFTMAXES[:3]
_LOG_SOFTMAXES = (aten.log_softmax.int, aten._log_softmax.default, aten.special_log_softmax.default)
_MOST_PLANES = 4  # each is four more operators to lower


def guard_feature_map_softmax(module: GraphModule) -> None:
    feature_maps = maybe_nhwc(module)
    for node in editable_calls(module, *SOFTMAXES):
        if operand(node) in feature_maps and node.args[1] in (-1, 3):
            emit = Builder(module, node)
            rows = emit(node.target, emit.as_rows(operand(node)), -1, *node.args[2:], **node.kwargs)
            emit.replace(emit.reshape(rows, emit.sizes(operand(node))))


def take_softmaxes_into_the_delegate(module: GraphModule) -> None:
    for node in computed_calls(module, *_PLAIN_SOFTMAXES, *_LOG_SOFTMAXES):
        source = operand(node)
        if not is_float32(source) or not is_float32(node) or not rank(node) or "0" in map(str, shape(node)):
            continue
        emit = Builder(module, node)
        dim = arguments(node)["dim"] % rank(node)
        length = shape(node)[dim]
        if node.target in _LOG_SOFTMAXES:
            if isinstance(length, int) and length > 1 and is_worth_reducing(source):
                emit.replace(_along(emit, source, dim, _log_softmax_of_rows))
        elif dim < rank(node) - 1:
            if has_fixed_sizes(node) and 1 < length <= _MOST_PLANES:
                emit.replace(_by_planes(emit, source, dim))
            else:
                emit.replace(_along(emit, source, dim, _softmax_of_rows))


def _along(emit: Builder, source: Node, dim: int, function: Callable[[Builder, Node], Node]) -> Node:
    """Apply a function of a matrix's rows to the lines along `dim`."""
    sizes = emit.sizes(source)
    before, length, after = emit.product(sizes[:dim]), sizes[dim], emit.product(sizes[dim + 1 :])
    if after == 1:
        return emit.reshape(function(emit, emit.reshape(source, [before, length])), sizes)
    lines = emit.permute(emit.reshape(source, [before, length, after]), [0, 2, 1])
    result = function(emit, emit.reshape(lines, [emit.product([before, after]), length]))
    return emit.reshape(emit.permute(emit.reshape(result, [before, after, length]), [0, 2, 1]), sizes)


def _by_planes(emit: Builder, source: Node, dim: int) -> Node:
    sizes = emit.sizes(source)
    stacked = emit.reshape(source, [emit.product(sizes[:dim]), sizes[dim], emit.product(sizes[dim + 1 :])])

    def combined(target: Any, tensor: Node) -> Node:
        planes = [emit.slice(tensor, 1, index, 1) for index in range(shape(tensor)[1])]
        return functools.reduce(functools.partial(emit, target), planes)

    powers = non_finite.exponential(emit, emit(aten.sub.Tensor, stacked, combined(aten.maximum.default, stacked)))
    return emit.reshape(emit(aten.div.Tensor, powers, combined(aten.add.Tensor, powers)), sizes)


def _softmax_of_rows(emit: Builder, rows: Node) -> Node:
    return emit(aten.softmax.int, rows, -1)


def _log_softmax_of_rows(emit: Builder, rows: Node) -> Node:
    shifted = emit(aten.sub.Tensor, rows, maximum_of_rows(emit, rows))
    ones = emit.constant(torch.ones(1, shape(rows)[1]))
    sums = emit(aten.linear.default, non_finite.exponential(emit, shifted), ones)
    return emit(aten.sub.Tensor, shifted, non_finite.logarithm(emit, sums))
