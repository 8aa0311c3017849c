"""Carries the fake quantizers of the deployed graph over to the calls that its nodes came from."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from types import CodeType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from xnnquant.annotation.norm_factor import factor_cancels
from xnnquant.annotation.observers.fake_quant import DynamicFakeQuant, FakeQuant, PassThroughFakeQuant, WeightFakeQuant
from xnnquant.annotation.planning.annotation import Edge
from xnnquant.annotation.planning.automatic import dynamic_choice
from xnnquant.annotation.planning.operators import Kind, kind_of
from xnnquant.config.selectors import choice_of
from xnnquant.graph import marks, origins
from xnnquant.graph.constants import evaluate
from xnnquant.graph.control_flow import SCAN
from xnnquant.graph.layers import BAGS, any_weight_of
from xnnquant.graph.nodes import (
    aten,
    calls,
    inputs_among,
    is_size,
    is_tensor,
    operand,
    operator_name,
    same_sizes,
    shape,
    value,
)
from xnnquant.qat.calls import Counterpart, Place
from xnnquant.qat.deployment import Deployed
from xnnquant.qat.formulas import ExportedModel, Formula, Unrolled, by_role, way_to
from xnnquant.qat.sites import (
    SWAPS,
    Affine,
    Body,
    CatchUp,
    Link,
    Round,
    RoundJoined,
    RoundRows,
    RoundWeight,
    Shared,
    Site,
    Step,
)
from xnnquant.qat.start import AFTER, BEFORE, IN_WEIGHT, RESCALING

_ELEMENTWISE = (Kind.ARITHMETIC, Kind.CLAMP, Kind.TABLE)
_MOVES = (
    *SWAPS,
    aten.permute.default,
    aten.reshape.default,
    aten.alias.default,
    aten.unsqueeze.default,
    aten.squeeze.dim,
)
_FOLDABLE = ("add", "sub", "mul", "div", "batch_norm", "native_batch_norm_legit_no_training")
_LONGEST_WALK = 256  # an unrolled layer is deeper than Python recurses, and finds its operands itself


class Simulation(NamedTuple):
    """How the calls of one model are fake-quantized. It names modules and tensors, so copies of the model share it."""

    sites: dict[int, Site]  # by the position of the call
    counterparts: dict[Place, list[Counterpart]]
    code: set[CodeType]  # of the functions that the deployed model runs through
    weights: dict[str, list[str]]  # for each tensor of the model that is a quantized weight, its fake quantizers


def simulation_of(deployed: Deployed, model: nn.Module) -> Simulation:
    siter, weights = _Siter(deployed, model), defaultdict(list)
    for call, nodes in siter.calls.deployed.items():
        siter.add(call, nodes)
    sites = {call: site for call, site in siter.sites.items() if site != Site()}
    layers = {call for call, nodes in siter.calls.exported.items() if any(map(any_weight_of, nodes))}
    for (source, _), fake_quant in deployed.placement.edges.items():
        if isinstance(fake_quant, WeightFakeQuant):
            weights[str(way_to(source)[0].target)].append(fake_quant.name)
    return Simulation(sites, deployed.recorder.counterparts(layers, sites), deployed.recorder.code(), dict(weights))


def call_of(node: Node) -> int | None:
    """The position of the call that this node is a part of."""
    return node.meta.get(marks.COUNTERPART)


def float_inputs(node: Node) -> list[Node]:
    """In the order of a `Call`'s operands."""
    found = inputs_among((node.args, node.kwargs))
    return [source for source in found if is_tensor(source) and value(source).is_floating_point()]


def _by_call(module: GraphModule) -> dict[int, list[Node]]:
    found = defaultdict(list)
    for node in module.graph.nodes:
        if (call := call_of(node)) is not None and not marks.is_constant(node) and not is_size(node):
            found[call].append(node)
    return dict(found)


