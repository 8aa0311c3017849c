"""Each technique, against the same flow with only that technique forbidden."""

import dataclasses

import pytest
import torch
from torch import nn

import xnnquant
from tests.kit import (
    DYNAMIC,
    FOUR_BIT,
    GROUPED,
    PER_TENSOR,
    STATIC,
    Net,
    chain,
    config,
    conv,
    everywhere,
    least_sqnr,
    mlp,
    precisions,
    sqnr,
)
from xnnquant import ConfigError, Recovery, XnnquantWarning
from xnnquant.config.recovery import PLAIN_ROUNDING
from xnnquant.errors import quietly


def compare(model, draw, chosen, **switches):
    """The SQNR that the program gains on unseen data over the plain converted graph, and the better result."""
    samples, unseen = [draw() for _ in range(8)], draw()
    with quietly():
        plain, better = (
            xnnquant.quantize(model, unseen, samples, quantizer=everywhere(chosen), recovery=recovery)
            for recovery in (PLAIN_ROUNDING, dataclasses.replace(PLAIN_ROUNDING, **switches))
        )
    expected = model(unseen)
    return sqnr(expected, better(unseen)) - sqnr(expected, plain.module(unseen)), better


def techniques(result):
    return {gain.technique for gain in result.report.recovery if gain.decibels > 0}


def rows(width=64):
    return torch.randn(64, width)


def with_outliers(first, second):
    first.weight.data[:2] *= 60
    second.weight.data[:, :2] /= 60
    return first, second


@pytest.mark.parametrize(("chosen", "kind"), [(STATIC, nn.LayerNorm), (DYNAMIC, nn.RMSNorm)])
def test_smoothing_folds_into_a_norm(chosen, kind):
    gain, result = compare(chain(*with_outliers(kind(64), nn.Linear(64, 32))), rows, chosen, smooth=None)
    assert gain > 10
    assert techniques(result) == {"smoothing"}


def test_smoothing_pays_for_a_multiply_only_where_it_gains():
    first, second = with_outliers(nn.Linear(64, 64), nn.Linear(64, 64))
    gain, result = compare(chain(first, nn.GELU(), second, nn.GELU(), nn.Linear(64, 8)), rows, DYNAMIC, smooth=None)
    assert gain > 8
    assert [(g.technique, g.layer) for g in result.report.recovery] == [("smoothing with a multiply", "2")]


def test_a_static_layers_outlier_outputs_get_a_multiply():
    first, second = with_outliers(nn.Linear(64, 64), nn.Linear(64, 32))
    gain, result = compare(chain(first, nn.Softplus(), second), rows, STATIC, smooth=None)
    assert gain > 8
    assert "output smoothing with a multiply" in techniques(result)


def test_a_conv_in_need_gets_a_multiply_after_its_table():
    model = chain(conv(8, 8, 1), nn.GELU(), conv(8, 8))
    model[0].weight.data[0] *= 40
    model[2].weight.data[:, 0] /= 40
    gain, result = compare(model, lambda: torch.randn(2, 8, 8, 8), STATIC, smooth=None)
    assert gain > 8
    assert techniques(result) == {"smoothing with a multiply", "output smoothing with a multiply"}


def test_even_convs_get_no_multiply():
    samples = [torch.randn(2, 8, 8, 8) for _ in range(8)]
    result = xnnquant.quantize(chain(conv(8, 8, 1), nn.GELU(), conv(8, 8)), samples[0], samples)
    assert set(precisions(result.module).values()) == {"static int8"}


def test_activations_show_an_imbalance_that_weights_do_not():
    model = chain(conv(8, 8, 1, groups=8), nn.ReLU(), conv(8, 8, groups=8))
    sizes = torch.tensor([1, 1, 1, 1, 1, 1, 1, 50]).view(8, 1, 1)
    model[0].weight.data.fill_(1)
    model[2].weight.data[-1] /= 50
    gain, result = compare(model, lambda: torch.rand(2, 8, 8, 8) * sizes, STATIC, smooth=True)
    assert gain > 0
    assert any("activation-aware" in name for name in techniques(result))


def uneven_around_relu6():
    model, gains = chain(nn.Linear(64, 64), nn.ReLU6(), nn.Linear(64, 8)), torch.tensor([10.0] * 3 + [1] * 61)
    model[0].weight.data *= 0.2 * gains[:, None]
    model[2].weight.data /= gains
    return model


@pytest.mark.parametrize("chosen", [STATIC, DYNAMIC])
@pytest.mark.parametrize("make", [lambda: mlp(64, 64, 8), uneven_around_relu6], ids=["relu", "relu6"])
def test_rescaling_keeps_the_float_result_for_inputs_that_it_never_saw(make, chosen):
    model, samples, forced = make(), [rows() - 8 for _ in range(8)], Recovery(equalize=True, smooth=True)
    result = xnnquant.quantize(model, samples[0], samples, quantizer=everywhere(chosen), recovery=forced)
    assert result._program.gains
    for unseen in (torch.zeros(64, 64), 30 * rows()):
        assert sqnr(model(unseen), result._program.float_graphs["forward"](unseen)) > 100


