"""A table whose choices can be written as ordinary selectors, so that a recipe gives the same program."""

from collections.abc import Sequence

import torch
from torch.fx import GraphModule, Node

from xnnquant.annotation import pipeline
from xnnquant.annotation.planning.decisions import decided_nodes, decision_of
from xnnquant.annotation.planning.planner import runs_static
from xnnquant.config.precisions import FLOAT16, FLOAT32, PHONE, Precision, Processor, activation_dtype
from xnnquant.config.schemes import Scheme
from xnnquant.config.selectors import Config
from xnnquant.config.settings import Settings
from xnnquant.engine.calibration.dataset import Dataset
from xnnquant.engine.calibration.half_limits import mark_unsafe_in_half
from xnnquant.engine.calibration.observing import observe
from xnnquant.engine.calibration.sample_counts import affordable, enough
from xnnquant.engine.search.configs import DYNAMIC, FOUR_BIT, FOUR_BIT_GROUPS, STATIC, fitted, is_tunable
from xnnquant.engine.search.measuring import Measurement
from xnnquant.engine.search.observing_again import static_ranges
from xnnquant.engine.search.table import Chosen, Cost, Option, Table
from xnnquant.engine.search.units import Unit, give_precisions, units_of
from xnnquant.graph import marks, origins
from xnnquant.graph.attributes import copy_graph
from xnnquant.graph.layers import own_weight_path

_CONFIGS = DYNAMIC, STATIC, FOUR_BIT_GROUPS, FOUR_BIT
# These are rules of thumb, which bound the time. The builds correct what they leave uncertain.
_PASSES = 8
_SAMPLES_FOR_RANGES = 8


class SelectableTable:
    """Of a planned graph whose channels are rescaled.

    For speed, the operators between the layers are chosen too. They have no size, so otherwise they follow the layer
    before them, as they do under a selector, and a layer's activations stay static or dynamic.
    """

    def __init__(self, graph: GraphModule, dataset: Dataset, settings: Settings, *, for_speed: bool) -> None:
        self._graph = graph
        self._for_speed = for_speed
        with_half = settings.target == PHONE
        if with_half:
            mark_unsafe_in_half(graph, dataset.fitted)
        self._units = units_of(graph, with_half=with_half, schemes=self._schemes)
        for unit in self._units:
            if not self._is_selectable(unit):
                unit.precisions = unit.precisions[:1]
            elif unit.is_open and FLOAT32 not in unit.precisions:  # the default never gives a table that
                unit.precisions.append(FLOAT32)
        self._names = layer_selectors(graph)
        self._leaders = {} if for_speed else self._find_leaders()
        measured = measure(
            graph, quickly_observed(graph, dataset, settings), self._units, dataset, settings.target, _PASSES
        )
        self.table = measured if for_speed else self._by_leader(measured)

    def _schemes(self, node: Node) -> list[Scheme]:
        if not is_tunable(node):
            return []
        schemes = filter(None, (fitted(node, config) for config in _CONFIGS))
        return [each for each in schemes if self._for_speed or each.is_dynamic != runs_static(node)]

    def _is_selectable(self, unit: Unit) -> bool:
        decision = decision_of(unit.head)
        if decision and decision.weight:
            return is_tunable(unit.head)
        if self._for_speed:
            return marks.CALL in unit.head.meta
        return runs_static(unit.head)

    def _find_leaders(self) -> dict[str, Unit]:
        """The unit that each open one goes by: a layer's first call, or the last static layer before an operator."""
        leaders = {}
        first_calls: dict[str, Unit] = {}
        last_static = None
        for unit in self._units:
            if unit.is_open and is_tunable(unit.head):
                leaders[unit.name] = first_calls.setdefault(self._names[unit.head], unit)
                last_static = leaders[unit.name] if runs_static(unit.head) else last_static
            elif unit.is_open and last_static:
                leaders[unit.name] = last_static
        return leaders

    def _by_leader(self, measured: Table) -> Table:
        """Each leader's noise includes that of all that follows it. The other units stay as they are."""
        units = {}
        for unit in self._units:
            leader = self._leaders.get(unit.name)
            if leader is None:
                units[unit.name] = measured.units[unit.name][:1]
            elif leader is unit:
                units[unit.name] = measured.units[unit.name]
            else:
                units[leader.name] = [_with_noise_of(unit, option, measured) for option in units[leader.name]]
        return Table(units)

    def _precision(self, unit: Unit, chosen: Chosen) -> Precision:
        leader = self._leaders.get(unit.name, unit)
        return _following(unit, chosen[leader.name].precision) if leader is not unit else chosen[unit.name].precision

    def planned(self, chosen: Chosen) -> GraphModule:
        """A copy of the graph, with this choice."""
        graph = copy_graph(self._graph)
        give_precisions(graph, self._units, {unit.name: self._precision(unit, chosen) for unit in self._units})
        return graph

    def selectors(self, chosen: Chosen) -> dict[str, Config]:
        """Where the calls of one layer differ, it gets the largest of their precisions."""
        found: dict[str, Config] = {}
        units = [unit for unit in self._units if unit.is_open and unit.name in chosen]
        for unit in sorted(units, key=lambda unit: chosen[unit.name].cost.bytes):
            precision = chosen[unit.name].precision
            if is_tunable(unit.head):
                configs = configs_of(unit.head)
                if precision in configs:
                    found[self._names[unit.head]] = configs[precision]
            elif precision != unit.precisions[0]:
                calls = [node.meta[marks.CALL] for node in unit.nodes if marks.CALL in node.meta]
                found |= dict.fromkeys(calls, torch.float16 if precision is FLOAT16 else None)
        return found


