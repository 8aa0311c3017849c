"""Which operators get the float16 that a selector asks for."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import xnnquant
from tests.kit import DYNAMIC, STATIC, Net, chain, conv, everywhere, images, precisions, tokens
from xnnquant import ConfigError, XNNPACKQuantizer
from xnnquant.annotation.planning.decisions import decided_nodes

HALF = torch.float16


def converted(model, inputs, quantizer):
    return xnnquant.quantize(model, inputs, [inputs], quantizer=quantizer).module


def test_a_fused_activation_and_a_pool_follow_their_layer():
    model = chain(conv(), nn.ReLU(), nn.MaxPool2d(2), conv(), nn.ReLU(), conv(), nn.ReLU())
    quantizer = everywhere(HALF).set_module_name("1", STATIC).set_module_name("2", STATIC)
    quantizer.set_module_name("3", STATIC).set_module_name("5", None)
    found = list(precisions(converted(model, images(), quantizer)).values())
    assert found == ["float16"] * 3 + ["static int8"] * 2 + ["float"] * 2


def remembering(m, x):
    m.total.copy_(m.total + m.layer(x))
    return m.layer(m.total)


@pytest.mark.parametrize(
    ("forward", "name", "words"),
    [
        (remembering, "add", "updates the state"),
        (lambda m, x: (m.layer(x) + m.mask).softmax(-1), "add", "mask"),
        (lambda m, x: F.hardtanh(m.layer(x), 1e-8, 1).tanh(), "layer", "cannot hold the limit"),
        (lambda m, x: m.layer(x).softmax(1), "softmax", "last dimension"),
        (lambda m, x: m.layer(x).cumsum(1), "cumsum", "no float16 form"),
    ],
)
def test_an_operator_stays_float32_with_a_reason(forward, name, words):
    mask = torch.full((6, 16), -1e9).triu(8)
    model = Net(forward, layer=nn.Linear(16, 16), total=torch.zeros(2, 6, 16), mask=mask)
    decisions = {each.name: each for _, each in decided_nodes(converted(model, tokens(), everywhere(HALF)))}
    assert decisions[name].precision == "float"
    assert words in decisions[name].reason


def test_a_weight_that_another_call_has_in_int8_is_not_stored_in_float16_too():
    model = Net(lambda m, x: m.layer(m.layer(x)), layer=nn.Linear(16, 16))
    graph = converted(model, tokens(), everywhere(DYNAMIC).set_module_name("layer#2", HALF))
    assert precisions(graph) == {"layer": "dynamic int8", "layer#2": "float"}


def test_a_recipe_holds_float16(tmp_path):
    everywhere(HALF).set_module_type(nn.Linear, HALF).set_module_name("head", None).save_recipe(
        tmp_path / "recipe.yaml"
    )
    assert "global: float16" in (tmp_path / "recipe.yaml").read_text()
    restored = XNNPACKQuantizer.from_recipe(tmp_path / "recipe.yaml")
    assert (restored.global_config, *restored.module_type_config.values()) == (HALF, HALF)
    assert restored.module_name_config == {"head": None}


def test_another_dtype_is_refused():
    with pytest.raises(ConfigError, match="is no config"):
        everywhere(torch.bfloat16)
