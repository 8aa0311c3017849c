"""How much noise each layer would add to the model's output at each precision, without lowering anything.

A small error e at a layer changes the output by J e. The gradient g of a random projection of the
output has E[g g^T] = J^T J, so one backward pass weighs the errors of all layers at once.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from xnnquant.config.schemes import Scheme
from xnnquant.graph.attributes import copy_graph, state_paths
from xnnquant.graph.layers import Layer
from xnnquant.graph.nodes import aten, operand
from xnnquant.graph.torch_private import pytree
from xnnquant.observers.grids import simulate_dynamic

_PASSES = 8


def output_noise(
    graph: GraphModule, samples: Sequence[Sequence[Any]], options: Mapping[str, Sequence[Scheme]]
) -> dict[str, list[float]]:
    """For each named node and each of its schemes, the noise as a share of the output's power."""
    graph, generator = copy_graph(graph), torch.Generator().manual_seed(0)
    totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))
    nodes = [node for node in graph.graph.nodes if node.name in options]
    for index in range(_PASSES):
        values, gradients = _backward(graph, samples[index % len(samples)], nodes, generator)
        for node, gradient in zip(nodes, gradients, strict=True):
            errors = (_error(node, values, scheme) for scheme in options[node.name])
            noises = [torch.zeros(()) if gradient is None else (gradient * error).square().sum() for error in errors]
            totals[node.name] = totals[node.name] + torch.stack(noises).nan_to_num(0) / _PASSES
    return {name: total.tolist() for name, total in totals.items()}


def _backward(
    graph: GraphModule, sample: Sequence[Any], nodes: list[Node], generator: torch.Generator
) -> tuple[dict[Node, Any], Sequence[Tensor | None]]:
    wanted = set(nodes)

    class Tracker(Interpreter):
        def run_node(self, node: Node) -> Any:
            result = super().run_node(node)
            if node.op == "get_attr" and isinstance(result, Tensor):
                return result.detach().clone() if node.target in mutated else result.detach()
            return result.requires_grad_() if node in wanted and not result.requires_grad else result

    mutated = state_paths(graph)
    tracker = Tracker(graph, garbage_collect_values=False)
    with torch.enable_grad():
        results = pytree.tree_leaves(
            tracker.run(*pytree.tree_map_only(Tensor, Tensor.clone, list(sample)), enable_io_processing=False)
        )
        outputs = [result for result in results if isinstance(result, Tensor) and result.requires_grad]
        if not outputs:  # only indices come out, so weigh each layer's error by its own size
            return tracker.env, [torch.ones(()) / tracker.env[node].detach().norm() for node in nodes]
        directions = [
            torch.randn(out.shape, generator=generator) / out.detach().nan_to_num(0, 0, 0).norm() for out in outputs
        ]
        return tracker.env, torch.autograd.grad(
            outputs, [tracker.env[node] for node in nodes], directions, allow_unused=True
        )


@torch.no_grad()
def _error(node: Node, values: Mapping[Node, Any], scheme: Scheme) -> Tensor:
    exact = values[node]
    if node.target == aten.embedding.default:
        rows = exact.reshape(-1, exact.shape[-1])
        return (scheme.weights.simulate(rows) - rows).view_as(exact)
    layer, source = Layer(node), values[operand(node)]
    weight, bias = scheme.weights.simulate(values[layer.weight]), values[layer.bias] if layer.bias else None
    if scheme.is_dynamic:
        return layer.apply(simulate_dynamic(source, -layer.channel_dim), weight, bias) - exact
    result = layer.apply(scheme.inputs.grid.simulate(source, *source.aminmax()), weight, bias)
    return scheme.outputs.grid.simulate(result, *exact.aminmax()) - exact
