"""`tune`: the smallest or fastest program within an accuracy budget, or the most accurate within a size."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, Literal

from xnnquant import progress
from xnnquant.api.options import checked_settings
from xnnquant.api.prepared import Job
from xnnquant.api.results import QuantizedModel
from xnnquant.capture.exporting import Model
from xnnquant.capture.reference import reference_of
from xnnquant.capture.variable_sizes import capture_with_data
from xnnquant.config.precisions import Processor
from xnnquant.config.recovery import Recovery
from xnnquant.config.settings import Settings
from xnnquant.deploy.report.evaluation import Evaluate, check_evaluate
from xnnquant.deploy.tuning.budget import AccuracyBudget, only_the_first, with_samples_to_report
from xnnquant.deploy.tuning.gate import Gate
from xnnquant.deploy.tuning.search import Tuner
from xnnquant.deploy.verification.truth import Truth
from xnnquant.engine.calibration.dataset import Dataset
from xnnquant.engine.search.sizes import check_max_bytes
from xnnquant.errors import CalibrationError, ConfigError, warn
from xnnquant.graph.tracing import exclusively
from xnnquant.quantizer import XNNPACKQuantizer

_TRIALS = 8
_ALL_FLOAT = {
    "size": "Only a float program meets the budget, so nothing was quantized. Allow more error to get a smaller one.",
    "speed": "No program within the budget takes less work than the float one, so nothing was quantized.",
}
_CHOSEN_BY = "tune chose by {}, so that figure may flatter. Check the program on other data with verify."


@exclusively
def tune(
    model: Model,
    example_inputs: Any,
    calibration: Iterable[Any],
    *,
    min_sqnr: float | None = None,
    evaluate: Evaluate | None = None,
    max_drop: float | None = None,
    objective: Literal["size", "speed"] = "size",
    max_trials: int = _TRIALS,
    quantizer: XNNPACKQuantizer | None = None,
    dynamic_shapes: Any = None,
    recovery: Recovery | None = None,
    max_bytes: int | None = None,
    validation: Iterable[Any] | None = None,
    target: Processor | None = None,
) -> QuantizedModel:
    """Choose each layer's precision among 4-bit, static int8, dynamic int8, float16 and float32.

    Args:
        min_sqnr: The least SQNR of any output against the model, in dB. It holds on `validation`, if there is any.
        evaluate: As in `quantize`. Higher is better.
        max_drop: How far that score may fall below the float model's.
        objective: "size" for the smallest program, or "speed" for the least estimated work on the `target`.
        max_trials: How many candidates may be quantized. For `max_drop`, one fewer are first scored in quick trials.
        quantizer: Selectors that the search must keep. It decides all other layers, whatever the global config.
        max_bytes: Find the most accurate program of at most this size. An accuracy budget is then only checked.

    The other arguments are those of `quantize`.

    Raises:
        ConfigError: If no trial meets the budget.
    """
    if (evaluate is None) != (max_drop is None) or (min_sqnr is None and evaluate is None and max_bytes is None):
        raise ConfigError("tune needs a budget: pass min_sqnr, max_bytes, or both evaluate and max_drop.")
    return tuned(
        model,
        example_inputs,
        calibration,
        checked_settings(quantizer, recovery, target),
        min_sqnr=min_sqnr,
        evaluate=evaluate,
        max_drop=max_drop,
        objective=objective,
        max_trials=max_trials,
        dynamic_shapes=dynamic_shapes,
        max_bytes=max_bytes,
        validation=validation,
    )


def tuned(
    model: Model,
    example_inputs: Any,
    calibration: Iterable[Any] | None,
    settings: Settings,
    *,
    min_sqnr: float | None,
    objective: Literal["size", "speed"],
    dynamic_shapes: Any,
    max_bytes: int | None,
    validation: Iterable[Any] | None,
    evaluate: Evaluate | None = None,
    max_drop: float | None = None,
    max_trials: int = _TRIALS,
    gate: Gate | None = None,
) -> QuantizedModel:
    """`tune`, which a caller that knows the samples' labels may also hold to a `gate`."""
    _check_arguments(calibration, min_sqnr, evaluate, max_drop, objective, max_trials)
    check_max_bytes(max_bytes)
    if max_bytes is not None and objective == "speed":
        raise ConfigError("max_bytes asks for the most accurate program that fits. Leave objective='speed' out.")
    settings = settings.with_selectors(global_config=None, is_automatic=True)
    reference = reference_of(model)
    exported, data, notes = capture_with_data(reference, model, example_inputs, dynamic_shapes, calibration)
    job = Job(reference, exported, settings)
    dataset = job.read(data)
    chooses_by_sqnr = (min_sqnr is not None or gate is not None) and max_bytes is None
    if chooses_by_sqnr:
        dataset, choosing, reported = _split(job, dataset, validation)
    else:
        choosing = reported = job.truth(dataset, validation)
    budget = AccuracyBudget(choosing, reported, min_sqnr, job.evaluation(evaluate), max_drop, gate)
    tuner = Tuner(
        job.exported, job.planned, dataset, settings, budget, least="work" if objective == "speed" else "bytes"
    )
    del reference, job  # each holds a copy of the weights
    with progress.stage("Tuning"):
        program, outcome = tuner.within_accuracy(max_trials) if max_bytes is None else tuner.within_size(max_bytes)
    if outcome.margin < 0:
        other_way = "more bytes" if max_bytes else "give more samples" if gate else "more trials"
        raise ConfigError(f"{outcome.words} Allow more error, or {other_way}.")
    if gate and not program.is_quantized:
        raise ConfigError(f"No quantized program is within a drop of {gate.max_drop:g} points. Allow a larger one.")
    if chooses_by_sqnr and (choosing is reported or budget.has_chosen_by_the_reported):
        program.truth = dataclasses.replace(program.truth, unseen=0)
        notes.append(_CHOSEN_BY.format("the samples that the accuracy is measured on"))
    if evaluate is not None and max_bytes is None:
        notes.append(_CHOSEN_BY.format("evaluate's score"))
    program.notes += [*notes, outcome.words]
    program.dataset = dataset.smaller()
    if not program.is_quantized:
        program.notes.append(_ALL_FLOAT[objective])
        warn(_ALL_FLOAT[objective])
    return QuantizedModel(program, outcome.score, outcome.accuracy)


