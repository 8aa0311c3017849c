"""The search under the default budget, on models, in both flows."""

import pickle

import pytest
import torch
from torch import nn

import xnnquant
from tests.kit import (
    STATIC,
    Net,
    OneInputNet,
    calibrate,
    chain,
    conv,
    convert_pt2e,
    draws,
    everywhere,
    exported,
    least_sqnr,
    lower,
    operators,
    precisions,
    prepare_pt2e,
    sqnr,
)
from xnnquant import Recovery, XNNPACKQuantizer
from xnnquant.annotation.planning.costs import graph_work
from xnnquant.engine.algorithms import weights
from xnnquant.engine.search.noise import _Peaks
from xnnquant.errors import quietly
from xnnquant.runtime.summary import summarize

BODY = ("2", "4", "6")


def edge_finder():
    """Its stem sees only the differences between pixels, which are small beside a picture's brightness."""
    stem = conv(4, 16, padding=0)
    stem.weight.data -= stem.weight.data.mean((2, 3), keepdim=True)
    body = conv(16, 48, bias=False), nn.ReLU(), conv(48, 48, bias=False), nn.ReLU(), conv(48, 8, 1, bias=False)
    return chain(stem, nn.ReLU(), *body)


def pictures(count=24, loudness=1.0, brightest=60):
    levels = torch.linspace(-brightest, brightest, count)
    return [(loudness * (torch.randn(1, 4, 16, 16) + level),) for level in levels]


def quantize(model, samples, **options):
    return xnnquant.quantize(model, samples[0], samples, **options)


def work(result):
    return sum(graph_work(result.module, "phone").values())


def body_of(graph):
    return {precisions(graph)[name] for name in BODY}


def test_a_noisy_stem_alone_leaves_int8_and_the_weights_are_rounded_once(monkeypatch):
    roundings = []
    original = weights.best_rounding
    monkeypatch.setattr(weights, "best_rounding", lambda *args: roundings.append(1) or original(*args))
    model = edge_finder()
    result = quantize(model, pictures())
    assert len(roundings) == 1
    assert precisions(result.module)["0"] in ("float16", "float")
    assert body_of(result.module) == {"static int8"}
    assert least_sqnr(model, result.to_pte(), pictures(4)) > 25
    assert summarize(result.to_pte()).delegates == 1
    assert [gain.layer for gain in result.report.recovery if gain.technique == "mixed precision"] == ["0"]
    with quietly():
        static = quantize(model, pictures(), recovery=Recovery(mix_precisions=False))
    assert sqnr(model(*(unseen := pictures(3)[1])), static.module(*unseen)) < 20
    assert work(result) < 1.1 * work(static)


def wide_edge_finder(outputs=256):
    """Its stem is most of its work, so float32 would be dear there. It has no dynamic form."""
    stem = conv(4, 64, 5, padding=0, groups=4)
    stem.weight.data -= stem.weight.data.mean((2, 3), keepdim=True)
    head = nn.MaxPool2d(6), conv(64, 128, 1, bias=False), nn.ReLU(), conv(128, outputs, 1, bias=False)
    return chain(stem, nn.ReLU(), *head)


@pytest.mark.parametrize(("loudness", "is_half"), [(1, True), (1000, False)])
def test_float16_is_taken_unless_it_would_overflow(loudness, is_half):
    model = wide_edge_finder(768)  # so that a stem with float weights fits into a third of the size
    result = quantize(model, pictures(loudness=loudness))
    assert (precisions(result.module)["0"] == "float16") == is_half
    assert least_sqnr(model, result.to_pte(), pictures(4, loudness=loudness)) > 20


@pytest.mark.parametrize("options", [{"target": "x86"}, {"quantizer": XNNPACKQuantizer.automatic(target="x86")}])
def test_x86_gets_no_float16(options, tmp_path):
    model = wide_edge_finder()
    result = quantize(model, pictures(brightest=300), **options)
    assert "float16" not in precisions(result.module).values()
    assert sqnr(model(*(unseen := pictures(3)[1])), result.module(*unseen)) > 25
    assert pickle.loads(pickle.dumps(result.quantizer)).target == "x86"
    result.quantizer.save_recipe(tmp_path / "recipe.yaml")
    assert XNNPACKQuantizer.from_recipe(tmp_path / "recipe.yaml").target == "x86"


def test_x86_does_not_slow_down_a_model_that_is_of_use():
    model = wide_edge_finder()
    samples = pictures()
    for_x86 = quantize(model, samples, target="x86")
    assert 16 < for_x86.report.outputs[0].sqnr < 25
    assert precisions(for_x86.module)["0"] == "static int8"
    assert precisions(quantize(model, samples).module)["0"] != "static int8"


def test_an_unknown_target_is_named():
    with pytest.raises(xnnquant.ConfigError, match="target='arm' is unknown"):
        quantize(edge_finder(), pictures(), target="arm")


def test_the_automatic_quantizer_is_the_default():
    model, samples = edge_finder(), pictures()
    assert (
        quantize(model, samples, quantizer=XNNPACKQuantizer.automatic()).to_pte() == quantize(model, samples).to_pte()
    )


