"""The units of a large model's search: each dynamic linear and table, in int8, in a 4-bit form, or in float."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import QuantizationConfig

from xnnquant import progress
from xnnquant.annotation.planning.decisions import decided_nodes
from xnnquant.config.precisions import FLOAT32, Precision, Processor
from xnnquant.config.schemes import Scheme, read_config
from xnnquant.config.selectors import AUTOMATIC, Choice
from xnnquant.engine.algorithms.structure.tied_tables import mark_tied_tables
from xnnquant.engine.calibration.dataset import Sample
from xnnquant.engine.calibration.sensitivity import Projection, as_kl
from xnnquant.engine.search.choice import Budget, choose
from xnnquant.engine.search.configs import DYNAMIC, FOUR_BIT, FOUR_BIT_GROUPS, FOUR_BIT_WIDE_GROUPS, fitted, is_tunable
from xnnquant.engine.search.measuring import Measurement, present_choice
from xnnquant.engine.search.table import Chosen, Cost, Option, Table
from xnnquant.engine.search.units import Unit, present_precision
from xnnquant.graph import marks
from xnnquant.graph.layers import Layer, weight_of
from xnnquant.graph.nodes import aten, calls

BUDGET = "budget"  # the selector of a layer that a limit has decided, and that the default thus leaves alone
_CONFIGS = DYNAMIC, FOUR_BIT_GROUPS, FOUR_BIT_WIDE_GROUPS, FOUR_BIT
_WORTH_OF_WORK = 0.5  # so 2% more work must take 1% off the KL. It is a rule of thumb.
_STEPS_TO_A_CHOICE = 16  # operators between a router and its top-k, at most
# A layer is worth float where it takes away this many times as much of the noise as it adds of the bytes.
_WORTH_FLOAT = 2.0
_MOST_GROWTH_BY_FLOAT = 0.08  # of the int8 layers' bytes


class Probe(NamedTuple):
    """How to measure one method's noise as a KL.

    Attributes:
        tokens: How many count in each sample, so that the KL is that of one.
        projection: Weighs an error in the method's output.
    """

    samples: Sequence[Sample]
    tokens: int = 1
    projection: Projection = as_kl

    def direction(self, output: Tensor, generator: torch.Generator) -> Tensor:
        """An error e adds (g e)^2 / 2 to the KL of a sample, where g is the gradient of `projection`."""
        return self.projection(output, generator) / math.sqrt(2 * self.tokens)


def open_layers(method: str, graph: GraphModule) -> dict[str, Node]:
    """By their units' names. A tied table stays int8: at 4 bits it would be stored twice, and take as many bytes."""
    mark_tied_tables([graph])
    found = {}
    for node, decision in decided_nodes(graph):
        if decision.selector != AUTOMATIC or not is_tunable(node) or marks.TIED_TABLE in node.meta:
            continue
        layer = Layer.of(node)
        if layer is None or (layer.is_linear and not layer.has_other_calls):
            found[_unit_name(method, node)] = node
    return found


def _unit_name(method: str, node: Node) -> str:
    return f"{method} {node.name}"


def start_from(coarsest: QuantizationConfig, method: str, graph: GraphModule) -> None:
    """So that the channels are rescaled for the coarsest weights that a layer may get."""
    for node in open_layers(method, graph).values():
        if _is_router(node):
            node.meta[marks.CHOICE] = Choice(None, AUTOMATIC)
        else:
            node.meta[marks.CHOICE] = Choice(read_config(coarsest if fitted(node, coarsest) else DYNAMIC), AUTOMATIC)


def _is_router(layer: Node) -> bool:
    """Its scores choose among experts. A small error there swaps a whole expert, and it has few weights."""
    reached = list(layer.users)
    for node in reached:
        if calls(node, aten.topk.default, aten.max.dim):
            return True
        if len(reached) < _STEPS_TO_A_CHOICE and not weight_of(node):
            reached += [user for user in node.users if user not in reached]
    return False


def _schemes_of(node: Node) -> list[Precision]:
    """Int8 comes first."""
    return list(dict.fromkeys(filter(None, (fitted(node, config) for config in _CONFIGS))))


def measure(
    graphs: Mapping[str, GraphModule],
    probes: Mapping[str, Probe],
    target: Processor,
    precisions_of: Callable[[Node], list[Precision]] = _schemes_of,
) -> Table:
    """Its noise is a KL. Every option reads and writes float32, so it needs no links."""
    options: dict[str, Sequence[Option]] = {}
    with progress.stage("Ranking the layers", sum(len(probe.samples) for probe in probes.values())) as bar:
        for method, probe in probes.items():
            layers = open_layers(method, graphs[method])
            units = {name: Unit(node, [node], precisions_of(node)) for name, node in layers.items()}
            if not units:
                continue
            measurement = Measurement(graphs[method], list(units.values()), target, ranges={})
            measurement.add(probe.samples, projection=probe.direction, on_sample=bar.update)
            table = measurement.table()
            options |= {name: table.units[unit.name] for name, unit in units.items()}
    return Table(options)


def worth_float(
    graphs: Mapping[str, GraphModule], probes: Mapping[str, Probe], target: Processor
) -> dict[str, Precision]:
    """The few layers that cause most of the KL of int8, such as those that make a first token's huge values."""
    table = measure(graphs, probes, target, lambda node: [present_precision(node), FLOAT32])
    in_int8 = table.cost(present_choice(table))
    if not in_int8.noise > 0:
        return {}
    worth_of_noise = in_int8.bytes / in_int8.noise / _WORTH_FLOAT
    most_bytes = in_int8.bytes * (1 + _MOST_GROWTH_BY_FLOAT)
    chosen = choose(table, Budget("bytes", bytes=most_bytes, least_worth_of_noise=worth_of_noise))
    return {unit: FLOAT32 for unit, option in chosen.items() if option.precision is FLOAT32}


def all_in_int8(method: str, graph: GraphModule) -> dict[str, Precision]:
    return dict.fromkeys(open_layers(method, graph), read_config(DYNAMIC))


def without_groups(table: Table) -> Table:
    def has_groups(option: Option) -> bool:
        return isinstance(option.precision, Scheme) and option.precision.weights.group_size is not None

    units = {unit: [each for each in options if not has_groups(each)] for unit, options in table.units.items()}
    return dataclasses.replace(table, units=units)


def with_a_price_on_work(table: Table, most_bytes: float) -> Table:
    """For a limit on size. A token's time is that of reading the weights, and of their kernels where they have groups.

    So each option's work counts as noise, and groups are chosen only where they are worth their time.
    """
    best = table.cost(choose(table, Budget("noise", bytes=most_bytes)))
    price = _WORTH_OF_WORK * best.noise / best.work if best.work else 0.0

    def priced(option: Option) -> Option:
        return Option(option.precision, option.cost.plus(Cost(noise=price * option.cost.work)))

    return dataclasses.replace(table, units={unit: list(map(priced, own)) for unit, own in table.units.items()})


def smallest_choice(table: Table) -> Chosen:
    return choose(table, Budget("bytes"))


def give_widths(method: str, graph: GraphModule, precisions: Mapping[str, Precision]) -> None:
    for node in graph.graph.nodes:
        precision = precisions.get(_unit_name(method, node))
        if precision is not None:
            node.meta[marks.CHOICE] = Choice(precision if isinstance(precision, Scheme) else None, BUDGET)
