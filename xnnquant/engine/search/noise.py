"""The noise that each precision of each unit would send to the output, from a few backward passes.

An error e in a tensor whose gradient is g adds (g e)^2. Neighbouring pixels err alike, so a conv's products are summed
over each channel before they are squared. A later layer's bias correction takes a channel's mean error away, so that is
left out.
"""

import heapq
import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.observers.fake_quant import ActivationFakeQuant
from xnnquant.annotation.planning.operators import Kind, kind_of
from xnnquant.annotation.planning.planner import fused_chain
from xnnquant.annotation.rewrites.activations import visible_range
from xnnquant.config.grids import ActivationGrid, simulate_dynamic
from xnnquant.config.precisions import FLOAT16, Precision, activation_dtype
from xnnquant.config.schemes import Scheme
from xnnquant.engine.calibration.half_noise import half_noise
from xnnquant.engine.calibration.sensitivity import Gradients
from xnnquant.engine.calibration.simulation import rounding_of
from xnnquant.engine.search.units import Unit
from xnnquant.engine.search.weight_noise import WeightNoises
from xnnquant.graph import marks
from xnnquant.graph.constants import evaluate
from xnnquant.graph.layers import Layer
from xnnquant.graph.nodes import aten, example_shape, is_float32, operand, sole_user, tensor_inputs, upstream
from xnnquant.graph.shortcuts import attention_functions

Ranges = Mapping[str, ActivationFakeQuant]  # by the name of their tensor

_INT8 = ActivationGrid(-128, 127)
_OUT_OF_RANGE = 1 / 32  # the share of calls that pass the extremes of a few dozen samples
_LOUDEST = 4  # of the samples: a quarter of those that a poor model is measured on


class _Source:
    """The noise of one rounding, over several samples."""

    def __init__(self) -> None:
        self._independent = 0.0
        self._by_channel: list[Tensor] = []  # for each sample: the sums of g e and of g, and the mean of e

    def add_variance(self, variance: Tensor, gradient: Tensor) -> None:
        self._independent += float((gradient.square() * variance).nansum())

    def add_error(self, error: Tensor, gradient: Tensor, *, is_map: bool) -> None:
        if not is_map:
            self._independent += float((error * gradient).square_().nansum())
            return
        positions = tuple(range(2, error.dim()))
        sums = (error * gradient).nansum(positions), gradient.sum(positions), error.nanmean(positions)
        self._by_channel.append(torch.stack(sums))

    def total(self, *, is_corrected: bool = True) -> float:
        if not self._by_channel:
            return self._independent
        if len({each.shape[2] for each in self._by_channel}) > 1:  # a variable size is no channel
            return self._independent + sum(float(each[0].square().sum()) for each in self._by_channel)
        effects, gradients, means = torch.cat(self._by_channel, 1)
        plain = effects.square().sum(0)
        if not is_corrected or len(means) <= 2:
            return self._independent + float(plain.sum())
        corrected = (effects - gradients * means.mean(0)).square().sum(0)
        return self._independent + float(plain.fmin(corrected).sum())


class _Peaks:
    """The noise that clipping will add to one tensor, on calls that pass the extremes of the samples.

    A tail that falls off exponentially passes any high level by the same mean excess, so the loudest samples show it.
    The root of twice its square is then taken off a peak, and less off the other values in the upper half.
    """

    def __init__(self) -> None:
        self._heights: list[float] = []
        self._of_a_unit_excess = _Source()

    def add(self, exact: Tensor, gradient: Tensor, *, is_map: bool) -> None:
        height = float(exact.abs().max()) if exact.numel() else 0.0
        if 0 < height < math.inf:
            self._heights.append(height)
            error = F.softshrink(exact, height / 2).div_(height / 2)
            self._of_a_unit_excess.add_error(error, gradient, is_map=is_map)

    def noise(self) -> float:
        if len(self._heights) < 2 * _LOUDEST:
            return 0.0
        *loudest, level = heapq.nlargest(_LOUDEST + 1, self._heights)
        mean_excess = statistics.fmean(loudest) - level
        return _OUT_OF_RANGE * 2 * mean_excess**2 * self._of_a_unit_excess.total() / len(self._heights)


