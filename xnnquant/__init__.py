"""A PT2E quantizer for ExecuTorch's XNNPACK delegate."""

import importlib
from typing import TYPE_CHECKING, Any

from xnnquant.errors import (
    CalibrationError,
    ConfigError,
    FileFormatError,
    ModelError,
    ProgramError,
    XnnquantError,
    XnnquantWarning,
)

if TYPE_CHECKING:
    from torchao.quantization.pt2e.quantizer import QuantizationConfig

    from xnnquant.config.presets import get_symmetric_quantization_config
    from xnnquant.quantizer import XNNPACKQuantizer

__version__ = "0.1.0"

# Imported on first use: torch and torchao take seconds, which `xnnquant --help` should not.
_HOMES = {
    "QuantizationConfig": "torchao.quantization.pt2e.quantizer",
    "get_symmetric_quantization_config": "xnnquant.config.presets",
    "XNNPACKQuantizer": "xnnquant.quantizer",
}

__all__ = [
    "CalibrationError",
    "ConfigError",
    "FileFormatError",
    "ModelError",
    "ProgramError",
    "QuantizationConfig",
    "XNNPACKQuantizer",
    "XnnquantError",
    "XnnquantWarning",
    "get_symmetric_quantization_config",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'xnnquant' has no attribute {name!r}")
    importlib.import_module("xnnquant.backend.stack").check_stack()
    globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
