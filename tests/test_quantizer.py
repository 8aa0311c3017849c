"""The drop-in quantizer: its selectors, its configs, and its manners beside other quantizers."""

import dataclasses
import inspect
import re

import pytest
import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as stock
from torch import nn
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
from torchao.quantization.pt2e.quantizer import ComposableQuantizer, QuantizationSpec

import xnnquant
from tests.kit import (
    DYNAMIC,
    FOUR_BIT,
    GROUPED,
    PER_TENSOR,
    STATIC,
    Net,
    calibrate,
    chain,
    config,
    conv,
    deploy,
    everywhere,
    exported,
    images,
    judge,
    lower,
    mlp,
    tokens,
)
from xnnquant import ConfigError, XNNPACKQuantizer, XnnquantWarning

aten = torch.ops.aten
S, D, F = "static int8", "dynamic int8", "float"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 16)

    def forward(self, x):
        return self.fc(x).relu()


def blocks():
    return Net(lambda m, x: m.head(m.blocks(x)), blocks=chain(Block(), Block()), head=nn.Linear(16, 8))


def plan(quantizer, model=None, inputs=None):
    return [d.precision for d in quantizer.explain(exported(model or blocks(), inputs or tokens())) if d.weight]


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        (lambda q: q, [F, F, F]),
        (lambda q: q.set_global(STATIC).set_operator_type(aten.linear, DYNAMIC), [D, D, D]),
        (lambda q: q.set_global(STATIC).set_operator_type(aten.linear.default, None), [F, F, F]),
        (lambda q: q.set_module_type(Block, STATIC).set_operator_type(aten.linear, DYNAMIC), [S, S, D]),
        (lambda q: q.set_module_type(Block, None).set_module_type(nn.Linear, DYNAMIC), [D, D, D]),
        (lambda q: q.set_module_type(nn.Linear, DYNAMIC).set_module_name("blocks", STATIC), [S, S, D]),
        (lambda q: q.set_module_name("blocks.1", DYNAMIC).set_module_name("blocks", STATIC), [S, D, F]),
        (lambda q: q.set_module_name("head", STATIC).set_module_name("head", DYNAMIC), [F, F, D]),
        (lambda q: q.set_module_name("blocks.*", STATIC).set_module_name("blocks.0", None), [F, S, F]),
        (lambda q: q.set_module_name("*.fc", STATIC).set_module_name("*.1.*", None), [S, F, F]),
        (lambda q: q.set_module_name("*.1.*", None).set_module_name("*.fc", STATIC), [S, S, F]),
        (lambda q: q.set_module_name(re.compile(r"blocks\.[1-9]|hea"), DYNAMIC), [F, D, F]),
        (lambda q: q.set_module_name("", STATIC).set_filter_function(lambda n: n.name != "linear_1"), [S, F, S]),
    ],
)
def test_precedence(select, expected):
    assert plan(select(XNNPACKQuantizer())) == expected


def test_warns_where_stock_would_let_the_first_selector_win():
    with pytest.warns(XnnquantWarning, match="'blocks.1' wins over name 'blocks'"):
        assert plan(XNNPACKQuantizer().set_module_name("blocks", STATIC).set_module_name("blocks.1", DYNAMIC)) == [
            S,
            D,
            F,
        ]


def test_a_weights_path_selects_its_layer():
    model = Net(lambda m, x: m.attn(x, x, x, need_weights=False)[0], attn=nn.MultiheadAttention(16, 2))
    assert plan(everywhere(DYNAMIC).set_module_name("attn.out_proj", None), model) == [D, F]


def test_a_tied_weight_does_not_select_its_other_layer():
    model = Net(lambda m, x: m.b(m.a(x)), a=nn.Linear(16, 16), b=nn.Linear(16, 16))
    model.b.weight = model.a.weight
    assert plan(everywhere(DYNAMIC).set_module_name("a", None), model) == [F, D]
    assert plan(everywhere(DYNAMIC).set_module_name("b", None), model) == [D, F]


def test_a_filter_and_an_operator_type_see_the_exported_node():
    model, seen = Net(lambda m, x: (x @ m.w).relu_() @ m.w, w=nn.Parameter(torch.randn(16, 16))), []
    quantizer = XNNPACKQuantizer().set_operator_type(aten.matmul, DYNAMIC)
    assert plan(quantizer.set_filter_function(lambda n: seen.append(n.name) or n.name != "matmul"), model) == [F, D]
    assert seen == ["matmul", "relu_", "matmul_1"]


