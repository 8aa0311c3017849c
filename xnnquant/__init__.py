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
    from xnnquant.flow.api import (
        convert,
        freeze_batch_norm,
        freeze_observers,
        prepare,
        prepare_qat,
        quantize,
        sync_observers,
    )
    from xnnquant.flow.graphs import equalize, fold_batch_norm
    from xnnquant.flow.loading import load_state
    from xnnquant.flow.result import QuantizedModel
    from xnnquant.flow.submodules import quantize_submodules
    from xnnquant.flow.tuning import tune
    from xnnquant.quantizer import XNNPACKQuantizer
    from xnnquant.recovery.options import Recovery

__version__ = "0.1.0"

# Imported on first use: torch and torchao take seconds, which `xnnquant --help` should not.
_HOMES = {
    "QuantizationConfig": "torchao.quantization.pt2e.quantizer",
    "get_symmetric_quantization_config": "xnnquant.config.presets",
    "XNNPACKQuantizer": "xnnquant.quantizer",
    "convert": "xnnquant.flow.api",
    "freeze_batch_norm": "xnnquant.flow.api",
    "freeze_observers": "xnnquant.flow.api",
    "prepare": "xnnquant.flow.api",
    "prepare_qat": "xnnquant.flow.api",
    "quantize": "xnnquant.flow.api",
    "sync_observers": "xnnquant.flow.api",
    "equalize": "xnnquant.flow.graphs",
    "fold_batch_norm": "xnnquant.flow.graphs",
    "QuantizedModel": "xnnquant.flow.result",
    "load_state": "xnnquant.flow.loading",
    "quantize_submodules": "xnnquant.flow.submodules",
    "tune": "xnnquant.flow.tuning",
    "Recovery": "xnnquant.recovery.options",
}

__all__ = [
    "CalibrationError",
    "ConfigError",
    "FileFormatError",
    "ModelError",
    "ProgramError",
    "QuantizationConfig",
    "QuantizedModel",
    "Recovery",
    "XNNPACKQuantizer",
    "XnnquantError",
    "XnnquantWarning",
    "convert",
    "equalize",
    "fold_batch_norm",
    "freeze_batch_norm",
    "freeze_observers",
    "get_symmetric_quantization_config",
    "load_state",
    "prepare",
    "prepare_qat",
    "quantize",
    "quantize_submodules",
    "sync_observers",
    "tune",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'xnnquant' has no attribute {name!r}")
    importlib.import_module("xnnquant.backend.stack").check_stack()
    globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
