"""Meeting a limit that is promised: choose by the table's estimates, build, measure, and correct.

If the first build shows that the estimates are far off, they are corrected, and the choice is made afresh. After that,
a build that is over the limit only has units changed towards it, so the loop ends. The runtime has the last word.
"""

import abc
import dataclasses
import math
from typing import Literal, NamedTuple

from xnnquant.engine.search.choice import Budget, Quantity, choose
from xnnquant.engine.search.table import Chosen, Table

# These are rules of thumb, which bound the time. The first three are shares of the limit.
_MARGIN = 0.98  # the runtime rounds some activations the other way
NEAR_NOISE = 0.75, 1.35  # within these, building once more would gain a few hundredths of the size
_NEAR_BYTES = 0.98, 1.0
_LARGEST_CORRECTION = 100.0  # of the noise. A ruined build says little about how far off the estimates are.
_DOUBT = 4.0  # how much too high an estimate of noise may be, since later layers make up for a part of an error


class Limit(NamedTuple):
    """
    Attributes:
        quantity: What a build is measured in: the size of its file, or its noise.
        most: What is promised.
        least: What to have as little of as the limit allows.
        beside: An estimate of how much of the quantity is not in the table.
    """

    quantity: Literal["bytes", "noise"]
    most: float
    least: Quantity
    beside: float = 0.0

    @staticmethod
    def on_bytes(most: float, beside: float) -> "Limit":
        return Limit("bytes", most, "noise", beside)


class Builder(abc.ABC):
    """Makes a program of a choice, and measures the limited quantity. It holds the last one that it made."""

    @abc.abstractmethod
    def build(self, chosen: Chosen) -> float:
        """Noise is measured in simulation."""

    def amend(self, chosen: Chosen, aim: float) -> float:
        """For a choice that differs from the last in a few units, where a quicker way than to build may reach `aim`."""
        return self.build(chosen)

    @abc.abstractmethod
    def confirm(self) -> float:
        """What the last one has on the runtime."""


def meet(limit: Limit, table: Table, builder: Builder, most_builds: float = math.inf) -> float:
    """Leaves the builder with the result, and returns its figure. That is over the limit if no choice was within it."""
    search = _Correction(limit, table, builder, most_builds)
    search.correct_the_estimates()
    return search.come_within_the_limit()


class _Correction:
    _chosen: Chosen  # of the last build
    _found: float  # what it has measured

    def __init__(self, limit: Limit, table: Table, builder: Builder, most_builds: float) -> None:
        self._limit = limit
        self._table = table
        self._builder = builder
        self._builds_left = most_builds
        self._is_size = limit.quantity == "bytes"
        self._aim = limit.most if self._is_size else _MARGIN * limit.most
        self._passed: Chosen | None = None  # an earlier choice that was within the aim
        self._build(self._best_for(table, self._aim - limit.beside))

    def correct_the_estimates(self) -> None:
        low, high = _NEAR_BYTES if self._is_size else NEAR_NOISE
        # A very cautious choice says little about the estimates, so one that is far under is corrected further.
        for highest in (high, math.inf, math.inf):
            is_over = self._found > self._aim
            builds_needed = 2 if is_over else 1  # one is kept for a choice that is sure to pass
            if low * self._aim <= self._found <= highest * self._aim or self._builds_left < builds_needed:
                return
            better = self._best_for(self._table, self._corrected_aim())
            if better == self._chosen and not is_over and not self._is_size and self._builds_left < math.inf:
                better = self._bolder_choice()
            if better == self._chosen:
                return
            if not is_over:
                self._passed = self._chosen
            self._build(better)

    def come_within_the_limit(self) -> float:
        misses = 0
        while True:
            if self._found <= self._aim:
                confirmed = self._builder.confirm()
                if confirmed <= self._limit.most:
                    return confirmed
                self._aim = _MARGIN * self._found * self._limit.most / confirmed
                self._passed = None
            safer = self._safer_choice(misses)
            if self._passed and (self._builds_left < 1 or self._spent(self._passed) <= self._spent(safer)):
                self._build(self._passed)
                self._passed = None
                continue
            if safer == self._chosen or self._builds_left < 1:
                return self._builder.confirm()
            self._builds_left -= 1
            self._chosen = safer
            self._found = self._builder.amend(safer, self._aim)
            misses += 1

    def _build(self, chosen: Chosen) -> None:
        self._builds_left -= 1
        self._chosen = chosen
        self._found = self._builder.build(chosen)

    def _best_for(self, table: Table, estimate: float) -> Chosen:
        if self._is_size:
            return choose(table, Budget(self._limit.least, bytes=estimate))
        return choose(table, Budget(self._limit.least, noise=estimate))

    def _spent(self, chosen: Chosen) -> float:
        return getattr(self._table.cost(chosen), self._limit.least)

    def _corrected_aim(self) -> float:
        """What the table must show for a build to reach the aim. A size is off by an amount, and noise by a factor."""
        estimate = self._table.cost(self._chosen)
        if self._is_size:
            return estimate.bytes + self._aim - self._found
        if not estimate.noise or not self._found:
            return estimate.noise if self._found > self._aim else self._aim
        return estimate.noise * max(self._aim / self._found, 1 / _LARGEST_CORRECTION)

    def _bolder_choice(self) -> Chosen:
        """The next cheaper one, if the estimates put it only a little over. It is for a caller with builds to spare."""
        cheaper = math.nextafter(self._spent(self._chosen), -math.inf)
        bolder = choose(self._table, Budget("noise", **{self._limit.least: cheaper}))
        is_cheaper = self._spent(bolder) <= cheaper
        is_near = self._table.cost(bolder).noise <= _DOUBT * self._corrected_aim()
        return bolder if is_cheaper and is_near else self._chosen

    def _safer_choice(self, misses: int) -> Chosen:
        """No unit of it has more of the limited quantity than it has now. Each miss doubles the margin."""
        safest = self._safest_choice()
        is_last_chance = self._builds_left <= 1 and not self._passed
        if is_last_chance or self._chosen == safest:
            return safest
        quantity = self._limit.quantity
        no_worse = {}
        for unit, options in self._table.units.items():
            present = getattr(self._chosen[unit].cost, quantity)
            no_worse[unit] = [option for option in options if getattr(option.cost, quantity) <= present]
        caution = _MARGIN ** (2**misses - 1)
        safer = self._best_for(dataclasses.replace(self._table, units=no_worse), caution * self._corrected_aim())
        gained = self._table.cost(self._chosen).minus(self._table.cost(safer))
        return safer if getattr(gained, quantity) > 0 else safest

    def _safest_choice(self) -> Chosen:
        """For noise, it does not go by the estimates alone, since those may have missed an error."""
        if self._is_size:
            return choose(self._table, Budget("bytes"))
        return {
            unit: max(options, key=lambda option: (option.cost.bytes, -option.cost.noise))
            for unit, options in self._table.units.items()
        }
