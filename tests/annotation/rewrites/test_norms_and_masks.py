"""Norms, masks and lookups go into the delegate, and keep their results."""

import copy
import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import xnnquant
from tests.kit import (
    DYNAMIC,
    STATIC,
    Net,
    OneInputNet,
    chain,
    conv,
    everywhere,
    exported,
    least_sqnr,
    norm,
    operators,
    program_of,
    sqnr,
)
from xnnquant.annotation.rewrites import rewrite_float_operators
from xnnquant.graph.nodes import operator_name
from xnnquant.runtime.summary import summarize

LOWEST = torch.finfo(torch.float32).min


def converted(model, *inputs, tolerance=1e-5):
    """The counts of the operators that are left."""
    graph = everywhere(STATIC).transform_for_annotation(exported(model, inputs))
    rewrite_float_operators(graph)
    graph.recompile()
    torch.testing.assert_close(graph(*inputs), model(*inputs), atol=tolerance, rtol=tolerance, equal_nan=True)
    return Counter(operator_name(node.target) for node in graph.graph.nodes if node.op == "call_function")


def outside(program):
    return " ".join(summarize(program).operators_outside)


def groups(count, channels=32):
    return norm(channels, lambda _: nn.GroupNorm(count, channels))


NORMS = {
    "layer": (lambda: norm(64, nn.LayerNorm), (2, 40, 64)),
    "layer, over two axes": (lambda: norm([8, 8], nn.LayerNorm, bias=False), (2, 40, 8, 8)),
    "RMS": (lambda: norm(300, nn.RMSNorm), (20, 300)),
    "group": (lambda: groups(4), (2, 32, 16, 17)),
    "one group, of a sequence": (lambda: groups(1), (2, 32, 300)),
    "group, of a volume": (lambda: groups(8), (1, 32, 8, 9, 8)),
    "instance": (lambda: nn.InstanceNorm2d(32), (1, 32, 24, 24)),
    "by hand": (lambda: Net(lambda _, x: (x - x.mean(-1, True)) / (x.std(-1, keepdim=True) + 0.1)), (80, 64)),
    "RMS, by hand": (lambda: Net(lambda _, x: x * (x.square().mean(-1, True) + 0.1).rsqrt()), (80, 64)),
    "by hand, biased": (lambda: Net(lambda _, x: x * (x.var(-1, False, True) + 0.1).rsqrt()), (80, 64)),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_keeps_its_result(name):
    make, shape = NORMS[name]
    counts = converted(chain(make()), torch.randn(shape))
    assert not counts.keys() & {"layer_norm", "rms_norm", "group_norm", "instance_norm", "std", "var"}


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.LayerNorm(64), (2, 64)),
        (nn.LayerNorm(256), (64, 256)),
        (nn.LayerNorm(4), (2048, 4)),
        (nn.GroupNorm(2, 4), (1, 4, 64, 64)),
        (nn.InstanceNorm2d(32, track_running_stats=True), (1, 32, 24, 24)),
    ],
    ids=["few rows", "wide", "narrow", "few channels", "stored statistics"],
)
def test_a_norm_is_left_where_its_own_kernel_is_faster(layer, shape):
    assert converted(chain(layer), torch.randn(shape)).total() == 1


def test_norms_in_the_delegate_bear_a_large_mean_and_a_tiny_variance():
    model = OneInputNet(lambda m, x: (m.rows(x), m.groups(x)), rows=norm(32, nn.LayerNorm), groups=groups(4))
    noise = torch.randn(1, 32, 16, 32)
    with pytest.warns(xnnquant.XnnquantWarning, match="Nothing was quantized"):
        program = program_of("own", model, [(noise,)], everywhere(None))
    assert "norm" not in outside(program)
    assert least_sqnr(model, program, [(noise + 300,), (1e-4 * noise,), (1e10 * noise,)]) > 70


@pytest.mark.parametrize("flow", ["own", pytest.param("plugin", marks=pytest.mark.slow)])
def test_norms_between_int8_layers_take_any_size(flow):
    def forward(m, x):
        pixels = m.second(m.groups(m.first(x)).relu()).permute(0, 2, 3, 1)
        return m.last(m.rows(pixels))

    layers = {"first": conv(4, 32), "second": conv(32, 32, 1), "last": nn.Linear(32, 8)}
    model = OneInputNet(forward, groups=groups(4), rows=norm(32, nn.LayerNorm), **layers)
    samples = [(torch.randn(size),) for size in [(2, 4, 16, 18), (1, 4, 9, 7), (3, 4, 20, 17)]]
    shapes = ({0: Dim("batch", max=3), 2: Dim("height", min=4, max=20), 3: Dim("width", min=4, max=20)},)
    program = program_of(flow, model, samples, dynamic_shapes=shapes)
    assert "norm" not in outside(program)
    assert least_sqnr(model, program, samples[1:]) > 28


