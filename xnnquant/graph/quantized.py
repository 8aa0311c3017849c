"""The quantize and dequantize operators of a converted graph."""

import enum
import functools
from typing import Any

import torch
import torchao.quantization.pt2e.quantize_pt2e  # noqa: F401  (registers the operators below)
from torch import Tensor
from torch.fx import Node

from xnnquant.graph import products
from xnnquant.graph.nodes import calls, is_tensor, operand, operator_name, value

_decomposed, _torchao = torch.ops.quantized_decomposed, torch.ops.torchao


class Unit(enum.Enum):
    """What one scale covers."""

    TENSOR = enum.auto()
    CHANNEL = enum.auto()
    BLOCK = enum.auto()  # a group of weights, or a token
    DYNAMIC = enum.auto()  # a tensor, with its scale found at run time


QUANTIZE = {
    Unit.TENSOR: _decomposed.quantize_per_tensor.default,
    Unit.BLOCK: _torchao.quantize_affine.default,
    Unit.DYNAMIC: _decomposed.quantize_per_tensor.tensor,
}
DEQUANTIZE = {
    Unit.TENSOR: _decomposed.dequantize_per_tensor.default,
    Unit.CHANNEL: _decomposed.dequantize_per_channel.default,
    Unit.BLOCK: _torchao.dequantize_affine.default,
    Unit.DYNAMIC: _decomposed.dequantize_per_tensor.tensor,
}
CHOOSE_PER_TOKEN = _torchao.choose_qparams_affine.default
CHOOSE_PER_TENSOR = _decomposed.choose_qparams.tensor


def is_quantization(target: object) -> bool:
    return str(target).startswith(("quantized_decomposed.", "quantized.", "torchao."))


def is_conversion(node: Node) -> bool:
    """Whether this call only changes a tensor among int8, float16 and float32, or finds the scale for that."""
    if calls(node, *QUANTIZE.values(), *DEQUANTIZE.values(), CHOOSE_PER_TOKEN, CHOOSE_PER_TENSOR):
        return True
    if node.op != "call_function" or operator_name(node.target) not in ("to", "to_copy") or not is_tensor(node):
        return False
    return is_tensor(operand(node)) and {value(operand(node)).dtype, value(node).dtype} == {
        torch.float16,
        torch.float32,
    }


def unconverted(node: Node) -> Node:
    """The tensor that this one is a conversion of, or else itself."""
    while is_conversion(node):
        node = operand(node)
    return node


def pack_nibbles(data: Tensor) -> Tensor:
    """As `embedding_4bit` stores a table: each value plus 8, with the even column in the high nibble."""
    shifted = (data + 8).to(torch.uint8)
    return shifted[:, ::2] * 16 + shifted[:, 1::2]


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed // 16, packed % 16], -1).flatten(1).to(torch.int8) - 8


def lean(target: Any) -> Any:
    """The same function with less memory and time, where the reference one is wasteful."""
    if target is torch.ops.aten.linear.default:
        return products.linear
    if target is torch.ops.aten.bmm.default:
        return products.bmm
    if target is DEQUANTIZE[Unit.CHANNEL]:
        return _dequantize_channels
    if target is QUANTIZE[Unit.DYNAMIC]:
        return _quantize_on_grids
    if target is DEQUANTIZE[Unit.DYNAMIC]:
        return _dequantize_on_grids
    return functools.partial(_look_up, target) if str(target).startswith("quantized_decomposed.embedding") else target


def dynamic_grids(
    tensor: Tensor, span: tuple[int, ...], low: int, high: int, smallest_scale: float, *_: Any
) -> tuple[Tensor, Tensor]:
    """As `CHOOSE_PER_TENSOR`, with a scale and a zero point for each slice over `span`. An empty span is all of it."""
    least = tensor.amin(span, keepdim=True).clamp(max=0)
    most = tensor.amax(span, keepdim=True).clamp(min=0)
    scales = ((most - least) / (high - low)).clamp(min=smallest_scale)
    return scales, (low - (least / scales).round()).clamp(low, high)


def _quantize_on_grids(
    tensor: Tensor, scales: Tensor, zero_points: Tensor, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    return (tensor * (1 / scales)).round_().add_(zero_points).clamp_(low, high).to(dtype)


def _dequantize_on_grids(data: Tensor, scales: Tensor, zero_points: Tensor, *_: Any, **options: Any) -> Tensor:
    return ((data.float() - zero_points) * scales).to(options.get("out_dtype") or torch.float32)


def _dequantize_channels(
    data: Tensor, scales: Tensor, zero_points: Tensor | None, axis: int, *_: Any, **options: Any
) -> Tensor:
    sizes = [-1 if dim == axis % data.dim() else 1 for dim in range(data.dim())]
    steps = data.float() if zero_points is None or not zero_points.any() else data - zero_points.view(sizes).float()
    return steps.mul_(scales.view(sizes)).to(options.get("out_dtype") or torch.float32)


def _look_up(
    target: Any, table: Tensor, scales: Tensor, zero_points: Tensor | None, *rest: Any, **options: Any
) -> Tensor:
    *limits, indices = rest
    if not indices.numel() or indices.min() < 0:
        return target(table, scales, zero_points, *rest, **options)
    rows = (None if each is None else each[indices.flatten()] for each in (table, scales, zero_points))
    return target(*rows, *limits, torch.arange(indices.numel()).view(indices.shape), **options)
