"""Checkpoints as people have them: with adapters, with weights missing, or quantized already."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.hub import families
from tests.hub.kit import TEMPLATE, byte_tokenizer, saved, tiny_model, transformers
from tests.kit import assert_same_state, sqnr
from xnnquant import ModelError
from xnnquant.hub.loading import load_language_model, load_tokenizer

peft = pytest.importorskip("peft")
TOKENS = torch.arange(250, 264)[None]
ADAPTERS = {
    "LoRA": peft.LoraConfig(r=4, target_modules="all-linear"),
    "DoRA": peft.LoraConfig(r=4, target_modules="all-linear", use_dora=True),
    "on a tied table": peft.LoraConfig(r=4, target_modules=["embed_tokens", "o_proj"]),
    "on a tied output layer": peft.LoraConfig(r=4, target_modules=["lm_head"]),
    "trained tokens": peft.LoraConfig(r=4, target_modules=["o_proj"], trainable_token_indices=[251, 260]),
    "whole modules": peft.LoraConfig(r=4, target_modules=["o_proj"], modules_to_save=["lm_head"]),
    "IA3": peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]),
}


@torch.no_grad()
def trained(base, config):
    model = peft.get_peft_model(base, copy.deepcopy(config))
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter) * parameter.requires_grad)
    return model.eval()


@torch.no_grad()
def assert_is_merged(loaded, model, tokens=TOKENS):
    assert not [module for module in loaded.modules() if type(module).__module__.startswith("peft")]
    assert sqnr(model(input_ids=tokens).logits, loaded(input_ids=tokens).logits) > 80


@pytest.mark.parametrize("kind", ADAPTERS)
def test_adapters_are_merged_from_a_model_and_from_a_folder(kind, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(saved(tmp_path / "base", tiny_model()))
    model = trained(base, ADAPTERS[kind])
    before = copy.deepcopy(model.state_dict())
    assert_is_merged(load_language_model(model), model)
    assert_same_state(model, before)
    assert_is_merged(load_language_model(saved(tmp_path / "adapter", model)), model)


def test_adapters_merge_into_the_revision_of_the_base_that_they_name(tmp_path, monkeypatch):
    """The hub's cache holds two revisions of the base, with other weights and other templates."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--tests--base"
    (repository / "refs").mkdir(parents=True)
    for revision, commit in (("main", "a" * 40), ("v1", "b" * 40)):
        saved(repository / "snapshots" / commit, tiny_model(), byte_tokenizer(revision + TEMPLATE))
        (repository / "refs" / revision).write_text(commit)
    base = transformers.AutoModelForCausalLM.from_pretrained("tests/base", revision="v1")
    model = trained(base, peft.LoraConfig(r=4, target_modules="all-linear", revision="v1"))
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    loaded = load_language_model(tmp_path / "adapter")
    assert_is_merged(loaded, model)
    assert load_tokenizer(None, loaded, tmp_path / "adapter").chat_template.startswith("v1")
    shutil.rmtree(repository / "snapshots" / commit)
    with pytest.raises(ModelError, match="'tests/base' at the revision 'v1'"):
        load_language_model(tmp_path / "adapter")


def test_adapters_on_a_bfloat16_model_are_merged_in_float32():
    model = trained(tiny_model().bfloat16(), ADAPTERS["LoRA"])
    assert_is_merged(load_language_model(model), model.float())


def test_adapters_that_transformers_has_loaded_are_merged(tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(saved(tmp_path / "base", tiny_model()))
    model = trained(base, ADAPTERS["LoRA"])
    loaded = transformers.AutoModelForCausalLM.from_pretrained(saved(tmp_path / "adapter", model))
    assert_is_merged(load_language_model(loaded), model)


def test_an_adapter_folder_with_added_tokens_grows_the_table(tmp_path):
    tokenizer = byte_tokenizer()
    base = transformers.AutoModelForCausalLM.from_pretrained(saved(tmp_path / "base", tiny_model(), tokenizer))
    tokenizer.add_tokens([f"<tool {index}>" for index in range(7)])
    base.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=16)
    model = trained(base, peft.LoraConfig(r=4, target_modules=["o_proj"], modules_to_save=["embed_tokens", "lm_head"]))
    assert_is_merged(load_language_model(saved(tmp_path / "adapter", model, tokenizer)), model, TOKENS + 2)


