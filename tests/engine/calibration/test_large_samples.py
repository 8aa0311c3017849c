"""A large sample counts for several, and what a backward pass needs of it goes to disk."""

import pytest
import torch
from torch import nn

import xnnquant
from tests.kit import Net, chain, conv, everywhere, least_sqnr
from xnnquant.annotation.pipeline import observe
from xnnquant.engine.calibration import observing, sample_counts, sensitivity
from xnnquant.engine.calibration.dataset import Dataset, Sample
from xnnquant.graph import scratch
from xnnquant.graph.layers import layers


def planned(model, *shape):
    job = xnnquant.prepare(model.eval(), (torch.randn(shape),))._job
    return job.planned.graph, job.settings


@pytest.mark.parametrize(("side", "count"), [(16, 32), (64, 4), (256, 3)])
def test_a_large_picture_counts_for_several(side, count):
    graph, _ = planned(chain(conv(padding=1), nn.ReLU(), conv(padding=1)), 1, 4, side, side)
    assert sample_counts.enough(graph, 32) == count


def test_a_network_that_pools_its_picture_needs_as_many_as_ever():
    model = chain(conv(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    assert sample_counts.enough(planned(model, 1, 4, 256, 256)[0], 32) == 32


def test_only_a_few_large_answers_are_kept(monkeypatch):
    monkeypatch.setattr(sample_counts, "_VALUES_OF_ANSWERS", 5 * 4 * 8 * 8)
    model, samples = chain(conv(padding=1), nn.ReLU(), conv(padding=1)), [(torch.randn(1, 4, 8, 8),) for _ in range(40)]
    result = xnnquant.quantize(model, samples[0], samples)
    assert len(result._program.truth.scored.calls) == 5
    assert least_sqnr(model, result.to_pte(), samples[:4]) > 30


def test_a_few_large_calls_show_what_arm_loses_in_float16():
    model, samples = chain(nn.Linear(512, 8)), [(torch.randn(2100, 512),) for _ in range(8)]
    result = xnnquant.quantize(model, samples[0], samples, quantizer=everywhere(torch.float16))
    with pytest.raises(xnnquant.ProgramError, match="too inaccurate"):
        result.to_pte(min_sqnr=55)  # adding in float32 gives over 60 dB
    assert least_sqnr(model, result.to_pte(min_sqnr=45), samples[:1]) > 45


@pytest.mark.parametrize("has_a_disk", [True, False])
def test_gradients_are_the_same_from_disk(has_a_disk, monkeypatch, tmp_path):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("TMPDIR", str(tmp_path if has_a_disk else tmp_path / "a file/no folder"))
    model = Net(lambda m, x: m.b((y := m.a(x).relu()).mT) * y, a=conv(padding=1), b=conv(padding=1))
    graph, _ = planned(model, 1, 4, 160, 160)
    wanted = [node for layer in layers(graph) for node in (layer.input, layer.node)]
    samples = [Sample("forward", [torch.randn(1, 4, 160, 160)])]
    (in_memory,) = map(dict, sensitivity.gradients(graph, samples, wanted))
    monkeypatch.setattr(sensitivity, "_ROOM", 0)
    (on_disk,) = map(dict, sensitivity.gradients(graph, samples, wanted))
    for node in wanted:
        assert set(map(scratch._is_stored, on_disk[node])) == {has_a_disk}
        assert not any(map(scratch._is_stored, in_memory[node]))
        assert all(map(torch.equal, on_disk[node], in_memory[node]))
        assert in_memory[node][1].any()


def test_ranges_are_observed_without_running_what_follows_them():
    model = chain(conv(), nn.LayerNorm(8), nn.Linear(8, 2))
    graph, settings = planned(model, 1, 4, 8, 8)
    observed, too_large = observe(settings, graph).eval(), Sample("forward", [torch.randn(1, 4, 9, 9)])
    observing.observe(observed, Dataset(), [too_large])  # what follows would fail on it
    assert observing.open_ranges(observed)
