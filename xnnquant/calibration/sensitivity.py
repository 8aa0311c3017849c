"""How much an error in each tensor matters to a graph's outputs.

A small error e changes the output by J e. The gradient g of a random projection of the output has E[g g^T] = J^T J, so
the sum of (g e)^2 estimates the noise that e causes, and one backward pass weighs the errors of all tensors at once.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.calibration.dataset import Sample
from xnnquant.calibration.runner import Runner
from xnnquant.config.schemes import Scheme
from xnnquant.errors import FileFormatError, summary, warn
from xnnquant.graph import attributes, marks, scratch
from xnnquant.graph.constants import evaluate
from xnnquant.graph.layers import Layer
from xnnquant.graph.nodes import aten, is_float32, is_tensor, operand
from xnnquant.observers.grids import simulate_dynamic

_PASSES = 8
_ROOM = 256 << 20  # bytes

Projection = Callable[[Tensor, torch.Generator], Tensor]
Gradients = dict[Node, tuple[Tensor, Tensor]]  # each tensor's value and gradient


def at_random(output: Tensor, generator: torch.Generator) -> Tensor:
    """Makes the noise a share of the output's power."""
    size = output.nan_to_num(0, 0, 0).norm().clamp(min=1e-20)
    return torch.randn(output.shape, generator=generator, dtype=output.dtype) / size


def as_kl(logits: Tensor, generator: torch.Generator) -> Tensor:
    """A direction whose covariance is the Fisher matrix of each token's distribution, so that noise counts as KL."""
    roots = logits.softmax(-1).sqrt_()
    direction = torch.randn(logits.shape, generator=generator).mul_(roots)
    return direction - roots.square_() * direction.sum(-1, keepdim=True)


def answers(graph: GraphModule) -> list[Node]:
    """The float outputs. For an index or a truth value, the floats that it is computed from.

    A method that returns none answers with what it stores.
    """
    stored = [operand(node, 1) for node in graph.graph.nodes if attributes.is_closing_store(node)]
    return _floats_behind(graph.graph.output_node().all_input_nodes) or _floats_behind(stored)


def _floats_behind(ends: Sequence[Node]) -> list[Node]:
    found, pending = dict[Node, None](), list(ends)
    for node in pending:
        if is_float32(node) or node.op == "call_module":  # an observer
            found.update({} if marks.is_constant(node) or node.op in ("placeholder", "get_attr") else {node: None})
        elif not is_tensor(node) or not node.meta["val"].is_floating_point():
            pending += [source for source in node.all_input_nodes if source not in pending]
    return list(found)


def gradients(
    graph: GraphModule, samples: Sequence[Sample], wanted: Collection[Node], projection: Projection = at_random
) -> Iterator[Gradients]:
    """One backward pass for each sample, in float. A constant is left out."""
    generator = torch.Generator().manual_seed(0)
    with scratch.few_pages():
        for sample in samples:
            yield (found := _backward(graph, sample, set(wanted), lambda output: projection(output, generator)))
            found.clear()  # before the next pass makes as much again


class _Keeper:
    """A backward pass needs all of a sample's activations. Those that do not fit in the room for them go to disk."""

    def __init__(self) -> None:
        self._room, self._kept = _ROOM, WeakKeyDictionary[torch.UntypedStorage, Tensor | None]()

    def __call__(self, tensor: Tensor) -> Tensor:
        if tensor.dtype != torch.float32:  # another view of the storage may have another dtype
            return tensor.detach()
        if (storage := tensor.untyped_storage()) not in self._kept:
            self._room, self._kept[storage] = self._room - storage.nbytes(), None
            if self._room < 0:
                self._kept[storage] = _on_disk(tensor.new_empty(0).set_(storage))
        if (found := self._kept[storage]) is None:
            return tensor.detach()
        return found.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def unless_weight(self, tensor: Tensor) -> Tensor:
        return self(tensor) if tensor.requires_grad else tensor


def _on_disk(tensor: Tensor) -> Tensor | None:
    """None if it is small. Where no folder takes it, as in a read-only container, the memory may still do."""
    with contextlib.suppress(FileFormatError):
        if (copy := scratch.on_disk(tensor)) is not tensor:
            return copy
    return None


def _backward(graph: GraphModule, sample: Sample, wanted: set[Node], project: Callable[[Tensor], Tensor]) -> Gradients:
    ends, outputs, keep = set(answers(graph)), list[Tensor](), _Keeper()
    values, found, zero = dict[Node, Tensor](), dict[Node, Tensor](), torch.zeros((), requires_grad=True)

    def track(node: Node, result: Any) -> Any:
        if node in wanted:
            result = result if result.requires_grad else result + zero  # no leaf, since the graph may write to it
            values[node] = keep(result)
            result.register_hook(lambda gradient: found.update({node: keep(gradient.nan_to_num(0, 0, 0))}))
        if node in ends and result.requires_grad:
            outputs.append(result)
        return result

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep.unless_weight, lambda kept: kept):
        Runner(graph, [sample]).run_up_to(None, track)
    try:
        if outputs and values:
            torch.autograd.backward(outputs, [project(output.detach()) for output in outputs], inputs=[zero])
    except RuntimeError as error:
        warn(
            "An operator of the model has no gradient, so each layer's error is weighed by its own size, and not "
            f"by its effect on the output. {summary(error, 200)}"
        )
        found.update({node: keep(project(tensor)) for node, tensor in values.items()})
    return {node: (each, found.pop(node) if node in found else torch.zeros_like(each)) for node, each in values.items()}


@torch.no_grad()
def output_noise(
    graph: GraphModule, samples: Sequence[Sample], options: Mapping[Node, Sequence[Scheme]], passes: int = _PASSES
) -> dict[Node, list[float]]:
    """For each layer and each of its schemes, the noise as a share of the output's power."""
    totals = {node: torch.zeros(len(schemes)) for node, schemes in options.items()}
    repeated = [samples[index % len(samples)] for index in range(passes)]
    for found in gradients(graph, repeated, [*options, *map(input_of, options)]):
        for node, schemes in options.items():
            noises = [(found[node][1] * _error(graph, node, found, scheme)).square().sum() for scheme in schemes]
            totals[node] += torch.stack(noises).nan_to_num(0) / passes
    return {node: total.tolist() for node, total in totals.items()}


def input_of(node: Node) -> Node:
    """A table's error is in its own result."""
    return layer.input if (layer := Layer.of(node)) else node


def _error(graph: GraphModule, node: Node, found: Gradients, scheme: Scheme) -> Tensor:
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
