"""Each name that a user sees is a selector: those of `named_modules()`, of `explain` and of the report."""

import pickle
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import xnnquant
from tests import random_graphs
from tests.kit import (
    DYNAMIC,
    STATIC,
    Net,
    calibrate,
    chain,
    conv,
    deploy,
    everywhere,
    exported,
    images,
    norm,
    precisions,
    tokens,
)
from xnnquant import ConfigError, Recovery, XnnquantWarning
from xnnquant.annotation.planning.decisions import decided_nodes

QUICK_FAMILIES = ["MobileNetV3", "Narrow-BERT"]
ROUNDS = 3  # of the quick run


def pytest_generate_tests(metafunc):
    if "number" in metafunc.fixturenames:
        metafunc.parametrize("number", metafunc.config.getoption("graphs") or range(4))
    if "family" in metafunc.fixturenames:
        from benchmarks.families import FAMILIES

        metafunc.parametrize("family", list(FAMILIES) if metafunc.config.getoption("all_names") else QUICK_FAMILIES)


def plan_without(graph, names, chosen=STATIC):
    quantizer = everywhere(chosen)
    for name in names:
        quantizer.set_module_name(name, None)
    with warnings.catch_warnings():
        warnings.simplefilter("error", XnnquantWarning)  # as of a selector that matches nothing
        return {row.name: row for row in quantizer.explain(graph)}


def covers(selected, row):
    """A name also stands for the steps of its call, and a layer's for its later calls and all below its module."""
    if ".weight_ih" in selected.name:  # a recurrent module's first weight stands for its whole call
        return row.name.startswith(selected.name.partition(".weight_ih")[0])
    endings = [".", "#1."] if selected.weight is None else [".", "#", ":"]
    return row.name == selected.name or row.name.startswith(tuple(selected.name + each for each in endings))


def check_each_name(graph, chosen=STATIC, rounds=None):
    """With fewer `rounds` than names, each round excludes several."""
    before = list(plan_without(graph, [], chosen).values())
    rounds = min(rounds or len(before), len(before))
    for first in range(rounds):
        excluded = before[first::rounds]
        after = plan_without(graph, [row.name for row in excluded], chosen)
        for old in before:
            new = after.get(old.name)
            is_a_step = re.search(r"#\d+\.\d+$", old.name)
            if old in excluded and (new or not is_a_step):
                assert new and new.precision == "float" and new.selector.startswith("name "), old.name
            elif any(covers(each, old) for each in excluded):
                continue  # a call that stays float may not be taken apart
            elif old.weight:
                assert new and (new.precision, new.selector) == (old.precision, old.selector), old.name
            elif new:  # an activation takes the precision of the layer before it
                assert new.selector == old.selector, old.name


def test_on_an_architecture_none_changes_that_layer_and_no_other(family, request):
    from benchmarks.families import FAMILIES, kit, text

    narrow = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64}
    narrow_bert = kit.from_transformers("BertModel", text.SENTENCE, **narrow, vocab_size=kit.VOCABULARY)
    made = narrow_bert() if family == "Narrow-BERT" else FAMILIES[family][1]()
    rounds = None if request.config.getoption("all_names") else ROUNDS
    check_each_name(exported(made.model, made.draws[0]()), rounds=rounds)


def test_on_a_random_graph_none_changes_that_layer_and_no_other(number):
    model, inputs, shapes, _ = random_graphs.build(**random_graphs.draw(number))
    check_each_name(exported(model, inputs, dynamic_shapes=shapes))


class Unit(nn.Module):
    """As a detector's own library leaves it: with a shared activation, and another method as its `forward`."""

    activation = nn.SiLU()

    def __init__(self):
        super().__init__()
        self.conv, self.act = conv(), self.activation
        self.forward = self.fused

    def fused(self, x):
        return self.act(self.conv(x))


def blocks(kind):
    return kind(*[chain(conv(), Unit.activation) for _ in range(4)])


def listed(*modules):
    return nn.ModuleList(modules)


def in_turn(modules, x):
    for module in modules:
        x = module(x)
    return x


