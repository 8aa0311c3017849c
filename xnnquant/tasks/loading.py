"""From a name, a folder or a loaded model to a private float32 model, its tokenizer and its limits."""

import importlib.util
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from xnnquant.capture.exporting import copy_model
from xnnquant.errors import ConfigError, ModelError, XnnquantError, summary

DEFAULT_CONTEXT = 2048
_LEAST_CONTEXT = 8


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise XnnquantError("Language models need transformers. Run: pip install 'transformers>=5'") from error
    if int(transformers.__version__.split(".")[0]) < 5:
        raise XnnquantError(f"transformers {transformers.__version__} is too old. Run: pip install 'transformers>=5'")
    return transformers


def load_model(model: object) -> Any:
    """A model of ours to rewire. It shares the caller's float32 parameters, and never writes to them."""
    transformers = import_transformers()
    if isinstance(model, str | os.PathLike):
        return _checked(_from_pretrained(transformers, os.fspath(model))).requires_grad_(False).eval()
    base = model.get_base_model() if hasattr(model, "get_base_model") else model  # its adapters stay in place
    if not isinstance(base, transformers.PreTrainedModel):
        raise ModelError(
            f"Expected a Hugging Face name, a folder or a model of transformers, and got a {type(model).__name__}. "
            "For a model of your own, use quantize_submodules."
        )
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise ModelError("The adapter learns a prompt, which no weight can hold. Only adapters such as LoRA merge.")
    _checked(base)
    plain = {id(each): nn.Parameter(each.detach().to("cpu", torch.float32), False) for each in base.parameters()}
    return copy_model(base, plain).to("cpu", torch.float32).eval()


def _from_pretrained(transformers: Any, name: str) -> Any:
    if Path(name, "adapter_config.json").exists() and not importlib.util.find_spec("peft"):
        raise XnnquantError(f"{name} holds adapters, and loading them needs peft. Run: pip install peft")
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise ModelError(
                f"{name} needs code of its own, and xnnquant runs none from a hub or a folder. If you trust it, load "
                "the model yourself and pass that."
            ) from error
        raise ModelError(
            f"Cannot load {name!r} as a causal language model. Name a decoder-only model on Hugging Face, or a folder "
            f"that save_pretrained wrote. {summary(error, 300)}"
        ) from error


def _checked(model: Any) -> Any:
    if model.config.is_encoder_decoder or not model.can_generate() or model.get_output_embeddings() is None:
        raise ModelError(
            f"{type(model).__name__} is not a causal language model with an output layer. Load one with "
            "AutoModelForCausalLM; for an encoder and a decoder, use quantize_submodules."
        )
    if getattr(model.config, "quantization_config", None):
        raise ModelError("The checkpoint is already quantized. Pass the original, in float32, bfloat16 or float16.")
    return model


def load_tokenizer(tokenizer: object, model: Any, given: object) -> Any:
    """By default the one that is stored with the model, or with the base of its adapters."""
    transformers = import_transformers()
    if tokenizer is None:
        names = [each for each in (given, model.name_or_path) if each and isinstance(each, str | os.PathLike)]
        files = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
        usable = (name for name in names if not Path(name).is_dir() or any(Path(name, f).exists() for f in files))
        if (tokenizer := next(usable, None)) is None:
            raise ConfigError("No tokenizer is stored with this model. Pass tokenizer=, or save one into its folder.")
    if isinstance(tokenizer, str | os.PathLike):
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False)
        except Exception as error:
            raise ConfigError(f"Cannot load the tokenizer of {tokenizer}. {summary(error, 300)}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ConfigError(
            f"The tokenizer is a {type(tokenizer).__name__}, which cannot be written as tokenizer.json. Pass what "
            "AutoTokenizer.from_pretrained gives."
        )
    return tokenizer


def fit_context(model: Any, context: object) -> int:
    """The default gives way to a model that has fewer positions."""
    if not isinstance(context, int) or isinstance(context, bool) or context < _LEAST_CONTEXT:
        raise ConfigError(f"context={context!r} must be a whole number of tokens, and at least {_LEAST_CONTEXT}.")
    config = model.config.get_text_config()
    most = getattr(config, "max_position_embeddings", None) or context
    for module in model.modules():
        # These change their frequencies beyond the trained length, which would outdate the cached keys.
        if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
            most = min(most, config.rope_parameters.get("original_max_position_embeddings", most))
            module.rope_type = "default"
    if context > most and context != DEFAULT_CONTEXT:
        raise ConfigError(f"A context of {context} is more than the model's {most} positions. Ask for at most {most}.")
    return min(context, most)
