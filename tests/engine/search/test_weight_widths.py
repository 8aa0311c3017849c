"""Which layers of a large model leave int8."""

import torch
from torch import nn

from xnnquant.annotation import pipeline
from xnnquant.annotation.planning.decisions import decided_nodes
from xnnquant.api.options import checked_settings
from xnnquant.capture.exporting import FORWARD, capture
from xnnquant.engine.calibration.dataset import Sample
from xnnquant.engine.search import weight_widths


def test_only_a_small_layer_that_causes_much_of_the_noise_becomes_float():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 256), nn.Linear(256, 16))
    model[0].weight.data[:, 0] = 0
    settings = checked_settings(None, None, None)
    rows = torch.randn(1, 64, 16)
    graph = capture(model.eval(), (rows,)).graph
    pipeline.plan(settings, [graph])
    rows[..., 0] = 200  # which leaves the other channels a few steps
    probes = {FORWARD: weight_widths.Probe([Sample(FORWARD, [rows])])}
    weight_widths.give_widths(FORWARD, graph, weight_widths.worth_float({FORWARD: graph}, probes, settings.target))
    pipeline.decide(settings, graph)
    assert [each.name for _, each in decided_nodes(graph) if each.weight and not each.scheme] == ["0"]