class Noises:
    """Gathers them sample by sample. Each is a mean over those, as a share of the output's power.

    A tensor that is not among the `ranges` is rounded between each sample's extremes.
    """

    def __init__(self, graph: GraphModule, units: Sequence[Unit], crossing: Sequence[Node], ranges: Ranges) -> None:
        """`crossing` are the tensors that a reader may want in int8, though their writer is not."""
        self._graph = graph
        self._units = [unit for unit in units if unit.is_open or isinstance(unit.precisions[0], Scheme)]
        self._roundings = {name: rounding_of(each) for name, each in ranges.items()}
        own = (tensor for unit in self._units if any(map(_is_static, unit.precisions)) for tensor in _rounded(unit))
        self._rounded = list(dict.fromkeys([*own, *crossing]))
        self._maps = _feature_maps(graph)
        self._after_all_layers = _read_by_no_layer(graph)
        self._sources: dict[Hashable, _Source] = defaultdict(_Source)
        self._peaks: dict[Node, _Peaks] = defaultdict(_Peaks)
        self._weights = WeightNoises(graph, [unit.head for unit in units if _estimated_by_weights(unit)])
        self.samples = 0

    @property
    def wanted(self) -> set[Node]:
        """The tensors whose values and gradients `add` needs."""
        nodes = {node for unit in self._units for node in unit.nodes}
        nodes.update(source for node in list(nodes) for source in tensor_inputs(node))
        nodes.update(self._rounded)
        # The scores of a long attention would take most of a pass, and calibration has bounded their noise.
        tiled = attention_functions(self._graph)
        nodes -= {node for node in tiled if sole_user(node) in tiled and marks.HALF_NOISE in node.meta}
        return {node for node in nodes if is_float32(node) and not marks.is_constant(node)} | self._weights.wanted

    def add(self, found: Gradients) -> None:
        self.samples += 1
        self._weights.add(found)
        for tensor in self._rounded:
            if tensor in found:
                self._add_rounding(tensor, *found[tensor])
        values = {node: value for node, (value, _) in found.items()}
        for unit in self._units:
            for precision in unit.precisions:
                if precision not in _estimated_by_weights(unit):
                    self._add_unit(unit, precision, found, values)

    def _add_unit(self, unit: Unit, precision: Precision, found: Gradients, values: Mapping[Node, Tensor]) -> None:
        key = unit.name, precision
        if isinstance(precision, Scheme) and kind_of(unit.head) in (Kind.LAYER, Kind.EMBEDDING) and unit.head in found:
            self._add_error(key, unit.head, self._layer_error(unit.head, precision, values), found)
        if precision is not FLOAT16:
            return
        for node in unit.nodes:
            if node in found and values[node].numel() and unit.precision_of(node, precision) is FLOAT16:
                self._sources[key].add_variance(half_noise(node, values), found[node][1])

    def _add_error(self, key: Hashable, tensor: Node, error: Tensor, found: Gradients) -> None:
        self._sources[key].add_error(error, found[tensor][1], is_map=tensor in self._maps)

    def _add_rounding(self, tensor: Node, exact: Tensor, gradient: Tensor) -> None:
        limits = visible_range(tensor)
        if limits:
            exact = exact.clamp(*limits)
        is_map = tensor in self._maps
        self._sources[tensor].add_error(self._rounding_error(tensor, exact), gradient, is_map=is_map)
        self._peaks[tensor].add(exact, gradient, is_map=is_map)

    def _rounding_error(self, tensor: Node, exact: Tensor) -> Tensor:
        if tensor.name in self._roundings:
            return self._roundings[tensor.name](exact).sub_(exact)
        return _INT8.simulate(exact, *exact.aminmax()) - exact if exact.numel() else exact

    def _layer_error(self, node: Node, scheme: Scheme, values: Mapping[Node, Tensor]) -> Tensor:
        """Of its weight, and of a dynamic layer's input."""
        exact = values[node]
        if not exact.numel():
            return exact
        if node.target == aten.embedding.default:
            rows = exact.reshape(-1, exact.shape[-1])
            return (scheme.weights.simulate(rows) - rows).view_as(exact)
        layer = Layer(node)
        source = values[layer.input]
        if scheme.is_dynamic:
            source = simulate_dynamic(source, layer.dynamic_span)
        weight = scheme.weights.simulate(evaluate(self._graph, layer.weight))
        bias = evaluate(self._graph, layer.bias) if layer.bias else None
        return layer.apply(source, weight, bias).sub_(exact)

    def of_rounding(self, tensor: Node) -> float:
        return self._mean(tensor) + self._peaks[tensor].noise() + self._risk(tensor)

    def _risk(self, tensor: Node) -> float:
        """Of a map with one position, such as a gate's. It has few values, each steers a whole channel, and where they
        are saturated they have no gradient. Now and then a call has one far out of range, which loses its channel.
        """
        if tensor not in self._maps or any(size != 1 for size in example_shape(tensor)[2:]):
            return 0.0
        return _OUT_OF_RANGE / max(example_shape(tensor)[1], 1)

    def of_unit(self, unit: Unit, precision: Precision) -> float:
        """A static unit's includes the rounding of its results."""
        if isinstance(precision, Scheme) and precision in _estimated_by_weights(unit):
            of_the_input = sum(self._mean((unit.name, each)) for each in _dynamic_schemes(unit))  # as int8 shows it
            return of_the_input + self._weights.of(unit.head, precision.weights) / max(self.samples, 1)
        noise = self._mean((unit.name, precision))
        if _is_static(precision):
            noise += sum(map(self.of_rounding, _rounded(unit)))
        return noise

    def _mean(self, key: Hashable) -> float:
        if key not in self._sources:
            return 0.0
        return self._sources[key].total(is_corrected=key not in self._after_all_layers) / self.samples


