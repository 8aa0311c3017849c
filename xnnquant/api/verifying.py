"""`verify`: any program, run as an app would, beside the model."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from xnnquant.capture import samples as data
from xnnquant.capture.exporting import FORWARD, Model, is_exported, require_eval_mode
from xnnquant.capture.functions import as_module
from xnnquant.capture.reference import reference_of
from xnnquant.deploy.report.accuracy import LabelledSamples
from xnnquant.deploy.report.evaluation import Evaluate, Evaluation, Run, StandIn, check_evaluate
from xnnquant.deploy.report.report import Report, foreign_report
from xnnquant.deploy.verification.foreign import ForeignMethod, possible_signatures
from xnnquant.deploy.verification.verdict import NOTHING_COMPARED, check_min_sqnr
from xnnquant.deploy.verification.verifier import Verifier
from xnnquant.errors import CalibrationError, FileFormatError, ProgramError, warn
from xnnquant.files import PathLike
from xnnquant.graph.tracing import exclusively
from xnnquant.runtime.loading import LoadedMethod
from xnnquant.runtime.summary import method_specs
from xnnquant.runtime.targets import HOST, Target, arm_targets


@exclusively
def verify(
    program: PathLike | bytes,
    model: Model | Callable[..., Any],
    samples: Iterable[Any],
    *,
    method: str = FORWARD,
    min_sqnr: float | None = None,
    verify_on: Iterable[str] = (),
    evaluate: Evaluate | None = None,
) -> Report:
    """Run a method of any `.pte` as an app would, and compare it with the model. The model is not changed.

    Args:
        program: Its path or its bytes, from any quantizer or none. A `.ptd` file beside it is loaded too.
        model: What that method stands for, in float and in eval mode: a module, its export, or a function.
        samples: Real inputs, in the forms that `quantize` takes. A model with state gets them in their order.
        method: The name of the program's method.
        min_sqnr, verify_on: As in `QuantizedModel.to_pte`.
        evaluate: As in `quantize`.

    Returns:
        A `Report` without layers.

    Raises:
        ProgramError: If the program does not load, fails on a sample, or is too far from the model.
    """
    return verified(program, model, samples, method=method, min_sqnr=min_sqnr, verify_on=verify_on, evaluate=evaluate)


@exclusively
def verified(
    program: PathLike | bytes,
    model: Model | Callable[..., Any],
    samples: Iterable[Any],
    *,
    method: str,
    min_sqnr: float | None,
    verify_on: Iterable[str],
    evaluate: Evaluate | None = None,
    labelled: LabelledSamples | None = None,
) -> Report:
    """`verify`, whose report also has the accuracy on `labelled` samples."""
    check_min_sqnr(min_sqnr)
    check_evaluate(evaluate)
    targets = list(dict.fromkeys([HOST, *arm_targets(verify_on)]))
    content, constants = read_program(program)
    specs = method_specs(content)
    if not isinstance(method, str) or method not in specs:
        raise ProgramError(f"The program has no method {method!r}. Name one of its methods: {', '.join(specs)}.")
    if callable(model) and not isinstance(model, nn.Module | ExportedProgram | type):
        model = as_module(model)
    reference = reference_of(model)  # type: ignore[arg-type]
    if isinstance(model, nn.Module) and not is_exported(model):
        require_eval_mode(model)
    stream = map(data.snapshot, data.as_iterable(samples))
    first = list(itertools.islice(stream, 1))
    if not first:
        raise CalibrationError(data.EMPTY)
    signatures = possible_signatures(reference, first[0], specs[method])
    streams = itertools.tee(itertools.chain(first, stream), len(signatures))
    errors = []
    for signature, own_samples in zip(signatures, streams, strict=True):
        try:
            foreign = ForeignMethod(method, model, reference, signature, own_samples)  # type: ignore[arg-type]
            verifier = foreign.verifier(content, constants)
            _require_accuracy(verifier, targets, min_sqnr)
        except ProgramError as error:
            errors.append(error)
            continue
        notes = [f"The program takes its inputs in the order {', '.join(signature.names)}."] if signatures[1:] else []
        score = None
        if evaluate is not None:
            run = _loaded(program, verifier, method)
            score = Evaluation(evaluate, foreign.signature, reference).report(run)
        accuracy = None
        if labelled is not None:
            accuracy = labelled.report(StandIn(foreign.signature, _loaded(program, verifier, method)))
        return foreign_report(verifier, foreign, notes, score, accuracy)
    raise errors[0]


def _require_accuracy(verifier: Verifier, targets: Sequence[Target], min_sqnr: float | None) -> None:
    for target in targets:
        verdict = verifier.verdict(target)
        if missed := verdict.shortfall(min_sqnr) if verdict.outputs else NOTHING_COMPARED:
            raise ProgramError(f"On {target.name}, the program is not the model: {missed}.")
    if uncompared := verifier.verdict().uncompared:
        warn(
            f"{', '.join(map(repr, uncompared))} could not be compared with the model: on these samples it is empty or "
            "mostly random. So the program may be wrong there."
        )


def _loaded(program: Any, verifier: Verifier, method: str) -> Run:
    """In this process, now that it has run in another."""
    data_path = None if verifier.data is None else str(Path(program).with_suffix(".ptd"))
    loaded = LoadedMethod(verifier.program, method, data_path)
    return functools.partial(loaded.returned, count=verifier.signatures[method].out_spec.num_leaves)


def read_program(program: object) -> tuple[bytes, bytes | None]:
    """Its bytes, and those of its external constants."""
    if isinstance(program, bytes | bytearray | memoryview):
        return bytes(program), None
    if not isinstance(program, str | os.PathLike):
        raise FileFormatError(f"Expected the path or the bytes of a .pte, and got a {type(program).__name__}.")
    try:
        beside = Path(program).with_suffix(".ptd")
        return Path(program).read_bytes(), beside.read_bytes() if beside.exists() else None
    except OSError as error:
        raise FileFormatError(f"Cannot read {program}: {error.strerror}.") from error
