"""Attention in float16, on the real runtime. Only Arm's kernels add in float16, so `make test-arm` is the hard test."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import xnnquant
from tests.kit import TARGETS, Net, OneInputNet, draws, everywhere, least_sqnr, sqnr
from xnnquant.annotation.conversion.heads import split_large_attention
from xnnquant.graph import marks
from xnnquant.graph.attention import attentions
from xnnquant.graph.marks import runs_half
from xnnquant.graph.nodes import aten, calls_to, operator_name
from xnnquant.runtime.summary import summarize
from xnnquant.runtime.targets import Call
from xnnquant.runtime.targets.arm import EmulatedArm

LOWEST = torch.finfo(torch.float32).min
WIDTH = 16


def sdpa(_, queries, keys, values, *mask):
    return F.scaled_dot_product_attention(queries, keys, values, *mask, enable_gqa=True)


def spelled_out(step=lambda scores: scores):
    return lambda _, queries, keys, values, *mask: step(queries @ keys.mT / WIDTH**0.5, *mask).softmax(-1) @ values


def tensors(keys=12, rows=12, heads=2):
    return torch.randn(1, heads, rows, WIDTH), torch.randn(1, 2, keys, WIDTH), torch.randn(1, 2, keys, WIDTH)


def in_half(function, samples, **options):
    model = Net(function)
    return model, xnnquant.quantize(model, samples[0], samples, quantizer=everywhere(torch.float16), **options)


def half_operators(result):
    return [operator_name(node.target) for node in result.module.graph.nodes if runs_half(node)]


def on_an_offset():
    queries, keys, values = tensors(keys=1500)
    return queries * 2, keys + 50, values + 3


@pytest.mark.parametrize("function", [sdpa, spelled_out()], ids=["sdpa", "spelled out"])
def test_many_keys_on_an_offset(function):
    model, result = in_half(function, [on_an_offset() for _ in range(4)])
    assert half_operators(result).count("bmm") == 1 + 6
    assert "softmax" in half_operators(result)
    assert summarize(result.to_pte()).delegates == 1
    inputs = on_an_offset()
    for target in TARGETS:
        ((actual,),) = target.run(result.to_pte(), [Call("forward", list(inputs))])
        assert sqnr(model(*inputs) - 3, actual - 3) > 33


def test_scores_that_no_centre_can_save_stay_float32():
    queries, keys, values = tensors()
    _, result = in_half(sdpa, [(queries * 20, keys * 20, values)] * 2)
    assert half_operators(result).count("bmm") == 1
    assert "softmax" not in half_operators(result)


def test_a_short_attention_gets_no_more_steps():
    _, result = in_half(sdpa, [tensors()])
    assert half_operators(result).count("bmm") == 2
    assert not calls_to(result.module, aten.sub.Tensor, aten.slice.Tensor, aten.hardtanh.default)


MASKS = {
    "booleans": (sdpa, lambda allowed: allowed),
    "infinity": (sdpa, lambda allowed: torch.where(allowed, 0.0, -math.inf)),
    "the lowest value": (spelled_out(torch.add), lambda allowed: torch.where(allowed, 0.0, LOWEST)),
    "filled": (spelled_out(lambda scores, mask: scores.masked_fill(mask, LOWEST)), torch.logical_not),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_hides_any_values_and_may_cover_a_whole_row(name):
    function, as_mask = MASKS[name]
    allowed = torch.ones(1, 1, 12, 12, dtype=torch.bool)
    model, result = in_half(function, [(*tensors(), as_mask(allowed))])
    assert half_operators(result).count("bmm") == 2
    allowed = allowed & (torch.arange(12) < 9)
    queries, keys, values = tensors()
    keys[:, :, 9:] *= 1e6
    values[:, :, 9:] *= 1e6
    padded = queries, keys, values, as_mask(allowed)
    with_an_empty_row = *tensors(), as_mask(allowed & (torch.arange(12) > 0)[:, None])
    assert least_sqnr(model, result.to_pte(), [padded, with_an_empty_row]) > 50


def test_padding_is_no_part_of_a_centre():
    def padded():
        queries, keys, values = tensors(keys=64)
        is_real = torch.arange(64)[:, None] < 40
        return queries, torch.where(is_real, keys + 50, -50.0), values, is_real.T.clone()

    model, result = in_half(sdpa, [padded() for _ in range(4)])
    assert half_operators(result).count("bmm") == 2
    assert least_sqnr(model, result.to_pte(), [padded()]) > 50


def test_keys_get_no_centre_under_a_cap():
    def capped():
        queries, keys, values = tensors()
        return queries, keys + 5, values

    model, result = in_half(spelled_out(lambda scores: (scores / 5).tanh() * 5), [capped() for _ in range(4)])
    assert half_operators(result).count("bmm") == 2
    inputs = capped()
    assert sqnr(model(*inputs), result.module(*inputs)) > 100


@pytest.mark.parametrize(("longest", "products"), [(512, 2), (4096, 1)])
def test_grouped_heads_over_a_variable_length(longest, products):
    length = Dim("keys", max=longest)
    shapes = ((None, {2: length}, {2: length}),)
    model, result = in_half(sdpa, [tensors(heads=4)], dynamic_shapes=shapes)
    assert half_operators(result).count("bmm") == products
    assert least_sqnr(model, result.to_pte(), [tensors(keys, heads=4) for keys in (3, longest, 40)]) > 40


def test_the_pieces_of_a_large_attention_keep_float16_and_the_chunks():
    inputs = tensors(keys=512)
    model, result = in_half(sdpa, [inputs])
    split_large_attention(result.module, most_scores=6 * 512)
    assert half_operators(result).count("softmax") == 4
    assert half_operators(result).count("bmm") == len(calls_to(result.module, aten.bmm.default)) == 4 * 3
    torch.testing.assert_close(result.module(*inputs), model(*inputs))


@pytest.mark.arm
def test_the_measured_noise_is_that_of_arms_kernels():
    queries, keys, values = tensors(keys=1500, rows=16)
    inputs = queries * 2, keys, values  # so that many weights are too small for float16
    model, result = in_half(sdpa, [inputs])
    (attention,) = attentions(result._program.float_graphs["forward"])
    expected = model(*inputs)
    scores = inputs[0] @ inputs[1].mT / WIDTH**0.5
    noisy = scores + torch.randn_like(scores) * attention.scores.meta[marks.HALF_NOISE].sqrt()
    noise = (noisy.softmax(-1) @ inputs[2] - expected).square().mean() + attention.result.meta[marks.HALF_NOISE].mean()
    ((actual,),) = EmulatedArm("cortex-a76").run(result.to_pte(), [Call("forward", list(inputs))])
    assert float((actual - expected).square().mean() / noise) == pytest.approx(1, abs=0.5)


@pytest.mark.parametrize(("longest", "products"), [(512, 2), (4096, 1)])
def test_the_default_puts_an_attention_that_is_most_of_the_work_into_float16(longest, products):
    def attend(m, x):
        x = F.layer_norm(x, [WIDTH])
        return m.out(F.scaled_dot_product_attention(x, m.key(x), x))

    model = OneInputNet(attend, key=nn.Linear(WIDTH, WIDTH), out=nn.Linear(WIDTH, WIDTH))
    samples = draws(1, 256, WIDTH)
    shapes = ({1: Dim("tokens", max=longest)},)
    for target, count in (("phone", products), ("x86", 0)):
        result = xnnquant.quantize(model, samples[0], samples, dynamic_shapes=shapes, target=target)
        assert half_operators(result).count("bmm") == count
