"""What held-out samples decide, and what they show."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import xnnquant
from tests.kit import FOUR_BIT, STATIC, Net, chain, conv, everywhere, least_sqnr, mlp, precisions, sqnr
from xnnquant import Recovery, XnnquantWarning
from xnnquant.errors import quietly
from xnnquant.graph.quantized import QUANTIZE, Unit
from xnnquant.ptq import held_out


def quantize(model, samples, **options):
    return xnnquant.quantize(model, samples[0], samples, **options)


def simulated(model, result, *inputs):
    return sqnr(model(*inputs), result.module(*inputs))


def techniques(result):
    return {gain.technique for gain in result._program.gains}


def test_an_eighth_is_held_out_and_never_an_extreme():
    samples = [[torch.tensor([float(index), -float(index == 4)])] for index in range(32)]
    fitted, unseen = held_out.split(samples)
    assert (len(fitted), len(unseen)) == (28, 4)
    assert not {4, 31} & {int(tensor[0]) for (tensor,) in unseen}
    assert held_out.split(samples[:7])[1] == []


def test_no_range_is_fitted_to_the_held_out_samples():
    def steps(samples):
        result = quantize(model, samples, quantizer=everywhere(STATIC), recovery=Recovery(smooth=False))
        assert "ranges by their effect" in techniques(result)
        return [node.args[1:3] for node in result.module.graph.nodes if node.target is QUANTIZE[Unit.TENSOR]]

    def draw():
        return (torch.randn(1, 4, 32, 32) ** 3).clamp(-60, 60)

    model, samples = chain(conv(4, 16), nn.Tanh(), conv(16, 16), nn.ReLU(), conv(16, 4)), [draw() for _ in range(16)]
    samples[0].view(-1)[:2] = torch.tensor([-70, 70])  # so the split is the same in both
    unseen = [id(each) for (each,) in held_out.split([[each] for each in samples])[1]]
    quiet, quieter = ([each * factor if id(each) in unseen else each for each in samples] for factor in (0.3, 0.01))
    assert steps(quiet) == steps(quieter)


def test_each_layer_makes_up_for_those_before_it():
    model = chain(*[Net(lambda m, x: x + m.body(x), body=mlp(32, 64, 32)) for _ in range(4)])
    samples, unseen = [torch.randn(128, 32) for _ in range(16)], torch.randn(512, 32)
    options = {"quantizer": everywhere(FOUR_BIT), "recovery": Recovery(smooth=False, rotate=False)}
    streamed = xnnquant.prepare(model, samples[0], **options)
    for sample in samples:
        streamed(sample)
    alone, in_turn = xnnquant.convert(streamed), quantize(model, samples, **options)
    assert min(sqnr(model(x), in_turn.module(x)) - sqnr(model(x), alone.module(x)) for x in unseen.split(128)) > 0.5


@pytest.mark.parametrize("place", [0, 9, 40, 200])
def test_one_absurd_value_does_no_harm(place):
    model, samples = mlp(32, 64, 8), [torch.randn(8, 32) for _ in range(max(place + 1, 48))]
    samples[place][3, 5] = 1e6
    assert simulated(model, quantize(model, samples), torch.randn(8, 32)) > 37


def test_a_basis_before_a_logarithm_stays_float():
    def speech():
        tones = (
            torch.sin(torch.rand(1) * 0.2 * torch.arange(1, 9)[:, None] * torch.arange(512))
            / torch.arange(1, 9)[:, None] ** 3
        )
        return (tones.sum(0) * 10 ** (-2 * torch.rand(1)))[None, None]

    def forward(m, x):
        real, imaginary = m.fourier(x).chunk(2, 1)
        return m.body((real * real + imaginary * imaginary + 1e-9).log())

    rows, fourier = torch.fft.rfft(torch.eye(32)).T * torch.hann_window(32), nn.Conv1d(1, 34, 32, 16, bias=False)
    fourier.weight.data = torch.cat([rows.real, rows.imag])[:, None]
    model = Net(forward, fourier=fourier, body=chain(nn.Conv1d(17, 16, 3), nn.ReLU(), nn.Conv1d(16, 16, 3)))
    samples = [speech() for _ in range(16)]
    result = quantize(model, samples)
    assert [precisions(result.module)[name] for name in ("fourier", "body.2")] == ["float", "static int8"]
    assert least_sqnr(model, result.to_pte(), [(speech(),) for _ in range(3)]) > 22
    with quietly():  # a selector's choice stands
        assert precisions(quantize(model, samples, quantizer=everywhere(STATIC)).module)["fourier"] == "static int8"


@pytest.mark.parametrize(("width", "stays_quantized"), [(64, False), (576, True)])
def test_a_model_that_is_only_harmed_does_not_grow_by_much(width, stays_quantized):
    model = chain(*(nn.Linear(width, width, bias=False) for _ in range(5)))
    model[0].weight.data[:, 0] = 20 / width**0.5  # it takes most of each row's range, and meets only zeros
    samples = [torch.randn(4, width) * (torch.arange(width) > 0) for _ in range(8)]
    result = quantize(model, samples, recovery=Recovery(smooth=False, optimize_rounding=False))
    assert (precisions(result.module)["0"] != "float") == stays_quantized


@pytest.mark.parametrize(("groups", "rounded"), [(1, {"0"}), (8, {"0", "1", "2"})])
def test_8_bit_convs_are_compensated_in_a_stem_or_a_depthwise_network(groups, rounded):
    model = chain(conv(3, 8), conv(8, 8, groups=groups), conv(8, 8))
    samples = [F.interpolate(torch.randn(1, 3, 2, 2), size=32, mode="bilinear") for _ in range(8)]
    gains = quantize(model, samples, quantizer=everywhere(STATIC))._program.gains
    assert {gain.layer for gain in gains if gain.technique == "error-compensating rounding"} == rounded


def test_sampling_coordinates_keep_their_fine_steps():
    def forward(m, x):
        grid = m.grid + m.flow(x).permute(0, 2, 3, 1) * 0.03
        return m.refine(F.grid_sample(m.features(x), grid, align_corners=True, padding_mode="border"))

    grid = F.affine_grid(torch.eye(2, 3)[None], (1, 1, 4, 256), align_corners=True)
    model = Net(forward, grid=grid, flow=conv(4, 2), features=conv(4, 16), refine=conv(16, 4, bias=False))
    result = quantize(model, [torch.randn(1, 4, 4, 256) for _ in range(16)])
    assert simulated(model, result, torch.randn(1, 4, 4, 256)) > 24
    assert precisions(result.module)["refine"] == "static int8"


def test_a_patch_conv_whose_range_is_the_limit_becomes_dynamic():
    model = Net(
        lambda m, x: m.body(m.patches(x).flatten(2).mT),
        patches=conv(3, 32, 5, stride=4, padding=2),
        body=chain(nn.LayerNorm(32), nn.Linear(32, 32)),
    )
    samples = [torch.randn(1, 3, 16, 16) * 4 ** (index % 3 - 1) for index in range(24)]
    result, static = quantize(model, samples), quantize(model, samples, recovery=Recovery(check_ranges=False))
    assert precisions(result.module)["patches"] != "static int8"
    assert simulated(model, result, faint := torch.randn(1, 3, 16, 16) / 4) > simulated(model, static, faint) + 3


def test_convs_stay_static_where_dynamic_ones_gain_little_for_their_time():
    model = Net(lambda m, x: m.b(m.a(x).sin()), a=conv(16, 16, 1), b=conv(16, 16, 1))
    result = quantize(model, [torch.randn(1, 16, 16, 16) for _ in range(8)])
    assert [precisions(result.module)[name] for name in "ab"] == ["static int8"] * 2


def test_calibration_skips_what_comes_after_the_last_range():
    model = Net(lambda m, x: m.a(x).cumsum(1), a=conv())
    samples = [torch.randn(1, 4, 8, 8) * (1 if index < 150 else 3) for index in range(200)]
    with torch.profiler.profile() as profile:
        result = quantize(model, samples, recovery=Recovery(check_ranges=False))
    assert sum(event.name == "aten::cumsum" for event in profile.events()) < len(samples) / 2
    assert simulated(model, result, 3 * torch.randn(1, 4, 8, 8)) > 30  # only the last samples were so loud


def test_quiet_channels_are_raised_through_a_relu6_and_loud_ones_left():
    model = chain(conv(4, 16, 1), nn.ReLU6(), conv(16, 4, 1))
    factors = torch.tensor([8.0, 8.0] + [0.05] * 14)
    model[0].weight.data *= factors.view(-1, 1, 1, 1)
    model[0].bias.data *= factors
    model[2].weight.data /= factors.view(1, -1, 1, 1)
    samples, unseen = [torch.randn(1, 4, 16, 16) for _ in range(16)], torch.randn(1, 4, 16, 16)
    result, plain = (
        quantize(model, samples, quantizer=everywhere(STATIC), recovery=Recovery(smooth=each)) for each in (None, False)
    )
    assert sqnr(model(unseen), result._program.float_graphs["forward"](unseen)) > 100
    assert simulated(model, result, unseen) > simulated(model, plain, unseen) + 10


def test_a_range_from_few_values_has_headroom():
    model, samples = chain(nn.Linear(4, 4)), [torch.randn(1, 4) for _ in range(8)]
    result, unseen = quantize(model, samples, quantizer=everywhere(STATIC)), torch.randn(200, 1, 4)
    tight = quantize(
        model, samples, quantizer=everywhere(xnnquant.get_symmetric_quantization_config(True, observer="minmax"))
    )
    with_room, without = (
        sqnr(model(unseen), torch.stack([each.module(x) for x in unseen])) for each in (result, tight)
    )
    assert with_room > without + 5


def test_an_input_that_never_varied_is_named():
    class Step(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = conv(), conv()

        def forward(self, x, hidden):
            return self.a(x) + self.b(hidden)

    samples = [(torch.randn(1, 4, 8, 8), torch.zeros(1, 4, 8, 8)) for _ in range(4)]
    with pytest.warns(XnnquantWarning, match="'hidden' was the same in all 4"):
        quantize(Step().eval(), samples)


@pytest.mark.parametrize(
    "answer", [lambda y: y.argmax(1), lambda y: y > 0, lambda y: y], ids=["class", "truth", "float"]
)
def test_a_poor_result_is_seen_behind_a_blank_sample_and_in_any_output(answer):
    body, sizes = chain(nn.Linear(4, 16, bias=False), nn.Linear(16, 8, bias=False)), torch.tensor([5e4, 1, 1, 1])
    body[0].weight.data /= sizes
    samples = [torch.zeros(1, 4), *(torch.randn(1, 4) * sizes for _ in range(15))]
    with pytest.warns(XnnquantWarning, match=r"is poor: .* 'body\.0'"):
        quantize(
            Net(lambda m, x: answer(m.body(x)), body=body),
            samples,
            quantizer=everywhere(STATIC),
            recovery=Recovery(smooth=False),
        )
