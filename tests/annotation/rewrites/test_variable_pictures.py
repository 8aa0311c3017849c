"""Resizes, pools and shuffles of pictures whose sizes vary keep their results, and need no slow portable kernel."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.kit import STATIC, OneInputNet, conv, everywhere, exported, least_sqnr, program_of
from xnnquant.annotation.rewrites import rewrite_float_operators
from xnnquant.graph.nodes import arguments, aten, calls_to, shape
from xnnquant.runtime.summary import summarize

SIDES = ({2: Dim.DYNAMIC(max=32), 3: Dim.DYNAMIC(max=32)},)
RESIZES = (aten.upsample_nearest2d.vec, aten.upsample_bilinear2d.vec)


def converted(function, samples, shapes=SIDES):
    model = OneInputNet(lambda _, x: function(x))
    graph = everywhere(STATIC).transform_for_annotation(exported(model, samples[:1], dynamic_shapes=shapes))
    rewrite_float_operators(graph)
    graph.recompile()
    for sample in samples:
        torch.testing.assert_close(graph(sample), model(sample), atol=2e-5, rtol=1e-5)
    return graph


@pytest.mark.parametrize("channels", [3, 16])
def test_only_the_positions_are_still_resized(channels):
    def resizes(x):
        odd = 3 * x.shape[2] - 1, 2 * x.shape[3] + 1
        return (
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, odd),
            F.interpolate(x, x.shape[2:], mode="bilinear"),
            F.interpolate(x, odd, mode="bilinear"),
            F.interpolate(x, scale_factor=(2.5, 1.5), mode="bilinear"),
            F.interpolate(x, (70, odd[1]), mode="bilinear", align_corners=True),
        )

    graph = converted(resizes, tuple(torch.randn(1, channels, *sides) for sides in ((30, 28), (5, 9), (7, 4))))
    assert [shape(node)[:3] for node in calls_to(graph, *RESIZES)] == [(1, 1, 1)] * 10


def test_the_positions_of_fixed_sides_are_stored():
    samples = torch.randn(3, 16, 6, 5), torch.randn(2, 16, 6, 5)
    graph = converted(lambda x: F.interpolate(x, (13, 11), mode="bilinear"), samples, ({0: Dim.DYNAMIC},))
    assert not calls_to(graph, *RESIZES)


def test_small_and_shrinking_resizes_are_left_alone():
    def resizes(x):
        return F.interpolate(x[:, :1], scale_factor=2), F.interpolate(x, scale_factor=0.45, mode="bilinear")

    assert not calls_to(converted(resizes, (torch.randn(1, 32, 20, 20),)), aten.index_select.default)


@pytest.mark.parametrize(("kernel", "stride", "padding", "dilation"), [(3, 2, 0, 1), (2, 2, 0, 1), (3, 2, 1, 2)])
def test_ceil_mode_becomes_padding(kernel, stride, padding, dilation):
    samples = tuple(torch.randn(1, 2, *sides) - 3 for sides in itertools.product((12, 11), (10, 9)))
    samples[0][..., -3:] = -math.inf
    graph = converted(lambda x: F.max_pool2d(x, kernel, stride, padding, dilation, ceil_mode=True), samples)
    assert [arguments(node)["ceil_mode"] for node in calls_to(graph, aten.max_pool2d.default)] == [False]


@pytest.mark.parametrize("options", [(2, 2, 0, True, False), (3, 2, 0, True, True), (3, 2, 1, True, False)])
def test_an_average_with_ceil_mode_counts_only_what_is_inside(options):
    samples = tuple(torch.randn(1, 2, *sides) + 3 for sides in itertools.product((12, 11), (10, 9)))
    graph = converted(lambda x: F.avg_pool2d(x, *options), samples)
    assert [arguments(node)["ceil_mode"] for node in calls_to(graph, aten.avg_pool2d.default)] == [False, False]


@pytest.mark.parametrize(("function", "target"), [(F.max_pool2d, aten.max_pool2d), (F.avg_pool2d, aten.conv2d)])
def test_ceil_mode_is_dropped_where_all_windows_are_whole(function, target):
    samples = torch.randn(1, 2, 8, 8), torch.randn(1, 2, 8, 12)
    graph = converted(lambda x: function(x, 2, ceil_mode=True), samples, ({3: 4 * Dim("width", min=2, max=8)},))
    (pool,) = calls_to(graph, target.default)
    assert not arguments(pool).get("ceil_mode") and pool.args[0].op == "placeholder"


def test_other_refused_pools_keep_their_results():
    def pools(x):
        averages = F.avg_pool2d(x, (7, 5), (2, 1), (3, 1)), F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)
        return *averages, F.max_pool2d(x, 1, (2, 3)), F.max_pool2d(x, 2, 3)

    graph = converted(pools, (torch.randn(2, 3, 12, 11), torch.randn(2, 3, 9, 10)))
    assert [bool(arguments(node)["ceil_mode"]) for node in calls_to(graph, aten.avg_pool2d.default)] == [False, True]
    assert len(calls_to(graph, aten.constant_pad_nd.default)) == len(calls_to(graph, aten.max_pool2d.default)) == 1


def test_a_shuffle_of_many_channels_moves_whole_pixels():
    samples = torch.randn(2, 72, 4, 5), torch.randn(2, 72, 3, 2)
    graph = converted(lambda x: [F.pixel_shuffle(x, factor) for factor in (2, 3, 6)], samples)
    assert [node.args[1] for node in calls_to(graph, aten.pixel_shuffle.default)] == [6]


@pytest.mark.parametrize("flow", ["own", pytest.param("plugin", marks=pytest.mark.slow)])
def test_a_pyramid_runs_at_each_size(flow):
    def forward(m, x):
        fine = m.fine(x).relu()
        coarse = m.coarse(F.max_pool2d(fine, 3, 2, ceil_mode=True))
        merged = m.merge(fine + F.interpolate(coarse, fine.shape[2:]))
        scores = F.interpolate(m.head(coarse), x.shape[2:], mode="bilinear")
        rounded_up = F.avg_pool2d(fine, 3, 2, ceil_mode=True)
        return F.pixel_shuffle(merged, 2), scores, F.max_pool2d(merged, 1, 2), F.avg_pool2d(fine, 7, 2, 3), rounded_up

    model = OneInputNet(forward, fine=conv(4, 16), coarse=conv(16, 16), merge=conv(16, 32), head=conv(16, 3))
    samples = [(torch.randn(1, 4, *sides),) for sides in ((32, 30), (9, 12), (14, 11))]
    program = program_of(flow, model, samples, dynamic_shapes=SIDES)
    assert not [name for name in summarize(program).operators_outside if "pool" in name]
    assert least_sqnr(model, program, samples[::-1]) > 28
