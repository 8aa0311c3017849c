"""Turn the tagged operators of one delegate into float16. Importing this module imports ExecuTorch.

This comes after partitioning and after XNNPACK's passes, which so see a float32 graph. They make the same delegates and
layouts as for that, and no cast is left outside a delegate, or costs a transpose.

No float16 operator may read a constant that is stored in float16. Where XNNPACK runs that operator in float32, it
converts the constant at load and tells the weight cache, through a pointer that ExecuTorch leaves uninitialized. So
a layer's weights are stored in float32, and XNNPACK rounds them as it packs them. Any other constant passes a cast.
"""

from typing import Any

import torch
from executorch.backends.transforms.utils import create_constant_placeholder
from executorch.backends.xnnpack.utils.quant_utils import is_dequant, is_tagged_as_implicit_q_dq
from executorch.backends.xnnpack.utils.utils import get_param_tensor, is_param_node
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, Node

from xnnquant.graph.editing import fake_mode
from xnnquant.graph.nodes import calls, is_float32, operand, value
from xnnquant.runtime import executorch_private
from xnnquant.runtime.lowering import HALF_TAG

_edge = executorch_private.edge_operators()
_QUANTIZE = _edge.quantized_decomposed.quantize_per_tensor.default
_DEQUANTIZE = _edge.quantized_decomposed.dequantize_per_tensor.default
# The passes add these without a tag. They change no value, so they may run in either precision.
_ADDED_MOVEMENT = (
    _edge.aten._to_copy.default,
    _edge.aten.unsqueeze_copy.default,
    _edge.aten.squeeze_copy.dim,
    _edge.aten.cat.default,
)
_SMALLEST_NORMAL = torch.finfo(torch.float16).smallest_normal


def write_half_regions(partition: ExportedProgram) -> None:
    halves = _half_operators(partition)
    if not halves:
        return
    writer = _Writer(partition, halves)
    for node in list(partition.graph.nodes):
        writer.convert_inputs(node)
    for node in halves:
        _retype(partition, node)
    _erase_unread_casts(partition)
    partition.graph_module.recompile()


def _half_operators(partition: ExportedProgram) -> set[Node]:
    in_float = [node for node in partition.graph.nodes if _runs_in_float32(node)]
    halves = {node for node in in_float if node.meta.get("custom", {}).get(HALF_TAG)}
    movement = [node for node in in_float if calls(node, *_ADDED_MOVEMENT)]
    for node in movement:
        if halves.issuperset(node.all_input_nodes):
            halves.add(node)
    for node in reversed(movement):
        if halves.issuperset(node.users):
            halves.add(node)
    return halves - {operand(node) for node in in_float if _pads_with_other_than_zero(node)}


def _pads_with_other_than_zero(node: Node) -> bool:
    """If it read a float16 result that XNNPACK computes in float32, the bits of its value would be read as float16."""
    return calls(node, _edge.aten.constant_pad_nd.default) and any(node.args[2:])


def _runs_in_float32(node: Node) -> bool:
    """The partitioner may have taken an operator between int8 neighbours into int8."""
    if node.op != "call_function" or not is_float32(node) or is_dequant(node) or _is_cast(node):
        return False
    dequantized = [source for source in node.all_input_nodes if calls(source, _DEQUANTIZE)]
    quantized = [user for user in node.users if calls(user, _QUANTIZE)]
    return not any(map(is_tagged_as_implicit_q_dq, [*dequantized, *quantized]))


def _quantizes_half(node: Node, halves: set[Node]) -> bool:
    """Whether this can read float16 itself. Its kernel holds the scale's inverse in float16.

    The other way goes through float32, since XNNPACK has only a reference kernel for it on a Cortex-A53.
    """
    if not calls(node, _QUANTIZE) or operand(node) not in halves:
        return False
    scale: Any = node.args[1]
    return _SMALLEST_NORMAL <= scale <= 1 / _SMALLEST_NORMAL


