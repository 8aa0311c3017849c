"""An operator that float16 cannot hold stays float32, whoever asks."""

import pytest
import torch
from torch import nn

import xnnquant
from tests.kit import Net, chain, draws, everywhere
from xnnquant.annotation.planning.decisions import decided_nodes

pytestmark = pytest.mark.filterwarnings("ignore:Nothing was quantized")


def linear(weight):
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight.data = weight
    return layer


def reasons(model, samples):
    """For each operator that is not float16."""
    result = xnnquant.quantize(model, samples[0], samples, quantizer=everywhere(torch.float16))
    return {each.name: each.reason for _, each in decided_nodes(result.module) if each.precision != "float16"}


def scaled(factor):
    return [(factor * x,) for (x,) in draws(4, 16)]


def test_ordinary_values_are_safe():
    assert not reasons(chain(nn.Linear(16, 16), nn.SiLU(), nn.Linear(16, 4), nn.Softmax(-1)), scaled(10))


def test_a_result_needs_room_for_louder_inputs():
    found = reasons(chain(linear(torch.eye(16)), linear(2000 * torch.eye(16))), scaled(1))
    assert list(found) == ["1"]
    assert "its result reaches" in found["1"]


def test_a_partial_sum_may_overflow_where_the_result_is_small():
    weight = torch.cat([torch.full((4, 8), 100.0), torch.full((4, 8), -100.0)], 1)
    samples = [(100 + x,) for (x,) in scaled(1)]
    assert "a partial sum reaches" in reasons(chain(linear(weight)), samples)["0"]
    products = Net(lambda m, x: torch.bmm(x[None], (m.weight * x[:1].sign()).T[None]), weight=weight)
    assert "a partial sum reaches" in reasons(products, samples)["bmm"]


@pytest.mark.parametrize(
    ("weight", "loudness", "words"),
    [
        (torch.eye(16), torch.tensor(1e-4), "too small"),
        (1e5 * torch.eye(16), torch.tensor(5e-3), "overflows"),
        (torch.tensor([1e-5] * 8 + [1e-2] * 8).diag(), torch.tensor([1e3] * 8 + [1.0] * 8), "weights or input"),
        (torch.tensor([1e4] * 8 + [1.0] * 8).diag(), torch.tensor([1e-4] * 8 + [1.0] * 8), "weights or input"),
    ],
    ids=["quiet input", "large weight", "tiny weights", "quiet channels"],
)
def test_a_layer_that_leaves_the_range_stays_float32(weight, loudness, words):
    assert words in reasons(chain(linear(weight)), scaled(loudness))["0"]


def test_a_tiny_probability_stays_float32_before_its_logarithm():
    found = reasons(Net(lambda m, x: m.layer(x).sigmoid().log(), layer=linear(torch.eye(16))), scaled(5))
    assert "logarithm" in found["sigmoid"]


def test_strict_refuses_a_layer_that_could_overflow():
    samples = scaled(1e4)
    with pytest.raises(xnnquant.CalibrationError, match="cannot be float16"):
        xnnquant.quantize(
            chain(nn.Linear(16, 4)), samples[0], samples, quantizer=everywhere(torch.float16, strict=True)
        )
