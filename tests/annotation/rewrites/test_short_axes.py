"""Slices and cats along a short last axis are done with that axis first, where that is less work."""

import pytest
import torch
from torch import nn

from tests.kit import STATIC, Net, conv, deploy, everywhere, exported, images
from xnnquant.graph.nodes import arguments, aten, calls_to, rank


def cuts_of_last_axes(model, *inputs):
    graph = everywhere(STATIC).transform_for_annotation(exported(model, inputs))
    torch.testing.assert_close(graph(*inputs), model(*inputs))
    cuts = calls_to(graph, aten.slice.Tensor, aten.cat.default)
    return sum(arguments(node)["dim"] in (-1, rank(node) - 1) for node in cuts)


def joined(m, rows):
    centres = (rows[..., 0:2].sigmoid() * 2 - 0.5 + m.grid) * 8
    sizes = (rows[..., 2:4].sigmoid() * 2) ** 2 * m.anchors
    return torch.cat([centres, sizes, rows[..., 4:5].sigmoid(), rows[..., -1:]], -1)


def assigned(m, rows):
    rows = rows.sigmoid()
    rows[..., 0:2] = (rows[..., 0:2] * 2 - 0.5 + m.grid) * 8
    rows[..., 2:4] = (rows[..., 2:4] * 2) ** 2 * m.anchors
    rows[..., 4] *= rows[..., 5]
    return rows


def stacked(_, rows):
    x, y, width, height, *_ = rows.unbind(-1)
    return torch.stack([x - width / 2, y - height / 2, x + width / 2, y + height / 2], dim=-1)


def with_a_result_on_the_way(m, rows):
    centres, sizes, scores = rows.split(2, -1)
    corner = centres - sizes * m.anchors
    return torch.cat([corner, torch.maximum(centres, m.grid), scores], -1), corner


def detector(decode):
    def forward(m, x):
        return decode(m, m.head(x).view(2, 3, 6, 12, 12).permute(0, 1, 3, 4, 2).contiguous())

    return Net(forward, head=conv(4, 18), grid=12 * torch.rand(12, 12, 2), anchors=9 * torch.rand(1, 3, 1, 1, 2))


@pytest.mark.parametrize("decode", [joined, assigned, stacked, with_a_result_on_the_way])
def test_boxes_are_decoded_by_planes(decode):
    assert not cuts_of_last_axes(detector(decode), *images(size=12))


@pytest.mark.parametrize("shape", [(1, 500, 64), (1, 8, 4)], ids=["long rows", "few rows"])
def test_cheap_copies_are_left_alone(shape):
    model = Net(lambda m, x: torch.cat(m.linear(x).chunk(2, -1)[::-1], -1), linear=nn.Linear(shape[-1], shape[-1]))
    assert cuts_of_last_axes(model, torch.randn(shape)) == 3


def test_the_columns_of_a_feature_map_are_left_alone():
    model = Net(lambda m, x: torch.cat(m.conv(x).chunk(4, -1)[::-1], -1), conv=conv())
    assert cuts_of_last_axes(model, torch.randn(1, 4, 200, 4)) == 5


@pytest.mark.parametrize(
    ("flow", "decode"), [("own", assigned), pytest.param("plugin", joined, marks=pytest.mark.slow)]
)
def test_the_decoding_is_in_the_delegate(flow, decode):
    outcome = deploy(flow, detector(decode), images(size=12))
    assert outcome.is_one_delegate
    assert outcome.sqnr > 35
