"""The loop that meets a limit, on made-up tables whose true figures differ from the estimates."""

import math

import pytest

from xnnquant.config.precisions import FLOAT16, FLOAT32
from xnnquant.engine.search.correcting import Builder, Limit, meet
from xnnquant.engine.search.table import Cost, Option, Table

# Halving a unit saves 10 bytes, and the later ones add more noise for that.
TABLE = Table(
    {
        str(number): [Option(FLOAT32, Cost(bytes=20)), Option(FLOAT16, Cost(bytes=10, noise=number))]
        for number in range(1, 41)
    }
)


class Recorder(Builder):
    def __init__(self, simulated, on_the_runtime=None):
        self.simulated = simulated
        self.on_the_runtime = on_the_runtime or simulated
        self.steps = []

    def build(self, chosen):
        self.steps.append("build")
        self.chosen = chosen
        return self.simulated(chosen)

    def amend(self, chosen, aim):
        self.steps.append("amend")
        self.chosen = chosen
        return self.simulated(chosen)

    def confirm(self):
        self.steps.append("confirm")
        return self.on_the_runtime(self.chosen)


def noise(chosen):
    return TABLE.cost(chosen).noise


def test_right_estimates_take_one_build():
    builder = Recorder(noise)
    assert 190 <= meet(Limit("noise", 200, "bytes"), TABLE, builder) <= 200
    assert builder.steps == ["build", "confirm"]


@pytest.mark.parametrize("factor", [0.3, 10])
def test_estimates_that_are_off_by_a_factor_take_two(factor):
    builder = Recorder(lambda chosen: factor * noise(chosen))
    assert 150 <= meet(Limit("noise", 200, "bytes"), TABLE, builder) <= 200
    assert builder.steps == ["build", "build", "confirm"]


def test_the_runtime_has_the_last_word():
    builder = Recorder(noise, lambda chosen: 1.2 * noise(chosen))
    assert 180 <= meet(Limit("noise", 200, "bytes"), TABLE, builder) <= 200
    assert builder.steps == ["build", "confirm", "amend", "confirm"]


@pytest.mark.parametrize("most_builds", [2, 3, math.inf])
def test_an_error_that_the_estimates_miss_is_still_removed(most_builds):
    builder = Recorder(lambda chosen: noise(chosen) + (1e6 if chosen["1"].precision is FLOAT16 else 0))
    assert meet(Limit("noise", 200, "bytes"), TABLE, builder, most_builds) <= 200
    assert len(builder.steps) - builder.steps.count("confirm") <= most_builds


def test_a_limit_out_of_reach_gives_the_nearest():
    builder = Recorder(lambda chosen: noise(chosen) + 300)
    assert meet(Limit("noise", 200, "bytes"), TABLE, builder) == 300


@pytest.mark.parametrize("guess", [0, 100, 400])
def test_a_size_is_filled_whatever_the_guess_for_the_rest_of_the_file(guess):
    builder = Recorder(lambda chosen: TABLE.cost(chosen).bytes + 100)
    assert meet(Limit.on_bytes(705, beside=guess), TABLE, builder) == 700
    assert builder.steps.count("build") == (1 if guess == 100 else 2)
