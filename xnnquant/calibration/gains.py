"""The record of what each technique gained."""

import math
from dataclasses import dataclass
from typing import SupportsFloat


@dataclass(frozen=True)
class Gain:
    technique: str
    layer: str
    decibels: float  # by how much it lowered the rounding noise that it acts on


def decibels(before: SupportsFloat, after: SupportsFloat) -> float:
    """The ratio of two powers. Zeros give a large finite number, so that results stay sortable and valid JSON."""
    return 10 * math.log10(max(float(before), 1e-30) / max(float(after), 1e-30))
