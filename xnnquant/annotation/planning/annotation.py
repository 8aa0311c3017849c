"""Applies the plan: one `FakeQuant` for each quantized tensor, handed to torchao through its annotations."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from xnnquant.annotation.observers.fake_quant import (
    ActivationFakeQuant,
    DynamicFakeQuant,
    FakeQuant,
    PassThroughFakeQuant,
    WeightFakeQuant,
)
from xnnquant.annotation.planning import prequantized
from xnnquant.annotation.planning.decisions import Decision, decided_nodes
from xnnquant.annotation.planning.joins import allow_separate_scales
from xnnquant.annotation.planning.operators import Kind, is_layer, kind_of
from xnnquant.annotation.planning.planner import fused_chain
from xnnquant.annotation.rewrites.activations import visible_range
from xnnquant.config.schemes import Activations, Scheme, build_observer
from xnnquant.graph import marks
from xnnquant.graph.constants import evaluate
from xnnquant.graph.editing import is_annotated
from xnnquant.graph.layers import Layer
from xnnquant.graph.nodes import aten, calls, operand, tensor_inputs

Edge = tuple[Node, Node]  # a tensor, and one operator that reads it


@dataclass
class Placement:
    """Where the fake quantizers go: after a node, for all its readers, or on one edge."""

    outputs: dict[Node, FakeQuant] = field(default_factory=dict)
    edges: dict[Edge, FakeQuant] = field(default_factory=dict)

    def fake_quants(self) -> list[FakeQuant]:
        return list(dict.fromkeys([*self.edges.values(), *self.outputs.values()]))


def place_fake_quants(module: GraphModule, *, train_all: bool | None = None) -> Placement:
    """`train_all` says whether to fake-quantize; None leaves that to each config's `is_qat`."""
    placer = _Placer(module, train_all)
    for node, decision in decided_nodes(module):
        if is_annotated(node):  # by an earlier quantizer of our kind, whose result keeps its fake quantizer
            if isinstance(spec := node.meta[Q_ANNOTATION_KEY].output_qspec, _OwnSpec):
                placer.placement.outputs[node] = spec.observer_or_fake_quant_ctr.fake_quant
        elif decision.scheme and node not in placer.fused:
            placer.place(node, decision, decision.scheme)
    placer.link_peers()
    allow_separate_scales(placer.placement.outputs, placer.placement.edges)
    return placer.placement


class _Placer:
    def __init__(self, module: GraphModule, train_all: bool | None) -> None:
        self.module, self.train_all = module, train_all
        self.placement = Placement()
        self.fused: set[Node] = set()
        self.of_float_tensor: dict[tuple[Node, object], FakeQuant] = {}
        self.ties: list[tuple[Any, Any]] = []  # pairs of fake quantizers that need one scale

    def trains(self, scheme: Scheme) -> bool:
        return scheme.is_qat if self.train_all is None else self.train_all

    def place(self, node: Node, decision: Decision, scheme: Scheme) -> None:
        kind = kind_of(node)
        name = decision.name
        edges = self.placement.edges
        if kind is Kind.EMBEDDING:
            given = scheme.weight_observer if decision.selector == prequantized.SELECTOR else None
            edges[operand(node), node] = WeightFakeQuant(
                f"{name}/weight", scheme.weights, given() if given else None, trains=self.trains(scheme), is_table=True
            )
            return
        if kind is Kind.LAYER:
            edges[operand(node, 1), node] = self.weight(Layer(node), name, scheme)
        if scheme.is_dynamic:
            source = operand(node)
            layer = Layer(node)
            fake_quant = DynamicFakeQuant(f"{name}/input", layer.dynamic_span, trains=self.trains(scheme))
            if layer.is_linear:
                edges[source, node] = self.of_float_tensor.setdefault((source, layer.dynamic_span), fake_quant)
            else:
                edges[source, node] = fake_quant
            return
        sources = [operand(node)] if is_layer(node) else tensor_inputs(node)
        for index, source in enumerate(sources):
            edges[source, node] = self.input(source, f"{name}/input{index or ''}", scheme)
        if kind is Kind.RECURRENT:
            for user in node.users:
                if calls(user, operator.getitem) and user.args[1] == 0:
                    self.placement.outputs[user] = self.activation(user, f"{name}/output", scheme, scheme.outputs)
            return
        chain = fused_chain(node)
        last = chain[-1]
        self.fused.update(chain)
        if kind in (Kind.MOVEMENT, Kind.JOIN) or node.target == aten.relu.default:
            fake_quant = PassThroughFakeQuant(f"{name}/output", scheme.outputs.grid, trains=self.trains(scheme))
            self.ties += [(fake_quant, edges[source, node]) for source in sources]
            self.placement.outputs[last] = fake_quant
        else:
            self.placement.outputs[last] = self.activation(last, f"{name}/output", scheme, scheme.outputs)

    def weight(self, layer: Layer, name: str, scheme: Scheme) -> WeightFakeQuant:
        grid = scheme.weights
        trains = self.trains(scheme)
        observer = None
        if scheme.weight_observer:
            per_channel = {"qscheme": torch.per_channel_symmetric, "ch_axis": grid.axis}
            unit = {"qscheme": torch.per_tensor_symmetric} if grid.axis is None else per_channel
            observer = build_observer(scheme.weight_observer, grid, **unit)
        is_shared = layer.has_other_calls or marks.TIED_TABLE in layer.node.meta
        learned = len(grid.blocks(evaluate(self.module, layer.weight))) if trains and scheme.learn_ranges else 0
        return WeightFakeQuant(
            f"{name}/weight", grid, observer, trains=trains, learned_scales=learned, is_shared=is_shared
        )

    def input(self, source: Node, name: str, scheme: Scheme) -> FakeQuant:
        if source in self.placement.outputs:
            return self.placement.outputs[source]
        if marks.is_constant(source):
            return ActivationFakeQuant(name, scheme.inputs.grid, trains=self.trains(scheme))
        key = source, scheme.inputs
        if key not in self.of_float_tensor:
            self.of_float_tensor[key] = self.activation(source, name, scheme, scheme.inputs)
        return self.of_float_tensor[key]

    def activation(self, node: Node, name: str, scheme: Scheme, side: Activations) -> ActivationFakeQuant:
        trains, clip = self.trains(scheme), visible_range(node)
        estimator = side.estimator("minmax" if trains or _is_answer(node) else "mse")
        learns = trains and scheme.learn_ranges
        return ActivationFakeQuant(name, side.grid, estimator, trains=trains, learns=learns, clip=clip)

    def link_peers(self) -> None:
        for group in connected(self.ties):
            leaders = [each for each in group if not isinstance(each, PassThroughFakeQuant)]
            if len(leaders) > 1:
                for fake_quant in leaders:
                    fake_quant.peers = leaders


