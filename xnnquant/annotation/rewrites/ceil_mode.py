"""A max pool with `ceil_mode`, which the delegate takes only at fixed sizes, as one without it.

The mode adds a last window that overhangs the picture, if it begins inside. So does more padding after the picture,
of which a window of extent k, a stride s and a padding p need

    min(p + s - 1, k - 1) - p

Where every allowed size ends with a whole window, the mode changes nothing.
"""

import math
from typing import Any

from torch.fx import GraphModule, Node

from xnnquant.graph import marks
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
)


def drop_idle_ceil_mode(module: GraphModule) -> None:
    """Before planning, so that the pool can be int8."""
    if module.meta.get(marks.FEWER_REWRITES):
        return
    for node in _refused_pools(module):
        emit = Builder(module, node)
        pooled = _without_ceil_mode(emit, operand(node))
        if same_sizes(shape(pooled), shape(node)):
            emit.replace(pooled)
        else:
            module.graph.erase_node(pooled)


def pad_for_ceil_mode(module: GraphModule) -> None:
    for node in _refused_pools(module):
        emit = Builder(module, node)
        below, right = _overhangs(arguments(node))
        padded = emit(aten.constant_pad_nd.default, operand(node), [0, right, 0, below], -math.inf)
        emit.replace(_without_ceil_mode(emit, padded))


def _refused_pools(module: GraphModule) -> list[Node]:
    pools = computed_calls(module, aten.max_pool2d.default)
    pools = [node for node in pools if is_float32(node) and rank(node) == 4 and len(node.all_input_nodes) == 1]
    return [node for node in pools if arguments(node)["ceil_mode"] and symbolic_count(shape(node))]


def _without_ceil_mode(emit: Builder, source: Node) -> Node:
    given = arguments(emit.origin)
    stride = given["stride"] or given["kernel_size"]
    return emit(aten.max_pool2d.default, source, given["kernel_size"], stride, given["padding"], given["dilation"])


def _overhangs(given: dict[str, Any]) -> list[int]:
    options = given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"], given["dilation"]
    by_axis = zip(*(per_dimension(option, 2) for option in options), strict=True)
    return [min(stride - 1, (taps - 1) * dilation - padding) for taps, stride, padding, dilation in by_axis]
