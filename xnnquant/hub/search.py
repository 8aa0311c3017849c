"""A task's program for a limit on its KL or on its size, from the one search.

Rounding makes up for the errors of the layers before, so it is done once the precisions are chosen, from estimates.
A large model has room for one build at a time, so each takes the place of the last.
"""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant import progress
from xnnquant.annotation import pipeline
from xnnquant.capture.exporting import FORWARD
from xnnquant.config.precisions import Precision
from xnnquant.config.settings import Settings
from xnnquant.deploy.program import Program
from xnnquant.deploy.tuning.budget import size_of
from xnnquant.engine import ptq
from xnnquant.engine.calibration import runner
from xnnquant.engine.calibration.dataset import Sample
from xnnquant.engine.calibration.gains import Gain
from xnnquant.engine.calibration.simulation import copy_observed, rounding_of
from xnnquant.engine.measure import answers
from xnnquant.engine.search import sizes, weight_widths
from xnnquant.engine.search.configs import is_int8
from xnnquant.engine.search.correcting import NEAR_NOISE, Builder, Limit, meet
from xnnquant.engine.search.observing_again import observed_like
from xnnquant.engine.search.table import Chosen, Table
from xnnquant.engine.search.weight_widths import Probe
from xnnquant.errors import ConfigError
from xnnquant.graph.attributes import copy_graph
from xnnquant.graph.closeness import divergences
from xnnquant.hub.building import program_of
from xnnquant.hub.memory import give_back_memory
from xnnquant.hub.scoring import Script, play
from xnnquant.hub.task import Task

DEFAULT_KL = 0.05


def check_max_kl(max_kl: object) -> None:
    if max_kl is not None and (isinstance(max_kl, bool) or not isinstance(max_kl, int | float) or not max_kl > 0):
        raise ConfigError(f"max_kl={max_kl!r} must be a positive number, such as {DEFAULT_KL}.")


class Choosing(NamedTuple):
    """The text that the search holds to a KL. No figure for a report may come from it."""

    scripts: Sequence[Script]  # for the runtime
    samples: Sequence[Sample]  # the same, for the graph, which gives the logits of every token
    counted: Sequence[Tensor | slice]  # for each sample, the rows of those that its script has

    @torch.no_grad()
    def simulated_kl(self, observed: GraphModule, device: torch.device) -> float:
        (output,) = answers.returned(observed)
        found: list[Tensor] = []

        def compare(node: Node, logits: Any) -> None:
            if node is output:
                index = len(found)
                wanted = self.scripts[index].log_probabilities.to(device)
                found.append(divergences(wanted, logits[0, self.counted[index]]))

        give_back_memory()
        with progress.stage("Measuring the KL"):
            runner.Runner(observed, self.samples, rounding_of, device).run_up_to(None, compare)
        return float(torch.cat(found).double().mean())


