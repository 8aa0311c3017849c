"""The quicker ways to run convs and attention give what the graph itself gives."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import xnnquant
from tests.kit import Net, chain, conv, everywhere, sqnr
from xnnquant.engine.calibration import runner, sensitivity
from xnnquant.engine.calibration.dataset import Sample
from xnnquant.engine.calibration.half_noise import HalfKernels, TiledHalfKernels
from xnnquant.graph import marks, shortcuts
from xnnquant.graph.nodes import aten, calls_to
from xnnquant.graph.running import run_graph


@pytest.fixture(autouse=True)
def _everything_is_large(monkeypatch):
    monkeypatch.setattr(shortcuts, "_SCORES_AT_ONCE", 64)
    monkeypatch.setattr(shortcuts, "_LEAST_CONV_VALUES", 1)


def planned(model, example):
    return xnnquant.prepare(model.eval(), (example,))._job.planned.graph


def watched_values(graph, example, nodes):
    found = {}
    with torch.no_grad():
        runner.run(graph, [Sample("forward", [example])], found.__setitem__, watched=nodes)
    assert set(found) == set(nodes)
    return [found[node] for node in nodes]


def assert_same_answer(model, graph, example):
    (answer,) = watched_values(graph, example, graph.graph.output_node().all_input_nodes)
    torch.testing.assert_close(answer, model(example), atol=1e-5, rtol=1e-4)


def attention(**options):
    return Net(lambda m, x: F.scaled_dot_product_attention(m.query(x), x, x, **options), query=nn.Linear(8, 8))


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_is_the_same_in_tiles(is_causal):
    model, example = attention(is_causal=is_causal), torch.randn(1, 3, 13, 8)
    graph = planned(model, example)
    assert len(shortcuts.attention_functions(graph)) == 3 + is_causal
    assert_same_answer(model, graph, example)


def test_float16s_measured_noise_is_as_large_in_tiles():
    example = torch.randn(1, 16, 64, 8)
    model = attention()
    graph = xnnquant.prepare(model.eval(), (example,), everywhere(torch.float16))._job.planned.graph
    scores, result = calls_to(graph, aten.bmm.default)
    (softmax,) = calls_to(graph, aten.softmax.int)
    for node, variance in ((scores, 1e-2), (softmax, 0.0), (result, 1e-4)):
        node.meta[marks.HALF_NOISE] = torch.tensor(variance)
    tiled = TiledHalfKernels(graph)
    assert scores in tiled._attention
    with torch.no_grad():
        answers = [run_graph(graph, [example], call)[0] for call in (HalfKernels(), tiled)]
    assert sqnr(model(example), answers[1]) == pytest.approx(sqnr(model(example), answers[0]), abs=1)


def test_watched_scores_are_computed():
    example = torch.randn(1, 3, 13, 8)
    graph = planned(attention(), example)
    (weights,) = watched_values(graph, example, calls_to(graph, aten.softmax.int))
    torch.testing.assert_close(weights.sum(-1), torch.ones(3, 13))


def test_attention_has_the_same_gradients(monkeypatch):
    example = torch.randn(1, 3, 13, 8)
    graph = planned(attention(is_causal=True), example)
    (layer,) = calls_to(graph, aten.linear.default)
    samples = [Sample("forward", [example])]
    (quick,) = map(dict, sensitivity.gradients(graph, samples, [layer]))
    monkeypatch.setattr(shortcuts, "_SCORES_AT_ONCE", 1 << 30)
    (plain,) = map(dict, sensitivity.gradients(graph, samples, [layer]))
    torch.testing.assert_close(quick[layer], plain[layer])


def test_convs_are_the_same_channels_last():
    model = chain(
        conv(4, 8, 3, stride=(2, 1), padding=(0, 2), dilation=(1, 2)),
        nn.MaxPool2d(2),
        conv(8, 8, 3, groups=4, bias=False),
        conv(8, 64, 3),  # its weight is far larger than its input
        nn.Flatten(),
    )
    example = torch.randn(2, 4, 17, 12)
    assert_same_answer(model, planned(model, example), example)


def test_a_conv_takes_samples_of_several_sizes():
    model = chain(conv(4, 32, padding=1), nn.ReLU(), conv(32, 32, padding=1)).eval()
    examples = [torch.randn(1, 4, side, side) for side in (8, 40, 3)]
    graph, found = planned(model, examples[0]), []
    samples = [Sample("forward", [each]) for each in examples]
    with torch.no_grad():
        runner.run(
            graph, samples, lambda _, answer: found.append(answer), watched=graph.graph.output_node().all_input_nodes
        )
    torch.testing.assert_close(found, list(map(model, examples)))


def test_a_graph_that_reads_by_strides_keeps_its_layout():
    model = Net(lambda m, x: m.conv(x).as_strided((4, 4), (5, 1)) * 2, conv=conv())
    example = torch.randn(1, 4, 8, 8)
    assert_same_answer(model, planned(model, example), example)
