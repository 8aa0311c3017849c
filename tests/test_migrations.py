"""A state that an earlier release saved gets the guards that came after it."""

import pickle
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from tests.kit import STATIC, OneInputNet, between_convs, everywhere, images, least_sqnr, sqnr
from xnnquant import load_state, quantize
from xnnquant.annotation import conversion

STATE = Path(__file__).parent / "fixtures" / "state-v1-with-attention.safetensors"
RESULT = Path(__file__).parent / "fixtures" / "result-v1.pickle"


def wave(*sizes):
    """The same numbers under any release of torch."""
    return torch.arange(torch.Size(sizes).numel(), dtype=torch.float64).square().sin().float().view(sizes)


def attention_and_a_mean():
    """It was saved with symmetric activations, and a length of 2 to 128."""

    def forward(m, x):
        q, k = (layer(x).view(1, -1, 4, 4).transpose(1, 2) for layer in (m.q, m.k))
        pooled = (m.q(x) + x).mean(1)
        return q @ k.mT, m.head(pooled).softmax(1)

    model = OneInputNet(forward, q=nn.Linear(16, 16), k=nn.Linear(16, 16), head=nn.Linear(16, 4))
    for count, parameter in enumerate(model.parameters()):
        parameter.data = wave(*parameter.shape).roll(count) / 4
    return model


def test_a_product_stays_right_as_it_grows_and_a_mean_keeps_its_rank():
    model = attention_and_a_mean()
    loaded = load_state(model, wave(1, 8, 16), STATE)
    calls = [(wave(1, length, 16),) for length in (4, 8, 64, 128)]
    assert least_sqnr(model, loaded.to_pte(), calls) > 25


def test_an_activation_that_lowering_decomposes_gets_its_guard(tmp_path, monkeypatch):
    model = between_convs(F.mish)
    inputs = images(size=4)
    monkeypatch.setattr(conversion, "decompose_in_float", lambda _: None)
    quantize(model, inputs, [inputs], quantizer=everywhere(STATIC)).save_state(tmp_path / "state.safetensors")
    loaded = load_state(model, inputs, tmp_path / "state.safetensors")
    assert least_sqnr(model, loaded.to_pte(), [inputs]) > 30


def test_a_result_that_was_pickled_with_all_its_fields_opens_and_is_stored_again(tmp_path):
    result, inputs, deployed = pickle.loads(RESULT.read_bytes())
    assert sqnr(deployed, result.module(inputs)) > 80
    assert least_sqnr(result.module, result.to_pte(), [(inputs,)]) > 35
    assert sqnr(deployed, pickle.loads(pickle.dumps(result)).module(inputs)) > 80

    result.save_state(tmp_path / "state.safetensors")
    model = nn.Sequential(nn.Conv2d(2, 4, 1), nn.ReLU(), nn.Conv2d(4, 2, 1)).eval()
    assert sqnr(deployed, load_state(model, inputs, tmp_path / "state.safetensors").module(inputs)) > 80
