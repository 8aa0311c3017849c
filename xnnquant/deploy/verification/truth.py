"""`Truth`: what the caller's model returned. The export, the rewritten graph and the program are all held to it."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from xnnquant.capture.attribute_state import lost_state
from xnnquant.capture.exporting import Captured
from xnnquant.capture.reference import SAME_DB, SORTS, Outputs, Reference, Written
from xnnquant.capture.signature import Signature, TensorInput
from xnnquant.deploy.simulation import simulate
from xnnquant.deploy.verification import calls
from xnnquant.deploy.verification.yardstick import Forms, Yardstick
from xnnquant.engine.calibration.dataset import Dataset, Sample
from xnnquant.engine.calibration.runner import elements
from xnnquant.engine.calibration.sample_counts import answers_that_fit, enough
from xnnquant.engine.measure.forms import forms_of, written_inputs_of
from xnnquant.errors import CalibrationError, ModelError, summary
from xnnquant.graph import marks
from xnnquant.graph.attributes import runnable_copies, state_paths
from xnnquant.graph.closeness import first_difference, paired, powers
from xnnquant.graph.nodes import operator_name
from xnnquant.graph.torch_private import pytree
from xnnquant.runtime.targets import Call

_FEWEST_SCORED, _MOST_SCORED, _FEWEST_CALLS = 32, 128, 4
_LONGEST_RUN, _VALUES_IN_A_RUN = 1024, 1 << 28
_ASCENDING_SIZES = 3
_OTHER_SCALE = 8  # times the peak of a typical sample
_MAIN_SHARE = 0.25  # of the program's noise. A chaotic model moves a little with any change in the order of a sum.
AT_SIZE_ONE = (
    "Export assumes that a variable size is at least 2, and here no program can follow both that form of the model and "
    "the one at size 1. Write the model so that it does the same at size 1. Or, if the app never passes that size, "
    "leave such samples out and give the Dim min=2."
)


class Answered(NamedTuple):
    """Calls in a row, from the first state, and what the model returned.

    Attributes:
        erratic: The positions of the calls that read state which no real use leaves, such as a cache with a gap.
            Rounding can take a trained model's answer anywhere there, so one of them that agrees stands for all.
    """

    calls: Sequence[Call] = ()
    outputs: Sequence[Outputs] = ()
    erratic: Sequence[int] = ()


@dataclass(frozen=True)
class Truth:
    """
    Attributes:
        checked: Samples, and calls at the ends of each variable size. Each sequence gets a load of its own.
        below: Calls at sizes that neither the shapes nor the samples allow.
        scored: What the accuracy is measured on. Nothing was fitted to the first `unseen`.
        basis: Where those come from.
        outlier: A sentence on a calibration sample that is on another scale than the rest.
        loud: The positions of such samples among the scored ones.
        float_is_a_means: Whether training has fitted the model to coarse weights, and the converted graphs are sound
            beside those. Its float weights may then give far worse answers than the program does, and set no bar.
        notes: For the report, on calls that could not be checked.
    """

    checked: Sequence[Answered]
    below: Answered = field(default_factory=Answered)
    scored: Answered = field(default_factory=Answered)
    unseen: int = 0
    basis: Literal["validation", "calibration", "training", "example"] = "example"
    outlier: str = ""
    loud: frozenset[int] = frozenset()
    same_db: float = SAME_DB
    float_is_a_means: bool = False
    notes: Sequence[str] = ()

    @property
    def first_calls(self) -> Sequence[Call]:
        """A few real ones, with every method among them, to measure the layers on."""
        order = [call.method for call in self.scored.calls]
        return self.scored.calls[: max([_FEWEST_CALLS - 1, *map(order.index, order)]) + 1]


def ask_the_model(
    reference: Reference, methods: Mapping[str, Captured], dataset: Dataset, validation: Sequence[Call] = ()
) -> Truth:
    signatures = {name: method.signature for name, method in methods.items()}
    has_state = any(state_paths(method.graph) for method in methods.values())
    samples = _scored_samples(dataset, [method.graph for method in methods.values()])
    recorded = list(dataset.opening) or [sample.call for sample in samples]
    real = calls.sample_calls(recorded, {name: each.example for name, each in methods.items()}, has_state=has_state)
    sized, below = calls.size_calls(methods, real, [*(sample.call for sample in dataset.everything), *validation])

    answered = functools.partial(answered_by, reference, methods)
    # Made-up calls would fill a cache, so with state they get a load of their own.
    checked = [answered(each) for each in ([real, sized] if has_state else [sized + real]) if each]
    _require_a_call_of_each(methods, checked, reference)
    # The runtime plans its memory on the first call, and some faults show only if that was the smallest.
    if growing := calls.ascending(checked[-1].calls if sized else (), _ASCENDING_SIZES):
        checked.insert(-1, answered(growing))
    notes = [] if has_state else _notes_on_refused_calls(reference, methods, [*sized, *real], checked[-1])
    truth = Truth(checked, answered(below), same_db=reference.same_db, notes=notes)
    if not (scored := list(validation) or recorded):
        return dataclasses.replace(truth, scored=answered([Call(name, each.example) for name, each in methods.items()]))
    outputs = reference.answers(signatures, scored, written_by({name: each.graph for name, each in methods.items()}))
    if (has_failed := any(each is None for each in outputs)) and len(methods) == 1:
        kind = "validation" if validation else "calibration"
        raise CalibrationError(f"The model fails on a {kind} sample. {summary(reference.error)}")
    found = answered(scored) if has_failed else Answered(scored[: len(outputs)], outputs)  # type: ignore[arg-type]
    if has_failed:
        left_out = f"The model fails on {len(scored) - len(found.calls)} recorded calls when they are made on their own"
        notes.append(f"{left_out}, so the accuracy is of the others. {summary(reference.error)}")
    outlier, loud = _outliers(signatures, dataset, found.calls)
    if validation:
        return dataclasses.replace(truth, scored=found, unseen=len(found.calls), basis="validation", outlier=outlier)
    unseen = 0 if dataset.opening else min(len(dataset.unseen), len(found.calls))
    return dataclasses.replace(truth, scored=found, unseen=unseen, basis="calibration", outlier=outlier, loud=loud)


def answered_by(reference: Reference, methods: Mapping[str, Captured], sequence: Sequence[Call]) -> Answered:
    """The calls that the model refuses are left out."""
    graphs = {name: method.graph for name, method in methods.items()}
    signatures = {name: method.signature for name, method in methods.items()}
    reference.has_sorts |= any(map(_has_sorts, graphs.values()))
    sequence = _survivable(graphs, sequence)
    outputs = reference.answers(signatures, sequence, written_by(graphs)) if sequence else []
    kept = [(call, found) for call, found in zip(sequence, outputs, strict=False) if found is not None]
    answered = Answered([call for call, _ in kept], [found for _, found in kept])
    has_state = any(map(state_paths, graphs.values())) or reference.changed
    if len(kept) < len(outputs) and has_state:  # a failed call may have changed it
        return answered_by(reference, methods, answered.calls)
    return answered


def _has_sorts(graph: GraphModule) -> bool:
    computed = (node for node in graph.graph.nodes if node.op == "call_function")
    return any(operator_name(node.meta.get(marks.OPERATOR, node.target)) in SORTS for node in computed)


def _notes_on_refused_calls(
    reference: Reference, methods: Mapping[str, Captured], tried: Sequence[Call], answered: Answered
) -> list[str]:
    """The shapes may allow sizes that the model refuses, as odd ones before a stride. Those cannot be checked."""
    taken = {id(call.inputs) for call in answered.calls}
    refused = [call for call in tried if id(call.inputs) not in taken]
    signatures = {name: method.signature for name, method in methods.items()}
    graphs = {name: method.graph for name, method in methods.items()}
    accepted = answers_of(graphs, refused).calls if refused else ()
    if accepted and reference.answers(signatures, accepted[:1])[0] is None:
        note = (
            f"The model fails on inputs of {calls.describe(accepted[0].inputs)}, which its shapes allow. The program "
            f"will answer such a call, unchecked. Narrow the Dim to the sizes that work. {summary(reference.error)}"
        )
        return [note]
    if refused and not accepted:
        sizes = "; ".join(dict.fromkeys(calls.describe(call.inputs) for call in refused))
        return [f"Neither the model nor its export takes inputs of {sizes}, so the program was not tried on those."]
    return []


def _require_a_call_of_each(methods: Iterable[str], checked: Sequence[Answered], reference: Reference) -> None:
    """The model may refuse a made-up call. If it refuses its real ones too, there is nothing to hold a program to."""
    if uncalled := set(methods) - {call.method for sequence in checked for call in sequence.calls}:
        raise ModelError(
            f"The model exports, but {min(uncalled)!r} fails when it is called with the example inputs or the "
            f"samples. Pass inputs that it takes. {summary(reference.error)}"
        )


def written_by(graphs: Mapping[str, GraphModule]) -> Written:
    return {name: list(written_inputs_of(graph)) for name, graph in graphs.items()}


def forms_by_method(methods: Mapping[str, Captured]) -> Forms:
    return {name: forms_of(method.graph, method.signature.output_names) for name, method in methods.items()}


def answers_of(graphs: Mapping[str, GraphModule], sequence: Sequence[Call]) -> Answered:
    """The calls that these graphs take, with their answers."""
    pairs = zip(sequence, simulate(graphs, sequence) if graphs else (), strict=False)
    kept = [(call, outputs) for call, outputs in pairs if outputs is not None]
    return Answered([call for call, _ in kept], [outputs for _, outputs in kept])


def _survivable(graphs: Mapping[str, GraphModule], sequence: Sequence[Call]) -> Sequence[Call]:
    """A custom kernel may abort the process on a made-up call, as past a cache's end, where its export only raises."""
    spaces = {getattr(node.target, "namespace", "aten") for graph in graphs.values() for node in graph.graph.nodes}
    if spaces <= {"aten", "higher_order"}:
        return sequence
    return [call for call, found in zip(sequence, simulate(graphs, sequence), strict=True) if found is not None]


