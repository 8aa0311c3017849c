"""torchvision's nms and batched_nms run on the runtime, and keep the same boxes in the same order."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim

import xnnquant
from tests.kit import Net, chain, conv, least_sqnr, program_of, run
from xnnquant.annotation.planning.decisions import decided_nodes

ops = pytest.importorskip("torchvision.ops")
batched_nms = ops.batched_nms


def candidates(count=60, best=1.0):
    """On whole pixels and with few scores, so that both overlaps and scores tie. Some boxes are empty."""
    corners = torch.randint(12, (count, 2)).float()
    boxes = torch.cat([corners, corners + torch.randint(8, (count, 2))], 1)
    return torch.randn(2, 8), boxes, torch.randint(9, (count,)) / 8 * best, torch.randint(3, (count,))


def after_a_threshold(boxes, scores, labels):
    is_likely = scores > 0.3
    return batched_nms(boxes[is_likely], scores[is_likely], labels[is_likely], 0.25)[:20]


def all_kept(boxes, scores, _labels):
    return ops.nms(boxes, scores.masked_fill(scores == 0, -math.inf), 1 / 3)


@pytest.mark.parametrize(
    ("flow", "suppress"), [pytest.param("own", after_a_threshold, marks=pytest.mark.slow), ("plugin", all_kept)]
)
def test_the_same_boxes_are_kept(flow, suppress):
    model = Net(lambda m, x, *rest: (m.fc(x), suppress(*rest)), fc=nn.Linear(8, 8))
    program = program_of(flow, model, [candidates() for _ in range(4)])
    for sample in (candidates(), candidates(best=0.35), candidates(best=0.0)):
        assert run(program, sample)[1].tolist() == model(*sample)[1].tolist()
    assert batched_nms is ops.batched_nms is ops.boxes.batched_nms


@pytest.mark.slow
def test_a_head_on_the_kept_boxes_is_int8(tmp_path):
    def forward(m, x, boxes, scores):
        is_likely = scores > 0.3
        kept = boxes[is_likely][ops.nms(boxes[is_likely], scores[is_likely], 0.3)]
        return m.head(ops.roi_align(m.stem(x), [kept], 3, 0.5, 2))

    model = Net(forward, stem=conv(), head=chain(conv(), nn.ReLU(), nn.ConvTranspose2d(4, 4, 2, 2)))
    samples = [(torch.randn(1, 4, 10, 10), *candidates(12)[1:3]) for _ in range(8)]
    samples[3][2][1:] = 0  # at most one box is kept
    result = xnnquant.quantize(model, samples[0], samples)
    layers = {each.name: each.precision for _, each in decided_nodes(result.module) if each.weight}
    assert "int8" in layers["head.0"]
    program = result.to_pte()
    result.save_state(tmp_path / "state")
    assert (
        xnnquant.load_state(model, samples[0], tmp_path / "state").module(*samples[0]).equal(result.module(*samples[0]))
    )
    assert least_sqnr(model, program, samples[:2]) > 30
    x, boxes, scores = samples[0]
    assert run(program, (x, boxes, scores * 0))[0].shape == (0, 4, 6, 6)


@pytest.mark.slow
def test_slices_of_rows_that_a_mask_picks():
    def forward(m, x, boxes, scores, _labels):
        likely = boxes[scores > 0.3]
        return m.fc(x), likely[:5], likely[2:], likely[-3:-1] + 1

    model = Net(forward, fc=nn.Linear(8, 8))
    program = program_of("own", model, [candidates(12) for _ in range(4)])
    for sample in (candidates(12), candidates(12, best=0.35), candidates(12, best=0.0)):
        torch.testing.assert_close(run(program, sample)[1:], model(*sample)[1:])


class OnAnyBoxes(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, boxes, scores):
        return self.fc(boxes), ops.nms(boxes, scores, 0.4)


@pytest.mark.slow
def test_a_variable_count_of_boxes():
    model, samples = OnAnyBoxes().eval(), [candidates(count)[1:3] for count in (20, 30, 9, 40)]
    program = program_of("own", model, samples, dynamic_shapes=({0: Dim.DYNAMIC(max=50)},) * 2)
    for sample in samples:
        assert run(program, sample)[1].tolist() == model(*sample)[1].tolist()
