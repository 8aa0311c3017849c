"""Layers after a length that the data decides are quantized and delegated, where that length has a bound."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.kit import DYNAMIC, STATIC, Net, conv, everywhere, exported, layers_outside, least_sqnr, norm, program_of
from xnnquant.graph.layers import layers
from xnnquant.graph.nodes import has_fixed_sizes
from xnnquant.runtime.targets import HOST, Call


def bounded(length, least=4):
    torch._check(length >= least)
    torch._check(length <= 48)
    return length


def voice():
    """A length regulator, and a decoder as in VITS."""

    def forward(m, x, durations):
        frames = m.encoder(x).relu().repeat_interleave(durations, dim=2)
        bounded(frames.shape[2])
        frames = frames + m.norm(m.block(frames)).relu()
        frames = m.mix(m.layer_norm(frames.transpose(1, 2))).transpose(1, 2)
        return m.last(F.leaky_relu(m.up(frames), 0.1)).tanh()

    model = Net(
        forward,
        encoder=nn.Conv1d(8, 16, 3, padding=1),
        block=nn.Conv1d(16, 16, 3, padding=2, dilation=2),
        norm=norm(16, nn.BatchNorm1d),
        layer_norm=nn.LayerNorm(16),
        mix=nn.Linear(16, 16),
        up=nn.ConvTranspose1d(16, 8, 4, stride=2, padding=1),
        last=nn.Conv1d(8, 4, 5, padding=2),
    )
    return model, [(torch.randn(1, 8, 12), torch.randint(1, 2 + index % 4, (12,))) for index in range(8)]


def cropped():
    def forward(m, x, width):
        kept = x[..., : bounded(width.item())]
        return m.last(m.first(kept).relu()).mean((2, 3))

    model = Net(forward, first=conv(4, 16, stride=2), last=conv(16, 8))
    return model, [(torch.randn(1, 4, 6, 48), torch.tensor(width)) for width in (20, 48, 7, 33, 4, 48)]


def selected():
    model = Net(lambda m, x, keep: m.last(m.first(x[keep]).relu()), first=nn.Linear(16, 32), last=nn.Linear(32, 8))
    return model, [(torch.randn(12, 16), torch.arange(12) < count) for count in (5, 12, 1, 9)]


@pytest.mark.parametrize("make", [voice, cropped, selected])
def test_the_plugin_flow_pads_layers_and_keeps_the_float_result(make):
    model, samples = make()
    graph = everywhere(STATIC).transform_for_annotation(exported(model, samples[0]))
    assert all(has_fixed_sizes(layer.input) for layer in layers(graph))
    with torch.no_grad():
        for sample in samples:
            torch.testing.assert_close(graph(*sample), model(*sample))


@pytest.mark.parametrize(
    ("make", "flow"),
    [(voice, "own"), *(pytest.param(cropped, flow, marks=pytest.mark.slow) for flow in ("own", "plugin"))],
)
def test_convs_run_at_each_length(make, flow):
    model, samples = make()
    program = program_of(flow, model, samples)
    assert not layers_outside(program)
    assert least_sqnr(model, program, samples) > 25


@pytest.mark.parametrize(
    ("chosen", "flow"),
    [(DYNAMIC, "own"), *(pytest.param(STATIC, flow, marks=pytest.mark.slow) for flow in ("own", "plugin"))],
)
def test_a_mask_may_select_any_number_of_rows(chosen, flow):
    model, samples = selected()
    program = program_of(flow, model, samples, chosen)
    assert not layers_outside(program)
    assert least_sqnr(model, program, samples) > 25
    nothing = (samples[0][0], torch.zeros(12, dtype=torch.bool))
    results = HOST.run(program, [Call("forward", list(each)) for each in (nothing, samples[0], nothing)])
    assert [len(result[0]) for result in results] == [0, 5, 0]


def test_the_delegate_takes_an_empty_selection_through_other_operators():
    def forward(m, x, keep):
        rows = x[keep]
        joined = torch.cat([rows.sigmoid() * 2 + rows, m.layer(rows).clamp(-1, 1)], 1).softmax(-1)
        return joined - 1, torch.cat([rows, x]).exp(), joined.reshape(-1, 2, 12) / 3

    model, samples = Net(forward, layer=nn.Linear(16, 8)), selected()[1]
    program = program_of("own", model, samples, DYNAMIC)
    nothing = (samples[0][0], torch.zeros(12, dtype=torch.bool))
    calls = [nothing, samples[0], nothing, samples[1]]
    for inputs, results in zip(calls, HOST.run(program, [Call("forward", list(each)) for each in calls]), strict=True):
        torch.testing.assert_close(list(results), list(model(*inputs)), atol=0.01, rtol=0.01)
