"""Each rewrite keeps the float result, and leaves the operators that it should."""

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
    chain,
    conv,
    deploy,
    everywhere,
    exported,
    images,
    least_sqnr,
    norm,
    sqnr,
    tokens,
)
from xnnquant.graph.nodes import operator_name


def rewritten(model, inputs, chosen=STATIC):
    """The counts of the operators that are left."""
    twin = copy.deepcopy(model)
    graph = everywhere(chosen).transform_for_annotation(exported(model, inputs))
    for _ in range(2):  # the second call sees what the first did to the buffers
        torch.testing.assert_close(graph(*copy.deepcopy(inputs)), twin(*copy.deepcopy(inputs)), atol=2e-5, rtol=1e-4)
    calls = [node for node in graph.graph.nodes if node.op == "call_function"]
    assert all(node.meta.get("nn_module_stack") and node.meta.get("from_node") for node in calls if node.users)
    return Counter(operator_name(node.target) for node in calls)


@pytest.mark.parametrize(
    ("layer", "after", "shape"),
    [
        (lambda: conv(bias=False), lambda: norm(eps=0.1), (2, 4, 8, 8)),
        (lambda: nn.ConvTranspose2d(4, 6, 2, groups=2), lambda: norm(6), (2, 4, 8, 8)),
        (lambda: nn.Conv1d(4, 4, 3), lambda: norm(4, nn.BatchNorm1d, affine=False), (2, 4, 8)),
        (lambda: nn.Linear(4, 6), lambda: norm(6, nn.BatchNorm1d), (3, 4)),
    ],
)
def test_batch_norm_folds(layer, after, shape):
    assert rewritten(chain(layer(), after()), (torch.randn(shape),)).total() == 1


def test_batch_norm_over_another_dimension_than_the_linears_does_not_fold():
    counts = rewritten(chain(nn.Linear(6, 6), norm(6, nn.BatchNorm1d)), (torch.randn(2, 6, 6),))
    assert counts == {"linear": 1, "mul": 1, "add": 1}


def test_a_scale_and_shift_fold_only_along_the_channels():
    def scaled(shape):
        return Net(lambda m, x: (m.k * m.c(x) - m.k) / 2 + 1, c=conv(bias=False), k=torch.randn(shape))

    assert rewritten(scaled((4, 1, 1)), images(size=4)) == {"conv2d": 1}
    assert rewritten(scaled((4,)), images(size=4))["mul"] == 2


@pytest.mark.parametrize("chosen", [DYNAMIC, STATIC], ids=["dynamic", "static"])
@pytest.mark.parametrize(
    "activations",
    [(nn.ReLU, nn.Hardtanh), (nn.Hardtanh, nn.ReLU), (nn.Hardsigmoid, nn.ReLU6), (nn.Hardtanh, nn.ReLU6, nn.ReLU)],
    ids=lambda kinds: " ".join(kind.__name__ for kind in kinds),
)
def test_each_activation_of_a_row_is_applied(activations, chosen):
    model, sample = chain(nn.Linear(16, 16), *(kind() for kind in activations)), 4 * torch.randn(32, 16)
    program = xnnquant.quantize(model, sample, [sample], quantizer=everywhere(chosen)).to_pte()
    assert least_sqnr(model, program, [(sample,)]) > 30


def test_even_padding_joins_the_conv():
    assert rewritten(chain(nn.ZeroPad2d((2, 2, 1, 1)), conv()), images()) == {"conv2d": 1}


def test_no_op_copies_casts_and_expands_go():
    model = Net(lambda m, x: m.c(x).clone().contiguous().float().expand(2, -1, 8, 8)[:].detach().relu(), c=conv())
    assert rewritten(model, images()) == {"conv2d": 1, "relu": 1}


def test_a_padding_by_nothing_goes():
    model = Net(lambda m, x: m.c(F.pad(x, (0, 0, 0, 0), "reflect")), c=conv())
    assert rewritten(model, images()) == {"conv2d": 1}


def cache(m, x):
    old = m.state.clone()
    m.state[:, :2] += x[:, :2]
    m.other.copy_(old)
    return old, m.state * 2, m.other + 1


def test_writes_to_buffers_end_as_one_store_each():
    model = Net(cache, state=torch.ones(2, 6, 16), other=torch.zeros(2, 6, 16))
    rewritten(copy.deepcopy(model), tokens())
    graph = everywhere(STATIC).transform_for_annotation(exported(model, tokens())).graph
    stores = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    assert sorted(store.args[0].target for store in stores) == ["other", "state"]


def test_a_write_does_not_reach_a_reshape_that_copied():
    def forward(_, x):
        y = x * 2
        copied, viewed = y.mT.reshape(-1), y.reshape(-1)
        y.diagonal(dim1=1, dim2=2).fill_(5)
        viewed[:3] = 7
        return copied, viewed, y

    assert rewritten(Net(forward), tokens())["index_put"] == 2


