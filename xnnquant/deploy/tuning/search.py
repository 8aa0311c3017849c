"""The programs that `tune` builds for the one search.

Each is made from the exported graph and selectors alone, so that its recipe gives the same program. A score does not
follow from a table, so quick trials first find how much noise it bears, and that is then the limit.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

from xnnquant import progress
from xnnquant.annotation import pipeline
from xnnquant.capture.exporting import FORWARD, Captured
from xnnquant.config.precisions import FLOAT16
from xnnquant.config.settings import Settings
from xnnquant.deploy.build import make_program
from xnnquant.deploy.program import Program
from xnnquant.deploy.tuning.budget import AccuracyBudget, Margin, size_of, trial_program
from xnnquant.engine import ptq
from xnnquant.engine.calibration.dataset import Dataset
from xnnquant.engine.search import sizes
from xnnquant.engine.search.choice import Budget, Quantity, choose
from xnnquant.engine.search.correcting import Builder, Limit, meet
from xnnquant.engine.search.selectable import SelectableTable, quickly_observed
from xnnquant.engine.search.table import Chosen
from xnnquant.errors import quietly

_MISSED = "could not meet the budget"
# These are rules of thumb, as factors of noise.
_SEARCHED_RANGE = 1e4  # below the least noise that has failed
_CLOSE_ENOUGH = 1.12  # half a decibel
_AFTER_A_MISS = 2.0  # of a score or of a decision, which does not say how far it is


@dataclass
class Candidate:
    program: Program
    noise: float | None = None  # in simulation
    margin: Margin | None = None  # on the runtime


class _Trial(NamedTuple):
    chosen: Chosen
    noise: float  # as measured
    margin: float  # of the score


class Tuner:
    """`planned` is used up. The layers are ranked after rescaling, which changes what is sensitive."""

    def __init__(
        self,
        exported: Captured,
        planned: Captured,
        dataset: Dataset,
        settings: Settings,
        budget: AccuracyBudget,
        least: Quantity,
    ) -> None:
        self.budget = budget
        self._exported = exported
        self._dataset = dataset
        self._settings = settings
        self._least = least
        rescaled, _ = ptq.rescale({FORWARD: planned.graph}, dataset, settings)
        self._rescaled = dataclasses.replace(planned, graph=rescaled[FORWARD])
        with progress.stage("Ranking the layers"):
            self._choices = SelectableTable(rescaled[FORWARD], dataset, settings, for_speed=least == "work")
        self.table = self._choices.table
        self._built: dict[frozenset[object], Candidate] = {}
        self._quick_trials = 0

    def candidate(self, chosen: Chosen) -> Candidate:
        selectors = self._choices.selectors(chosen)
        key: frozenset[object] = frozenset(selectors.items())
        if key not in self._built:
            settings = self._settings.with_names(selectors)
            captured = self._exported.copy()
            pipeline.plan(settings, [captured.graph], reviews=False)
            with quietly():  # the first rescaling has given the warnings
                program = make_program({FORWARD: captured}, self._dataset, self.budget.reported, settings)
            self._built[key] = Candidate(program)
        return self._built[key]

    def within_size(self, max_bytes: float) -> tuple[Program, Margin]:
        smallest = choose(self.table, Budget("bytes"))
        beside = sizes.program_bytes(self._choices.planned(smallest)) - self.table.cost(smallest).bytes
        builder = _BySize(self)
        size = meet(Limit.on_bytes(max_bytes, beside), self.table, builder)
        if size > max_bytes:
            raise sizes.too_small(max_bytes, size)
        margin = self.budget.on_the_runtime(builder.last.program)
        words = f"{size:,} bytes, for a budget of {max_bytes:,.0f}"
        if margin.words:
            words += f", and {margin.words}"
        note = f"tune chose {words}." if margin.margin >= 0 else f"tune {_MISSED}. The best has {words}."
        return builder.last.program, margin._replace(words=note)

    def within_accuracy(self, max_trials: int) -> tuple[Program, Margin]:
        most_noise = self.budget.most_noise
        if self.budget.max_drop is not None:
            most_noise = min(most_noise, self._noise_that_the_score_bears(max_trials - 1))
        builder = _ByAccuracy(self, most_noise)
        meet(Limit("noise", most_noise, self._least), self.table, builder, max_trials)
        margin = builder.margin()
        verdict = "met the budget with" if margin.margin >= 0 else f"{_MISSED}. The best result has"
        note = f"In {self._quick_trials + len(self._built)} trials, tune {verdict} {margin.words}, on the runtime."
        return builder.last.program, margin._replace(words=note)

    def noise_of(self, program: Program, chosen: Chosen) -> float:
        """The table adds what Arm's float16 kernels lose, and stands in where the model has no float output."""
        measured = self.budget.simulated_noise(program)
        if measured is None:
            return self.table.cost(chosen).noise
        return measured + sum(option.cost.noise for option in chosen.values() if option.precision is FLOAT16)

    @progress.stage("Trying choices")
    @quietly()
    def _noise_that_the_score_bears(self, most_trials: int) -> float:
        """Bisects the table's noise. The cheapest choice comes first, since it may already do."""
        passed = _Trial({}, noise=0.0, margin=self.budget.max_drop)  # the float model
        failed = None
        low = 0.0
        high = math.inf
        while self._quick_trials < most_trials and high > _CLOSE_ENOUGH * low:
            aim = math.sqrt(max(low, high / _SEARCHED_RANGE) * high)
            chosen = choose(self.table, Budget(self._least, noise=aim))
            estimate = self.table.cost(chosen).noise
            if failed and estimate >= high:  # no choice has less noise
                break
            trial = passed if chosen == passed.chosen else self._quick_trial(chosen)
            if trial.margin < 0:
                failed = trial
                high = estimate
            elif failed is None:
                return _AFTER_A_MISS * max(trial.noise, estimate)  # so that this very choice is built
            else:
                passed = trial
                low = aim
        return _noise_at_no_margin(passed, failed) if failed else math.inf

    def _quick_trial(self, chosen: Chosen) -> _Trial:
        self._quick_trials += 1
        planned = dataclasses.replace(self._rescaled, graph=self._choices.planned(chosen))
        observed = quickly_observed(planned.graph, self._dataset, self._settings)
        program = trial_program(planned, observed, self.budget.reported, self._settings)
        return _Trial(chosen, self.noise_of(program, chosen), self.budget.simulated_score_margin(program))