def test_a_prepare_pt2e_script_gets_the_search_with_its_exceptions():
    model, samples = edge_finder(), pictures()
    quantizer = XNNPACKQuantizer.automatic().set_module_name("6", None)
    converted = convert_pt2e(calibrate(prepare_pt2e(exported(model, samples[0]), quantizer), *samples))
    assert [precisions(converted)[name] for name in ("0", "6")] == ["float", "float"]
    assert all(precisions(converted)[name].endswith("int8") for name in ("2", "4"))
    program = lower(converted, samples[0])
    assert least_sqnr(model, program, pictures(4)) > 25
    assert summarize(program).delegates == 1


def test_a_selector_is_never_overruled():
    with quietly():
        result = quantize(
            edge_finder(), pictures(), quantizer=XNNPACKQuantizer.automatic().set_module_name("0", STATIC)
        )
    assert precisions(result.module)["0"] == "static int8"


def test_a_good_model_keeps_the_speed_of_a_static_one():
    model, samples = edge_finder(), draws(1, 4, 16, 16, count=24)
    result = quantize(model, samples)
    static = quantize(model, samples, quantizer=everywhere(STATIC))
    assert work(result) <= 1.02 * work(static)
    assert "float16" not in precisions(result.module).values()


def test_a_multiply_that_smoothing_added_goes_when_its_layer_leaves_int8():
    sizes = torch.tensor([1, 10, 100, 1000.0]).view(4, 1, 1) / 100
    model, samples = edge_finder(), [(x * sizes,) for (x,) in pictures()]
    model[0].weight.data /= sizes
    result = quantize(model, samples)
    assert "smoothing with a multiply" in {gain.technique for gain in result.report.recovery}
    assert precisions(result.module)["0"].startswith("float")
    assert torch.ops.aten.mul.Tensor not in operators(result.module)
    assert least_sqnr(model, result.to_pte(), samples[:2]) > 25


def test_a_poor_models_gate_is_not_left_to_a_range_that_its_few_values_gave():
    """The gate's hidden layer is far below zero for every sample, where its activation passes no gradient."""

    def forward(m, x):
        features = m.body[:4](x)
        hidden = nn.functional.silu(m.squeeze(features.mean((2, 3), keepdim=True)))
        return m.body[4:](features * m.excite(hidden).sigmoid())

    model = Net(forward, body=edge_finder(), squeeze=conv(48, 4, 1), excite=conv(4, 48, 1))
    model.squeeze.bias.data.fill_(-12)
    assert precisions(quantize(model, pictures()).module)["squeeze"] != "static int8"


STEEP = {
    "an exponential": lambda m, x: (3 * m.a(x)).exp(),
    "a softplus that is spelled out": lambda m, x: m.b((1 + (3 * m.a(x)).exp()).log()),
    "the logarithm of a sigmoid": lambda m, x: (2 * m.a(x)).sigmoid().log(),
    "the logarithm of a softmax": lambda m, x: m.b(m.a(x).softmax(-1).log()),
}


@pytest.mark.parametrize("name", STEEP)
def test_what_a_louder_input_takes_far_out_of_range_stays_float32(name):
    model = Net(STEEP[name], a=nn.Linear(32, 32), b=nn.Linear(32, 32))
    result = quantize(model, draws(1, 64, 32, count=10), quantizer=everywhere(torch.float16))
    assert least_sqnr(model, result.to_pte(), [(3 * torch.randn(1, 64, 32),)]) > 25


def test_a_sum_over_a_variable_length_stays_float32():
    def forward(m, x):
        positive = m.a(m.norm(x)).abs() + 1
        return m.b(positive @ (positive.mT @ positive))

    model = OneInputNet(forward, norm=nn.LayerNorm(16), a=nn.Linear(16, 16), b=nn.Linear(16, 16))
    samples = [(torch.randn(1, 8 + index, 16),) for index in range(8)]
    shapes = ({1: torch.export.Dim("length", max=8192)},)
    result = quantize(model, samples, dynamic_shapes=shapes, quantizer=everywhere(torch.float16))
    assert least_sqnr(model, result.to_pte(), [(torch.randn(1, 8192, 16),)]) > 25


@pytest.mark.parametrize("first", [nn.Identity, nn.LayerNorm])
def test_a_model_without_static_layers_gets_float16_only_behind_a_norm(first):
    model = chain(first(32), nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32))
    result = quantize(model, draws(1, 64, 32, count=10))
    assert ("float16" in precisions(result.module).values()) == (first is nn.LayerNorm)
    assert least_sqnr(model, result.to_pte(), [(32768 * torch.randn(1, 64, 32),)]) > 35


def test_a_tensor_with_rare_peaks_is_expected_to_clip():
    """Both sets of heights reach the same extreme, so the ranges and their rounding are the same."""

    def noise(heights):
        peaks = _Peaks()
        for height in heights:
            peaks.add(height * torch.tensor([0.1, -0.4, 1.0]), torch.ones(3), is_map=False)
        return peaks.noise()

    assert noise([8.0] * 16) == 0
    assert noise([1.0] * 14 + [4.0, 8.0]) > 10 * noise(torch.linspace(6, 8, 16).tolist()) > 0
    assert noise([1.0, 8.0]) == 0, "two samples show no tail"