def heads(count, length=5):
    return torch.randn(2, count, length, 8)


def dead_row_mask():
    mask = torch.rand(2, 1, 5, 7) > 0.3
    mask[0, 0, 2] = False
    return mask


ATTENTION = {
    "plain": lambda: ((heads(4), heads(4, 7), heads(4, 7)), {"scale": 0.7}),
    "causal": lambda: ((heads(4), heads(4, 7), heads(4, 7)), {"is_causal": True}),
    "grouped": lambda: ((heads(4), heads(2), heads(2)), {"is_causal": True, "enable_gqa": True}),
    "boolean": lambda: ((heads(4), heads(4, 7), heads(4, 7), dead_row_mask()), {}),
    "additive": lambda: ((heads(4), heads(4, 7), heads(4, 7), torch.where(dead_row_mask(), 0.5, -math.inf)), {}),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_lowers_without_portable_operators_of_its_own(name):
    inputs, options = ATTENTION[name]()

    def forward(m, query, *rest):
        for _ in range(len(inputs) - 2):  # two layers, where there is a mask to share
            query = m.out(F.scaled_dot_product_attention(query, *rest, **options))
        return query

    model = Net(forward, out=nn.Linear(8, 8))
    assert rewritten(model, inputs, DYNAMIC)["any"] == (len(inputs) == 4)  # the mask is built once, or is constant
    outcome = deploy("plugin", model, inputs, DYNAMIC)
    assert outcome.sqnr > 35
    assert outcome.is_one_delegate or len(inputs) == 4, outcome.summary
    assert max(outcome.summary.operators_outside.values(), default=0) <= 2


def test_multihead_attention_with_a_padding_mask():
    model = Net(
        lambda m, x, y, pad: m.attention(x, y, y, key_padding_mask=pad, need_weights=False)[0],
        attention=nn.MultiheadAttention(16, 2, batch_first=True),
    )
    inputs = (*tokens(), *tokens(), torch.arange(12).view(2, 6) > 8)
    shared = {0: Dim("batch", max=8), 1: Dim("length", max=32)}
    outcome = deploy("own", model, inputs, DYNAMIC, dynamic_shapes=((shared,) * 3,))
    assert outcome.sqnr > 33
    assert not outcome.float_layers
    assert "aten::bmm" not in outcome.summary.operators_outside


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_recurrent_cells_become_linears(kind):
    assert (
        rewritten(Net(lambda m, x: m.cell(x, m.cell(x)), cell=kind(16, 8)), (torch.randn(3, 16),), DYNAMIC)["linear"]
        == 3
    )


@pytest.mark.parametrize("chosen", [STATIC, DYNAMIC])
@pytest.mark.parametrize(
    "pool",
    [
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d((2, 3), 1, 1, divisor_override=2),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AdaptiveAvgPool2d((4, 2)),
        nn.Upsample(size=(16, 24)),
        nn.Upsample(scale_factor=(1, 3), mode="nearest-exact"),
    ],
)
def test_pooling_and_upsampling_keep_their_result(pool, chosen):
    counts = rewritten(chain(conv(), pool), images(), chosen)
    assert not counts.keys() & {"adaptive_avg_pool2d", "upsample_nearest2d"}


@pytest.mark.parametrize(("pool", "convs"), [((4, 1), 2), ((5, 1, 2), 2), ((5, 2), 1), ((5, 1), 1), ((6, 2, 1), 1)])
def test_only_a_small_average_pool_becomes_a_conv(pool, convs):
    assert rewritten(chain(conv(), nn.AvgPool2d(*pool)), images())["conv2d"] == convs


@pytest.mark.parametrize("size", [Dim.DYNAMIC(max=16), 2 * Dim("half", min=2, max=8)])
def test_a_pixel_unshuffle_at_variable_sizes(size):
    model, (small,), (large,) = chain(nn.PixelUnshuffle(2), nn.ReLU(), conv(16)), images(size=8), images(size=12)
    result = xnnquant.quantize(model, small, [small, large], dynamic_shapes=({2: size, 3: size},))
    assert sqnr(model(large), result.module(large)) > 30


@pytest.mark.parametrize("number", [3.4028235e38, -1e39])
def test_a_scalar_beyond_float32_rounds_as_in_torch(number):
    rewritten(Net(lambda m, x: m.fc(x) + (x * number).sign() + x / number, fc=nn.Linear(16, 16)), tokens())


def test_a_square_with_a_float_exponent_stays_in_the_delegate():
    assert deploy("plugin", Net(lambda m, x: m.a(x) ** 2.0, a=conv()), images()).is_one_delegate
