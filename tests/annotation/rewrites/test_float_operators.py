"""Conversion writes float operators in forms that the delegate has, and keeps their results."""

import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import xnnquant
from tests.kit import (
    STATIC,
    Net,
    OneInputNet,
    conv,
    deploy,
    everywhere,
    exported,
    images,
    least_sqnr,
    program_of,
)
from xnnquant.annotation.rewrites import rewrite_float_operators
from xnnquant.graph.nodes import operator_name
from xnnquant.runtime.summary import summarize


def converted(function, *inputs, **parts):
    """The counts of the operators that are left."""
    model = Net(function, **parts)
    graph = everywhere(STATIC).transform_for_annotation(exported(model, inputs))
    rewrite_float_operators(graph)
    graph.recompile()
    torch.testing.assert_close(graph(*inputs), model(*inputs), atol=1e-5, rtol=1e-5, equal_nan=True)
    return Counter(operator_name(node.target) for node in graph.graph.nodes if node.op == "call_function")


def test_a_softmax_over_any_axis_keeps_its_result():
    def forward(_, x):
        return x.softmax(0), F.softmax(x, dim=-3), torch.special.softmax(x, 2), x.log_softmax(1), x.log_softmax(-1)

    scores = 50 * torch.randn(2, 5, 7, 16)
    scores[0, 0, 0, 0] = -math.inf
    counts = converted(forward, scores)
    assert counts["softmax"] == 2  # the shortest axis goes by planes
    assert not counts["log_softmax"]


def test_a_softmax_over_the_last_axis_is_left_alone():
    assert converted(lambda _, x: x.softmax(-1), torch.randn(2, 3, 4)) == {"softmax": 1}


def test_powers_keep_their_results():
    def forward(m, x):
        powers = [x**exponent for exponent in (1, 4, 5.0, -1, -2, 0.5, -0.5, 2.5, 2.2, 1 / 3, -0.75)]
        return *powers, 1 / x, 2**x, torch.pow(x, m.exponent)

    counts = converted(forward, torch.tensor([-2, 0, 1e-3, 0.7, 1, 9]), exponent=nn.Parameter(torch.tensor([3.0])))
    assert not counts["pow"] and not counts["reciprocal"]


def test_other_powers_are_left_alone():
    def forward(_, x):
        return x**0, x**40, x ** x.abs(), x.long() ** 3, (-2) ** x.round()

    assert converted(forward, torch.randn(8)).get("pow") == 5


def test_reductions_keep_their_results():
    def forward(m, x):
        features = m.conv(x)
        extremes = features.max(1, keepdim=True)[0], x.min(dim=-1).values, x.amax((0, 2)), x.amin(1, keepdim=True)
        means = features.sigmoid().mean(1), x.mean((0, 2), keepdim=True), x.sum((1, 3))
        return *extremes, *means, F.normalize(x, dim=2)

    counts = converted(forward, torch.randn(2, 4, 15, 9), conv=conv())
    assert not counts.keys() & {"max", "min", "amax", "amin", "linalg_vector_norm", "expand_as"}
    assert counts["conv2d"] == 2
    assert counts["mean"] == 2 + 4  # each extreme looks for a NaN


def test_quick_reductions_and_indices_are_left_alone():
    counts = converted(lambda _, x: (x.sum(1), x.mean(-1), *x.max(1), x.amax()), torch.randn(2, 40, 50))
    assert counts == {"sum": 1, "mean": 1, "max": 1, "getitem": 2, "amax": 1}


def test_small_reductions_are_left_alone():
    assert converted(lambda _, x: (x.amax(1), x.log_softmax(1)), torch.randn(2, 10)) == {"amax": 1, "log_softmax": 1}


def test_copies_keep_their_results():
    def forward(m, x):
        written = x.clone()
        written[:, 1] = x[:, 0] * 2
        written[..., -2:] += 1
        repeated = x[..., :1].expand(-1, -1, 3), x[:, :1].repeat(2, 1, 4, 1)[:, :1] + 1, x.repeat_interleave(2, -1)
        return written, *repeated, x.roll((-1, 7, 2), (1, -1, 0)), x.flip(0, -1), x.masked_fill(m.mask, 0)

    counts = converted(forward, torch.randn(2, 3, 5), mask=torch.zeros(3, 1, dtype=torch.bool))
    assert not counts.keys() & {"roll", "flip", "expand", "repeat_interleave", "masked_fill"}
    assert not counts.keys() & {"slice_scatter", "select_scatter"}


def test_arithmetic_needs_no_expand_unless_that_gives_it_its_shape():
    def forward(_, x, row):
        return x / row.expand_as(x), row.expand(3, 200) + row, row.expand(3, 200).abs() * 2

    counts = converted(forward, torch.randn(3, 200), torch.randn(200))
    assert not counts["expand_as"] and counts["expand"]


@pytest.mark.parametrize("batch", [1, 3])
def test_a_gather_of_whole_rows_copies_them(batch):
    def forward(_, x, picks):
        rows = x.gather(1, picks[..., None].expand(-1, -1, 4))
        repeated = torch.gather(x, dim=-2, index=picks.unsqueeze(-1).repeat(1, 1, 4))
        return rows, repeated, x.gather(1, picks[..., None].expand(-1, -1, 2))

    counts = converted(forward, torch.randn(batch, 6, 4), torch.randint(6, (batch, 5)))
    assert (counts["index_select"], counts["gather"]) == (2, 1)


