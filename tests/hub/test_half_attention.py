"""A decoder's attention in float16."""

import functools

import pytest

import xnnquant
from tests.hub.kit import quantized, sqnr_in_pieces, tiny_model
from tests.kit import TARGETS
from xnnquant.graph.attention import attentions
from xnnquant.graph.attributes import state_of
from xnnquant.graph.marks import runs_half
from xnnquant.runtime.summary import summarize


def half_products(result):
    """For each layer, whether its scores and its sum of values are float16."""
    found = attentions(result._program.float_graphs["forward"])
    return [(runs_half(each.scores), runs_half(each.result)) for each in found]


@pytest.mark.slow
def test_it_is_as_good_as_in_float32_which_x86_keeps():
    model = tiny_model(num_hidden_layers=2)
    for_a_phone, for_x86 = (quantized(model, max_bytes=1 << 30, target=each) for each in ("phone", "x86"))
    assert half_products(for_a_phone) == [(True, True)] * 2
    assert half_products(for_x86) == [(False, False)] * 2
    least = sqnr_in_pieces(for_x86._program.graphs, model, 16) - 2
    program = for_a_phone._program.build().program
    summaries = summarize(program), summarize(for_x86._program.build().program)
    assert len({(each.delegates, str(each.operators_outside)) for each in summaries}) == 1
    for target in TARGETS:
        assert sqnr_in_pieces(functools.partial(target.run, program), model, 16) > least


def test_a_product_stays_float32_where_float16_would_harm_it():
    model = tiny_model("qwen2", num_hidden_layers=2)
    model.model.layers[0].self_attn.k_proj.bias.data += 300
    model.model.layers[1].self_attn.v_proj.bias.data += 5000
    result = quantized(model, recovery=xnnquant.Recovery(smooth=False))
    assert half_products(result) == [(False, True), (True, False)]
    caches = state_of(result._program.graphs["forward"])
    assert caches["kv_cache.keys_0"].shape == caches["kv_cache.keys_1"].mT.shape != caches["kv_cache.keys_1"].shape


@pytest.mark.slow
def test_values_are_summed_in_float32_over_a_long_context():
    result = quantized(tiny_model(max_position_embeddings=8192), context=8192)
    assert half_products(result) == [(True, False)]
