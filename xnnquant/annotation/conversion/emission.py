"""Writes quantize and dequantize operators in the patterns that the XNNPACK partitioner recognizes."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from xnnquant.annotation.conversion.barriers import barrier
from xnnquant.annotation.conversion.scales import Scales
from xnnquant.annotation.conversion.wiring import Wiring
from xnnquant.annotation.observers.fake_quant import ActivationFakeQuant, FakeQuant, WeightFakeQuant
from xnnquant.annotation.planning.operators import Kind, kind_of
from xnnquant.annotation.planning.planner import runs_static
from xnnquant.config.grids import SMALLEST_SCALE
from xnnquant.graph import marks, origins, scratch
from xnnquant.graph.constants import evaluate
from xnnquant.graph.editing import Builder
from xnnquant.graph.layers import LINEAR
from xnnquant.graph.layouts import maybe_nhwc
from xnnquant.graph.nodes import arguments, aten, calls, operand, rank, shape, sole_user, value, written_inputs
from xnnquant.graph.quantized import CHOOSE_PER_TENSOR, CHOOSE_PER_TOKEN, DEQUANTIZE, QUANTIZE, Unit, pack_nibbles
from xnnquant.runtime.operators import embedding_operator


class Emitter:
    def __init__(self, module: GraphModule, wiring: Wiring, scales: Scales) -> None:
        self.module, self.wiring, self.scales = module, wiring, scales
        self.quantized: dict[tuple[Node, FakeQuant], Node] = {}
        self.shared: dict[tuple[object, FakeQuant], Node] = {}  # layers that read one tensor quantize it once
        self.stored: dict[object, tuple[Tensor, Tensor, Node]] = {}

    def emit_all(self) -> None:
        feature_maps = maybe_nhwc(self.module)
        for node in list(self.module.graph.nodes):
            for written in written_inputs(node):  # what was quantized of it before is stale from here on
                self.quantized = {key: done for key, done in self.quantized.items() if key[0] is not written}
                self.shared = {key: done for key, done in self.shared.items() if key[0] is not written}
            source = node.args[0] if node in self.wiring.dynamic else None
            if node in self.wiring.reads and not self.reads_absorbed_pad(node):
                self.read_inputs(node)
            if fake_quant := self.wiring.dynamic.get(node):
                if (source, fake_quant) not in self.shared:
                    emit = Builder(self.module, node)
                    self.shared[source, fake_quant] = quantize_dynamically(
                        emit, _dynamic_input(emit, source in feature_maps)
                    )
                node.update_arg(0, self.shared[source, fake_quant])
            if kind_of(node) is Kind.EMBEDDING and node in self.wiring.weights:
                self.embedding(node, self.wiring.weights[node])
            elif node in self.wiring.weights:
                node.update_arg(1, self.weight(node, self.wiring.weights[node]))

    def reads_absorbed_pad(self, node: Node) -> bool:
        """The partitioner runs a pad in int8 only if the conv reads it with nothing between them."""
        if not calls(node, aten.conv1d.default, aten.conv2d.default) or not runs_static(node):
            return False
        pad = operand(node)
        is_private_pad = calls(pad, aten.constant_pad_nd.default) and runs_static(pad) and sole_user(pad) is node
        return is_private_pad and len(arguments(pad)["pad"]) <= 2 * (rank(node) - 2)

    def read_inputs(self, reader: Node) -> None:
        """Lowering absorbs a dequantize into its reader, and changes its layout for it, so each use has its own."""
        emit, reads = Builder(self.module, reader), self.wiring.reads[reader]
        reader.args, reader.kwargs = map_arg(
            (reader.args, reader.kwargs),
            lambda source: self.static(emit, source, reads[source]) if source in reads else source,
        )

    def static(self, emit: Builder, source: Node, fake_quant: ActivationFakeQuant) -> Node:
        scale = self.scales.activations[fake_quant]
        parameters = scale.step, scale.zero_point, scale.grid.qmin, scale.grid.qmax, torch.int8
        if (source, fake_quant) not in self.quantized:
            self.quantized[source, fake_quant] = emit.untraced(None, QUANTIZE[Unit.TENSOR], source, *parameters)
        return emit.untraced(value(source), DEQUANTIZE[Unit.TENSOR], self.quantized[source, fake_quant], *parameters)

    def integers(self, emit: Builder, weight: Node, fake_quant: WeightFakeQuant, *, packed: bool = False) -> Node:
        scale = self.scales.weights[emit.origin]
        data = fake_quant.integers(evaluate(self.module, weight), scale)
        data = scratch.stored(pack_nibbles(data) if packed else data.contiguous())
        # Lowering reshapes a conv's weight in place, so only the other layers can share theirs. They then all get
        # the first one's scales.
        key = (
            (weight, data.dtype, fake_quant.grid.bits)
            if calls(emit.origin, LINEAR, aten.embedding.default)
            else emit.origin
        )
        if key not in self.stored or not all(map(torch.equal, self.stored[key][:2], (data, scale))):
            self.stored[key] = data, scale, emit.constant(data, f"{_base_name(weight)}_integers")
        return self.stored[key][2]

    def weight(self, layer: Node, fake_quant: WeightFakeQuant) -> Node:
        emit, weight, grid = Builder(self.module, layer), operand(layer, 1), fake_quant.grid
        data, scale = self.integers(emit, weight, fake_quant), self.scales.weights[layer].contiguous()
        limits = grid.qmin, grid.qmax
        if grid.axis is None:
            return _dequantize(emit, weight, Unit.TENSOR, data, float(scale), 0, *limits, torch.int8)
        scale = scale.view(shape(weight)[0], -1) if grid.group_size else scale
        steps = emit.constant(scale, f"{_base_name(weight)}_scale")
        zeros = torch.zeros_like(scale, dtype=torch.int8 if grid.group_size else torch.int64)
        found = steps, emit.constant(zeros, f"{_base_name(weight)}_zero_point")
        if grid.group_size:
            block = [1, grid.group_size]
            return _dequantize(emit, weight, Unit.BLOCK, data, block, *found, torch.int8, *limits)
        return _dequantize(emit, weight, Unit.CHANNEL, data, *found, grid.axis, *limits, torch.int8)

    def embedding(self, node: Node, fake_quant: WeightFakeQuant) -> None:
        emit, table, indices, grid = Builder(self.module, node), operand(node), operand(node, 1), fake_quant.grid
        data = self.integers(emit, table, fake_quant, packed=grid.bits == 4)
        scale = self.scales.weights[node].view(shape(table)[0], -1)
        steps = emit.constant(scale if grid.group_size else scale[:, 0].contiguous(), f"{_base_name(table)}_scale")
        if value(indices).dtype != torch.int64:
            indices = emit(aten.to.dtype, indices, torch.int64)
        node.target, node.kwargs = embedding_operator(grid.bits), {}
        node.args = data, steps, None, grid.qmin, grid.qmax, indices
        node.meta[marks.CONSTANT] = False


def quantize_dynamically(emit: Builder, source: Node) -> Node:
    """The input of the layer `emit.origin`. It is per token where the graph can say so, as on the runtime.

    Lowering takes a conv's only with one range. `graph/running.py` computes that as the runtime does.
    """
    is_linear = calls(emit.origin, LINEAR)
    per_token = is_linear and rank(source) > 1 and shape(source)[-1] > 1  # torchao has no blocks of one
    if per_token:
        unit, block = Unit.BLOCK, [1] * (rank(source) - 1) + [shape(source)[-1]]
        options = "ASYMMETRIC", block, torch.int8, -128, 127, SMALLEST_SCALE, torch.float32, torch.int8
        chosen = emit.untraced(None, CHOOSE_PER_TOKEN, source, *options)
    else:
        unit, chosen = (
            Unit.DYNAMIC,
            emit.untraced(None, CHOOSE_PER_TENSOR, source, -128, 127, SMALLEST_SCALE, torch.int8),
        )
    found = [emit.untraced(None, operator.getitem, chosen, index) for index in (0, 1)]
    parameters = (block, *found, torch.int8, -128, 127) if per_token else (*found, -128, 127, torch.int8)
    integers = emit.untraced(None, QUANTIZE[unit], source, *parameters)
    return _dequantize(emit, source, unit, integers, *parameters)


def _dequantize(emit: Builder, like: Node, unit: Unit, *args: Any) -> Node:
    """A dequantize whose result has the shape and the dtype of `like`."""
    keyword, dtype = "output_dtype" if unit is Unit.BLOCK else "out_dtype", value(like).dtype
    return emit.untraced(value(like), DEQUANTIZE[unit], *args, **({} if dtype == torch.float32 else {keyword: dtype}))


def _dynamic_input(emit: Builder, is_feature_map: bool) -> Node:
    """The input of the dynamic layer `emit.origin`, in a form whose layout lowering can change."""
    source = operand(emit.origin)
    if not calls(emit.origin, LINEAR):  # a dequantize would be transposed as int8, for a reader that expects float
        return barrier(emit, source) if calls(source, DEQUANTIZE[Unit.TENSOR]) else source
    if not is_feature_map:
        return source
    # Lowering would leave NHWC between the linear and its dequantize, and fail. A reshape leaves it first.
    return emit.reshape(emit.as_rows(source), emit.sizes(source))


def _base_name(weight: Node) -> str:
    return origins.parameter_path(weight) or "_constant"
