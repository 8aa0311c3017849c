"""Models of another precision are quantized as their float32 copies are."""

import copy

import pytest
import torch
from torch import nn
from torchao import quantization as torchao
from torchao.utils import unwrap_tensor_subclass

import xnnquant
from tests.kit import (
    DYNAMIC,
    GROUPED,
    STATIC,
    Net,
    assert_same_state,
    chain,
    conv,
    everywhere,
    images,
    mlp,
    norm,
    plugin_convert,
    precisions,
    sqnr,
    tokens,
)


def casts_by_name(dtype):
    return Net(lambda m, x: m.body(x.to(dtype)).float().tanh().to(dtype), body=chain(conv(), norm(), conv()))


@pytest.mark.parametrize(
    ("dtype", "form"),
    [(torch.bfloat16, lambda model, _: model), (torch.float16, torch.export.export), (torch.float64, lambda m, _: m)],
)
def test_the_program_is_the_float32_copys(dtype, form, tmp_path):
    model, x = casts_by_name(dtype).to(dtype), images()[0].to(dtype)
    before, twin = copy.deepcopy(model.state_dict()), casts_by_name(torch.float32)
    twin.load_state_dict(before)
    result = xnnquant.quantize(form(model, (x,)), x, [x, x.float()])
    expected = xnnquant.quantize(twin, x.float(), [x.float()] * 2).module(x.float())
    torch.testing.assert_close(result.module(x.float()), expected, rtol=0, atol=0)
    assert_same_state(model, before)
    result.save_state(tmp_path / "state")
    assert torch.equal(xnnquant.load_state(model, x, tmp_path / "state").module(x.float()), expected)


def test_parts_and_qat_take_a_bfloat16_model():
    model, x = mlp(16, 16, 8).bfloat16(), tokens()[0].bfloat16()
    parts = xnnquant.quantize_submodules(model, ["0", "2"], [x])
    prepared = xnnquant.prepare_qat(model, x)
    prepared(x).sum().backward()
    for outputs in (parts(x), xnnquant.convert(prepared).module(x.float())):
        assert outputs.dtype == torch.float32
        assert sqnr(model(x), outputs) > 30
    assert model[0].weight.dtype == torch.bfloat16


def partly_quantized(config, kind):
    model = chain(nn.Embedding(50, 64), nn.LayerNorm(64), nn.Linear(64, 64))
    torchao.quantize_(model, config, lambda module, _: isinstance(module, kind))
    return model


IDS = torch.arange(50)[None]
FOUR_BITS = torch.int4, torchao.PerGroup(32)


@pytest.mark.parametrize(
    ("config", "kind", "name", "form"),
    [
        (torchao.IntxWeightOnlyConfig(*FOUR_BITS), nn.Embedding, "0", lambda model: model),
        (torchao.Int8DynamicActivationIntxWeightConfig(*FOUR_BITS), nn.Linear, "2", unwrap_tensor_subclass),
    ],
)
def test_what_torchao_made_four_bit_keeps_its_integers(config, kind, name, form, tmp_path):
    model = partly_quantized(config, kind)
    given = model.get_submodule(name).weight
    result = xnnquant.quantize(form(model), IDS, [IDS])
    assert torch.equal(result.weights[f"{name}.weight"].data, given.qdata)
    assert sorted(weight.bits for weight in result.weights.values()) == [4, 8]
    assert sqnr(model(IDS), result.module(IDS)) > 35
    result.save_state(tmp_path / "state")
    assert torch.equal(xnnquant.load_state(model, IDS, tmp_path / "state").module(IDS), result.module(IDS))


@pytest.mark.parametrize(
    "config",
    [torchao.Int8WeightOnlyConfig(), torchao.IntxWeightOnlyConfig(*FOUR_BITS, torchao.MappingType.ASYMMETRIC)],
)
def test_a_grid_that_xnnpack_lacks_becomes_eight_bit(config):
    model = partly_quantized(config, nn.Linear)
    result = xnnquant.quantize(model, IDS, [IDS], quantizer=everywhere(None).set_module_name("0", DYNAMIC))
    assert precisions(result.module)["2"] == "dynamic int8"
    assert sqnr(model(IDS), result.module(IDS)) > 35


@pytest.mark.parametrize("chosen", [GROUPED, STATIC])
def test_the_plugin_flow_keeps_float16_and_quantizes_its_linears(chosen):
    model, x = mlp(32, 32, 8).half(), tokens(32)[0].half()
    converted = plugin_convert(model, (x,), everywhere(chosen))
    assert all(found.startswith("dynamic") for name, found in precisions(converted).items() if name in ("0", "2"))
    assert converted(x).dtype == torch.float16
    assert sqnr(model(x), converted(x)) > 17


def test_the_plugin_flow_leaves_torchaos_layers_to_torchao():
    model = partly_quantized(torchao.IntxWeightOnlyConfig(*FOUR_BITS), nn.Embedding)
    converted = plugin_convert(model, (IDS,), everywhere(DYNAMIC))
    assert precisions(converted)["2"] == "dynamic int8"
    assert sqnr(model(IDS), converted(IDS)) > 35
