"""Indexing by whole rows, and slices at variable sizes."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import xnnquant
from tests.annotation.rewrites.test_norms_and_masks import converted, outside
from tests.kit import STATIC, Net, OneInputNet, conv, everywhere, least_sqnr, precisions, program_of
from xnnquant.runtime.summary import summarize

INDEXING = {
    "a matrix of rows": lambda x, i, j: x[i],
    "a later axis": lambda x, i, j: x[:, :, j.expand(3, -1)],
    "two axes, broadcast": lambda x, i, j: x[i, j],
    "two later axes, by constants": lambda x, i, j: x[:, torch.tensor([[0], [-1], [2]]), torch.arange(-8, 8)],
}


def positions():
    return torch.randn(4, 5, 16), torch.randint(-4, 4, (3, 1)), torch.randint(-5, 5, (6,))


@pytest.mark.parametrize("name", INDEXING)
def test_indexing_by_one_list_picks_the_same(name):
    counts = converted(Net(lambda _, *inputs: INDEXING[name](*inputs)), *positions(), tolerance=0)
    assert counts["index"] == 1
    assert counts["reshape"]


def test_axes_that_are_apart_are_left_alone():
    assert not converted(Net(lambda _, x, i, j: x[i, :, j.repeat(2)]), *positions())["reshape"]


def test_a_gather_for_all_heads_picks_rows():
    model = Net(lambda _, x, index: x.gather(-1, index.expand(2, 3, 5, 4)))
    assert not converted(model, torch.randn(2, 3, 5, 7), torch.randint(7, (1, 5, 4)), tolerance=0)["gather"]


def test_every_other_element_comes_from_one_transposition():
    counts = converted(Net(lambda _, x: (x[..., ::2], x[..., 1::2])), torch.randn(3, 16, 32), tolerance=0)
    assert counts["permute"] == 1


def test_other_steps_are_left_alone():
    model = Net(lambda _, x: (x[..., 2::2], x[..., ::3], x[:, ::2], x[..., 1:][..., ::2]))
    assert not converted(model, torch.randn(4, 16, 32))["permute"]


@pytest.mark.parametrize("flow", ["own", pytest.param("plugin", marks=pytest.mark.slow)])
def test_picks_run_at_any_length(flow):
    def forward(m, x):
        x = m.linear(x)
        last = x[torch.arange(4), x.shape[1] - 1 - torch.arange(4) % 2]
        part = x[..., :32]
        distances = (torch.arange(x.shape[1])[:, None] + torch.arange(x.shape[1])).expand(4, -1, -1)
        return (part[..., 1::2] - part[..., ::2]).repeat_interleave(2, -1) * part, last, x.gather(2, distances)

    model = OneInputNet(forward, linear=nn.Linear(8, 64))
    samples = [(torch.randn(4, length, 8),) for length in (8, 3, 12)]
    program = program_of(flow, model, samples, dynamic_shapes=({1: Dim("length", min=2, max=12)},))
    assert ("slice" in outside(program)) == (flow == "plugin")
    assert least_sqnr(model, program, samples[1:]) > 30


def test_a_feature_map_of_any_size_is_split_in_int8():
    def forward(m, x):
        value, gate = m.first(x).chunk(2, 1)
        return m.last((value * gate.sigmoid())[:, :, -3:-1])

    model = OneInputNet(forward, first=conv(4, 12), last=conv(6, 4))
    samples = [(torch.randn(batch, 4, 5, width),) for batch, width in [(2, 8), (1, 3), (3, 12)]]
    shapes = ({0: Dim("batch", max=3), 3: Dim("width", min=2, max=12)},)
    result = xnnquant.quantize(model, samples[0], samples, quantizer=everywhere(STATIC), dynamic_shapes=shapes)
    assert set(precisions(result.module).values()) == {"static int8"}
    summary = summarize(result.to_pte())
    assert summary.delegates == 1
    assert not summary.operators_outside
    assert least_sqnr(model, result.to_pte(), samples[1:]) > 28


def test_a_variable_axis_is_sliced_outside():
    model = OneInputNet(lambda m, x: m.linear(x)[:, 1:].unbind(2)[3], linear=nn.Linear(4, 4))
    samples = [(torch.randn(2, length, 4),) for length in (8, 4, 12)]
    program = program_of("own", model, samples, dynamic_shapes=({1: Dim("length", min=4, max=12)},))
    assert outside(program) == "aten::slice_copy"
    assert least_sqnr(model, program, samples[1:]) > 30
