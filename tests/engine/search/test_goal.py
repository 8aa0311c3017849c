"""The default budget, on tables."""

import math

import pytest

from tests.kit import DYNAMIC, STATIC
from xnnquant.config.precisions import FLOAT16, FLOAT32
from xnnquant.config.schemes import read_config
from xnnquant.engine.search import goal
from xnnquant.engine.search.measuring import present_choice
from xnnquant.engine.search.table import Cost, Option, Table

INT8, DYNAMIC_INT8 = read_config(STATIC), read_config(DYNAMIC)


def layer(sqnr, work=1.0, weights=1.0, half_sqnr=60):
    return [
        Option(INT8, Cost(weights, work, 10 ** (-sqnr / 10))),
        Option(FLOAT16, Cost(2 * weights, 2 * work, 10 ** (-half_sqnr / 10))),
        Option(FLOAT32, Cost(4 * weights, 4 * work, 0)),
    ]


def sqnr_of(table, chosen):
    return -10 * math.log10(table.cost(chosen).noise or 1e-30)


def by_default(**units):
    table = Table(units)
    start = present_choice(table)
    sqnr = sqnr_of(table, start)
    if sqnr >= goal.GOAL_DB:
        chosen = goal.for_a_good_model(table, start, sqnr)
    else:
        chosen = goal.for_a_poor_model(table, start, sqnr, 4 / 3 * table.cost(start).bytes)
    return {name: option.precision for name, option in chosen.items() if option != start[name]}


def test_a_poor_model_gets_the_least_work_that_reaches_the_goal():
    assert by_default(stem=layer(10), body=layer(30, 10, 10), head=layer(30, 10, 10)) == {"stem": FLOAT16}


def test_float32_is_taken_where_float16_is_too_coarse():
    assert by_default(stem=layer(5, half_sqnr=15), body=layer(35, 20, 20)) == {"stem": FLOAT32}


def test_the_last_decibel_is_not_bought_at_any_price():
    assert by_default(stem=layer(10), body=layer(24.5, 20), rest=layer(50, 1, 20)) == {"stem": FLOAT16}


def test_the_weights_stay_within_a_third_of_floats_unless_the_model_would_be_useless():
    assert by_default(large=layer(20, 1, 10), rest=layer(40, 10)) == {}
    assert by_default(large=layer(8, 1, 10), rest=layer(40, 10)) == {"large": FLOAT16}


def test_a_good_model_takes_only_a_gain_that_costs_next_to_nothing():
    assert by_default(stem=layer(30, 10, 0.1), body=layer(35, 100, 100)) == {}
    assert by_default(stem=layer(30, 1, 0.1), body=layer(35, 100, 100)) == {"stem": FLOAT16}


@pytest.mark.parametrize(("saved", "half_sqnr", "is_taken"), [(30, 50, True), (30, 36, False), (1, 60, False)])
def test_a_good_model_saves_work_only_where_that_is_much_and_costs_next_to_no_accuracy(saved, half_sqnr, is_taken):
    attention = [Option(FLOAT32, Cost(0, 2 * saved, 0)), Option(FLOAT16, Cost(0, saved, 10 ** (-half_sqnr / 10)))]
    assert bool(by_default(linears=layer(33, 100), attention=attention)) == is_taken


def test_a_layer_that_has_left_int8_does_not_return_once_the_weights_are_rounded():
    options = [*layer(20), Option(DYNAMIC_INT8, Cost())]
    table = Table({"static": options, "half": options})
    finer = goal.with_only_finer_options(table, {"static": options[0], "half": options[1]})
    assert finer.units == {"static": options, "half": options[1:3]}
