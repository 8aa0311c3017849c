"""No two layers may meet in the weight cache, which every program here is loaded with."""

import copy

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

import xnnquant
from tests.kit import (
    DYNAMIC,
    FOUR_BIT,
    GROUPED,
    PER_TENSOR,
    STATIC,
    STATIC_FOUR_BIT,
    TARGETS,
    Net,
    calibrate,
    chain,
    conv,
    deploy,
    everywhere,
    exported,
    images,
    least_sqnr,
    lower,
    mlp,
    plugin_convert,
    program_of,
    sqnr,
    tokens,
)
from xnnquant.annotation.conversion import convert_fake_quants
from xnnquant.annotation.conversion.weights import read_weights
from xnnquant.config.recovery import PLAIN_ROUNDING
from xnnquant.graph.attributes import copy_graph
from xnnquant.runtime.loading import LoadedMethod
from xnnquant.runtime.stack import executorch_at_least
from xnnquant.runtime.targets import Call

pytestmark = pytest.mark.skipif(not executorch_at_least("1.6"), reason="Python cannot switch the cache on")


def scaled(layer, factor=4):
    other = copy.deepcopy(layer)
    for parameter in other.parameters():
        parameter.data *= factor
    return other


def tied(layer):
    other = copy.deepcopy(layer, {id(layer.weight): layer.weight})
    nn.init.normal_(other.bias)
    return other


def pair(first, relative, inputs):
    return Net(lambda m, x: (m.a(x), m.b(x.flip(-1) * 0.5)), a=first, b=relative(first)), inputs


def two_strides():
    def forward(m, x):
        return m.a(x), *(F.conv_transpose2d(x, m.w, stride=stride) for stride in (2, 3))

    return Net(forward, a=conv(), w=nn.Parameter(torch.randn(4, 4, 3, 3))), images()


def same(layer):
    return layer


def pools():
    return chain(conv(), nn.ReLU(), nn.AvgPool2d(2), conv(), nn.AvgPool2d(2), conv()), images(size=16)


MEETINGS = {
    "two pools": (pools, STATIC, 28),
    "a conv without a bias, twice": (lambda: pair(conv(bias=False), same, images()), PER_TENSOR, 33),
    "a transposed conv, twice": (lambda: pair(nn.ConvTranspose2d(4, 1, 2, 2, bias=False), same, images()), STATIC, 33),
    "a static 4-bit linear, twice": (lambda: pair(nn.Linear(16, 8, False), same, tokens()), STATIC_FOUR_BIT, 18),
    "scaled static linears": (lambda: pair(nn.Linear(16, 8, False), scaled, tokens()), STATIC, 33),
    "scaled dynamic linears": (lambda: pair(nn.Linear(16, 8), scaled, tokens()), DYNAMIC, 40),
    "scaled dynamic convs": (lambda: pair(conv(), scaled, images()), DYNAMIC, 36),
    "scaled groups": (lambda: pair(nn.Linear(64, 8), scaled, tokens(64)), GROUPED, 18),
    "tied dynamic linears": (lambda: pair(nn.Linear(16, 8), tied, tokens()), DYNAMIC, 40),
    "tied dynamic convs": (lambda: pair(conv(), tied, images()), DYNAMIC, 36),
    "tied 4-bit linears": (lambda: pair(nn.Linear(16, 8), tied, tokens()), FOUR_BIT, 18),
    "one float weight at two strides": (
        two_strides,
        everywhere(STATIC).set_operator_type(torch.ops.aten.conv_transpose2d, None),
        33,
    ),
}


@pytest.mark.parametrize("name", MEETINGS)
def test_layers_with_equal_integers_keep_their_own_scales_and_biases(name):
    make, chosen, least = MEETINGS[name]
    model, inputs = make()
    assert least_sqnr(model, program_of("plugin", model, [inputs], chosen), [inputs]) > least


