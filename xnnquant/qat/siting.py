"""Carry the fake quantizers of the deployed graph over to the calls that its nodes came from."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from torch import Tensor, nn
from torch.fx import GraphModule, Node

from xnnquant.config.selectors import choice_of
from xnnquant.graph import marks, origins
from xnnquant.graph.constants import evaluate
from xnnquant.graph.nodes import aten, calls, operand, shape
from xnnquant.observers.fake_quant import DynamicFakeQuant, FakeQuant, PassThroughFakeQuant, WeightFakeQuant
from xnnquant.planning.annotation import Placement
from xnnquant.planning.operators import Kind, kind_of
from xnnquant.qat.counterparts import Counterparts, call_of, float_inputs
from xnnquant.qat.formulas import Formula
from xnnquant.qat.rescaling import AFTER, BEFORE, IN_WEIGHT, RESCALING
from xnnquant.qat.sites import Affine, Body, CatchUp, Round, Shared, Site, Step
from xnnquant.qat.unrolling import Unrolled, by_kind
from xnnquant.qat.weights import Link, RoundRows, RoundWeight
from xnnquant.training.norm_factor import factor_cancels

_ELEMENTWISE = (Kind.ARITHMETIC, Kind.CLAMP, Kind.TABLE)


def find_sites(
    graph: GraphModule, placement: Placement, counterparts: Counterparts, model: nn.Module, *, catches_up: bool
) -> dict[int, Site]:
    """By the position of the call. `catches_up` says whether an operand may come from elsewhere than in the graph."""
    siter = _Siter(graph, placement, counterparts, model, catches_up)
    for call, nodes in counterparts.deployed.items():
        siter.add(call, nodes)
    return {call: site for call, site in siter.sites.items() if site != Site()}


class _Siter:
    def __init__(
        self, graph: GraphModule, placement: Placement, counterparts: Counterparts, model: nn.Module, catches_up: bool
    ) -> None:
        self.graph, self.placement, self.counterparts = graph, placement, counterparts
        self.model, self.catches_up = model, catches_up
        self.readers = Counter(placement.edges.values())
        self.sites: dict[int, Site] = defaultdict(Site)

    def add(self, call: int, nodes: list[Node]) -> None:
        site = self.around(call, nodes) or Site(body=self.spelled_out(call, nodes))
        # What a rewrite has folded into this call still runs after it, so its result is complete only then.
        end = self.counterparts.last_folded(call) if site.results else call
        self.sites[call] = site
        if end != call:
            self.sites[end], site.results = Site(results=site.results), ()
        if site.weight and (inputs := [steps for index, steps in site.operands.items() if index != site.weight[0]]):
            for reader, position in self.counterparts.merged_readers(call):
                self.sites[reader].operands[position] = inputs[0]

    def around(self, call: int, nodes: list[Node]) -> Site | None:
        """Steps before and after the call, if those are all that it needs."""
        site, positions = Site(), self.counterparts.positions(call)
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
                    self.add_constant(site, call, source, fake_quant)
                elif steps := self.operand_steps(source, node):
                    start = self.moved_from(source, call)
                    has_axes = isinstance(fake_quant, DynamicFakeQuant) or not all(isinstance(s, Round) for s in steps)
                    if start not in positions or (has_axes and start is not source):
                        return None
                    site.operands.update(dict.fromkeys(positions[start], self.catch_up(source, node, call) + steps))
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
        found = None if site.weight else self.counterparts.constant_operand(call, weight)
        if found is None or (links := self.links(found[1])) is None:
            return False
        scales_channels = kind_of(node) is Kind.LAYER and all(calls(step, aten.mul.Tensor) for step in found[1])
        if scales_channels and factor_cancels(fake_quant) and not fake_quant.held and RESCALING not in node.meta:
            links = ()
        site.weight = found[0], shape(self.counterparts.operands(call)[found[0]])
        if kind_of(node) is Kind.EMBEDDING and not links and fake_quant.observer is None:
            site.body = RoundRows(fake_quant.name)
        else:
            site.operands[found[0]] = (RoundWeight(fake_quant.name, links),)
        return True

    def links(self, way: Sequence[Node]) -> tuple[Link, ...] | None:
        links = [link for node in way if (link := Link.of(self.graph, node, self.model))]
        return tuple(links) if len(links) == len(way) else None

    def add_constant(self, site: Site, call: int, constant: Node, fake_quant: FakeQuant | None) -> None:
        """A number has no operand, and needs none: its own range holds it exactly."""
        if fake_quant and (found := self.counterparts.constant_operand(call, constant)):
            position, way = found
            if all(calls(node, aten.reshape.default, aten.alias.default) for node in way):
                site.operands[position] = (Round(fake_quant.name),)

    def operand_steps(self, source: Node, reader: Node) -> tuple[Step, ...]:
        steps: tuple[Step, ...] = (Affine(source.meta[BEFORE]),) if BEFORE in source.meta else ()
        fake_quant = self.placement.edges.get((source, reader))
        if fake_quant and source not in self.placement.outputs:
            steps += (Round(fake_quant.name),)
            steps = (Shared(fake_quant.name, steps),) if self.readers[fake_quant] > 1 else steps
        if (rescaling := reader.meta.get(RESCALING)) and rescaling.inputs is not None and source is reader.args[0]:
            steps += (Affine(rescaling.inputs),)
        return steps

    def catch_up(self, source: Node, reader: Node, call: int) -> tuple[Step, ...]:
        if not self.catches_up or source not in self.placement.outputs:
            return ()
        if isinstance(self.placement.outputs.get(reader), PassThroughFakeQuant) and kind_of(reader) is not Kind.JOIN:
            return ()  # a copy would end a view, and the next reader rounds anyway
        fake_quant = self.placement.edges.get((source, reader))
        is_earlier = (producer := call_of(source)) is not None and producer < call
        while isinstance(fake_quant, PassThroughFakeQuant):
            source, reader = float_inputs(source)[0], source
            fake_quant = self.placement.edges.get((source, reader))
        return (CatchUp(fake_quant.name),) if fake_quant and is_earlier else ()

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
        weight = operand(node, 1)
        while weight.all_input_nodes:
            is_later = call_of(weight) != call_of(node) and call_of(weight) in self.counterparts.deployed
            if is_later and calls(weight, aten.mul.Tensor):
                shift = shift / evaluate(self.graph, operand(weight, 1)).flatten()[0]
            weight = weight.all_input_nodes[0]
        return shift

    def spelled_out(self, call: int, nodes: list[Node]) -> Body:
        """A body that runs the operators that the call was rewritten to."""
        sites, positions = {node: self.of_node(node) for node in nodes}, self.counterparts.positions(call)
        sources = {each for node in nodes for each in node.all_input_nodes if not marks.is_constant(each)}
        is_elementwise = all(kind_of(node) in _ELEMENTWISE and node.target != aten.mean.dim for node in nodes)
        if (
            is_elementwise
            and sources <= {*nodes, *positions}
            and len(set(map(min, positions.values()))) == len(positions)
        ):
            given = {source: found[0] for source, found in positions.items()}
            return Formula(self.graph, nodes[-1], given=given, sites=sites, model=self.model).as_body()
        constants = [index for index, each in enumerate(self.counterparts.operands(call)) if marks.is_constant(each)]
        kinds = {kind: [sites[node] for node in found] for kind, found in by_kind(nodes).items()}
        needed = {kind: found for kind, found in kinds.items() if any(site != Site() for site in found)}
        return Unrolled(
            origins.module_path(nodes[0]) or type(self.model).__name__, choice_of(nodes[0]), constants, needed
        )

    def of_node(self, node: Node) -> Site:
        site = Site(results=self.result_steps(node))
        for position, source in enumerate(float_inputs(node)):
            if isinstance(fake_quant := self.placement.edges.get((source, node)), WeightFakeQuant):
                way: list[Node] = []
                while IN_WEIGHT in source.meta:
                    way, source = [source, *way], operand(source)
                site.operands[position] = (RoundWeight(fake_quant.name, self.links(way) or ()),)
            elif steps := self.operand_steps(source, node):
                site.operands[position] = steps
        return site
