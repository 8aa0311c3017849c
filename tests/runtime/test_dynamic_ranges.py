"""What one range of a dynamic conv covers on the runtime, and that the engine and the verifier know it."""

import pytest
import torch
from torch import nn

import xnnquant
from tests.kit import DYNAMIC, TARGETS, Net, everywhere, sqnr
from xnnquant.config.grids import simulate_dynamic
from xnnquant.deploy.simulation import simulate
from xnnquant.errors import quietly
from xnnquant.runtime.stack import executorch_at_least
from xnnquant.runtime.targets import Call

pytestmark = pytest.mark.skipif(not executorch_at_least("1.6"), reason="there are no dynamic convs")

PER_PIXEL = [{}, {"dilation": 2}]
PER_IMAGE = [{"stride": 2}, {"padding": 1}, {"groups": 2}, {"kernel_size": (1, 2)}]


def with_a_loud_pixel(loudness):
    """Only the first image has it, and the second is quiet."""
    images = torch.randn(2, 16, 6, 6)
    images[0, :, 0, 0] *= loudness
    images[1] /= 10
    return images


@torch.no_grad()
@quietly()
def test_a_pointwise_conv_has_a_range_for_each_pixel_and_any_other_for_each_image():
    convs = nn.ModuleList(nn.Conv2d(16, 16, **{"kernel_size": 1} | each, bias=False) for each in PER_PIXEL + PER_IMAGE)
    convs.append(nn.ConvTranspose2d(16, 16, 1, bias=False))
    model = Net(lambda m, x: [conv(x) for conv in m.convs], convs=convs)
    images = with_a_loud_pixel(30)
    plain = xnnquant.Recovery(smooth=False, correct_bias=False)
    result = xnnquant.quantize(model, (images,), quantizer=everywhere(DYNAMIC), recovery=plain)
    calls = [Call("forward", [images])]
    (simulated,) = simulate({"forward": result.module}, calls)
    spans = [(-3,)] * len(PER_PIXEL) + [(-3, -2, -1)] * (len(PER_IMAGE) + 1)
    program = result.to_pte(verify=False)
    for target in TARGETS:
        (actual,) = target.run(program, calls)
        for conv, span, got, expected in zip(convs, spans, actual, simulated, strict=True):
            quiet_part = ..., slice(2, None), slice(2, None)
            assert sqnr(expected[quiet_part], got[quiet_part]) > 50
            assert sqnr(conv(simulate_dynamic(images, span))[quiet_part], got[quiet_part]) > 40
