"""The search for the precisions of one method that no selector has decided, under the default budget.

It chooses once before the weights are rounded. If the judging samples then show too much noise, it takes a few more
units out of int8, and all the other layers keep their integers.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch.fx import GraphModule

from xnnquant.annotation.planning.decisions import decided_nodes
from xnnquant.annotation.planning.half import half_obstacle
from xnnquant.annotation.planning.planner import layer_name, runs_static
from xnnquant.config.precisions import FLOAT16, FLOAT32, PHONE
from xnnquant.config.selectors import AUTOMATIC
from xnnquant.config.settings import Settings
from xnnquant.engine.algorithms import smoothquant
from xnnquant.engine.calibration.gains import Gain
from xnnquant.engine.calibration.half_limits import mark_unsafe_in_half
from xnnquant.engine.calibration.judge import Judge, Score
from xnnquant.engine.calibration.sample_counts import affordable, enough
from xnnquant.engine.search import goal
from xnnquant.engine.search.measuring import Measurement, present_choice
from xnnquant.engine.search.observing_again import observed_like, static_ranges
from xnnquant.engine.search.sizes import weight_bytes
from xnnquant.engine.search.table import Chosen
from xnnquant.engine.search.units import Unit, give_precisions, units_of
from xnnquant.graph.attention import attention_of
from xnnquant.graph.attributes import copy_graph
from xnnquant.graph.closeness import decibels
from xnnquant.graph.layers import weight_of

# Each costs a backward pass. A few show what is cheap, and it takes more to know a model's noise to within a decibel.
_SAMPLES_FOR_A_GOOD_MODEL = 2
_SAMPLES_FOR_A_POOR_MODEL = 16
_SAMPLES_FOR_LIMITS = 8  # of float16. The first hold the inputs' extremes, and the check leaves ample room.
_CLEAN_DB = 45.0  # no change that costs work is worth measuring
_MISJUDGED_DB = 1.5  # a loss that the table cannot have meant
_MOST_CORRECTIONS = 3


class Version(NamedTuple):
    """A method under one plan."""

    in_float: GraphModule
    observed: GraphModule
    score: Score


def is_open(graph: GraphModule) -> bool:
    """Whether xnnquant has chosen any of this graph's precisions."""
    return any(each.scheme and each.selector == AUTOMATIC for _, each in decided_nodes(graph))


