"""A program has NaN and infinity where the model has them, whatever the rewrites have made of its operators."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import xnnquant
from tests.kit import STATIC, TARGETS, OneInputNet, conv, everywhere, exported, program_of
from xnnquant.annotation.rewrites import rewrite_float_operators
from xnnquant.runtime.summary import summarize
from xnnquant.runtime.targets import Call


def with_holes(*sizes):
    """Each kind in a channel of its own, and far from the others."""
    x = torch.randn(1, 4, *sizes)
    x[0, 0, 1, 2] = math.nan
    x[0, 1, 4, 9] = math.inf
    x[0, 2, 6, 5] = -math.inf
    return x


def assert_same_on_the_runtime(function, x, *, shapes=None):
    model = OneInputNet(lambda m, x: (m.conv(x), *function(x)), conv=conv())
    program = program_of("own", model, [(torch.rand_like(x) + 1,)], dynamic_shapes=shapes)
    for target in TARGETS:
        (results,) = target.run(program, [Call("forward", [x])])
        torch.testing.assert_close(results[1:], list(function(x)), atol=1e-4, rtol=1e-4, equal_nan=True)
    return " ".join(summarize(program).operators_outside)


def test_maxima_softmaxes_and_powers():
    def forward(x):
        reductions = x.amax(1), x.amin(2), x.softmax(1), x.log_softmax(-1), torch.linalg.vector_norm(x, dim=-1)
        return *reductions, x**0.5, x**1.5, x**-0.3, 2**x, torch.complex(x, x.tanh()).abs()

    outside = assert_same_on_the_runtime(forward, with_holes(16, 16))
    assert not any(name in outside for name in ("amax", "amin", "softmax", "pow"))


def test_resizes():
    def forward(x):
        inner = x[:, :, 1:-1]  # at the first and last line, PyTorch adds an infinity to itself with both signs
        shrunk = F.interpolate(x, (5, 23), mode="bicubic", antialias=True)
        tripled = F.interpolate(inner, scale_factor=3, mode="bicubic")  # some of whose weights are zero
        return shrunk, tripled.isfinite(), tripled.nan_to_num(0, 0, 0), F.interpolate(x, None, 1.5, "bilinear")

    assert "upsample" not in assert_same_on_the_runtime(forward, with_holes(11, 71))


@pytest.mark.parametrize("antialias", [False, True])
def test_a_resize_of_variable_size(antialias):
    def forward(x):
        return [F.interpolate(x, (7, 9), mode="bicubic", antialias=antialias).nan_to_num(9, 9, 9)]

    model = OneInputNet(lambda _, x: forward(x))
    shapes = ({2: Dim("height", min=4, max=24), 3: Dim("width", min=4, max=24)},)
    graph = everywhere(STATIC).transform_for_annotation(exported(model, (with_holes(8, 12),), dynamic_shapes=shapes))
    rewrite_float_operators(graph)
    graph.recompile()
    x = with_holes(20, 22)
    torch.testing.assert_close(graph(x), model(x), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("antialias", [False, True])
def test_a_resize_of_variable_size_on_the_runtime(antialias):
    def forward(x):
        return [F.interpolate(x, None, 1.5, "bicubic", antialias=antialias).nan_to_num(9, 9, 9)]

    shapes = ({2: Dim.DYNAMIC(min=4, max=24), 3: Dim.DYNAMIC(min=4, max=24)},)
    assert_same_on_the_runtime(forward, with_holes(10, 14), shapes=shapes)


def test_after_int8_nothing_is_added():
    def forward(m, x):
        features = m.conv(x)
        return features.amax(1), F.interpolate(features, 20, mode="bicubic")

    x = torch.randn(1, 4, 16, 16)
    graph = xnnquant.quantize(OneInputNet(forward, conv=conv()), (x,), [(x,)], quantizer=everywhere(STATIC)).module
    assert not any(name in graph.code for name in ("aten.abs", "aten.index_select"))
