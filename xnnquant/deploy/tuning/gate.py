"""A budget in points of accuracy. The search chooses on some labelled samples, and the result must hold on others."""

from dataclasses import dataclass

from xnnquant.deploy.report.accuracy import Callee, LabelledSamples

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Gate:
    """`choosing` is None where the accuracy is only checked."""

    max_drop: float
    choosing: LabelledSamples | None
    reported: LabelledSamples

    def margin_to_choose_by(self, program: Callee) -> float:
        """A search ends at its limit, where other samples would miss that half of the time. So it keeps a distance."""
        if self.choosing is None:
            return self.max_drop
        marks = self.choosing.marks(program)
        return self.margin(marks.drop + marks.standard_error)

    def margin(self, drop: float) -> float:
        return self.max_drop - drop + _ROUNDING