def test_adapters_for_the_text_half_of_a_vision_language_model_are_merged(tmp_path):
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3_5Config(text_config=families.settings("qwen3_5_text"), vision_config=vision)
    folder = saved(tmp_path / "base", transformers.AutoModelForImageTextToText.from_config(config))
    for loader in (transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText):
        model = trained(loader.from_pretrained(folder), peft.LoraConfig(r=4, target_modules=["down_proj"]))
        assert_is_merged(load_language_model(saved(tmp_path / loader.__name__, model)), model)


@torch.no_grad()
def test_an_adapter_that_cannot_merge_stays_in_place():
    model = trained(tiny_model(), peft.LoraConfig(r=4, target_modules=["o_proj"], lora_bias=True))
    assert sqnr(model(input_ids=TOKENS).logits, load_language_model(model)(input_ids=TOKENS).logits) > 80


def test_a_template_that_only_the_processor_has_is_kept(tmp_path):
    (saved(tmp_path, byte_tokenizer(None)) / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert load_tokenizer(tmp_path, None, None).chat_template == TEMPLATE


def test_a_block_that_the_config_leaves_out_is_named(tmp_path):
    edit_config(saved(tmp_path, tiny_model(num_hidden_layers=2)), num_hidden_layers=1)
    with pytest.raises(ModelError, match=r"has model\.layers\.1\..* leaves out"):
        load_language_model(tmp_path)


def edit_weights(path, change):
    save_file(change(load_file(path)), path, {"format": "pt"})


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: {k: v for k, v in weights.items() if "lm_head" not in k}, "lacks lm_head.weight"),
        (lambda weights: {k.replace("up_proj", "w3"): v for k, v in weights.items()}, "up_proj.weight.*w3.weight inst"),
        (lambda weights: weights | {"model.layers.0.mlp.up_proj.bias": torch.ones(128)}, "up_proj.bias, which its con"),
        (
            lambda weights: {k.replace("proj.weight", "proj.qweight"): v for k, v in weights.items()},
            "already quantized",
        ),
    ],
)
def test_weights_that_would_be_random_or_dropped_are_named(change, message, tmp_path):
    edit_weights(saved(tmp_path, tiny_model(tie_word_embeddings=False)) / "model.safetensors", change)
    with pytest.raises(ModelError, match=message):
        load_language_model(tmp_path)


def test_missing_weights_of_an_adapter_are_named(tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(saved(tmp_path / "base", tiny_model()))
    folder = saved(tmp_path / "adapter", trained(base, ADAPTERS["LoRA"]))
    edit_weights(folder / "adapter_model.safetensors", lambda old: {k: v for k, v in old.items() if "k_proj" not in k})
    with pytest.raises(ModelError, match=r"missing adapter keys.*k_proj"):
        load_language_model(folder)


@pytest.mark.parametrize("method", ["gptq", "bitsandbytes", "awq"])
def test_a_quantized_folder_is_refused_as_that(method, tmp_path):
    edit_config(saved(tmp_path, tiny_model()), quantization_config={"quant_method": method, "bits": 4})
    with pytest.raises(ModelError, match=r"is already quantized\. Pass the original"):
        load_language_model(tmp_path)


def test_the_decoder_of_a_translator_is_no_language_model(tmp_path):
    transformers.BartConfig().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="has an encoder and a decoder"):
        load_language_model(tmp_path)


def test_code_in_a_folder_is_not_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    transformers.PreTrainedConfig(auto_map=auto_map).to_json_file(tmp_path / "config.json")
    with pytest.raises(ModelError, match="runs none"):
        load_language_model(tmp_path)
    assert not (tmp_path / "ran").exists()
