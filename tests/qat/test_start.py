"""Training that starts from the result of post-training quantization."""

import copy
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from tests.engine.search.test_default import pictures, wide_edge_finder
from tests.kit import (
    FOUR_BIT,
    PER_TENSOR,
    Net,
    assert_same_state,
    chain,
    conv,
    draws,
    everywhere,
    images,
    norm,
    precisions,
    sqnr,
    tokens,
)
from xnnquant import CalibrationError, Recovery, convert, prepare_qat, quantize

FIXTURES = Path(__file__).parents[1] / "fixtures"


def uneven_convs():
    model = chain(conv(), norm(), nn.ReLU(), conv(groups=4), norm(), nn.ReLU(), conv(kernel=1))
    model[1].weight.data *= torch.tensor([0.05, 1, 8, 0.3])
    model[3].weight.data /= torch.tensor([0.05, 1, 8, 0.3]).view(4, 1, 1, 1)
    return model, images, PER_TENSOR


def outliers_before_linears():
    def forward(m, x):
        normed = m.norm(x)
        return m.out(F.gelu(m.a(normed) + m.b(normed)) * m.loud) * m.gain

    loud = torch.ones(16).index_fill(0, torch.tensor([3]), 40)
    layers = {name: nn.Linear(16, 16) for name in ("a", "b", "out")}
    model = Net(forward, norm=nn.LayerNorm(16), loud=loud, gain=nn.Parameter(torch.rand(16)), **layers)
    model.norm.weight.data *= loud
    return model, tokens, FOUR_BIT


@pytest.mark.parametrize("case", [uneven_convs, outliers_before_linears])
def test_training_starts_from_what_quantize_gives_and_stays_above_it(case):
    model, draw, chosen = case()
    before, data, unseen = copy.deepcopy(model.state_dict()), [draw() for _ in range(16)], [draw() for _ in range(16)]

    def accuracy(module):
        return sqnr(*(torch.cat([each(*sample) for sample in unseen]) for each in (model, module)))

    after_ptq = accuracy(quantize(model, data[0], data, quantizer=everywhere(chosen)).module)
    prepared = prepare_qat(model, data[0], everywhere(chosen), calibration=iter(data))
    assert accuracy(prepared) == pytest.approx(after_ptq, abs=0.3)
    optimizer = torch.optim.Adam(prepared.train().parameters(), 1e-5)
    for sample in data:
        optimizer.zero_grad()
        F.mse_loss(prepared(*sample), model(*sample).detach()).backward()
        optimizer.step()
    result = convert(prepared)
    assert accuracy(result.module) > after_ptq - 0.1
    assert accuracy(prepared.eval()) == pytest.approx(accuracy(result.module), abs=0.1)
    assert_same_state(model, before)

    resumed = prepare_qat(model, data[0], everywhere(chosen)).eval()
    resumed.load_state_dict(safetensors.torch.load(safetensors.torch.save(prepared.state_dict())))
    assert torch.equal(resumed(*unseen[0]), prepared(*unseen[0]))
    assert_same_state(resumed, prepared.state_dict())


@pytest.mark.parametrize("version", [2, 4])
def test_a_checkpoint_with_a_start_opens(version):
    saved = safetensors.torch.load_file(FIXTURES / f"checkpoint-v{version}.safetensors")
    model, draw, chosen = uneven_convs()
    model.load_state_dict({key: saved[key] for key in model.state_dict()})
    prepared, inputs = prepare_qat(model, draw(), everywhere(chosen)), draw()
    prepared.load_state_dict(saved)
    assert sqnr(model(*inputs), convert(prepared).module(*inputs)) > 27


def test_version_2_deploys_a_weight_that_had_outgrown_its_steps_as_it_did():
    saved = safetensors.torch.load_file(FIXTURES / "checkpoint-v2.safetensors")
    saved["6.weight"][0, 0] += 3
    model, draw, chosen = uneven_convs()
    (prepared := prepare_qat(model, draw(), everywhere(chosen))).load_state_dict(saved)
    for each in (prepared, copy.deepcopy(prepared)):
        each.load_state_dict(prepared.state_dict())
        weight = convert(each).weights["6.weight"]
        assert weight.scale == saved["xnnquant.start.6/scale"] and weight.data[0, 0] == 127


def test_empty_calibration_is_refused():
    with pytest.raises(CalibrationError, match="empty"):
        prepare_qat(chain(conv()), images(), calibration=[])


def test_float16_is_checked_at_the_start_and_again_after_training():
    model, data = chain(conv(), conv(), conv(), conv()), [images() for _ in range(8)]
    model[3].weight.data *= 1e5
    quantizer = everywhere(torch.float16).set_module_name("0", PER_TENSOR)
    prepared = prepare_qat(model, data[0], quantizer, calibration=data)
    assert list(precisions(convert(prepared).module).values())[1:] == ["float16", "float16", "float"]

    prepared.get_submodule("2").bias.data += 1e4
    assert list(precisions(convert(prepared).module).values())[1:] == ["float16", "float", "float"]


def noisy_stem():
    return wide_edge_finder(outputs=768), pictures(), "0"


def long_attention():
    def forward(m, x):
        x = F.layer_norm(x, [32])
        return m.out(F.scaled_dot_product_attention(m.query(x), m.key(x), m.value(x)))

    model = Net(forward, **{name: nn.Linear(32, 32) for name in ("query", "key", "value", "out")})
    return model, draws(1, 200, 32, count=16), "scaled_dot_product_attention"


@pytest.mark.parametrize("case", [noisy_stem, long_attention])
def test_the_float16_that_the_search_chose_is_deployed_from_a_checkpoint(case):
    model, data, name = case()
    chosen = precisions(quantize(model, data[0], data, recovery=Recovery(rotate=False)).module)
    assert "float16" in {precision for key, precision in chosen.items() if key.startswith(name)}
    prepared = prepare_qat(model, data[0], calibration=data)
    assert precisions(convert(prepared).module) == chosen

    resumed = prepare_qat(model, data[0])
    resumed.load_state_dict(safetensors.torch.load(safetensors.torch.save(prepared.state_dict())))
    resumed.train()(*data[0])
    assert precisions(convert(resumed).module) == chosen
