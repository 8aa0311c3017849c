"""`Verifier`: does with a program what an app will, and holds it to the model. `save` and `verify` both use it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor
from torch.fx import GraphModule

from xnnquant import progress
from xnnquant.annotation.planning.half import has_half
from xnnquant.capture.reference import Outputs
from xnnquant.capture.signature import Signature, TensorInput, described
from xnnquant.capture.widening import OTHER_FLOATS, as_dtype
from xnnquant.deploy.simulation import simulate_on_arm
from xnnquant.deploy.verification import calls, wrong_calls
from xnnquant.deploy.verification.expectation import SOUND_DB, Expectation, least_sqnr
from xnnquant.deploy.verification.truth import AT_SIZE_ONE, Answered, Truth, answers_of
from xnnquant.deploy.verification.verdict import Verdict, verdict_on
from xnnquant.deploy.verification.yardstick import Forms, Yardstick
from xnnquant.engine.calibration.sample_counts import enough, is_tiny
from xnnquant.engine.measure.errors import OutputError
from xnnquant.errors import ProgramError
from xnnquant.graph.attributes import state_paths
from xnnquant.graph.closeness import paired
from xnnquant.runtime.summary import needs_shared_arenas
from xnnquant.runtime.targets import HOST, Call, Target

_LISTED_CALLS = 16
_CALLS_ON_ARM = 8  # as many as the judge takes at least
_BY_CHANCE_DB = 0.5  # two runs that round otherwise differ by about this much
_OVERFLOW = "Some operators are float16, which overflows on inputs far louder than the calibration samples."
_CHANNELS_LAST = "An example input is channels-last, which some of ExecuTorch's kernels lack. Pass a contiguous one."


@dataclass
class Verifier:
    """
    Attributes:
        data: The program's external constants.
        float_graphs: They answer as the model does. There are none for a model that does not export.
        converted: The graphs that the program was lowered from, if it is xnnquant's own.
        ask: The model's answers to further calls. By default the float graphs give them.
        has_state: Whether the model keeps any that its graphs do not show.
        first_on_arm: What `simulate_on_arm` gives for the first scored calls, if that is known.
    """

    program: bytes
    data: bytes | None
    truth: Truth
    signatures: Mapping[str, Signature]
    forms: Forms
    float_graphs: Mapping[str, GraphModule]
    converted: Mapping[str, GraphModule] = field(default_factory=dict)
    ask: Callable[[Sequence[Call]], Answered] | None = None
    has_state: bool = False
    first_on_arm: Sequence[Outputs | None] = ()
    _verdicts: dict[str, Verdict] = field(default_factory=dict, init=False)

    def check_calls(self, sequence: Sequence[Call], targets: Sequence[Target], erratic: Sequence[int] = ()) -> None:
        """Make these calls on one load, and raise unless the program answers as its converted graphs do."""
        if not sequence:
            return
        expectation = Expectation(self.converted, self.float_graphs, sequence, self.forms, erratic)
        for target in targets:
            for results in self._run_as_apps_do(target, sequence, expectation.seconds):
                if fault := expectation.fault_in(results):
                    call = sequence[fault.call]
                    raise ProgramError(
                        f"The program disagrees with the converted graph on {target.name}: in call {fault.call + 1}, "
                        f"on {calls.describe(call.inputs)}, output {fault.output} of {call.method!r} {fault.what}.\n"
                        "This is a fault of the delegate or of xnnquant, and nothing was written. To find the layer, "
                        f"keep parts of the model in float with set_module_name(name, None).{self._hints([call])}"
                    )

    def verdict(self, target: Target = HOST) -> Verdict:
        """How close the program is to the model on the scored calls, and whether any call is wrong."""
        if target.name not in self._verdicts:
            with progress.stage("Scoring"):
                self._verdicts[target.name] = self._judge(target)
        return self._verdicts[target.name]

    @property
    def known_verdict(self) -> Verdict | None:
        return self._verdicts.get(HOST.name)

    def _judge(self, target: Target) -> Verdict:
        scored = self.truth.scored
        results = self._answers_to(scored, target)
        yardstick = self._yardstick(scored)
        errors = yardstick.errors(results, self.converted)
        shares = wrong_calls.noise_shares(errors, len(scored.calls))
        inquiry = wrong_calls.Inquiry(
            run=functools.partial(self._run, target),
            ask=self.ask or functools.partial(answers_of, self.float_graphs),
            compare=self._errors,
            real=scored.calls,
            usual=float(shares.median()),
            has_state=self.has_state or any(map(state_paths, self.float_graphs.values())),
        )
        wrong = inquiry.wrong_call(scored.calls, results, shares)
        if not self.converted:  # or `check_calls` has had something better to hold these to
            wrong = wrong or self._wrong_checked_call(inquiry, target)
        measured = verdict_on(errors, yardstick, self.truth, wrong)
        if target is not HOST or not self._has_half:
            return measured
        on_arm = None if measured.ruin else self._as_on_arm_by_a_few(results, errors, yardstick)
        return verdict_on(on_arm or self._as_on_arm(errors, yardstick), yardstick, self.truth, wrong)

    @property
    def _has_half(self) -> bool:
        return any(map(has_half, self.converted.values()))

    def _as_on_arm_by_a_few(
        self, results: Sequence[Outputs], measured: list[OutputError], yardstick: Yardstick
    ) -> list[OutputError] | None:
        """Modelling Arm's error is slow. Unless the model is tiny, a few sound calls stand for all."""
        count = max(enough(graph, _CALLS_ON_ARM) for graph in self.float_graphs.values())
        has_decisions = any(error.form.follows_a_choice for error in measured)
        if all(map(is_tiny, self.float_graphs.values())) or len(self.converted) > 1 or has_decisions:
            return None
        first = yardstick.errors(results[:count], self.converted)
        modelled = self._as_on_arm(first, yardstick, count)
        if any(least_sqnr(error) < SOUND_DB for error in modelled):
            return None
        flattered = {error.name: error for error, own in zip(modelled, first, strict=True) if error is not own}
        return [min(error, flattered.get(error.name, error), key=least_sqnr) for error in measured]

    def _as_on_arm(
        self, measured: list[OutputError], yardstick: Yardstick, most_calls: int | None = None
    ) -> list[OutputError]:
        """This machine may add in float32 what Arm adds in float16. Where that shows, the modelled errors count."""
        sequence = yardstick.calls[:most_calls]
        results = list(self.first_on_arm[: len(sequence)])
        if len(results) < len(sequence):  # from the start, since a call may leave state to the next
            results = simulate_on_arm(self.converted, sequence)
        modelled = {error.name: error for error in yardstick.errors(results, self.converted)}
        errors = []
        for error in measured:
            on_arm = modelled.get(error.name, error)
            is_flattered = least_sqnr(on_arm) < least_sqnr(error) - _BY_CHANCE_DB
            errors.append(on_arm if is_flattered and not error.fault else error)
        return errors

    def _wrong_checked_call(self, inquiry: wrong_calls.Inquiry, target: Target) -> str | None:
        for sequence in self.truth.checked:
            results = self._answers_to(sequence, target)
            shares = wrong_calls.noise_shares(self._errors(sequence, results), len(sequence.calls))
            if wrong := inquiry.wrong_call(sequence.calls, results, shares):
                return wrong
        return None

    def _yardstick(self, answered: Answered) -> Yardstick:
        return Yardstick(self.forms, self.float_graphs, answered.calls, answered.outputs)

    def _errors(self, answered: Answered, results: Sequence[Outputs]) -> list[OutputError]:
        return self._yardstick(answered).measure.errors(results)

    def _answers_to(self, answered: Answered, target: Target) -> list[Outputs]:
        results = self._run(target, answered.calls)
        for call, expected, actual in zip(answered.calls, answered.outputs, results, strict=True):
            self._require_the_same_form(call, expected, actual)
        return results

    def _require_the_same_form(self, call: Call, expected: Outputs, actual: Outputs) -> None:
        forms = self.forms[call.method]
        if len(actual) < len(forms):
            raise ProgramError(f"The program has {len(actual)} outputs, and the model has {len(forms)}.")
        if any(form.is_random for form in forms):  # the model's answer has a gap there
            (expected,) = answers_of(self.float_graphs, [call]).outputs or [expected]
        for position, form in enumerate(forms, -len(forms)):
            wanted, got = expected[position], actual[position]
            if not isinstance(wanted, Tensor):
                continue
            is_same_kind = isinstance(got, Tensor) and as_dtype(got, OTHER_FLOATS).dtype == wanted.dtype
            if not is_same_kind or not (form.has_free_size or paired(wanted, got)):
                raise ProgramError(
                    f"On {calls.describe(call.inputs)}, {form.name!r} is {described(got)} in the program, and "
                    f"{described(wanted)} in the model."
                )

    def _run_as_apps_do(self, target: Target, sequence: Sequence[Call], seconds: float) -> list[list[Outputs]]:
        """Under each loader. Methods that share state may refuse a default `Module`, but not be wrong there."""
        if len({call.method for call in sequence}) == 1:
            return [self._run(target, sequence, seconds)]
        runs = [self._run(target, sequence, seconds, shares_arenas=True)]
        try:
            runs.append(self._run(target, sequence, seconds, shares_arenas=False))
        except ProgramError:
            if not needs_shared_arenas(self.program):
                raise
        return runs

    def _run(
        self, target: Target, sequence: Sequence[Call], seconds: float | None = None, shares_arenas: bool | None = None
    ) -> list[Outputs]:
        seconds = len(sequence) if seconds is None else seconds
        try:
            return target.run(
                self.program, sequence, data=self.data, expected_seconds=seconds, shares_arenas=shares_arenas
            )
        except ProgramError as error:
            message = f"{error}\n{calls.list_sizes(sequence[:_LISTED_CALLS])}"
            if self.converted:
                message += "Nothing was written. If the program needs kernels that exist only in your app, pass "
                message += f"verify=False.{self._hints(sequence)}"
            raise ProgramError(message.strip()) from None

    def _hints(self, sequence: Sequence[Call]) -> str:
        hints = ""
        inputs = [spec for signature in self.signatures.values() for spec in signature.inputs]
        if any(isinstance(spec, TensorInput) and spec.is_channels_last for spec in inputs):
            hints += f"\n{_CHANNELS_LAST}"
        if any(calls.symbols_at_one(self.signatures[call.method], call.inputs) for call in sequence):
            hints += f"\n{AT_SIZE_ONE}"
        if self._has_half:
            hints += f"\n{_OVERFLOW}"
        return hints
