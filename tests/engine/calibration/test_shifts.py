"""Which inputs get shifted copies, and which copies."""

import pytest
import torch
from torch import nn

from tests.kit import DYNAMIC, STATIC, Net, conv, everywhere
from xnnquant.annotation import pipeline
from xnnquant.api.options import checked_settings
from xnnquant.capture.exporting import capture
from xnnquant.engine.calibration import shifts
from xnnquant.engine.calibration.dataset import Dataset, Sample


def faint_copies(model, *inputs, **options):
    dataset = Dataset([Sample("forward", list(inputs))], **options)
    return shifts.shifted(capture(model, inputs).graph, dataset, shifts.faint, 1)


def test_only_the_data_is_shifted():
    def forward(m, data, ids, mask, added_mask, temperature):
        return ((m.layer(data) + m.table(ids)) * mask + added_mask) / temperature

    model = Net(forward, layer=nn.Linear(4, 4), table=nn.Embedding(8, 4))
    data = torch.randn(2, 4)
    others = [torch.tensor([3, 5]), torch.eye(2, 4), torch.eye(2, 4).log(), torch.tensor([0.7])]
    (copy,) = faint_copies(model, data, *others)
    torch.testing.assert_close(copy.inputs, [data / 256, *others], rtol=0, atol=0)


def test_a_cameras_bytes_are_data_and_a_texts_are_not():
    model = Net(lambda m, x: m.layer(x.float()), layer=nn.Linear(3, 4))
    frame = torch.randint(256, [8, 8, 3], dtype=torch.uint8)
    (copy,) = faint_copies(model, frame)
    assert copy.inputs[0].equal((frame > 128).to(torch.uint8))
    assert not faint_copies(model, frame[0])


def test_a_lone_input_of_ones_is_data():
    (copy,) = faint_copies(nn.Linear(4, 4).eval(), torch.ones(2, 4))
    assert copy.inputs[0].equal(torch.full([2, 4], 1 / 256))


@pytest.mark.parametrize("chosen", [STATIC, DYNAMIC], ids=["static", "dynamic"])
def test_a_graph_gets_the_same_copies_with_its_fake_quantizers_as_without(chosen):
    picture = torch.randn(1, 4, 8, 8)
    dataset = Dataset([Sample("forward", [picture])])

    def copies(graph):
        return [shifts.shifted(graph, dataset, each, 1)[0].inputs for each in shifts.shifts_for(graph, dataset)]

    settings = checked_settings(everywhere(chosen), None)
    graph = capture(conv().eval(), (picture,)).graph
    pipeline.plan(settings, [graph])
    assert (shifts.faint in shifts.shifts_for(graph, dataset)) == (chosen is DYNAMIC)
    when_planned = copies(graph)
    torch.testing.assert_close(copies(pipeline.observe(settings, graph)), when_planned, rtol=0, atol=0)


def test_text_has_no_copies():
    encoder = Net(lambda m, ids, mask: m.table(ids) * mask, table=nn.Embedding(8, 4))
    assert faint_copies(encoder, torch.tensor([3, 5]), torch.ones(2, 1)) == []
    assert faint_copies(nn.Linear(4, 4).eval(), torch.randn(2, 4), judged_by_kl=frozenset({"forward"})) == []
