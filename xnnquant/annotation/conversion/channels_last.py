"""Give a graph the ordinary layout from its inputs on, if an operator in it would fail on a channels-last tensor.

A channels-last input or weight passes its layout on to the results of its readers. The delegate mostly follows that,
and is spared a transpose. Most portable kernels fail on it, and some, such as `flip`, return wrong values.
"""

from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.decisions import scheme_of
from xnnquant.annotation.planning.kernels import is_outside_the_delegate
from xnnquant.graph import attributes, marks
from xnnquant.graph.editing import Builder, is_editable
from xnnquant.graph.layouts import is_channels_last
from xnnquant.graph.nodes import (
    aten,
    calls,
    example_shape,
    is_float32,
    is_tensor,
    operator_name,
    rank,
    tensor_inputs,
    value,
    written_inputs,
)
from xnnquant.graph.quantized import is_quantization

_TAKE_ANY_LAYOUT = ("clone", "to", "_to_copy", "copy", "sym_size", "_assert_tensor_metadata")


def leave_channels_last(module: GraphModule) -> None:
    starts = [node for node in module.graph.nodes if _starts_the_layout(node)]
    if not starts or not _reaches_a_risk(module, starts):
        return
    for node in starts:
        if "memory_format" in node.kwargs:
            node.update_kwarg("memory_format", torch.contiguous_format)
        elif node.op == "get_attr" and marks.is_constant(node):
            _store_as_ordinary(module, node.target)
        else:
            _read_as_ordinary(module, node)


def _starts_the_layout(node: Node) -> bool:
    if node.op in ("placeholder", "get_attr") or calls(node, aten.einsum.default):  # which returns a permuted view
        return _passes_the_layout_on(node)
    return node.kwargs.get("memory_format") is torch.channels_last


def _passes_the_layout_on(node: Node) -> bool:
    """By its strides, as a conv decides it. So one channel or one pixel may do so too, though it is contiguous."""
    if not is_tensor(node) or rank(node) != 4:
        return False
    _, channel_stride, row_stride, _ = map(str, value(node).stride())
    return channel_stride == "1" and row_stride != "1"


def _is_ambiguous_input(start: Node) -> bool:
    """Lowering takes it for an ordinary tensor, and the runtime does not."""
    return start.op == "placeholder" and not is_channels_last(value(start))


def _reaches_a_risk(module: GraphModule, starts: list[Node]) -> bool:
    """It goes by the exported layouts, but for the permutes, which have become copies."""
    if any(map(_is_ambiguous_input, starts)):
        return True
    channels_last = set(starts)
    for node in module.graph.nodes:
        if channels_last.isdisjoint(node.all_input_nodes) or calls(node, aten.permute_copy.default):
            continue
        if _needs_the_ordinary_layout(node) or _is_one_line(node):
            return True
        if _passes_the_layout_on(node) or is_quantization(node.target):
            channels_last.add(node)
    return False


def _is_one_line(node: Node) -> bool:
    """The strides of a single row or column fit several layouts. Lowering and the delegate may not agree on one."""
    return _passes_the_layout_on(node) and not marks.is_constant(node) and example_shape(node)[2:].count(1) == 1


def _needs_the_ordinary_layout(node: Node) -> bool:
    if node.op != "call_function" or marks.is_constant(node) or not is_editable(node):
        return False
    if torch.Tag.pointwise in getattr(node.target, "tags", []):
        sources = tensor_inputs(node)
        if any(0 < rank(source) < 4 for source in sources):  # the delegate would broadcast it along other axes
            return True
        if len(sources) == 1:
            return False
    if scheme_of(node) or is_quantization(node.target) or operator_name(node.target) in _TAKE_ANY_LAYOUT:
        return False
    # The delegate refuses some slices, as with a step, and a cat of one tensor with itself.
    is_slice = calls(node, aten.slice.Tensor, aten.slice_copy.Tensor)
    is_repeat = calls(node, aten.cat.default) and len(node.all_input_nodes) == 1
    return is_slice or is_repeat or is_outside_the_delegate(node)


def _store_as_ordinary(module: GraphModule, path: Any) -> None:
    weight = attributes.fetch(module, path)
    copy = weight.detach().clone(memory_format=torch.contiguous_format)
    if isinstance(weight, nn.Parameter):
        copy = nn.Parameter(copy, weight.requires_grad)
    attributes.store(module, path, copy)


def _read_as_ordinary(module: GraphModule, source: Node) -> None:
    """A permute that moves no axis runs in the delegate, and a clone that changes the layout does not."""
    readers = [user for user in sorted(source.users) if user.op == "call_function"]
    readers = [user for user in readers if source not in written_inputs(user) and is_editable(user)]
    if not readers:
        return
    emit = Builder(module, readers[0])
    emit.keep_float("a change of layout")
    if is_float32(source) and not _is_ambiguous_input(source):
        copy = emit(aten.permute_copy.default, source, [0, 1, 2, 3])
    else:
        copy = emit(aten.clone.default, source, memory_format=torch.contiguous_format)
    for reader in readers:
        reader.replace_input_with(source, copy)