def test_smoothing_a_norm_that_one_reader_flattens():
    parts = {"norm": nn.LayerNorm(64), "each": nn.Linear(64, 8), "all": nn.Linear(256, 8)}
    model = Net(lambda m, x: m.each(y := m.norm(x)) + m.all(y.mT.flatten(1))[:, None], **parts)
    samples = [torch.randn(16, 4, 64) for _ in range(4)]
    assert sqnr(model(samples[0]), xnnquant.quantize(model, samples[0], samples).module(samples[0])) > 38


def norm_with_a_mean():
    norm = nn.LayerNorm(64)
    norm.bias.data.fill_(4)
    return norm


@pytest.mark.parametrize(
    ("layer", "shape", "chosen"),
    [
        (lambda: chain(norm_with_a_mean(), nn.Linear(64, 32, bias=False)), (64, 64), FOUR_BIT),
        (lambda: conv(8, 8, groups=2), (2, 8, 8, 8), PER_TENSOR),
    ],
)
def test_bias_correction(layer, shape, chosen):
    model = chain(layer())
    if chosen is PER_TENSOR:  # a weight that takes the whole range, on an input that is always zero
        model[0].weight.data[0, 0, 0, 0] = 8
    live = (torch.arange(shape[1]) > 0).view(-1, *[1] * (len(shape) - 2))
    gain, result = compare(model, lambda: (torch.randn(shape) + 4) * live, chosen, correct_bias=None)
    assert gain > 5
    assert techniques(result) == {"bias correction"}


@pytest.mark.parametrize("is_padding", [0, 1])
def test_padding_has_no_say_in_a_correction(is_padding):
    def forward(m, x, mask):
        return (m.layer(x) * (mask != is_padding)[:, None]).sum(0)

    def draw(length):
        is_real = torch.arange(64) < length
        return 0.1 * rows() + torch.where(is_real, 1, -1)[:, None], (is_real != is_padding).long()

    model, samples, unseen = Net(forward, layer=nn.Linear(64, 64)), [draw(8 + n) for n in range(8)], draw(16)
    recovery = dataclasses.replace(PLAIN_ROUNDING, correct_bias=True)
    result = xnnquant.quantize(model, unseen, samples, quantizer=everywhere(FOUR_BIT), recovery=recovery)
    assert sqnr(model(*unseen), result.module(*unseen)) > 40  # 20 dB, if it is fitted to all rows


@pytest.mark.parametrize("has_bias", [True, False])
def test_a_slight_drift_is_corrected_only_where_that_costs_no_bytes(has_bias):
    model = chain(nn.RMSNorm(64), nn.Linear(64, 256, bias=has_bias))
    _, result = compare(model, lambda: torch.randn(1024, 64) + 0.1, DYNAMIC, correct_bias=None)
    assert [0 < gain.decibels < 0.1 for gain in result._program.gains] == [True] * has_bias


@pytest.mark.parametrize("join", [lambda y, x: y, lambda y, x: y + x[:, :1]], ids=["alone", "after a sum"])
def test_bias_correction_does_not_follow_errors_that_a_relu_cuts_off(join):
    layer = nn.Linear(64, 1)
    layer.weight.data.fill_(1)
    layer.bias.data.fill_(-31)
    model = Net(lambda m, x: join(m.layer(x), x).relu(), layer=layer)

    def draw():  # three rows in four are faint, are rounded down to zero, and end below the ReLU anyway
        return torch.where(torch.arange(256)[:, None] % 4 == 0, torch.rand(256, 64), 0.0018)

    assert compare(model, draw, STATIC, correct_bias=True)[0] > -1


@pytest.mark.parametrize("layer", [lambda: conv(8, 8), lambda: nn.Linear(8, 8)], ids=["conv", "linear"])
def test_bias_correction_makes_up_for_what_a_residual_stream_lacks(layer):
    model = Net(lambda m, x: m.last(m.layer(x) + x), layer=layer(), last=layer())
    model.layer.weight.data *= 0.01
    model.layer.bias.data.zero_()
    samples = [torch.where(torch.rand(4, 8, 8, 8) < 0.01, torch.rand(4, 8, 8, 8), 0.0018) for _ in range(9)]
    biases = []
    for correct in (False, True):
        recovery = dataclasses.replace(PLAIN_ROUNDING, correct_bias=correct)
        module = xnnquant.quantize(model, samples[0], samples, quantizer=everywhere(STATIC), recovery=recovery).module
        biases.append(next(each for name, each in module.state_dict().items() if name == "layer.bias").mean())
    assert biases[1] - biases[0] == pytest.approx(0.0018, rel=0.2)


