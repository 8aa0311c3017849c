"""`verify`: any program, run as an app would, beside the model."""

import dataclasses
import inspect
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from xnnquant.backend.runtime import LoadedMethod
from xnnquant.backend.summary import MethodSpec, TensorSpec, method_specs
from xnnquant.backend.targets import HOST, Call, Target, arm_targets
from xnnquant.calibration.dataset import Collector, Sample
from xnnquant.capture import samples as data
from xnnquant.capture.exporting import FORWARD, Model, is_exported, require_eval_mode
from xnnquant.capture.labels import screened
from xnnquant.capture.reference import Outputs, Reference, reference_of
from xnnquant.capture.signature import Signature, TensorInput, Variable, described, is_variable, leaf_names, split_call
from xnnquant.capture.widening import OTHER_FLOATS, as_dtype
from xnnquant.errors import CalibrationError, FileFormatError, ProgramError, summary
from xnnquant.files import PathLike
from xnnquant.graph.closeness import RUINED_DB, paired
from xnnquant.graph.torch_private import pytree
from xnnquant.graph.tracing import takes_turns
from xnnquant.program import calls
from xnnquant.program.accuracy import OutputError, measure
from xnnquant.program.truth import Answered, Truth
from xnnquant.report.any_program import AnyProgramReport
from xnnquant.report.costs import MOST_TIMED, Workload
from xnnquant.report.evaluation import Evaluate, Evaluation, Run, check_evaluate
from xnnquant.report.outputs import OutputReport, with_rankings
from xnnquant.report.report import Report
from xnnquant.report.review import check_min_sqnr, shortfall

_FEWEST_CALLS = 3  # some faults show only in a later call
_WRONG_CALL = 0.25  # its noise, as a share of its own signal and of a typical call's


@takes_turns
def verify(
    program: PathLike | bytes,
    model: Model,
    samples: Iterable[Any],
    *,
    min_sqnr: float | None = None,
    verify_on: Iterable[str] = (),
    evaluate: Evaluate | None = None,
) -> Report:
    """Run the `forward` of any `.pte` as an app would, and compare it with the model. The model is not changed.

    Args:
        program: Its path or its bytes, from any quantizer or none. A `.ptd` file beside it is loaded too.
        model: The float model in eval mode, or its export.
        samples: Real inputs, in the forms that `quantize` takes. A model with state gets them in their order.
        min_sqnr, verify_on: As in `QuantizedModel.to_pte`.
        evaluate: As in `quantize`.

    Returns:
        A `Report` without layers.

    Raises:
        ProgramError: If the program does not load, fails on a sample, or is too far from the model.
    """
    check_min_sqnr(min_sqnr)
    check_evaluate(evaluate)
    targets, (content, constants) = list(dict.fromkeys([HOST, *arm_targets(verify_on)])), _read(program)
    if FORWARD not in (specs := method_specs(content)):
        raise ProgramError(f"The program has the methods {', '.join(specs)}, and verify runs only {FORWARD!r}.")
    reference = reference_of(model)
    if isinstance(model, nn.Module) and not is_exported(model):
        require_eval_mode(model)
    stream = iter(data.as_iterable(samples))
    if not (first := [data.snapshot(each) for each in itertools.islice(stream, 1)]):
        raise CalibrationError(data.EMPTY)
    signatures, errors = _signatures(reference, first[0], specs[FORWARD]), []
    streams = itertools.tee(map(data.snapshot, itertools.chain(first, stream)), len(signatures))
    for signature, own in zip(signatures, streams, strict=True):
        try:
            outputs, workload = _compare(targets, content, constants, reference, signature, own, min_sqnr)
        except ProgramError as error:
            errors.append(error)
        else:
            notes = [f"The program takes its inputs in the order {', '.join(signature.names)}."] * (len(signatures) > 1)
            signature, score = dataclasses.replace(signature, out_spec=reference.out_spec), None
            if evaluate is not None:
                score = Evaluation(evaluate, signature, reference).report(
                    _loaded(program, content, constants, signature)
                )
            known = {"notes": notes, "outputs": outputs, "score": score}
            return AnyProgramReport.of(content, constants, model, signature, workload, **known)
    raise errors[0]