def attention(hide):
    return Net(lambda _, x, keep: hide(x @ x.mT, keep).softmax(-1) @ x)


def tokens_and_mask(length=24):
    """One row of the mask hides all."""
    keep = torch.rand(1, 1, length, length) < 0.5
    keep[..., 0] = True
    keep[:, :, 3] = False
    return torch.randn(1, 2, length, 8), keep


HIDING = {
    "infinity": lambda scores, keep: scores.masked_fill(~keep, -math.inf),
    "the lowest number": lambda scores, keep: torch.where(keep, scores, torch.tensor(LOWEST)),
    "a number among the scores": lambda scores, keep: torch.where(keep, -2.0, scores),
    "a constant mask": lambda scores, _: scores.masked_fill(torch.ones(24, 24).triu(1).bool(), -1e4),
}


@pytest.mark.parametrize("name", HIDING)
def test_hidden_scores_keep_their_result(name):
    counts = converted(attention(HIDING[name]), *tokens_and_mask())
    assert counts["minimum"] == 1
    assert not counts["masked_fill"]


def test_a_mask_that_may_hide_a_nan_is_left_alone():
    scores, keep = torch.randn(2, 24, 24), tokens_and_mask()[1][0]
    model = Net(lambda _, x, keep: x.masked_fill(~keep, -1e9).softmax(-1))
    assert converted(model, scores.masked_fill(~keep, math.nan), keep)["masked_fill"] == 1


def test_so_is_one_that_hides_a_nan_of_the_keys_alone():
    def forward(_, x, keep):
        keys = x / x.norm(dim=-1, keepdim=True)
        return (x @ keys.mT).masked_fill(~keep, -1e9).softmax(-1) @ x

    x, keep = tokens_and_mask()
    x[:, :, -1] = 0
    keep[..., -1] = False
    assert converted(Net(forward), x, keep)["masked_fill"] == 1


def test_a_computed_bias_is_masked_by_its_limits():
    def forward(_, x, keep):
        return F.scaled_dot_product_attention(x, x, x, torch.where(keep, x.tanh() @ x.mT, LOWEST))

    assert converted(Net(forward), *tokens_and_mask())["minimum"] == 1


def test_masks_of_each_kind_run_in_the_delegate():
    def forward(m, x, keep, bias):
        x = m.linear(x)
        by_hand = HIDING["the lowest number"](x @ x.mT, keep).softmax(-1) @ x
        return by_hand, *(F.scaled_dot_product_attention(x, x, x, mask) for mask in (keep, bias))

    def sample(length):
        x, keep = tokens_and_mask(length)
        return x, keep, torch.randn(keep.shape).masked_fill(~keep, -math.inf)

    model, samples = Net(forward, linear=nn.Linear(8, 8)), [sample(24), sample(5), sample(32)]
    assert not converted(copy.deepcopy(model), *samples[0])["any"]
    length = Dim("length", min=4, max=32)
    shapes = (({2: length}, {2: length, 3: length}, {2: length, 3: length}),)
    result = xnnquant.quantize(model, samples[0], samples, quantizer=everywhere(DYNAMIC), dynamic_shapes=shapes)
    assert least_sqnr(model, result.to_pte(), samples[1:]) > 35


def test_a_position_bias_is_masked_by_its_limits():
    def forward(m, ids, keep):
        return torch.where(keep, m.table(ids).permute(2, 0, 1)[None], LOWEST).softmax(-1)

    model, sample = Net(forward, table=nn.Embedding(8, 3)), (torch.randint(8, (24, 24)), tokens_and_mask()[1])
    graph = xnnquant.quantize(model, sample, [sample]).module
    assert torch.ops.aten.minimum.default in operators(graph)
    assert sqnr(model(*sample), graph(*sample)) > 35


def test_a_long_lookup_is_scaled_in_the_delegate():
    model, samples = chain(nn.Embedding(50, 64)), [(torch.randint(50, (2, length)),) for length in (40, 3, 64)]
    result = xnnquant.quantize(model, samples[0], samples, dynamic_shapes=({1: Dim("length", max=64)},))
    program = result.to_pte()
    assert "embedding_byte" not in outside(program)
    assert least_sqnr(result.module, program, samples[1:]) > 120
