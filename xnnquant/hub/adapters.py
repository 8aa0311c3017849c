"""PEFT's adapters: loading them onto their base, and merging them into its weights, both through PEFT."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from xnnquant.errors import ModelError, XnnquantError
from xnnquant.graph import scratch


def adapter_config(transformers: Any, name: str, revision: str | None) -> Any:
    """None unless `name` holds adapters without their base."""
    if not transformers.utils.find_adapter_config_file(name, revision=revision):
        return None
    try:
        import peft
    except ImportError as error:
        raise XnnquantError(f"{name} holds adapters, and loading them needs peft. Run: pip install peft") from error
    if Path(name, transformers.CONFIG_NAME).exists():  # transformers then loads both
        return None
    require_mergeable(config := peft.PeftConfig.from_pretrained(name, revision=revision))
    if not config.base_model_name_or_path:
        raise ModelError(f"{name} names no base model. Set base_model_name_or_path in its adapter_config.json.")
    return config


def require_mergeable(config: Any) -> None:
    if getattr(config, "is_prompt_learning", False):
        raise ModelError("The adapter learns a prompt, which no weight can hold. Only adapters such as LoRA merge.")


def saved_shapes(name: str, revision: str | None) -> dict[str, torch.Size]:
    import peft

    return {key: each.shape for key, each in peft.load_peft_weights(name, "cpu", revision=revision).items()}


def fit_table(base: Any, name: str, revision: str | None, tokens: int) -> None:
    """The base's table grows to the size that the adapters were trained with. Their tokenizer has `tokens`."""
    table = base.get_input_embeddings()
    path = next(path for path, module in base.named_modules() if module is table).rpartition(".")[2]
    saved = [sizes[0] for key, sizes in saved_shapes(name, revision).items() if _is_table(key, path)]
    if (rows := saved[0] if saved else max(tokens, table.num_embeddings)) != table.num_embeddings:
        base.resize_token_embeddings(rows)


def attach(base: Any, name: str, revision: str | None) -> Any:
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")  # they would stay untrained
        return peft.PeftModel.from_pretrained(base, name, revision=revision, torch_device="cpu").eval()


def _is_table(key: str, table: str) -> bool:
    return key.endswith((f"{table}.weight", f"{table}.base_layer.weight"))


def has_adapters(model: nn.Module) -> bool:
    return any(hasattr(module, "get_base_layer") for module in model.modules()) or hasattr(model, "get_base_model")


@torch.no_grad()
def merged(model: Any) -> Any:
    """The base of a private model, with the adapters in its weights. None if PEFT cannot merge them."""
    _untie(model)
    try:
        if hasattr(model, "get_base_model"):
            return model.merge_and_unload()
        for path, module in reversed(list(model.named_modules())):
            if hasattr(module, "get_base_layer") and not module.disable_adapters:
                module.merge()
                model.set_submodule(path, module.get_base_layer())
    except (AttributeError, RuntimeError, ValueError):
        return None
    return model


def base_of(model: Any) -> Any:
    """With any adapters in place."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _untie(model: nn.Module) -> None:
    """An adapter on the table must not change the output layer that is tied to it. Equal ones are stored once later."""
    seen = set()
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if id(parameter) in seen:
                setattr(module, name, nn.Parameter(scratch.private_copy(parameter, parameter.dtype), False))
            seen.add(id(parameter))
