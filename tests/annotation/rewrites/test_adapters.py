"""LoRA branches become part of their base layer, however they are written."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import xnnquant
from tests.annotation.rewrites.test_rewrites import rewritten
from tests.kit import DYNAMIC, FOUR_BIT, QAT, STATIC, Net, conv, everywhere, exported, images, precisions, sqnr, tokens


def adapted(forward, bias=False, **more):
    parts = {"base": nn.Linear(16, 8), "down": nn.Linear(16, 2, bias), "up": nn.Linear(2, 8, bias)}
    return Net(forward, **parts | {"drop": nn.Dropout(0.5)} | more)


def as_peft(m, x):
    result = m.base(x)
    return (result + m.up(m.down(m.drop(x.to(m.down.weight.dtype)))) * 2.0).to(result.dtype)


def in_place(m, x):
    result = m.base(x)
    result += (m.drop(x) @ m.down.weight.T @ m.up.weight.T) * 4 / 3
    return result


def rows_as_gpt2(m, x):
    result = torch.addmm(m.base.bias, x.view(-1, 16), m.base.weight.T).view(2, 6, 8)
    return result + m.up(m.down(x))


LINEAR_SPELLINGS = {
    "peft": as_peft,
    "in place": in_place,
    "rows": rows_as_gpt2,
    "scaled input": lambda m, x: 0.5 * x @ m.down.weight.T @ m.up.weight.T + m.base(x),
    "multiplied out": lambda m, x: m.base(x) + F.linear(x, m.up.weight @ m.down.weight) * 2,
    "einsums": lambda m, x: m.base(x) + torch.einsum("btd,rd,or->bto", x, m.down.weight, m.up.weight),
    "on the left": lambda m, x: m.base(x) + 2 * (m.up.weight @ (m.down.weight @ x.mT)).mT,
    "all on the left": lambda m, x: (m.base.weight @ x.mT + m.up.weight @ (m.down.weight @ x.mT)).mT,
    "bias apart": lambda m, x: x @ m.base.weight.T + m.base.bias - m.up(m.down(x)),
    "two, with vectors": lambda m, x: torch.add(as_peft(m, x), m.up(m.down(x) * m.k[:2]) * m.k, alpha=3),
}


@pytest.mark.parametrize("name", LINEAR_SPELLINGS)
def test_a_linear_takes_its_adapter(name):
    counts = rewritten(adapted(LINEAR_SPELLINGS[name], bias=True, k=torch.randn(8)), tokens(), DYNAMIC)
    del counts["reshape"], counts["permute"]
    assert counts == {"linear": 1}


@pytest.mark.parametrize(
    ("base", "down", "up"),
    [
        (conv(stride=2, bias=False), conv(4, 2, stride=2), conv(2, 4, 1)),
        (conv(padding="same"), conv(4, 2, 1, bias=False), conv(2, 4)),
        (conv(groups=2), conv(4, 2, groups=2), conv(2, 4, 1, groups=2)),
        (nn.ConvTranspose2d(4, 6, 2, 2), nn.ConvTranspose2d(4, 2, 2, 2), conv(2, 6, 1)),
    ],
)
def test_a_conv_takes_its_adapter(base, down, up):
    assert rewritten(adapted(as_peft, base=base, down=down, up=up), images()).total() == 1


def test_a_table_takes_its_adapter():
    model = adapted(lambda m, x: m.base(x) + 2 * m.up(m.down(x)), base=nn.Embedding(9, 8), down=nn.Embedding(9, 2))
    assert rewritten(model, (torch.arange(9),), DYNAMIC) == {"embedding": 1}


LEFT_ALONE = {
    "not linear": lambda m, x: m.base(x) + m.up(m.down(x).relu()),
    "another input": lambda m, x: m.base(x) + m.up(m.down(x.flip(1))),
    "scaled by position": lambda m, x: m.base(x) + m.up(m.down(x)) * m.k,
    "second reader": lambda m, x: ((y := m.base(x)) + m.up(m.down(x))) * y,
    "shared weight": lambda m, x: as_peft(m, x) * (x.tanh() @ m.base.weight.T),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_is_no_adapter_or_would_be_stored_twice_stays(name):
    assert rewritten(adapted(LEFT_ALONE[name], k=torch.randn(6, 1)), tokens(), DYNAMIC)["linear"] >= 3


def test_a_branch_along_another_dimension_stays():
    model = adapted(lambda m, x: m.base(x) + m.up(m.down(x.mT)).mT, base=nn.Linear(16, 16), up=nn.Linear(2, 16))
    assert rewritten(model, (torch.randn(16, 16),), DYNAMIC)["linear"] == 3


@pytest.mark.parametrize(("second", "layers"), [(as_peft, 1), (lambda m, x: m.base(x), 3)])
def test_methods_merge_only_if_they_can_then_share_the_weight(second, layers):
    first = adapted(as_peft)
    model = Net(lambda m, x: m.a(x) * m.b(x), a=first, b=Net(second, **dict(first.named_children())))
    result = xnnquant.quantize_submodules(model, ["a", "b"], [tokens()], quantizer=everywhere(DYNAMIC))
    assert len(result.parts["a"].weights) == layers


def test_a_conv_with_another_window_stays():
    model = adapted(as_peft, base=conv(), down=conv(4, 2, dilation=2, padding=2), up=conv(2, 4, 1))
    assert rewritten(model, images())["conv2d"] == 3


@pytest.mark.parametrize(("name", "chosen"), [("up", None), ("base", None), ("base", FOUR_BIT)])
def test_what_a_selector_singles_out_stays(name, chosen):
    plan = everywhere(DYNAMIC).set_module_name(name, chosen).explain(exported(adapted(as_peft), tokens()))
    assert [row.name for row in plan if row.weight] == ["base", "down", "up"]


def test_a_branch_whose_dropout_the_plugin_flow_trains_stays():
    plan = everywhere(QAT).explain(exported(adapted(as_peft).train(), tokens()))
    assert [row.name for row in plan if row.weight] == ["base", "down", "up"]


@pytest.mark.parametrize("chosen", [DYNAMIC, STATIC])
def test_qat_trains_the_merged_weight_and_keeps_the_dropout(chosen):
    model, (x,) = adapted(as_peft).train(), tokens()
    prepared, twin = xnnquant.prepare_qat(model, (x,), everywhere(chosen)), copy.deepcopy(model)
    prepared(x)
    outputs = []
    for each in (twin, prepared):
        torch.manual_seed(1)
        outputs.append(each(x))
        outputs[-1].square().sum().backward()
    assert 30 < sqnr(*outputs) < 60
    assert sqnr(twin.down.weight.grad, prepared.down.weight.grad) > 25
    trained = prepared.eval()(x)
    result = xnnquant.convert(prepared)
    assert list(precisions(result.module)) == ["base"]
    assert sqnr(trained, result.module(x)) > 60
