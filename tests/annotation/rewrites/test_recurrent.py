"""Recurrent layers run at any length, with quantized weights, and in the delegate."""

import pickle

import pytest
import torch
from torch import nn
from torch.export import Dim
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import xnnquant
from tests.kit import (
    DYNAMIC,
    STATIC,
    OneInputNet,
    calibrate,
    conv,
    everywhere,
    layers_outside,
    least_sqnr,
    lower,
    precisions,
    sqnr,
)
from xnnquant.capture import recurrent_layers
from xnnquant.runtime.summary import summarize

LAYERS = {
    "LSTM": lambda: nn.LSTM(16, 16, 2, bidirectional=True),
    "projected": lambda: nn.LSTM(16, 16, proj_size=8, bias=False),
    "GRU": lambda: nn.GRU(16, 16, bidirectional=True),
    "RNN": lambda: nn.RNN(16, 16, nonlinearity="relu"),
}


def up_to(bound, dim=0):
    return ({dim: Dim("length", max=bound)},)


def sequences(*lengths):
    return [(torch.randn(length, 2, 16),) for length in lengths]


def whole(layer):
    return OneInputNet(lambda m, x: m.rnn(x), rnn=layer)


@pytest.mark.parametrize("bound", [6, 1000])
@pytest.mark.parametrize("name", LAYERS)
def test_the_plugin_flow_keeps_the_float_result(name, bound):
    model, samples = whole(LAYERS[name]()), sequences(4, 6, 1)
    graph = recurrent_layers.export(model, samples[0], {}, up_to(bound)).module()
    everywhere(DYNAMIC).transform_for_annotation(graph)
    assert ("higher_order.scan" in graph.code) == (bound == 1000)
    with torch.no_grad():
        for sample in samples:
            torch.testing.assert_close(graph(*sample), model(*sample))


@pytest.mark.parametrize(
    "name", ["GRU", *(pytest.param(name, marks=pytest.mark.slow) for name in ("LSTM", "projected"))]
)
def test_one_program_takes_every_length(name, tmp_path):
    model, samples = whole(LAYERS[name]()), sequences(5, 9, 3, 7)
    result = xnnquant.quantize(model, samples[0], samples, dynamic_shapes=up_to(200))
    assert set(result.weights) == {name for name, _ in model.named_parameters() if "weight" in name}
    result.save_state(tmp_path / "state")
    program = xnnquant.load_state(model, samples[0], tmp_path / "state").to_pte()
    assert not layers_outside(program)
    assert least_sqnr(model, program, sequences(9, 200, 1, 4)) > 33


@pytest.mark.slow
def test_a_state_comes_in_and_goes_out_with_the_batch_first():
    class Stream(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.LSTM(16, 16, batch_first=True)

        def forward(self, x, hidden, cell):
            return self.rnn(x, (hidden, cell))

    def sample(batch, length):
        return torch.randn(batch, length, 16), torch.randn(1, batch, 16), torch.randn(1, batch, 16)

    model, samples = Stream().eval(), [sample(2, 5), sample(3, 8), sample(2, 3)]
    batch = Dim("batch", max=4)
    shapes = {0: batch, 1: Dim("length", max=50)}, {1: batch}, {1: batch}
    result = xnnquant.quantize(model, samples[0], samples, quantizer=everywhere(STATIC), dynamic_shapes=shapes)
    assert "dynamic" in precisions(result.module)["rnn.weight_hh_l0"]
    restored = pickle.loads(pickle.dumps(result))
    assert least_sqnr(model, restored.to_pte(), [sample(1, 7), sample(4, 50), sample(2, 1)]) > 33


@pytest.mark.slow
def test_a_line_of_text_may_have_any_width():
    def forward(m, x):
        return m.rnn(m.features(x).relu().mean(2).transpose(1, 2))[0]

    model = OneInputNet(forward, features=conv(1, 16), rnn=nn.GRU(16, 16, batch_first=True))
    samples = [(torch.randn(1, 1, 4, width),) for width in (20, 9, 40, 3)]
    program = xnnquant.quantize(model, samples[0], samples, dynamic_shapes=up_to(40, dim=3)).to_pte()
    assert "aten::mean" not in summarize(program).operators_outside
    assert least_sqnr(model, program, samples) > 33


@pytest.mark.slow
def test_a_result_can_be_lowered_by_hand():
    model, samples = whole(nn.LSTM(16, 16)), sequences(5, 9)
    exported = xnnquant.quantize(model, samples[0], samples, dynamic_shapes=up_to(20)).export()
    assert least_sqnr(model, lower(exported.module(), samples[0], dynamic_shapes=up_to(20)), samples) > 33


@pytest.mark.slow
def test_qat_trains_at_any_length():
    model, samples = whole(nn.LSTM(16, 16)), sequences(5, 9)
    prepared = xnnquant.prepare_qat(model, samples[0], dynamic_shapes=up_to(20)).train()
    prepared(*samples[1])[0].sum().backward()
    assert prepared.get_parameter("rnn.weight_hh_l0").grad.any()
    assert least_sqnr(model, xnnquant.convert(prepared.eval()).to_pte(), samples) > 33


@pytest.mark.parametrize("chosen", [STATIC, DYNAMIC])
def test_qat_rounds_each_direction_of_a_loop_as_the_program_does(chosen):
    model, samples = whole(nn.GRU(16, 16, bidirectional=True)), sequences(5)
    prepared = xnnquant.prepare_qat(model, samples[0], everywhere(chosen), dynamic_shapes=up_to(20))
    calibrate(prepared.train(), *samples).eval()
    assert sqnr(prepared(*samples[0])[0], xnnquant.convert(prepared).module(*samples[0])[0]) > 80


@pytest.mark.slow
@pytest.mark.parametrize("bound", [3, 1000])
def test_the_plugin_flow_unrolls_a_low_bound_and_keeps_a_loop_for_a_high_one(bound):
    model, samples = whole(nn.LSTM(16, 16)), sequences(2, 3, 1)
    prepared = prepare_pt2e(recurrent_layers.export(model, samples[0], {}, up_to(bound)).module(), everywhere(DYNAMIC))
    program = lower(convert_pt2e(calibrate(prepared, *samples)), samples[0], dynamic_shapes=up_to(bound))
    assert bool(layers_outside(program)) == (bound == 1000)
    assert least_sqnr(model, program, samples) > 33
