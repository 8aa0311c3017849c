"""What int8 would ruin stays float, and what the delegate cannot take is reported."""

import pytest
import torch
import torch.nn.functional as F

import xnnquant
from tests.kit import STATIC, Net, conv, deploy, everywhere, exported, images, plugin_convert, precisions, sqnr, tokens
from xnnquant import ConfigError
from xnnquant.config.recovery import PLAIN_ROUNDING
from xnnquant.errors import quietly


def two_detection_levels(m, x):
    levels = []
    for head in (m.a, m.b):
        boxes, scores = head(x).sigmoid().split(2, 1)
        levels.append(torch.cat([boxes * 640, scores], 1).flatten(2))
    return torch.cat(levels, 2)[:, 2:]


def logit(m, x):
    chance = (9 * m.a(x)).sigmoid().clamp(1e-3, 1 - 1e-3)
    return torch.log(chance / (1 - chance))


def local_norm(m, x):
    y = m.a(x) * m.fade
    return y * torch.rsqrt(F.avg_pool2d(y * y, 3, 1, 1) + 1e-6)


FRAGILE = {
    "two detection levels": two_detection_levels,
    "a floor before a log": lambda m, x: m.a(x).clamp(min=1e-4).log(),
    "both limits before a log": lambda m, x: m.a(x).clamp(1e-4, 1).log(),
    "a floor under a divisor": lambda m, x: x / m.a(x).clamp(1e-3, 10),
    "a logit": logit,
    "a local norm": local_norm,
    "a filterbank on a power spectrum": lambda m, x: m.a(torch.log((x.square() * m.fade**4) @ m.bank + 1e-6)),
}


@pytest.mark.parametrize("name", FRAGILE)
def test_small_values_that_matter_survive(name):
    parts = {"a": conv(), "b": conv(), "fade": torch.logspace(0, -1, 8), "bank": torch.eye(8)[:, 1:] / 2}
    model, inputs = Net(FRAGILE[name], **parts), images()
    for graph in (plugin_convert(model, inputs, everywhere(STATIC)), xnnquant.quantize(model, inputs, [inputs]).module):
        assert sqnr(model(*inputs), graph(*inputs)) > 17


@pytest.mark.parametrize(
    ("product", "sizes"),
    [
        (lambda w, x: torch.einsum("bld,de->ble", x, w), (16, 8)),
        (torch.matmul, (4, 6)),
        (lambda w, x: x @ w, (2, 16, 8)),
    ],
)
def test_a_fixed_basis_outside_any_layer_is_reported(product, sizes):
    model = Net(lambda m, x: product(m.experts, x), experts=torch.randn(sizes))
    (row,) = everywhere(STATIC).explain(exported(model, tokens()))
    assert (row.weight, row.precision) == ("experts", "float")
    with pytest.raises(ConfigError, match="no int8 form"):
        plugin_convert(model, tokens(), everywhere(STATIC, strict=True))


def on_a_grid(m, x):
    centres, scores = m.head(x).sigmoid().split(2, 1)
    return (centres * 2 - 0.5 + m.grid) * 8, scores


def from_anchors(m, x):
    near, far = m.head(x).relu().split(2, 1)
    return torch.cat([m.grid - near, m.grid + far], 1), m.head(x).amax(1)


def on_a_grid_of_any_size(m, x):
    offsets = m.head(x)
    return offsets + 16 * torch.arange(offsets.shape[-1]).float().to(x.device), offsets.amax(1)


@pytest.mark.parametrize("decode", [on_a_grid, from_anchors, on_a_grid_of_any_size])
def test_boxes_are_decoded_without_another_rounding(decode):
    model, inputs = Net(decode, head=conv(), grid=torch.linspace(0, 80, 8).expand(1, 2, 8, 8).clone()), images()
    converted = plugin_convert(model, inputs, everywhere(STATIC))
    assert precisions(converted)["head"] == "static int8"
    assert (converted(*inputs)[0] - model(*inputs)[0]).abs().max() < 0.1  # a step of int8 would be 0.3 or more


def test_a_last_residual_sum_stays_int8():
    model = Net(lambda m, x: (m.a(x) + x).relu(), a=conv())
    assert {row.precision for row in everywhere(STATIC).explain(exported(model, images()))} == {"static int8"}


def test_the_peaks_of_a_heat_map_are_not_tied():
    def forward(m, x):
        heat = m.last(m.first(x).relu()).sigmoid()
        return heat * (F.max_pool2d(heat, 3, 1, 1) == heat)

    model = Net(forward, first=conv(3, 16), last=conv(16, 1, 1))
    smooth = [(F.interpolate(torch.randn(1, 3, 6, 6), 48, mode="bicubic"),) for _ in range(16)]
    with quietly():  # on so flat a map, any noise moves some peaks by a pixel
        result = xnnquant.quantize(model, smooth[0], smooth)
    assert list(result.weights) == ["first.weight"]
    wanted, found = (sum(int((run(*each) > 0).sum()) for each in smooth) for run in (model, result.module))
    assert found < 1.15 * wanted


@pytest.mark.parametrize(("is_read_again", "precision"), [(True, "float"), (False, "static int8")])
def test_a_cat_before_a_layer_keeps_its_scale_from_a_small_operands_other_readers(is_read_again, precision):
    def forward(m, x):
        small = m.small(x)
        joined = m.last(torch.cat([F.max_pool2d(small, 3, 1, 1), m.large(x)], 1))
        return joined, m.other(small if is_read_again else x)

    model, inputs = Net(forward, small=conv(), large=conv(), last=conv(8), other=conv()), images()
    model.large.weight.data *= 100
    quantizer = everywhere(STATIC, recovery=PLAIN_ROUNDING)
    outcome = deploy("plugin", model, inputs, quantizer)
    assert precisions(outcome.graph)["cat"] == precision
    assert outcome.sqnr > 30
