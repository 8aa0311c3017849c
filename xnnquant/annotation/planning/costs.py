"""An estimate of the work that operators take: instructions on a phone's Cortex-A76, and nanoseconds on x86.

`kernels.py` says how much each kernel has to do, and `cost_table.py` what that costs. A variable size counts as the
example's. A count of instructions is no latency: it knows nothing of memory.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from xnnquant.annotation.planning import kernels
from xnnquant.annotation.planning.cost_table import PRICES
from xnnquant.annotation.planning.decisions import scheme_of
from xnnquant.annotation.planning.kernels import Amounts
from xnnquant.annotation.planning.operators import Kind, kind_of
from xnnquant.config.precisions import FLOAT16, FLOAT32, PHONE, Precision, Processor, activation_dtype
from xnnquant.config.schemes import Scheme
from xnnquant.graph import attributes, layers, marks
from xnnquant.graph.control_flow import OPEN_FORMS, replay_loop
from xnnquant.graph.layouts import is_channels_last
from xnnquant.graph.marks import runs_half
from xnnquant.graph.nodes import aten, calls, calls_to, example_shape, is_tensor, operand, operator_name, rank, value
from xnnquant.graph.quantized import is_conversion, unconverted

_NEED_CHANNELS_LAST = (
    *layers.CONV2D,
    aten.conv_transpose2d.input,
    aten.max_pool2d.default,
    aten.avg_pool2d.default,
    aten.mean.dim,
    aten.upsample_bilinear2d.vec,
    aten.prelu.default,
    aten.batch_norm.default,
)
_NEED_CHANNELS_FIRST = (layers.LINEAR, aten.reshape.default)
_TO_CHANNELS_LAST = (0, 2, 3, 1)
_TO_CHANNELS_FIRST = (0, 3, 1, 2)


def work_of(node: Node, precision: Precision, target: Processor) -> float:
    """Of one operator alone, if it had this precision. A dynamic layer's includes quantizing its input."""
    amounts = kernels.amounts_of(node, precision)
    if _quantizes_its_input(node, precision):
        amounts += kernels.input_quantization(node)
    return _priced(amounts, target)


def conversion_work(tensor: Node, source_dtype: torch.dtype, result_dtype: torch.dtype, target: Processor) -> float:
    """Of changing a tensor among int8, float16 and float32."""
    return _priced(kernels.conversion(tensor, source_dtype, result_dtype), target)


def graph_work(graph: GraphModule, target: Processor, *, in_float32: bool = False) -> dict[Node, float]:
    """Of each operator of a planned or converted graph, as it is decided, or else as if all were float32.

    A change of a tensor's type or layout counts for the first operator that needs it, which may be the output.
    """
    return {node: _priced(amounts, target) for node, amounts in graph_amounts(graph, in_float32=in_float32).items()}


def graph_amounts(graph: GraphModule, *, in_float32: bool = False) -> dict[Node, Amounts]:
    walk = _Walk(in_float32)
    found = {node: walk.visit(node) + _of_bodies(graph, node) for node in graph.graph.nodes if _is_work(node)}
    return found | {node: _of_open_form(graph, node) for node in calls_to(graph, *OPEN_FORMS)}


def _of_open_form(graph: GraphModule, node: Node) -> Amounts:
    """An open loop's layers count in the main graph. The rest of its body counts here, for each step."""
    if not calls(node, replay_loop):
        return Amounts()
    body = attributes.fetch(graph, operand(node).target)
    sequences: Any = node.args[2]
    steps = example_shape(sequences[0])[0]
    of_a_step = sum((each for part, each in graph_amounts(body).items() if not layers.Layer.of(part)), Amounts())
    return Amounts({name: amount * steps for name, amount in of_a_step.items()})


def _of_bodies(graph: GraphModule, node: Node) -> Amounts:
    """A branch counts as its dearer side, and a loop as one turn."""
    stored = [attributes.fetch(graph, each.target) for each in node.all_input_nodes if each.op == "get_attr"]
    bodies = [sum(graph_amounts(each).values(), Amounts()) for each in stored if isinstance(each, GraphModule)]
    return max(bodies, key=lambda amounts: _priced(amounts, PHONE), default=Amounts())


def _priced(amounts: Amounts, target: Processor) -> float:
    prices = PRICES[target]
    return sum(amount * prices.get(name, 0.0) for name, amount in amounts.items())


def _quantizes_its_input(node: Node, precision: Precision) -> bool:
    return isinstance(precision, Scheme) and precision.is_dynamic and kind_of(node) is Kind.LAYER


