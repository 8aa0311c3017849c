"""Each family follows its own `forward` through prefill and decoding, and starts afresh at position 0."""

import copy
import functools

import pytest
import torch

import xnnquant
from tests.hub.families import FAMILIES, FLOORS
from tests.hub.kit import (
    PIECES,
    byte_tokenizer,
    logits_of_pieces,
    quantized,
    random_texts,
    run_in_pieces,
    saved,
    sqnr_in_pieces,
    tiny_model,
)
from tests.kit import assert_same_state, precisions, sqnr
from xnnquant.hub.search import TaskSearch
from xnnquant.hub.text import cached, experts, preparation
from xnnquant.hub.text import windows as text
from xnnquant.runtime.targets import HOST

WORKING = [family for family, each in FAMILIES.items() if not each.refusal]
QUICK = "llama", "gemma3_text", "lfm2", "mixtral"
TEXTS = 9


def worst_piece(expected, found):
    """The SQNR of the piece that is worst in a typical text. In a few texts, a near tie swaps an expert."""
    each_call = torch.tensor([sqnr(*pair) for pair in zip(expected, found, strict=True)])
    return each_call.view(-1, len(PIECES)).median(0).values.min()


@pytest.fixture
def in_int8(monkeypatch):
    """Gets each build's program with all layers in int8, in which a small fault is not lost in the rounding."""
    programs, best = [], TaskSearch.best

    def both(search, *limits):
        programs.append(search.in_int8({}))
        return best(search, *limits)

    monkeypatch.setattr(TaskSearch, "best", both)
    return programs


@pytest.mark.parametrize(
    "family", [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in WORKING]
)
def test_each_family_gives_its_own_logits_from_its_state(family, in_int8, request):
    model = tiny_model(family)
    before, settings = copy.deepcopy(model.state_dict()), model.config.to_dict()
    attention = model.config._attn_implementation
    result = quantized(model, calibration=None, recovery=xnnquant.Recovery(rotate=True))
    program = result._program
    assert sqnr_in_pieces(program.float_graphs, model) > 80
    least_in_int8, least_at_four_bits = FLOORS[family]
    tokens = random_texts(TEXTS)
    expected = logits_of_pieces(model, tokens)
    assert worst_piece(expected, run_in_pieces(in_int8[0].graphs, tokens)) > least_in_int8
    assert sqnr(expected, run_in_pieces(program.graphs, tokens)) > least_at_four_bits
    assert ("rotation" in {gain.technique for gain in program.gains}) == FAMILIES[family].is_rotated
    found = precisions(program.graphs["forward"])
    assert sum("int4" in each for each in found.values()) >= 3
    of_experts = [each for name, each in found.items() if ".experts." in name and name.endswith("_proj")]
    assert all("int" in each for each in of_experts)
    assert bool(of_experts) == ("xperts" in FAMILIES[family].has)
    assert_same_state(model, before)
    assert model.config.to_dict() == settings
    assert model.config._attn_implementation == attention
    if FAMILIES[family].is_run or request.config.getoption("--run-families"):
        on_the_runtime = run_in_pieces(functools.partial(HOST.run, in_int8[0].build().program), tokens)
        assert worst_piece(expected, on_the_runtime) > least_in_int8
        assert sqnr(expected, run_in_pieces(functools.partial(HOST.run, result.to_pte()), tokens)) > least_at_four_bits
        were_made_dense = bool(experts.make_experts_dense(tiny_model(family)))  # some compute them all anyway
        has_a_note = any("all 4 experts" in note and "% of a token" in note for note in result.report.notes)
        assert has_a_note == were_made_dense


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - set(WORKING)))
def test_the_others_are_refused_before_the_long_work(family, monkeypatch):
    monkeypatch.delattr(text, "cut_into_windows")
    with pytest.raises(xnnquant.ModelError, match=FAMILIES[family].refusal):
        quantized(tiny_model(family))


def test_a_vision_language_folder_gives_its_text_half(tmp_path):
    model = tiny_model("smolvlm")
    only_parts = "{% for m in messages %}<turn>{% for p in m.content %}{{ p.text }}{% endfor %}<end>{% endfor %}"
    program = quantized(saved(tmp_path, model, byte_tokenizer(only_parts)), tokenizer=None)._program
    assert sqnr_in_pieces(program.float_graphs, model) > 80
    assert not [name for name in precisions(program.graphs["forward"]) if "vision" in name]
    assert any("'<turn>{text}<end>'" in note for note in program.notes)


@torch.no_grad()
def test_an_attention_that_asks_its_cache_for_the_position_gets_it():
    """Llama 4's temperature rises every `floor_scale` tokens, in its layers without rotation."""
    model = tiny_model("llama4_text", no_rope_layers=[0], floor_scale=10, attn_scale=1.0)
    tokens = random_texts(1)
    expected = logits_of_pieces(model, tokens)
    stepping = cached.CachedModel(preparation.rewired(model)[0], context=24, chunk=9)
    found = [stepping(tokens[:, start:end], torch.tensor([start]))[:, -1] for start, end in PIECES]
    assert sqnr(expected, torch.cat(found)) > 80


@torch.no_grad()
def test_experts_in_several_bundles_with_biases_give_the_same(monkeypatch):
    monkeypatch.setattr(experts, "_WIDEST", 300)
    model, tokens = tiny_model("gpt_oss"), torch.randint(256, [1, 9])
    expected = model(tokens).logits
    assert [len(each) for each in experts.make_experts_dense(model).values()] == [2, 2]
    torch.testing.assert_close(model(tokens).logits, expected, atol=1e-4, rtol=0)
