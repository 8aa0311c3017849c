"""Keep a float operator float between int8 neighbours.

The partitioner runs in int8 whatever has a dequantize before it and a quantize after it. For an
operator that needs one scale on both sides, such as cat, the program would then not load.
"""

import torch
from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.decisions import decision_of, scheme_of
from xnnquant.annotation.planning.operators import Kind, kind_of
from xnnquant.annotation.rewrites.activations import FUSABLE
from xnnquant.graph import marks
from xnnquant.graph.control_flow import replay_loop
from xnnquant.graph.editing import Builder, is_annotated
from xnnquant.graph.layers import CONV1D, LINEAR
from xnnquant.graph.nodes import (
    aten,
    calls,
    calls_to,
    inputs_among,
    is_float32,
    operand,
    operator_name,
    rank,
    sole_user,
    tensor_inputs,
    value,
)
from xnnquant.graph.quantized import DEQUANTIZE, QUANTIZE, Unit, is_quantization

# Operators outside the table that lowering may turn into a single one that needs equal scales.
_MAY_BECOME_MOVEMENT = ("stack", "cat", "pool", "atleast", "repeat", "tile", "pad", "shuffle", "_copy", "roll")
# Lowering begins these with a pad, or a 1-D conv with a reshape, whose result it quantizes whoever reads it.
_INHERITING = (
    aten.constant_pad_nd.default,
    aten.pad.default,
    aten.im2col.default,
    aten.conv2d.padding,
    *CONV1D,
    aten.conv_transpose1d.default,
)


def insert_barriers(module: GraphModule) -> None:
    for node in list(module.graph.nodes):
        sources = tensor_inputs(node)
        if node.op != "call_function" or scheme_of(node) or is_annotated(node) or not sources:
            continue
        if node.meta.get(marks.KEEPS_SCALE):
            continue
        inputs = sources[:1] if node.target in _INHERITING else sources
        if all(calls(source, DEQUANTIZE[Unit.TENSOR]) and is_float32(source) for source in inputs) and _at_risk(node):
            if node.target == aten.mean.dim:  # its result is the smaller tensor
                insert_after(module, node, rank(node))
            else:
                node.replace_input_with(sources[0], barrier(Builder(module, node), sources[0]))


def keep_1d_results_in_float(module: GraphModule) -> None:
    """Lowering has a 1-D conv write int8 if only quantizes read it, even a float one. It reads no shapes."""
    for conv in calls_to(module, *CONV1D, aten.conv_transpose1d.default):
        if is_quantization(operand(conv, 1).target) or is_annotated(conv):
            continue
        last = conv
        while calls(sole_user(last), *FUSABLE):
            (last,) = last.users
        if all(calls(reader, QUANTIZE[Unit.TENSOR]) for reader in last.users):
            insert_after(module, last, dimensions=1)


def separate_layers_of_loops(module: GraphModule) -> None:
    """The other guards do not see what reads such a layer in its loop's body. Only a linear's float result is safe."""
    for loop in calls_to(module, replay_loop):
        for result in inputs_among(loop.args[-1]):
            if not calls(result, LINEAR):
                insert_before(module, loop, result, rank(result))


def insert_after(module: GraphModule, source: Node, dimensions: int) -> None:
    for reader in list(source.users):
        insert_before(module, reader, source, dimensions)


def insert_before(module: GraphModule, reader: Node, source: Node, dimensions: int = 1) -> None:
    """A barrier that also suits a saved graph, which has no shapes. `source` has at least that many `dimensions`."""
    emit = Builder(module, reader)
    one = emit.constant(torch.ones([1] * dimensions))
    reader.replace_input_with(source, emit.untraced(value(source), aten.mul.Tensor, source, one))


def barrier(emit: Builder, source: Node) -> Node:
    return emit(aten.mul.Tensor, source, emit.scalar(1, source))


def _at_risk(node: Node) -> bool:
    if node.target in _INHERITING:
        return True
    after = sole_user(node)
    if calls(after, aten.relu.default) and node.target == aten.add.Tensor:
        after = sole_user(after)
    is_foreign_observer = after is not None and after.op == "call_module"
    if not (calls(after, QUANTIZE[Unit.TENSOR]) or is_foreign_observer):
        return False
    kind, decision = kind_of(node), decision_of(node)
    if kind in (Kind.ARITHMETIC, Kind.CLAMP):
        return bool(decision and decision.reason)
    is_movement = kind in (Kind.JOIN, Kind.MOVEMENT) or getattr(node.target, "is_view", False)
    return is_movement or any(word in operator_name(node.target) for word in _MAY_BECOME_MOVEMENT)