def _dynamic_schemes(unit: Unit) -> list[Scheme]:
    return [each for each in unit.precisions if isinstance(each, Scheme) and each.is_dynamic]


def _estimated_by_weights(unit: Unit) -> list[Scheme]:
    """GPTQ decides the noise of 4 bits. Where all options round the input alike, the weights alone tell them apart."""
    dynamic = _dynamic_schemes(unit)
    four_bit = [each for each in dynamic if each.weights.bits == 4]
    return dynamic if four_bit and dynamic == unit.precisions else four_bit


def _is_static(precision: Precision) -> bool:
    return activation_dtype(precision) is torch.int8


def _rounded(unit: Unit) -> list[Node]:
    """The results that a static unit rounds. What only moves or joins int8 tensors keeps their steps."""
    computing = [node for node in unit.nodes if kind_of(node) in (Kind.LAYER, Kind.ARITHMETIC, Kind.TABLE)]
    return [fused_chain(node)[-1] for node in computing]


def _feature_maps(graph: GraphModule) -> set[Node]:
    """The tensors that have a conv's layout: a batch, channels, and then positions."""
    maps: set[Node] = set()
    for node in graph.graph.nodes:
        layer = Layer.of(node)
        if layer and not layer.is_linear:
            maps.update(each for each in (node, operand(node)) if _rank(each) == 1 - layer.channel_dim)
        keeps_layout = layer is None and kind_of(node) is not Kind.MOVEMENT
        if keeps_layout and any(source in maps and _rank(source) == _rank(node) for source in node.all_input_nodes):
            maps.add(node)
    return maps


def _read_by_no_layer(graph: GraphModule) -> set[Node]:
    """Not even through other operators. So no bias is left that could take the mean error of their rounding away."""
    nodes = list(graph.graph.nodes)
    read = [source for node in nodes if Layer.of(node) for source in node.all_input_nodes]
    return set(nodes) - upstream(nodes, read)


def _rank(node: Node) -> int:
    return node.meta["val"].dim() if is_float32(node) else 0