def connected(ties: list[tuple[Any, Any]]) -> list[list[Any]]:
    """The groups of items that these pairs join, in an order that depends only on that of the pairs."""
    groups: dict[Any, list[Any]] = {}
    for pair in ties:
        small, large = sorted((groups.setdefault(item, [item]) for item in pair), key=len)
        if small is not large:
            large += small
            groups.update(dict.fromkeys(small, large))
    return list({id(group): group for group in groups.values()}.values())


def _is_answer(node: Node) -> bool:
    """Whether this tensor leaves the model through no further layer. Its extremes then matter most."""
    pending, seen = list(node.users), 0
    while pending and seen < 32:
        user, seen = pending.pop(), seen + 1
        if user.op == "output":
            return True
        if not is_layer(user):
            is_skip_connection = any(map(is_layer, user.users))  # more layers will add to it
            pending += [reader for reader in user.users if reader.op == "output" or not is_skip_connection]
    return False


class _Supplier:
    """Stands in for an observer class, so that torchao inserts a fake quantizer that exists already."""

    def __init__(self, fake_quant: FakeQuant) -> None:
        self.fake_quant, self.__name__ = fake_quant, type(fake_quant).__name__

    def with_args(self, **_: Any) -> Callable[[], FakeQuant]:
        return lambda: self.fake_quant

    def __deepcopy__(self, _: Any) -> "_Supplier":
        return self


class _OwnSpec(QuantizationSpec):
    # torchao merges neighbouring specs whose attributes agree. Having one more keeps other quantizers' apart.
    scale = None


def _spec(fake_quant: FakeQuant) -> QuantizationSpec:
    supplier: Any = _Supplier(fake_quant)
    limits = fake_quant.quant_min, fake_quant.quant_max
    axis = fake_quant.ch_axis if fake_quant.is_per_channel else None
    return _OwnSpec(fake_quant.dtype, supplier, *limits, fake_quant.qscheme, axis, fake_quant.is_dynamic)


class OwnAnnotation(QuantizationAnnotation):
    """An annotation of ours, as opposed to another quantizer's."""


def annotate(placement: Placement, converter: Callable[[GraphModule], None]) -> None:
    def annotation(node: Node) -> QuantizationAnnotation:
        fresh = OwnAnnotation(allow_implicit_sharing=False, _annotated=True)
        return node.meta.setdefault(Q_ANNOTATION_KEY, fresh)

    for fake_quant in placement.fake_quants():
        fake_quant.converter = converter
    for (source, reader), fake_quant in placement.edges.items():
        annotation(reader).input_qspec_map[source] = _spec(fake_quant)
    for node, fake_quant in placement.outputs.items():
        annotation(node).output_qspec = _spec(fake_quant)
