"""The report's estimate of the work on a phone."""

import json
import pickle

import pytest
import torch
from torch import nn
from torch.export import Dim

import xnnquant
from tests.kit import STATIC, Net, OneInputNet, draws, everywhere, mlp
from xnnquant.config.recovery import PLAIN_ROUNDING


def quantized(model, inputs, **options):
    return xnnquant.quantize(model, inputs, [inputs], quantizer=everywhere(STATIC), recovery=PLAIN_ROUNDING, **options)


def test_the_costs_open_with_the_work_and_each_layer_has_its_share():
    report = quantized(mlp(256, 1024, 64), draws(64, 256, count=1)[0]).report
    assert 0.2 < report.work.program["forward"] / report.work.float_program["forward"] < 0.35
    work, latency = report.summary.removeprefix(report.headline).strip().splitlines()[2:4]
    assert work.startswith("work on a phone") and latency.startswith("latency here")
    assert "on a Cortex-A76, on an input of [64, 256]" in report.summary and "this machine's" in report.summary
    shares = {layer.name: layer.work_share for layer in report.layers}
    assert 3.5 < shares["0"] / shares["2"] < 4.8  # the first has four times the products
    assert 0.95 < sum(shares.values()) <= 1
    assert f"{shares['0']:.1%}" in str(report)
    assert json.loads(report.to_json())["work"]["program"] == report.work.program
    assert "work on a phone" in report.to_html()


def test_it_needs_no_lowering_and_survives_a_saved_state_and_a_pickle(tmp_path):
    model = OneInputNet(lambda m, x: m.fc(x).softmax(-1), fc=nn.Linear(64, 64))
    inputs = (torch.randn(40, 64),)
    fixed = quantized(model, inputs).report.work
    result = quantized(model, inputs, dynamic_shapes=({0: Dim("n", max=400)},))
    assert result.report.work == fixed
    assert result._program.plain is None
    result.save_state(tmp_path / "state")
    assert xnnquant.load_state(model, inputs, tmp_path / "state").report.work == fixed
    assert pickle.loads(pickle.dumps(result)).report.work == fixed


def test_the_float_model_is_not_charged_for_smoothing():
    model = OneInputNet(lambda m, x: m.fc(x), fc=nn.Linear(64, 16))
    samples = [(sample * torch.logspace(0, 2, 64),) for (sample,) in draws(64, 64)]
    plain, smoothed = (
        xnnquant.quantize(model, samples[0], samples, recovery=xnnquant.Recovery(smooth=smooth)).report.work
        for smooth in (False, True)
    )
    assert smoothed.program["forward"] > 1.05 * plain.program["forward"]
    assert smoothed.float_program["forward"] == pytest.approx(plain.float_program["forward"], rel=0.04)


def test_a_write_into_a_cache_costs_the_same_in_a_larger_one():
    def forward(m, x, position):
        m.cache[position] = m.fc(x)
        return m.cache[:4].sum(0)

    inputs = torch.randn(1, 64), torch.tensor([2])
    small, large = (
        quantized(Net(forward, fc=nn.Linear(64, 64), cache=torch.zeros(slots, 64)), inputs).report.work
        for slots in (8, 4096)
    )
    assert small == large
