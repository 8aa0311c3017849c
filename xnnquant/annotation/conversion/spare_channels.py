"""Give a small layer channels that change no result, and whose numbers are a signature for the weight cache.

A spare output has a random bias, and is sliced off again. That costs little and stays in int8, but the delegate slices
only tensors of a fixed size. Any other layer gets spare inputs, which are zeros, and have random weights.
"""

import math
import random

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.conversion.emission import quantize_dynamically
from xnnquant.annotation.conversion.weights import QuantizedWeight, input_grid
from xnnquant.annotation.rewrites.activations import FUSABLE
from xnnquant.graph import history, marks
from xnnquant.graph.constants import evaluate, set_argument
from xnnquant.graph.editing import Builder
from xnnquant.graph.layers import Layer
from xnnquant.graph.layouts import is_channels_last
from xnnquant.graph.nodes import arguments, aten, calls, has_fixed_sizes, operand, rank, shape, sole_user, value
from xnnquant.graph.quantized import DEQUANTIZE, QUANTIZE, Unit

_LARGEST_SPARE_WEIGHT = 7  # which 4 bits hold too


def add_spare_channels(module: GraphModule, layer: Layer, weight: QuantizedWeight, seed: str, bits: int) -> None:
    """The layer gets one of at least 2**bits keys, which the `seed` chooses."""
    chance = random.Random(seed)
    data = _ungroup(layer, weight.data)
    if input_grid(layer.node) and output_quantizer(layer.node) and has_fixed_sizes(layer.node):
        _add_output(module, layer, weight, data, chance.getrandbits(bits))
    else:
        _add_inputs(module, layer, weight, data, chance, bits)


def output_quantizer(layer: Node) -> Node | None:
    """The quantize operator that ends a static layer."""
    reader = sole_user(layer)
    if calls(reader, *FUSABLE):
        reader = sole_user(reader)
    return reader if calls(reader, QUANTIZE[Unit.TENSOR]) else None


def _ungroup(layer: Layer, data: Tensor) -> Tensor:
    """A channel cannot be added to one group alone. So the conv loses its groups, and gets zeros between them."""
    if layer.groups == 1:
        return data
    blocks = data.chunk(layer.groups)
    rows, columns, *kernel = blocks[0].shape
    dense = data.new_zeros(rows * layer.groups, columns * layer.groups, *kernel)
    for group, block in enumerate(blocks):
        dense[group * rows : (group + 1) * rows, group * columns : (group + 1) * columns] = block
    given = arguments(layer.node) | {"groups": 1}
    layer.node.args = tuple(given.values())
    layer.node.kwargs = {}
    return dense


def _add_output(module: GraphModule, layer: Layer, weight: QuantizedWeight, data: Tensor, signature: int) -> None:
    node = layer.node
    weight_axis = 1 if layer.is_transposed else 0
    channels = data.shape[weight_axis]
    zeros = torch.zeros_like(data.narrow(weight_axis, 0, 1))
    widened = {"input": torch.cat([data, zeros], weight_axis)}
    if weight.axis is not None:
        widened |= _last_repeated(module, node, "scales", "zero_points")
    _replace_weight(module, node, widened)

    input_scale, _ = input_grid(node)  # type: ignore[misc]
    spare_bias = signature * input_scale * weight.scale.flatten()[-1:]
    given_bias = arguments(node)["bias"]
    bias = evaluate(module, given_bias) if given_bias else spare_bias.new_zeros(channels)
    set_argument(module, node, 2, torch.cat([bias, spare_bias.to(bias)]))

    quantize: Node = output_quantizer(node)  # type: ignore[assignment]
    result = operand(quantize)
    axis = rank(node) - (data.dim() - 1)
    for each in {node, result}:
        _widen_value(each, axis, 1)
    emit = Builder(module, quantize)
    sliced = emit(aten.slice.Tensor, _round_like(emit, result, quantize), axis, 0, channels)
    sliced.meta[marks.KEEPS_SCALE] = True
    quantize.update_arg(0, sliced)
    for each in (node, sliced):  # only the slice has the shape that torchao's debugger compares
        history.hand_over(result, each)