def _packs_weights(partition: ExportedProgram, node: Node) -> bool:
    is_layer = calls(node, _edge.aten.convolution.default, _edge.aten.linear.default)
    return is_layer and all(is_param_node(partition, weight) for weight in _weights(node))


def _weights(layer: Node) -> list[Node]:
    """With the bias, if there is one."""
    return [argument for argument in layer.args[1:3] if isinstance(argument, Node)]


def _is_cast(node: Node) -> bool:
    return calls(node, _edge.xnnquant.convert.default)


class _Writer:
    """Gives each operator its inputs in its own precision. A tensor is converted once for all its readers."""

    def __init__(self, partition: ExportedProgram, halves: set[Node]) -> None:
        self._partition = partition
        self._halves = halves
        self._converted: dict[Node, Node] = {}
        self._weights: dict[Node, Node] = {}

    def convert_inputs(self, reader: Node) -> None:
        if reader in self._halves and _packs_weights(self._partition, reader):
            self._convert_weights(reader)
        wants_half = reader in self._halves or _quantizes_half(reader, self._halves)
        for source in reader.all_input_nodes:
            if not is_float32(source) or (source in self._halves) == wants_half:
                continue
            if reader.op == "output":
                self._return_as_float32(reader, source)
                continue
            if source not in self._converted:
                self._converted[source] = self._as_half(source) if wants_half else self._cast(source, torch.float32)
            reader.replace_input_with(source, self._converted[source])

    def _return_as_float32(self, output: Node, source: Node) -> None:
        """By a cast of its own, after all other readers.

        Where XNNPACK computes `source` in float32, it drops this cast and lets them read the output. A reshape that
        came later would still take that for float16.
        """
        cast = self._cast(source, torch.float32)
        output.prepend(cast)
        output.replace_input_with(source, cast)
        self._partition.graph_signature.replace_all_uses(source.name, cast.name)

    def _convert_weights(self, layer: Node) -> None:
        for weight in _weights(layer):
            if weight not in self._weights:
                self._weights[weight] = self._constant(weight)
            layer.replace_input_with(weight, self._weights[weight])

    def _as_half(self, source: Node) -> Node:
        is_half_cache = _is_cast(source) and not is_param_node(self._partition, operand(source))
        return operand(source) if is_half_cache else self._cast(source, torch.float16)

    def _constant(self, source: Node) -> Node:
        """A copy that is float16 in this graph. The visitors of layers store it in float32."""
        graph = self._partition.graph
        data = get_param_tensor(self._partition, source).detach().half()
        _make_first_value_fake(graph)
        with graph.inserting_after(source):
            half = create_constant_placeholder(
                self._partition, graph, f"{source.name}_half", InputKind.BUFFER, data, True
            )
        half.meta = {**source.meta, "val": value(source).half()}
        return half

    def _cast(self, source: Node, dtype: torch.dtype) -> Node:
        graph = self._partition.graph
        with graph.inserting_before(min(source.users)):
            cast = graph.call_function(_edge.xnnquant.convert.default, (source, dtype))
        cast.meta["val"] = value(source).to(dtype)
        executorch_private.copy_layout(source, cast)
        return cast


def _make_first_value_fake(graph: Graph) -> None:
    """A new constant gets that value's fake mode. But the pass for 1-D convs leaves their real weights there."""
    first = next(iter(graph.nodes))
    if not hasattr(value(first), "fake_mode"):
        first.meta["val"] = fake_mode(first).from_tensor(value(first), static_shapes=True)


def _retype(partition: ExportedProgram, node: Node) -> None:
    node.meta["val"] = value(node).half()
    if calls(node, _edge.aten.linear.default) and _packs_weights(partition, node):
        node.target = _edge.xnnquant.half_linear.default


def _erase_unread_casts(partition: ExportedProgram) -> None:
    for node in list(partition.graph.nodes):
        if _is_cast(node) and not node.users:
            partition.graph.erase_node(node)
