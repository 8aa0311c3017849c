"""The accuracy budget that `tune` holds each candidate to."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from xnnquant.capture.exporting import FORWARD, Captured
from xnnquant.capture.reference import copied
from xnnquant.errors import ConfigError
from xnnquant.graph.closeness import is_inexact
from xnnquant.program.accuracy import measure
from xnnquant.program.truth import Truth
from xnnquant.report.evaluation import Evaluation, Run, ScoreReport
from xnnquant.report.outputs import output_reports


class Verdict(NamedTuple):
    margin: float  # by how much the budget is met, or missed if negative
    words: str
    score: ScoreReport | None


class Budget:
    def __init__(
        self, captured: Captured, truth: Truth, min_sqnr: Any, evaluation: Evaluation | None, max_drop: Any
    ) -> None:
        self.signature, self.min_sqnr = captured.signature, min_sqnr
        self.evaluation, self.max_drop = evaluation, max_drop
        self.truth, outputs = truth, [each for each in truth.scored.outputs[0] if isinstance(each, Tensor)]
        if min_sqnr is not None and not any(map(is_inexact, outputs)):
            raise ConfigError("min_sqnr needs a float output, and the model has none. Pass evaluate and max_drop.")

    def judge(self, start: Callable[[], Run]) -> Verdict:
        found, score = [], None
        if self.min_sqnr is not None:
            run, scored = start(), self.truth.scored
            errors = measure(
                {FORWARD: self.signature.output_names}, scored, [copied(run(each)) for _, each in scored.calls]
            )
            sqnr = min((each.sqnr for each in output_reports(errors, self.truth) if each.sqnr is not None), default=0)
            samples = f"on the {self.truth.basis} samples"
            found.append((sqnr - self.min_sqnr, f"{sqnr:.1f} dB {samples}, for a budget of {self.min_sqnr:g} dB"))
        if self.evaluation:
            score = self.evaluation.report(start())
            drop = math.inf if score.program is None else score.float_model - score.program
            found.append((self.max_drop - drop + 1e-9, f"a drop of {drop:.4g}, for a budget of {self.max_drop:g}"))
        return Verdict(min((margin for margin, _ in found), default=0), " and ".join(text for _, text in found), score)