def _compare(
    targets: Sequence[Target],
    content: bytes,
    constants: bytes | None,
    reference: Reference,
    signature: Signature,
    samples: Iterable[Any],
    min_sqnr: float | None,
) -> tuple[list[OutputReport], Workload]:
    """The figures of the first target, and calls to measure the costs on."""
    real = _calls(reference, signature, samples)
    names = _output_names(reference, signature, real[0])
    scored = _answered(reference, signature, real, are_real=True)
    truth = Truth([], scored=scored, unseen=len(real), basis="validation")
    again = (real * _FEWEST_CALLS)[:_FEWEST_CALLS]
    more = _answered(reference, signature, [*_grown(signature, real), *again])
    found = []
    for target in targets:
        errors, later = (_errors(target, content, constants, names, each) for each in (scored, more))
        faults = [shortfall(errors, truth, min_sqnr)]
        if min_sqnr is None or min_sqnr >= RUINED_DB:
            faults += [_wrong_call(errors, scored), _wrong_call(later, more)]
        if fault := next(filter(None, faults), None):
            raise ProgramError(f"On {target.name}, the program is not the model: {fault}.")
        found.append(errors)
    largest = [max(real, key=lambda call: Sample(*call).nbytes)] * any(map(is_variable, signature.inputs))
    timed = max(scored.calls[:MOST_TIMED], again, key=len)  # in their order, since the program may have state
    return with_rankings(found[0], truth), Workload(timed, [*largest, *more.calls])


def _loaded(program: Any, content: bytes, constants: bytes | None, signature: Signature) -> Run:
    """In this process, now that it has run in another. The inputs that it changes come before its outputs."""
    options: dict[str, Any] = {} if constants is None else {"data_path": Path(program).with_suffix(".ptd")}
    method, count = LoadedMethod(content, **options), signature.out_spec.num_leaves
    return lambda inputs: (outputs := method(inputs))[len(outputs) - count :]


def _read(program: object) -> tuple[bytes, bytes | None]:
    if isinstance(program, bytes | bytearray | memoryview):
        return bytes(program), None
    if not isinstance(program, str | os.PathLike):
        raise FileFormatError(f"Expected the path or the bytes of a .pte, and got a {type(program).__name__}.")
    try:
        beside = Path(program).with_suffix(".ptd")
        return Path(program).read_bytes(), beside.read_bytes() if beside.exists() else None
    except OSError as error:
        raise FileFormatError(f"Cannot read {program}: {error.strerror}.") from error


def _signatures(reference: Reference, sample: Any, spec: MethodSpec) -> list[Signature]:
    """The program gives the dtypes and sizes, and the model's export or else a sample gives their nesting.

    A program has no names for its inputs. Ours take keywords in forward's order, and others in their example's.
    """
    if is_exported(reference.model):
        exported = Signature.of(reference.model)  # type: ignore[arg-type]
        return [_signature(reference, list(exported.names), exported.unflatten([0] * len(exported.inputs)), spec)]
    args, given = split_call(sample)
    parameters = list(inspect.signature(reference.model.forward).parameters)
    kwargs = {name: given[name] for name in parameters if name in given} or given
    while len(pytree.tree_leaves((args, kwargs))) > len(spec.inputs):  # the last are labels
        args, kwargs = (args, dict(list(kwargs.items())[:-1])) if kwargs else (args[:-1], kwargs)
    known = parameters if len(parameters) >= len(args) else [f"{parameters[0]}_{i}" for i in range(len(args))]
    return [
        _signature(reference, [*known[: len(args)], *order], (args, {name: given[name] for name in order}), spec)
        for order in dict.fromkeys([tuple(kwargs), tuple(name for name in given if name in kwargs)])
    ]


def _signature(reference: Reference, names: list[str], call: Any, spec: MethodSpec) -> Signature:
    leaves = [name for pair in zip(names, (*call[0], *call[1].values()), strict=True) for name in leaf_names(*pair)]
    if len(leaves) != len(spec.inputs):
        raise ProgramError(f"The program takes {spec}, and the model is called with {', '.join(leaves)}.")
    inputs = tuple(_input(name, each) for name, each in zip(leaves, spec.inputs, strict=True))
    widened = reference.dtypes - {getattr(each, "dtype", None) for each in inputs}
    return Signature(tuple(names), pytree.tree_structure(call), None, inputs, widened)


def _input(name: str, spec: Any) -> Any:
    """A program does not record which of a tensor's sizes vary, nor whether a number does."""
    if not isinstance(spec, TensorSpec):
        return Variable(name, 0, None, spec) if type(spec) is int else spec
    sizes = tuple(Variable(f"s{size}", 1, size, size) if spec.is_variable else size for size in spec.sizes)
    return TensorInput(name, spec.dtype, sizes, spec.dim_order == (0, 2, 3, 1))


