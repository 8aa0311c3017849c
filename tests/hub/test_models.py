"""Which models and which text `quantize_language_model` takes. These simulate, and `test_programs.py` runs."""

import math
import sys

import pytest
import torch
from torch import nn

import xnnquant
from tests.hub.kit import TEMPLATE, byte_tokenizer, quantized, tiny_model
from tests.kit import DYNAMIC, config, precisions
from xnnquant import CalibrationError, ConfigError, ModelError, XNNPACKQuantizer, quantize_language_model
from xnnquant.engine.calibration.dataset import Sample
from xnnquant.engine.calibration.runner import peak_bytes
from xnnquant.graph.attributes import state_of
from xnnquant.graph.layers import layers
from xnnquant.hub.text import windows as text
from xnnquant.hub.text.cached import use_state
from xnnquant.hub.text.chat import turns
from xnnquant.hub.text.graphs import inputs_at


def test_selectors_are_kept_and_the_rest_is_chosen():
    quantizer = XNNPACKQuantizer().set_module_name("*.down_proj", None).set_module_name("*.up_proj", DYNAMIC)
    found = precisions(quantized(tiny_model(), quantizer=quantizer)._program.graphs["forward"])
    names = (f"model.layers.0.mlp.{name}_proj" for name in ("down", "up", "gate"))
    assert [found[name] for name in names] == ["float", "dynamic int8", "dynamic int4"]


def test_the_model_writes_the_same_varied_text_each_time():
    model, state = tiny_model(), torch.get_rng_state()
    use_state(model)
    first, second = (torch.stack(text.write_windows(model, byte_tokenizer(), count=8, length=32)) for _ in range(2))
    assert first.equal(second)
    assert len(first.unique(dim=0)) == 8
    assert byte_tokenizer().decode(first[3]).startswith("<turn>Explain")
    assert torch.get_rng_state().equal(state)


def test_todays_date_does_not_reach_the_calibration_text():
    model, tokenizer = tiny_model(), byte_tokenizer("{{ strftime_now('%Y') }}" + TEMPLATE)
    use_state(model)
    written = text.write_windows(model, tokenizer, count=4, length=16)[3]
    given = text.cut_into_windows([turns("Hello there", "Hi")], tokenizer, model, count=3, length=16)[0]
    assert tokenizer.decode(written[:8]) == tokenizer.decode(given[:8]) == "01 Janua"


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (lambda: tiny_model("bert", is_decoder=False), {}, ModelError, "cache of keys"),
        (lambda: tiny_model().model, {}, ModelError, "not a causal language model"),
        (lambda: nn.Linear(2, 2), {}, ModelError, "use quantize_submodules"),
        (lambda: tiny_model("gpt2"), {"context": 49}, ConfigError, "48 positions"),
        (tiny_model, {"context": 0}, ConfigError, "context=0"),
        (tiny_model, {"max_kl": 0}, ConfigError, "max_kl=0 must be a positive"),
        (tiny_model, {"device": "cuda:99"}, ConfigError, "device='cuda:99' cannot be used"),
        (tiny_model, {"max_bytes": "1MB"}, ConfigError, "positive number of bytes"),
        (tiny_model, {"max_bytes": 1000}, ConfigError, r"smallest possible has at most \d+ bytes"),
        (tiny_model, {"calibration": ["", " "]}, CalibrationError, "has 0 tokens"),
        (tiny_model, {"calibration": [b"bytes"]}, CalibrationError, "holds a bytes"),
        (tiny_model, {"calibration": "missing.txt"}, CalibrationError, "Cannot read"),
        (lambda: tiny_model(vocab_size=100, eos_token_id=1), {}, ConfigError, "Pass this model's tokenizer"),
    ],
)
def test_refusals_name_the_cause(make, options, error, message):
    with pytest.raises(error, match=message):
        quantized(make(), **options)


def test_a_missing_tokenizer_or_library_is_named(monkeypatch):
    with pytest.raises(ConfigError, match="Pass tokenizer="):
        quantize_language_model(tiny_model())
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(xnnquant.XnnquantError, match="pip install 'transformers"):
        quantize_language_model("any")


def test_rotation_is_kept_where_plain_rounding_is_too_poor_to_judge_it():
    model = tiny_model()
    model.model.norm.weight.data *= 10
    assert "rotation" in {gain.technique for gain in quantized(model, max_kl=math.inf)._program.gains}


@pytest.mark.slow
def test_a_ruined_program_is_not_saved(tmp_path):
    model = tiny_model()
    model.model.norm.weight.data *= 30  # so that it is sure of each token
    three_levels = XNNPACKQuantizer().set_global(config(True, is_dynamic=True, weight_qmin=-1, weight_qmax=1))
    result = quantized(model, quantizer=three_levels)
    with pytest.raises(xnnquant.ProgramError, match="too inaccurate: its KL"):
        result.save(tmp_path / "out")
    assert not list(tmp_path.iterdir())
    assert result.to_pte(min_sqnr=-100)


@pytest.mark.slow
def test_rounding_holds_one_layers_cache_at_a_time():
    """Otherwise memory leaves room for only a few windows of text."""
    program = quantized(tiny_model(num_hidden_layers=4), context=2048)._program
    graph, sample = program.float_graphs["forward"], Sample("forward", inputs_at(torch.arange(4)))
    caches = sum(each.nbytes for each in state_of(graph).values())
    assert peak_bytes(graph, sample, [layer.node.name for layer in layers(graph)]) < caches / 3
