"""`quantize` and `prepare`: quantization after training."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from xnnquant.api.options import checked_settings
from xnnquant.api.prepared import Job, PreparedModel, quantized
from xnnquant.api.results import QuantizedModel
from xnnquant.capture.exporting import FORWARD, Model
from xnnquant.capture.reference import reference_of
from xnnquant.capture.variable_sizes import capture_with_data
from xnnquant.config.precisions import Processor
from xnnquant.config.recovery import Recovery
from xnnquant.deploy.program import Program
from xnnquant.deploy.report.evaluation import Evaluate, Evaluation, ScoreReport, check_evaluate
from xnnquant.engine.calibration.dataset import Dataset
from xnnquant.errors import CalibrationError, ProgramError, warn
from xnnquant.graph.tracing import exclusively
from xnnquant.quantizer import XNNPACKQuantizer

_NO_DATA = (
    "No calibration data was given, so only what needs none is quantized: weights, with dynamic activations. "
    "Pass a few dozen real samples to get static convolutions and accuracy recovery."
)


@exclusively
def prepare(
    model: Model,
    example_inputs: Any,
    quantizer: XNNPACKQuantizer | None = None,
    *,
    dynamic_shapes: Any = None,
    recovery: Recovery | None = None,
    target: Processor | None = None,
) -> nn.Module:
    """A module to calibrate by calling it. `convert` then gives what `quantize` would. The model is not changed.

    Args:
        model: An `nn.Module` in eval mode, an `ExportedProgram`, or its `.module()`.
        example_inputs: A tuple of positional inputs, a dict of keyword inputs, or one tensor.
        quantizer: By default xnnquant chooses each layer's precision.
        dynamic_shapes: As for `torch.export.export`.
        recovery: Switches for the accuracy techniques. By default the quantizer's.
        target: "phone" or "x86": whose time the choice of precisions saves. By default the quantizer's, or the phone.
    """
    settings = checked_settings(quantizer, recovery, target)
    reference = reference_of(model)
    captured, _, _ = capture_with_data(reference, model, example_inputs, dynamic_shapes, None)
    return PreparedModel(Job(reference, captured, settings))


@exclusively
def quantize(
    model: Model,
    example_inputs: Any,
    calibration: Iterable[Any] | None = None,
    *,
    quantizer: XNNPACKQuantizer | None = None,
    dynamic_shapes: Any = None,
    recovery: Recovery | None = None,
    validation: Iterable[Any] | None = None,
    evaluate: Evaluate | None = None,
    target: Processor | None = None,
) -> QuantizedModel:
    """Prepare, calibrate and convert, with every accuracy technique that the data shows to help.

    Args:
        calibration: An iterable of input tuples, tensors or keyword dicts, which is read once.
        dynamic_shapes: As for `torch.export.export`. Without it, a size that varies among the samples is variable.
        validation: Samples in the same form, to measure the accuracy on. By default some of the others are held out.
        evaluate: Scores a module that is called like the model. The report has its result for the model and for the
            program.

    The other arguments are those of `prepare`.
    """
    check_evaluate(evaluate)
    settings = checked_settings(quantizer, recovery, target)
    if calibration is None and (settings.recovery.smooth or settings.recovery.correct_bias):
        raise CalibrationError("Smoothing and bias correction were forced, and need data. Pass calibration samples.")
    reference = reference_of(model)
    exported, data, notes = capture_with_data(reference, model, example_inputs, dynamic_shapes, calibration)
    job = Job(reference, exported, settings, has_data=data is not None)
    if data is None and settings.selectors.is_automatic:
        notes.append(_NO_DATA)
        warn(_NO_DATA)
    dataset = Dataset() if data is None else job.read(data)
    truth = job.truth(dataset, validation)
    planned = job.planned
    evaluation = job.evaluation(evaluate)
    del reference, exported, job  # each holds a copy of the weights
    program = quantized(planned, dataset, truth, settings)
    program.notes += notes
    return QuantizedModel(program, _score(program, evaluation) if evaluation else None)


def _score(program: Program, evaluation: Evaluation) -> ScoreReport | None:
    """A program that runs only in the app is still a result."""
    try:
        run = program.load(FORWARD)
    except ProgramError as error:
        warn(f"evaluate did not score the program. {error}")
        return None
    return evaluation.report(run)
