"""Which operators float16 cannot hold, as calibration shows it: their values are too large for it, or too small."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.half import LARGEST, SMALLEST_NORMAL, half_obstacle
from xnnquant.annotation.planning.planner import plan_again
from xnnquant.annotation.planning.unbounded import before_inversions, inverted_operand
from xnnquant.engine.calibration import runner
from xnnquant.engine.calibration.dataset import Sample
from xnnquant.engine.calibration.half_attention import measure_attention
from xnnquant.engine.calibration.half_noise import channel_powers, flushed, term_powers
from xnnquant.errors import CalibrationError
from xnnquant.graph import marks
from xnnquant.graph.constants import evaluate
from xnnquant.graph.layers import Layer
from xnnquant.graph.marks import runs_half
from xnnquant.graph.nodes import arguments, aten, calls, is_float32, per_dimension
from xnnquant.graph.running import call_operator
from xnnquant.graph.torch_private import pytree

# Room for inputs that are 4 times as loud as any sample, which makes a product of two activations 16 times as large.
_HEADROOM = 16
_MOST_LOST = 1e-4  # of a tensor's power, in values that become zero: 40 dB, about what int8 leaves
_PRODUCTS = (aten.mul.Tensor, aten.div.Tensor)
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, *_PRODUCTS)


def unsafe_in_half(
    graph: GraphModule, samples: Sequence[Sample], among: Collection[Node] | None = None
) -> dict[Node, str]:
    """The operators that must not run in float16, each with its reason. By default it looks at all that could."""
    if among is None:
        among = [node for node in graph.graph.nodes if not half_obstacle(node)]
    watch = _Watch(graph, among)
    with torch.no_grad():
        runner.run(graph, samples, watch.see_result, call=watch.call)
    return watch.reasons()


def mark_unsafe_in_half(graph: GraphModule, samples: Sequence[Sample], among: Collection[Node] | None = None) -> None:
    """From here on, `half_obstacle` knows them, and `half_noise` knows each attention as it would be deployed."""
    for node, reason in unsafe_in_half(graph, samples, among).items():
        node.meta[marks.UNSAFE_IN_HALF] = reason
    if among is None or any(calls(node, aten.bmm.default) for node in among):
        for node, reason in measure_attention(graph, samples).items():
            node.meta.setdefault(marks.UNSAFE_IN_HALF, reason)


def keep_unsafe_operators_float32(graph: GraphModule, samples: Sequence[Sample], *, is_strict: bool) -> None:
    """Of those that a planned graph has in float16."""
    halves = list(filter(runs_half, graph.graph.nodes))
    if not halves:
        return
    mark_unsafe_in_half(graph, samples, halves)
    plan_again(graph)
    refused = [node.meta[marks.DECISION] for node in halves if node.meta[marks.DECISION].is_fallback]
    if is_strict and refused:
        lines = [f"  {each.name} ({each.selector}) would be {each.reason}" for each in refused]
        advice = "Give each None or an int8 config, or drop strict=True to accept these."
        raise CalibrationError("\n".join(["These layers cannot be float16:", *lines, advice]))


class _Extent:
    """Of one tensor, over all samples."""

    def __init__(self) -> None:
        self.largest = 0.0
        self.power = 0.0
        self.lost_power = 0.0

    def add(self, tensor: Tensor) -> None:
        if not tensor.numel():
            return
        self.largest = max(self.largest, _largest(tensor))
        power = float(torch.linalg.vector_norm(tensor)) ** 2
        self.power += power
        if tensor.numel() * SMALLEST_NORMAL**2 > _MOST_LOST * power:  # or it cannot lose that much
            self.lost_power += float(torch.linalg.vector_norm(tensor - flushed(tensor))) ** 2

    def fault(self, subject: str) -> str | None:
        if self.largest * _HEADROOM > LARGEST:
            return _overflow(subject, self.largest)
        if self.lost_power > _MOST_LOST * self.power:
            return f"{subject} has values that are too small for float16"
        return None


def _largest(tensor: Tensor) -> float:
    """The largest magnitude. NaN counts as infinite."""
    low, high = tensor.aminmax()
    return float(torch.maximum(-low, high).nan_to_num(torch.inf, torch.inf))


def _overflow(subject: str, magnitude: float) -> str:
    return f"{subject} reaches {magnitude:.3g}, and could overflow float16 on a louder input"


class _Watch:
    """Follows the samples through a graph."""

    def __init__(self, graph: GraphModule, watched: Collection[Node]) -> None:
        self._graph = graph
        tensors = {tensor for node in watched for tensor in (node, *node.all_input_nodes)}
        self._extents = {
            tensor: _Extent() for tensor in tensors if is_float32(tensor) and not marks.is_constant(tensor)
        }
        self._sums = dict.fromkeys(watched, 0.0)  # the largest that a running sum could be
        self._layers = {node: _LayerWatch(graph, Layer(node)) for node in watched if Layer.of(node)}
        self._before_inversions = before_inversions(graph)
        self._near_zero: set[Node] = set()

    def see_result(self, node: Node, result: Any) -> None:
        if node in self._extents:
            self._extents[node].add(result)
        if node in self._before_inversions and (result.abs() < _HEADROOM * SMALLEST_NORMAL).any():
            self._near_zero.add(node)

    def call(self, node: Node, args: Any, kwargs: Any) -> Any:
        result = call_operator(node, args, kwargs)
        if node in self._sums and result.numel():
            self._sums[node] = max(self._sums[node], self._largest_sum(node, args, result))
        if node in self._layers:
            self._layers[node].see_input(args[0])
        return result

    def _largest_sum(self, node: Node, args: Any, result: Tensor) -> float:
        """In whatever order the terms are added. A mean adds in float32."""
        if calls(node, aten.avg_pool2d.default):
            return _largest(args[0]) * math.prod(per_dimension(arguments(node)["kernel_size"], 2))
        if calls(node, aten.softmax.int, aten._softmax.default):
            return result.shape[-1] / _HEADROOM  # no input makes a term larger than 1
        if node in self._layers:
            rough = self._layers[node].largest_sum(_largest(args[0]))
        elif calls(node, aten.bmm.default):
            rough = _largest(args[0]) * _largest(args[1]) * args[0].shape[-1]
        else:
            return 0.0
        if rough * _HEADROOM <= LARGEST:
            return rough
        # No running sum is beyond the total of the terms that have the result's sign.
        magnitudes = call_operator(node, pytree.tree_map_only(Tensor, Tensor.abs, args), node.kwargs)
        return _largest(magnitudes.add_(result.abs())) / 2

    def reasons(self) -> dict[Node, str]:
        inverted = self._inverted_near_zero()
        found = {}
        for node in self._sums:
            reason = self._fault_of_tensors(node) or self._fault_of_constants(node) or self._fault_of_sums(node)
            if reason:
                found[node] = reason
            elif node in inverted:
                found[node] = "it has values near zero on their way to a division or a logarithm"
        return found

    def _fault_of_tensors(self, node: Node) -> str | None:
        for tensor in (node, *node.all_input_nodes):
            subject = "its result" if tensor is node else "its input"
            if tensor in self._extents and (fault := self._extents[tensor].fault(subject)):
                return fault
        return None

    def _fault_of_constants(self, node: Node) -> str | None:
        """No input makes them larger, so they need no room."""
        stored = [source for source in node.all_input_nodes if marks.is_constant(source)]
        constants = [evaluate(self._graph, source) for source in stored]
        if calls(node, *_ARITHMETIC):
            constants += [torch.tensor(float(each)) for each in node.args if isinstance(each, int | float)]
        for constant in constants:
            if _largest(constant) > LARGEST:
                return f"a constant of {_largest(constant):.3g} overflows float16"
            if calls(node, *_PRODUCTS) and not torch.equal(constant, flushed(constant)):
                return "a constant factor is too small for float16"
        return None

    def _fault_of_sums(self, node: Node) -> str | None:
        if self._sums[node] * _HEADROOM > LARGEST:
            return _overflow("a partial sum", self._sums[node])
        if node in self._layers and self._layers[node].loses_terms():
            return "some of its weights or input channels are too small for float16"
        return None

    def _inverted_near_zero(self) -> set[Node]:
        """The divisions by a tensor with such values, and the operators that these values come through."""
        inversions = {node for node in self._graph.graph.nodes if inverted_operand(node) in self._near_zero}
        sources = {inverted_operand(node) for node in inversions}
        for node in reversed(self._graph.graph.nodes):
            if node in sources and not Layer.of(node):
                sources.update(self._near_zero.intersection(node.all_input_nodes))
        return inversions | self._near_zero.intersection(sources)


class _LayerWatch:
    """A layer's weight, and the power of each of its input channels."""

    def __init__(self, graph: GraphModule, layer: Layer) -> None:
        self._layer = layer
        self._weight = evaluate(graph, layer.weight)
        self._gain = float(torch.linalg.vector_norm(layer.by_channel(self._weight), 1, dim=(2, 3)).max())
        self._bias = _largest(evaluate(graph, layer.bias)) if layer.bias else 0.0
        self._powers: list[Tensor] = []

    def see_input(self, source: Tensor) -> None:
        self._powers.append(channel_powers(source, self._weight))

    def largest_sum(self, largest_input: float) -> float:
        return self._gain * largest_input + self._bias

    def loses_terms(self) -> bool:
        """A tiny weight may meet a loud channel, and a large weight a channel of tiny values."""
        if not self._powers:
            return False
        powers = torch.stack(self._powers).mean(0)
        # Of normal values with the deviation s, those below a small limit t have the power 0.27 t³ / s.
        lost_powers = powers.minimum(0.27 * SMALLEST_NORMAL**3 / powers.sqrt())
        weight = self._layer.by_channel(self._weight)
        lost = term_powers(weight, lost_powers) + term_powers(weight - flushed(weight), powers)
        return bool(lost.sum() > _MOST_LOST * term_powers(weight, powers).sum())
