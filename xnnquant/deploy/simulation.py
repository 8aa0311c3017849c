"""Calls of a program's methods, run in PyTorch: exactly, or with the liberties that the runtime may take."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.conversion.heads import split_large_attention
from xnnquant.capture.reference import Outputs, copied
from xnnquant.engine.calibration.half_noise import HalfKernels
from xnnquant.engine.calibration.runner import elements
from xnnquant.engine.measure.bar import TIE_NOISE
from xnnquant.engine.measure.forms import Flow, written_inputs_of
from xnnquant.graph import attributes
from xnnquant.graph.closeness import MASK_MAGNITUDE, is_inexact
from xnnquant.graph.layers import CONVOLUTIONS, LINEAR
from xnnquant.graph.marks import runs_half
from xnnquant.graph.nodes import arguments, aten, calls, calls_to, operator_name, written_inputs
from xnnquant.graph.quantized import QUANTIZE, Unit, is_quantization
from xnnquant.graph.running import Compute, call_operator, run_graph
from xnnquant.graph.shortcuts import attention_functions
from xnnquant.graph.torch_private import pytree, schema
from xnnquant.graph.tracing import same_random_numbers
from xnnquant.runtime.suppression import is_suppression
from xnnquant.runtime.targets import Call

_MANY_SCORES = 1 << 22
_ROUNDING_NOISE = 2.0**-8  # of each value, before it is rounded: up to half a step
_DECISION_NOISE = 0.05  # of a tensor's spread, before it becomes an index, a count or a truth value
_ORDERING = {"sort", "argsort", "topk", "argmax", "argmin", "max", "min", "median", "max_pool2d_with_indices"}
_EXACT_TESTS = {"eq", "ne", "isnan", "isinf", "isfinite", "isneginf", "isposinf"}


def simulate(
    graphs: Mapping[str, GraphModule], sequence: Sequence[Call], noise_seed: int | None = None
) -> list[Outputs | None]:
    """Each call's flat outputs, starting from the first state. A call that fails gives None, and changes no state.

    As in a program, the inputs that a method writes to come first. Without noise, the random numbers are the model's.
    """
    if noise_seed is None:
        return _run(graphs, sequence, _Exact, seed=0)
    generator = torch.Generator().manual_seed(noise_seed)
    return _run(graphs, sequence, functools.partial(_Noisy, generator=generator), seed=noise_seed + 1)


def simulate_on_arm(graphs: Mapping[str, GraphModule], sequence: Sequence[Call]) -> list[Outputs | None]:
    """With the error that Arm's kernels have in float16."""
    in_pieces = {name: _with_attention_in_pieces(graph) for name, graph in graphs.items()}
    return _run(in_pieces, sequence, lambda _: HalfKernels(), seed=0)


def _with_attention_in_pieces(graph: GraphModule) -> GraphModule:
    """As the program has it. Modelling the error takes many passes over the scores, which are quicker in the cache."""
    if not any(runs_half(node) and elements(node) > _MANY_SCORES for node in calls_to(graph, aten.bmm.default)):
        return graph
    copy = attributes.copy_graph(graph)
    split_large_attention(copy)
    return copy


def simulate_a_rival(graphs: Mapping[str, GraphModule], sequence: Sequence[Call], seed: int) -> list[Outputs | None]:
    """With near ties settled at random, and with other random numbers. There are no answers without graphs."""
    return _run(graphs, sequence, _Rival, seed) if graphs else []


def simulate_float_noise(
    graphs: Mapping[str, GraphModule], sequence: Sequence[Call], seed: int
) -> list[Outputs | None]:
    """With other last bits in the layers' sums, and nothing else changed."""
    call = functools.partial(_with_float_noise, generator=torch.Generator().manual_seed(seed))
    return _run(graphs, sequence, lambda _: call, seed=0)


def _with_float_noise(node: Node, args: Any, kwargs: Any, generator: torch.Generator) -> Any:
    """The runtime adds a layer's products in another order. That shows only where results cancel."""
    if not calls(node, LINEAR, *CONVOLUTIONS) or not args[0].is_floating_point():
        return call_operator(node, args, kwargs)
    source, *others = args
    noise = torch.finfo(source.dtype).eps * torch.randn(source.shape, generator=generator, dtype=source.dtype)
    return call_operator(node, (source * (1 + noise), *others), kwargs)


