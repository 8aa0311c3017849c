"""Operators without a kernel become others with the same result."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import linalg, nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import xnnquant
from tests.kit import STATIC, Net, OneInputNet, everywhere, exported, operators, program_of, run
from xnnquant.annotation.rewrites.decompositions import _FORMULAS

EDGES = torch.tensor([-math.inf, -1e30, -2.5, -1e-30, -0.0, 0.0, 1e-30, 0.125, 2.5, 2.9, 3.1, 8.0, 1e30, math.inf])
PICKS = torch.tensor([2, 0, 2, 2, 3])

OF_EDGES = {
    "exp2": lambda x: (x.exp2(), torch.logaddexp2(x, x[:, None]), x.ldexp(PICKS[:, None] * -9)),
    "erfc": torch.erfc,
    "signs": lambda x: (x.signbit(), x.angle(), x.copysign(x[:, None]), x.copysign(-0.0)),
    "hypot": lambda x: x.hypot(x[:, None]),
    "fmax": lambda x: (x.sqrt().fmax(x.sqrt()[:, None]), x.sqrt().fmin(x.log()[:, None])),
    "round": lambda x: (x.round(decimals=2), (x * 7).round(decimals=-1)),
    "rrelu": F.rrelu,
    "cummax": lambda x: (x.flip(0).sqrt().cummax(0), x.abs().roll(7).cummax(-1)),
    "logcumsumexp": lambda x: x.logcumsumexp(0),
    "searchsorted": lambda x: (torch.searchsorted(x[2:-1], x.view(2, 7)), torch.searchsorted(x, 2.5, side="right")),
    "histc": lambda x: (x.histc(5, -2.5, 10), x[2:-2].histc(3), x[2:3].histc(4)),
}
OF_ROWS = {
    "cumprod": lambda x: (x.cumprod(1), x.cumprod(-1), (x > -1).cumprod(2), x[:1].cumprod(0)),
    "shifts": lambda x: ((x * 50).int() << 2, (x * 50).long() >> 3, PICKS << (x > 0).long()),
    "quantile": lambda x: (x.quantile(0.3), x.quantile(x[0, 0].sigmoid(), 1, True, interpolation="nearest")),
    "searchsorted by rows": lambda x: torch.searchsorted(x.abs().cumsum(-1), x + 2, right=True, out_int32=True),
    "adaptive max pools": lambda x: (
        F.adaptive_max_pool1d(x, 3),
        F.adaptive_max_pool2d(x.round(), (3, 7), return_indices=True),
        F.adaptive_max_pool3d(x[None], (1, 3, 2), return_indices=True),
    ),
    "scatter_reduce": lambda x: [
        x.scatter_reduce(2, PICKS.expand(2, 3, 5), x * 2, how, include_self=own)
        for how, own in (("sum", False), ("mean", True), ("amax", False), ("amin", True))
    ],
    "index_reduce": lambda x: x.index_reduce(1, PICKS[:4], x.sin(), "mean", include_self=False),
    "int32 indices": lambda x: x.gather(2, PICKS.int().expand(2, 4, 5)).scatter(1, PICKS.int().view(1, 1, 5), 7),
    "put": lambda x: x.put(PICKS, x[0, 0], accumulate=True),
    "diagonal_scatter": lambda x: (
        x.diagonal_scatter(x[:, 0, :3], -1, 1, 2),
        x.diagonal_scatter(x[:, :, 0].T, 1, 0, 2),
    ),
    "products": lambda x: (
        x[0, :, 0].addmv(x[0], x[1, 0], alpha=2),
        x[0, :, :4].addbmm(x, x.mT, beta=3),
        F.bilinear(x[0, :, :4], x[1], x.cos(), x[:, 0, 0]),
        x.dist(x[0], 3),
    ),
    "inverse": lambda x: (x[..., :4].inverse(), linalg.solve(x[:, :2, :2], x[0, 0, :2]), x[:, :1, :1].inverse()),
    "determinant": lambda x: (x[:, :3, :3].det(), x[0, :1, :2].expand(2, 2).det()),
}
DRAWS = {  # each with the mean and the standard deviation of its values
    "rand_like": (torch.rand_like, 0.5, 12**-0.5),
    "randn_like": (torch.randn_like, 0, 1),
    "normal": (lambda x: torch.normal(x, 2.0) + torch.empty_like(x).normal_(1, 1), 1.25, 5**0.5),
    "uniform": (lambda x: x.clone().uniform_(1, 3), 2, 3**-0.5),
    "exponential": (lambda x: x.clone().exponential_(2), 0.5, 0.5),
    "bernoulli": (torch.bernoulli, 0.25, 3**0.5 / 4),
    "randint": (lambda x: torch.randint(-1, 2, x.shape), 0, (2 / 3) ** 0.5),
    "randperm": (lambda x: torch.randperm(len(x)) / len(x), 0.5, 12**-0.5),
    "multinomial": (lambda x: torch.stack([1 - x, x], 1).multinomial(1), 0.25, 3**0.5 / 4),
    "multinomial with repeats": (lambda x: (x[:2] + PICKS[:2] / 4).multinomial(4000, True), 0.25, 3**0.5 / 4),
}


def rewritten(function, sample, **options):
    graph = exported(OneInputNet(lambda _, x: function(x)), (sample,), **options)
    graph = everywhere(STATIC).transform_for_annotation(graph)
    assert not set(operators(graph)) & set(_FORMULAS)
    return graph


def assert_same(actual, expected, atol=1e-5):
    torch.testing.assert_close(tree_leaves(actual), tree_leaves(expected), rtol=1e-4, atol=atol, equal_nan=True)


@pytest.mark.parametrize("name", OF_EDGES)
def test_infinities_zeros_and_ties(name):
    assert_same(rewritten(OF_EDGES[name], EDGES)(EDGES), OF_EDGES[name](EDGES), atol=1e-35)


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", OF_ROWS)
def test_rows(name):
    sample = torch.randn(2, 4, 5)
    assert_same(rewritten(OF_ROWS[name], sample)(sample), OF_ROWS[name](sample))


@pytest.mark.parametrize("name", DRAWS)
def test_draws(name):
    function, mean, deviation = DRAWS[name]
    sample = torch.full([4000], 0.25)
    drawn = rewritten(function, sample)(sample)
    assert (drawn.shape, drawn.dtype) == (function(sample).shape, function(sample).dtype)
    assert drawn.float().mean() == pytest.approx(mean, abs=0.1 * deviation)
    assert drawn.float().std() == pytest.approx(deviation, rel=0.1)


def of_any_length(x):
    edges = x.abs().cumsum(1)
    return x.cumprod(1), torch.searchsorted(edges, x + 2), F.adaptive_max_pool1d(x, 3), x.quantile(0.4, 1)


def test_a_variable_length():
    graph = rewritten(of_any_length, torch.randn(2, 7), dynamic_shapes=({1: Dim("length", max=16)},))
    for length in (2, 9, 16):
        sample = torch.randn(2, length)
        assert_same(graph(sample), of_any_length(sample))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:index_reduce")
def test_they_run_on_the_runtime():
    def forward(m, x, edges, rows):
        of_edges = [OF_EDGES[name](edges) for name in ("exp2", "signs", "hypot", "histc")]
        of_rows = [OF_ROWS[name](rows) for name in ("shifts", "scatter_reduce", "int32 indices", "determinant")]
        return m.fc(x), of_edges, of_rows

    model, inputs = Net(forward, fc=nn.Linear(8, 8)), (torch.randn(2, 8), EDGES, torch.randn(2, 4, 5))
    finite = inputs[0], EDGES.clamp(-9, 9), inputs[2]
    program = xnnquant.quantize(model, finite, [finite]).to_pte()
    assert_same(run(program, inputs)[1:], model(*inputs)[1:])


@pytest.mark.slow
def test_the_plugin_flow_lowers_them():
    model = Net(lambda m, x, y: (m.fc(x) + 0 * torch.randn_like(x), y.cumprod(1)), fc=nn.Linear(8, 8))
    inputs = torch.randn(2, 8), torch.randn(2, 4)
    assert_same(run(program_of("plugin", model, [inputs]), inputs)[1], model(*inputs)[1])
