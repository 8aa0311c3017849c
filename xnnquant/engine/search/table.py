"""`Table`: what each precision of each part of a model would cost. It holds numbers, and no graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from xnnquant.config.precisions import Precision, activation_dtype


class Cost(NamedTuple):
    """Each adds up over a model.

    Attributes:
        bytes: Of the weights.
        work: On the target, for one call.
        noise: At the output: a share of its power, or a KL.
    """

    bytes: float = 0.0
    work: float = 0.0
    noise: float = 0.0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(self.bytes + other.bytes, self.work + other.work, self.noise + other.noise)

    def minus(self, other: "Cost") -> "Cost":
        return Cost(self.bytes - other.bytes, self.work - other.work, self.noise - other.noise)

    def priced(self, prices: "Cost") -> float:
        return self.bytes * prices.bytes + self.work * prices.work + self.noise * prices.noise


@dataclass(frozen=True)
class Option:
    precision: Precision
    cost: Cost

    @property
    def dtype(self) -> torch.dtype:
        return activation_dtype(self.precision)


Chosen = dict[str, Option]  # by unit


@dataclass(frozen=True)
class Link:
    """A tensor that one unit writes and later ones read. It is converted once for each other dtype that they want.

    Attributes:
        conversions: By the writer's dtype and a reader's. A pair that is missing cannot run.
    """

    writer: str
    readers: Sequence[str]
    conversions: Mapping[tuple[torch.dtype, torch.dtype], Cost]

    def cost(self, chosen: Chosen) -> Cost | None:
        """None if that choice cannot run."""
        written = chosen[self.writer].dtype
        total = Cost()
        for wanted in {chosen[reader].dtype for reader in self.readers} - {written}:
            if (written, wanted) not in self.conversions:
                return None
            total = total.plus(self.conversions[written, wanted])
        return total


@dataclass(frozen=True)
class Table:
    """A unit is a layer, or any other operators that get one precision together.

    Attributes:
        units: The options of each, in the order that they run. One that is not open to a choice has a single option.
    """

    units: Mapping[str, Sequence[Option]]
    links: Sequence[Link] = field(default_factory=tuple)

    def cost(self, chosen: Chosen) -> Cost:
        total = Cost()
        for option in chosen.values():
            total = total.plus(option.cost)
        for link in self.links:
            total = total.plus(link.cost(chosen) or Cost())
        return total

    def option(self, unit: str, precision: Precision) -> Option:
        return next(each for each in self.units[unit] if each.precision == precision)