def _split(job: Job, dataset: Dataset, validation: Iterable[Any] | None) -> tuple[Dataset, Truth, Truth]:
    """The dataset for the engine, the answers to choose by, and those to report. Few samples must serve for both."""
    if validation is None:
        dataset = with_samples_to_report(dataset)
    reported = job.truth(dataset, validation)
    if validation is not None:
        return dataset, job.truth(dataset), reported
    if dataset.opening or not dataset.scored:
        return dataset, reported, reported
    return dataset, job.truth(dataclasses.replace(dataset, scored=())), only_the_first(reported, len(dataset.scored))


def _check_arguments(
    calibration: object, min_sqnr: Any, evaluate: object, max_drop: Any, objective: str, max_trials: object
) -> None:
    if calibration is None:
        raise CalibrationError("tune needs calibration data to rank the layers. Pass a few dozen real samples.")
    check_evaluate(evaluate)
    check_limit("min_sqnr", min_sqnr)
    check_limit("max_drop", max_drop)
    if objective not in ("size", "speed"):
        raise ConfigError(f"objective={objective!r} is unknown. Use 'size' or 'speed'.")
    if not isinstance(max_trials, int) or max_trials < 1:
        raise ConfigError(f"max_trials={max_trials!r} must be a positive whole number.")


def check_limit(name: str, limit: object) -> None:
    if limit is not None and not (isinstance(limit, int | float) and math.isfinite(limit) and limit >= 0):
        raise ConfigError(f"{name}={limit!r} must be a number that is not negative.")
