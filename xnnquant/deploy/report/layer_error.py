"""Each layer's error, from the float graph and the converted graph run side by side."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from xnnquant.annotation.planning.decisions import Decision, decided_nodes
from xnnquant.annotation.planning.operators import Kind, kind_of
from xnnquant.annotation.planning.planner import fused_chain, runs_static
from xnnquant.annotation.rewrites.activations import visible_range
from xnnquant.engine.calibration.half_noise import HalfKernels
from xnnquant.graph import marks
from xnnquant.graph.attributes import last_stores, runnable_copies
from xnnquant.graph.closeness import powers, sqnr
from xnnquant.graph.constants import evaluate
from xnnquant.graph.marks import runs_half
from xnnquant.graph.nodes import arguments, aten, calls, inputs_among, is_float32, operand, sole_user
from xnnquant.graph.quantized import DEQUANTIZE, QUANTIZE, Unit
from xnnquant.graph.running import watch
from xnnquant.runtime.targets import Call


@dataclass(frozen=True)
class LayerError:
    own_sqnr: float  # with exact inputs, so only this layer's rounding counts
    accumulated_sqnr: float  # with all that went before
    low: float  # its output's int8 range, or for a float output its extremes
    high: float
    clipped: float  # the share of its float output that lies outside that range


def _is_measured(node: Node, decision: Decision) -> bool:
    return is_float32(node) and (decision.weight is not None or kind_of(node) in (Kind.ARITHMETIC, Kind.JOIN))


def _result(node: Node) -> Node:
    return fused_chain(node)[-1] if runs_static(node) else node


def _rounded_result(node: Node) -> Node:
    if (reader := sole_user(node)) and reader.meta.get(marks.SEPARATE_BIAS):
        return reader
    quantize = sole_user(_result(node)) if runs_static(node) else None
    if not calls(quantize, QUANTIZE[Unit.TENSOR]):
        return _result(node)
    rounded = next(iter(quantize.users))
    sliced = sole_user(rounded)
    has_a_spare_channel = calls(sliced, aten.slice.Tensor) and sliced.meta.get(marks.KEEPS_SCALE)
    return next(iter(next(iter(sliced.users)).users)) if sliced and has_a_spare_channel else rounded


def _unrounded(source: Node) -> Node | None:
    """None for a weight. It also looks past padding, by which conversion may have given a layer spare channels."""
    while True:
        if calls(source, *DEQUANTIZE.values()):
            if not calls(source.args[0], *QUANTIZE.values()):
                return None
            source = operand(operand(source))
        if not calls(source, aten.constant_pad_nd.default):
            return source
        source = operand(source)


def _inputs(node: Node) -> list[Node]:
    """The tensors that an operator reads at run time, as they are before any quantization for it."""
    sources = []
    for source in map(_unrounded, inputs_among((node.args, node.kwargs))):
        if isinstance(source, Node) and source.op != "get_attr" and not marks.is_constant(source):
            sources.append(source)
    return sources


def measure_layers(
    float_graphs: Mapping[str, GraphModule], graphs: Mapping[str, GraphModule], calls: Sequence[Call]
) -> dict[tuple[str, str], LayerError]:
    """By method and layer. The calls run in order, so that each finds the state that the others left."""
    float_graphs, graphs = runnable_copies(float_graphs), runnable_copies(graphs)
    if len(calls) == 1:  # no call reads the new state, which would take twice a cache's memory
        for graph in (*float_graphs.values(), *graphs.values()):
            _drop_last_stores(graph)
    comparisons = {name: _Comparison(float_graphs[name], graph) for name, graph in graphs.items()}
    for method, inputs in calls:
        with contextlib.suppress(RuntimeError, IndexError):  # the model's own code may have reset a full cache here
            comparisons[method].add(inputs)
    return {(method, name): error for method, each in comparisons.items() for name, error in each.errors().items()}


def _drop_last_stores(copy: GraphModule) -> None:
    for store in last_stores(copy.graph):
        if operand(store).op == "get_attr":
            copy.graph.erase_node(store)


class _Comparison:
    """One method's float graph and converted graph."""

    def __init__(self, reference: GraphModule, converted: GraphModule) -> None:
        self.reference, self.converted = reference, converted
        floats = {decision.name: node for node, decision in decided_nodes(reference) if _is_measured(node, decision)}
        self.pairs = pairs = {
            decision.name: (floats[decision.name], node)
            for node, decision in decided_nodes(converted)
            if decision.name in floats
        }
        # An operator that the range check returned to float has lost its fused activation.
        self.ends = {name: _result(before) if runs_static(after) else before for name, (before, after) in pairs.items()}
        self.needed = {node.name for name, (before, _) in pairs.items() for node in (self.ends[name], *_inputs(before))}
        self.by_result = {_rounded_result(after).name: name for name, (_, after) in pairs.items()}
        self.totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros(6, dtype=torch.float64))
        self.ranges: dict[str, tuple[float, float]] = {}
        self.exact: dict[str, Any] = {}
        self._half_kernels = HalfKernels()

    def add(self, inputs: Sequence[Any]) -> None:
        watch(self.reference, inputs, self._keep)
        watch(self.converted, inputs, self._compare, self._half_kernels)
        self.exact.clear()

    def _keep(self, node_name: str, value: Any) -> None:
        if node_name in self.needed:
            self.exact[node_name] = value

    def _compare(self, node_name: str, actual: Any) -> None:
        name = self.by_result.get(node_name)
        if name is None or (expected := self.exact[self.ends[name].name]).shape != actual.shape or not actual.numel():
            return
        before, after = self.pairs[name]
        result, sources = _rounded_result(after), zip(_inputs(after), _inputs(before), strict=False)
        known = {source: self.exact[in_float.name] for source, in_float in sources}
        is_alone = len(_inputs(after)) == len(_inputs(before))
        own = self._computed_from(known, result) if is_alone else actual
        if limits := visible_range(self.ends[name]):  # what its reader cannot tell apart is no error
            expected, own, actual = (tensor.clamp(*limits) for tensor in (expected, own, actual))
        low, high, margin = _range_of(result, expected, self.ranges.get(name))
        self.ranges[name] = low, high
        clipped = ((expected < low - margin) | (expected > high + margin)).sum()
        self.totals[name] += torch.cat(
            [powers(expected, own), powers(expected, actual), torch.tensor([clipped, expected.numel()])]
        )

    def _computed_from(self, known: dict[Node, Any], result: Node) -> Any:
        if not runs_half(result):
            return evaluate(self.converted, result, known)
        args, kwargs = map_arg((result.args, result.kwargs), lambda source: evaluate(self.converted, source, known))
        return self._half_kernels(result, args, kwargs)

    def errors(self) -> dict[str, LayerError]:
        return {
            name: LayerError(
                sqnr(*total[:2].tolist()), sqnr(*total[2:4].tolist()), *self.ranges[name], float(total[4] / total[5])
            )
            for name, total in self.totals.items()
        }


def _range_of(result: Node, expected: Tensor, earlier: tuple[float, float] | None) -> tuple[float, float, float]:
    """The ends of a result's range, and how far beyond them a value still rounds into it."""
    if calls(result, DEQUANTIZE[Unit.TENSOR]):
        given = arguments(result)
        low, high = ((given[end] - given["zero_point"]) * given["scale"] for end in ("quant_min", "quant_max"))
        return low, high, given["scale"] / 2
    extremes = [*map(float, expected.nan_to_num().aminmax()), *(earlier or ())]
    return min(extremes), max(extremes), 0.0
