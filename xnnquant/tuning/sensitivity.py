"""How much noise each layer would add to the model's output at each precision, without lowering anything."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.algorithms.gptq import search_clipping
from xnnquant.calibration.gradients import Projection, at_random, backward
from xnnquant.capture.signature import Flat
from xnnquant.config.schemes import Scheme
from xnnquant.graph.constants import evaluate
from xnnquant.graph.layers import Layer
from xnnquant.graph.nodes import aten, operand
from xnnquant.observers.grids import simulate_dynamic

_PASSES = 8
_SAMPLED_ROWS = 256


@torch.no_grad()
def output_noise(
    graph: GraphModule, samples: Sequence[Flat], options: Mapping[Node, Sequence[Scheme]], passes: int = _PASSES
) -> dict[Node, list[float]]:
    """For each layer and each of its schemes, the noise as a share of the output's power."""
    totals = {node: torch.zeros(len(schemes)) for node, schemes in options.items()}
    for found in _passes(graph, [samples[index % len(samples)] for index in range(passes)], options, at_random):
        for node, schemes in options.items():
            noises = [(found[node][1] * _error(graph, node, found, scheme)).square().sum() for scheme in schemes]
            totals[node] += torch.stack(noises).nan_to_num(0) / passes
    return {node: total.tolist() for node, total in totals.items()}


@torch.no_grad()
def weight_noise(
    graph: GraphModule, samples: Sequence[Flat], options: Mapping[Node, Sequence[Scheme]], projection: Projection
) -> dict[Node, list[float]]:
    """The same for the weights of linears and tables alone, at a cost that suits a large model.

    A weight's importance is taken as the product of its row's and its column's, and a sample of rows stands for all.
    """
    rows: dict[Node, Any] = defaultdict(float)
    columns: dict[Node, Any] = defaultdict(float)
    for found in _passes(graph, samples, options, projection):
        for node in options:
            gradient, tensor = (each.square().flatten(0, -2) for each in (found[node][1], found[_input(node)][0]))
            rows[node] += tensor.sum(1) @ gradient
            columns[node] += gradient.sum(1) @ tensor
    noises = {}
    for node, schemes in options.items():
        is_table = Layer.of(node) is None
        weight = evaluate(graph, operand(node, int(not is_table)))
        weight = weight[:: -(-len(weight) // _SAMPLED_ROWS)]
        importance = columns[node] / columns[node].sum().clamp(min=1e-30)
        errors = [
            (grid.simulate(weight, search_clipping(weight, grid)) - weight).square().mean(0) @ importance
            for grid in (scheme.weights for scheme in schemes)
        ]
        reach = rows[node].sum() / (weight.square().sum(1).mean() if is_table else 1)
        noises[node] = [float(error * reach / len(samples)) for error in errors]
    return noises


def _input(node: Node) -> Node:
    """A table's error is in its own result."""
    return layer.input if (layer := Layer.of(node)) else node


def _passes(
    graph: GraphModule, samples: Sequence[Flat], nodes: Iterable[Node], projection: Projection
) -> Iterator[dict[Node, tuple[Tensor, Tensor]]]:
    generator, wanted = torch.Generator().manual_seed(0), dict.fromkeys([*nodes, *map(_input, nodes)])
    for sample in samples:
        yield (found := backward(graph, sample, wanted, generator, projection))
        found.clear()  # before the next pass makes as much again


def _error(graph: GraphModule, node: Node, found: Mapping[Node, tuple[Tensor, Tensor]], scheme: Scheme) -> Tensor:
    exact = found[node][0]
    if node.target == aten.embedding.default:
        rows = exact.reshape(-1, exact.shape[-1])
        return (scheme.weights.simulate(rows) - rows).view_as(exact)
    layer = Layer(node)
    source, bias = found[layer.input][0], evaluate(graph, layer.bias) if layer.bias else None
    weight = scheme.weights.simulate(evaluate(graph, layer.weight))
    if scheme.is_dynamic:
        return layer.apply(simulate_dynamic(source, -layer.channel_dim), weight, bias) - exact
    result = layer.apply(scheme.inputs.grid.simulate(source, *source.aminmax()), weight, bias)
    return scheme.outputs.grid.simulate(result, *exact.aminmax()) - exact