@pytest.mark.parametrize(("relative", "chosen"), [(tied, DYNAMIC), (tied, STATIC), (same, STATIC)])
def test_a_shared_weight_is_stored_once(relative, chosen):
    model, inputs = pair(nn.Linear(256, 256, bias=relative is tied), relative, tokens(256))
    result = xnnquant.quantize(model, inputs, [inputs], quantizer=everywhere(chosen))
    assert len(result.to_pte()) < 1.2 * 256 * 256
    assert least_sqnr(model, result.to_pte(), [inputs]) > 33
    assert min(row.own_sqnr for row in result.report.layers if row.own_sqnr) > 33


@pytest.mark.parametrize("chosen", [STATIC, DYNAMIC, FOUR_BIT])
@pytest.mark.parametrize(("width", "outputs", "most"), [(128, 64, 0.02), (512, 1, 0.1), (32, 4, 0.1)])
def test_a_signature_costs_next_to_no_accuracy(chosen, width, outputs, most):
    model, inputs = chain(nn.Linear(width, outputs)), (torch.randn(4096, width),)
    prepared = calibrate(prepare_pt2e(exported(model, inputs), everywhere(chosen)), inputs)
    found = []
    for is_signed in (False, True):
        convert_fake_quants(graph := copy_graph(prepared), user_lowers=is_signed)
        graph.recompile()
        found.append(sqnr(model(*inputs), graph(*inputs)))
    assert abs(found[0] - found[1]) < most


@pytest.mark.parametrize(
    ("make", "relative", "chosen"),
    [(lambda: nn.Linear(16, 8, bias=False), scaled, STATIC), (lambda: nn.Linear(16, 8), tied, DYNAMIC)],
)
def test_methods_that_a_script_converts_one_by_one_do_not_meet(make, relative, chosen):
    first = chain(make())
    models, inputs = {"a": first, "b": chain(relative(first[0]))}, {"a": tokens(), "b": (tokens()[0] * 3,)}
    methods = {
        name: torch.export.export(plugin_convert(model, inputs[name], everywhere(chosen)), inputs[name])
        for name, model in models.items()
    }
    program = bytes(to_edge_transform_and_lower(methods, partitioner=[XnnpackPartitioner()]).to_executorch().buffer)
    for target in TARGETS:
        results = target.run(program, [Call(name, list(inputs[name])) for name in models])
        for (name, model), (actual,) in zip(models.items(), results, strict=True):
            assert sqnr(model(*inputs[name]), actual) > 33


def shifted(layer):
    other = copy.deepcopy(layer)
    other.bias.data += 0.5
    return other


def integers_and_bias(model, inputs, chosen, **options):
    """What the cache finds a model's only layer by."""
    converted = plugin_convert(model, inputs, everywhere(chosen), **options)
    (weight,) = read_weights(converted).values()
    return weight.data.numpy().tobytes(), *(bias.numpy().tobytes() for bias in weight.biases)


FINE_TUNES = {
    "a dynamic bias": (lambda: nn.Linear(32, 4), shifted, tokens, DYNAMIC, 38),
    "a wide dynamic layer's bias": (lambda: nn.Linear(32, 256), shifted, tokens, DYNAMIC, 38),
    "the scales of groups": (lambda: nn.Linear(32, 8), scaled, tokens, GROUPED, 18),
    "a dynamic conv's scales": (lambda: conv(32), scaled, lambda width: images(2, width), DYNAMIC, 36),
    "static scales": (lambda: conv(32, bias=False), scaled, lambda width: images(2, width), STATIC, 33),
    "the static scales of one channel": (lambda: nn.Linear(32, 1, False), scaled, tokens, PER_TENSOR, 33),
}


@pytest.mark.parametrize("name", FINE_TUNES)
def test_fine_tunes_that_a_script_lowers_are_right_in_one_app(name):
    make, relative, draw, chosen, least = FINE_TUNES[name]
    first, inputs = chain(make()), draw(32)
    models = [first, chain(relative(first[0]))]
    methods = [LoadedMethod(program_of("plugin", model, [inputs], chosen)) for model in models]
    for model, method in zip(models, methods, strict=True):
        assert sqnr(model(*inputs), method(list(inputs))[0]) > least