class _Calls:
    """The nodes that stand for each of the model's calls, as it was exported and after the rewrites."""

    def __init__(self, exported: GraphModule, deployed: GraphModule) -> None:
        self._exported_graph, self._deployed_graph = exported, deployed
        self.exported, self.deployed = _by_call(exported), _by_call(deployed)

    def operands(self, call: int) -> list[Node]:
        """The exported node for each of the call's operands."""
        nodes = self.exported.get(call, [])
        found = [source for node in nodes for source in float_inputs(node) if call_of(source) != call]
        return found if sum(bool(float_inputs(node)) for node in nodes) == 1 else list(dict.fromkeys(found))

    def positions(self, call: int) -> dict[Node, list[int]]:
        """For each variable tensor that the call's deployed nodes read, the operands that hold it."""
        wanted = [index for index, source in enumerate(self.operands(call)) if not marks.is_constant(source)]
        nodes = self.deployed[call]
        sources = list(self._sources(nodes[-1], call, set())) if len(wanted) > 1 else []
        if len(sources) != len(wanted):
            read = (each for node in nodes for each in float_inputs(node) if call_of(each) != call)
            sources = list(dict.fromkeys(each for each in read if not marks.is_constant(each)))
        found = defaultdict(list)
        for source, position in zip(sources, wanted * len(sources) if len(wanted) == 1 else wanted, strict=False):
            found[source].append(position)
        return dict(found)

    def _sources(self, node: Node, call: int, seen: set[Node]) -> Iterator[Node]:
        """From left to right, which a rewrite keeps although it may emit its nodes in another order."""
        for source in float_inputs(node):
            if call_of(source) != call and not marks.is_constant(source):
                yield source
            elif call_of(source) == call and source not in seen and len(seen) < _LONGEST_WALK:
                seen.add(source)
                yield from self._sources(source, call, seen)

    def constant_operand(self, call: int, node: Node) -> tuple[int, list[Node]] | None:
        """The operand that a deployed constant is made from, and the nodes that lead from there to it."""
        way = way_to(node)
        constants = [(index, each) for index, each in enumerate(self.operands(call)) if marks.is_constant(each)]
        for is_same in (_is_same_node, self._has_same_value):  # a rewrite may have dropped the node for an equal one
            for (position, given), (index, step) in itertools.product(constants, [*enumerate(way)][::-1]):
                if is_tensor(step) and same_sizes(shape(step), shape(given)) and is_same(step, given):
                    return position, way[index + 1 :]
        return None

    def _has_same_value(self, deployed: Node, exported: Node) -> bool:
        return torch.equal(evaluate(self._deployed_graph, deployed), evaluate(self._exported_graph, exported))

    def last_folded(self, call: int) -> int:
        """The last call that a rewrite has made a part of this one, such as its batch norm or its adapter's sum."""
        last = current = call
        while True:
            users = (user for node in self.exported.get(current, ()) for user in node.users if value(user) is not None)
            readers = {call_of(user) for user in users if not is_size(user)} - {current}
            if len(readers) != 1 or (reader := readers.pop()) is None or reader in self.deployed:
                return last
            current = reader
            if any(operator_name(node.target) in _FOLDABLE for node in self.exported[current]):
                last = current

    def merged_readers(self, call: int) -> Iterator[tuple[int, int]]:
        """Where the adapters that were merged into this layer read its input: each call, and its operand."""
        own = self._erased_before(call) | {call}
        branches = self._erased_before(end := self.last_folded(call), without=own) | {end} - own
        for reader in branches:
            variables = [
                (index, each) for index, each in enumerate(self.operands(reader)) if not marks.is_constant(each)
            ]
            if len(variables) == 1 and call_of(variables[0][1]) not in {*branches, call}:
                yield reader, variables[0][0]

    def _erased_before(self, call: int, without: Collection[int] = ()) -> set[int]:
        found, pending = set[int](), [call]
        while pending:
            for producer in map(call_of, self.operands(pending.pop())):
                if producer in self.exported and not any(producer in each for each in (self.deployed, found, without)):
                    found.add(producer)
                    pending.append(producer)
        return found


def _is_same_node(deployed: Node, exported: Node) -> bool:
    return (deployed.name, deployed.target) == (exported.name, exported.target)


def _joined(output: FakeQuant | None) -> tuple[RoundJoined, ...]:
    """The step for an operator with this fake quantizer on its result, if that is a cat that needs one."""
    if isinstance(output, PassThroughFakeQuant) and output.is_read_as_int8:
        return (RoundJoined(tuple(each.name for each in output.operands)),)
    return ()