def _following(unit: Unit, leading: Precision) -> Precision:
    if is_tunable(unit.head):
        return leading if leading in unit.precisions else FLOAT32
    return unit.precisions[0] if activation_dtype(leading) is torch.int8 else FLOAT32


def _with_noise_of(follower: Unit, leading: Option, measured: Table) -> Option:
    own = measured.option(follower.name, _following(follower, leading.precision))
    return Option(leading.precision, leading.cost.plus(Cost(noise=own.cost.noise)))


@torch.no_grad()
def quickly_observed(planned: GraphModule, dataset: Dataset, settings: Settings) -> GraphModule:
    """A copy with plain rounding and the ranges of a few samples, which skips the engine's steps."""
    observed = pipeline.observe(settings, copy_graph(planned)).eval()
    observe(observed, dataset, affordable(planned, dataset.fitted, _SAMPLES_FOR_RANGES))
    return observed


@torch.no_grad()
def measure(
    graph: GraphModule, observed: GraphModule, units: Sequence[Unit], dataset: Dataset, target: Processor, passes: int
) -> Table:
    """With the ranges of `observed`."""
    measurement = Measurement(graph, units, target, static_ranges(observed))
    measurement.add([dataset.fitted[index % len(dataset.fitted)] for index in range(enough(graph, passes))])
    return measurement.table()


def configs_of(layer: Node) -> dict[Precision, Config]:
    """What a selector must name, for each precision that a budget may give this layer."""
    found: dict[Precision, Config] = {FLOAT32: None, FLOAT16: torch.float16}
    for config in _CONFIGS:
        scheme = fitted(layer, config)
        if scheme:
            found.setdefault(scheme, config)
    return found


def layer_selectors(graph: GraphModule) -> dict[Node, str]:
    """For each call of a layer. One that has others within it, such as an adapter, goes by its weight's name."""
    names = {node: decision.name.partition("#")[0] for node, decision in decided_nodes(graph) if decision.weight}
    parents = {parent for name in names.values() for parent in origins.prefixes(name)[:-1]}
    return {node: (own_weight_path(node) or name) if name in parents else name for node, name in names.items()}