def _run(
    graphs: Mapping[str, GraphModule], sequence: Sequence[Call], call_for: Callable[[GraphModule], Compute], seed: int
) -> list[Outputs | None]:
    graphs = attributes.runnable_copies(graphs)
    state = {name: _state_at_risk(graph) for name, graph in graphs.items()}
    written = {name: written_inputs_of(graph) for name, graph in graphs.items()}
    operators = {name: call_for(graph) for name, graph in graphs.items()}
    results: list[Outputs | None] = []
    with torch.no_grad(), same_random_numbers():
        torch.default_generator.manual_seed(seed)
        for method, given in sequence:
            before = [tensor.clone() for tensor in state[method]]
            inputs = copied(given)
            try:
                outputs = run_graph(graphs[method], inputs, operators[method])
            except (RuntimeError, IndexError, ValueError, AssertionError, ZeroDivisionError):
                results.append(None)
                for tensor, old in zip(state[method], before, strict=True):
                    tensor.copy_(old)
            else:
                changed = [inputs[position] for position in written[method]]
                results.append(copied([*changed, *pytree.tree_leaves(outputs)]))  # an output may be the state itself
    for graph in graphs.values():
        attributes.forget_state(graph)
    return results


def _state_at_risk(graph: GraphModule) -> list[Tensor]:
    """What a call that fails may have changed. A graph that writes only in its last nodes has no way left to fail."""
    last = set(attributes.last_stores(graph.graph))
    if all(node in last for node in graph.graph.nodes if written_inputs(node)):
        return []
    return [attributes.fetch(graph, path) for path in attributes.written_paths(graph)]


class _Exact:
    def __init__(self, module: GraphModule) -> None:
        self._attention = attention_functions(module)

    def __call__(self, node: Node, args: Any, kwargs: Any) -> Any:
        if node in self._attention:
            return self._attention[node](*args)
        return call_operator(node, args, kwargs)


class _Rival:
    """Makes each choice on values with noise in them, and goes on with the exact values."""

    def __init__(self, module: GraphModule) -> None:
        self._choices = set(Flow(module).choices)

    def __call__(self, node: Node, args: Any, kwargs: Any) -> Any:
        if node not in self._choices or operator_name(node.target) in _EXACT_TESTS:
            return call_operator(node, args, kwargs)
        exact, *others = args
        if is_suppression(node):  # besides comparing the boxes, it ranks scores, which a rounding may tie
            others[0] = _near(others[0], share_of_spread=0.0)
        operator: Any = node.target
        result = operator(_near(exact), *others, **kwargs)
        if isinstance(result, Tensor):
            return result
        values, indices = result
        dim = arguments(node)["dim"]
        chosen = exact.gather(dim, indices if indices.dim() == exact.dim() else indices.unsqueeze(dim))
        return chosen.view_as(values), indices


def _near(scores: Any, share_of_spread: float = TIE_NOISE) -> Tensor:
    """Scores that differ by less than a rounding step are tied, however little they spread."""
    finite = scores[scores.abs() < MASK_MAGNITUDE]
    spread = finite.std() if len(finite) > 1 else 0.0
    sizes = share_of_spread * spread + _ROUNDING_NOISE * scores.abs().nan_to_num(0, 0)
    return scores + sizes * torch.randn_like(scores)


class _Noisy:
    """Rounds the other way now and then, and settles near ties at random."""

    def __init__(self, module: GraphModule, generator: torch.Generator) -> None:
        self.generator = generator
        self.inexact: set[Node] = set()  # all that quantization has touched
        self._half_kernels = HalfKernels(generator.initial_seed())

    def __call__(self, node: Node, args: Any, kwargs: Any) -> Any:
        if is_quantization(node.target) or runs_half(node) or not self.inexact.isdisjoint(node.all_input_nodes):
            self.inexact.add(node)
        if runs_half(node):
            return self._half_kernels(node, args, kwargs)
        if not schema(node.target) or schema(node.target).is_mutable:
            return call_operator(node, args, kwargs)
        if not args or not isinstance(first := args[0], Tensor) or not first.is_floating_point():
            return call_operator(node, args, kwargs)
        operator: Any = node.target
        if calls(node, *QUANTIZE.values()):
            disturbed = first * (1 + _ROUNDING_NOISE * self._noise(first))
            if calls(node, QUANTIZE[Unit.TENSOR]):
                # Scales that are powers of two make many exact ties. An int8 sum rounds those up, and PyTorch to even.
                step = args[1]
                disturbed = torch.where((first / step) % 1 == 0.5, first + step / 2, disturbed)
            return call_operator(node, (disturbed, *args[1:]), kwargs)
        result = _with_float_noise(node, args, kwargs, self.generator)
        name = operator_name(operator)
        decides = any(isinstance(leaf, Tensor) and not is_inexact(leaf) for leaf in pytree.tree_leaves(result))
        may_differ = name in _ORDERING or (node in self.inexact and name not in _EXACT_TESTS)
        if decides and may_differ and not is_quantization(operator):
            finite = first[first.isfinite()]
            spread = finite.std() if len(finite) > 1 else finite.abs().sum()
            return operator(first + _DECISION_NOISE * spread * self._noise(first), *args[1:], **kwargs)
        return result

    def _noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self.generator, dtype=like.dtype)