def ask_the_graphs(
    methods: Mapping[str, Captured], recorded: Sequence[Call] = (), validation: Sequence[Call] = ()
) -> Truth:
    """For a program that has no model to be held to. These graphs stand in for one."""
    graphs = runnable_copies({name: method.graph for name, method in methods.items()})
    reference = Reference(torch.nn.ModuleList(graphs.values()), lambda _, name: graphs[name], is_private=True)
    truth = ask_the_model(reference, methods, Dataset(opening=recorded), validation)
    return truth if validation else dataclasses.replace(truth, basis="example")


def _scored_samples(dataset: Dataset, graphs: Sequence[GraphModule]) -> list[Sample]:
    """The unseen ones first. Where those are few, the others show the rare errors that they may have missed."""
    fewest = max(enough(graph, _FEWEST_SCORED) for graph in graphs)
    unseen = dataset.unseen[:_MOST_SCORED]
    others = list(dict.fromkeys([*dataset.covered, *reversed(dataset.fitted)]))
    return (unseen + others[: max(fewest - len(unseen), 0)])[: max(map(answers_that_fit, graphs))]


def _outliers(
    signatures: Mapping[str, Signature], dataset: Dataset, scored: Sequence[Call]
) -> tuple[str, frozenset[int]]:
    sentence, loud = "", set()
    for method, signature in signatures.items():
        samples = dataset.only(method).everything
        if not samples:
            continue
        for position, spec in enumerate(signature.inputs):
            if isinstance(spec, TensorInput) and spec.dtype.is_floating_point:
                peaks = torch.tensor([_peak(sample.inputs[position]) for sample in samples])
                if peaks.max() > (limit := _OTHER_SCALE * peaks.median()) > 0:
                    sentence = (
                        f"Calibration sample {samples[peaks.argmax()].number} is on another scale than the rest: its "
                        f"input {spec.name!r} reaches {peaks.max():.3g}, and a typical one {peaks.median():.3g}. "
                        "Remove it, or scale it as the others are. "
                    )
                    own_calls = ((index, call) for index, call in enumerate(scored) if call.method == method)
                    loud |= {index for index, call in own_calls if _peak(call.inputs[position]) > limit}
    return sentence, frozenset(loud)


