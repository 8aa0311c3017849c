"""The best choice from a `Table` for a `Budget`. It never runs a model.

With a price on each of bytes, work and noise, one pass over the units finds the cheapest choice, conversions included.
A limit is met by raising the price of what it limits. What that leaves of the limit is then spent, a unit at a time.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from xnnquant.engine.search.table import Chosen, Cost, Link, Option, Table

Quantity = Literal["bytes", "work", "noise"]

# How many ways to the same unit are followed. That is all of them where at most three tensors are alive at once.
_WIDEST_BEAM = 32
_MOST_PRICES = 16  # tried for one limit; each halves the choices that are left, or so
_TIE_BREAK = 1e-6  # the weight of what a budget does not ask about, beside what it does


class Budget(NamedTuple):
    """
    Attributes:
        least: What to have as little of as the limits allow.
        bytes, work, noise: The limits. Where they cannot all be met, one on bytes comes first, and noise last.
        least_worth_of_noise: In units of `least`. Even within the limits, noise is not taken on for less than this,
            and is removed where that costs less.
    """

    least: Quantity
    bytes: float = math.inf
    work: float = math.inf
    noise: float = math.inf
    least_worth_of_noise: float = 0.0

    def is_met_by(self, cost: Cost) -> bool:
        return cost.bytes <= self.bytes and cost.work <= self.work and cost.noise <= self.noise


class _Point(NamedTuple):
    chosen: Chosen
    cost: Cost


def choose(table: Table, budget: Budget) -> Chosen:
    """An option for each unit. If no choice is within the budget, it is the nearest."""
    chooser = _Chooser(table)
    prices = chooser.prices_for(budget.least)
    prices = prices.plus(Cost(noise=budget.least_worth_of_noise))
    limits = [(name, getattr(budget, name)) for name in Cost._fields if getattr(budget, name) < math.inf]
    point = chooser.within(limits, prices)
    return chooser.spend_the_rest(point, budget, prices)


_Held = tuple[torch.dtype, ...]  # the dtypes that a tensor exists in, the writer's first
_State = tuple[_Held, ...]  # for each link that is written, and still to be read
_Trail = tuple[Option, "_Trail"] | None  # the options so far, the last one first


class _Step(NamedTuple):
    """One unit's turn, with the links by their places in the state before it."""

    options: Sequence[Option]
    read: list[tuple[int, Link]]
    kept: list[int]
    written: int


