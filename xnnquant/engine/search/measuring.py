"""From a planned graph and samples to its `Table`."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.costs import conversion_work, graph_work, work_of
from xnnquant.annotation.planning.operators import Kind, kind_of
from xnnquant.config.precisions import FLOAT32, Precision, Processor, activation_dtype
from xnnquant.config.schemes import Scheme
from xnnquant.engine.algorithms.smoothquant import added_multiplies
from xnnquant.engine.calibration.dataset import Sample
from xnnquant.engine.calibration.sensitivity import Projection, gradients
from xnnquant.engine.measure.values import Reading
from xnnquant.engine.search.noise import Noises, Ranges
from xnnquant.engine.search.sizes import weight_bytes
from xnnquant.engine.search.table import Chosen, Cost, Link, Option, Table
from xnnquant.engine.search.units import Unit
from xnnquant.graph.nodes import is_float32

_REST = "all else"  # the name of a unit that no node has


class Measurement:
    """Bytes and work are known at once. The noise is that of the samples that have been added."""

    def __init__(self, graph: GraphModule, units: Sequence[Unit], target: Processor, ranges: Ranges) -> None:
        self._graph = graph
        self._units = units
        self._target = target
        self._owners = {node: unit for unit in units for node in unit.nodes}
        self._readers = {node: readers for node in self._owners if (readers := self._open_readers(node))}
        self._multiplies = added_multiplies(graph)
        self._smoothing_work: dict[Node, float] = defaultdict(float)
        for product, served in self._multiplies.items():
            for layer in served:
                self._smoothing_work[layer] += work_of(product, FLOAT32, target) / len(served)
        crossing = [node for node, readers in self._readers.items() if torch.int8 in _dtypes(readers)]
        self._noises = Noises(graph, units, crossing, ranges)

    def _open_readers(self, tensor: Node) -> list[Unit]:
        """The later units that read it, unless none of them and not its writer has a choice."""
        if not is_float32(tensor):
            return []
        writer = self._owners[tensor]
        owners = {self._owners[user].name: self._owners[user] for user in tensor.users if user in self._owners}
        readers = [unit for unit in owners.values() if unit.head > writer.head]
        return readers if any(unit.is_open for unit in (writer, *readers)) else []

    def add(
        self,
        samples: Sequence[Sample],
        readings: Sequence[Reading] | None = None,
        projection: Projection | None = None,
        on_sample: Callable[[], object] = lambda: None,
    ) -> None:
        """`readings` or `projection` say how the output's error is weighed, as in `gradients`."""
        wanted = self._noises.wanted
        for found in gradients(self._graph, samples, wanted, projection, readings, seed=self._noises.samples):
            self._noises.add(found)
            on_sample()

    def table(self) -> Table:
        options = {unit.name: [self._option(unit, each) for each in unit.precisions] for unit in self._units}
        links = [self._link(tensor, readers) for tensor, readers in self._readers.items()]
        table = Table(options, links)
        # Layouts are left out of the options. They still count, since a budget may be a share of the whole.
        rest = sum(graph_work(self._graph, self._target).values()) - table.cost(present_choice(table)).work
        first = self._units[0].precisions[0]
        return Table(options | {_REST: [Option(first, Cost(work=rest))]}, links)

    def _option(self, unit: Unit, precision: Precision) -> Option:
        precisions = {node: unit.precision_of(node, precision) for node in unit.nodes}
        work = sum(self._work(node, own) for node, own in precisions.items())
        for node, own in precisions.items():
            wanted = {activation_dtype(precisions.get(user, precision)) for user in node.users}
            work += sum(conversion_work(node, activation_dtype(own), each, self._target) for each in wanted)
        size = sum(weight_bytes(node, own) for node, own in precisions.items())
        return Option(precision, Cost(size, work, self._noises.of_unit(unit, precision)))

    def _work(self, node: Node, precision: Precision) -> float:
        """A multiply that smoothing has added counts for its layers, since it goes if they leave int8."""
        if node in self._multiplies:
            return 0.0
        smoothing = self._smoothing_work[node] if isinstance(precision, Scheme) else 0.0
        return work_of(node, precision, self._target) + smoothing

    def _link(self, tensor: Node, readers: Sequence[Unit]) -> Link:
        writer = self._owners[tensor]
        conversions = {}
        for source, result in itertools.product(_dtypes([writer]), _dtypes(readers)):
            if source != result and not _would_leave_int8(writer, readers, source, result):
                noise = self._noises.of_rounding(tensor) if result is torch.int8 else 0.0
                conversions[source, result] = Cost(0, conversion_work(tensor, source, result, self._target), noise)
        return Link(writer.name, [reader.name for reader in readers], conversions)


def present_choice(table: Table) -> Chosen:
    """The precisions that the graph had when it was measured."""
    return {unit: options[0] for unit, options in table.units.items()}


def _dtypes(units: Iterable[Unit]) -> list[torch.dtype]:
    return list(dict.fromkeys(activation_dtype(precision) for unit in units for precision in unit.precisions))


def _would_leave_int8(writer: Unit, readers: Sequence[Unit], source: torch.dtype, result: torch.dtype) -> bool:
    """A lookup table is int8 only between others that are, so it cannot be chosen beside a conversion."""
    if result is torch.int8:
        return any(kind_of(each.head) is Kind.TABLE and torch.int8 in _dtypes([each]) for each in readers)
    is_lone_table = all(kind_of(node) is not Kind.ARITHMETIC for node in writer.nodes)
    return source is torch.int8 and kind_of(writer.head) is Kind.TABLE and is_lone_table