def detector():
    """With a float layer before the upsampling and the cats, and YOLO's distribution over each side of a box."""

    def forward(m, x):
        fine = m.fine(x).relu()
        coarse = m.coarse(fine)
        features = torch.cat([F.interpolate(coarse, scale_factor=2), fine], 1)
        features = features * features.max(1, keepdim=True)[0].sigmoid() - features.mean(1, keepdim=True)
        bins = m.bins(features.roll(1, 2)).view(1, 4, 8, -1).transpose(2, 1).softmax(1)
        scores = m.scores(torch.cat([features, features], 1))
        return m.sides(bins), scores.softmax(1) ** 4, (scores.sigmoid() + 1) ** -1.5, scores.log_softmax(1)

    layers = {"fine": conv(), "coarse": conv(stride=2), "bins": conv(8, 32), "scores": conv(16, 3)}
    return OneInputNet(forward, **layers, sides=conv(8, 1, 1))


@pytest.mark.parametrize("flow", ["own", pytest.param("plugin", marks=pytest.mark.slow)])
def test_a_detector_with_a_float_layer_is_one_delegate(flow):
    outcome = deploy(flow, detector(), images(batch=1, size=20), everywhere(STATIC).set_module_name("coarse", None))
    assert outcome.is_one_delegate
    assert outcome.sqnr > 25


@pytest.mark.slow
def test_a_trained_detector_is_one_delegate():
    model, inputs = detector(), images(batch=1, size=20)
    trained = xnnquant.prepare_qat(model, inputs, quantizer=everywhere(STATIC).set_module_name("coarse", None))
    sum(each.sum() for each in trained(*inputs)).backward()
    program = xnnquant.convert(trained).to_pte()
    assert summarize(program).delegates == 1 and not summarize(program).operators_outside
    assert least_sqnr(model, program, [inputs]) > 25


@pytest.mark.slow
@pytest.mark.parametrize("flow", ["own", "plugin"])
def test_the_sizes_may_grow_after_the_first_call(flow):
    def forward(m, x):
        scores = m.conv(x)
        picks = x[:, :3, 0, 0].gt(0).long()[..., None].expand(-1, -1, 6)
        rows = scores.flatten(2).transpose(1, 2).contiguous().gather(1, picks)
        return scores.softmax(1), scores.log_softmax(1), scores.max(1)[0], scores.max(2)[0], scores.mean(1), rows

    model = OneInputNet(forward, conv=conv(4, 6))
    samples = [(torch.randn(3, 4, 9, 8),), (torch.randn(2, 4, 4, 5),)]
    shapes = ({0: Dim("batch", min=2, max=3), 2: Dim("height", min=4, max=9), 3: Dim("width", min=4, max=8)},)
    program = program_of(flow, model, samples, dynamic_shapes=shapes)
    assert not [name for name in summarize(program).operators_outside if "softmax" in name or "gather" in name]
    assert least_sqnr(model, program, samples[::-1]) > 25


@pytest.mark.parametrize("flow", ["own", pytest.param("plugin", marks=pytest.mark.slow)])
def test_a_linear_whose_weight_is_a_vector_runs(flow):
    """As a detector takes the expected value of a distribution over its bins."""

    def forward(m, x):
        shares = m.bins(x).softmax(-1)
        return F.linear(shares, m.centres).view(2, 3) + 1, F.linear(shares.view(2, 3, 8), x[0]) + 1

    model = Net(forward, bins=nn.Linear(8, 8), centres=torch.arange(8.0))
    assert deploy(flow, model, (torch.randn(6, 8),)).sqnr > 30


def rotated(x, cos, sin, turn=lambda a, b: [-b, a]):
    return x * cos + torch.cat(turn(x[..., :4], x[..., 4:]), -1) * sin


def test_rotations_share_their_tables_and_take_up_a_factor():
    def forward(_, x, cos, sin):
        heads = x.view(1, -1, 3, 8).transpose(1, 2)
        return rotated(heads, cos, sin) * 0.3, rotated(heads + 1, cos, sin), rotated(heads - 1, cos, sin)

    counts = converted(forward, torch.randn(1, 5, 24), torch.randn(1, 1, 5, 8), torch.randn(1, 1, 5, 8))
    assert not counts["cat"] + counts["neg"]
    assert counts["mul"] == 3 * 2 + 2 * 4  # for each rotation, and for each factor's tables


@pytest.mark.parametrize("turn", [lambda a, b: [-a, b], lambda a, b: [b, -a]], ids=["not swapped", "the other way"])
def test_what_only_looks_like_a_rotation_is_left_alone(turn):
    assert converted(lambda _, *inputs: rotated(*inputs, turn), *torch.randn(3, 5, 8))["cat"] == 1


@pytest.mark.parametrize(
    ("sizes", "reshapes"),
    [((3, 5, 8), 1), ((1, 3, 5, 2, 4, 1), 1), ((3, 1, 5, 8), 1), ((15, 8), 2), ((3, 8, 5), 2)],
    ids=["squeezed", "split", "another one", "joined", "mixed"],
)
def test_a_reshape_that_only_splits_axes_goes_before_a_permute(sizes, reshapes):
    def forward(_, x):
        return x.sin().view(1, 5, 3, 8).transpose(1, 2).reshape(sizes).cos()

    assert converted(forward, torch.randn(5, 24))["reshape"] == reshapes