class _Siter:
    def __init__(self, deployed: Deployed, model: nn.Module) -> None:
        self.graph, self.placement, self.model = deployed.captured.graph, deployed.placement, model
        self.calls, self.readers = _Calls(deployed.exported, self.graph), Counter(self.placement.edges.values())
        self.sites: dict[int, Site] = defaultdict(Site)

    def add(self, call: int, nodes: list[Node]) -> None:
        site = self.around(call, nodes) or self.inside(call, nodes)
        # What a rewrite has folded into this call still runs after it, so its result is complete only then.
        end = self.calls.last_folded(call) if site.results else call
        self.sites[call] = site
        if end != call:
            self.sites[end], site.results = Site(results=site.results), ()
        if site.weight and (inputs := [steps for index, steps in site.operands.items() if index != site.weight[0]]):
            for reader, position in self.calls.merged_readers(call):
                self.sites[reader].operands[position] = inputs[0]

    def around(self, call: int, nodes: list[Node]) -> Site | None:
        """Steps before and after the call, if those are all that it needs."""
        site, positions = Site(), self.calls.positions(call)
        for node in nodes:
            if results := self.result_steps(node):
                if not self.only_moves_on(node):
                    return None
                site.results += results
            for source in dict.fromkeys(float_inputs(node)):
                if isinstance(fake_quant := self.placement.edges.get((source, node)), WeightFakeQuant):
                    if not node.meta.get(marks.HELPER) and not self.add_weight(site, call, node, source, fake_quant):
                        return None
                elif marks.is_constant(source):
                    self.add_constant(site, call, (source, node))
                elif steps := self.operand_steps(source, node):
                    start = self.moved_from(source, call)
                    only_rounds = all(type(step) in (Round, RoundJoined) for step in steps)
                    has_axes = isinstance(fake_quant, DynamicFakeQuant) or not only_rounds
                    if start not in positions or (has_axes and start is not source):
                        return None
                    steps = self.catch_up(source, node, call) + steps
                    if kind_of(node) is Kind.JOIN:  # each piece of one operand has a fake quantizer, with one scale
                        steps = site.operands.get(positions[start][0], ()) + steps
                    site.operands.update(dict.fromkeys(positions[start], steps))
                elif source in positions and (catch_up := self.catch_up(source, node, call)):
                    site.operands.update(dict.fromkeys(positions[source], catch_up))
        return site

    def only_moves_on(self, node: Node) -> bool:
        """Whether the rest of the node's call leaves its values as they are."""
        later = [user for user in node.users if call_of(user) == call_of(node)]
        is_rescaled = RESCALING in node.meta or any(AFTER in user.meta for user in node.users)
        return all(kind_of(user) is Kind.MOVEMENT and not is_rescaled and self.only_moves_on(user) for user in later)

    def moved_from(self, node: Node, call: int) -> Node:
        while call_of(node) == call and kind_of(node) is Kind.MOVEMENT:
            node = operand(node)
        return node

    def add_weight(self, site: Site, call: int, node: Node, weight: Node, fake_quant: WeightFakeQuant) -> bool:
        found = None if site.weight else self.calls.constant_operand(call, weight)
        if found is None or (links := self.links(found[1])) is None:
            return False
        scales_channels = kind_of(node) is Kind.LAYER and all(calls(step, aten.mul.Tensor) for step in found[1])
        if scales_channels and factor_cancels(fake_quant) and not fake_quant.held and RESCALING not in node.meta:
            links = ()
        site.weight = found[0], shape(self.calls.operands(call)[found[0]])
        returns_rows = kind_of(node) is Kind.EMBEDDING and node.meta.get(marks.OPERATOR) not in BAGS
        if returns_rows and not links and fake_quant.observer is None:
            site.body = RoundRows(fake_quant.name)
        else:
            site.operands[found[0]] = (RoundWeight(fake_quant.name, links),)
        return True

    def links(self, way: Sequence[Node]) -> tuple[Link, ...] | None:
        """None if an operator's effect on an error cannot be undone."""
        for node in way:
            is_arithmetic = calls(node, aten.mul.Tensor, aten.add.Tensor, aten.sub.Tensor)
            if not (same_sizes(shape(node), shape(operand(node))) if is_arithmetic else calls(node, *_MOVES)):
                return None
        return tuple(
            Link(node.target, Formula(self.graph, node.args[1:], self.model), dict(node.kwargs)) for node in way
        )

    def add_constant(self, site: Site, call: int, edge: Edge) -> None:
        """A number has no operand, and needs none: its own range holds it exactly."""
        constant, reader = edge
        fake_quant = self.placement.edges.get(edge)
        if fake_quant and (found := self.calls.constant_operand(call, constant)):
            position, way = found
            if all(calls(node, aten.reshape.default, aten.alias.default) for node in way):
                site.operands[position] = (Round(fake_quant.name), *_joined(self.placement.outputs.get(reader)))

    def operand_steps(self, source: Node, reader: Node) -> tuple[Step, ...]:
        steps: tuple[Step, ...] = (Affine(source.meta[BEFORE]),) if BEFORE in source.meta else ()
        fake_quant = self.placement.edges.get((source, reader))
        if fake_quant and source not in self.placement.outputs:
            steps += (Round(fake_quant.name),)
            steps = (Shared(fake_quant.name, steps),) if self.readers[fake_quant] > 1 else steps
        if (rescaling := reader.meta.get(RESCALING)) and rescaling.inputs is not None and source is reader.args[0]:
            steps += (Affine(rescaling.inputs),)
        return steps + _joined(self.placement.outputs.get(reader))

    def catch_up(self, source: Node, reader: Node, call: int) -> tuple[Step, ...]:
        if isinstance(self.model, ExportedModel) or source not in self.placement.outputs:  # a graph has one way
            return ()
        if isinstance(self.placement.outputs.get(reader), PassThroughFakeQuant) and kind_of(reader) is not Kind.JOIN:
            return ()  # a copy would end a view, and the next reader rounds anyway
        fake_quant = self.placement.edges.get((source, reader))
        is_earlier = (producer := call_of(source)) is not None and producer < call
        joined: tuple[RoundJoined, ...] = ()
        while isinstance(fake_quant, PassThroughFakeQuant):
            joined = joined or _joined(fake_quant)
            source, reader = float_inputs(source)[0], source
            fake_quant = self.placement.edges.get((source, reader))
        return (CatchUp(fake_quant.name, *joined),) if fake_quant and is_earlier else ()

    def result_steps(self, node: Node) -> tuple[Step, ...]:
        steps: list[Step] = []
        if (rescaling := node.meta.get(RESCALING)) and (rescaling.outputs is not None or rescaling.shift is not None):
            steps.append(Affine(rescaling.outputs, self.shift_before_later_factors(node, rescaling.shift)))
        if (fake_quant := self.placement.outputs.get(node)) and not isinstance(fake_quant, PassThroughFakeQuant):
            steps.append(Round(fake_quant.name))
        return (*steps, *(Affine(user.meta[AFTER]) for user in node.users if AFTER in user.meta))

    def shift_before_later_factors(self, node: Node, shift: Tensor | None) -> Tensor | None:
        """A later call that still runs, as a hard sigmoid does, may have left a factor in this layer's weight."""
        if shift is None or kind_of(node) is not Kind.LAYER:
            return shift
        for step in way_to(operand(node, 1)):
            is_later = call_of(step) != call_of(node) and call_of(step) in self.calls.deployed
            if is_later and calls(step, aten.mul.Tensor):
                shift = shift / evaluate(self.graph, operand(step, 1)).flatten()[0]
        return shift

    def inside(self, call: int, nodes: list[Node]) -> Site:
        """Steps within the call. A last layer's result is rounded after what is folded into it, as by `around`."""
        sites = {node: self.of_node(node) for node in nodes}
        results: tuple[Step, ...] = ()
        if kind_of(nodes[-1]) is Kind.LAYER and self.calls.last_folded(call) != call:
            results = sites[nodes[-1]].results
            sites[nodes[-1]].results = ()
        return Site(results=results, body=self.spelled_out(call, sites))

    def spelled_out(self, call: int, sites: dict[Node, Site]) -> Body:
        """A body that runs the operators that the call was rewritten to."""
        nodes = list(sites)
        positions = self.calls.positions(call)
        sources = {each for node in nodes for each in node.all_input_nodes if not marks.is_constant(each)}
        is_elementwise = all(kind_of(node) in _ELEMENTWISE and node.target != aten.mean.dim for node in nodes)
        has_own_operands = len(set(map(min, positions.values()))) == len(positions)
        if is_elementwise and has_own_operands and sources <= {*nodes, *positions}:
            given = {source: found[0] for source, found in positions.items()}
            return Formula(self.graph, nodes[-1], self.model, given, sites).as_body
        constants = [index for index, each in enumerate(self.calls.operands(call)) if marks.is_constant(each)]
        roles = {role: [sites[node] for node in found] for role, found in by_role(nodes).items()}
        needed = {role: found for role, found in roles.items() if any(site != Site() for site in found)}
        name = origins.module_path(nodes[0]) or type(self.model).__name__
        # Variable sizes have a recurrent layer written out under any config, and one call's sizes only a dynamic one.
        choice = dynamic_choice() if marks.NO_RANGE in nodes[0].meta else choice_of(nodes[0])
        return Unrolled(name, choice, constants, needed, is_a_loop=any(calls(node, SCAN) for node in nodes))

    def of_node(self, node: Node) -> Site:
        site = Site(results=self.result_steps(node))
        for position, source in enumerate(float_inputs(node)):
            if isinstance(fake_quant := self.placement.edges.get((source, node)), WeightFakeQuant):
                way = [*itertools.takewhile(lambda step: IN_WEIGHT in step.meta, way_to(source)[::-1])][::-1]
                site.operands[position] = (RoundWeight(fake_quant.name, self.links(way) or ()),)
            elif steps := self.operand_steps(source, node):
                site.operands[position] = steps
        return site