class TaskSearch:
    """Chooses between 4 and 8 bits for the layers of the methods that have `probes`. The others are quantized once.

    Args:
        rescales_first: Rescale the channels once, before the layers are ranked, and not in each build. That is for
            graphs that start from 4 bits, whose rescaling changes the ranking.
    """

    def __init__(
        self, task: Task, settings: Settings, probes: Mapping[str, Probe], *, rescales_first: bool = True
    ) -> None:
        self.task = task
        self._settings = settings
        self._probes = probes
        self._settings_of_a_build = settings
        self._gains: list[Gain] = []
        if rescales_first:
            rescaled, self._gains = ptq.rescale(task.planned, task.dataset, settings)
            self._settings_of_a_build = settings.without_rescaling()
            for name, graph in task.graphs.items():  # this frees the weights from before
                graph.captured = dataclasses.replace(graph.captured, graph=rescaled[name])
        self._chosen: Chosen = {}
        self._result: ptq.Result | None = None
        self._program: Program | None = None

    def best(self, max_kl: float | None, max_bytes: float | None, choosing: Choosing) -> Program:
        """The smallest program within the KL. Where that is too large, or has no limit, the best within the size."""
        if max_kl is None and max_bytes is not None:
            return self.within_size(max_bytes)
        limit = Limit("noise", DEFAULT_KL if max_kl is None else max_kl, least="bytes")
        by_kl = _ByKl(self, choosing, limit.most)
        # Groups are slower in prefill, so they only stand in for rotation where the user has switched that off.
        has_groups = self._settings.recovery.rotate is False
        kl = meet(limit, self._table if has_groups else weight_widths.without_groups(self._table), by_kl)
        if max_bytes is not None and size_of(self.program()) > max_bytes:
            self.within_size(max_bytes)
            kl = by_kl.on_the_runtime()
        if max_kl is not None and kl > max_kl:
            reach = "With every open layer in int8" if max_bytes is None else f"Within {max_bytes:.0f} bytes"
            raise ConfigError(f"No program reaches a KL of {max_kl}. {reach}, it is {kl:.2g}. Allow more.")
        program = self.program()
        if kl > DEFAULT_KL and max_kl is None:
            program.notes.append(f"The KL is over {DEFAULT_KL}, though all layers that xnnquant chooses for are int8.")
        program.notes.append(
            f"The precisions were chosen on text where the KL is {kl:.2g}. The report's figures are from other text."
        )
        return program

    def within_size(self, max_bytes: float) -> Program:
        smallest = weight_widths.smallest_choice(self._table)
        graphs = self._decided(self.task.graphs, _precisions(smallest)).values()
        sizes.require_room(graphs, max_bytes)
        corrects = self._settings.recovery.correct_bias is not False
        estimate = sum(sizes.program_bytes(graph, may_gain_biases=corrects) for graph in graphs)
        limit = Limit.on_bytes(max_bytes, beside=estimate - self._table.cost(smallest).bytes)
        table = weight_widths.with_a_price_on_work(self._table, limit.most - limit.beside)
        size = meet(limit, table, _BySize(self))
        if size > max_bytes:
            raise sizes.too_small(max_bytes, size)
        return self.program()

    def in_int8(self, exceptions: Mapping[str, Precision]) -> Program:
        """All methods are quantized in one run. `exceptions` are by the names of their units."""
        precisions: dict[str, Precision] = {}
        for name in self._probes:
            precisions |= weight_widths.all_in_int8(name, self.task.planned[name])
        result = self._run(self.task.graphs, {**precisions, **exceptions})
        return program_of(self.task, result._replace(gains=self._gains + result.gains), self._settings)

    def settled_graphs(self) -> dict[str, GraphModule]:
        """The converted graphs of the methods that are not searched."""
        observed = self._settled.observed if self._settled else {}
        return {name: pipeline.convert(copy_observed(graph)) for name, graph in observed.items()}

    @functools.cached_property
    def _settled(self) -> ptq.Result | None:
        others = [name for name in self.task.graphs if name not in self._probes]
        return self._run(others, {}) if others else None

    @functools.cached_property
    def _table(self) -> Table:
        give_back_memory()
        return weight_widths.measure(self.task.planned, self._probes, self._settings.target)

    def _decided(self, methods: Collection[str], precisions: Mapping[str, Precision]) -> dict[str, GraphModule]:
        graphs = {name: copy_graph(self.task.planned[name]) for name in methods}
        for name, graph in graphs.items():
            weight_widths.give_widths(name, graph, precisions)
            pipeline.decide(self._settings, graph)
        return graphs

    def _run(self, methods: Collection[str], precisions: Mapping[str, Precision]) -> ptq.Result:
        give_back_memory()
        return ptq.run(self._decided(methods, precisions), self.task.dataset, self._settings_of_a_build)

    def round(self, chosen: Chosen) -> ptq.Result:
        self._result = None
        self._program = None
        self._chosen = chosen
        self._result = self._run(self._probes, _precisions(chosen))
        return self._result

    def widen(self, chosen: Chosen) -> ptq.Result | None:
        """Int8 needs no careful rounding, so the other layers keep their integers. None unless all go to int8."""
        changed = {unit: option.precision for unit, option in chosen.items() if option != self._chosen[unit]}
        if self._result is None or not all(map(is_int8, changed.values())):
            return None
        self._program = None
        self._chosen = chosen
        observed = {}
        for name, graph in self._result.in_float.items():
            weight_widths.give_widths(name, graph, changed)
            pipeline.decide(self._settings, graph)
            observed[name] = observed_like(
                graph, self._result.observed[name], self.task.dataset.only(name), self._settings
            )
        self._result = self._result._replace(observed=observed)
        return self._result

    def program(self) -> Program:
        """Of the last choice. It is converted from copies, so that the choice can still be widened."""
        if self._program is None:
            results = [each for each in (self._settled, self._result) if each]
            copies = results[0]._replace(
                in_float={name: copy_graph(graph) for each in results for name, graph in each.in_float.items()},
                observed={name: copy_observed(graph) for each in results for name, graph in each.observed.items()},
                gains=self._gains + [gain for each in results for gain in each.gains],
                notes=[note for each in results for note in each.notes],
            )
            self._program = program_of(self.task, copies, self._settings)
        return self._program


def _precisions(chosen: Chosen) -> dict[str, Precision]:
    return {unit: option.precision for unit, option in chosen.items()}


class _BySize(Builder):
    def __init__(self, search: TaskSearch) -> None:
        self._search = search

    def build(self, chosen: Chosen) -> float:
        self._search.round(chosen)
        return self.confirm()

    def confirm(self) -> float:
        return size_of(self._search.program())


class _ByKl(Builder):
    def __init__(self, search: TaskSearch, choosing: Choosing, max_kl: float) -> None:
        self._search = search
        self._choosing = choosing
        self._max_kl = max_kl
        self._simulated = 0.0

    def build(self, chosen: Chosen) -> float:
        return self._measured(self._search.round(chosen))

    def amend(self, chosen: Chosen, aim: float) -> float:
        """The layers after a widened one still make up for errors that are gone, which can undo the gain.

        Such a miss says nothing about the choice, so no more bytes are spent before it has been rounded afresh.
        """
        widened = self._search.widen(chosen)
        if widened and self._measured(widened) <= aim:
            return self._simulated
        del widened  # there is room for one build
        return self.build(chosen)

    def _measured(self, result: ptq.Result) -> float:
        self._simulated = self._choosing.simulated_kl(result.observed[FORWARD], self._search.task.dataset.device)
        return self._simulated

    def confirm(self) -> float:
        may_differ = NEAR_NOISE[0] * self._max_kl <= self._simulated <= self._max_kl
        return self.on_the_runtime() if may_differ else self._simulated

    def on_the_runtime(self) -> float:
        task = self._search.task
        lowered = self._search.program().build(verify=False)
        give_back_memory()
        kl = play(task.contract.load(lowered.program, task.files), self._choosing.scripts).kl
        give_back_memory()
        return kl
