"""The error that Arm's float16 kernels add. x86 adds in float32, and is finer.

Each rounding adds a fixed share of its value's power. A kernel rounds its running sum after each of n terms. That sum
goes from the bias b to the result y along a line, and strays from it as a random walk that is tied at both ends. With
t² for the terms' total power, its powers add up to n ((b² + b y + y²) / 3 + t² / 6).

XNNPACK also has Arm flush subnormal numbers to zero.
"""

import math
import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.attention import chunk_count
from xnnquant.annotation.planning.half import LARGEST, SMALLEST_NORMAL
from xnnquant.annotation.planning.operators import Kind, kind_of
from xnnquant.graph import marks
from xnnquant.graph.constants import evaluate
from xnnquant.graph.layers import CONVOLUTIONS, LINEAR, Layer
from xnnquant.graph.marks import runs_half
from xnnquant.graph.nodes import arguments, aten, calls, inputs_among, is_tensor, operand, operator_name, per_dimension
from xnnquant.graph.running import call_operator
from xnnquant.graph.shortcuts import attention_functions
from xnnquant.graph.torch_private import pytree

# A step squared over 12. A step is 2⁻¹⁰ of the power of two below the value, whose logarithm is spread evenly.
_ROUNDING = 2.0**-20 / 12 * 0.75 / math.log(4)
# A function's error as so many roundings of its result. Measured on cortex-a76's kernels, for normal inputs.
_ROUNDINGS = {
    "sigmoid": 3,
    "silu": 2,
    "hardswish": 4,
    "tanh": 5,
    "gelu": 3,
    "square": 4,
    "pow": 4,
    "upsample_bilinear2d": 3,
}
_SOFTMAX_ROUNDINGS = 20
_SOFTMAX_LANES = 8  # the sums that its kernel keeps side by side
_ONE_ROW_LANES = 4  # the same, in the kernel for a linear of one row
_MOST_DRAWS = 32749  # drawing is slow, so a larger tensor repeats them. A prime does not keep step with its rows.
_DROPPED = 2.0**-13  # of a sum. A smaller term is under half a step of all but its first quarter.
_PICKING = (Kind.CLAMP, Kind.MOVEMENT, Kind.JOIN)

Values = Mapping[Node, Tensor]


@torch.no_grad()
def half_noise(node: Node, values: Values) -> Tensor:
    """The variance that float16 adds to each element of this operator's result.

    `values` has the float32 result and inputs of one call. Constants may be missing.
    """
    result = values[node]
    if marks.HALF_NOISE in node.meta:  # of an attention, which conversion will steady
        return node.meta[marks.HALF_NOISE].expand_as(result)
    if _is_exact(node):
        return result.new_zeros(()).expand_as(result)
    lost = result - flushed(result)
    return _rounding_noise(node, values).addcmul_(lost, lost)


def flushed(tensor: Tensor) -> Tensor:
    return torch.nn.functional.hardshrink(tensor, SMALLEST_NORMAL)


def _is_exact(node: Node) -> bool:
    """Whether it only picks among values that are float16 already."""
    return kind_of(node) in _PICKING and not _casts(node)


def _rounding_noise(node: Node, values: Values) -> Tensor:
    return _rounded_power(node, values).mul_(_ROUNDING)


def _rounded_power(node: Node, values: Values) -> Tensor:
    """The total power of all that is rounded on the way to each element, as it shows there."""
    result = values[node]
    if calls(node, LINEAR, *CONVOLUTIONS):
        return _of_layer(Layer(node), values)
    if calls(node, aten.bmm.default):
        return _of_product(node, values)
    if calls(node, aten.exp.default):
        return result.square().mul_(2 * values[operand(node)].square() + 2)
    if calls(node, aten.mean.dim):  # it adds in float32
        return result.square()
    if calls(node, aten.softmax.int, aten._softmax.default):
        return _of_softmax(node, values)
    if calls(node, aten.avg_pool2d.default):
        count = math.prod(per_dimension(arguments(node)["kernel_size"], 2))
        return _of_sum(result, count, values[operand(node)].square().mean() / count, _casts(node))
    if calls(node, aten.add.Tensor, aten.sub.Tensor):
        power = result.square()
        for source, tensor in zip(inputs_among(node.args), _operands(node, values), strict=True):
            if not runs_half(source):
                power.addcmul_(tensor, tensor)
        return power
    if kind_of(node) in _PICKING:
        return result.square()
    return result.square().mul_(_ROUNDINGS.get(operator_name(node.target), 1) + _casts(node))


def _operands(node: Node, values: Values) -> list[Tensor]:
    """Of an operator's tensor arguments, in their order."""
    module: Any = node.graph.owning_module
    return [values[source] if source in values else evaluate(module, source) for source in inputs_among(node.args)]


def _casts(node: Node) -> int:
    """How many of its inputs are rounded for this operator."""
    return sum(not runs_half(source) for source in node.all_input_nodes)


def _of_sum(result: Tensor, count: float, terms: Tensor, casts: int) -> Tensor:
    """Of a sum that starts at zero."""
    return result.square().mul_(count / 3 + 1 / 2).add_(terms * (count / 6 + casts))


