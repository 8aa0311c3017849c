"""Remove operators that change nothing: each would split a fused pattern or the delegate."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from xnnquant.graph import attributes, marks
from xnnquant.graph.editing import Builder, bypass, editable_calls, is_editable
from xnnquant.graph.layouts import is_channels_last, reads_channels_last
from xnnquant.graph.nodes import arguments, aten, calls, has_fixed_sizes, is_tensor, operand, same_sizes, shape, value

DROPOUTS = (
    aten.dropout.default,
    aten.feature_dropout.default,
    aten.alpha_dropout.default,
    aten.feature_alpha_dropout.default,
)
CASTS = (aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten._to_copy.default, aten.type_as.default)
# These are the identity whenever they keep the shape and the dtype.
_COPIES = (
    *(aten.alias.default, aten.clone.default, aten.contiguous.default, aten.lift_fresh_copy.default),
    *CASTS,
    *(aten.expand.default, aten.expand_as.default, aten.broadcast_to.default, aten.repeat.default),
    *(aten.reshape.default, aten.slice.Tensor, aten.copy.default, aten.detach.default),
)
_FILLS = {
    **dict.fromkeys((aten.zeros_like.default, aten.new_zeros.default), 0),
    **dict.fromkeys((aten.ones_like.default, aten.new_ones.default), 1),
    **dict.fromkeys((aten.full_like.default, aten.new_full.default)),
}
_NEUTRAL = {aten.add.Tensor: 0, aten.sub.Tensor: 0, aten.mul.Tensor: 1}


def remove_no_ops(module: GraphModule, *, trainable: bool = False) -> None:
    state = attributes.state_nodes(module)
    keeps_layouts = reads_channels_last(module)  # some portable kernels lack that layout, so leaving it matters
    # Removing a copy changes the layout downstream, and `view` accepts only some layouts.
    for node in editable_calls(module, aten.view.default, aten._unsafe_view.default):
        node.target = aten.reshape.default
    for node in filter(is_editable, list(module.graph.nodes)):
        if calls(node, aten._assert_tensor_metadata.default):
            module.graph.erase_node(node)
        elif calls(node, *_FILLS) and has_fixed_sizes(node):  # reads only its input's shape, so it is a constant
            emit, fill = Builder(module, node), arguments(node).get("fill_value", _FILLS[node.target])
            like = {"dtype": value(node).dtype, "device": value(node).device}
            emit.replace(emit(aten.full.default, list(shape(node)), fill, **like))
        elif (source := _unchanged_input(node)) and not (trainable and calls(node, aten.detach.default)):
            is_copy = calls(node, *_COPIES) and not calls(node, aten.alias.default, aten.slice.Tensor)
            may_reset_layout = keeps_layouts and is_copy and is_channels_last(value(source))
            if not may_reset_layout:
                _bypass_if_safe(node, source, state)


def _unchanged_input(node: Node) -> Node | None:
    if node.meta.get(marks.KEEP_CALL):
        return None
    if calls(node, *DROPOUTS):
        return None if node.args[2] and node.args[1] else operand(node)
    if calls(node, operator.getitem) and calls(node.args[0], aten.native_dropout.default) and node.args[1] == 0:
        return None if operand(node).args[2] else operand(operand(node))
    if calls(node, aten.cat.default) and len(node.args[0]) == 1:  # type: ignore[arg-type]
        return node.all_input_nodes[0]
    if calls(node, aten.pad.default) and not any(arguments(node)["pad"]):
        module: Any = node.graph.owning_module
        return None if module.meta.get(marks.FEWER_REWRITES) else operand(node)
    if not calls(node, *_COPIES):
        return None
    source = operand(node, 1 if node.target == aten.copy.default else 0)
    return source if _is_like(node, source) else None


def _is_like(node: Node, source: Node) -> bool:
    if not is_tensor(node) or not is_tensor(source):
        return False
    same_kind = (value(node).dtype, value(node).device) == (value(source).dtype, value(source).device)
    return same_kind and same_sizes(shape(node), shape(source))


def _bypass_if_safe(node: Node, source: Node, state: set[Node]) -> None:
    base = attributes.viewed_base(source)
    is_snapshot = base in state and not getattr(node.target, "is_view", False)
    is_output = any(user.op == "output" for user in node.users)
    would_alias_output = is_output and (source.op != "call_function" or any(u.op == "output" for u in source.users))
    if is_snapshot or would_alias_output or any(calls(user, aten.as_strided.default) for user in node.users):
        return
    bypass(node, source)


def copy_twins_outside(module: GraphModule) -> None:
    """Where a tensor and its copy are both returned, the delegate's passes would make one result of them, and fail."""
    returned = module.graph.output_node().all_input_nodes
    for node in filter(is_editable, returned):
        source = _unchanged_input(node)
        if source in returned and source.op == "call_function":
            emit = Builder(module, node)
            emit.replace(emit(aten.alias_copy.default, source))


def remove_identity_arithmetic(module: GraphModule) -> None:
    """x + 0 and x * 1, which constant masks leave behind."""
    state = attributes.state_nodes(module)
    for node in editable_calls(module, *_NEUTRAL):
        source, other = operand(node), node.args[1]
        if isinstance(other, Node):
            if other.op != "get_attr" or not marks.is_constant(other):
                continue
            other = attributes.fetch(module, other.target)
        if _is_like(node, source) and bool(torch.as_tensor(other == _NEUTRAL[node.target]).all()):
            _bypass_if_safe(node, source, state)
