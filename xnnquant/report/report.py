"""The report: what each layer became, what that cost, and what the program holds."""

import dataclasses
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from xnnquant import progress
from xnnquant.algorithms.structure.shared_weights import digest
from xnnquant.backend.lowering import kernel_kind
from xnnquant.backend.runtime import profile
from xnnquant.backend.summary import ProgramSummary, summarize
from xnnquant.backend.targets import Call
from xnnquant.calibration.gains import Gain
from xnnquant.capture.exporting import FORWARD
from xnnquant.config.selectors import FLOAT
from xnnquant.conversion.weights import weight_at
from xnnquant.errors import ProgramError
from xnnquant.files import PathLike, write_atomically
from xnnquant.graph import attributes
from xnnquant.graph.quantized import is_quantization
from xnnquant.graph.tracing import takes_turns
from xnnquant.planning.decisions import Decision, decided_nodes, format_table, is_notable, layers_off_plan
from xnnquant.program.program import Program
from xnnquant.report import page
from xnnquant.report.language import LanguageReport
from xnnquant.report.layer_error import LayerError, measure_layers
from xnnquant.report.outputs import OutputReport, output_reports
from xnnquant.report.speech import SpeechReport

JSON_VERSION = 1
_SHARED_STATE = (
    "The methods keep their state in one place. The app must load them all before its first call, on one set of "
    "memory arenas: in C++, give the Module share_memory_arenas=true."
)
_ADVICE = "Each of these was tried on its own. Take quantizer = result.quantizer, and quantize again after:"


@dataclass(frozen=True)
class LayerReport:
    """One row of the report. What could not be measured is None.

    Attributes:
        name, operator, precision, selector, reason: As in the plan that `explain` gives.
        position: Its place in running order.
        bytes, milliseconds: Its size, and its kernel's time.
        own_sqnr, accumulated_sqnr: In dB, with exact inputs and with all the error before it.
        low, high, clipped: Its output's range, and the share of values beyond it.
        method: The method that it is in. A layer has a row for each, and its bytes count in the first.
    """

    name: str
    position: int
    operator: str
    precision: str
    selector: str
    reason: str
    bytes: int
    milliseconds: float | None = None
    own_sqnr: float | None = None
    accumulated_sqnr: float | None = None
    low: float | None = None
    high: float | None = None
    clipped: float | None = None
    method: str = FORWARD


@dataclass(frozen=True, repr=False)
class Report:
    """Print it, show it in a notebook, or export it with `to_json` and `to_html`.

    Attributes:
        outputs: How close each output is to float, worst first.
        language, speech: For a language model or a speech model, the figures that stand in place of those.
        layers: The rows, worst first by each layer's own SQNR.
        program: Its `bytes`, `methods`, `delegates`, `operators_outside` and `libraries`; None if it did not lower.
        milliseconds: The measured time inside and outside the delegates.
        recovery: Each `technique` that was applied, its `layer`, and the `decibels` that it gained.
        notes: Anything else to know.
        suggestions: Lines of code that were tried and gained at least 1 dB, each with its gain and its cost.
    """

    layers: list[LayerReport]
    program: ProgramSummary | None
    milliseconds: dict[str, float]
    recovery: list[Gain]
    notes: list[str]
    suggestions: list[str]
    outputs: list[OutputReport] = dataclasses.field(default_factory=list)
    language: LanguageReport | None = None
    speech: SpeechReport | None = None

    @property
    def headline(self) -> str:
        """What the text and the page open with."""
        return str(figures) if (figures := self.language or self.speech) else "\n".join(map(str, self.outputs))

    def __repr__(self) -> str:
        headers = "layer", "precision", "own dB", "total dB", "range", "clipped", "bytes", "ms", "selector", "reason"
        skip = int(len({layer.method for layer in self.layers}) < 2)
        rows = [[layer.method, *_cells(layer)][skip:] for layer in self.layers]
        parts = [self.headline, format_table(rows, ("method", *headers)[skip:]) if rows else "", self._recovery_text()]
        parts += ["\n".join(self.notes), str(self.program or "")]
        if self.suggestions:
            parts.append("\n".join([_ADVICE, *(f"  {s}" for s in self.suggestions)]))
        return "\n\n".join(filter(None, parts))

    def _recovery_text(self) -> str:
        by_technique = defaultdict(list)
        for gain in self.recovery:
            by_technique[gain.technique].append(gain)
        rows = []
        for technique, gains in by_technique.items():
            best, mean = max(gains, key=lambda gain: gain.decibels), sum(gain.decibels for gain in gains) / len(gains)
            rows.append((technique, len(gains), f"{mean:.1f} dB", f"{best.decibels:.1f} dB at {best.layer}"))
        return format_table(rows, ("recovery", "places", "mean gain", "best gain")) if rows else ""

    def to_json(self, path: PathLike | None = None) -> str:
        """The report as JSON, which is also written to `path` if one is given."""
        return _written(json.dumps(self._as_data(), indent=1), path)

    def to_html(self, path: PathLike | None = None) -> str:
        """One self-contained page, which is also written to `path` if one is given."""
        return _written(page.render(self._as_data() | {"headline": self.headline}), path)

    def _as_data(self) -> dict[str, Any]:
        return {"version": JSON_VERSION, "outputs": None, "language": None} | dataclasses.asdict(self)

    def _repr_html_(self) -> str:
        return page.framed(self.to_html())


