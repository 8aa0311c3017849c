"""How each part of a report is measured: on a `Program`, or on a `.pte` that comes without its graphs."""

import functools
from typing import NamedTuple

from xnnquant import progress
from xnnquant.capture.exporting import Captured
from xnnquant.capture.signature import Signature
from xnnquant.deploy.program import Program
from xnnquant.deploy.report.costs import MOST_TIMED, Cost, CostReport, Workload, lower_in_float, measure_costs, repeated
from xnnquant.deploy.report.layer_error import measure_layers
from xnnquant.deploy.report.layers import LayerReport, layer_rows
from xnnquant.deploy.report.work import Estimate, WorkReport
from xnnquant.deploy.verification.outputs import OutputReport
from xnnquant.deploy.verification.verifier import Verifier
from xnnquant.errors import ModelError, ProgramError
from xnnquant.graph import attributes
from xnnquant.runtime.loading import profile
from xnnquant.runtime.lowering import Lowered
from xnnquant.runtime.summary import ProgramSummary, summarize
from xnnquant.runtime.targets import Call

_SHARED_STATE = (
    "The methods keep their state in one place. The app must load them all before its first call, on one set of "
    "memory arenas: in C++, give the Module share_memory_arenas=true."
)
_NO_ACCURACY = "The accuracy was not measured, since there are no samples. xnnquant.verify measures it."


class _Outcome(NamedTuple):
    verified: Lowered | None
    failure: str | None


class Measurements:
    """A method for each part of a `Program`'s report. They share one verification and one profile."""

    def __init__(self, program: Program, compares_outputs: bool) -> None:
        self._program = program
        self._compares_outputs = compares_outputs

    @functools.cached_property
    def _outcome(self) -> _Outcome:
        try:
            lowered = self._program.build()
            if self._compares_outputs:
                self._program.verdict(lowered)  # which it keeps
        except ProgramError as error:
            return _Outcome(None, str(error))
        return _Outcome(lowered, None)

    @property
    def _lowered(self) -> Lowered | None:
        """Also where it does not run."""
        return self._outcome.verified or self._program.plain

    @functools.cached_property
    def _notes(self) -> list[str]:
        program = self._program
        notes = list(program.notes)
        if program.shares_state:
            notes.append(_SHARED_STATE)
        if not program.truth.scored.calls and not program.earlier_verdict:
            notes.append(_NO_ACCURACY)
        if program.fault:
            notes.append(program.fault)
        if self._outcome.failure:
            notes.append(self._outcome.failure)
        return notes

    @functools.cached_property
    def _events(self) -> dict[str, list[tuple[str, float]]]:
        lowered = self._outcome.verified
        if not lowered:
            return {}
        examples = {name: method.source.example for name, method in self._program.methods.items()}
        try:
            with progress.stage("Measuring"):
                return {name: profile(lowered.program, inputs, method=name) for name, inputs in examples.items()}
        except ProgramError as error:  # as when the calls fill a small cache
            self._notes.append(str(error))
            return {}

    @functools.cached_property
    def _estimate(self) -> Estimate:
        return Estimate(self._program.methods)

    def work(self) -> WorkReport:
        return self._estimate.report

    def notes(self) -> list[str]:
        """The list to which a profile that fails later adds its cause."""
        return self._notes

    def outputs(self) -> list[OutputReport]:
        lowered = self._outcome.verified
        if not lowered or not self._compares_outputs:
            return []
        verdict = self._program.verdict(lowered)
        return verdict.outputs if verdict else []

    def summary(self) -> ProgramSummary | None:
        lowered = self._lowered
        return summarize(lowered.program) if lowered else None

    def costs(self) -> CostReport | None:
        lowered = self._lowered
        if not lowered:
            return None
        if not self._outcome.verified:
            return CostReport(Cost(len(lowered.program)), None, ["The program failed its check, so it was not timed."])
        return measure_costs(lowered.program, lambda: _in_float(self._program), _workload(self._program))

    def milliseconds(self) -> dict[str, float]:
        events = [event for timed in self._events.values() for event in timed]
        total = sum(time for _, time in events)
        outside = sum(time for name, time in events if name.startswith("native_call"))
        return {"inside delegates": total - outside, "outside delegates": outside} if events else {}

    def layers(self) -> list[LayerReport]:
        program = self._program
        events = self._events
        calls = program.truth.first_calls if self._compares_outputs else program.truth.first_calls[:1]
        with progress.stage("Comparing the layers"):
            errors = {} if program.is_restored else measure_layers(program.float_graphs, program.graphs, calls)
        rows = layer_rows(program, events, errors, self._estimate.shares)
        return sorted(rows, key=lambda row: (row.own_sqnr is None, row.own_sqnr or 0))


def _in_float(program: Program) -> bytes:
    sources = {name: method.source for name, method in program.methods.items()}
    has_fixed_a_size = (
        each.signature.variables() and not Signature.of(each.graph).variables() for each in sources.values()
    )
    if program.is_restored and any(has_fixed_a_size):
        raise ModelError("A saved state lacks the float graph for variable sizes. xnnquant.verify makes one.")
    return lower_in_float(sources)


def _workload(program: Program) -> Workload:
    """With state, only the calls that verification made are known to fit into a cache."""
    truth = program.truth
    if any(map(attributes.state_paths, program.graphs.values())):
        return Workload(truth.checked[0].calls, truth.checked[-1].calls)
    called = {call.method for call in truth.scored.calls}
    examples = [Call(name, each.source.example) for name, each in program.methods.items() if name not in called]
    return Workload(repeated([*truth.scored.calls, *examples]), truth.checked[-1].calls)


def foreign_costs(verifier: Verifier, exported: Captured | ModelError) -> functools.partial[CostReport]:
    """What measures the costs of a `.pte`'s method. It holds the model's export and a few samples, and no more."""
    (name,) = verifier.signatures
    (checked,) = verifier.truth.checked

    def in_float() -> bytes:
        if isinstance(exported, ModelError):
            raise exported
        return lower_in_float({name: exported})

    # In their order, since the program may have state.
    timed = max(verifier.truth.scored.calls[:MOST_TIMED], checked.calls[-3:], key=len)
    return functools.partial(measure_costs, verifier.program, in_float, Workload(timed, checked.calls), verifier.data)
