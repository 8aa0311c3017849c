"""How much an error in each tensor matters to a graph's outputs.

A small error e changes the output by J e. The gradient g of a random projection of the output has E[g g^T] = J^T J, so
one backward pass weighs the errors of all tensors at once.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from xnnquant.graph import attributes, marks
from xnnquant.graph.nodes import is_float32, is_tensor
from xnnquant.graph.torch_private import pytree

Projection = Callable[[Tensor, torch.Generator], Tensor]


def at_random(output: Tensor, generator: torch.Generator) -> Tensor:
    """Makes the sum of (g e)^2 a share of the output's power."""
    size = output.nan_to_num(0, 0, 0).norm().clamp(min=1e-20)
    return torch.randn(output.shape, generator=generator, dtype=output.dtype) / size


def answers(graph: GraphModule) -> list[Node]:
    """The float outputs. For an index or a truth value, the floats that it is computed from."""
    found, pending = dict[Node, None](), list(graph.graph.output_node().all_input_nodes)
    for node in pending:
        if is_float32(node) or node.op == "call_module":  # an observer
            found.update({} if marks.is_constant(node) or node.op in ("placeholder", "get_attr") else {node: None})
        elif not is_tensor(node) or not node.meta["val"].is_floating_point():
            pending += [source for source in node.all_input_nodes if source not in pending]
    return list(found)


def backward(
    graph: GraphModule,
    sample: Sequence[Any],
    wanted: Collection[Node],
    generator: torch.Generator,
    projection: Projection = at_random,
) -> dict[Node, tuple[Tensor, Tensor]]:
    """The value and the gradient of each wanted tensor. Observers are passed by, and state is left alone."""
    ends, state, values = set(answers(graph)), attributes.state_paths(graph), dict[Node, Tensor]()

    class Tracker(Interpreter):
        def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
            return args[0] if args else None

        def run_node(self, node: Node) -> Any:
            if attributes.is_closing_store(node):
                return None
            result = super().run_node(node)
            if node.op == "get_attr" and isinstance(result, Tensor):
                result = result.detach().clone() if node.target in state else result.detach()
            if node in wanted and not result.requires_grad:
                result = result.requires_grad_().clone()  # no leaf, since the graph may write to it
            if node in wanted or node in ends:
                values[node] = result
            return result

    with torch.inference_mode(False), torch.enable_grad():
        Tracker(graph).run(*pytree.tree_map_only(Tensor, Tensor.clone, list(sample)), enable_io_processing=False)
        outputs = [tensor for node, tensor in values.items() if node in ends and tensor.requires_grad]
        directions = [projection(output.detach(), generator) for output in outputs]
        try:
            found = torch.autograd.grad(outputs, [values[node] for node in wanted], directions, allow_unused=True)
        except RuntimeError:  # no output has a gradient, so each error is weighed by its own tensor's size
            found = tuple(at_random(values[node].detach(), generator) for node in wanted)
    pairs = {
        node: (values[node].detach(), torch.zeros_like(values[node]) if each is None else each.nan_to_num(0, 0, 0))
        for node, each in zip(wanted, found, strict=True)
    }
    values.clear()  # the class above is in a cycle, and would keep the autograd graph until that is collected
    return pairs
