"""The layers in and around a loop are quantized and delegated."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch._higher_order_ops.while_loop import while_loop
from torch.export import Dim
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import xnnquant
from tests.kit import (
    DYNAMIC,
    QAT,
    STATIC,
    OneInputNet,
    chain,
    conv,
    deploy,
    draws,
    everywhere,
    exported,
    layers_outside,
    least_sqnr,
    lower,
    norm,
    plugin_convert,
    precisions,
    program_of,
    sqnr,
)


def around(loop):
    parts = {"stem": nn.Linear(16, 32), "recur": nn.Linear(32, 32), "head": nn.Linear(32, 8)}
    return OneInputNet(lambda m, x: m.head(loop(m.recur, m.stem(x))), **parts)


def scanned(layer, frames):
    def step(state, frame):
        state = (layer(state) + frame).tanh()
        return state, state.clone()

    return scan(step, torch.zeros(1, 32), frames)[1]


def mapped(layer, frames):
    return map_rows(lambda frame: layer(frame).tanh(), frames)


def repeated(layer, frames):
    start = torch.tensor(0), frames
    return while_loop(lambda count, _: count < 3, lambda count, state: (count + 1, layer(state).tanh()), start)[1]


@pytest.mark.parametrize(
    ("flow", "loop", "chosen"), [("plugin", scanned, STATIC), ("own", scanned, DYNAMIC), ("plugin", mapped, STATIC)]
)
def test_a_loop_runs_between_quantized_layers(flow, loop, chosen):
    outcome = deploy(flow, around(loop), (torch.randn(3, 1, 16),), chosen)
    assert outcome.sqnr > 30
    assert not outcome.float_layers
    assert "int8" in precisions(outcome.graph)["recur"]
    assert not layers_outside(outcome.program)


@pytest.mark.slow
def test_a_loop_of_static_convs_keeps_the_guards():
    """A pool between two static layers, a softmax over the width, a dynamic linear on a feature map, and a 4-D max."""

    def forward(m, x):
        def step(state, frame):
            y = m.b(F.max_pool2d(m.a(torch.cat([state, frame], 1)), 3, 1, 1))
            y = (y.softmax(-1) + m.rows(y)).tanh()
            return y, y.max(1).values

        return scan(step, torch.zeros(1, 8, 8, 8), x)

    model = OneInputNet(forward, a=conv(12, 16), b=chain(conv(16, 8), norm(8)), rows=nn.Linear(8, 8))
    samples = [(torch.randn(length, 1, 4, 8, 8),) for length in (5, 3, 8, 2)]
    quantizer = everywhere(STATIC).set_module_name("rows", DYNAMIC)
    program = program_of("own", model, samples, quantizer, ({0: Dim("length", max=8)},))
    assert not layers_outside(program)
    assert least_sqnr(model, program, samples) > 33


@pytest.mark.slow
def test_a_loop_may_hold_a_lookup_a_cell_and_a_branch():
    def forward(m, ids):
        def step(state, token):
            state = m.cell(m.table(token), state)
            return state, torch.cond(token.sum() > 20, lambda y: m.a(y), lambda y: m.b(y), (state,))

        return scan(step, torch.zeros(1, 32), ids, reverse=True)

    heads = {name: nn.Linear(32, 8) for name in "ab"}
    model = OneInputNet(forward, table=nn.Embedding(40, 32), cell=nn.GRUCell(32, 32), **heads)
    samples = [(torch.randperm(40)[:9, None],) for _ in range(4)]
    result = xnnquant.quantize(model, samples[0], samples)
    assert set(result.weights) == {name for name, _ in model.named_parameters() if "weight" in name}
    assert not layers_outside(result.to_pte())
    assert least_sqnr(model, result.to_pte(), samples) > 33


@pytest.mark.slow
def test_a_loop_may_hold_a_batch_norm():
    model = around(scanned)
    model.recur = chain(nn.Unflatten(1, (4, 8)), nn.Conv1d(4, 4, 1), norm(4, nn.BatchNorm1d), nn.Flatten())
    inputs = (torch.randn(6, 1, 16),)
    assert sqnr(model(*inputs), plugin_convert(model, inputs, everywhere(STATIC))(*inputs)) > 30


@pytest.mark.slow
@pytest.mark.parametrize("flow", ["plugin", "own"])
def test_a_loop_may_hold_another(flow):
    model = around(lambda layer, frames: scanned(lambda state: scanned(layer, state[None] * 2)[0], frames))
    assert deploy(flow, model, (torch.randn(6, 1, 16),)).sqnr > 30


def test_a_script_trains_the_layers_around_a_loop():
    model, inputs = around(scanned), (torch.randn(6, 1, 16),)
    prepared = prepare_qat_pt2e(exported(model, inputs), everywhere(QAT))
    prepared(*inputs).sum().backward()
    assert prepared.stem.weight.grad.any()
    assert least_sqnr(model, lower(convert_pt2e(prepared), inputs), [inputs]) > 30


def test_a_loop_that_executorch_lacks_is_refused():
    model, samples = around(repeated), draws(6, 1, 16, count=4)
    with pytest.raises(xnnquant.ModelError, match=r"while_loop.*as a scan"):
        xnnquant.quantize(model, samples[0], samples)
