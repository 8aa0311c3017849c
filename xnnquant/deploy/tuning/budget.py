"""The accuracy budget that `tune` holds each candidate to. It chooses on some samples, and reports on others."""

import dataclasses
import math
from typing import Any, NamedTuple

from xnnquant.capture.exporting import FORWARD
from xnnquant.deploy.program import Program
from xnnquant.deploy.report.evaluation import Evaluation, ScoreReport, simulation
from xnnquant.deploy.verification.truth import Answered, Truth
from xnnquant.deploy.verification.verdict import Verdict
from xnnquant.engine.calibration.dataset import Dataset
from xnnquant.errors import ConfigError

_REPORTED_ONE_IN, _MOST_REPORTED = 4, 128


class Margin(NamedTuple):
    margin: float  # by how much the budget is met, or missed if negative
    words: str
    score: ScoreReport | None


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


class Budget:
    """
    Attributes:
        reported: The truth of the result.
        has_chosen_by_the_reported: Whether a candidate that had passed missed the budget there, so that those
            samples had a say after all.
    """

    def __init__(
        self, choosing: Truth, reported: Truth, min_sqnr: Any, evaluation: Evaluation | None, max_drop: Any
    ) -> None:
        self._choosing, self.reported = choosing, reported
        self._min_sqnr, self._evaluation, self._max_drop = min_sqnr, evaluation, max_drop
        self.has_chosen_by_the_reported = False

    def in_simulation(self, program: Program) -> Margin:
        truths = [self._choosing, self.reported] if self.has_chosen_by_the_reported else [self._choosing]
        margins = []
        if self._min_sqnr is not None:
            margins.append(min(self._of_sqnr(program.simulated_verdict(truth=each), each) for each in truths))
        method = program.methods[FORWARD]
        score = self._evaluation.report(simulation(method.graph, method.signature)) if self._evaluation else None
        return self._with_score(margins, score)

    def on_the_runtime(self, program: Program, *, may_choose: bool = False) -> Margin:
        """With `may_choose`, a miss leads to another candidate."""
        margins = []
        if self._min_sqnr is not None:
            margins.append(self._of_sqnr(program.verifier(program.build()).verdict(), self.reported))
            self.has_chosen_by_the_reported |= may_choose and margins[0][0] < 0
        score = self._evaluation.report(program.load(FORWARD)) if self._evaluation else None
        return self._with_score(margins, score)

    def _of_sqnr(self, verdict: Verdict, truth: Truth) -> tuple[float, str]:
        figures = [output.sqnr for output in verdict.outputs if output.sqnr is not None]
        if not figures:
            raise ConfigError("min_sqnr needs a float output, and the model has none. Pass evaluate and max_drop.")
        margin = min(figures) - self._min_sqnr
        if margin >= 0 and (missed := verdict.shortfall(self._min_sqnr)):
            return -math.inf, missed
        return margin, f"{min(figures):.1f} dB on the {truth.basis} samples, for a budget of {self._min_sqnr:g} dB"

    def _with_score(self, margins: list[tuple[float, str]], score: ScoreReport | None) -> Margin:
        if score:
            drop = math.inf if score.program is None else score.float_model - score.program
            margins.append((self._max_drop - drop + 1e-9, f"a drop of {drop:.4g}, for a budget of {self._max_drop:g}"))
        return Margin(
            min((margin for margin, _ in margins), default=0), " and ".join(text for _, text in margins), score
        )
