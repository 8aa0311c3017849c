"""The report: how accurate the program is, what it costs, what each layer became, and what the program holds."""

import dataclasses
import html
import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from typing import Any

from xnnquant.annotation.planning.decisions import format_table
from xnnquant.deploy.program import Program
from xnnquant.deploy.report.accuracy import AccuracyReport
from xnnquant.deploy.report.costs import CostReport, costs_text
from xnnquant.deploy.report.evaluation import ScoreReport
from xnnquant.deploy.report.language import LanguageReport
from xnnquant.deploy.report.layers import HEADERS, LayerReport, cells
from xnnquant.deploy.report.measuring import Measurements, foreign_costs
from xnnquant.deploy.report.speech import SpeechReport
from xnnquant.deploy.report.work import WorkReport
from xnnquant.deploy.verification.foreign import ForeignMethod
from xnnquant.deploy.verification.outputs import OutputReport
from xnnquant.deploy.verification.verifier import Verifier
from xnnquant.engine.calibration.gains import Gain
from xnnquant.errors import ModelError
from xnnquant.files import PathLike, write_atomically
from xnnquant.graph.tracing import exclusive_access, exclusively
from xnnquant.runtime.summary import ProgramSummary, summarize

JSON_VERSION = 1
_ADVICE = "Each of these was tried on its own. Take quantizer = result.quantizer, and quantize again after:"
_UNTRIED_ADVICE = "For advice, read report.suggestions, or write the page or the JSON. That runs a few trials."
_NO_GRAPH = (
    "The model does not export as it is, so its outputs were read by their values alone. Selected rows and random "
    "outputs were not recognized."
)
_WORST_LAYERS = 10


@dataclass(frozen=True, repr=False)
class Report:
    """Print it, show it in a notebook, or export it with `to_json` and `to_html`.

    Each part is measured when it is first read.

    Attributes:
        accuracy: An `AccuracyReport`, if a pretrained model had labelled validation samples.
        outputs: How close each output is to float, worst first.
        score: A `ScoreReport`, if `evaluate` was given.
        work: A `WorkReport`, with the estimate for a phone; None from `verify`, which has no graph of the program.
        costs: A `CostReport`; None for a language model or a speech model.
        language, speech: For a language model or a speech model, the figures that stand in place of those.
        layers: The rows, worst first by each layer's own SQNR.
        program: Its `bytes`, `methods`, `delegates`, `operators_outside`, `libraries` and `oldest_runtime`; None if
            it did not lower.
        milliseconds: The measured time inside and outside the delegates.
        recovery: Each `technique` that was applied, its `layer`, and the `decibels` that it gained.
        notes: Anything else to know.
        suggestions: Lines of code that were tried and gained at least 1 dB, each with its gain and its cost. The
            text has them only once they have been read.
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
    score: ScoreReport | None = None
    # A plain default would be an attribute of the class, and would be found before the costs are measured.
    costs: CostReport | None = dataclasses.field(default_factory=lambda: None)
    work: WorkReport | None = dataclasses.field(default_factory=lambda: None)
    accuracy: AccuracyReport | None = None

    def _measure_later(self, **measures: Callable[[], Any]) -> None:
        """Leave these parts until they are read, so that nobody waits for what they do not use."""
        for name in measures:
            del vars(self)[name]
        vars(self).setdefault("_unread", {}).update(measures)

    def __getattr__(self, name: str) -> Any:
        """Python comes here only for what is missing, as a part is until its first reading."""
        unread = vars(self).get("_unread", {})
        if name in unread:
            with exclusive_access():
                if name in unread:  # unless another thread has measured it meanwhile
                    vars(self)[name] = unread[name]()
                    del unread[name]  # and with it the graphs and samples that it holds
        return object.__getattribute__(self, name)

    @property
    def headline(self) -> str:
        """The accuracy, as text."""
        if figures := self.language or self.speech:
            return str(figures)
        return "\n".join(str(each) for each in (self.accuracy, *self.outputs, self.score) if each)

    @property
    def summary(self) -> str:
        """The headline and the costs, which the text and the page open with."""
        return "\n\n".join(filter(None, [self.headline, costs_text(self._cost_rows(), self._cost_notes())]))

    def _cost_rows(self) -> list[list[str]]:
        return [row for part in (self.work, self.costs) if part for row in part.rows()]

    def _cost_notes(self) -> list[str]:
        notes = [self.work.note()] if self.work else []
        return notes + (self.costs.notes if self.costs else [])

    def __repr__(self) -> str:
        parts = [self.summary, self._layers_text(), self._recovery_text(), "\n".join(self.notes)]
        parts.append(str(self.program or ""))
        if self._has_untried_advice():
            parts.append(_UNTRIED_ADVICE)
        elif self.suggestions:
            parts.append("\n".join([_ADVICE, *(f"  {s}" for s in self.suggestions)]))
        return "\n\n".join(filter(None, parts))

    def _has_untried_advice(self) -> bool:
        return "suggestions" not in vars(self)

    def _layers_text(self) -> str:
        skip = int(len({layer.method for layer in self.layers}) < 2)
        rows = [[layer.method, *cells(layer)][skip:] for layer in self.layers[:_WORST_LAYERS]]
        text = format_table(rows, ("method", *HEADERS)[skip:]) if rows else ""
        if len(self.layers) > len(rows):
            which = "first" if self.layers[0].own_sqnr is None else "worst"
            text += f"\nThese are the {which} {len(rows)} of {len(self.layers)} layers. The page and the JSON have all."
        return text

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
        """The whole report as JSON, which is also written to `path` if one is given."""
        return _written(json.dumps(self._as_data(), indent=1), path)

    def to_html(self, path: PathLike | None = None) -> str:
        """The whole report as one self-contained page, which is also written to `path` if one is given."""
        return _written(self._page(), path)

    def _page(self, **instead: Any) -> str:
        texts = {"headline": self.headline, "cost_rows": self._cost_rows(), "cost_notes": self._cost_notes()}
        data = json.dumps(self._as_data(**instead) | texts)
        template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
        # The page's script sets the data only as text. Without a "<", no module name can close that script's element.
        return template.replace("/*REPORT*/", data.replace("<", "\\u003c"))

    def _as_data(self, **instead: Any) -> dict[str, Any]:
        first = {"version": JSON_VERSION} | dict.fromkeys(["outputs", "language", "score", "work", "costs"])
        return first | dataclasses.asdict(self._complete(**instead))

    def _complete(self, **instead: Any) -> "Report":
        """A report of plain data. The parts that are given are not measured."""
        names = [each.name for each in dataclasses.fields(self) if each.name not in instead]
        return Report(**{name: getattr(self, name) for name in names}, **instead)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy holds the figures, and not the graphs that they are measured on."""
        return Report, tuple(getattr(self, each.name) for each in dataclasses.fields(self))

    def _repr_html_(self) -> str:
        """In a frame, since a notebook's styles and scripts must stay apart from the page's."""
        page = self._page(suggestions=[]) if self._has_untried_advice() else self._page()
        style = "width:100%;height:720px;border:0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def _written(text: str, path: PathLike | None) -> str:
    if path is not None:
        write_atomically(path, text)
    return text


