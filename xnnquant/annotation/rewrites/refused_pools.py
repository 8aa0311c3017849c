"""Pools that the delegate refuses for one of their options, as others that it takes.

It has `ceil_mode` only at fixed sizes. That adds a last window which overhangs the picture, if it begins inside. So
does more padding after the picture, of which a window of extent k, a stride s and a padding p need

    min(p + s - 1, k - 1) - p

An average that counts its padding is that of the padded picture. One that does not is that, divided by the same average
of ones. A strided max pool of one tap is a depthwise conv.
"""

import math
from typing import Any

import torch
from torch.fx import GraphModule, Node

from xnnquant.graph.editing import Builder, computed_calls
from xnnquant.graph.nodes import (
    arguments,
    aten,
    is_float32,
    operand,
    per_dimension,
    rank,
    same_sizes,
    shape,
    symbolic_count,
    value,
)


def drop_idle_ceil_mode(module: GraphModule) -> None:
    """Where every allowed size ends with a whole window. This comes before planning, so the pool can be int8."""
    for node in _variable_ceil_pools(module):
        emit = Builder(module, node)
        pooled = _without_ceil_mode(emit, operand(node))
        if same_sizes(shape(pooled), shape(node)):
            emit.replace(pooled)
        else:
            module.graph.erase_node(pooled)


def rewrite_refused_pools(module: GraphModule) -> None:
    for node in _pools(module, aten.max_pool2d.default):
        _pick_pixels(Builder(module, node), node)
    for node in _variable_ceil_pools(module):
        overhanging = _pad_the_overhang if node.target == aten.max_pool2d.default else _average_what_is_inside
        overhanging(Builder(module, node), node)
    for node in _pools(module, aten.avg_pool2d.default):
        _pad_before_averaging(Builder(module, node), node)


def _pick_pixels(emit: Builder, node: Node) -> None:
    given, channels = arguments(node), shape(node)[1]
    stride = per_dimension(given["stride"] or 1, 2)
    if per_dimension(given["kernel_size"], 2) == [1, 1] and max(stride) > 1 and isinstance(channels, int):
        ones = emit.constant(torch.ones(channels, 1, 1, 1))
        emit.replace(emit(aten.conv2d.default, operand(node), ones, None, stride, [0, 0], [1, 1], channels))


def _pad_the_overhang(emit: Builder, node: Node) -> None:
    below, right = _overhangs(arguments(node))
    padded = emit(aten.constant_pad_nd.default, operand(node), [0, right, 0, below], -math.inf)
    emit.replace(_without_ceil_mode(emit, padded))


def _average_what_is_inside(emit: Builder, node: Node) -> None:
    given = arguments(node)
    down, across = per_dimension(given["padding"], 2)
    if given["divisor_override"] or (given["count_include_pad"] and (down or across)):
        return
    below, right = _overhangs(given)
    window = given["kernel_size"]

    def average(picture: Node) -> Node:
        padded = emit(aten.constant_pad_nd.default, picture, [across, across + right, down, down + below])
        return emit(aten.avg_pool2d.default, padded, window, given["stride"] or window)

    sides = emit.sizes(operand(node))[2:]
    ones = emit(aten.full.default, [1, 1, *sides], 1.0, dtype=torch.float32, device=value(node).device)
    emit.replace(emit(aten.div.Tensor, average(operand(node)), average(ones)))


def _pad_before_averaging(emit: Builder, node: Node) -> None:
    given = arguments(node)
    down, across = per_dimension(given["padding"], 2)
    if (down or across) and given["count_include_pad"] and not given["ceil_mode"] and not given["divisor_override"]:
        padded = emit(aten.constant_pad_nd.default, operand(node), [across, across, down, down])
        window = given["kernel_size"]
        emit.replace(emit(aten.avg_pool2d.default, padded, window, given["stride"] or window))


def _pools(module: GraphModule, target: Any) -> list[Node]:
    """Those of a batch of pictures, with a fixed window."""
    pools = computed_calls(module, target)
    return [node for node in pools if is_float32(node) and rank(node) == 4 and len(node.all_input_nodes) == 1]


def _variable_ceil_pools(module: GraphModule) -> list[Node]:
    pools = _pools(module, aten.max_pool2d.default) + _pools(module, aten.avg_pool2d.default)
    return [node for node in pools if arguments(node)["ceil_mode"] and symbolic_count(shape(node))]


def _without_ceil_mode(emit: Builder, source: Node) -> Node:
    given = arguments(emit.origin) | {"ceil_mode": False}
    return emit(emit.origin.target, source, *list(given.values())[1:])


def _overhangs(given: dict[str, Any]) -> list[int]:
    window = given["kernel_size"]
    options = window, given["stride"] or window, given["padding"], given.get("dilation", 1)
    by_axis = zip(*(per_dimension(option, 2) for option in options), strict=True)
    return [min(stride - 1, (taps - 1) * dilation - padding) for taps, stride, padding, dilation in by_axis]