@pytest.mark.parametrize("chosen", [STATIC, FOUR_BIT])
def test_a_graph_does_not_depend_on_what_else_the_process_holds(chosen):
    model, inputs = chain(nn.Linear(16, 8, bias=False)), tokens()
    alone = integers_and_bias(model, inputs, chosen)
    held = plugin_convert(scaled(model), inputs, everywhere(chosen))
    assert integers_and_bias(model, inputs, chosen) == alone
    assert held.state_dict()


@pytest.mark.parametrize(("outputs", "chosen"), [(1, STATIC), (1, DYNAMIC), (4, STATIC_FOUR_BIT), (4, FOUR_BIT)])
def test_each_of_many_fine_tunes_has_its_own_key(outputs, chosen):
    model, inputs = chain(nn.Linear(256, outputs, bias=False)), tokens(256)
    assert len({integers_and_bias(scaled(model, 2.0**power), inputs, chosen) for power in range(-6, 6)}) == 12


@pytest.mark.parametrize("chosen", [DYNAMIC, FOUR_BIT, GROUPED])
def test_a_small_dynamic_linear_keeps_its_result_at_any_size(chosen):
    model, inputs, shapes = mlp(32, 16, 4), tokens(32), ({1: torch.export.Dim("length", max=9)},)
    unsigned = xnnquant.quantize(model, inputs, quantizer=everywhere(chosen), recovery=PLAIN_ROUNDING).module
    outcome = deploy("plugin", model, inputs, everywhere(chosen, recovery=PLAIN_ROUNDING), shapes)
    assert outcome.is_one_delegate and sqnr(unsigned(*inputs), outcome.graph(*inputs)) > 100
    assert least_sqnr(outcome.graph, outcome.program, [inputs, (torch.randn(2, 9, 32),)]) > 40


TINY = {
    "one weight": (lambda: nn.Conv2d(1, 1, 1, bias=False), (2, 1, 6, 6), STATIC),
    "an activation": (lambda: chain(nn.Conv2d(3, 2, 1, bias=False), nn.ReLU()), (2, 3, 6, 6), PER_TENSOR),
    "depthwise": (lambda: nn.Conv2d(2, 2, 3, groups=2, bias=False), (2, 2, 6, 6), STATIC),
    "padded unevenly": (
        lambda: chain(nn.ZeroPad2d((1, 0, 0, 1)), nn.Conv2d(1, 1, 2, bias=False)),
        (2, 1, 6, 6),
        STATIC,
    ),
    "transposed": (lambda: nn.ConvTranspose2d(2, 1, 2, 2, bias=False), (2, 2, 6, 6), STATIC),
    "transposed groups": (lambda: nn.ConvTranspose2d(2, 2, 2, 2, groups=2, bias=False), (2, 2, 6, 6), PER_TENSOR),
    "1-D": (lambda: nn.Conv1d(2, 1, 2, padding="same", bias=False), (2, 2, 12), STATIC),
    "a static linear": (lambda: nn.Linear(2, 1, bias=False), (16, 2), STATIC),
    "a 4-bit linear": (lambda: nn.Linear(2, 1, bias=False), (16, 2), STATIC_FOUR_BIT),
    "dynamic": (lambda: nn.Conv2d(2, 1, 1, bias=False), (2, 2, 6, 6), DYNAMIC),
    "dynamic groups": (lambda: nn.Conv2d(4, 2, 1, groups=2, bias=False), (2, 4, 6, 6), DYNAMIC),
    "dynamic and transposed": (lambda: nn.ConvTranspose2d(2, 1, 2, 2, bias=False), (2, 2, 6, 6), DYNAMIC),
}
SHAPES = pytest.mark.parametrize("shapes", [None, ({0: torch.export.Dim("batch", max=16)},)], ids=["fixed", "variable"])