def with_two_names(make):
    module = make()
    return Net(lambda m, x: m.last(m.stem(x)), stem=conv(), head=module, last=module)


MISNAMED = {
    "replaced forward": lambda: chain(Unit(), Unit(), chain(Unit())),
    "a child that is named like its parent": lambda: Net(lambda m, x: m.b(m.conv(x)), conv=Unit(), b=Unit()),
    "a conv beside the units": lambda: Net(lambda m, x: m.b(m.a(m.conv(x))), conv=conv(), a=Unit(), b=Unit()),
    "forward is called directly": lambda: Net(lambda m, x: m.b.forward(m.a.forward(x)), a=Unit(), b=Unit()),
    "sliced list": lambda: Net(lambda m, x: in_turn(m.all[1:], m.all[0](x)), all=blocks(listed)),
    "list from its end": lambda: Net(lambda m, x: in_turn(m.all[-2:], in_turn(m.all[:-2], x)), all=blocks(listed)),
    "reversed list": lambda: Net(lambda m, x: in_turn(m.all[::-1], x), all=blocks(listed)),
    "sliced sequence": lambda: Net(lambda m, x: in_turn(m.all[2:], m.all[:2](x)), all=blocks(chain)),
    "sliced units": lambda: Net(lambda m, x: in_turn(m.all[1:], m.all[0](x)), all=listed(Unit(), Unit(), Unit())),
    "two names": lambda: with_two_names(conv),
    "a block with two names": lambda: with_two_names(lambda: chain(conv(), norm(), conv())),
}


def float_layers(flow, model, name):
    quantizer = everywhere(STATIC, strict=True, recovery=Recovery(False, False, False, False, False))
    quantizer.set_module_name(name, None)
    if flow == "own":
        graph = xnnquant.quantize(model, images(), [images()], quantizer=quantizer).module
    else:
        graph = prepare_pt2e(exported(model, images(), strict=flow == "strict export"), quantizer)
    decisions = [decision for _, decision in decided_nodes(graph) if decision.weight]
    return {model.get_submodule(each.name) for each in decisions if each.precision == "float"}


@pytest.mark.parametrize("case", MISNAMED)
def test_each_name_in_named_modules_selects_its_module(case):
    model = MISNAMED[case]().eval()
    for name, module in model.named_modules():
        convs = {each for each in module.modules() if isinstance(each, nn.Conv2d)}
        if name and convs:
            assert float_layers("plugin", model, name) == convs, name
    last = [name for name, module in model.named_modules() if isinstance(module, nn.Conv2d)][-1]
    assert float_layers("own", model, last) == {model.get_submodule(last)}


def test_after_a_strict_export_too():
    model = MISNAMED["replaced forward"]()
    assert float_layers("strict export", model, "1.conv") == {model[1].conv}


def test_modules_without_weights_have_their_real_names():
    layers = listed(conv(), nn.Hardswish(), nn.SiLU(), conv(), Unit(), Unit())
    model = Net(lambda m, x: in_turn(m.all[1:], m.all[0](x)), all=layers)
    rows = plan_without(exported(model, images()), ["all.2:silu", "all.4.act:silu"])
    assert [name for name, row in rows.items() if row.selector != "global"] == ["all.2:silu", "all.4.act:silu"]


def call_the_second(m, x):
    return m.second(x)


def test_the_own_flow_knows_both_names_of_a_module_without_weights_also_after_pickling():
    shared = nn.Hardswish()
    model = chain(conv(), Net(call_the_second, first=shared, second=shared), conv())
    quantizer = everywhere(STATIC).set_module_name("1.first", None)
    prepared = pickle.loads(pickle.dumps(xnnquant.prepare(model, images(), quantizer)))
    prepared(*images())
    assert precisions(xnnquant.convert(prepared).module)["1.second:hardswish"] == "float"


def test_exports_own_paths_still_select():
    model = MISNAMED["replaced forward"]()
    assert float_layers("plugin", model, "conv") == {each for each in model.modules() if isinstance(each, nn.Conv2d)}
    model = MISNAMED["sliced list"]()
    assert float_layers("plugin", model, "all.slice(1, None, None).0") == {model.all[1][0]}


