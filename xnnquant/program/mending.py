"""Guards for a graph that comes from a saved state, which holds it as the release that wrote it left it.

Each finds nothing to do in a graph that this release has converted.
"""

import contextlib
import dataclasses
from typing import Any

from torch.fx import GraphModule, Node

from xnnquant.capture.signature import Flat, Signature, is_variable
from xnnquant.conversion.barriers import insert_after
from xnnquant.conversion.scales import LARGEST_BIAS
from xnnquant.conversion.weight_cache import separate_cache_keys
from xnnquant.conversion.weights import input_grid, integer_bias, weight_at
from xnnquant.graph import attributes, marks
from xnnquant.graph.constants import evaluate
from xnnquant.graph.layers import CONVOLUTIONS, LINEAR
from xnnquant.graph.nodes import arguments, aten, calls_to, operand
from xnnquant.graph.running import watch
from xnnquant.planning.decisions import scheme_of
from xnnquant.program.calls import size_calls


def mend(graph: GraphModule, signature: Signature, example: Flat) -> None:
    for layer in filter(scheme_of, calls_to(graph, LINEAR, *CONVOLUTIONS)):
        _fit_arm_kernels(graph, layer)
    for mean in _int8_means_of_variable_size(graph, signature, example):
        insert_after(graph, mean)
        _redecide(mean, scheme=None, reason="its result's size varies")
    separate_cache_keys(graph, {}, from_other_programs=False)
    graph.recompile()


def _redecide(node: Node, **changes: object) -> None:
    node.meta[marks.DECISION] = dataclasses.replace(node.meta[marks.DECISION], **changes)


def _fit_arm_kernels(graph: GraphModule, layer: Node) -> None:
    weight, scheme = weight_at(graph, layer), scheme_of(layer)
    reader, bias = operand(layer, 1), arguments(layer)["bias"]
    if weight is None or scheme is None:
        return
    if weight.data.min() == -128:
        attributes.store(graph, operand(reader).target, weight.data.clamp(min=-127))
    if weight.bits == 4 and input_grid(layer):
        largest = integer_bias(layer, weight, evaluate(graph, bias)).abs().max() if bias else 0
        if weight.data.shape[1] % 2 or largest > 1.5 * LARGEST_BIAS[4]:  # the same integers, in 8 bits
            for position, limit in ((4, -127), (5, 127)):  # of dequantize_per_channel
                reader.update_arg(position, limit)
            eight_bits = scheme.with_weights(qmin=-127, qmax=127)
            _redecide(layer, scheme=eight_bits, reason="8-bit weights, because Arm's 4-bit kernels would be wrong")


def _int8_means_of_variable_size(graph: GraphModule, signature: Signature, example: Flat) -> list[Node]:
    means = {node.name: node for node in calls_to(graph, aten.mean.dim) if scheme_of(node)}
    rooms = {
        position: [size if isinstance(size, int) else size.largest for size in spec.sizes]
        for position, spec in enumerate(signature.inputs)
        if means and is_variable(spec)
    }
    shapes: dict[str, set[object]] = {name: set() for name in means}

    def visit(name: str, result: Any) -> None:
        if name in shapes:
            shapes[name].add(result.shape)

    calls = size_calls(signature, example, rooms, from_one=False)
    for inputs in [*calls[:2], *calls[-2:]]:  # the small ones
        with contextlib.suppress(RuntimeError, IndexError):  # not every size suits every model
            watch(attributes.runnable_copy(graph), inputs, visit)
    return [node for name, node in means.items() if len(shapes[name]) > 1]
