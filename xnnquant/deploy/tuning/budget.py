"""The accuracy budget that `tune` holds each candidate to. It chooses on some samples, and reports on others."""

import dataclasses
import math
from typing import Any, NamedTuple

from torch.fx import GraphModule

from xnnquant.annotation import pipeline
from xnnquant.capture.exporting import FORWARD, Captured
from xnnquant.config.settings import Settings
from xnnquant.deploy.method import Method
from xnnquant.deploy.program import Program
from xnnquant.deploy.report.accuracy import AccuracyReport
from xnnquant.deploy.report.evaluation import Evaluation, ScoreReport, StandIn, simulation
from xnnquant.deploy.tuning.gate import Gate
from xnnquant.deploy.verification.truth import Answered, Truth
from xnnquant.deploy.verification.verdict import Verdict
from xnnquant.engine.calibration.dataset import Dataset
from xnnquant.errors import ConfigError

_REPORTED_ONE_IN = 4
_MOST_REPORTED = 128
_NO_FLOAT_OUTPUT = "min_sqnr needs a float output, and the model has none. Pass evaluate and max_drop."


class Margin(NamedTuple):
    margin: float  # by how much the budget is met, or missed if negative
    words: str
    score: ScoreReport | None = None
    excess_noise: float | None = None  # as a factor, where the SQNR is what misses
    accuracy: AccuracyReport | None = None


def trial_program(planned: Captured, observed: GraphModule, truth: Truth, settings: Settings) -> Program:
    """Only to simulate. `observed` is used up."""
    return Program({FORWARD: Method(pipeline.convert(observed), planned)}, settings, truth, [])


def size_of(program: Program) -> int:
    return len(program.build(verify=False).program)


def with_samples_to_report(dataset: Dataset) -> Dataset:
    """One in four, from those that would be fitted to. The first of those hold the inputs' extremes, and stay."""
    if not dataset.unseen or dataset.opening:
        return dataset
    wanted = min(len(dataset.everything) // _REPORTED_ONE_IN, _MOST_REPORTED)
    kept = len(dataset.fitted) - max(wanted - len(dataset.scored), 0)
    return dataclasses.replace(dataset, fitted=dataset.fitted[:kept], scored=[*dataset.scored, *dataset.fitted[kept:]])


def only_the_first(truth: Truth, count: int) -> Truth:
    scored = Answered(truth.scored.calls[:count], truth.scored.outputs[:count])
    return dataclasses.replace(truth, scored=scored, unseen=min(truth.unseen, count))


def worst_sqnr(verdict: Verdict) -> float | None:
    return min((output.sqnr for output in verdict.outputs if output.sqnr is not None), default=None)


def _noise(sqnr: float) -> float:
    return 10 ** (-sqnr / 10)


class AccuracyBudget:
    """
    Attributes:
        reported: The truth of the result.
        has_chosen_by_the_reported: Whether a candidate that had passed missed the budget there, so that those
            samples had a say after all.
    """

    def __init__(
        self,
        choosing: Truth,
        reported: Truth,
        min_sqnr: float | None,
        evaluation: Evaluation | None,
        max_drop: Any,
        gate: Gate | None = None,
    ) -> None:
        self.reported = reported
        self.has_chosen_by_the_reported = False
        self.most_noise = math.inf if min_sqnr is None else _noise(min_sqnr)
        self._choosing = choosing
        self._min_sqnr = min_sqnr
        self._evaluation = evaluation
        self._gate = gate
        self.max_drop = gate.max_drop if gate else max_drop

    def simulated_noise(self, program: Program) -> float | None:
        """Of the worst output, as a share of its power. None if the model has no float output."""
        sqnr = worst_sqnr(program.simulated_verdict(truth=self._choosing))
        if sqnr is None and self._min_sqnr is not None:
            raise ConfigError(_NO_FLOAT_OUTPUT)
        return None if sqnr is None else _noise(sqnr)

    def simulated_score_margin(self, program: Program) -> float:
        method = program.methods[FORWARD]
        run = simulation(method.graph, method.signature)
        if self._gate:
            if self._ruin(program):
                return -math.inf
            return self._gate.margin_to_choose_by(StandIn(method.signature, run))
        if self._evaluation is None:
            return math.inf
        return self._of_score(self._evaluation.report(run)).margin

    def on_the_runtime(self, program: Program, *, may_choose: bool = False) -> Margin:
        """With `may_choose`, a miss leads to another candidate."""
        margins = []
        if self._min_sqnr is not None:
            margins.append(self._of_sqnr(program.verifier(program.build()).verdict(), self._min_sqnr))
            self.has_chosen_by_the_reported |= may_choose and margins[0].margin < 0
        if self._evaluation:
            margins.append(self._of_score(self._evaluation.report(program.load(FORWARD))))
        if self._gate:
            margins.append(self._of_gate(program, self._gate, may_choose))
        if not margins:
            return Margin(0, "")
        worst = min(margins, key=lambda each: each.margin)
        words = " and ".join(each.words for each in margins)
        return worst._replace(words=words, score=margins[-1].score, accuracy=margins[-1].accuracy)

    def _ruin(self, program: Program) -> str | None:
        """A few labels may not show it, and saving would refuse the program."""
        return program.simulated_verdict(truth=self._choosing).ruin

    def _of_gate(self, program: Program, gate: Gate, may_choose: bool) -> Margin:
        """Only a candidate that has passed on the other samples meets the reported ones."""
        ruin = self._ruin(program)
        if ruin:
            return Margin(-math.inf, ruin)
        loaded = StandIn(program.methods[FORWARD].signature, program.load(FORWARD))
        budget = f"for a budget of {gate.max_drop:g}"
        margin = gate.margin_to_choose_by(loaded)
        if margin < 0:
            return Margin(margin, f"a drop of {gate.max_drop - margin:.1f} points with its standard error, {budget}")
        accuracy = gate.reported.report(loaded)
        found = Margin(gate.margin(accuracy.drop), f"a drop of {accuracy.drop:.1f} points, {budget}", accuracy=accuracy)
        ruin = program.verifier(program.build()).verdict().ruin
        if ruin:
            found = Margin(-math.inf, ruin)
        self.has_chosen_by_the_reported |= may_choose and found.margin < 0
        return found

    def _of_sqnr(self, verdict: Verdict, min_sqnr: float) -> Margin:
        sqnr = worst_sqnr(verdict)
        if sqnr is None:
            raise ConfigError(_NO_FLOAT_OUTPUT)
        words = f"{sqnr:.1f} dB on the {self.reported.basis} samples, for a budget of {min_sqnr:g} dB"
        if sqnr < min_sqnr:
            return Margin(sqnr - min_sqnr, words, excess_noise=_noise(sqnr - min_sqnr))
        missed = verdict.shortfall(min_sqnr)
        return Margin(-math.inf, missed) if missed else Margin(sqnr - min_sqnr, words)

    def _of_score(self, score: ScoreReport) -> Margin:
        drop = math.inf if score.program is None else score.float_model - score.program
        return Margin(self.max_drop - drop + 1e-9, f"a drop of {drop:.4g}, for a budget of {self.max_drop:g}", score)
