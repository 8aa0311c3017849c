"""Give the ordinary layout to each portable kernel that would read a channels-last tensor.

A channels-last input or weight passes its layout on to the results of its readers. The delegate follows that. Most
portable kernels fail on it, and some, such as `flip`, return wrong values.
"""

import torch
from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.decisions import scheme_of
from xnnquant.annotation.planning.kernels import is_outside_the_delegate
from xnnquant.graph import marks
from xnnquant.graph.editing import Builder, is_editable
from xnnquant.graph.layers import CONVOLUTIONS
from xnnquant.graph.layouts import is_channels_last, reads_channels_last
from xnnquant.graph.nodes import aten, calls, is_float32, is_tensor, operator_name, tensor_inputs, value
from xnnquant.graph.quantized import is_quantization

_TAKE_ANY_LAYOUT = ("clone", "to", "_to_copy", "copy", "sym_size", "_assert_tensor_metadata")


def leave_channels_last(module: GraphModule) -> None:
    """It goes by the exported layouts, and keeps track of the results that no longer have theirs."""
    if not reads_channels_last(module) and not any(map(_asks_for_channels_last, module.graph.nodes)):
        return
    channels_last: set[Node] = set()
    for node in list(module.graph.nodes):
        sources = [source for source in node.all_input_nodes if source in channels_last]
        if sources and _needs_the_ordinary_layout(node):
            for source in sources:
                node.replace_input_with(source, _ordinary_copy(Builder(module, node), source))
            continue
        may_start = node.op != "call_function" or calls(node, *CONVOLUTIONS) or _asks_for_channels_last(node)
        was_channels_last = is_channels_last(value(node)) if is_tensor(node) else is_quantization(node.target)
        if was_channels_last and (sources or may_start):
            channels_last.add(node)


def _asks_for_channels_last(node: Node) -> bool:
    return node.kwargs.get("memory_format") is torch.channels_last


def _needs_the_ordinary_layout(node: Node) -> bool:
    if node.op != "call_function" or marks.is_constant(node) or not is_editable(node):
        return False
    if scheme_of(node) or is_quantization(node.target) or operator_name(node.target) in _TAKE_ANY_LAYOUT:
        return False
    if torch.Tag.pointwise in getattr(node.target, "tags", []) and len(tensor_inputs(node)) == 1:
        return False
    is_slice = calls(node, aten.slice.Tensor, aten.slice_copy.Tensor)  # the delegate refuses some, as with a step
    return is_slice or is_outside_the_delegate(node)


def _ordinary_copy(emit: Builder, source: Node) -> Node:
    """A permute that moves no axis runs in the delegate, and a clone that changes the layout does not."""
    emit.keep_float("a change of layout")
    if is_float32(source):
        return emit(aten.permute_copy.default, source, [0, 1, 2, 3])
    return emit(aten.clone.default, source, memory_format=torch.contiguous_format)
