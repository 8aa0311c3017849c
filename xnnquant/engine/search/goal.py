"""The default budget: the least work that gives a model enough accuracy. It sees only a `Table`."""

import dataclasses
import math

import torch

from xnnquant.config.precisions import PHONE, Processor
from xnnquant.config.schemes import Scheme
from xnnquant.engine.search.choice import Budget, choose
from xnnquant.engine.search.table import Chosen, Cost, Table

# Trained classifiers keep float's top-1 from about here, and detectors their boxes.
GOAL_DB = 25.0
MOST_OF_FLOAT_SIZE = 0.325  # a third, less room for the biases and the program's own description
# Below this a program is of little use, so it may be as large as it must be.
_POOR_DB = 16.0
# With so much more noise than the table shows, any error tips near ties. Only a program without int8 would have less.
_UNEXPLAINED_DB = 30.0
# What a decibel is worth, as a share of the work. The first is low enough to leave a good model's speed as it is. At
# the second, a model that gains 14 dB may go all the way from int8 to float32.
_WORTH_NEAR_THE_GOAL = 0.03
_WORTH_FAR_BELOW = 0.1
_NEAR_DB = 2.0  # the SQNR of a few dozen samples is no more certain than that
# A good model may lose so many decibels for a saving of work, or gain them for some more work and bytes.
_SPARE_DB = 0.3
_LEAST_SAVING = 0.05
_SPARE_WORK = 0.02
_SPARE_BYTES = 0.005
_WORK_FOR_A_MARGIN = 0.05
# Above this, the noise of a program is less than that of a 7-bit input, and can be traded freely.
AMPLE_DB = 42.0
_SHORTFALLS_DB = (0, 1, 2, 4, 8)  # tried in turn, where the last decibels may cost more than they are worth


def enough_db(target: Processor) -> float:
    """A model under this is lifted to the goal. x86 has no cheap step above int8, so there it must be of little use."""
    return GOAL_DB if target == PHONE else _POOR_DB


def can_save_work(table: Table, present: Chosen) -> bool:
    """Whether a good model could get faster, if noise did not count."""
    now = table.cost(present)
    fastest = choose(table, Budget("work", bytes=now.bytes * (1 + _SPARE_BYTES)))
    return table.cost(fastest).work < now.work * (1 - _LEAST_SAVING)


def for_a_good_model(table: Table, present: Chosen, sqnr: float) -> Chosen:
    """Less work at all but the same accuracy, and more accuracy at all but the same work."""
    now = table.cost(present)
    spare_db = max(_SPARE_DB, min(sqnr, 2 * AMPLE_DB) - AMPLE_DB)
    budget = Budget(
        "work",
        bytes=now.bytes * (1 + _SPARE_BYTES),
        work=now.work * (1 + _SPARE_WORK),
        noise=now.noise * _power(spare_db),
        least_worth_of_noise=_worth_of_noise(now) if sqnr < AMPLE_DB else 0.0,
    )
    chosen = choose(table, budget)
    cost = table.cost(chosen)
    is_faster = cost.work < now.work * (1 - _LEAST_SAVING)
    is_cleaner = cost.noise * _power(_SPARE_DB) < now.noise
    return chosen if budget.is_met_by(cost) and (is_faster or is_cleaner) else present


def for_a_poor_model(table: Table, present: Chosen, sqnr: float, room: float) -> Chosen:
    """The least work for the goal, or for as much of it as is worth its work.

    Args:
        sqnr: That of the present choice.
        room: The bytes that the weights may take.
    """
    most_bytes = max(room, table.cost(present).bytes * (1 + _SPARE_BYTES))
    chosen = _towards(table, present, sqnr, most_bytes)
    is_chaotic = table.cost(present).noise * _power(sqnr + _UNEXPLAINED_DB) < 1
    if is_chaotic or sqnr + gain(table, present, chosen) >= _POOR_DB:
        return _with_a_margin(table, chosen, most_bytes)
    most_noise = table.cost(present).noise / _power(GOAL_DB - sqnr)
    needed_bytes = table.cost(choose(table, Budget("bytes", noise=most_noise))).bytes * (1 + _SPARE_BYTES)
    return _with_a_margin(table, _towards(table, present, sqnr, needed_bytes), needed_bytes)


def _with_a_margin(table: Table, least: Chosen, most_bytes: float) -> Chosen:
    """Other samples will show more noise or less. So the decibels that cost next to nothing are taken too."""
    most_work = table.cost(least).work * (1 + _WORK_FOR_A_MARGIN)
    chosen = least
    while True:  # with less noise, a decibel is less noise too
        worth = _worth_of_noise(table.cost(chosen))
        budget = Budget("work", most_bytes, most_work, least_worth_of_noise=worth)
        cleaner = choose(table, budget)
        if gain(table, chosen, cleaner) <= _SPARE_DB or not budget.is_met_by(table.cost(cleaner)):
            return chosen
        chosen = cleaner


def _towards(table: Table, present: Chosen, sqnr: float, most_bytes: float) -> Chosen:
    def badness_of(chosen: Chosen) -> float:
        return badness(table.cost(chosen).work, sqnr + gain(table, present, chosen))

    noise = table.cost(present).noise
    best = None
    for shortfall in _SHORTFALLS_DB:
        chosen = choose(table, Budget("work", bytes=most_bytes, noise=noise / _power(GOAL_DB - shortfall - sqnr)))
        reaches_it = sqnr + gain(table, present, chosen) >= GOAL_DB - shortfall
        if best is None or badness_of(chosen) < badness_of(best):
            best = chosen
        elif reaches_it:
            break
    return min(present, best or present, key=badness_of)


def badness(work: float, sqnr: float) -> float:
    """Of two programs, the one with less of this is to be preferred."""
    near = min(max(GOAL_DB - sqnr, 0), _NEAR_DB)
    far = max(GOAL_DB - _NEAR_DB - sqnr, 0)
    return math.log(max(work, 1)) + _WORTH_NEAR_THE_GOAL * near + _WORTH_FAR_BELOW * far


def gain(table: Table, before: Chosen, after: Chosen) -> float:
    """In decibels, as the table predicts it."""
    old = table.cost(before).noise
    new = table.cost(after).noise
    return 10 * math.log10(old / max(new, 1e-12 * old)) if old > 0 else 0.0


def with_only_finer_options(table: Table, present: Chosen) -> Table:
    """For weights that are rounded already. A layer that has left int8 has no integers to go back to."""
    units = {}
    for unit, options in table.units.items():
        now = present[unit]
        is_quantized = isinstance(now.precision, Scheme)
        units[unit] = [
            each
            for each in options
            if each == now or not isinstance(each.precision, Scheme) or (is_quantized and each.dtype is not torch.int8)
        ]
    return dataclasses.replace(table, units=units)


def _worth_of_noise(cost: Cost) -> float:
    """In units of work, near the goal and above it."""
    per_decibel = cost.noise * math.log(10) / 10
    return _WORTH_NEAR_THE_GOAL * cost.work / per_decibel if per_decibel else 0.0


def _power(decibels: float) -> float:
    return 10 ** (decibels / 10)