def test_what_a_huge_token_lacks_in_a_residual_stream_bends_no_weight():
    def forward(m, x):
        stream = m.first(x)
        return m.norm(stream + m.second(m.norm(stream)))[1:]

    def draw():  # its first token is the same each time, as a text's is
        return torch.cat([first_token, rows(32)])

    first_token = 1000 * torch.randn(1, 32)
    model = Net(forward, first=nn.Linear(32, 32), second=nn.Linear(32, 32), norm=nn.RMSNorm(32))
    assert compare(model, draw, FOUR_BIT, optimize_rounding=True)[0] > 3  # it loses 17 dB, if that token counts in full


@pytest.mark.parametrize("chosen", [FOUR_BIT, GROUPED])
def test_rounding_compensates_and_lands_on_the_deployed_grid(chosen):
    mixing = torch.randn(16, 160)
    gain, result = compare(mlp(160, 32), lambda: rows(16) @ mixing + 0.3 * rows(160), chosen, optimize_rounding=None)
    assert gain > 6
    assert techniques(result) == {"error-compensating rounding"}
    probe = torch.eye(160)[:64]  # the dynamic quantization of these is exact
    deployed = (result(probe) - result(0 * probe)).T
    torch.testing.assert_close(deployed, result.weights["0.weight"].dequantize()[:, :64], atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(
    ("layer", "sizes"),
    [
        (lambda: conv(8, 8, stride=2, dilation=(1, 2), padding=(0, 3)), (40, 40)),
        (lambda: conv(8, 8, groups=8, padding="same"), (16, 16)),
        (lambda: nn.Conv1d(8, 8, 5, groups=2), (64,)),
    ],
)
def test_a_convs_rounding_compensates_across_its_window(layer, sizes):
    def smooth_signal():
        return torch.randn(2, 8, *[1] * len(sizes)) + 0.1 * torch.randn(2, 8, *sizes)

    coarse = config(weight_qmin=-7, weight_qmax=7)
    gain, result = compare(chain(layer()), smooth_signal, coarse, optimize_rounding=None)
    assert gain > 4
    assert techniques(result) == {"error-compensating rounding"}


def test_a_dead_channel_does_not_undo_the_rounding_of_the_others():
    """Conversion widens its scale, so that its bias fits 32 bits."""
    model, mixing = mlp(160, 32), torch.randn(16, 160)
    model[0].weight.data[0] *= 1e-12
    coarse = config(is_per_channel=True, weight_qmin=-7, weight_qmax=7)
    assert compare(model, lambda: rows(16) @ mixing + 0.3 * rows(160), coarse, optimize_rounding=None)[0] > 6


def test_a_sum_that_wipes_out_an_operand_returns_to_float():
    model = Net(lambda m, x: (m.small(x) + m.big(x))[:, 1:], small=nn.Linear(64, 8), big=nn.Linear(64, 8, bias=False))
    model.big.weight.data[0] *= 500
    model.big.weight.data[1:] = 0
    _, result = compare(model, rows, STATIC)
    assert sqnr(model(unseen := rows()), result(unseen)) > 30
    assert precisions(result.module)["add"] == "float"


def test_a_poor_result_warns_and_names_the_worst_layer():
    model = mlp(64, 64, 64, 8)
    model[2].weight.data[0, 0] = -300
    model[4].bias.data.zero_()
    model[2].bias.data.zero_()
    options = {"quantizer": everywhere(PER_TENSOR), "recovery": PLAIN_ROUNDING}
    with pytest.warns(XnnquantWarning, match="poor.*worst layers are '2'"):
        xnnquant.quantize(model, rows(), [rows()], **options)


def test_switches_are_checked():
    with pytest.raises(ConfigError, match="None, True or False"):
        Recovery(smooth="yes")
    with pytest.raises(ConfigError, match="not a Recovery"):
        xnnquant.XNNPACKQuantizer(recovery=True)


def test_a_few_loud_tokens_do_not_decide_a_dynamic_layers_factors():
    """Each channel's extreme is one token's, and says nothing of how large it usually is."""

    def draw():
        tokens = torch.randn(1024, 64)
        tokens[:, :4] *= 10
        tokens[:64].fill_diagonal_(40.0)
        return tokens

    layer = nn.Linear(64, 128)
    layer.weight.data[1:, :4] /= 10
    gain, _ = compare(chain(layer), draw, DYNAMIC, smooth=None)
    assert gain > 5  # by the extremes, it is 3 dB


@pytest.mark.parametrize("middle", [nn.LayerNorm(8), nn.Tanh()], ids=["a norm", "a multiply"])
def test_smoothing_takes_a_width_that_export_leaves_as_a_formula(middle):
    """After the stride, widths of 15 and 16 both suit the linear. So export fixes neither."""
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), middle, nn.Linear(8, 4)).eval()
    samples = [(torch.randn(2, 3, 4, width),) for width in (16, 15)]
    shapes = ({3: torch.export.Dim.AUTO(max=16)},)
    result = xnnquant.quantize(model, samples[0], samples, dynamic_shapes=shapes, recovery=Recovery(smooth=True))
    assert least_sqnr(model, result.to_pte(), samples) > 30
