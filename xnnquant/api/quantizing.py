"""The own flow's entry points."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.fx import GraphModule

from xnnquant import pipeline
from xnnquant.api.options import checked_settings
from xnnquant.api.results import QuantizedModel
from xnnquant.capture import samples
from xnnquant.capture.exporting import Model, capture
from xnnquant.config.recovery import Recovery
from xnnquant.errors import CalibrationError, ConfigError, ModelError, warn
from xnnquant.observers.distributed import merge_statistics
from xnnquant.observers.fake_quant import ActivationFakeQuant, FakeQuant
from xnnquant.program.program import FORWARD
from xnnquant.ptq.calibrator import Calibrator
from xnnquant.ptq.prepared import PreparedModel, calibrated
from xnnquant.qat.model import QATModel
from xnnquant.quantizer import XNNPACKQuantizer
from xnnquant.recovery.moments import InputMoments, sum_over_ranks
from xnnquant.training.modes import freeze_shielded_norms

_NO_DATA = (
    "No calibration data was given, so only what needs none is quantized: weights, with dynamic activations. "
    "Pass a few dozen real samples to get static convolutions and accuracy recovery."
)


def prepare(
    model: Model,
    example_inputs: Any,
    quantizer: XNNPACKQuantizer | None = None,
    *,
    dynamic_shapes: Any = None,
    recovery: Recovery | None = None,
) -> nn.Module:
    """A module to calibrate by calling it, already folded and equalized. The model is not changed.

    Args:
        model: An `nn.Module` in eval mode, an `ExportedProgram`, or its `.module()`.
        example_inputs: A tuple of positional inputs, a dict of keyword inputs, or one tensor.
        quantizer: Without one, xnnquant chooses each layer's precision.
        dynamic_shapes: As for `torch.export.export`.
        recovery: Switches for the accuracy techniques.
    """
    settings = checked_settings(quantizer, recovery)
    if settings.recovery.smooth:
        raise ConfigError("Recovery(smooth=True) needs the data before calibration starts. Use quantize, not prepare.")
    captured = capture(model, example_inputs, dynamic_shapes)
    pipeline.plan(settings, [captured.graph])
    return PreparedModel({FORWARD: captured}, settings, Calibrator.of_samples())


def prepare_qat(
    model: Model,
    example_inputs: Any,
    quantizer: XNNPACKQuantizer | None = None,
    *,
    dynamic_shapes: Any = None,
    recovery: Recovery | None = None,
) -> nn.Module:
    """A copy of the model that fake-quantizes while it trains. The arguments are those of `prepare`."""
    return QATModel(model, example_inputs, checked_settings(quantizer, recovery, trains=True), dynamic_shapes)


def convert(prepared: nn.Module) -> QuantizedModel:
    """Check the observed ranges and quantize. `prepared` stays usable, to calibrate or train further."""
    found = _unwrapped(prepared)
    if not isinstance(found, PreparedModel | QATModel):
        raise ModelError(
            f"Expected what xnnquant.prepare or prepare_qat returned, and got a {type(prepared).__name__}. "
            "A graph from prepare_pt2e goes to torchao's convert_pt2e."
        )
    return QuantizedModel(found._convert())


def quantize(
    model: Model,
    example_inputs: Any,
    calibration: Iterable[Any] | None = None,
    *,
    quantizer: XNNPACKQuantizer | None = None,
    dynamic_shapes: Any = None,
    recovery: Recovery | None = None,
) -> QuantizedModel:
    """Prepare, calibrate and convert, with every accuracy technique that the data shows to help.

    Args:
        calibration: An iterable of input tuples, tensors or keyword dicts, which is read once.

    The other arguments are those of `prepare`.
    """
    settings = checked_settings(quantizer, recovery)
    if calibration is None and (settings.recovery.smooth or settings.recovery.correct_bias):
        raise CalibrationError("Smoothing and bias correction were forced, and need data. Pass calibration samples.")
    captured = capture(model, example_inputs, dynamic_shapes)
    pipeline.plan(settings, [captured.graph], has_data=calibration is not None)
    if calibration is None:
        notes = [_NO_DATA] if settings.selectors.is_automatic else []
        for note in notes:
            warn(note)
        program = PreparedModel({FORWARD: captured}, settings, Calibrator.of_samples())._convert()
        program.notes += notes
        return QuantizedModel(program)
    kept, stream = samples.keep_some(samples.read_samples(calibration, captured.signature, captured.masks))
    stream = samples.with_progress(stream, "Calibrating", calibration)
    return QuantizedModel(calibrated(captured, settings, kept, stream)._convert())


def _unwrapped(prepared: object) -> object:
    is_wrapper = isinstance(prepared, nn.parallel.DistributedDataParallel | nn.DataParallel)
    return prepared.module if is_wrapper else prepared  # type: ignore[attr-defined]


def _prepared_parts(prepared: object) -> list[nn.Module]:
    modules = list(prepared.modules()) if isinstance(prepared, nn.Module) else []
    if not any(isinstance(module, FakeQuant | PreparedModel | QATModel) for module in modules):
        raise ModelError(f"This {type(prepared).__name__} has no observers of xnnquant's. Pass the prepared model.")
    return modules


def freeze_observers(prepared: nn.Module) -> None:
    """Stop ranges from moving, learned ones too. Fake quantization goes on."""
    for module in _prepared_parts(prepared):
        if hasattr(module, "disable_observer"):
            module.disable_observer()  # type: ignore[operator]


def freeze_batch_norm(prepared: nn.Module) -> None:
    """Let every batch norm use its running statistics from now on, in training too."""
    for module in _prepared_parts(prepared):
        if isinstance(module, QATModel):
            module._freeze_norms()
        elif isinstance(module, GraphModule):
            freeze_shielded_norms(module)


def sync_observers(prepared: nn.Module) -> None:
    """Merge the statistics of all ranks after sharded calibration. Every rank must call it."""
    modules = _prepared_parts(prepared)
    merge_statistics([module for module in modules if isinstance(module, ActivationFakeQuant)])
    sum_over_ranks([module for module in modules if isinstance(module, InputMoments)])