def _calls(reference: Reference, signature: Signature, samples: Iterable[Any]) -> list[Call]:
    """The first in their order, which a model with state needs, and then an even draw of the rest."""
    collector, everywhere = Collector(), set(range(len(signature.inputs)))
    try:
        for number, inputs in data.read_samples(screened(samples, signature, reference), signature, everywhere):
            collector.add(Call(FORWARD, inputs), {}, number, is_in_order=True)
    except CalibrationError as error:
        raise ProgramError(
            f"The program does not take the samples. {str(error).replace('Calibration s', 'S')}"
        ) from None
    dataset = collector.dataset()
    opened = {id(call.inputs) for call in dataset.opening}
    return [*dataset.opening, *(each.call for each in dataset.everything if id(each.inputs) not in opened)]


def _grown(signature: Signature, real: Sequence[Call]) -> Iterator[Call]:
    """Where sizes vary: the smallest sample, and then one as large as the program has room for."""
    if any(map(is_variable, signature.inputs)):
        yield (smallest := min(real, key=lambda call: sum(getattr(leaf, "nbytes", 0) for leaf in call.inputs)))
        most = {size.symbol: size.largest for size in signature.variables()}
        if calls.growth(signature, real[0].inputs, most) <= calls.MOST_GROWTH:
            yield Call(FORWARD, calls.resized(signature, smallest.inputs, most))


def _output_names(reference: Reference, signature: Signature, call: Call) -> list[str]:
    reference.fit_to(signature, call)
    _answered(reference, signature, [call], are_real=True)
    return dataclasses.replace(signature, out_spec=reference.out_spec).output_names


def _answered(reference: Reference, signature: Signature, sequence: list[Call], *, are_real: bool = False) -> Answered:
    """Made-up calls end where the model refuses one."""
    outputs = list(itertools.takewhile(bool, every := reference.answers({FORWARD: signature}, sequence)))
    if are_real and len(outputs) < len(every):
        raise CalibrationError(f"The model fails on a sample. {summary(reference.error)}")
    return Answered(sequence[: len(outputs)], outputs)  # type: ignore[arg-type]


def _errors(
    target: Target, program: bytes, constants: bytes | None, names: list[str], sequence: Answered
) -> list[OutputError]:
    try:
        results = target.run(program, sequence.calls, data=constants, expected_seconds=len(sequence.calls))
    except ProgramError as error:
        raise ProgramError(f"{error}\n{calls.list_sizes(sequence.calls[:8])}".strip()) from None
    if results and len(results[0]) < len(names):
        raise ProgramError(f"The program has {len(results[0])} outputs, and the model has {len(names)}.")
    for position, name in enumerate(names, -len(names)):
        _require_same_form(
            name, sequence.calls, *([each[position] for each in side] for side in (sequence.outputs, results))
        )
    return measure({FORWARD: names}, sequence, results)


def _require_same_form(name: str, sequence: Sequence[Call], expected: Outputs, actual: Outputs) -> None:
    """A shape may differ if it depends on the data, and so on the rounding."""
    shapes = defaultdict(set)
    for call, wanted in zip(sequence, expected, strict=True):
        shapes[calls.describe(call.inputs)].add(getattr(wanted, "shape", None))
    is_free = any(len(each) > 1 for each in shapes.values())
    for call, wanted, got in zip(sequence, expected, actual, strict=True):
        if isinstance(wanted, Tensor):
            is_same_kind = isinstance(got, Tensor) and as_dtype(got, OTHER_FLOATS).dtype == wanted.dtype
            if not is_same_kind or not (is_free or paired(wanted, got)):
                raise ProgramError(
                    f"On {calls.describe(call.inputs)}, {name!r} is {described(got)} in the program, and "
                    f"{described(wanted)} in the model."
                )


def _wrong_call(errors: Sequence[OutputError], sequence: Answered) -> str | None:
    """Good calls hide one that is wrong in the total."""
    for error in (each for each in errors if each.is_float):
        signal, noise = (error.powers / error.sizes[:, None]).T
        for row in (noise > _WRONG_CALL * signal.clamp(min=signal.median())).nonzero().flatten().tolist():
            call = error.calls[row]
            figure, sizes = (error.among([call]) or error).sqnr, calls.describe(sequence.calls[call].inputs)
            return f"{error.name!r} has {figure:.1f} dB in call {call + 1}, on {sizes}"
    return None
