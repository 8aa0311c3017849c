"""`quantize_submodules`, for models that do not export whole, such as those that generate."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from xnnquant import progress
from xnnquant.annotation import pipeline
from xnnquant.annotation.planning.decisions import decided_nodes
from xnnquant.api.options import checked_settings
from xnnquant.api.results import Deployable, QuantizedModel
from xnnquant.capture.exporting import FORWARD, Captured, Place, copy_model, require_eval_mode
from xnnquant.capture.parts import find_parts
from xnnquant.capture.samples import run_in_batches
from xnnquant.capture.signature import Signature
from xnnquant.config.recovery import Recovery
from xnnquant.config.settings import Settings
from xnnquant.deploy.build import make_program
from xnnquant.deploy.method import Method
from xnnquant.deploy.program import Program
from xnnquant.deploy.report.accuracy_gate import warn_of_a_poor_result
from xnnquant.deploy.report.evaluation import Evaluate, Run, ScoreReport, WholeEvaluation, check_evaluate
from xnnquant.deploy.report.report import Report, report_of
from xnnquant.deploy.verification.truth import ask_the_graphs, ask_the_model, require_faithful_export
from xnnquant.engine.calibration.whole_model import WholeModel
from xnnquant.errors import ConfigError, ProgramError, warn
from xnnquant.graph import attributes
from xnnquant.graph.torch_private import pytree
from xnnquant.graph.tracing import exclusively
from xnnquant.qat.parts import TrainableParts
from xnnquant.quantizer import XNNPACKQuantizer
from xnnquant.runtime.targets import Call


class QuantizedParts(Deployable):
    """What `quantize_submodules` returns. Its program has a method named after each part.

    Parts that train are converted as they are at each use.

    Attributes:
        model: A copy of the model with the quantized parts in place, to evaluate or, with `qat=True`, to train.
    """

    _scorer: "_Scorer | None" = None  # for an earlier release's pickle
    _score: ScoreReport | None = None

    def __init__(self, model: nn.Module, source: Program | TrainableParts, scorer: "_Scorer | None" = None) -> None:
        self.model, self._source = model, source
        if isinstance(source, TrainableParts):
            self._scorer = scorer
        elif scorer:
            self._score = scorer.score(source, model)

    def __getstate__(self) -> dict[str, Any]:
        """`evaluate` may hold samples."""
        return vars(self) | {"_scorer": None}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    @property
    def _program(self) -> Program:  # type: ignore[override]
        return self._source if isinstance(self._source, Program) else self._source.convert()

    @property
    def parts(self) -> dict[str, QuantizedModel]:
        """Each part on its own, by its name. It shares no state with the others."""
        return dict(self._kept("parts", _separate))

    @property
    def report(self) -> Report:
        """One report for the whole program."""
        return self._kept("report", self._report)

    def _report(self, program: Program) -> Report:
        score = self._scorer.score(program, self.model) if self._scorer else self._score
        return report_of(program, score=score)

    @exclusively
    def _kept(self, name: str, make: Callable[[Program], Any]) -> Any:
        known = vars(self).setdefault("_made", {}) if isinstance(self._source, Program) else {}
        if name not in known:
            known[name] = make(self._program)
        return known[name]


def _separate(program: Program) -> dict[str, QuantizedModel]:
    """Without the other methods, a part is held to its float graph, as the whole program was to the model."""
    found = {}
    for name, method in program.methods.items():
        calls = [Call(FORWARD, call.inputs) for call in program.truth.scored.calls if call.method == name]
        truth = ask_the_graphs({FORWARD: method.source}, calls)
        layers = {decision.name for _, decision in decided_nodes(method.graph)}
        gains = [gain for gain in program.gains if gain.layer in layers]
        alone = Program({FORWARD: method}, program.settings, truth, gains)
        alone.fault, found[name] = program.fault, QuantizedModel(alone)
    return found


@exclusively
def quantize_submodules(
    model: nn.Module,
    names: Sequence[str],
    calibration: Iterable[Any],
    *,
    quantizer: XNNPACKQuantizer | None = None,
    dynamic_shapes: Mapping[str, Any] | None = None,
    recovery: Recovery | None = None,
    qat: bool = False,
    validation: Iterable[Any] | None = None,
    evaluate: Evaluate | None = None,
) -> QuantizedParts:
    """Quantize the named submodules and methods, on the inputs that they get in ordinary calls of the whole model.

    A weight that several parts use is stored once, and a buffer that one of them writes is shared by all.

    Args:
        names: The parts, each of which must export: submodules such as "encoder", or methods such as "decoder.step".
        calibration: Samples for the whole model.
        quantizer: Its names are paths in the whole model.
        dynamic_shapes: By part. Otherwise a size is variable, up to the largest seen, if it varies in the first calls.
        qat: Put trainable parts in place, as from `prepare_qat` with `calibration`. They must be submodules.
        validation: Other samples for the whole model, to measure the parts' accuracy on.
        evaluate: Scores the whole model. The report has its result in float, and with the program's methods in place.
    """
    check_evaluate(evaluate)
    settings = checked_settings(quantizer, recovery, trains=qat)
    parts = find_parts(model, [names] if isinstance(names, str) else list(names))
    known = [part.name for part in parts]
    if dynamic_shapes is not None and not (isinstance(dynamic_shapes, Mapping) and dynamic_shapes.keys() <= set(known)):
        raise ConfigError(f"dynamic_shapes must be a dict whose keys are among the parts {known}.")
    if qat and (methods := [part.name for part in parts if part.method]):
        raise ConfigError(f"qat=True trains submodules, and {methods[0]!r} is a method. Make it a module's forward.")
    if not qat:
        require_eval_mode(model)
    whole = WholeModel(model, parts, calibration, dynamic_shapes or {})
    exported = {name: captured.copy() for name, captured in whole.captured.items()}
    pipeline.plan(settings, [captured.graph for captured in whole.captured.values()])
    scorer = _Scorer(whole, evaluate) if evaluate else None
    held_out = [] if validation is None else whole.read_validation(validation)
    source = TrainableParts(whole, settings, held_out) if qat else _quantized(whole, exported, settings, held_out)
    return QuantizedParts(whole.model, source, scorer)


def _quantized(
    whole: WholeModel, exported: dict[str, Captured], settings: Settings, validation: Sequence[Call]
) -> Program:
    dataset, reference = whole.read(), whole.reference()
    with progress.stage("Running the model"):
        truth = ask_the_model(reference, whole.captured, dataset, validation)
        require_faithful_export(truth, reference, exported)
    del reference
    exported.clear()  # each holds a copy of the weights
    program = make_program(whole.captured, dataset, truth, settings)
    warn_of_a_poor_result(program)
    for part, place in whole.places.items():
        converted = _ConvertedPart(program.methods[part.name], part.owner(whole.model), place)
        part.replace(whole.model, converted)
    return program


class _Scorer:
    """Gives the user's `evaluate` the whole model, with a program's methods in place of its parts."""

    def __init__(self, whole: WholeModel, evaluate: Evaluate) -> None:
        self._model = copy_model(whole.model)  # whose parts stay plain modules
        self._places = whole.places
        self._evaluation = WholeEvaluation(evaluate, self._copy_of_the_model())

    def _copy_of_the_model(self) -> nn.Module:
        """Evaluating may change its buffers. It shares the parameters."""
        return copy_model(self._model, {id(each): each for each in self._model.parameters()}).eval()

    def score(self, program: Program, trained: nn.Module) -> ScoreReport | None:
        """`trained` has the current weights outside the parts. A program that runs only in the app gets no score."""
        model = self._copy_of_the_model()
        tensors = trained.state_dict()
        model.load_state_dict(
            {name: tensors[name] for name in model.state_dict().keys() & tensors.keys()}, strict=False
        )
        # The model's own code reads and resets what a part writes, and the runtime keeps that to itself.
        writes = any(map(attributes.state_nodes, program.graphs.values()))
        try:
            for part, place in self._places.items():
                method = program.methods[part.name]
                if writes:
                    part.replace(model, _ConvertedPart(method, part.owner(model), place))
                else:
                    part.replace(model, functools.partial(_on_the_runtime, method.signature, program.load(part.name)))
        except ProgramError as error:
            warn(f"evaluate did not score the program. {error}")
            return None
        if writes:
            program.notes.append("The parts have state, so evaluate has scored their converted graphs in PyTorch.")
        return self._evaluation.report(model)


def _on_the_runtime(signature: Signature, run: Run, /, *args: Any, **kwargs: Any) -> Any:
    flat = signature.flatten(args, kwargs)
    outputs = run_in_batches(signature, flat, lambda batch: run(signature.check(batch)))
    return pytree.tree_unflatten(outputs, signature.out_spec)


class _ConvertedPart:
    """It keeps its state in the float module's buffers, where other parts and the model's own code find it."""

    def __init__(self, method: Method, owner: nn.Module, place: Place) -> None:
        self._graph, self._signature = attributes.copy_graph(method.graph), method.signature
        self._owner, self._place = owner, place

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        flat = self._signature.flatten(args, kwargs)
        self._signature.check(flat)
        for path, tensor in self._place.state_in(self._owner).items():
            attributes.store(self._graph, path, tensor)
        args, kwargs = self._signature.unflatten(flat)  # not copies: a part may write to a cache that it is given
        with torch.no_grad():
            return self._graph(*args, **kwargs)