def _noise_at_no_margin(passed: _Trial, failed: _Trial) -> float:
    """Between the two, the score is taken to fall in step with the size of the error."""
    share = passed.margin / (passed.margin - failed.margin)
    if not share:
        return passed.noise
    return ((1 - share) * math.sqrt(passed.noise) + share * math.sqrt(failed.noise)) ** 2


class _BySize(Builder):
    last: Candidate

    def __init__(self, tuner: Tuner) -> None:
        self._tuner = tuner

    def build(self, chosen: Chosen) -> float:
        self.last = self._tuner.candidate(chosen)
        return self.confirm()

    def confirm(self) -> float:
        return size_of(self.last.program)


class _ByAccuracy(Builder):
    last: Candidate

    def __init__(self, tuner: Tuner, most_noise: float) -> None:
        self._tuner = tuner
        self._most_noise = most_noise

    def build(self, chosen: Chosen) -> float:
        self.last = self._tuner.candidate(chosen)
        if self.last.noise is None:
            self.last.noise = self._tuner.noise_of(self.last.program, chosen)
        return self.last.noise

    def margin(self) -> Margin:
        if self.last.margin is None:
            self.last.margin = self._tuner.budget.on_the_runtime(self.last.program, may_choose=True)
        return self.last.margin

    def confirm(self) -> float:
        """The budget's verdict, as a noise that is as far from the limit."""
        margin = self.margin()
        if margin.margin >= 0:
            return 0.0
        return self._most_noise * (margin.excess_noise or _AFTER_A_MISS)