def _is_work(node: Node) -> bool:
    if node.op in ("placeholder", "output"):
        return True
    return node.op == "call_function" and not marks.is_constant(node) and not is_conversion(node)


def _is_activation(node: Node) -> bool:
    is_stored = node.op == "get_attr" or marks.is_constant(node)
    return is_tensor(node) and value(node).is_floating_point() and not is_stored


class _Walk:
    """Follows the type and the layout of each tensor, as lowering will."""

    def __init__(self, in_float32: bool) -> None:
        self._in_float32 = in_float32
        self._channels_last: set[Node] = set()
        self._done: set[tuple[Node, object]] = set()  # the changes of a tensor, which its later readers share

    def visit(self, node: Node) -> Amounts:
        if node.op == "placeholder":
            return kernels.passing(node, "input") if is_tensor(node) else Amounts()
        precision = self._precision(node)
        sources = [source for source in map(unconverted, node.all_input_nodes) if _is_activation(source)]
        amounts = kernels.amounts_of(node, precision)
        if node.op == "output":
            for result in filter(_is_activation, node.all_input_nodes):
                dtype = torch.float16 if value(result).dtype == torch.float16 else torch.float32
                amounts += self._convert(unconverted(result), dtype)
                amounts += kernels.passing(result, "output")
        else:
            for source in sources:
                amounts += self._convert(source, self._dtype(node))
        if _quantizes_its_input(node, precision) and self._is_new(unconverted(operand(node)), node.target):
            amounts += kernels.input_quantization(node)
        if calls(node, *layers.CONV1D, aten.conv_transpose1d.default):
            amounts += kernels.transposition(example_shape(operand(node)), (0, -1, -2), self._dtype(node))
            amounts += kernels.transposition(example_shape(node), (0, -1, -2), self._dtype(node))
        maps = [source for source in sources if rank(source) == 4]
        if calls(node, aten.permute.default, aten.permute_copy.default) and any(map(self._is_channels_last, maps)):
            return amounts + self._relayout(maps[0], node, False)
        wants_channels_last = self._wants_channels_last(node, maps)
        for source in maps:
            is_kept = node.op == "output" and is_channels_last(value(source))
            amounts += self._relayout(source, node, wants_channels_last or is_kept)
        if wants_channels_last:
            self._channels_last.add(node)
        return amounts

    def _precision(self, node: Node) -> Precision:
        is_half = is_tensor(node) and value(node).dtype == torch.float16  # as a cache may be stored
        if not self._in_float32 and runs_half(node):
            return FLOAT16
        scheme = None if self._in_float32 else scheme_of(node)
        return scheme or (FLOAT16 if is_half else FLOAT32)

    def _dtype(self, node: Node) -> torch.dtype:
        if operator_name(node.target).startswith("embedding"):
            return torch.float32
        return activation_dtype(self._precision(node))

    def _is_new(self, tensor: Node, change: object) -> bool:
        is_new = (tensor, change) not in self._done
        self._done.add((tensor, change))
        return is_new

    def _convert(self, tensor: Node, dtype: torch.dtype) -> Amounts:
        if not self._is_new(tensor, dtype):
            return Amounts()
        return kernels.conversion(tensor, self._dtype(tensor), dtype)

    def _is_channels_last(self, tensor: Node) -> bool:
        return tensor in self._channels_last or (tensor.op == "placeholder" and is_channels_last(value(tensor)))

    def _wants_channels_last(self, node: Node, maps: list[Node]) -> bool:
        if node.op == "output" or calls(node, *_NEED_CHANNELS_FIRST) or kernels.is_outside_the_delegate(node):
            return False
        return calls(node, *_NEED_CHANNELS_LAST) or any(map(self._is_channels_last, maps))

    def _relayout(self, tensor: Node, reader: Node, to_channels_last: bool) -> Amounts:
        if self._is_channels_last(tensor) == to_channels_last or not self._is_new(tensor, "layout"):
            return Amounts()
        sizes = example_shape(tensor)
        dtype = min(self._dtype(tensor), self._dtype(reader), key=lambda each: each.itemsize)
        if kernels.takes_pixel_pairs(reader, self._precision(reader)):
            pair = torch.float16 if dtype == torch.int8 else torch.float32  # for its size
            return kernels.transposition([*sizes[:-1], sizes[-1] // 2], _TO_CHANNELS_LAST, pair)
        if to_channels_last:
            return kernels.transposition(sizes, _TO_CHANNELS_LAST, dtype)
        stored = [sizes[dim] for dim in _TO_CHANNELS_LAST]
        return kernels.transposition(stored, _TO_CHANNELS_FIRST, dtype)
