"""Steer clear of the cases in which the delegate's passes lose track of a tensor's layout."""

from collections import Counter

import torch
from torch.fx import GraphModule

from xnnquant.annotation.conversion.barriers import barrier
from xnnquant.annotation.planning.kernels import is_outside_the_delegate
from xnnquant.annotation.planning.operators import kind_of
from xnnquant.graph import attributes
from xnnquant.graph.editing import Builder
from xnnquant.graph.layers import CONV1D, CONVOLUTIONS
from xnnquant.graph.layouts import is_channels_last, maybe_nhwc
from xnnquant.graph.nodes import aten, calls, calls_to, is_float32, operand, same_sizes, shape, sole_user, value
from xnnquant.graph.quantized import DEQUANTIZE, QUANTIZE, Unit, is_quantization


def separate_1d_weights(module: GraphModule) -> None:
    """A float 1-D conv's weight gains a dimension in place, once for each call. Equal copies are stored once."""
    readers = Counter(node.target for node in module.graph.find_nodes(op="get_attr") for _ in node.users)
    for conv in calls_to(module, *CONV1D, aten.conv_transpose1d.default):
        if (weight := operand(conv, 1)).op == "get_attr" and readers[weight.target] > 1:
            readers[weight.target] -= 1
            copy = attributes.fetch(module, weight.target).detach().clone()
            conv.update_arg(1, Builder(module, conv).constant(copy, str(weight.target)))


def decompose_in_float(module: GraphModule) -> None:
    """Lowering writes an activation such as mish as several operators, in the delegate and outside, on one dequantize.

    It then changes that one's layout for the readers outside, and those inside get it too. A multiply by one keeps
    them apart.
    """
    feature_maps = maybe_nhwc(module)
    for dequantize in calls_to(module, DEQUANTIZE[Unit.TENSOR]):
        reader = sole_user(dequantize)
        if dequantize not in feature_maps or not is_float32(reader) or not is_outside_the_delegate(reader):
            continue
        is_decomposed = torch.Tag.core not in getattr(reader.target, "tags", [torch.Tag.core])
        if is_decomposed and same_sizes(shape(reader), shape(dequantize)):
            reader.replace_input_with(dequantize, barrier(Builder(module, reader), dequantize))


def enter_channels_last_in_float(module: GraphModule) -> None:
    """A channels-last tensor that is quantized as it enters the delegate is taken for an ordinary one.

    That does a conv no harm. Before any other reader, a multiply by one carries the layout across.
    """
    for quantize in calls_to(module, QUANTIZE[Unit.TENSOR]):
        source, readers = operand(quantize), [reader for dequantize in quantize.users for reader in dequantize.users]
        may_enter = source.op != "get_attr" and kind_of(source) is None and not is_quantization(source.target)
        is_at_risk = may_enter and is_float32(source) and is_channels_last(value(source))
        if is_at_risk and not all(calls(reader, *CONVOLUTIONS) for reader in readers):
            quantize.update_arg(0, barrier(Builder(module, quantize), source))
