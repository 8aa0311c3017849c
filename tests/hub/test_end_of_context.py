"""The check of a context's end skips most of the cache. There a trained model's answer can turn on one rounding."""

import math

import pytest
import torch

from tests.hub.kit import quantized, tiny_model
from xnnquant.deploy.simulation import simulate
from xnnquant.deploy.verification.expectation import Expectation
from xnnquant.hub.text import graphs

CONTEXT, CHUNK = 48, 8


@pytest.fixture(scope="module")
def program():
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "LONGEST_CHUNK", CHUNK)
        return quantized(tiny_model(), context=CONTEXT, max_kl=math.inf)._program


def fault_with(program, factors):
    """If the runtime's answers to some calls were the graph's times these factors."""
    calls, _, erratic = program.truth.checked[0]
    results = simulate(program.graphs, calls)
    for index, factor in factors.items():
        results[index] = [factor * results[index][0]]
    return Expectation(program.graphs, program.float_graphs, calls, program.forms, erratic).fault_in(results)


def test_only_the_calls_after_the_gap_are_erratic(program):
    found = [int(each.calls[index].inputs[1]) for each in program.truth.checked for index in each.erratic]
    assert found == [40, 42, 45, 46, 47]


def test_one_of_them_that_agrees_stands_for_all(program):
    first, *others = program.truth.checked[0].erratic
    assert fault_with(program, dict.fromkeys(others, -1)) is None
    assert fault_with(program, dict.fromkeys([first, *others], -1)).call == first


def test_they_must_be_finite_and_excuse_no_other_call(program):
    last = program.truth.checked[0].erratic[-1]
    assert fault_with(program, {last: math.nan}).call == last
    assert fault_with(program, {1: -1}).call == 1
