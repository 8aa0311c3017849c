"""A PT2E quantizer for ExecuTorch's XNNPACK delegate."""

import importlib
import logging
import sys
import threading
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
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import QuantizationConfig

    from xnnquant.api.loading import load_state
    from xnnquant.api.parts import quantize_submodules
    from xnnquant.api.plugin import equalize, fold_batch_norm, prepare_pt2e, report
    from xnnquant.api.quantizing import prepare, quantize
    from xnnquant.api.results import QuantizedModel
    from xnnquant.api.training import convert, freeze_batch_norm, freeze_observers, prepare_qat, sync_observers
    from xnnquant.api.tuning import tune
    from xnnquant.api.verifying import verify
    from xnnquant.config.presets import get_symmetric_quantization_config
    from xnnquant.config.recovery import Recovery
    from xnnquant.hub.pretrained.quantizing import quantize_pretrained
    from xnnquant.hub.speech.quantizing import QuantizedSpeechModel, quantize_speech_model
    from xnnquant.hub.text.quantizing import QuantizedLanguageModel, quantize_language_model
    from xnnquant.quantizer import XNNPACKQuantizer

__version__ = "0.1.0"

# Imported on first use: torch and torchao take seconds, which `xnnquant --help` should not.
_HOMES = {
    "QuantizationConfig": "torchao.quantization.pt2e.quantizer",
    "get_symmetric_quantization_config": "xnnquant.config.presets",
    "XNNPACKQuantizer": "xnnquant.quantizer",
    "convert": "xnnquant.api.training",
    "freeze_batch_norm": "xnnquant.api.training",
    "freeze_observers": "xnnquant.api.training",
    "prepare": "xnnquant.api.quantizing",
    "prepare_pt2e": "xnnquant.api.plugin",
    "prepare_qat": "xnnquant.api.training",
    "prepare_qat_pt2e": "torchao.quantization.pt2e.quantize_pt2e",  # it calls the quantizer before it folds
    "quantize": "xnnquant.api.quantizing",
    "sync_observers": "xnnquant.api.training",
    "equalize": "xnnquant.api.plugin",
    "fold_batch_norm": "xnnquant.api.plugin",
    "report": "xnnquant.api.plugin",
    "QuantizedModel": "xnnquant.api.results",
    "load_state": "xnnquant.api.loading",
    "quantize_submodules": "xnnquant.api.parts",
    "tune": "xnnquant.api.tuning",
    "verify": "xnnquant.api.verifying",
    "Recovery": "xnnquant.config.recovery",
    "quantize_language_model": "xnnquant.hub.text.quantizing",
    "QuantizedLanguageModel": "xnnquant.hub.text.quantizing",
    "quantize_pretrained": "xnnquant.hub.pretrained.quantizing",
    "quantize_speech_model": "xnnquant.hub.speech.quantizing",
    "QuantizedSpeechModel": "xnnquant.hub.speech.quantizing",
}
_IMPORTING = threading.RLock()  # two threads that enter torch's cyclic imports would each find a half-made module

__all__ = [
    "CalibrationError",
    "ConfigError",
    "FileFormatError",
    "ModelError",
    "ProgramError",
    "QuantizationConfig",
    "QuantizedLanguageModel",
    "QuantizedModel",
    "QuantizedSpeechModel",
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
    "prepare_pt2e",
    "prepare_qat",
    "prepare_qat_pt2e",
    "quantize",
    "quantize_language_model",
    "quantize_pretrained",
    "quantize_speech_model",
    "quantize_submodules",
    "report",
    "sync_observers",
    "tune",
    "verify",
]


def _is_not_about_torchaos_enums(record: logging.LogRecord) -> bool:
    """Importing torchao makes torch log a deprecation, which no user can act on."""
    homes = [each.__module__ for each in record.args or () if isinstance(each, type)]
    return not ("Enum subclass" in str(record.msg) and any(home.startswith("torchao.") for home in homes))


# Now, and not on first use: loading a model of transformers may import torchao before xnnquant does.
logging.getLogger("torch.utils._pytree").addFilter(_is_not_about_torchaos_enums)


class _MovedModules:
    """Pickles name the modules of the release that wrote them. Python asks this last, for those that it cannot find."""

    @staticmethod
    def find_spec(name: str, *_: object) -> Any:
        if not name.startswith("xnnquant."):
            return None
        with _IMPORTING:
            return importlib.import_module("xnnquant.migrations").spec_of_a_moved_module(name)


sys.meta_path.append(_MovedModules())


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'xnnquant' has no attribute {name!r}")
    with _IMPORTING:
        importlib.import_module("xnnquant.runtime.stack").check_stack()
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
