"""The precisions that an operator can have, and the processors whose time a choice among them saves."""

import enum
from typing import Literal, TypeAlias, get_args

import torch

from xnnquant.config.schemes import Scheme
from xnnquant.errors import ConfigError


class Floats(enum.Enum):
    FLOAT16 = "float16"
    FLOAT32 = "float32"


FLOAT16 = Floats.FLOAT16
FLOAT32 = Floats.FLOAT32
Precision: TypeAlias = Scheme | Floats

Processor: TypeAlias = Literal["phone", "x86"]  # what users pass as `target`
PHONE: Processor = "phone"


def activation_dtype(precision: Precision) -> torch.dtype:
    """Of the tensors that an operator reads and writes. A dynamic layer quantizes its own input."""
    if isinstance(precision, Scheme):
        return torch.float32 if precision.is_dynamic else torch.int8
    return torch.float16 if precision is FLOAT16 else torch.float32


def checked_target(target: object) -> Processor:
    for processor in get_args(Processor):
        if target == processor:
            return processor
    raise ConfigError(f"target={target!r} is unknown. Use 'phone' or 'x86'.")
