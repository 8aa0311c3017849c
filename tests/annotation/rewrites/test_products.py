"""Products with a learned weight become linears, and so are quantized."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import xnnquant
from tests.annotation.rewrites.test_rewrites import rewritten
from tests.kit import DYNAMIC, Net, OneInputNet, deploy, everywhere, exported, precisions, sqnr, tokens


def weight(*sizes):
    return nn.Parameter(torch.randn(sizes) / 4)


# For an input of [2, 6, 16]: the product, its weight's sizes, and how many linears it is.
PRODUCTS = {
    "into heads": (lambda x, w: torch.einsum("btd,hde->bhte", x, w), (3, 16, 4), 1),
    "out of heads": (lambda x, w: torch.einsum("hed, ...he -> ...d", w, x.view(2, 6, 4, 4)), (4, 4, 5), 1),
    "implicit result": (lambda x, w: torch.einsum("btd,ta", x, w), (6, 3), 1),
    "three operands": (lambda x, w: torch.einsum("btd,or,rd->bto", x, w[:, :4], w), (4, 16), 2),
    "tensordot": (lambda x, w: torch.tensordot(x, w, ([2, 1], [0, 2])), (16, 3, 6), 1),
    "on the left": (lambda x, w: w @ x, (4, 6), 1),
    "on the left of a vector": (lambda x, w: w @ x[0, 0], (4, 16), 1),
    "addmm on the left": (lambda x, w: torch.addmm(x[1, :4], w, x[0], beta=2, alpha=3), (4, 6), 1),
    "one weight for a batch": (lambda x, w: torch.bmm(w.expand(2, -1, -1), x), (4, 6), 1),
    "experts": (torch.bmm, (2, 16, 8), 2),
    "experts with biases": (lambda x, w: torch.baddbmm(w[:, :1], x, w), (2, 16, 8), 2),
    "experts of one input": (lambda x, w: torch.bmm(x[:1].expand(3, -1, -1), w), (3, 16, 8), 1),
    "broadcast experts": (lambda x, w: x[:, None] @ w, (3, 16, 8), 1),
    "one for each token": (lambda x, w: torch.einsum("btd,tod->bto", x, w), (6, 8, 16), 6),
    "a diagonal": (lambda x, w: torch.einsum("btd,ddo->bto", x, w), (16, 16, 3), 0),
    "a sum over the input alone": (lambda x, w: torch.einsum("btd,do->bo", x, w), (16, 3), 0),
    "no weight, as a transposition": (lambda x, w: torch.einsum("btd->dbt", x), (1,), 0),
    "no weight, as a sum": (lambda x, w: torch.einsum("btd->bd", x), (1,), 0),
    "vectors": (lambda x, w: torch.einsum("btd,td->bt", x, w), (6, 16), 0),
    "both expanded": (lambda x, w: torch.bmm(x[:1].expand(3, -1, -1), w.expand(3, -1, -1)), (16, 8), 1),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_result_is_kept(name):
    product, sizes, linears = PRODUCTS[name]
    assert rewritten(Net(lambda m, x: product(x, m.w), w=weight(*sizes)), tokens(), DYNAMIC)["linear"] == linears


def mixture(m, x):
    heads = torch.einsum("btd,hde->hbte", x, m.heads).flatten(1, 2).tanh()
    mixed = (m.left @ torch.bmm(heads, m.experts).sum(0).T).T
    chosen = m.routed[x.flatten(0, 1)[:, :2].argmax(-1)]
    return torch.einsum("toi,ti->to", chosen, mixed)


def mixture_model():
    weights = {"heads": (3, 16, 8), "experts": (3, 8, 12), "left": (16, 12), "routed": (2, 16, 16)}
    return OneInputNet(mixture, **{name: weight(*sizes) for name, sizes in weights.items()})


def test_they_run_in_int8_at_a_variable_length():
    outcome = deploy("own", mixture_model(), tokens(), DYNAMIC, dynamic_shapes=({1: Dim("length", max=9)},))
    assert outcome.sqnr > 25
    assert not outcome.float_layers
    assert {"heads", "experts#3", "left", "routed"} <= precisions(outcome.graph).keys()


def test_a_selector_names_one_by_its_parameter():
    quantizer = everywhere(DYNAMIC).set_module_name("experts", None).set_module_name("routed", None)
    plan = quantizer.explain(exported(mixture_model(), tokens()))
    assert [row.weight for row in plan if row.scheme] == ["heads", "left"]


def test_they_train():
    model, (x,) = mixture_model(), tokens()
    prepared = xnnquant.prepare_qat(model, x).train()
    prepared(torch.randn(3, 5, 16)).sum().backward()
    assert all(parameter.grad.any() for parameter in prepared.parameters())
    assert sqnr(prepared.eval()(x), xnnquant.convert(prepared).module(x)) > 35
