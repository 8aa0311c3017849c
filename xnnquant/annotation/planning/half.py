"""What XNNPACK runs in float16, as far as a graph's structure shows it.

An operator in float16 is only marked, by its `Decision`. Every graph stays float32, and `runtime/half_regions.py`
writes the casts into each delegate.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from xnnquant.annotation.planning import conditions
from xnnquant.annotation.planning.attention import attention_obstacle
from xnnquant.annotation.planning.operators import ROWS, Kind, is_layer
from xnnquant.annotation.rewrites.activations import FUSABLE, clamp_bounds
from xnnquant.config.selectors import choice_of
from xnnquant.graph import attributes, marks
from xnnquant.graph.editing import is_annotated
from xnnquant.graph.layers import Layer
from xnnquant.graph.marks import runs_half
from xnnquant.graph.nodes import (
    arguments,
    aten,
    calls,
    has_fixed_sizes,
    is_float32,
    per_dimension,
    rank,
    sole_user,
    written_inputs,
)

LARGEST = torch.finfo(torch.float16).max
SMALLEST_NORMAL = torch.finfo(torch.float16).smallest_normal


def has_half(module: GraphModule) -> bool:
    return any(map(runs_half, module.graph.nodes))


def half_obstacle(node: Node) -> str | None:
    """Why this operator of a planned graph cannot run in float16."""
    if node.op != "call_function" or node.target not in _CONDITIONS:
        return "the delegate has no float16 form of it"
    module: Any = node.graph.owning_module
    if module.meta.get(marks.USER_LOWERS):
        return "ExecuTorch's own partitioner takes no casts, and float16 needs xnnquant.quantize"
    if not is_float32(node) or marks.is_constant(node):
        return "it computes no float32 tensor at run time"
    if is_annotated(node) and not runs_half(node):
        return "it was annotated already"
    return (
        conditions.any_operator(node)
        or _CONDITIONS[node.target](node)
        or attention_obstacle(node)
        or _clamp_limits(node)
        or _shared_weight(node)
        or node.meta.get(marks.FRAGILE)
        or node.meta.get(marks.UNSAFE_IN_HALF)
    )


def updates_of_state(module: GraphModule) -> dict[Node, str]:
    """The arithmetic that leads from the state back to it. Its roundings would add up from call to call."""
    reached = attributes.state_nodes(module)
    if not reached:
        return {}
    for node in module.graph.nodes:
        is_product = is_layer(node) or calls(node, aten.bmm.default)
        if not is_product and not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
    updates: set[Node] = set()
    for node in reversed(module.graph.nodes):
        if node in reached and (written_inputs(node) or not updates.isdisjoint(node.users)):
            updates.add(node)
    return dict.fromkeys(updates, "it updates the state, where its roundings would add up")


def _clamp_limits(node: Node) -> str | None:
    """Of a clamp, or of the one that lowering fuses into this operator."""
    clamps = [node]
    after = sole_user(node)
    if calls(after, *FUSABLE):
        clamps.append(after)
    for clamp in clamps:
        for limit in clamp_bounds(clamp) or ():
            if 0 < abs(limit) < SMALLEST_NORMAL:
                return f"float16 cannot hold the limit {limit:g}"
    return None


def _shared_weight(node: Node) -> str | None:
    layer = Layer.of(node)
    if layer is None or not layer.shares_weight:
        return None
    if all(choice_of(reader).is_half for reader in layer.weight.users):
        return None
    return "its weight is shared, and would be stored once more"


def _always(node: Node) -> str | None:
    return None


def _arithmetic(node: Node) -> str | None:
    if node.kwargs.get("alpha", 1) != 1:
        return "the delegate has no alpha"
    is_size = any(not is_float32(source) for source in node.all_input_nodes)
    return "an operand is a variable number" if is_size else None


def _softmax(node: Node) -> str | None:
    is_last = arguments(node)["dim"] in (-1, rank(node) - 1)
    return None if is_last else "the delegate has a softmax only over the last dimension"


def _average_pool(node: Node) -> str | None:
    given = arguments(node)
    counts_padding = given["count_include_pad"] and any(per_dimension(given["padding"], 2))
    if rank(node) != 4 or counts_padding or given["ceil_mode"] or given["divisor_override"]:
        return "the delegate averages only 4-D tensors, without counted padding, ceil_mode or a divisor"
    return None


def _bilinear(node: Node) -> str | None:
    return None if has_fixed_sizes(node) else "the delegate resizes only to a fixed size"


def _square(node: Node) -> str | None:
    return None if node.args[1] == 2 else "the delegate has no other power than the square"


# PReLU is left out: its float16 form is wrong on Arm with the runtime of executorch 1.5.
_IN_INT8_TOO = (Kind.LAYER, Kind.ARITHMETIC, Kind.JOIN, Kind.CLAMP, Kind.MOVEMENT, Kind.TABLE)
_FUNCTIONS = ("silu", "abs", "neg", "square")
_CONDITIONS: dict[Any, Callable[[Node], str | None]] = {
    **{target: row.obstacle for row in ROWS if row.kind in _IN_INT8_TOO for target in row.targets},
    **{getattr(aten, name).default: _always for name in _FUNCTIONS},
    **dict.fromkeys((aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor), _arithmetic),
    **dict.fromkeys((aten.maximum.default, aten.minimum.default, aten.bmm.default), _always),
    **dict.fromkeys((aten.softmax.int, aten._softmax.default), _softmax),
    aten.avg_pool2d.default: _average_pool,
    aten.upsample_bilinear2d.vec: _bilinear,
    aten.pow.Tensor_Scalar: _square,
}
