"""How close each output is to the caller's model: the figure that a report leads with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from xnnquant.program.accuracy import OutputError
from xnnquant.program.truth import Truth
from xnnquant.report.rankings import RankingReport, ranking_report

_NARROW_DB = 1.0  # a range within this says no more than one figure


@dataclass(frozen=True)
class OutputReport:
    """One output of the program on the runtime, against the model.

    Attributes:
        name: "output", followed by the keys and indices that lead to it. With several methods, after its method's name.
        sqnr: In dB, for an output of floats; otherwise None. On validation samples it is what was measured. On
            calibration samples it is the low end of what more such samples would give.
        agreement: The share of equal values, from 0 to 1, for an output of integers or booleans; otherwise None.
        samples: How many calls the figure rests on.
        is_held_out: Whether the figure is at most that of samples which nothing was fitted to. If not, it may flatter.
        unseen: How many of the samples nothing was fitted to.
        worst_sqnr: That of the worst sample.
        sqnr_range: Where the samples are too few for one figure: the low end, and what they themselves gave.
        ranking: A `RankingReport`, for class scores or embeddings.
    """

    name: str
    sqnr: float | None
    agreement: float | None
    samples: int
    is_held_out: bool
    unseen: int = 0
    worst_sqnr: float | None = None
    sqnr_range: tuple[float, float] | None = None
    ranking: RankingReport | None = None

    def __str__(self) -> str:
        figure = f"{self.sqnr:.1f} dB" if self.sqnr is not None else f"{self.agreement:.1%} agreement"
        kind = "unseen" if self.unseen == self.samples else "calibration"
        text = f"{self.name}: {figure} against float, on {self.samples} {kind} sample{'s' * (self.samples != 1)}"
        text += f", {self.unseen} of them held out" * (0 < self.unseen < self.samples)
        if self.worst_sqnr is not None and self.samples > 1:
            text += f"; the worst has {self.worst_sqnr:.1f} dB"
        if self.sqnr_range:
            text += f"; they are too few to say more than {self.sqnr_range[0]:.0f} to {self.sqnr_range[1]:.0f} dB"
        return "\n  ".join([text, *str(self.ranking or "").splitlines()])


def output_reports(errors: Sequence[OutputError], truth: Truth) -> list[OutputReport]:
    """The worst comes first."""
    found = [_report(each, truth) for each in errors]
    return sorted(found, key=lambda output: (output.sqnr is None, output.sqnr or output.agreement or 0))


def with_rankings(errors: Sequence[OutputError], truth: Truth) -> list[OutputReport]:
    """The same for a reader. No bar rests on the rankings, so saving does without them."""
    rankings = {each.name: ranking_report(each, truth) for each in errors}
    return [replace(each, ranking=rankings[each.name]) for each in output_reports(errors, truth)]


def _report(error: OutputError, truth: Truth) -> OutputReport:
    """Samples that were fitted to may lower a figure, since they show rare errors, but they never raise it."""
    unseen = error.among(range(truth.unseen))
    basis = len(error.calls), bool(unseen), len(unseen.calls) if unseen else 0
    if not error.is_float:
        return OutputReport(error.name, None, min(error.agreement, (unseen or error).agreement), *basis)
    measured = min(error.sqnr, (unseen or error).sqnr)
    low = min(measured, error.cautious_sqnr)
    span = (low, measured) if measured - low > _NARROW_DB else None
    figure = measured if truth.basis == "validation" else low
    return OutputReport(error.name, figure, None, *basis, error.worst_sqnr, span)
