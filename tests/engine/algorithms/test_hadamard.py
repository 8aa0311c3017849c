"""Mixing a linear's inputs at run time."""

import dataclasses

import pytest
import torch
from torch import nn

import xnnquant
from tests.kit import DYNAMIC, FOUR_BIT, everywhere, sqnr
from xnnquant.annotation import pipeline
from xnnquant.api.options import checked_settings
from xnnquant.capture.exporting import FORWARD, capture
from xnnquant.engine import ptq
from xnnquant.engine.algorithms.hadamard import HADAMARD
from xnnquant.engine.calibration.dataset import Dataset, Sample
from xnnquant.graph.attributes import copy_graph
from xnnquant.graph.nodes import aten, calls_to
from xnnquant.runtime.summary import summarize


class Gated(nn.Module):
    def __init__(self, hidden=128, outliers=12):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(64, hidden), nn.Linear(64, hidden), nn.Linear(hidden, 64)
        self.down.weight.data.normal_(0, 0.1)[:, ::32] *= outliers

    def forward(self, rows):
        return self.down(self.gate(rows).sigmoid() * self.up(rows).tanh())


def quantized(model, chosen=FOUR_BIT, **switches):
    samples, shapes = list(torch.randn(32, 1, 24, 64)), ({1: torch.export.Dim("length", max=64)},)
    recovery = xnnquant.Recovery(smooth=False, **switches)
    return xnnquant.quantize(
        model.eval(), samples[0], samples, quantizer=everywhere(chosen), recovery=recovery, dynamic_shapes=shapes
    )


def mixed(result):
    return [gain.layer for gain in result._program.gains if gain.technique == HADAMARD]


def test_it_spreads_outliers_and_stays_in_the_delegate():
    model, rows = Gated(), torch.randn(1, 50, 64)
    result, without = quantized(model), quantized(model, rotate=False)
    assert (mixed(result), mixed(without)) == (["down"], [])
    assert sqnr(model(rows), result._program.float_graphs["forward"](rows)) > 100
    assert sqnr(model(rows), result(rows)) > sqnr(model(rows), without.module(rows)) + 1
    assert summarize(result.to_pte()).delegates == 1


@pytest.mark.parametrize(
    ("make", "chosen"), [(lambda: Gated(outliers=1), FOUR_BIT), (lambda: Gated(hidden=100), FOUR_BIT), (Gated, DYNAMIC)]
)
def test_it_leaves_even_weights_odd_widths_and_int8_alone(make, chosen):
    assert not mixed(quantized(make(), chosen))


class Cube(nn.Module):
    """A few channels are loud after it, and other ones for each token."""

    def forward(self, rows):
        return rows * rows * rows


def test_int8_inputs_are_rescaled_and_mixed_where_a_task_asks_for_it():
    """The norm takes the first linear's factors, and the second needs a multiply."""
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 128), Cube(), nn.Linear(128, 8)).eval()
    model[0].weight.data[::16] = 30
    model[3].weight.data.normal_().pow_(3)
    rows, *others = torch.randn(9, 1, 24, 64) ** 3
    samples = [Sample(FORWARD, [each]) for each in others]
    settings = checked_settings(None, xnnquant.Recovery(smooth=False, equalize=False, mix_precisions=False), None)
    graph = capture(model, (rows,)).graph
    pipeline.plan(settings, [graph])
    plain, result = (
        ptq.run({FORWARD: copy_graph(graph)}, Dataset(samples[:6], samples[6:]), each)
        for each in (settings, dataclasses.replace(settings, mixes_int8_inputs=True))
    )
    assert [gain.layer for gain in result.gains if gain.technique == HADAMARD] == ["1", "3"]
    assert len(calls_to(result.in_float[FORWARD], aten.mul.Tensor)) == len(calls_to(graph, aten.mul.Tensor)) + 1
    assert sqnr(model(rows), result.in_float[FORWARD](rows)) > 100
    assert result.sqnr > plain.sqnr + 3
