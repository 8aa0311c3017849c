"""3-D layers run as 2-D ones, and keep their float result."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import xnnquant
from tests.annotation.rewrites.test_rewrites import rewritten
from tests.kit import QAT, STATIC, Net, chain, deploy, everywhere, exported, least_sqnr, norm, program_of, sqnr


def volume(batch=1):
    return (torch.randn(batch, 4, 6, 7, 8),)


def norm3d(channels=4):
    return norm(channels, nn.BatchNorm3d)


def is_flat(counts):
    return not any("3d" in name for name in counts)


CONVS = {
    "cube": lambda: nn.Conv3d(4, 6, 3, padding=1),
    "in time": lambda: nn.Conv3d(4, 6, (3, 1, 1), (2, 1, 1), (1, 0, 0)),
    "strided point": lambda: nn.Conv3d(4, 6, 1, 2, bias=False),
    "uneven": lambda: nn.Conv3d(4, 6, (3, 2, 4), (2, 3, 1), (0, 2, 1), (2, 3, 1)),
    "same": lambda: nn.Conv3d(4, 6, (2, 4, 3), padding="same", dilation=(3, 1, 2)),
    "grouped": lambda: nn.Conv3d(4, 6, 3, 2, 1, groups=2),
    "depthwise": lambda: nn.Conv3d(4, 4, 3, (1, 2, 2), 1, groups=4),
    "transposed": lambda: nn.ConvTranspose3d(4, 6, 2, 2),
    "transposed, overlapping": lambda: nn.ConvTranspose3d(4, 6, 3, 2, 1, groups=2),
    "transposed, cropped": lambda: nn.ConvTranspose3d(4, 6, 4, 3, 4, 2),
    "transposed, dilated": lambda: nn.ConvTranspose3d(4, 6, 2, 3, 3, 1, dilation=2),
}


@pytest.mark.parametrize(("batch", "chosen"), [(1, STATIC), (2, STATIC), (3, QAT)], ids=["one", "two", "training"])
@pytest.mark.parametrize("name", CONVS)
def test_conv3d_keeps_its_result(name, batch, chosen):
    layer = CONVS[name]()
    counts = rewritten(chain(layer, norm3d(layer.out_channels), nn.ReLU()), volume(batch), chosen)
    assert is_flat(counts)
    assert chosen is QAT or not {"batch_norm", "mul"} & counts.keys()


STEPS = {
    "max": nn.MaxPool3d(3, 2, 1, ceil_mode=True),
    "max in time": nn.MaxPool3d((2, 1, 1), dilation=(2, 1, 1)),
    "of single elements": chain(nn.MaxPool3d(1), nn.AvgPool3d(1), nn.AvgPool3d(1, divisor_override=2)),
    "without a batch": lambda x: F.max_pool3d(x[0], 2),
    "average": nn.AvgPool3d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    "divided": nn.AvgPool3d(2, divisor_override=3),
    "adaptive": nn.AdaptiveAvgPool3d((4, None, 2)),
    "adaptive max": nn.AdaptiveMaxPool3d((3, 1, 2)),
    "uneven adaptive max": nn.AdaptiveMaxPool3d((4, 3, 11)),
    "global": nn.AdaptiveAvgPool3d(1),
    "mean": lambda x: x.mean([2, 3, 4]),
    "nearest": nn.Upsample(scale_factor=2),
    "trilinear": nn.Upsample((9, 9, 11), mode="trilinear", align_corners=True),
    "trilinear by factors": nn.Upsample(scale_factor=(1.5, 1, 2), mode="trilinear"),
    "trilinear, rounded": nn.Upsample(scale_factor=1.3, mode="trilinear"),
    "gate": lambda x: x * x.mean([2, 3, 4], keepdim=True).sigmoid() + torch.arange(8.0),
    "causal": lambda x: F.pad(torch.cat([x[:, :, :1], x, x[:, :, -2:]], 2), (1, 0, 0, 2, 2, 0))[:, 1:, :, ::2],
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", STEPS)
def test_what_follows_a_conv3d_keeps_its_result(name, batch):
    model = Net(lambda m, x: STEPS[name](m.conv(x)), conv=nn.Conv3d(4, 4, 1))
    assert is_flat(rewritten(model, volume(batch)))


def network():
    """A conv of each form: joined, flat, a sum of depthwise terms, and transposed in phases."""
    return chain(
        *(nn.Conv3d(4, 8, 3, (2, 1, 2), 1), norm3d(8), nn.ReLU()),
        *(nn.Conv3d(8, 8, (3, 1, 1), padding=(1, 0, 0)), nn.Conv3d(8, 8, 3, padding=1, groups=8), nn.MaxPool3d(2)),
        nn.ConvTranspose3d(8, 4, 2, 2),
    )


@pytest.mark.parametrize("flow", ["own", pytest.param("plugin", marks=pytest.mark.slow)])
def test_a_3d_network_is_int8_in_one_delegate(flow):
    outcome = deploy(flow, network(), volume(2))
    assert outcome.is_one_delegate and not outcome.float_layers
    assert outcome.sqnr > 30


@pytest.mark.slow
@pytest.mark.parametrize("dim", [0, 2, 4], ids=["batch", "frames", "width"])
def test_a_size_may_vary(dim):
    model = chain(nn.Conv3d(4, 8, 3, 2, 1), nn.ReLU(), nn.MaxPool3d(3, 1, 1))
    samples = [(torch.randn([size if each == dim else 4 for each in range(5)]),) for size in (6, 3, 9)]
    program = program_of("own", model, samples, dynamic_shapes=({dim: Dim("size", min=3, max=9)},))
    assert least_sqnr(model, program, samples) > 30


@pytest.mark.parametrize(
    ("select", "chosen"),
    [
        (lambda quantizer: quantizer.set_module_name("4", None), {"4"}),
        (lambda quantizer: quantizer.set_module_type(nn.ConvTranspose3d, None), {"6"}),
        (lambda quantizer: quantizer.set_operator_type(torch.ops.aten.conv3d.default, None), {"0", "3", "4"}),
    ],
)
def test_selectors_name_3d_layers(select, chosen):
    decisions = select(everywhere(STATIC)).explain(exported(network(), volume()))
    assert {each.weight[0] for each in decisions if each.weight and each.precision == "float"} == chosen


def test_qat_trains_3d_layers_as_it_deploys_them():
    inputs = volume(2)
    prepared = xnnquant.prepare_qat(network(), inputs).train()
    prepared(*inputs).square().mean().backward()
    assert all(parameter.grad.any() for name, parameter in prepared.named_parameters() if "weight" in name)
    result = xnnquant.convert(prepared.eval())
    assert sorted(result.weights) == ["0.weight", "3.weight", "4.weight", "6.weight"]
    assert sqnr(prepared(*inputs), result.module(*inputs)) > 50
