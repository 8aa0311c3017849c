"""Logarithms and their activations keep their results on the runtime, from the least input to the greatest."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import xnnquant
from tests.annotation.rewrites.test_norms_and_masks import converted
from tests.kit import TARGETS, Net, conv, deploy, images
from xnnquant.runtime.summary import summarize
from xnnquant.runtime.targets import Call


def functions(x):
    return x.log10(), x.log2(), x.log1p(), F.softplus(x), F.softplus(x, beta=-3), F.logsigmoid(x), F.mish(x)


def test_each_element_is_right_in_the_delegate():
    model = Net(lambda m, x: (*functions(x), m.linear(x.clamp(-1, 1))), linear=nn.Linear(512, 8))
    sizes = torch.cat(
        [torch.logspace(-15, 15, 60), torch.linspace(0, 25, 192), torch.tensor([0.99, 1, 1e38, math.inf])]
    )
    extremes, usual = torch.cat([sizes, -sizes])[None], torch.rand(1, 512) + 0.1
    program = xnnquant.quantize(model, usual, [usual]).to_pte()
    assert not summarize(program).operators_outside
    for target in TARGETS:
        (found,) = target.run(program, [Call("forward", [extremes])])
        torch.testing.assert_close(found[:-1], list(functions(extremes)), rtol=1e-5, atol=1e-35, equal_nan=True)


@pytest.mark.slow
def test_activations_that_lowering_decomposes_keep_a_feature_maps_layout():
    activations = F.mish, F.softplus, F.logsigmoid, F.selu, F.softshrink

    def forward(m, x):
        return tuple(activation(layer(x)) for activation, layer in zip(activations, m.convs, strict=True))

    model = Net(forward, convs=nn.ModuleList(conv() for _ in activations))
    assert deploy("own", model, images(batch=1, size=6)).sqnr > 25


def test_a_low_threshold_and_a_small_tensor_are_left_alone():
    model = Net(lambda _, x: (F.softplus(x, threshold=2), x[:8].log1p()))
    assert converted(model, 4 * torch.rand(600)) == {"softplus": 1, "slice": 1, "log1p": 1}
