"""Which models and which text `quantize_language_model` takes. These simulate, and `test_programs.py` runs."""

import copy
import sys

import pytest
import torch
from torch import nn

import xnnquant
from tests.kit import DYNAMIC, assert_same_state, config, precisions, sqnr
from tests.tasks.kit import FAMILIES, byte_tokenizer, tiny_model, transformers
from xnnquant import CalibrationError, ConfigError, ModelError, XNNPACKQuantizer, quantize_language_model
from xnnquant.backend.targets import Call
from xnnquant.calibration.dataset import Sample
from xnnquant.calibration.runner import peak_bytes
from xnnquant.graph.attributes import state_of
from xnnquant.graph.layers import layers
from xnnquant.program.simulation import simulate
from xnnquant.tasks import text
from xnnquant.tasks.graphs import inputs_at
from xnnquant.tasks.kv_cache import use_cached_attention

TEXT = ["The quick brown fox jumps over the lazy dog. " * 8, "def twice(x):\n    return 2 * x\n" * 8]
PIECES = (0, 9), (9, 17), (17, 18), (18, 19)  # longer than any sliding window


def quantized(model, **options):
    return quantize_language_model(model, byte_tokenizer(), **{"context": 24, "calibration": TEXT} | options)


def sqnr_in_pieces(graphs, model):
    tokens = torch.randint(256, [19])
    outputs = simulate(graphs, [Call("forward", inputs_at(tokens[start:end], start)) for start, end in PIECES])
    expected = model(tokens[None]).logits[0, [end - 1 for _, end in PIECES]]
    return sqnr(expected, torch.cat([logits[0] for (logits,) in outputs]))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_its_own_logits_from_the_cache(family):
    model = tiny_model(family)
    before, settings = copy.deepcopy(model.state_dict()), model.config.to_dict()
    program = quantized(model, calibration=None, recovery=xnnquant.Recovery(rotate=True))._program
    assert sqnr_in_pieces(program.float_graphs, model) > 80
    assert sum(sqnr_in_pieces(program.graphs, model) for _ in range(8)) / 8 > 10  # each text gives only a few rows
    assert ("rotation" in {gain.technique for gain in program.gains}) == (family != "gemma3_text")
    assert sum("int4" in each for each in precisions(program.graphs["forward"]).values()) >= 3
    assert_same_state(model, before)
    assert model.config.to_dict() == settings
    assert model.config._attn_implementation == "sdpa"


def test_adapters_on_a_bfloat16_model_are_merged():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(tiny_model().bfloat16(), lora).eval()
    before = copy.deepcopy(model.state_dict())
    program = quantized(model)._program
    assert_same_state(model, before)
    assert not [name for name in precisions(program.graphs["forward"]) if "lora" in name]
    assert sqnr_in_pieces(program.float_graphs, model.float()) > 80


def test_selectors_are_kept_and_the_rest_is_chosen():
    quantizer = XNNPACKQuantizer().set_module_name("*.down_proj", None).set_module_name("*.up_proj", DYNAMIC)
    found = precisions(quantized(tiny_model(), quantizer=quantizer)._program.graphs["forward"])
    names = (f"model.layers.0.mlp.{name}_proj" for name in ("down", "up", "gate"))
    assert [found[name] for name in names] == ["float", "dynamic int8", "dynamic int4"]


def test_the_model_writes_the_same_varied_text_each_time():
    model, state = tiny_model(), torch.get_rng_state()
    use_cached_attention(model)
    first, second = (torch.stack(text.write_windows(model, byte_tokenizer(), count=8, length=32)) for _ in range(2))
    assert first.equal(second)
    assert len(first.unique(dim=0)) == 8
    assert byte_tokenizer().decode(first[3]).startswith("<turn>Explain")
    assert torch.get_rng_state().equal(state)


def test_a_text_file_reads_alike_however_it_was_saved(tmp_path):
    (path := tmp_path / "my notes.txt").write_bytes("\ufeffCafé\r\nau lait".encode())
    assert text.read_texts(path) == text.read_texts(str(path)) == ["Café\nau lait"]
    for encoding in ("utf-16", "utf-16-le", "cp1252"):
        path.write_text("Café au lait", encoding=encoding)
        with pytest.raises(CalibrationError, match="Save the calibration text as UTF-8"):
            text.read_texts(path)


def recurrent():
    return tiny_model("mamba", state_size=4)


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (recurrent, {}, ModelError, "no attention|does not run with a cache"),
        (lambda: tiny_model("bert", is_decoder=False), {}, ModelError, "cache of keys"),
        (lambda: tiny_model().model, {}, ModelError, "not a causal language model"),
        (lambda: nn.Linear(2, 2), {}, ModelError, "use quantize_submodules"),
        (lambda: tiny_model("gpt2"), {"context": 49}, ConfigError, "48 positions"),
        (tiny_model, {"context": 0}, ConfigError, "context=0"),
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


def test_code_in_a_folder_is_not_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    transformers.PreTrainedConfig(auto_map=auto_map).to_json_file(tmp_path / "config.json")
    with pytest.raises(ModelError, match="runs none"):
        quantize_language_model(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_missing_tokenizer_or_library_is_named(monkeypatch):
    with pytest.raises(ConfigError, match="Pass tokenizer="):
        quantize_language_model(tiny_model())
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(xnnquant.XnnquantError, match="pip install 'transformers"):
        quantize_language_model("any")


def test_rotation_is_kept_where_plain_rounding_is_too_poor_to_judge_it():
    model = tiny_model()
    model.model.norm.weight.data *= 10
    assert "rotation" in {gain.technique for gain in quantized(model)._program.gains}


def test_a_ruined_program_is_not_saved(tmp_path):
    model = tiny_model()
    model.model.norm.weight.data *= 30  # so that it is sure of each token
    three_levels = XNNPACKQuantizer().set_global(config(True, is_dynamic=True, weight_qmin=-1, weight_qmax=1))
    result = quantized(model, quantizer=three_levels)
    with pytest.raises(xnnquant.ProgramError, match="too inaccurate: its KL"):
        result.save(tmp_path / "out")
    assert not list(tmp_path.iterdir())
    assert result.to_pte(min_sqnr=-100)


def test_rounding_holds_one_layers_cache_at_a_time():
    """Otherwise memory leaves room for only a few windows of text."""
    program = quantized(tiny_model(num_hidden_layers=4), context=2048)._program
    graph, sample = program.float_graphs["forward"], Sample("forward", inputs_at(torch.arange(4)))
    caches = sum(each.nbytes for each in state_of(graph).values())
    assert peak_bytes(graph, sample, [layer.node.name for layer in layers(graph)]) < caches / 3
