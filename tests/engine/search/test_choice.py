import itertools
import math
import random

import pytest
import torch

from xnnquant import get_symmetric_quantization_config as config
from xnnquant.config.precisions import FLOAT16, FLOAT32
from xnnquant.config.schemes import read_config
from xnnquant.engine.search.choice import Budget, choose
from xnnquant.engine.search.table import Cost, Link, Option, Table

STATIC = read_config(config(is_per_channel=True))
DTYPES = (torch.int8, torch.float16, torch.float32)


def layer(weights=1.0, work=1.0, noise=1.0):
    return [
        Option(STATIC, Cost(weights, work, noise)),
        Option(FLOAT16, Cost(2 * weights, 2 * work, noise / 100)),
        Option(FLOAT32, Cost(4 * weights, 4 * work, 0)),
    ]


def link(writer, *readers, work=1.0, noise=0.0):
    pairs = itertools.permutations(DTYPES, 2)
    return Link(writer, readers, {(a, b): Cost(0, work, noise if b is torch.int8 else 0) for a, b in pairs})


def precisions(table, budget):
    return [option.precision for option in choose(table, budget).values()]


def random_table(seed):
    draw = random.Random(seed).expovariate
    units = {name: layer(draw(1), draw(1), draw(1) ** 3) for name in "abcdef"}
    wiring = [("a", "b", "d"), ("b", "c"), ("c", "d"), ("d", "e", "f"), ("e", "f")]
    return Table(units, [link(*names, work=draw(3), noise=draw(10)) for names in wiring])


def every_cost(table):
    return [table.cost(dict(zip(table.units, each, strict=True))) for each in itertools.product(*table.units.values())]


def test_the_noisy_layer_alone_leaves_int8():
    table = Table({"stem": layer(noise=90), "body": layer(work=10, noise=5), "head": layer(noise=5)})
    assert precisions(table, Budget("work", noise=11)) == [FLOAT16, STATIC, STATIC]


def test_a_cheap_unit_between_two_others_follows_them_to_save_conversions():
    units = {"a": layer(noise=50), "b": layer(work=0.5, noise=0), "c": layer(noise=50)}
    assert precisions(Table(units), Budget("work", noise=2)) == [FLOAT16, STATIC, FLOAT16]
    assert precisions(Table(units, [link("a", "b"), link("b", "c")]), Budget("work", noise=2)) == [FLOAT16] * 3


def test_a_conversion_that_is_missing_is_never_chosen():
    units = {"a": layer(noise=50), "b": layer(work=100, noise=0)}
    only_equal = Link("a", ["b"], {})
    assert precisions(Table(units, [only_equal]), Budget("work", noise=2)) == [FLOAT16] * 2


def test_the_limit_on_bytes_moves_the_choice_to_a_small_layer():
    table = Table({"large": layer(weights=100, work=1, noise=10), "small": layer(weights=1, work=5, noise=10)})
    assert precisions(table, Budget("work", noise=11)) == [FLOAT16, STATIC]
    assert precisions(table, Budget("work", noise=11, bytes=110)) == [STATIC, FLOAT16]


def test_bytes_come_before_noise_where_both_cannot_be_met():
    table = Table({"large": layer(weights=100, noise=10), "small": layer(noise=10)})
    cost = table.cost(choose(table, Budget("work", noise=1, bytes=110)))
    assert cost.bytes <= 110
    assert cost.noise < 10.2


def test_noise_is_not_taken_on_for_less_than_it_is_worth():
    table = Table({"a": layer(work=1, noise=10), "b": layer(work=10, noise=10)})
    assert precisions(table, Budget("work")) == [STATIC, STATIC]
    assert precisions(table, Budget("work", least_worth_of_noise=0.5)) == [FLOAT16, STATIC]


def test_a_budget_that_cannot_be_met_gets_the_nearest():
    assert precisions(Table({"a": layer(), "b": layer()}), Budget("noise", bytes=1)) == [STATIC, STATIC]


def test_an_empty_table_has_an_empty_choice():
    assert choose(Table({}), Budget("noise", bytes=1)) == {}


@pytest.mark.parametrize("seed", range(20))
def test_without_limits_it_is_the_cheapest_of_all(seed):
    table = random_table(seed)
    prices = Cost(work=1, noise=2)
    found = table.cost(choose(table, Budget("work", least_worth_of_noise=2)))
    assert found.priced(prices) == pytest.approx(min(each.priced(prices) for each in every_cost(table)), rel=1e-4)


@pytest.mark.parametrize("has_bytes_limit", [False, True])
def test_within_limits_it_is_near_the_best_of_all(has_bytes_limit):
    ratios = []
    for table in map(random_table, range(40)):
        costs = every_cost(table)
        most_bytes = 1.6 * costs[0].bytes if has_bytes_limit else math.inf
        budget = Budget("work", noise=costs[0].noise / 3, bytes=most_bytes)
        possible = list(filter(budget.is_met_by, costs))
        found = table.cost(choose(table, budget))
        assert found.bytes <= most_bytes
        if possible:
            ratios.append(found.work / min(each.work for each in possible) if budget.is_met_by(found) else math.inf)
    assert sum(ratio < 1.1 for ratio in ratios) >= 0.85 * len(ratios)
