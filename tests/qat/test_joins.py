"""In QAT without calibration, a `cat` must not give its coarse scale to a much smaller operand."""

import copy

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import disable_observer, move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import xnnquant
from tests.kit import (
    QAT,
    STATIC,
    Net,
    assert_same_state,
    calibrate,
    conv,
    draws,
    everywhere,
    exported,
    judge,
    lower,
    precisions,
    sqnr,
)
from tests.qat.test_forms import stored

FLOWS = "own", "plugin"


def with_a_skip(m, x):
    small = m.small(x)
    return m.joined(torch.cat([small, m.large(x)], 1)), m.other(small)


def with_a_moved_skip(m, x):
    small = m.small(x)
    return m.joined(torch.cat([small.mT, m.large(x)], 1).mT), m.other(small)


def with_a_stack(m, x):
    small = m.small(x)
    return m.joined(torch.stack([small, m.large(x)], 1).flatten(1, 2)), m.other(small)


def with_its_input(m, x):
    return m.joined(torch.cat([x, m.large(x)], 1)), m.other(x)


def with_two_cats(m, x):
    small, large = m.small(x), m.large(x)
    first = torch.cat([small, large], 1)
    return m.joined(first), m.joined(torch.cat([first, large], 1)[:, 2:]), m.other(small)


def returning_the_cat(m, x):
    return (torch.cat([m.small(x), m.large(x)], 1).flatten(2),)


def with_no_other_reader(m, x):
    return (m.joined(torch.cat([m.small(x), m.large(x)], 1)),)


def lopsided(forward=with_a_skip, factor=1000):
    layers = {name: conv(2, 2, 1, bias=False) for name in ("small", "large", "other")}
    nn.init.eye_(layers["small"].weight.data.view(2, 2))
    layers["large"].weight.data = layers["small"].weight.data.flip(0) * factor
    return Net(forward, **layers, joined=conv(4, 2, 1))


def prepare(flow, model, inputs, quantizer=None):
    if flow == "own":
        return xnnquant.prepare_qat(model, inputs, everywhere(STATIC)).train()
    return xnnquant.prepare_qat_pt2e(exported(copy.deepcopy(model), inputs), quantizer or everywhere(QAT))


def answers(flow, prepared, inputs):
    """In eval mode: those of the prepared model, and the graph that it converts to."""
    prepared.eval() if flow == "own" else move_exported_model_to_eval(prepared)
    with torch.no_grad():
        simulated = prepared(*inputs)
    return simulated, xnnquant.convert(prepared).module if flow == "own" else convert_pt2e(prepared)


def cats_of(graph):
    return {precision for name, precision in precisions(graph).items() if "cat" in name or "stack" in name}


@pytest.mark.slow
@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize(
    "forward", [with_a_skip, with_a_moved_skip, with_a_stack, with_its_input, with_two_cats, returning_the_cat]
)
def test_a_small_operand_keeps_its_own_scale(flow, forward):
    model, (inputs,) = lopsided(forward), draws(2, 2, 4, 4, count=1)
    simulated, graph = answers(flow, calibrate(prepare(flow, model, inputs), inputs), inputs)
    deployed = graph(*inputs)
    assert sqnr(model(*inputs)[-1][:, :2], deployed[-1][:, :2]) > 30
    assert min(map(sqnr, simulated, deployed)) > 50
    assert judge(graph, lower(graph, inputs), model, inputs).sqnr > 30


@pytest.mark.filterwarnings("ignore:The quantized output is poor")
@pytest.mark.parametrize("flow", FLOWS)
def test_training_sees_what_the_cat_rounds_away(flow):
    """Otherwise the next layer could learn to read values that the program has lost."""
    model, (inputs,) = lopsided(), draws(2, 2, 4, 4, count=1)
    model.joined.weight.data[:, 2:] = 0
    simulated, graph = answers(flow, calibrate(prepare(flow, model, inputs), inputs), inputs)
    assert sqnr(model(*inputs)[0], simulated[0]) < 10
    assert sqnr(simulated[0], graph(*inputs)[0]) > 50


def test_a_call_of_the_next_layer_alone_rounds_as_the_cat_does():
    model, (inputs,) = lopsided(), draws(2, 2, 4, 4, count=1)
    prepared = calibrate(prepare("own", model, inputs), inputs).eval().apply(disable_observer)
    joined = torch.cat([model.small(*inputs), model.large(*inputs)], 1)
    assert sqnr(model.joined(joined), prepared.joined(joined)) > 30


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize(("forward", "factor"), [(with_a_skip, 4), (with_no_other_reader, 1000)])
def test_a_cat_stays_int8_where_float_would_gain_nothing(flow, forward, factor):
    model, (inputs,) = lopsided(forward, factor), draws(2, 2, 4, 4, count=1)
    simulated, graph = answers(flow, calibrate(prepare(flow, model, inputs), inputs), inputs)
    assert cats_of(graph) == {"static int8"}
    assert min(map(sqnr, simulated, graph(*inputs))) > 50


@pytest.mark.parametrize("trained", ["small", "large", "cat"])
def test_only_one_operator_may_train(trained):
    model, (inputs,) = lopsided(), draws(2, 2, 4, 4, count=1)
    quantizer = everywhere(STATIC)
    if trained == "cat":
        quantizer.set_operator_type(torch.ops.aten.cat.default, QAT)
    else:
        quantizer.set_module_name(trained, QAT)
    prepared = prepare("plugin", model, inputs, quantizer)
    _, graph = answers("plugin", calibrate(prepared, inputs), inputs)
    assert min(map(sqnr, model(*inputs), graph(*inputs))) > 30


@pytest.mark.parametrize(
    ("flow", "name", "cat"),
    [
        ("own", "checkpoint-v11-with-a-cat", "static int8"),
        ("own", "checkpoint-v13", "float"),
        ("plugin", "plugin-qat-with-one-scale", "static int8"),
        ("plugin", "plugin-qat-with-two-scales", "float"),
    ],
)
def test_a_checkpoint_shares_its_scales_as_it_was_trained_to(flow, name, cat):
    saved, inputs, deployed = stored(name)
    prepared = prepare(flow, lopsided(factor=16), inputs)
    fresh = copy.deepcopy(prepared.state_dict())
    for state in (saved, fresh, saved):
        prepared.load_state_dict(state)
        assert_same_state(prepared, state)
    simulated, graph = answers(flow, prepared, inputs)
    assert cats_of(graph) == {cat}
    torch.testing.assert_close(graph(*inputs)[1], deployed)
    torch.testing.assert_close(simulated[1], deployed)
