"""Tiny language models with random weights, and a tokenizer of single bytes."""

import sys

import pytest
import torch

from tests.hub import families
from tests.kit import sqnr
from xnnquant import quantize_language_model
from xnnquant.deploy.simulation import simulate
from xnnquant.hub.text.graphs import inputs_at
from xnnquant.runtime.operators import llm_runners
from xnnquant.runtime.targets import Call

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}<turn>{% endif %}"
)
END_OF_TEXT, END_OF_TURN = 256, 258
TEXT = ["The quick brown fox jumps over the lazy dog. " * 8, "def twice(x):\n    return 2 * x\n" * 8]
PIECES = (0, 9), (9, 17), (17, 18), (18, 19)  # longer than any sliding window


def tiny_model(family="llama", **changes):
    """With factors and biases that are not their neutral first values, and attention that is not flat."""
    settings = families.settings(family) | {"bos_token_id": None, "eos_token_id": END_OF_TEXT, "pad_token_id": None}
    settings = changes if "text_config" in changes else settings | changes
    config = transformers.AutoConfig.for_model(family, **settings)
    loader = (
        transformers.AutoModelForImageTextToText if "text_config" in settings else transformers.AutoModelForCausalLM
    )
    model = loader.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter)) if parameter.dim() == 1 else parameter.normal_(0, 0.1)
    return model


def quantized(model, **options):
    return quantize_language_model(
        model, **{"tokenizer": byte_tokenizer(), "context": 24, "calibration": TEXT} | options
    )


def random_texts(count):
    return torch.randint(256, [count, PIECES[-1][1]])


def logits_of_pieces(model, tokens):
    """The model's own, after each piece of each text."""
    return model(input_ids=tokens, use_cache=False).logits[:, [end - 1 for _, end in PIECES]].flatten(0, 1)


def run_in_pieces(run, tokens):
    """Texts in turn, each as a prefill in two chunks and then decoding. `run` is graphs, or takes the calls."""
    calls = [Call("forward", inputs_at(each[start:end], start)) for each in tokens for start, end in PIECES]
    outputs = run(calls) if callable(run) else simulate(run, calls)
    return torch.cat([logits[0, -1:] for (logits,) in outputs])


def sqnr_in_pieces(run, model, texts=2):
    tokens = random_texts(texts)
    return sqnr(logits_of_pieces(model, tokens), run_in_pieces(run, tokens))


def saved(folder, *things):
    for thing in things:
        thing.save_pretrained(folder)
    return folder


def byte_tokenizer(template=TEMPLATE):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<eos>", "<turn>", "<end>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", chat_template=template)


def hide_the_runners(monkeypatch):
    """As in ExecuTorch's wheel for Windows, which has their package without its library."""
    monkeypatch.delitem(sys.modules, "executorch.extension.llm.runner", raising=False)
    monkeypatch.setitem(sys.modules, "executorch.extension.llm.runner._llm_runner", None)
    assert llm_runners() is None
