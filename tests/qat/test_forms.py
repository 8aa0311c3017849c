"""QAT deploys the operators that `quantize` does, and a checkpoint deploys those that it was trained for."""

import copy
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import xnnquant
from tests.kit import STATIC, Net, assert_same_state, chain, conv, everywhere, least_sqnr, norm, precisions, sqnr
from xnnquant.config.recovery import PLAIN_ROUNDING

FIXTURES = Path(__file__).parents[1] / "fixtures"


def stored(name):
    """A checkpoint, the inputs of one call, and what the release that saved it deployed for that call."""
    saved = safetensors.torch.load_file(FIXTURES / f"{name}.safetensors")
    inputs = (saved.pop("inputs"),)
    deployed = saved.pop("deployed")
    return saved, inputs, deployed


def hybrid():
    """A lone patch conv beside static convs on the same image. Learned scales follow convs and a linear."""

    def forward(m, x):
        features = m.last((m.norm(m.first(x)) * m.inner - 0.25).relu()) * m.outer
        return m.head(m.patch_norm(m.patch(x)).flatten(1) + features.mean((2, 3))) * m.gain

    scales = {name: nn.Parameter(torch.rand(4, 1, 1) + 1) for name in ("inner", "outer")}
    layers = {"patch": nn.Conv2d(2, 4, 4, 4), "first": conv(2, 4, 1), "last": conv(kernel=1), "head": nn.Linear(4, 3)}
    return Net(forward, **layers, **scales, norm=norm(), patch_norm=norm(), gain=nn.Parameter(torch.rand(3) + 1))


def trained():
    model, inputs = hybrid(), (torch.randn(16, 2, 4, 4),)
    prepared = xnnquant.prepare_qat(model, inputs).train()
    optimizer = torch.optim.SGD(prepared.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        prepared(*inputs).square().mean().backward()
        optimizer.step()
    return model, prepared.eval(), inputs


def test_qat_deploys_the_operators_of_quantize():
    model, prepared, inputs = trained()
    result, plain = xnnquant.convert(prepared), PLAIN_ROUNDING
    assert precisions(result.module) == precisions(xnnquant.quantize(model, inputs, [inputs], recovery=plain).module)
    assert precisions(result.module)["patch"] == "dynamic int8" and result.weights["patch.weight"].data.dim() == 2
    assert all(prepared.get_parameter(name).grad.any() for name in ("inner", "outer", "gain", "patch.weight"))
    assert sqnr(prepared(*inputs), result.module(*inputs)) > 60
    assert least_sqnr(prepared, result.to_pte(), [inputs]) > 45


@pytest.mark.parametrize(
    ("name", "patch"), [("checkpoint-v1-with-patches", "static int8"), ("checkpoint-v3", "dynamic int8")]
)
def test_a_checkpoint_deploys_what_it_did_when_it_was_saved(name, patch):
    saved, inputs, deployed = stored(name)
    prepared = xnnquant.prepare_qat(hybrid(), inputs)
    fresh = copy.deepcopy(prepared.state_dict())
    prepared.load_state_dict(saved)
    assert_same_state(prepared, saved)
    result = xnnquant.convert(prepared)
    assert precisions(result.module)["patch"] == patch
    assert sqnr(deployed, result.module(*inputs)) > 80
    prepared.load_state_dict(fresh)
    assert prepared.state_dict().keys() == fresh.keys()


class Unit(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.conv, self.act = conv(2, 2, 1), activation
        self.forward = self.fused

    def fused(self, x):
        return self.act(self.conv(x))


def detector():
    """Export misnames its convs, and it decodes boxes on a grid."""
    shared = nn.SiLU()
    units = nn.Sequential(Unit(shared), Unit(shared))
    return Net(lambda m, x: (m.units(x) + m.grid) * 8, units=units, grid=torch.arange(4.0))


@pytest.mark.parametrize(
    ("name", "second_conv", "decoding"),
    [
        ("v5-with-boxes", "conv#2", "static int8"),
        ("v6-with-boxes", "conv#2", "static int8"),
        ("v7", "units.1.conv", "float"),
        ("v8", "units.1.conv", "float"),
    ],
)
def test_a_checkpoint_keeps_its_names_and_decodes_boxes_as_it_trained_them(name, second_conv, decoding):
    saved, inputs, deployed = stored(f"checkpoint-{name}")
    prepared = xnnquant.prepare_qat(detector(), inputs, everywhere(STATIC))
    prepared.load_state_dict(saved)
    assert_same_state(prepared, saved)
    converted = xnnquant.convert(prepared).module
    assert (precisions(converted)[second_conv], precisions(converted)["add"]) == ("static int8", decoding)
    assert sqnr(deployed, converted(*inputs)) > 80


def assert_deploys_as_saved(model, name, operator, count, quantizer=None):
    saved, inputs, deployed = stored(f"checkpoint-{name}")
    prepared = xnnquant.prepare_qat(model, inputs, quantizer)
    prepared.load_state_dict(saved)
    assert_same_state(prepared, saved)
    result = xnnquant.convert(prepared)
    assert len(result.module.graph.find_nodes(op="call_function", target=operator)) == count
    assert sqnr(deployed, result.module(*inputs)) > 80


def pools():
    layers = conv(2, 4, 1), nn.ReLU(), nn.AvgPool2d(5, 1), conv(kernel=1), nn.AvgPool2d(5, 2), conv(kernel=1)
    return nn.Sequential(*layers)


@pytest.mark.parametrize(("name", "convs"), [("v3-with-pools", 5), ("v4-with-pools", 5), ("v5", 3), ("v6", 3)])
def test_a_checkpoint_keeps_its_pools_as_it_trained_them(name, convs):
    assert_deploys_as_saved(pools(), name, torch.ops.aten.conv2d.default, convs)


def mirrored():
    """Its padding is int8 cats now, and was one float operator."""
    return chain(conv(2, 2, 1), nn.ReLU(), conv(2, 2, padding_mode="reflect"))


@pytest.mark.parametrize(("name", "cats"), [("v7-with-padding", 0), ("v8-with-padding", 0), ("v9", 2), ("v10", 2)])
def test_a_checkpoint_has_only_the_rewrites_that_it_was_trained_with(name, cats):
    assert_deploys_as_saved(mirrored(), name, torch.ops.aten.cat.default, cats)


def ranked_boxes():
    """It decodes what an operator with two results has given."""
    return Net(lambda m, x: m.head(x).sort(1).values + m.grid, head=conv(2, 2, 1), grid=torch.arange(4.0) * 8)


@pytest.mark.parametrize(("name", "roundings"), [("v9-with-a-sort", 5), ("v11", 2), ("v12", 2), ("v14", 2)])
def test_a_checkpoint_decodes_after_a_sort_as_it_was_trained_to(name, roundings):
    dequantize = torch.ops.quantized_decomposed.dequantize_per_tensor.default
    assert_deploys_as_saved(ranked_boxes(), name, dequantize, roundings, everywhere(STATIC))