def test_a_tied_weight_does_not_make_two_modules_one():
    table, head = nn.Embedding(16, 16), nn.Linear(16, 16, bias=False)
    head.weight = table.weight
    graph = exported(Net(lambda m, ids: m.head(m.table(ids)), table=table, head=head), (torch.arange(4),))
    assert plan_without(graph, ["table"])["head"].precision == "static int8"


def products():
    def forward(m, x):
        x = m.first(x) * m.scale  # which folds into the conv, unless that is float
        x = m.relu(x * x).relu()
        return m.last(F.silu(m.twice(m.twice(x * x))))

    return Net(forward, first=conv(), scale=torch.rand(4, 1, 1), relu=nn.ReLU(), twice=conv(), last=conv())


def test_an_operator_keeps_its_number_whatever_else_is_selected():
    graph = exported(products(), images())
    assert {"mul#2", "mul#3", "relu:relu", ":relu", "silu", "silu#1.2", "twice#2"} <= plan_without(graph, []).keys()
    check_each_name(graph)
    rows = plan_without(graph, ["first", "mul", "mul#3"])
    assert [rows[name].precision for name in ("mul", "mul#2", "mul#3")] == ["float", "static int8", "float"]
    with pytest.raises(ConfigError, match=r"'mul#4' matches nothing.*mul#"):
        xnnquant.prepare(products(), images(), everywhere(STATIC).set_module_name("mul#4", None))


def test_rows_are_selected_from_a_recipe_and_run(tmp_path):
    quantizer = everywhere(STATIC)
    for name in ("twice#2", "silu#1.2", "mul#3"):
        quantizer.set_module_name(name, None)
    quantizer.save_recipe(tmp_path / "recipe.yaml")
    outcome = deploy("own", products(), images(), xnnquant.XNNPACKQuantizer.from_recipe(tmp_path / "recipe.yaml"))
    found = precisions(outcome.graph)
    assert [found[name] for name in ("twice", "twice#2", "mul#3", "silu#1.2")] == ["static int8", *["float"] * 3]
    assert outcome.sqnr > 25


def test_a_layer_that_only_a_rewrite_makes_is_selected_by_its_row():
    model = Net(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(16, 16))
    rows = plan_without(exported(model, tokens()), ["lstm.weight_hh_l0"], DYNAMIC)
    assert {row.weight: row.precision for row in rows.values() if row.weight} == {
        "lstm.weight_ih_l0": "dynamic int8",
        "lstm.weight_hh_l0": "float",
    }


@pytest.mark.parametrize("strict", [False, True])
def test_smoothing_adds_a_multiply_only_where_explain_has_said_so(strict):
    loud = torch.ones(16).index_fill(0, torch.tensor([3]), 40)
    model = Net(lambda m, x: m.fc(F.gelu(x * m.loud)), loud=loud, fc=nn.Linear(16, 16))
    model.fc.weight.data /= loud
    quantizer = everywhere(STATIC, strict=strict)
    plan = quantizer.explain(exported(model, tokens()))
    prepared = calibrate(prepare_pt2e(exported(model, tokens()), quantizer), *[tokens() for _ in range(16)])
    found = precisions(convert_pt2e(prepared))
    assert ("smoothing" in repr(plan)) == ("fc:smoothing" in found) == (not strict)
    if strict:
        assert found == {row.name: row.precision for row in plan}


def test_the_multiplies_that_smoothing_adds_leave_the_other_names_alone():
    loud = torch.ones(16).index_fill(0, torch.tensor([3]), 40)
    model = Net(lambda m, x: F.linear(F.gelu(x * m.loud), m.weight) * x, loud=loud, weight=torch.randn(16, 16) / loud)
    samples = [tokens() for _ in range(16)]
    found = precisions(xnnquant.quantize(model, samples[0], samples, quantizer=everywhere(DYNAMIC)).module)
    assert [name for name in found if name.startswith(("mul", "smoothing"))] == ["mul", "smoothing", "mul#2"]
    xnnquant.prepare(model, samples[0], everywhere(DYNAMIC).set_module_name("smoothing", None))
