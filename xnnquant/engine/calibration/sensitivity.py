"""How much an error in each tensor matters to a graph's outputs.

A small error e changes the output by J e. The gradient g of a random projection of the output has E[g g^T] = J^T J, so
the sum of (g e)^2 estimates the noise that e causes, and one backward pass weighs the errors of all tensors at once.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.engine.calibration import runner
from xnnquant.engine.calibration.dataset import Sample
from xnnquant.engine.calibration.runner import Runner
from xnnquant.engine.measure import answers
from xnnquant.engine.measure.forms import Flow, cuts_of
from xnnquant.engine.measure.values import AMPLE_VALUES, Reading
from xnnquant.errors import FileFormatError, summary, warn
from xnnquant.graph import scratch
from xnnquant.graph.nodes import before_observers
from xnnquant.graph.tracing import same_random_numbers

_FEW_VALUES = 256  # an answer with more has enough of each channel, or too many channels to tell apart
_ROOM = 256 << 20  # bytes

Projection = Callable[[Tensor, torch.Generator], Tensor]
Gradients = dict[Node, tuple[Tensor, Tensor]]  # each tensor's value and gradient


def at_random(reading: Reading, output: Tensor, generator: torch.Generator) -> Tensor:
    """Makes the noise of each of the output's parts a share of that part's power."""
    return torch.randn(output.shape, generator=generator, dtype=output.dtype) * reading.weights(output)


def as_kl(logits: Tensor, generator: torch.Generator) -> Tensor:
    """A direction whose covariance is the Fisher matrix of each token's distribution, so that noise counts as KL."""
    roots = logits.softmax(-1).sqrt_()
    direction = torch.randn(logits.shape, generator=generator).mul_(roots)
    return direction - roots.square_() * direction.sum(-1, keepdim=True)


def readings_of(
    graph: GraphModule, nodes: Sequence[Node], samples: Sequence[Sample], seen: Sequence[Sequence[Tensor]] = ()
) -> list[Reading]:
    """How to read these tensors. `seen` has each one's values in other samples, which may do.

    One sample shows the scales of a large tensor's channels. It takes several for a small tensor, and to tell an
    offset from something that varies between samples.
    """
    values = [list(each) for each in seen] or [[] for _ in nodes]
    waiting = list(dict.fromkeys(samples))

    def from_so_many(count: int) -> list[Reading]:
        missing = max(count - min(map(len, values), default=count), 0)
        found = dict(zip(nodes, values, strict=True))
        with torch.no_grad(), same_random_numbers():
            runner.run(graph, waiting[:missing], lambda node, value: found[node].append(value), watched=found)
        del waiting[:missing]
        return [Reading.of(own, cuts_of(node)) for node, own in found.items()]

    if any(runner.elements(before_observers(node)) <= _FEW_VALUES for node in nodes):
        return from_so_many(AMPLE_VALUES)
    readings = from_so_many(1)
    return from_so_many(AMPLE_VALUES) if any(each.has_offsets for each in readings) else readings


def gradients(
    graph: GraphModule,
    samples: Sequence[Sample],
    wanted: Collection[Node],
    projection: Projection | None = None,
    readings: Sequence[Reading] | None = None,
    *,
    seed: int = 0,
) -> Iterator[Gradients]:
    """One backward pass for each sample, in float. A constant is left out.

    Args:
        projection: Weighs the errors of the outputs. By default each part of each judged tensor counts the same.
        readings: Of the judged tensors, if they are known. Otherwise these samples show them.
    """
    if not samples:
        return
    projections = (
        dict.fromkeys(answers.returned(graph), projection) if projection else _by_part(graph, samples, readings)
    )
    generator = torch.Generator().manual_seed(seed)
    with scratch.few_pages():
        for sample in samples:
            yield (found := _backward(graph, sample, set(wanted), projections, generator))
            found.clear()  # before the next pass makes as much again


def _by_part(
    graph: GraphModule, samples: Sequence[Sample], readings: Sequence[Reading] | None
) -> dict[Node, Projection]:
    judged = answers.judged(graph, Flow(graph))
    if readings is None or len(readings) != len(judged):
        readings = readings_of(graph, judged, samples)
    return {node: functools.partial(at_random, reading) for node, reading in zip(judged, readings, strict=True)}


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


def _backward(
    graph: GraphModule,
    sample: Sample,
    wanted: set[Node],
    projections: Mapping[Node, Projection],
    generator: torch.Generator,
) -> Gradients:
    outputs, keep = dict[Node, Tensor](), _Keeper()
    values, found, zero = dict[Node, Tensor](), dict[Node, Tensor](), torch.zeros((), requires_grad=True)

    def track(node: Node, result: Any) -> Any:
        if node in wanted:
            result = result if result.requires_grad else result + zero  # no leaf, since the graph may write to it
            values[node] = keep(result)
            result.register_hook(lambda gradient: found.update({node: keep(gradient.nan_to_num(0, 0, 0))}))
        if node in projections and result.requires_grad:
            outputs[node] = result
        return result

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep.unless_weight, lambda kept: kept):
        Runner(graph, [sample], watched={*wanted, *projections}).run_up_to(None, track)
    try:
        if outputs and values:
            directions = [projections[node](output.detach(), generator) for node, output in outputs.items()]
            torch.autograd.backward(list(outputs.values()), directions, inputs=[zero])
    except RuntimeError as error:
        warn(
            "An operator of the model has no gradient, so each layer's error is weighed by its own size, and not "
            f"by its effect on the output. {summary(error, 200)}"
        )
        found.update({node: keep(at_random(Reading(), tensor, generator)) for node, tensor in values.items()})
    return {node: (each, found.pop(node) if node in found else torch.zeros_like(each)) for node, each in values.items()}
