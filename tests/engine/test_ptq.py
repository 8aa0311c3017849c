"""The engine: what held-out samples decide, and what they show."""

import dataclasses
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import xnnquant
from tests import digits
from tests.kit import (
    DYNAMIC,
    FOUR_BIT,
    STATIC,
    Net,
    calibrate,
    chain,
    conv,
    draws,
    everywhere,
    least_sqnr,
    mlp,
    norm,
    precisions,
    program_of,
    sqnr,
)
from xnnquant import Recovery, XnnquantWarning
from xnnquant.annotation import pipeline
from xnnquant.api.options import checked_settings
from xnnquant.capture.exporting import capture
from xnnquant.config.recovery import PLAIN_ROUNDING
from xnnquant.engine import ptq
from xnnquant.engine.calibration.dataset import Dataset, Sample
from xnnquant.errors import quietly
from xnnquant.graph.quantized import QUANTIZE, Unit


def quantize(model, samples, **options):
    return xnnquant.quantize(model, samples[0], samples, **options)


def simulated(model, result, *inputs):
    return sqnr(model(*inputs), result.module(*inputs))


def techniques(result):
    return {gain.technique for gain in result._program.gains}


def test_no_range_is_fitted_to_the_held_out_samples():
    def steps(factor):
        judging = [Sample("forward", [each * factor]) for each in samples[12:]]
        dataset = Dataset([Sample("forward", [each]) for each in samples[:12]], judging)
        settings = checked_settings(everywhere(STATIC), dataclasses.replace(PLAIN_ROUNDING, check_ranges=True))
        pipeline.plan(settings, [graph := capture(model, samples[0]).graph])
        result = ptq.run({"forward": graph}, dataset, settings)
        assert [gain.technique for gain in result.gains] == ["ranges by their effect"]
        converted = pipeline.convert(result.observed["forward"])
        return [node.args[1:3] for node in converted.graph.nodes if node.target is QUANTIZE[Unit.TENSOR]]

    model = chain(conv(4, 16), nn.Tanh(), conv(16, 16), nn.ReLU(), conv(16, 4))
    samples = [torch.randn(1, 4, 32, 32) ** 3 for _ in range(16)]
    assert steps(0.1) == steps(10)


def test_a_technique_that_harms_unseen_samples_is_dropped_unless_it_is_forced():
    """One input is 1 in all fitted samples, so its weights can stand in for a bias. It is -1 in the judging ones."""
    model, rows = chain(nn.Linear(8, 64)), 0.01 * torch.randn(16, 32, 8)
    rows[:12, :, 0], rows[12:, :, 0] = 1, -1
    dataset = Dataset(*([Sample("forward", [each]) for each in part] for part in rows.split(12)))
    for switch in (None, True):
        settings = checked_settings(everywhere(FOUR_BIT), dataclasses.replace(PLAIN_ROUNDING, correct_bias=switch))
        pipeline.plan(settings, [graph := capture(model, rows[0]).graph])
        assert bool(ptq.run({"forward": graph}, dataset, settings).gains) == bool(switch)