@pytest.mark.parametrize(
    ("select", "hint"),
    [
        (lambda q: q.set_module_name("blokcs.1", None), "modules are 'blocks.1'"),
        (lambda q: q.set_module_type(nn.LazyLinear, None), "types are 'Linear'"),
        (lambda q: q.set_operator_type(aten.relu6, None), "operators are 'relu'"),
    ],
)
def test_a_selector_that_matches_nothing(select, hint):
    with pytest.warns(XnnquantWarning, match=hint):
        prepare_pt2e(exported(blocks(), tokens()), select(everywhere(STATIC)))
    with pytest.raises(ConfigError, match=hint):
        xnnquant.prepare(blocks(), tokens(), select(everywhere(STATIC)))


def changed(part, **changes):
    return dataclasses.replace(STATIC, **{part: dataclasses.replace(getattr(STATIC, part), **changes)})


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: changed("input_activation", dtype=torch.uint8, quant_min=0, quant_max=255), "uint8"),
        (lambda: changed("output_activation", dtype=torch.int16), "int16"),
        (lambda: changed("weight", qscheme=torch.per_channel_affine), "asymmetric"),
        (lambda: dataclasses.replace(STATIC, input_activation=None), "both its input and its weight"),
        (lambda: config(act_qmin=0, act_qmax=255), "-128..127"),
        (lambda: config(group_size=48), "multiple of 32"),
        (lambda: config(group_size=32, weight_qmin=-7, weight_qmax=7), "4-bit"),
        (lambda: config(observer="precentile"), "'percentile'"),
        (lambda: config(power_of_two="up"), "'nearest'"),
        (lambda: config, "Call get_symmetric"),
    ],
)
def test_configs_that_cannot_run_are_refused(make, reason):
    with pytest.raises(ConfigError, match=reason):
        everywhere(make())


def test_a_narrowed_activation_range_warns_and_runs():
    with pytest.warns(XnnquantWarning, match="does not clamp"):
        quantizer = everywhere(config(act_qmin=-64, act_qmax=63))
    assert deploy("own", mlp(16, 16, 8), tokens(), quantizer).sqnr > 25


@pytest.mark.parametrize(
    ("layer", "inputs", "chosen", "precision", "reason"),
    [
        (nn.Linear(16, 8), tokens(), config(is_dynamic=True), D, "per-channel weights"),
        (nn.Linear(16, 8), tokens(), GROUPED, D, "does not divide the width 16"),
        (
            nn.Linear(192, 8),
            tokens(192),
            config(True, is_dynamic=True, weight_qmin=-8, weight_qmax=7, group_size=128),
            "dynamic int4, groups of 96",
            "does not divide the width 192",
        ),
        (nn.ConvTranspose2d(4, 4, 2, groups=2), images(), STATIC, "static int8, per tensor", "grouped transposed"),
        (conv(), images(), config(True, weight_qmin=-8, weight_qmax=7), S, "only for linears"),
        (conv(groups=4), images(), FOUR_BIT, F, "depthwise"),
    ],
)
def test_fallbacks_are_recorded_and_strict_refuses_them(layer, inputs, chosen, precision, reason):
    (decision,) = everywhere(chosen).explain(exported(chain(layer), inputs))
    assert decision.precision == precision
    assert reason in decision.reason
    with pytest.raises(ConfigError, match=reason):
        prepare_pt2e(exported(chain(layer), inputs), everywhere(chosen, strict=True))


def test_explain_prints_a_table_and_changes_nothing():
    graph = exported(blocks(), tokens())
    before = graph.code, [set(node.meta) for node in graph.graph.nodes]
    table = str(everywhere(STATIC).set_module_name("head", None).explain(graph))
    assert re.search(r"head +linear +float +name 'head' +excluded by its selector", table)
    assert before == (graph.code, [set(node.meta) for node in graph.graph.nodes])


def test_has_stocks_interface():
    def parameters(function):
        return [
            (p.name, p.default) for p in inspect.signature(function).parameters.values() if p.kind != p.KEYWORD_ONLY
        ]

    assert parameters(config) == parameters(stock.get_symmetric_quantization_config)
    for name, method in inspect.getmembers(stock.XNNPACKQuantizer, inspect.isroutine):
        if not name.startswith("_"):
            assert parameters(getattr(XNNPACKQuantizer, name)) == parameters(method), name
    assert vars(stock.XNNPACKQuantizer()).items() <= vars(XNNPACKQuantizer()).items()
    assert config(True) in XNNPACKQuantizer.get_supported_quantization_configs()
    assert [nn.Conv2d, nn.ReLU] in XNNPACKQuantizer.get_supported_operator_for_quantization_config(STATIC)
    assert [torch.add] not in dict(XNNPACKQuantizer.get_supported_operators())[DYNAMIC]


