"""PEFT's checkpoints hold only the adapters. So the ranges and the start get a file of their own beside them."""

import inspect
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from xnnquant.errors import FileFormatError, summary
from xnnquant.files import write_together
from xnnquant.qat.scoping import STATE

_FILE = "xnnquant.safetensors"


def keep_state_beside_adapters(model: nn.Module) -> None:
    if hasattr(type(model), "load_adapter") and hasattr(model, "peft_config"):
        vars(model).update({name: _Method(model, name) for name in ("save_pretrained", "load_adapter")})


class _Method:
    """Stands in for the class's own method. Unlike a closure, it is copied and pickled with its model."""

    def __init__(self, model: Any, name: str) -> None:
        self.model, self.name = model, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = getattr(type(self.model), self.name).__get__(self.model)
        result, given = method(*args, **kwargs), inspect.signature(method).bind(*args, **kwargs).arguments
        if isinstance(folder := next(iter(given.values()), None), str | PathLike):
            if self.name == "load_adapter":
                _load(getattr(self.model, STATE), Path(folder, kwargs.get("subfolder") or "", _FILE))
            elif given.get("is_main_process", True):
                _save(getattr(self.model, STATE), [Path(folder, name) for name in ("", *self.model.peft_config)])
        return result


def _save(state: nn.Module, folders: list[Path]) -> None:
    """An adapter that is not the default one is in a folder of its name."""
    content = safetensors.torch.save({key: each.contiguous() for key, each in state.state_dict().items()})
    write_together({folder / _FILE: content for folder in folders if (folder / "adapter_config.json").exists()})


def _load(state: nn.Module, path: Path) -> None:
    try:
        if path.exists():
            state.load_state_dict(safetensors.torch.load_file(path))
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise FileFormatError(
            f"{path} is damaged, or is not of this model and this quantizer. Prepare the model as it was for "
            f"training, or delete that file to load the adapters alone. {summary(error, 300)}"
        ) from error
