"""PEFT's checkpoints hold only the adapters. So the ranges and the start get a file of their own beside them."""

import inspect
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from xnnquant.errors import FileFormatError, summary
from xnnquant.files import write_atomically
from xnnquant.qat.scoping import STATE

_FILE = "xnnquant.safetensors"


def keep_state_beside_adapters(model: nn.Module) -> None:
    if hasattr(type(model), "load_adapter") and hasattr(model, "peft_config"):
        vars(model).update(save_pretrained=_Save(model), load_adapter=_Load(model))


class _Save:
    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        folder, given = _call(self.model, "save_pretrained", args, kwargs)[1:]
        if given.get("is_main_process", True):
            state = {key: each.contiguous() for key, each in getattr(self.model, STATE).state_dict().items()}
            write_atomically(folder / _FILE, safetensors.torch.save(state))


class _Load(_Save):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result, folder, _ = _call(self.model, "load_adapter", args, kwargs)
        if (path := folder / _FILE).exists():
            try:
                getattr(self.model, STATE).load_state_dict(safetensors.torch.load_file(path))
            except (safetensors.SafetensorError, RuntimeError) as error:
                raise FileFormatError(
                    f"{path} is damaged, or is not of this model and this quantizer. Prepare the model as it was for "
                    f"training, or delete that file to load the adapters alone. {summary(error, 300)}"
                ) from error
        return result


def _call(model: Any, name: str, args: Any, kwargs: Any) -> tuple[Any, Path, dict[str, Any]]:
    """The class's own method. Returns its result, the folder that it was given first, and all its arguments."""
    method = getattr(type(model), name).__get__(model)
    given = inspect.signature(method).bind(*args, **kwargs).arguments
    return method(*args, **kwargs), Path(next(iter(given.values()))), given
