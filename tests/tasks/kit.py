"""Tiny language models with random weights, and a tokenizer of single bytes."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}<turn>{% endif %}"
)
END_OF_TEXT, END_OF_TURN = 256, 258
_SIZES = {"vocab_size": 264, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
_GROUPED = {**_SIZES, "intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
_MIXED_WINDOWS = {"sliding_window": 5, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {**_GROUPED, "tie_word_embeddings": True},
    "qwen2": {**_GROUPED, **_MIXED_WINDOWS, "use_sliding_window": True},
    "qwen3": {**_GROUPED, "attention_bias": True, "tie_word_embeddings": True},
    "gemma3_text": {**_GROUPED, **_MIXED_WINDOWS},
    "phi3": {**_GROUPED, "sliding_window": 7},
    "mistral": {**_GROUPED, "sliding_window": 6},
    "gpt2": {**_SIZES, "n_positions": 48},
}


def tiny_model(family="llama", **changes):
    """With factors and biases that are not their neutral first values, and attention that is not flat."""
    tokens = {"bos_token_id": None, "eos_token_id": END_OF_TEXT, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **FAMILIES.get(family, _SIZES) | tokens | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter)) if parameter.dim() == 1 else parameter.normal_(0, 0.1)
    return model


def byte_tokenizer(template=TEMPLATE):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<eos>", "<turn>", "<end>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", chat_template=template)
