"""torchvision's roi_align becomes operators that the runtime has."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.kit import STATIC, conv, everywhere, exported, least_sqnr, operators, program_of
from xnnquant.runtime.summary import summarize

ops = pytest.importorskip("torchvision.ops")

# Of whole pixels, partly and wholly outside, far larger than the map, empty, and upside down.
HARD = [[0, 0, 42, 28], [-9, -6, 9, 6], [500, 9, 600, 20], [-90, -70, 400, 300], [8, 8, 8, 8], [20, 15, 5, 3]]


class Head(nn.Module):
    def __init__(self, size=(3, 7), ratio=2, aligned=False, has_layers=False):
        super().__init__()
        self.first, self.last = (conv(4, 8), conv(8, 4)) if has_layers else (nn.Identity(), nn.Identity())
        self.align = ops.RoIAlign(size, 0.5, ratio, aligned)
        self.eval()

    def forward(self, x, boxes):
        return self.last(self.align(self.first(x), boxes if boxes.shape[1] == 5 else [boxes]))


def boxes_on(shape, count):
    corners = torch.rand(count, 2, 2).mul(2 * torch.tensor(shape[:1:-1])).sort(1).values.flatten(1)
    return torch.cat([torch.randint(shape[0], (count, 1)), corners], 1)


@pytest.mark.parametrize(
    ("shape", "ratio", "aligned"),
    [
        ((1, 4, 12, 15), 2, False),
        ((2, 4, 12, 15), -1, False),
        ((1, 4, 12, 15), 0, True),
        ((2, 4, 1, 1), -1, True),
        ((2, 4, 40, 50), 2, True),
        ((1, 4, 30, 20), 1, False),
    ],
)
def test_it_matches_torchvision(shape, ratio, aligned):
    model = Head(ratio=ratio, aligned=aligned)
    hard = torch.cat([torch.zeros(len(HARD), 1), torch.tensor(HARD)], 1)
    inputs = torch.randn(shape), torch.cat([hard, boxes_on(shape, 60), boxes_on(shape, 60).round()])
    graph = everywhere(STATIC).transform_for_annotation(exported(model, inputs))
    assert torch.ops.torchvision.roi_align.default not in operators(graph)
    assert (torch.ops.aten.index_select.default in operators(graph)) == (shape[2] > 20)
    torch.testing.assert_close(graph(*inputs), model(*inputs), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("side", "ratio"), [(10, -1), (40, 2)])
def test_variable_sizes(side, ratio):
    model = Head(ratio=ratio)
    shapes = {0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}, {0: Dim.DYNAMIC}
    example = torch.randn(2, 4, side, side + 1), boxes_on((2, 4, side, side), 3)
    graph = everywhere(STATIC).transform_for_annotation(exported(model, example, dynamic_shapes=shapes))
    inputs = torch.randn(3, 4, 17, 9), boxes_on((3, 4, 17, 9), 8)
    torch.testing.assert_close(graph(*inputs), model(*inputs), rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("flow", "side", "ratio"), [("own", 12, -1), ("plugin", 40, 2)])
def test_a_head_runs_on_exact_boxes(flow, side, ratio):
    model, shape = Head(ratio=ratio, has_layers=True), (1, 4, side, side)
    samples = [(torch.randn(shape), boxes_on(shape, 5)[:, 1:].clone()) for _ in range(10)]
    program = program_of(flow, model, samples[:8])
    assert least_sqnr(model, program, samples[8:]) > 30
    assert not [name for name in summarize(program).operators_outside if "bmm" in name or "conv" in name]