class DefaultSearch:
    """
    Args:
        start: It has its ranges, and plainly rounded weights. It stays as it is.
        may_grow: Whether the weights may take more bytes than they do at the start.
    """

    def __init__(self, method: str, start: Version, judge: Judge, settings: Settings, *, may_grow: bool) -> None:
        self._method = method
        self._start = start
        self._graph = start.in_float
        self._judge = judge
        self._dataset = judge.dataset.only(method)
        self._settings = settings
        # Only data can show that float16 will not overflow, and only xnnquant's own lowering has its casts.
        with_half = settings.target == PHONE and bool(self._dataset.fitted) and not settings.user_lowers
        self._units = units_of(self._graph, with_half=with_half)
        self._measurement = Measurement(self._graph, self._units, settings.target, static_ranges(start.observed))
        self._unchecked = [unit for unit in self._units if FLOAT16 in unit.precisions[1:]]
        float_bytes = sum(weight_bytes(node, FLOAT32) for node in self._graph.graph.nodes)
        self._room = goal.MOST_OF_FLOAT_SIZE * float_bytes if may_grow else 0.0
        self._enough_db = goal.enough_db(settings.target)
        self._sample_count = 0
        self._table = self._measurement.table()
        self._chosen = present_choice(self._table)

    def choose(self) -> Version:
        chosen = self._first_choice()
        if chosen == self._chosen:
            return self._start
        version = self._built(chosen, self._start)
        tolerated = max(_MISJUDGED_DB, version.score.doubt(self._start.score))
        if version.score.sqnr < min(self._start.score.sqnr, goal.AMPLE_DB) - tolerated:
            return self._start
        self._chosen = chosen
        return version

    def _first_choice(self) -> Chosen:
        plain = self._start.score.sqnr
        is_good = plain >= self._enough_db
        is_clean = plain >= _CLEAN_DB or not any(map(runs_static, self._graph.graph.nodes))
        if is_good and is_clean and not goal.can_save_work(self._table, self._chosen):
            return self._chosen
        self._measure(_SAMPLES_FOR_A_GOOD_MODEL if is_good else _SAMPLES_FOR_A_POOR_MODEL)
        # The table leaves out what bias correction will cancel. But it adds up all parts of the answer, of which only
        # the worst counts.
        expected = max(decibels(1, self._table.cost(self._chosen).noise), plain)
        if is_good or expected >= self._enough_db:
            return self._safely(lambda: goal.for_a_good_model(self._table, self._chosen, plain))
        self._enough_db = goal.GOAL_DB
        return self._safely(lambda: goal.for_a_poor_model(self._table, self._chosen, expected, self._room))

    def correct(self, version: Version) -> Version:
        """`version` is what `choose` gave, with its weights rounded."""
        if self._dataset.covered and len(self._dataset.everything) > 1:
            version = self._judged_on_all_samples(version)
        for _ in range(_MOST_CORRECTIONS):
            sqnr = version.score.sqnr
            if not sqnr < self._enough_db:
                break
            self._enough_db = goal.GOAL_DB
            self._measure(_SAMPLES_FOR_A_POOR_MODEL)
            chosen = self._safely(functools.partial(self._finer_choice, sqnr))
            if chosen == self._chosen:
                break
            corrected = self._built(chosen, version)
            if not self._badness(chosen, corrected) < self._badness(self._chosen, version):
                break
            self._chosen = chosen
            version = corrected
        return version

    def _judged_on_all_samples(self, version: Version) -> Version:
        """There are so few that the bar takes them all. They judge from here on, if the judging one is an easy one."""
        everything = dataclasses.replace(self._dataset, judging=self._dataset.everything)
        judge = Judge({self._method: self._graph}, everything)
        score = judge.score({self._method: version.observed})
        if not score.sqnr < min(version.score.sqnr - _MISJUDGED_DB, self._enough_db):
            return version
        self._judge = judge
        return version._replace(score=score)

    def _finer_choice(self, sqnr: float) -> Chosen:
        finer = goal.with_only_finer_options(self._table, self._chosen)
        return goal.for_a_poor_model(finer, self._chosen, sqnr, self._room)

    def _badness(self, chosen: Chosen, version: Version) -> float:
        return goal.badness(self._table.cost(chosen).work, version.score.sqnr)

    def _built(self, chosen: Chosen, earlier: Version) -> Version:
        in_float = copy_graph(self._graph)
        give_precisions(in_float, self._units, {unit: option.precision for unit, option in chosen.items()})
        smoothquant.undo_idle_multiplies(in_float)
        observed = observed_like(in_float, earlier.observed, self._dataset, self._settings)
        return Version(in_float, observed, self._judge.score({self._method: observed}))

    def gains(self) -> list[Gain]:
        """What the layers that have changed their precision gain, as the table predicts it."""
        start = present_choice(self._table)
        changed = [unit for unit in self._units if self._chosen[unit.name] != start[unit.name]]
        if not changed:
            return []
        return [Gain("mixed precision", _names(changed), goal.gain(self._table, start, self._chosen))]

    def _measure(self, usual_count: int) -> None:
        """Samples that the ranges were not fitted to come first, since they also show what those clip."""
        samples = list(dict.fromkeys([*self._dataset.judging, *reversed(self._dataset.fitted)]))
        count = enough(self._graph, usual_count)
        if count <= self._sample_count:
            return
        # The check also finds the centres of an attention, which its noise depends on.
        self._check_for_half([unit for unit in self._unchecked if attention_of(unit.head)])
        repeated = [samples[index % len(samples)] for index in range(self._sample_count, count)]
        self._measurement.add(repeated, self._judge.readings[self._method])
        self._sample_count = count
        self._update_table()

    def _update_table(self) -> None:
        self._table = self._measurement.table()
        self._chosen = {unit: self._table.option(unit, option.precision) for unit, option in self._chosen.items()}

    def _safely(self, choosing: Callable[[], Chosen]) -> Chosen:
        """Choose again until calibration shows no risk in what is to be float16. Most choices need no such check."""
        while True:
            chosen = choosing()
            halves = [unit for unit in self._unchecked if chosen[unit.name].precision is FLOAT16]
            if halves and self._sample_count > _SAMPLES_FOR_A_GOOD_MODEL:  # more will follow, and one run serves all
                halves = self._unchecked
            if self._check_for_half(halves):
                return chosen

    def _check_for_half(self, units: Sequence[Unit]) -> bool:
        """Whether float16 is safe for all of them. Those for which it is not lose that option."""
        if not units:
            return True
        names = {unit.name for unit in units}
        self._unchecked = [unit for unit in self._unchecked if unit.name not in names]
        nodes = {node for unit in units for node in unit.nodes if not half_obstacle(node)}
        mark_unsafe_in_half(self._graph, affordable(self._graph, self._dataset.fitted, _SAMPLES_FOR_LIMITS), nodes)
        unsafe = [unit for unit in units if any(map(half_obstacle, nodes.intersection(unit.nodes)))]
        for unit in unsafe:
            unit.precisions.remove(FLOAT16)
        self._update_table()
        return not unsafe


def _names(units: list[Unit]) -> str:
    layers = [unit for unit in units if weight_of(unit.head)] or units
    return layer_name(layers[0].head) if len(layers) == 1 else f"{len(layers)} layers"
