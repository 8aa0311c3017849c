"""The engine of post-training quantization. Every flow calls `run`, and so every flow gets every technique.

A technique works on copies of the graphs. They take the place of the old ones only if the whole model gains on the
dataset's judging samples and loses little on shifted copies of them, or if a switch of `Recovery` forces it. Where the
answers have too few values to show a gain or a loss, the layers' own errors decide.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch.fx import GraphModule

from xnnquant import progress
from xnnquant.annotation import pipeline
from xnnquant.annotation.conversion.range_check import harmed_operators
from xnnquant.annotation.conversion.wiring import take_apart
from xnnquant.annotation.planning.decisions import decided_nodes
from xnnquant.annotation.planning.planner import plan_again
from xnnquant.config.settings import Settings
from xnnquant.engine.algorithms import (
    equalization,
    hadamard,
    outliers,
    ranges,
    rotation,
    smoothquant,
    untaken_branches,
    unvaried_inputs,
    weights,
)
from xnnquant.engine.algorithms.structure import shared_weights, tied_tables
from xnnquant.engine.calibration.dataset import Dataset, Sample
from xnnquant.engine.calibration.gains import Gain
from xnnquant.engine.calibration.gelu_forms import mark_gelus_that_suit_erf
from xnnquant.engine.calibration.half_limits import keep_unsafe_operators_float32
from xnnquant.engine.calibration.judge import Graphs, Judge, Score, Trial
from xnnquant.engine.calibration.observing import observe
from xnnquant.engine.calibration.sample_counts import affordable
from xnnquant.engine.calibration.shift_judge import Scored, ShiftJudge
from xnnquant.engine.calibration.simulation import copy_observed, with_fake_quants
from xnnquant.engine.calibration.statistics import ByTensor, channel_statistics
from xnnquant.engine.search.default import DefaultSearch, Version, is_open
from xnnquant.graph import marks
from xnnquant.graph.attributes import copy_graph
from xnnquant.graph.closeness import RUINED_DB
from xnnquant.graph.editing import tidy

# These are rules of thumb, which bound the time.
_SAMPLES_FOR_STATISTICS = 32
_WINDOWS_FOR_STATISTICS = 8  # a window of text has hundreds of rows
_TRIES_OF_SMOOTHING = 3
_LEAST_GAIN_DB = 0.1  # a smaller one is within rounding's chance, and not worth the runs on shifted copies


class Result(NamedTuple):
    in_float: Graphs  # rescaled, and with the final decisions
    observed: Graphs  # with the final ranges and integers in their fake quantizers, ready to convert
    gains: list[Gain]
    notes: list[str]
    sqnr: float  # of the worst answer on the judging samples


@torch.no_grad()
def run(methods: Graphs, dataset: Dataset, settings: Settings) -> Result:
    """`methods` are planned float graphs, and are used up."""
    results = [_run_alike(alike, dataset.only(*alike), settings) for alike in _judged_alike(methods, dataset)]
    return Result(
        in_float={name: graph for each in results for name, graph in each.in_float.items()},
        observed={name: graph for each in results for name, graph in each.observed.items()},
        gains=[gain for each in results for gain in each.gains],
        notes=[note for each in results for note in each.notes],
        sqnr=min(each.sqnr for each in results),
    )


def _judged_alike(methods: Graphs, dataset: Dataset) -> list[Graphs]:
    """An SQNR and a KL do not add up, so each technique is judged for an encoder apart from its decoder."""
    by_sqnr = {name: graph for name, graph in methods.items() if name not in dataset.judged_by_kl}
    by_kl = {name: graph for name, graph in methods.items() if name in dataset.judged_by_kl}
    return [graphs for graphs in (by_sqnr, by_kl) if graphs]


def _run_alike(methods: Graphs, dataset: Dataset, settings: Settings) -> Result:
    engine = _Engine(methods, dataset, settings)
    with progress.stage("Choosing scales"):
        engine.rescale_channels()  # 1. Rotation, equalization and smoothing, which keep the float result.
    engine.observe()  # 2. Insert the fake quantizers, and give them ranges.
    engine.search_ranges()  # 3. Choose each range by its effect on the output.
    engine.choose_precisions()  # 4. The search, for the operators that no selector has decided.
    engine.round_weights()  # 5. GPTQ and bias correction, layer by layer.
    engine.correct_precisions()  # 6. The search again, if the result falls short of what it has expected.
    return Result(engine.in_float, engine.graphs, engine.gains, engine.notes, engine.score.sqnr)


@torch.no_grad()
@progress.stage("Rescaling channels")
def rescale(methods: Graphs, dataset: Dataset, settings: Settings) -> tuple[Graphs, list[Gain]]:
    """Only the first step, for a search that ranks the layers afterwards."""
    rescaled: dict[str, GraphModule] = {}
    gains = []
    for alike in _judged_alike(methods, dataset):
        engine = _Engine(alike, dataset.only(*alike), settings)
        engine.rescale_channels()
        rescaled |= engine.graphs
        gains += engine.gains
    return rescaled, gains


@torch.no_grad()
def refine(observed: Graphs, dataset: Dataset, settings: Settings) -> tuple[Graphs, list[Gain]]:
    """Only the last two steps, for graphs that have their observers and ranges already."""
    engine = _Engine(observed, dataset, settings)
    engine.search_ranges()
    engine.round_weights()
    return engine.graphs, engine.gains


def _keep_harmed_operators_float(in_float: GraphModule, observed: GraphModule) -> bool:
    """Conversion would do so anyway. Done now, the later steps are judged on the graph that is deployed."""
    copy = copy_graph(observed)
    wiring = take_apart(copy)
    harmed = harmed_operators(copy, wiring)
    reasons = {node.meta[marks.DECISION].name: reason for node, reason in harmed.items()}
    for node, decision in decided_nodes(in_float):
        if decision.name in reasons:
            node.meta[marks.KEEP_FLOAT] = reasons[decision.name]
    if reasons:
        plan_again(in_float)
    return bool(reasons)


def _simulated(trial: Trial) -> Scored:
    graphs = {name: with_fake_quants(graph, trial.placement(name)) for name, graph in trial.graphs.items()}
    return Scored(graphs, trial.score())


class _Engine:
    def __init__(self, graphs: Graphs, dataset: Dataset, settings: Settings) -> None:
        self.graphs, self.dataset, self.settings, self.recovery = graphs, dataset, settings, settings.recovery
        self.gains, self.notes = list[Gain](), list[str]()
        self.shift_judge = ShiftJudge(dataset)
        self.in_float: dict[str, GraphModule] = {}  # once `graphs` are observed
        self._searches: dict[str, DefaultSearch] = {}
        self._trial: Trial | None = None
        self._score: Score | None = None

    @functools.cached_property
    def judge(self) -> Judge:
        """Made at its first use, which is before any step that changes the float result."""
        return Judge(self.graphs, self.dataset)

    @property
    def trial(self) -> Trial:
        if self._trial is None or self._trial.graphs is not self.graphs:
            self._trial = Trial(self.graphs, self.judge)
        return self._trial

    @property
    def score(self) -> Score:
        """Of the observed graphs as they are now."""
        self._score = self._score or self.judge.score(self.graphs)
        return self._score

    def rescale_channels(self) -> None:
        for name, graph in self.graphs.items():
            unvaried_inputs.apply(graph, self.dataset.unvaried.get(name, ()), is_strict=self.settings.strict)
            untaken_branches.apply(graph, self.dataset.only(name), is_strict=self.settings.strict)
        shared_weights.mark_shared_weights(self.graphs.values())
        tied_tables.mark_tied_tables(self.graphs.values())
        rotate, equalize, smooth = self.recovery.rotate, self.recovery.equalize, self.recovery.smooth
        # Rotation pays through GPTQ. Where plain rounding is ruined without that, a trial cannot show its gain.
        self._try(rotate, lambda _, graph: rotation.apply(graph, is_forced=bool(rotate)), judged_above=RUINED_DB)
        self._try(equalize, lambda _, graph: equalization.apply(graph, is_forced=bool(equalize)))
        found = {}
        for name, graph in self.graphs.items():
            requests = list(outliers.requests(graph))
            if smooth is not False:
                requests += smoothquant.requests(graph)
            if rotate is not False:
                requests += hadamard.requests(graph, with_int8=self.settings.mixes_int8_inputs)
            count = _WINDOWS_FOR_STATISTICS if name in self.dataset.judged_by_kl else _SAMPLES_FOR_STATISTICS
            samples = affordable(graph, self.dataset.only(name).fitted, count)
            found[name] = channel_statistics(graph, samples, requests)
            outliers.apply(graph, found[name])
        shared_weights.pool_statistics(self.graphs, found)
        mix_inputs = False if rotate is False else None  # it costs time in the app, so rotate=True does not force it
        self._try(mix_inputs, lambda name, graph: hadamard.apply(graph, found[name]), judged_above=RUINED_DB)
        if self.settings.mixes_int8_inputs:
            self._try(mix_inputs, lambda name, graph: hadamard.apply_to_int8(graph, found[name]))
        self._smooth(found)
        tied_tables.follow_output_layers(self.graphs.values())
        for name, graph in self.graphs.items():
            tidy(graph)
            mark_gelus_that_suit_erf(graph, self.dataset.only(name).fitted)
            keep_unsafe_operators_float32(graph, self.dataset.only(name).fitted, is_strict=self.settings.strict)

    def _smooth(self, statistics: Mapping[str, ByTensor]) -> None:
        """Where it harms shifted copies, it is tried again without the tensors whose channels that shift changes."""
        switch = self.recovery.smooth
        trusted = dict(statistics)

        def smoothing(name: str, graph: GraphModule) -> list[Gain]:
            return smoothquant.apply(graph, trusted[name], is_forced=bool(switch), is_strict=self.settings.strict)

        for _ in range(_TRIES_OF_SMOOTHING):
            harmed = self._try(switch, smoothing)
            if not harmed:
                return
            name = harmed[0].method
            graph = self.graphs[name]
            shifted = channel_statistics(graph, harmed, smoothquant.requests(graph))
            trusted[name] = smoothquant.steady(trusted[name], shifted)

    def _try(
        self, switch: bool | None, rescaling: Callable[[str, GraphModule], list[Gain]], judged_above: float = -math.inf
    ) -> list[Sample]:
        """Keep a rescaling if it helps. Where only shifted samples speak against it, it returns those.

        Without data there is nothing to judge by, and then the weights alone have decided.
        """
        if switch is False:
            return []
        edited, gains = shared_weights.edit_alike(self.graphs, rescaling)
        if not gains:
            return []
        if not switch and self.dataset.judging and self.trial.score().sqnr > judged_above:
            trial = Trial(edited, self.judge)
            # A decoder has no shifted copies, and its plain 4 bits are so noisy that they hide most of any gain.
            least_gain = 0.0 if self.dataset.judged_by_kl >= self.graphs.keys() else _LEAST_GAIN_DB
            if not trial.score().bears_out_a_gain(self.trial.score(), least_gain):
                return []
            harmed = self.shift_judge.harmed_samples(self.graphs, _simulated(self.trial), _simulated(trial))
            if harmed:
                return harmed
            self._trial = trial
        self.graphs = edited
        self.gains += dict.fromkeys(gains)  # a shared layer gains the same in each method
        return []

    def observe(self) -> None:
        in_float = self.in_float = dict(self.graphs)
        self._trial = None
        self.graphs = observed = {
            name: pipeline.observe(self.settings, copy_graph(each)) for name, each in in_float.items()
        }
        with progress.stage("Calibrating", len(self.dataset.fitted)) as bar:
            for name, graph in observed.items():
                own = self.dataset.only(name)
                observe(graph.eval(), own, own.fitted, bar.update)
                if _keep_harmed_operators_float(in_float[name], graph):
                    observed[name] = pipeline.observe(self.settings, copy_graph(in_float[name])).eval()
                    observe(observed[name], own, own.fitted)

    @progress.stage("Choosing ranges")
    def search_ranges(self) -> None:
        if self.recovery.check_ranges is False or not self.dataset.unseen:
            return
        if not self.recovery.check_ranges and not any(map(ranges.is_worthwhile, self.graphs.values())):
            return
        edited = {name: copy_observed(graph) for name, graph in self.graphs.items()}
        changed = sum(ranges.apply(graph, self.dataset.only(name).fitted) for name, graph in edited.items())
        if not changed:
            return
        before = Scored(self.graphs, self.score)
        after = Scored(edited, self.judge.score(edited))
        helps = after.score.bears_out_a_gain(before.score, _LEAST_GAIN_DB)
        if self.recovery.check_ranges or (helps and not self.shift_judge.harmed_samples(self.graphs, before, after)):
            gain = after.score.gain_over(before.score)
            self.graphs, self._score = edited, after.score
            self.gains.append(Gain("ranges by their effect", f"{changed} tensors", gain))

    @progress.stage("Choosing precisions")
    def choose_precisions(self) -> None:
        if self.recovery.mix_precisions is False:
            return
        # An encoder's noise matters only through its decoder's KL, which this search cannot see.
        may_grow = not self.dataset.judged_by_kl
        for name, graph in self.in_float.items():
            if self.dataset.only(name).judging and name not in self.dataset.judged_by_kl and is_open(graph):
                search = DefaultSearch(name, self._version(name), self.judge, self.settings, may_grow=may_grow)
                self._searches[name] = search
                self._take(name, search.choose())

    @progress.stage("Correcting precisions")
    def correct_precisions(self) -> None:
        for name, search in self._searches.items():
            self._take(name, search.correct(self._version(name)))
            self.gains += search.gains()

    def _version(self, method: str) -> Version:
        observed = self.graphs[method]
        score = self.score if len(self.graphs) == 1 else self.judge.score({method: observed})
        return Version(self.in_float[method], observed, score)

    def _take(self, method: str, version: Version) -> None:
        if version.observed is not self.graphs[method]:
            self.in_float[method] = version.in_float
            self.graphs = {**self.graphs, method: version.observed}
            self._score = version.score if len(self.graphs) == 1 else None

    def round_weights(self) -> None:
        with progress.stage("Rounding weights", weights.steps(self.graphs, self.recovery)) as bar:
            plain = Scored(self.graphs, self.score)
            best, self.notes = weights.best_rounding(plain, self.judge, self.shift_judge, self.recovery, bar.update)
        self.graphs, self._score = best.graphs, best.score
        self.gains += dict.fromkeys(best.gains)
