"""The batch norms that torchao's `prepare_pt2e` folds before it calls a quantizer."""

import pytest
import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer as StockQuantizer
from torch import nn
from torch.utils._pytree import tree_leaves
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import xnnquant
from tests.kit import QAT, STATIC, Net, calibrate, conv, everywhere, exported, images, least_sqnr, lower, norm, sqnr

SHOWN = {
    "a reader before the norm": lambda m, x: (y := m.a(x)).relu() + m.p(y),
    "a reader after the norm's": lambda m, x: m.p(y := m.a(x)).relu() + y,
    "a pre-activation block": lambda m, x: m.bare(m.p(y := m.a(x)).relu()) + y,
    "one with a conv as its shortcut": lambda m, x: m.p(y := m.a(x)).relu() + m.bare(y),
    "a weight with two norms": lambda m, x: m.p(m.a(x)) + m.q(m.a(x * 2)),
    "a weight with and without a norm": lambda m, x: m.a(x.flip(2)) + m.p(m.a(x)),
    "one block without a bias, twice": lambda m, x: m.p(m.bare(m.p(m.bare(x)).relu())),
    "two norms in a row": lambda m, x: m.q(m.p(m.a(x))),
    "two norms in a row, with a reader between": lambda m, x: (y := m.p(m.a(x))).relu() + m.q(y),
    "two norms in a row, which are both returned": lambda m, x: (y := m.p(m.a(x)), m.q(y)),
    "a linear's weight": lambda m, x: m.flat(m.fc(x.mean((2, 3)))) + m.fc(x.amax((2, 3))),
}
UNSEEN = {
    "a reader beside the norm's": lambda m, x: m.p(y := m.a(x)) + y,
    "two norms beside each other, after a third": lambda m, x: m.q(y := m.p(m.a(x))) * m.free(y),
    "no running statistics": lambda m, x: m.free(m.a(x)),
    "a linear's norm without weights": lambda m, x: m.plain(m.fc(x.mean((2, 3)))),
    "a grouped transposed conv": lambda m, x: m.p(m.up(x)),
    "an unbatched conv": lambda m, x: m.flat(m.line(x[0, :, 0, :4])),
}
RIGHT = {
    "a residual block": lambda m, x: (y := m.p(m.a(x))) + m.q(m.bare(y)) * y.sigmoid(),
    "an activation beside a shortcut": lambda m, x: m.q(m.bare((y := m.p(m.a(x))).relu())) + y,
    "a gate with a gain": lambda m, x: (y := m.p(m.a(x))) * m.gain + y.tanh(),
    "two layers, and then their norms": lambda m, x: (y := m.a(x), z := m.bare(x), m.p(y) + m.q(z))[2],
    "one block, twice": lambda m, x: m.p(m.a(m.p(m.a(x)).relu())),
    "a shared layer between another and its norm": lambda m, x: (y := m.bare(x), z := m.a(x), m.p(y) + m.a(z))[2],
}


def build(forward):
    layers = {"a": conv(), "bare": conv(bias=False), "fc": nn.Linear(4, 4), "line": nn.Conv1d(4, 4, 1)}
    norms = {"p": norm(), "q": norm(), "free": nn.BatchNorm2d(4, track_running_stats=False)}
    norms |= {"flat": norm(kind=nn.BatchNorm1d), "plain": norm(kind=nn.BatchNorm1d, affine=False)}
    return Net(forward, **layers, **norms, up=nn.ConvTranspose2d(4, 4, 2, groups=2), gain=torch.rand(4, 1, 1)), images()


def accuracy(model, graph, inputs):
    return min(map(sqnr, tree_leaves(model(*inputs)), tree_leaves(graph(*inputs))))


@pytest.mark.parametrize("name", SHOWN | UNSEEN | RIGHT)
def test_our_prepare_functions_keep_the_result(name):
    model, inputs = build((SHOWN | UNSEEN | RIGHT)[name])
    assert accuracy(model, xnnquant.prepare_pt2e(exported(model, inputs), StockQuantizer()), inputs) > 100
    for prepare, chosen in ((xnnquant.prepare_pt2e, STATIC), (xnnquant.prepare_qat_pt2e, QAT)):
        converted = convert_pt2e(calibrate(prepare(exported(model, inputs), everywhere(chosen)), inputs))
        assert accuracy(model, converted, inputs) > 28


def test_the_program_is_right():
    model, inputs = build(lambda m, x: m.p(y := m.a(x)) + y + m.q(m.a(x * 2)))
    converted = convert_pt2e(calibrate(xnnquant.prepare_pt2e(exported(model, inputs), everywhere(STATIC)), inputs))
    assert least_sqnr(model, lower(converted, inputs), [inputs]) > 30


@pytest.mark.parametrize("name", SHOWN)
def test_torchaos_misfold_is_refused_where_the_graph_shows_it(name):
    model, inputs = build(SHOWN[name])
    assert accuracy(model, prepare_pt2e(exported(model, inputs), StockQuantizer()), inputs) < 25
    norms = "p|q" if name.startswith("two norms in a row") else "p|flat"
    with pytest.raises(xnnquant.ModelError, match=rf"batch norm '({norms})'.*second.*xnnquant\.prepare_pt2e"):
        prepare_pt2e(exported(model, inputs), everywhere(STATIC))


@pytest.mark.parametrize("name", RIGHT)
def test_torchaos_right_folds_are_accepted(name):
    model, inputs = build(RIGHT[name])
    assert accuracy(model, prepare_pt2e(exported(model, inputs), everywhere(STATIC)), inputs) > 100


def test_a_norm_that_a_change_of_mode_replaced_is_no_misfold():
    model, inputs = build(lambda m, x: m.p((y := m.a(x)).relu()) + y)
    graph = move_exported_model_to_eval(exported(model.train(), inputs))
    assert accuracy(model.eval(), prepare_pt2e(graph, everywhere(STATIC)), inputs) > 100


def test_torchao_can_leave_no_trace():
    """Which is why we have a `prepare_pt2e`: it gives one graph for two different models."""
    model, inputs = build(UNSEEN["a reader beside the norm's"])
    wrong = prepare_pt2e(exported(model, inputs), StockQuantizer())
    model.function = lambda m, x: (z := m.p(m.a(x))) + z
    right = prepare_pt2e(exported(model, inputs), StockQuantizer())
    assert wrong.code == right.code and torch.equal(wrong(*inputs), right(*inputs))