@pytest.mark.parametrize("name", TINY)
@SHAPES
def test_spare_channels_change_no_result(name, shapes):
    make, sizes, chosen = TINY[name]
    model, inputs = chain(make()), (torch.randn(sizes),)
    quantizer = everywhere(chosen, recovery=PLAIN_ROUNDING)
    unsigned = xnnquant.quantize(model, inputs, [inputs], quantizer=quantizer).module
    outcome = deploy("plugin", model, inputs, quantizer, shapes)
    assert sqnr(unsigned(*inputs), outcome.graph(*inputs)) > 100
    assert least_sqnr(unsigned, outcome.program, [inputs]) > 33
    assert outcome.is_one_delegate, outcome.summary


@pytest.mark.parametrize("name", ["one weight", "dynamic"])
@SHAPES
def test_each_of_many_fine_tunes_of_a_tiny_conv_has_its_own_key(name, shapes):
    make, sizes, chosen = TINY[name]
    model, inputs = chain(make()), (torch.randn(sizes),)
    variants = [scaled(model, 2.0**power) for power in range(-6, 6)]
    assert len({integers_and_bias(each, inputs, chosen, dynamic_shapes=shapes) for each in variants}) == len(variants)


@pytest.mark.parametrize("name", ["one weight", "dynamic"])
def test_fine_tunes_of_a_tiny_conv_are_right_in_one_app(name):
    make, sizes, chosen = TINY[name]
    model, inputs = chain(make()), (torch.randn(sizes),)
    variants = [scaled(model, 2.0**power) for power in range(4)]
    methods = [LoadedMethod(program_of("plugin", each, [inputs], chosen)) for each in variants]
    for variant, method in zip(variants, methods, strict=True):
        assert sqnr(variant(*inputs), method(list(inputs))[0]) > 33


def test_many_layers_of_one_weight_get_a_key_each():
    layers = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(6))
    for count, layer in enumerate(layers):
        nn.init.constant_(layer.weight, count + 1)
    model, inputs = Net(lambda m, x: [layer(x) for layer in m.layers], layers=layers), tokens(1)
    converted = xnnquant.quantize(model, inputs, quantizer=everywhere(DYNAMIC)).module
    assert least_sqnr(model, lower(converted, inputs), [inputs]) > 25


@pytest.mark.parametrize("chosen", [STATIC, DYNAMIC])
def test_the_own_flows_programs_are_safe_beside_any_other(chosen):
    first, inputs = chain(nn.Linear(16, 8, bias=False)), tokens()
    models, samples = [first, scaled(first), scaled(first, 16)], [inputs, (inputs[0] * 2 + 1,), (inputs[0] * 3 - 1,)]
    results = [
        xnnquant.quantize(model, sample, [sample], quantizer=everywhere(chosen), recovery=PLAIN_ROUNDING)
        for model, sample in zip(models, samples, strict=True)
    ]
    assert len({str(result.weights["0.weight"].data) for result in results}) == 1
    programs = [lower(results[0].module, inputs), results[1].to_pte(), results[2].to_pte()]
    for model, sample, method in zip(models, samples, [*map(LoadedMethod, programs)], strict=True):
        assert sqnr(model(*sample), method(list(sample))[0]) > 33


@pytest.mark.parametrize("width", [1, 5])
@torch.no_grad()
def test_a_tiny_dynamic_layer_keeps_its_result_beside_one_with_the_same_integers(width):
    model, inputs = pair(nn.Linear(width, width), scaled, (torch.randn(3, width),))
    alone = Net(lambda m, x: m.b(x.flip(-1) * 0.5), b=model.b)
    both, one = (xnnquant.quantize(each.eval(), inputs, quantizer=everywhere(DYNAMIC)) for each in (model, alone))
    for target in TARGETS:
        [[_, beside]], [[expected]] = (
            target.run(each.to_pte(), [Call("forward", list(inputs))]) for each in (both, one)
        )
        torch.testing.assert_close(beside, expected)