def report_of(
    program: Program,
    *,
    score: ScoreReport | None = None,
    accuracy: AccuracyReport | None = None,
    advise: Callable[[Program], list[str]] | None = None,
    compares_outputs: bool = True,
) -> Report:
    """The report of a `Program`, with nothing measured yet."""
    report = Report([], None, {}, list(program.gains), [], [], score=score, accuracy=accuracy)
    measurements = Measurements(program, compares_outputs)
    report._measure_later(
        layers=measurements.layers,
        program=measurements.summary,
        milliseconds=measurements.milliseconds,
        notes=measurements.notes,
        outputs=measurements.outputs,
        costs=measurements.costs,
        work=measurements.work,
    )
    if advise and program.dataset.fitted:
        report._measure_later(suggestions=lambda: advise(program))
    return report


@exclusively
def build_report(program: Program, *, compares_outputs: bool = True) -> Report:
    """All parts at once but the costs, for a caller that has its own.

    One that has its own figures for the outputs too gets the layers' errors from the first call alone.
    """
    return report_of(program, compares_outputs=compares_outputs)._complete(costs=None)


def foreign_report(
    verifier: Verifier,
    method: ForeignMethod,
    notes: list[str],
    score: ScoreReport | None,
    accuracy: AccuracyReport | None,
) -> Report:
    """The report of `verify`, on a program that comes without its graphs."""
    if isinstance(method.exported, ModelError):
        notes = [*notes, _NO_GRAPH]
    outputs = verifier.verdict().outputs
    report = Report([], summarize(verifier.program), {}, [], notes, [], outputs, score=score, accuracy=accuracy)
    report._measure_later(costs=foreign_costs(verifier, method.exported))
    return report