def _peak(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


class Difference(NamedTuple):
    sequence: Answered
    index_of_call: int
    output: int | None  # None if the graph fails
    what: str

    @property
    def call(self) -> Call:
        return self.sequence.calls[self.index_of_call]

    def __str__(self) -> str:
        method, inputs = self.call
        subject = repr(method) if self.output is None else f"output {self.output} of {method!r}"
        return f"in call {self.index_of_call + 1}, on {calls.describe(inputs)}, {subject} {self.what}"


def differences(
    graphs: Mapping[str, GraphModule], sequences: Iterable[Answered], same_db: float
) -> Iterator[Difference]:
    """Where float graphs do not answer as the model did."""
    for sequence in sequences:
        results = simulate(graphs, sequence.calls)
        tied: set[tuple[str, int]] | None = None
        for index, (wanted, got) in enumerate(zip(sequence.outputs, results, strict=True)):
            if got is None:
                yield Difference(sequence, index, None, "fails")
            elif first_difference(wanted, got, same_db):
                tied = _same_but_for_ties(graphs, sequence, results) if tied is None else tied
                method = sequence.calls[index].method
                firm = [None if (method, place) in tied else leaf for place, leaf in enumerate(wanted, -len(wanted))]
                if found := first_difference(firm, got, same_db):
                    yield Difference(sequence, index, *found)


def _same_but_for_ties(
    graphs: Mapping[str, GraphModule], sequence: Answered, results: Sequence[Outputs | None]
) -> set[tuple[str, int]]:
    """The outputs that follow a choice, and keep its firm decisions. A sum in another order settles a tie otherwise."""
    counts = {name: len(pytree.tree_leaves(graph.graph.output_node().args)) for name, graph in graphs.items()}
    forms = {name: forms_of(graph, [str(place) for place in range(counts[name])]) for name, graph in graphs.items()}
    yardstick = Yardstick(forms, graphs, sequence.calls, sequence.outputs)
    outputs = {output.form.name: output for output in yardstick.measure.outputs}
    errors = [each for each in yardstick.measure.errors(results) if each.form.follows_a_choice]
    sound = [
        outputs[each.name] for each in errors if (each.form.rows or each.form.is_label) and not yardstick.ruin(each)
    ]
    return {(output.method, output.position) for output in sound}


def _long_run(truth: Truth, reference: Reference, methods: Mapping[str, Captured]) -> list[Answered]:
    """A plain attribute may count the calls, and act only on a late one. So the calls repeat while that is cheap."""
    found, signatures = truth.scored, {name: method.signature for name, method in methods.items()}
    if not reference.changed or not found.calls:
        return []
    if not any(state_paths(method.graph) for method in methods.values()):  # or a cache would overflow
        cost = max(sum(map(elements, method.graph.graph.nodes)) for method in methods.values())
        count = max(min(_LONGEST_RUN, _VALUES_IN_A_RUN // max(cost, 1)), len(found.calls))
        repeated = [found.calls[index % len(found.calls)] for index in range(count)]
        written = written_by({name: method.graph for name, method in methods.items()})
        outputs = list(itertools.takewhile(bool, reference.answers(signatures, repeated, written)))
        found = Answered(repeated[: len(outputs)], outputs)  # type: ignore[arg-type]
    return [found]


def require_faithful_export(truth: Truth, reference: Reference, methods: Mapping[str, Captured]) -> None:
    """`methods` are as they were exported."""
    graphs = {name: method.graph for name, method in methods.items()}
    sequences = [*truth.checked, *_long_run(truth, reference, methods)]
    with reference.ties_in_order():
        found = list(differences(graphs, sequences, truth.same_db))
    if not found:
        return
    if all(calls.sizes_at_one(methods, each.call) for each in found):
        raise ModelError(f"The export differs from the model at a size of 1: {found[0]}. {AT_SIZE_ONE}")
    if reference.changed:
        raise lost_state(list(reference.changed))
    raise ModelError(
        f"The export differs from the model: {found[0]}. Its forward depends on something that export does not see, "
        "such as a global, a closure or a test for tracing. Make that an input or a buffer."
    )


def rewriting_fault(truth: Truth, methods: Mapping[str, Captured], converted: Mapping[str, GraphModule]) -> str | None:
    """Why the rewritten float graphs of `methods` are not the model, if they are not."""
    graphs = {name: method.graph for name, method in methods.items()}
    for found in differences(graphs, truth.checked, truth.same_db):
        sequence, index, output, _ = found
        results = [simulate(each, sequence.calls[: index + 1])[-1] for each in (graphs, converted)]
        pairs = [
            paired(sequence.outputs[index][output], each[output]) for each in results if each and output is not None
        ]
        own, in_all = [powers(*pair)[1] for pair in pairs if pair] if len(pairs) == 2 and all(pairs) else (1, 0)
        if own >= _MAIN_SHARE * in_all:
            if calls.sizes_at_one(methods, found.call):
                return f"The program differs from the model at a size of 1: {found}. {AT_SIZE_ONE}"
            return (
                f"The rewritten graph differs from the model before any rounding: {found}. This is a fault of a "
                "rewrite, in xnnquant or in a quantizer's transform_for_annotation."
            )
    return None