@pytest.mark.parametrize("options", [{}, {"is_per_channel": True}, {"is_dynamic": True}])
def test_stocks_configs_work_and_lose_their_floor_on_the_scale(options):
    model = mlp(16, 16)
    model[0].weight.data *= 1e-4
    model[0].bias.data *= 1e-4
    assert deploy("plugin", model, tokens(), stock.get_symmetric_quantization_config(**options)).sqnr > 30


def test_observers_of_a_config_built_by_hand_are_used():
    class Doubling(pt2e.PerChannelMinMaxObserver):
        def calculate_qparams(self):
            scale, zero_point = super().calculate_qparams()
            return 2 * scale, zero_point

    activations = QuantizationSpec(torch.int8, pt2e.MinMaxObserver, qscheme=torch.per_tensor_affine)
    weights = QuantizationSpec(torch.int8, Doubling, -127, 127, torch.per_channel_symmetric, 0)
    quantizer = everywhere(xnnquant.QuantizationConfig(activations, activations, weights, None))
    result = xnnquant.quantize(mlp(16, 8), (inputs := tokens()), [inputs], quantizer=quantizer)
    assert result.weights["0.weight"].data.abs().max() in (63, 64)


@pytest.mark.parametrize("other", [stock.XNNPACKQuantizer, XNNPACKQuantizer])
def test_composes_and_respects_earlier_annotations(other):
    model = Net(lambda m, x: m.b(m.a(x).transpose(1, 2)) + 1, a=nn.Linear(16, 16), b=nn.Linear(6, 8))
    composed = ComposableQuantizer([other().set_module_name("a", PER_TENSOR), everywhere(STATIC)])
    outcome = deploy("plugin", model, tokens(), composed)
    assert outcome.sqnr > 28
    assert outcome.is_one_delegate
    assert sum("dequantize_per_channel" in str(node.target) for node in outcome.graph.graph.nodes) == 1


@pytest.mark.parametrize("order", [1, -1])
def test_composes_with_stock_where_that_finds_operators_by_module(order):
    model = chain(conv(), nn.AdaptiveAvgPool2d(2), conv(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 8))
    ours = XNNPACKQuantizer().set_module_type(nn.Linear, DYNAMIC)
    parts = [ours, stock.XNNPACKQuantizer().set_global(stock.get_symmetric_quantization_config(True))]
    assert deploy("plugin", model, images(), ComposableQuantizer(parts[::order])).sqnr > 28


def test_the_prepared_graph_shows_each_weights_scales():
    prepared = calibrate(prepare_pt2e(exported(model := mlp(16, 8), tokens()), everywhere(STATIC)), tokens())
    scales = [module.calculate_qparams()[0] for module in prepared.modules() if hasattr(module, "calculate_qparams")]
    torch.testing.assert_close(max(scales, key=len), model[0].weight.abs().amax(1) / 127)


def test_respects_annotations_made_before_its_rewrites():
    model, inputs = Net(lambda m, x: m.b(m.a(x) * m.k), a=mlp(16, 16), b=mlp(16, 8), k=torch.rand(16)), tokens()
    graph = (
        stock.XNNPACKQuantizer()
        .set_module_name("a", stock.get_symmetric_quantization_config())
        .annotate(exported(model, inputs))
    )
    (node,) = graph.graph.find_nodes(op="call_function", target=aten.linear.default)[:1]
    annotation = node.meta["quantization_annotation"]
    prepared = calibrate(prepare_pt2e(graph, everywhere(STATIC)), inputs)
    assert node.meta["quantization_annotation"] is annotation
    converted = pt2e.quantize_pt2e.convert_pt2e(prepared)
    assert judge(converted, lower(converted, inputs), model, inputs).sqnr > 28


def test_one_quantizer_serves_several_graphs():
    quantizer = everywhere(STATIC)
    assert deploy("plugin", mlp(16, 8), tokens(), quantizer).sqnr > 30
    assert deploy("plugin", chain(conv()), images(), quantizer).sqnr > 30
