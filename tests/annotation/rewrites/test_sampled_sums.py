"""Deformable attention's sums of samples are products."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.annotation.rewrites.test_float_operators import converted
from tests.kit import DYNAMIC, Net, deploy


def sampled(x, grid, **options):
    """On two levels, which have other sides."""
    maps = x, x[:, :, 1:, :3]
    pairs = zip(maps, grid.chunk(2, 2), (False, True), strict=True)
    return [F.grid_sample(each, points, align_corners=corners, **options) for each, points, corners in pairs]


def inputs(queries=40, side=5):
    """Many samples lie outside."""
    return torch.randn(2, 64, side, 6), torch.randn(2, queries, 8, 2), torch.rand(2, 1, queries, 8)


JOINS = {
    "stack": lambda samples: torch.stack(samples, -2).flatten(-2),
    "cat": lambda samples: torch.cat(samples, -1),
}


@pytest.mark.parametrize(("name", "side", "pads"), [("stack", 2, 6), ("cat", 19, 4)], ids=["table", "one by one"])
def test_a_sum_of_samples_keeps_its_result(name, side, pads):
    x, grid, weights = inputs(80, side)
    x[0, 0, 0, 0] = grid[1, 1, 1, 1] = math.nan
    counts = converted(lambda _, x, grid, weights: (JOINS[name](sampled(x, grid)) * weights).sum(-1), x, grid, weights)
    assert counts["pad"] == pads and not counts["grid_sampler"]


def test_other_sums_are_left_alone():
    def forward(_, x, grid, weights):
        with_borders = JOINS["cat"](sampled(x, grid, padding_mode="border"))
        interleaved = torch.stack(sampled(x + 1, grid), -1).flatten(-2)
        by_channel = JOINS["cat"](sampled(x + 2, grid)) * x[:, :, :1, :1]
        of_few_queries = JOINS["cat"](sampled(x + 3, grid[:, :2])) * weights[:, :, :2]
        return [each.sum(-1) for each in (with_borders * weights, interleaved * weights, by_channel, of_few_queries)]

    assert converted(forward, *inputs())["grid_sampler"] == 8


@pytest.mark.slow
def test_the_runtime_only_copies_rows():
    def forward(m, x, grid, weights):
        return (weights * JOINS["stack"](sampled(m.linear(x), grid))).sum(-1)

    outcome = deploy("own", Net(forward, linear=torch.nn.Linear(6, 6)), inputs(), DYNAMIC)
    assert not [name for name in outcome.summary.operators_outside if "grid" in name or "sum" in name]
    assert outcome.sqnr > 35
