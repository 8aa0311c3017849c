"""Calls of a program's methods, run in PyTorch: exactly, or with the liberties that the runtime may take."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.backend.targets import Call
from xnnquant.capture.reference import Outputs, copied
from xnnquant.graph import attributes
from xnnquant.graph.closeness import is_inexact
from xnnquant.graph.nodes import calls, operator_name
from xnnquant.graph.quantized import QUANTIZE, is_quantization
from xnnquant.graph.running import Runner
from xnnquant.graph.torch_private import pytree, schema
from xnnquant.graph.tracing import same_random_numbers

_ROUNDING_NOISE = 2.0**-8  # of each value, before it is rounded: up to half a step
_DECISION_NOISE = 0.05  # of a tensor's spread, before it becomes an index, a count or a truth value
_ORDERING = {"sort", "argsort", "topk", "argmax", "argmin", "max", "min", "median", "max_pool2d_with_indices"}
_EXACT_TESTS = {"eq", "ne", "isnan", "isinf", "isfinite", "isneginf", "isposinf"}


def simulate(
    graphs: Mapping[str, GraphModule], sequence: Sequence[Call], noise_seed: int | None = None
) -> list[Outputs | None]:
    """Each call's flat outputs, starting from the first state. A call that fails gives None, and changes no state."""
    graphs = attributes.runnable_copies(graphs)
    state = {name: [attributes.fetch(g, path) for path in attributes.written_paths(g)] for name, g in graphs.items()}
    generator = None if noise_seed is None else torch.Generator().manual_seed(noise_seed)
    results: list[Outputs | None] = []
    with torch.no_grad(), same_random_numbers():
        for method, inputs in sequence:
            before = [tensor.clone() for tensor in state[method]]
            runner = _Noisy(graphs[method], generator) if generator else Runner(graphs[method])
            try:
                outputs = runner.run(*copied(inputs), enable_io_processing=False)
                results.append(copied(pytree.tree_leaves(outputs)))  # an output may be the state itself
            except (RuntimeError, IndexError, ValueError, AssertionError, ZeroDivisionError):
                results.append(None)
                for tensor, old in zip(state[method], before, strict=True):
                    tensor.copy_(old)
    return results


class _Noisy(Runner):
    """Rounds the other way now and then, and settles near ties at random."""

    def __init__(self, module: GraphModule, generator: torch.Generator) -> None:
        super().__init__(module)
        self.generator = generator
        self.inexact: set[Node] = set()  # all that quantization has touched

    def run_node(self, node: Node) -> Any:
        if is_quantization(node.target) or not self.inexact.isdisjoint(node.all_input_nodes):
            self.inexact.add(node)
        if node.op != "call_function" or not schema(node.target) or schema(node.target).is_mutable:
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if not args or not isinstance(first := args[0], Tensor) or not first.is_floating_point():
            return super().run_node(node)
        operator: Any = node.target
        if calls(node, *QUANTIZE.values()):
            return operator(first * (1 + _ROUNDING_NOISE * self._noise(first)), *args[1:], **kwargs)
        result, name = operator(*args, **kwargs), operator_name(operator)
        decides = any(isinstance(leaf, Tensor) and not is_inexact(leaf) for leaf in pytree.tree_leaves(result))
        may_differ = name in _ORDERING or (node in self.inexact and name not in _EXACT_TESTS)
        if decides and may_differ and not is_quantization(operator):
            finite = first[first.isfinite()]
            spread = finite.std() if len(finite) > 1 else finite.abs().sum()
            return operator(first + _DECISION_NOISE * spread * self._noise(first), *args[1:], **kwargs)
        return result

    def _noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self.generator, dtype=like.dtype)