def _of_layer(layer: Layer, values: Values) -> Tensor:
    source, weight, *biases = _operands(layer.node, values)
    result = values[layer.node]
    grouped = layer.by_channel(weight)
    count = grouped[0, 0].numel() * int(source.count_nonzero()) / source.numel()  # adding zero is exact
    if layer.is_linear and source.numel() == source.shape[-1]:
        count /= _ONE_ROW_LANES
    terms = term_powers(grouped, channel_powers(source, weight))
    if layer.is_transposed:  # each position of the result gets only some of the taps
        strides = math.prod(per_dimension(arguments(layer.node)["stride"], weight.dim() - 2))
        count, terms = count / strides, terms / strides
    by_channel = [-1] + [1] * (weight.dim() - 2)
    casts = 1 if runs_half(layer.input) else 2
    bias = biases[0].view(by_channel) if biases else result.new_zeros(())
    # b² + b y + y² = (y + b / 2)² + 3 b² / 4, which takes fewer passes over the result.
    steady = terms.view(by_channel) * (count / 6 + casts) + bias.square() * (count / 4 + 1)
    moved = result + bias / 2
    return torch.addcmul(steady, moved, moved, value=count / 3 + 1 / 2, out=moved)


def channel_powers(source: Tensor, weight: Tensor) -> Tensor:
    """The mean square of each channel of a layer's input."""
    channels = source.movedim(1 - weight.dim(), 0).unsqueeze(-1)
    norms = torch.linalg.vector_norm(channels, dim=list(range(1, channels.dim())))
    return norms.square() / max(channels[0].numel(), 1)


def term_powers(grouped: Tensor, powers: Tensor) -> Tensor:
    """For each output channel, the total power of its products. `grouped` is as `Layer.by_channel` gives it."""
    return (grouped.square().sum(3) @ powers.view(len(grouped), -1, 1)).flatten()


def _of_product(node: Node, values: Values) -> Tensor:
    """The small weights of an average are dropped. If its values have a mean, those errors do not cancel."""
    left, right = _operands(node, values)
    terms = left.square().mean(1, keepdim=True) @ right.square()
    chunks = chunk_count(node) if is_tensor(node) else 1  # a saved graph has no shapes, and is cut up already
    least = (left.sum(2, keepdim=True).abs() * _DROPPED / chunks).clamp(min=SMALLEST_NORMAL)
    dropped = left.where(left.abs() < least, 0).sum(2, keepdim=True)
    count = left.shape[-1] / chunks
    power = chunks * _of_sum(values[node] / chunks, count, terms / chunks, _casts(node))
    if chunks > 1:
        power += _of_sum(values[node], chunks, terms, casts=0)
    return power.addcmul_(dropped.square(), right.mean(1, keepdim=True).square(), value=1 / _ROUNDING)


def _of_softmax(node: Node, values: Values) -> Tensor:
    """An error in a score is a relative one in its exponential. Where one of those is all the sum, it cancels."""
    scores, result = values[operand(node)].clamp(-LARGEST, LARGEST), values[node]
    power = (scores - scores.amax(-1, keepdim=True)).square_()
    if _casts(node):
        power.addcmul_(scores, scores)
    squares = result.square()
    of_the_sum = (power * squares).sum(-1, keepdim=True) + _SOFTMAX_ROUNDINGS + result.shape[-1] / _SOFTMAX_LANES / 3
    return power.mul_(1 - 2 * result).add_(of_the_sum).mul_(squares)


class HalfKernels:
    """Computes each operator, and a float16 one with that error. The same calls get the same random numbers."""

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed
        self._calls = Counter[Node]()

    @torch.no_grad()
    def __call__(self, node: Node, args: Any, kwargs: Any) -> Any:
        result = call_operator(node, args, kwargs)
        if not runs_half(node) or _is_exact(node) or not result.numel():
            return result
        if marks.HALF_NOISE in node.meta:
            variance = node.meta[marks.HALF_NOISE].to(result.device)
            return torch.addcmul(result, variance.sqrt(), self._normal(node, result)) if variance.any() else result
        values = dict(zip(pytree.tree_leaves(node.args), pytree.tree_leaves(args), strict=True))
        values[node] = result
        deviation = _rounding_noise(node, values).clamp_(min=0).sqrt_().nan_to_num_(0, 0)
        return flushed(torch.addcmul(result, deviation, self._normal(node, result)))

    def _normal(self, node: Node, like: Tensor) -> Tensor:
        self._calls[node] += 1
        seed = zlib.crc32(f"{self._seed} {node.name} {self._calls[node]}".encode())
        drawn = torch.randn(min(like.numel(), _MOST_DRAWS), generator=torch.Generator().manual_seed(seed))
        repeated = drawn.to(like.device).repeat(math.ceil(like.numel() / _MOST_DRAWS))
        return repeated[: like.numel()].view(like.shape)


class TiledHalfKernels(HalfKernels):
    """For all the operators of one graph. A large attention whose noise has been measured runs in tiles."""

    def __init__(self, graph: GraphModule) -> None:
        super().__init__()
        unmeasured = [node for node in graph.graph.nodes if runs_half(node) and marks.HALF_NOISE not in node.meta]
        needed = {tensor for node in unmeasured for tensor in (node, *node.all_input_nodes)}
        self._attention = attention_functions(graph, needed)

    def __call__(self, node: Node, args: Any, kwargs: Any) -> Any:
        if node not in self._attention:
            return super().__call__(node, args, kwargs)
        result = self._attention[node](*args)
        if not runs_half(node) or not node.meta[marks.HALF_NOISE].any():
            return result
        deviation = node.meta[marks.HALF_NOISE].sqrt().to(args[1].device)
        if isinstance(result, Tensor):
            return torch.addcmul(result, deviation, self._normal(node, result))
        return result.plus(deviation * self._normal(node, result.keys[:, :1]))  # all queries share one draw for a key