def _written(text: str, path: PathLike | None) -> str:
    if path is not None:
        write_atomically(path, text)
    return text


def _cells(layer: LayerReport) -> list[str]:
    def number(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    span = "" if layer.low is None else f"{layer.low:.3g}..{layer.high:.3g}"
    errors = number(layer.own_sqnr, ".1f"), number(layer.accumulated_sqnr, ".1f"), span, number(layer.clipped, ".2%")
    costs = number(layer.bytes or None, ","), number(layer.milliseconds, ".3f")
    return [layer.name, layer.precision, *errors, *costs, layer.selector, layer.reason]


@takes_turns
def build_report(program: Program, *, compares_outputs: bool = True) -> Report:
    """A caller that has its own figures for the outputs gets the layers' errors from the first call alone."""
    notes = [*program.notes, *[_SHARED_STATE] * program.shares_state, *filter(None, [program.fault])]
    examples = [Call(name, method.source.example) for name, method in program.methods.items()]
    events, outputs = {}, []
    try:
        lowered = program.build()
        with progress.stage("Measuring"):
            events = {method: profile(lowered.program, inputs, method=method) for method, inputs in examples}
            if compares_outputs and program.truth.scored.calls:
                outputs = output_reports(program.errors_on_the_runtime(lowered), program.truth)
    except ProgramError as error:
        notes.append(str(error))
    calls = program.truth.first_calls[: None if compares_outputs else 1]
    with progress.stage("Comparing the layers"):
        errors = {} if program.is_restored else measure_layers(program.float_graphs, program.graphs, calls)
    rows = sorted(_rows(program, events, errors), key=lambda row: (row.own_sqnr is None, row.own_sqnr or 0))
    summary = summarize(program.plain.program) if program.plain else None
    times = _time_by_place([event for timed in events.values() for event in timed])
    return Report(rows, summary, times, list(program.gains), notes, [], outputs)


def _rows(
    program: Program, events: Mapping[str, Sequence[tuple[str, float]]], errors: Mapping[tuple[str, str], LayerError]
) -> Iterator[LayerReport]:
    lowered, positions, counted = program.plain, itertools.count(), set[object]()
    for method, graph in program.graphs.items():
        times = layer_times(lowered.layer_order[method], events.get(method, [])) if lowered else {}
        strays = layers_off_plan(graph, lowered.layers_outside[method]) if lowered else []
        for node, decision in decided_nodes(graph):
            if is_notable(decision):
                size, error = _bytes(graph, node, decision, counted), errors.get((method, decision.name))
                row = _row(next(positions), method, decision, size, times.get(decision.name), error)
                yield _off_plan(row) if row.name in strays else row


def _time_by_place(events: Sequence[tuple[str, float]]) -> dict[str, float]:
    total = sum(time for _, time in events)
    outside = sum(time for name, time in events if name.startswith("native_call"))
    return {"inside delegates": total - outside, "outside delegates": outside} if events else {}


def layer_times(order: Sequence[str], events: Sequence[tuple[str, float]]) -> dict[str, float]:
    """The delegate's events name only their kernels, so they are matched with the layers by their order."""
    times = [time for name, time in events if kernel_kind(name)]
    return dict(zip(order, times, strict=True)) if len(times) == len(order) else {}


def _row(
    position: int, method: str, decision: Decision, size: int, time: float | None, error: LayerError | None
) -> LayerReport:
    described = decision.name, position, decision.operator, decision.precision, decision.selector, decision.reason
    return LayerReport(*described, size, time, **(dataclasses.asdict(error) if error else {}), method=method)


def _off_plan(row: LayerReport) -> LayerReport:
    reason = f"planned as {row.precision}, but the delegate refused it"
    return dataclasses.replace(row, precision=f"{FLOAT}, outside the delegate", reason=reason)


def _bytes(module: GraphModule, node: Node, decision: Decision, counted: set[object]) -> int:
    """The size of a layer's weight, scales and bias. What several calls or methods share counts for the first."""
    if decision.weight is None:
        return 0
    weight = weight_at(module, node) if decision.scheme else None
    if weight and (key := digest(weight.data)) in counted:
        return 0
    if weight:
        counted.add(key)
    plain = [] if is_quantization(node.target) else [s.target for s in node.all_input_nodes if s.op == "get_attr"]
    tensors = {digest(tensor): tensor for tensor in (attributes.fetch(module, path).detach() for path in plain)}
    size = sum(tensor.nbytes for key, tensor in tensors.items() if key not in counted)
    counted.update(tensors)
    return size + (weight.nbytes if weight else 0)
