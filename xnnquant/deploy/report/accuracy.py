"""Accuracy on labelled samples: the program's beside the float model's, with what so many samples leave open."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xnnquant import progress

Callee = Callable[..., Any]  # the model, or what is called as it is
Mark = Callable[[Callee], Tensor]  # for each labelled sample, whether the answer is right

_Z = 1.96  # standard errors to each side, for 95%


@dataclass(frozen=True)
class AccuracyReport:
    """The accuracy on labelled samples, in percent. The intervals have a confidence of 95%.

    Attributes:
        metric: What counts as a right answer.
        samples: How many answers were marked.
        program, float_model: How many of them are right, on the runtime and in float.
        interval: Of the program's figure.
        drop: The float model's figure less the program's, in points.
        drop_interval: Of that. It is the narrower one, since both had the same samples.
    """

    metric: str
    samples: int
    program: float
    float_model: float
    interval: tuple[float, float]
    drop: float
    drop_interval: tuple[float, float]

    def __str__(self) -> str:
        low, high = self.interval
        least_drop, most_drop = self.drop_interval
        return (
            f"{self.metric}: {self.program:.1f}% for the program (95% interval {low:.1f} to {high:.1f}), and "
            f"{self.float_model:.1f}% for the float model, on {self.samples} labelled samples\n"
            f"  a drop of {self.drop:.1f} points (95% interval {least_drop:.1f} to {most_drop:.1f})"
        )


@dataclass(frozen=True)
class Marks:
    """For each sample, whether the answer is right."""

    of_the_program: Tensor
    of_the_model: Tensor

    @property
    def lost(self) -> int:
        return int((self.of_the_model & ~self.of_the_program).sum())

    @property
    def gained(self) -> int:
        return int((self.of_the_program & ~self.of_the_model).sum())

    def points(self, count: float) -> float:
        return 100 * count / len(self.of_the_model)

    @property
    def drop(self) -> float:
        return self.points(self.lost - self.gained)

    @property
    def standard_error(self) -> float:
        """Of the drop, as in McNemar's test."""
        return self.points(math.sqrt(self.lost + self.gained))


class LabelledSamples:
    """Marks the float model at once, so that a broken sample is named before any long work."""

    def __init__(self, metric: str, mark: Mark, model: Callee) -> None:
        self._metric = metric
        self._mark = mark
        with progress.stage("Evaluating the model"), torch.no_grad():
            self._of_the_model = mark(model)

    def marks(self, program: Callee) -> Marks:
        with progress.stage("Evaluating the program"), torch.no_grad():
            return Marks(self._mark(program), self._of_the_model)

    def report(self, program: Callee) -> AccuracyReport:
        marks = self.marks(program)
        count = len(marks.of_the_model)
        right = int(marks.of_the_program.sum())
        return AccuracyReport(
            self._metric,
            count,
            program=marks.points(right),
            float_model=marks.points(int(marks.of_the_model.sum())),
            interval=wilson_interval(right, count),
            drop=marks.drop,
            drop_interval=paired_interval(marks.lost, marks.gained, count),
        )


def wilson_interval(right: int, count: int) -> tuple[float, float]:
    """Of a share, in percent. It holds near 0 and 100 too."""
    centre = (right + _Z**2 / 2) / (count + _Z**2)
    radius = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4) / (count + _Z**2)
    return 100 * max(centre - radius, 0.0), 100 * min(centre + radius, 1.0)


def paired_interval(lost: int, gained: int, count: int) -> tuple[float, float]:
    """Of the drop, in points, after Bonett and Price. One made-up answer each way keeps it open where none changed."""
    lost_share = (lost + 1) / (count + 2)
    gained_share = (gained + 1) / (count + 2)
    drop = lost_share - gained_share
    radius = _Z * math.sqrt((lost_share + gained_share - drop**2) / (count + 2))
    return 100 * max(drop - radius, -1.0), 100 * min(drop + radius, 1.0)