def test_answers_of_one_value_do_not_outvote_what_the_layers_gain():
    """By the two judging samples alone, some of these draws would show a loss."""
    model = chain(nn.LayerNorm(64), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    model[0].weight.data[:2] *= 6
    model[1].weight.data[:, :2] /= 6
    captured = capture(Net(lambda m, x: m.body(x).mean(), body=model), torch.randn(32, 64))
    settings = checked_settings(everywhere(DYNAMIC), dataclasses.replace(PLAIN_ROUNDING, smooth=None))
    fitted = [Sample("forward", list(each)) for each in draws(32, 64, count=4)]
    for _ in range(6):
        graph = captured.copy().graph
        pipeline.plan(settings, [graph])
        judging = [Sample("forward", list(each)) for each in draws(32, 64, count=2)]
        assert ptq.run({"forward": graph}, Dataset(fitted, judging), settings).gains


def test_sorted_data_gives_the_program_of_shuffled_data():
    pictures, labels, unseen, _ = digits.data()
    model, rows = digits.trained(), list(pictures[labels.argsort(stable=True), None])
    in_order, shuffled = (
        xnnquant.quantize(model, unseen[:1], each) for each in (rows, random.Random(0).sample(rows, len(rows)))
    )
    assert in_order.to_pte() == shuffled.to_pte()


def test_prepare_and_convert_give_the_program_of_quantize():
    model = chain(*[Net(lambda m, x: x + m.body(x), body=mlp(32, 64, 32)) for _ in range(2)])
    samples = draws(128, 32, count=16)
    streamed = xnnquant.convert(calibrate(xnnquant.prepare(model, samples[0], everywhere(FOUR_BIT)), *samples))
    assert "error-compensating rounding" in techniques(streamed)
    assert streamed.to_pte() == quantize(model, samples, quantizer=everywhere(FOUR_BIT)).to_pte()


@pytest.mark.parametrize("flow", [xnnquant.quantize, functools.partial(xnnquant.tune, min_sqnr=25, max_trials=2)])
def test_the_callers_mode_changes_nothing(flow):
    model, samples = chain(conv(), nn.ReLU(), conv()), draws(1, 4, 32, 32)
    usual = flow(model, samples[0], samples).to_pte()
    for mode in (torch.inference_mode(), torch.autocast("cpu")):
        with mode:
            assert flow(model, samples[0], samples).to_pte() == usual


def test_a_model_and_samples_that_were_made_in_inference_mode():
    with torch.inference_mode():
        model, samples = chain(conv(), norm(), nn.ReLU(), conv()), draws(1, 4, 32, 32)
        result = quantize(model, samples)
        assert sqnr(model(*samples[0]), result(*samples[0])) > 30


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


@pytest.mark.parametrize(("depth", "precision"), [(16, "float"), (2, "dynamic int8")])
def test_a_model_that_is_only_harmed_keeps_to_a_third_of_its_size(depth, precision):
    width = 64
    model = chain(*(nn.Linear(width, width, bias=False) for _ in range(depth)))
    model[0].weight.data[:, 0] = 20 / width**0.5  # it takes most of each row's range, and meets only zeros
    samples = [torch.randn(4, width) * (torch.arange(width) > 0) for _ in range(8)]
    result = quantize(model, samples, recovery=Recovery(smooth=False, optimize_rounding=False))
    assert precisions(result.module)["0"] == precision


def test_sampling_coordinates_keep_their_fine_steps():
    def forward(m, x):
        grid = m.grid + m.flow(x).permute(0, 2, 3, 1) * 0.03
        return m.refine(F.grid_sample(m.features(x), grid, align_corners=True, padding_mode="border"))

    grid = F.affine_grid(torch.eye(2, 3)[None], (1, 1, 4, 256), align_corners=True)
    model = Net(forward, grid=grid, flow=conv(4, 2), features=conv(4, 16), refine=conv(16, 4, bias=False))
    result = quantize(model, [torch.randn(1, 4, 4, 256) for _ in range(16)])
    assert simulated(model, result, torch.randn(1, 4, 4, 256)) > 24
    assert precisions(result.module)["refine"].endswith("int8")


def test_a_patch_conv_whose_range_is_the_limit_becomes_dynamic():
    model = Net(
        lambda m, x: m.body(m.patches(x).flatten(2).mT),
        patches=conv(3, 32, 5, stride=4, padding=2),
        body=chain(nn.LayerNorm(32), nn.Linear(32, 32)),
    )
    samples = [torch.randn(1, 3, 16, 16) * 4 ** (index % 3 - 1) for index in range(24)]
    result, static = quantize(model, samples), quantize(model, samples, recovery=Recovery(mix_precisions=False))
    assert precisions(result.module)["patches"] != "static int8"
    assert simulated(model, result, faint := torch.randn(1, 3, 16, 16) / 4) > simulated(model, static, faint) + 3


def test_convs_that_no_static_range_suits_become_dynamic_unless_they_were_asked_for():
    model = chain(*[part for _ in range(6) for part in (conv(16, 16, 1, bias=False), nn.ReLU())])
    samples = [torch.randn(1, 16, 4, 4) * (1 if index % 8 else 1000) for index in range(32)]
    model, faint = Net(lambda m, x: F.normalize(m.body(x)), body=model), torch.randn(1, 16, 4, 4)
    result = quantize(model, samples)
    assert {precisions(result.module)[name[:-7]] for name in result.weights} == {"dynamic int8"}
    assert least_sqnr(model, result.to_pte(), [(faint,)]) > 25
    with pytest.warns(XnnquantWarning, match="poor"):
        quantize(model, samples, quantizer=everywhere(STATIC))


def test_convs_stay_static_where_dynamic_ones_gain_little_for_their_time():
    model = Net(lambda m, x: m.b(m.a(x).sin()), a=conv(16, 16, 1), b=conv(16, 16, 1))
    result = quantize(model, [torch.randn(1, 16, 16, 16) for _ in range(8)])
    assert [precisions(result.module)[name] for name in "ab"] == ["static int8"] * 2


def test_the_ranges_cover_the_end_of_a_long_stream():
    model, samples = chain(conv()), [torch.randn(1, 4, 8, 8) * (1 if index < 1990 else 3) for index in range(2000)]
    assert simulated(model, quantize(model, samples), 3 * torch.randn(1, 4, 8, 8)) > 30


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


def masked(m, x, mask):
    hidden = m.a(x).relu()
    return m.b(hidden * m.a(hidden).masked_fill(mask == 0, -1e4).softmax(-1))


UNVARIED = {
    "a state of zeros": (lambda m, x, state: m.b(m.a(x) + state), torch.zeros(1, 4, 8, 8), 5 * torch.randn(1, 4, 8, 8)),
    "a mask of ones": (masked, torch.ones(8, dtype=torch.int64), (torch.arange(8) < 2).long()),
    "one speaker": (
        lambda m, x, speaker: m.b(m.a(x) + (m.voices(speaker) * (1 + 9 * speaker[:, None]))[..., None, None]),
        torch.tensor([0]),
        torch.tensor([2]),
    ),
}


@pytest.mark.parametrize("flow", ["own", "plugin"])
@pytest.mark.parametrize("name", UNVARIED)
def test_an_input_that_never_varied_works_with_its_other_values(name, flow):
    forward, seen, other = UNVARIED[name]
    model = Net(forward, a=conv(), b=conv(bias=False), voices=nn.Embedding(3, 4))
    with pytest.warns(XnnquantWarning, match="was the same in all calibration samples"):
        program = program_of(flow, model, [(x, seen) for (x,) in draws(1, 4, 8, 8)])
    assert least_sqnr(model, program, [(torch.randn(1, 4, 8, 8), other)]) > 28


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


@pytest.mark.parametrize("peak", [50.0, 55.0, 60.0, 65.0, 70.0])
def test_what_an_activation_cuts_off_stays_cut_off(peak):
    """The range starts at -3, where hardswish reaches zero. Its lowest step must not lie above that."""
    model = chain(conv(1, 1, 1, bias=False), nn.Hardswish())
    model[0].weight.data.fill_(1)
    samples = [torch.linspace(-20, peak, 128 * 128).view(1, 1, 128, 128) * (1 - index / 100) for index in range(8)]
    result = quantize(model, samples, quantizer=everywhere(STATIC), recovery=Recovery(correct_bias=False))
    assert not result.module(torch.full((1, 1, 128, 128), -10.0)).any()