def _add_inputs(
    module: GraphModule, layer: Layer, weight: QuantizedWeight, data: Tensor, chance: random.Random, bits: int
) -> None:
    """Every range of an input holds zero exactly, so the zeros change neither that range nor the result."""
    node = layer.node
    weight_axis = 0 if layer.is_transposed else 1
    choices = range(-_LARGEST_SPARE_WEIGHT, _LARGEST_SPARE_WEIGHT + 1)
    bits_in_a_channel = data.numel() / data.shape[weight_axis] * math.log2(len(choices))
    extra = weight.group_size or 2 * math.ceil(bits / bits_in_a_channel / 2)  # Arm packs 4 bits in pairs
    sizes = list(data.shape)
    sizes[weight_axis] = extra
    signature = data.new_tensor(chance.choices(choices, k=math.prod(sizes))).view(sizes)
    widened = {"input": torch.cat([data, signature], weight_axis)}
    if weight.group_size:
        widened |= _last_repeated(module, node, "scale", "zero_point")
    _replace_weight(module, node, widened)

    amounts = [0, 0] * (data.dim() - 2) + [0, extra]
    if input_grid(node):
        _pad_static_input(module, node, amounts)
    else:
        emit = Builder(module, node)
        quantize = operand(operand(node))
        padded = emit(aten.constant_pad_nd.default, operand(quantize), amounts, 0.0)
        node.update_arg(0, quantize_dynamically(emit, padded))


def _pad_static_input(module: GraphModule, layer: Node, amounts: list[int]) -> None:
    reader = layer
    if calls(operand(layer), aten.constant_pad_nd.default):  # a conv's pad of its sides must stay next to it
        reader = operand(layer)
        _widen_value(reader, 1, amounts[-1])
        history.hand_over(layer, reader)
    dequantize = operand(reader)
    emit = Builder(module, reader)
    padded = emit(aten.constant_pad_nd.default, dequantize, amounts, 0.0)
    padded.meta[marks.KEEPS_SCALE] = True
    reader.update_arg(0, _round_like(emit, padded, dequantize))


def _round_like(emit: Builder, source: Node, other: Node) -> Node:
    """Quantize and dequantize `source`, with the scale of another such operator."""
    parameters = other.args[1:]
    integers = emit.untraced(None, QUANTIZE[Unit.TENSOR], source, *parameters)
    return emit.untraced(value(source), DEQUANTIZE[Unit.TENSOR], integers, *parameters)


def _last_repeated(module: GraphModule, layer: Node, *names: str) -> dict[str, Tensor]:
    """These arguments of the weight's dequantize, with one more entry: for another channel, or another group."""
    given = arguments(operand(layer, 1))
    tensors = {name: evaluate(module, given[name]) for name in names}
    return {name: torch.cat([tensor, tensor[..., -1:]], -1) for name, tensor in tensors.items()}


def _replace_weight(module: GraphModule, layer: Node, tensors: dict[str, Tensor]) -> None:
    """`tensors` are new arguments for the weight's dequantize, by name."""
    dequantize = operand(layer, 1)
    given = arguments(dequantize)
    emit = Builder(module, dequantize)
    for name, tensor in tensors.items():
        dequantize.replace_input_with(given[name], emit.constant(tensor, str(given[name].target)))
    dequantize.meta["val"] = value(operand(dequantize)).to(value(dequantize).dtype)


def _widen_value(node: Node, axis: int, extra: int) -> None:
    sizes = list(shape(node))
    sizes[axis] += extra
    widened = value(node).new_empty(sizes)
    if is_channels_last(value(node)):  # the guards of that layout go by it
        widened = widened.contiguous(memory_format=torch.channels_last)
    node.meta["val"] = widened
