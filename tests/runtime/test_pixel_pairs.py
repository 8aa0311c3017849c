"""A picture's first conv on pairs of pixels, on the real runtime."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import xnnquant
from tests.kit import PER_TENSOR, STATIC, OneInputNet, chain, everywhere, judge, least_sqnr, lower
from xnnquant.config.recovery import PLAIN_ROUNDING
from xnnquant.runtime.loading import LoadedMethod

STEMS = {
    "3 x 3": lambda: nn.Conv2d(3, 8, 3, 2, 1),
    "7 x 7": lambda: nn.Conv2d(3, 8, 7, 2, 3, bias=False),
    "no padding": lambda: nn.Conv2d(3, 8, 3, 2),
    "even padding": lambda: nn.Conv2d(3, 8, 6, 2, 2),
    "more padding than taps": lambda: nn.Conv2d(3, 8, 2, 2, 3),
    "other rows": lambda: nn.Conv2d(3, 8, (2, 5), (1, 2), (0, 1), (2, 1)),
}


def quantized(model, inputs, chosen, **options):
    quantizer = everywhere(chosen)
    return xnnquant.quantize(model, inputs, [inputs], quantizer=quantizer, recovery=PLAIN_ROUNDING, **options)


def all_stems():
    stems = nn.ModuleList(make() for make in STEMS.values())
    return OneInputNet(lambda m, x: [stem(x * (n + 2)).relu() for n, stem in enumerate(m.stems)], stems=stems)


@pytest.mark.parametrize("chosen", [STATIC, PER_TENSOR])
def test_int8_gives_the_same_integers_as_executorchs_own_lowering(chosen):
    model, inputs = all_stems(), (torch.randn(2, 3, 9, 12),)
    result = quantized(model, inputs, chosen)
    programs = result.to_pte(verify=False), lower(result.module, inputs)
    paired, plain = (LoadedMethod(program)(list(inputs)) for program in programs)
    assert all(map(torch.equal, paired, plain))
    assert least_sqnr(model, programs[0], [inputs]) > 30
    assert sum("Reshape" in name for name in judge(result.module, programs[0], model, inputs).kernels) >= len(STEMS)


def test_float16_keeps_its_accuracy():
    model, inputs = all_stems(), (torch.randn(2, 3, 9, 12),)
    outcome = judge(None, quantized(model, inputs, torch.float16).to_pte(verify=False), model, inputs)
    assert outcome.sqnr > 45
    assert sum("Reshape" in name for name in outcome.kernels) >= len(STEMS)


@pytest.mark.parametrize(
    ("model", "picture", "options"),
    [
        (nn.Conv2d(3, 8, 3, 2, 1), torch.randn(1, 3, 8, 9), {}),
        (nn.Conv2d(3, 8, 3, 2, 2, 2), torch.randn(1, 3, 8, 8), {}),
        (nn.Conv2d(3, 6, 3, 2, 1, groups=3), torch.randn(1, 3, 8, 8), {}),
        (nn.ConvTranspose2d(3, 3, 3, 2, 1), torch.randn(1, 3, 8, 8), {}),
        (nn.Conv2d(3, 8, 3, 2, 1), torch.randn(1, 3, 8, 8).contiguous(memory_format=torch.channels_last), {}),
        (nn.Conv2d(3, 8, 3, 2, 1), torch.randn(1, 3, 8, 8), {"dynamic_shapes": ({2: Dim.AUTO(max=16)},)}),
    ],
    ids=["odd width", "dilated", "depthwise", "transposed", "channels last", "variable size"],
)
def test_other_convs_are_left_alone(model, picture, options):
    model = chain(model)
    outcome = judge(None, quantized(model, (picture,), STATIC, **options).to_pte(verify=False), model, (picture,))
    assert outcome.sqnr > 30
    assert not any("Reshape" in name for name in outcome.kernels)


def test_two_convs_may_read_one_picture():
    model = OneInputNet(lambda m, x: (m.a(x), m.b(x), x + x), a=STEMS["3 x 3"](), b=nn.Conv2d(3, 8, 1))
    inputs = (torch.randn(1, 3, 8, 8),)
    for chosen in (STATIC, torch.float16):
        assert least_sqnr(model, quantized(model, inputs, chosen).to_pte(verify=False), [inputs]) > 30
