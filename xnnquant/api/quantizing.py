"""`quantize` and `prepare`: quantization after training."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from xnnquant import pipeline, progress
from xnnquant.api.options import checked_settings, scored_on
from xnnquant.api.results import QuantizedModel
from xnnquant.capture import samples
from xnnquant.capture.exporting import Model, capture
from xnnquant.capture.variable_sizes import capture_with_data
from xnnquant.config.recovery import Recovery
from xnnquant.errors import CalibrationError, ConfigError, warn
from xnnquant.graph.tracing import takes_turns
from xnnquant.program.program import FORWARD
from xnnquant.ptq.calibrator import Calibrator
from xnnquant.ptq.prepared import PreparedModel, calibrated
from xnnquant.quantizer import XNNPACKQuantizer

_NO_DATA = (
    "No calibration data was given, so only what needs none is quantized: weights, with dynamic activations. "
    "Pass a few dozen real samples to get static convolutions and accuracy recovery."
)


@takes_turns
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


@takes_turns
def quantize(
    model: Model,
    example_inputs: Any,
    calibration: Iterable[Any] | None = None,
    *,
    quantizer: XNNPACKQuantizer | None = None,
    dynamic_shapes: Any = None,
    recovery: Recovery | None = None,
    validation: Iterable[Any] | None = None,
) -> QuantizedModel:
    """Prepare, calibrate and convert, with every accuracy technique that the data shows to help.

    Args:
        calibration: An iterable of input tuples, tensors or keyword dicts, which is read once.
        dynamic_shapes: As for `torch.export.export`. Without it, a size that varies among the samples is variable.
        validation: Samples in the same form that only the report sees. Without any, a few of the others are held out.

    The other arguments are those of `prepare`.
    """
    settings = checked_settings(quantizer, recovery)
    if calibration is None and (settings.recovery.smooth or settings.recovery.correct_bias):
        raise CalibrationError("Smoothing and bias correction were forced, and need data. Pass calibration samples.")
    if calibration is None:
        captured = capture(model, example_inputs, dynamic_shapes)
        pipeline.plan(settings, [captured.graph], has_data=False)
        notes = [_NO_DATA] if settings.selectors.is_automatic else []
        for note in notes:
            warn(note)
        scored = scored_on(captured, validation)
        program = PreparedModel({FORWARD: captured}, settings, Calibrator.of_samples())._convert()
    else:
        given = capture_with_data(model, example_inputs, dynamic_shapes, calibration)
        pipeline.plan(settings, [given.captured.graph])
        scored, notes = scored_on(given.captured, validation), given.notes
        kept, stream = samples.keep_some(given.samples)
        program = calibrated(given.captured, settings, kept, stream, progress.length_of(calibration))._convert()
    program.notes += notes
    program.scored = scored or program.scored
    return QuantizedModel(program)