class _Chooser:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._links: dict[str, list[Link]] = defaultdict(list)
        for link in table.links:
            for unit in dict.fromkeys([link.writer, *link.readers]):
                self._links[unit].append(link)
        self._steps = self._steps_in_order()
        largest = [Cost(*map(max, zip(*(each.cost for each in own), strict=True))) for own in table.units.values()]
        self._scales = Cost(*(sum(column) or 1.0 for column in zip(Cost(), *largest, strict=True)))

    def _steps_in_order(self) -> list[_Step]:
        order = {unit: index for index, unit in enumerate(self._table.units)}
        last_read = {id(link): max(map(order.__getitem__, link.readers)) for link in self._table.links}
        steps = []
        alive: list[Link] = []
        for unit, options in self._table.units.items():
            read = [(place, link) for place, link in enumerate(alive) if unit in link.readers]
            kept = [place for place, link in enumerate(alive) if last_read[id(link)] > order[unit]]
            written = [link for link in self._links[unit] if link.writer == unit]
            steps.append(_Step(options, read, kept, len(written)))
            alive = [alive[place] for place in kept] + written
        return steps

    def prices_for(self, least: str) -> Cost:
        """Of two choices that are equal in `least`, these prefer the one that is better otherwise."""
        unit = getattr(self._scales, least)
        ties = Cost(*(_TIE_BREAK * unit / scale for scale in self._scales))
        return ties._replace(**{least: 1.0})

    def within(self, limits: Sequence[tuple[str, float]], prices: Cost) -> _Point:
        """The cheapest choice at these prices that keeps the limits, of which the first matters most."""
        if not limits:
            return self._cheapest(prices)
        *firmer, (quantity, limit) = limits
        over = self.within(firmer, prices)
        if getattr(over.cost, quantity) <= limit:
            return over
        under = self.within(firmer, self.prices_for(quantity))
        if getattr(under.cost, quantity) > limit:
            return under
        for _ in range(_MOST_PRICES):
            # At this price the two cost the same, so any better choice between them is cheaper.
            saved = getattr(over.cost, quantity) - getattr(under.cost, quantity)
            price = max(under.cost.minus(over.cost).priced(prices), 0.0) / saved
            between = self.within(firmer, prices.plus(Cost(**{quantity: price})))
            if not getattr(under.cost, quantity) < getattr(between.cost, quantity) < getattr(over.cost, quantity):
                break
            if getattr(between.cost, quantity) <= limit:
                under = between
            else:
                over = between
        return under

    def _cheapest(self, prices: Cost) -> _Point:
        ways: dict[_State, tuple[float, _Trail]] = {(): (0.0, None)}
        for step in self._steps:
            ways = _after(step, ways, prices)
        _, trail = ways[()]
        backwards = []
        while trail:
            option, trail = trail
            backwards.append(option)
        chosen = dict(zip(self._table.units, reversed(backwards), strict=True))
        return _Point(chosen, self._table.cost(chosen))

    def spend_the_rest(self, point: _Point, budget: Budget, prices: Cost) -> Chosen:
        """Prices move many units at once, and so stop short of a limit. Single changes can still fit."""
        chosen = dict(point.chosen)
        total = point.cost
        if not budget.is_met_by(total):
            return chosen
        limited = Cost(*(1 / getattr(budget, name) if getattr(budget, name) else 0.0 for name in Cost._fields))
        ranked = []
        for unit, options in self._table.units.items():
            for option in options:
                change = self._change(chosen, unit, option)
                if change and change.priced(prices) < 0:
                    ranked.append((change.priced(limited) / -change.priced(prices), unit, option))
        for _, unit, option in sorted(ranked, key=lambda each: each[0]):
            change = self._change(chosen, unit, option)
            if change and change.priced(prices) < 0 and budget.is_met_by(total.plus(change)):
                chosen[unit] = option
                total = total.plus(change)
        return chosen

    def _change(self, chosen: Chosen, unit: str, option: Option) -> Cost | None:
        """What giving one unit another option would add. None if that cannot run."""
        change = option.cost.minus(chosen[unit].cost)
        for link in self._links[unit]:
            before = {name: chosen[name] for name in (link.writer, *link.readers)}
            after = link.cost(before | {unit: option})
            if after is None:
                return None
            change = change.plus(after).minus(link.cost(before) or Cost())
        return change


def _after(step: _Step, ways: dict[_State, tuple[float, _Trail]], prices: Cost) -> dict[_State, tuple[float, _Trail]]:
    """The cheapest way to each state that can follow this unit."""
    best_by_dtype: dict[torch.dtype, tuple[float, Option]] = {}
    for option in step.options:
        price = option.cost.priced(prices)
        if option.dtype not in best_by_dtype or price < best_by_dtype[option.dtype][0]:
            best_by_dtype[option.dtype] = price, option
    found: dict[_State, tuple[float, _Trail]] = {}
    for state, (so_far, trail) in ways.items():
        for dtype, (price, option) in best_by_dtype.items():
            total = so_far + price
            held = list(state)
            for place, link in step.read:
                if dtype not in held[place]:
                    conversion = link.conversions.get((held[place][0], dtype))
                    total += math.inf if conversion is None else conversion.priced(prices)
                    held[place] += (dtype,)
            after = (*(held[place] for place in step.kept), *[(dtype,)] * step.written)
            if after not in found or total < found[after][0]:
                found[after] = total, (option, trail)
    if len(found) <= _WIDEST_BEAM:
        return found
    return dict(sorted(found.items(), key=lambda each: each[1][0])[:_WIDEST_BEAM])
