"""From a model in training to a `Program`, which is held to the model's own code and to the prepared model."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from xnnquant.annotation import pipeline
from xnnquant.annotation.observers.fake_quant import (
    ActivationFakeQuant,
    FakeQuant,
    PassThroughFakeQuant,
    WeightFakeQuant,
)
from xnnquant.capture.exporting import FORWARD
from xnnquant.capture.signature import Signature
from xnnquant.config.settings import Settings
from xnnquant.deploy.build import checked_program
from xnnquant.deploy.method import Method
from xnnquant.deploy.program import Program
from xnnquant.deploy.report.accuracy_gate import simulated_ruin
from xnnquant.deploy.simulation import simulate
from xnnquant.deploy.verification.truth import Answered
from xnnquant.engine.calibration.dataset import Dataset, Sample
from xnnquant.engine.calibration.half_limits import keep_unsafe_operators_float32
from xnnquant.engine.measure.forms import written_inputs_of
from xnnquant.errors import CalibrationError
from xnnquant.graph import marks
from xnnquant.graph.constants import evaluate
from xnnquant.qat import checks
from xnnquant.qat.deployment import Deployed, plain_torch
from xnnquant.qat.interception import outside_all_models
from xnnquant.qat.recent_calls import RecentCalls
from xnnquant.runtime.targets import Call

if TYPE_CHECKING:
    from xnnquant.qat.model import Training

_RENEWED = "The ranges from training did not suit eval mode, so they were measured again on the last batches."


@dataclass(frozen=True)
class Conversion:
    """A `Training`, with the data that it has to judge its program by."""

    training: "Training"
    signature: Signature
    dataset: Dataset  # of the calibration
    recent_calls: RecentCalls
    extra_inputs: checks.ExtraInputs
    has_its_example: bool

    def program(self) -> Program:
        program = self._program_with(self.training.state.fake_quants())
        if program.truth.basis == "training" and not self.training.start and simulated_ruin(program):
            program = self._with_renewed_ranges(program)
        calls = program.truth.first_calls
        written = list(written_inputs_of(program.float_graphs[FORWARD]))
        with outside_all_models():
            trained = self.training.trained_answers(calls, written)
            deployed = simulate(program.graphs, calls)
        in_float = program.truth.scored.outputs
        program.fault = program.fault or checks.untrained_fault(program.forms[FORWARD], in_float, trained, deployed)
        if program.truth.basis == "example" and not self.has_its_example:
            program.truth = dataclasses.replace(program.truth, scored=Answered())
        return program

    def _with_renewed_ranges(self, program: Program) -> Program:
        """Where the ranges of the last batches in eval mode mend a ruined program, the model takes them too.

        A moving average lags behind the weights, and in eval mode a batch norm may give other values than in training.
        """
        renewed = self._ranges_in_eval_mode(program.truth.scored.calls)
        if not renewed:
            return program
        other = self._program_with(self.training.state.fake_quants() | renewed)
        if simulated_ruin(other):
            return program
        for name, fake_quant in renewed.items():
            self.training.state.fake_quants()[name].load_state_dict(fake_quant.state_dict())
        other.notes.append(_RENEWED)
        return other

    def _ranges_in_eval_mode(self, calls: Sequence[Call]) -> dict[str, FakeQuant]:
        """Copies of the fake quantizers whose ranges still move, with the ranges of these calls."""
        with outside_all_models(), torch.no_grad():
            twin = self.training.cpu_copy(lasts=True).cpu().eval()
            static = [each for each in twin.modules() if isinstance(each, ActivationFakeQuant)]
            moving = [each for each in static if each.observer_enabled and each.observer is None]
            were_on = [bool(each.fake_quant_enabled) for each in moving]
            for each in moving:
                each.forget_range()
                each.trained.zero_()
                each.enable_fake_quant(False)
            for call in calls:
                self.signature.call(twin, call.inputs)
            for each, was_on in zip(moving, were_on, strict=True):
                each.trained.fill_(1)
                each.enable_fake_quant(was_on)
        return {each.name: each for each in moving if each.has_range}

    def _program_with(self, fake_quants: dict[str, FakeQuant]) -> Program:
        with outside_all_models():
            model = self.training.float_copy(lasts=True)
            self.extra_inputs.require_no_effect(model)
            deployed = self.training.deployment.plan(model, self.training.start)
            recent = self.recent_calls.as_calls(deployed.captured)
            if self.dataset.fitted and not (recent and self.training.watch.has_trained):
                truth = checks.truth_of(model, deployed, self.dataset)
            else:
                truth = checks.truth_of(model, deployed, Dataset(), recent)
            written = list(written_inputs_of(deployed.captured.graph))
            settings = self.training.deployment.settings
            samples = [Sample(FORWARD, call.inputs) for call in truth.scored.calls]
            with plain_torch():  # training may have made its values larger
                keep_unsafe_operators_float32(deployed.captured.graph, samples, is_strict=settings.strict)
            method = _converted(deployed, fake_quants, settings)
            exact = {FORWARD: deployed.planned} if self.training.start else None
            program = checked_program(truth, {FORWARD: method}, settings, list(self.training.gains), exact)
        if self.training.watch.has_trained and self._is_sound_beside_its_coarse_weights(program, written):
            program.truth = dataclasses.replace(program.truth, float_is_a_means=True)
        return program

    def _is_sound_beside_its_coarse_weights(self, program: Program, written: Sequence[int]) -> bool:
        """Training fits a model to the rounding of those, so there the float weights are no standard."""
        if not any(map(_is_coarse, self.training.state.fake_quants().values())):
            return False
        calls = program.truth.scored.calls
        with outside_all_models():
            answers = [each or [] for each in self.training.trained_answers(calls, written, _is_coarse)]
            truth = dataclasses.replace(program.truth, scored=Answered(calls[: len(answers)], answers))
            verdict = program.simulated_verdict(truth=truth)
        return bool(verdict.outputs) and not verdict.ruin


def _is_coarse(fake_quant: FakeQuant) -> bool:
    """Whether it rounds weights to fewer than 8 bits, or with one scale for all channels."""
    return isinstance(fake_quant, WeightFakeQuant) and (fake_quant.grid.qmax < 127 or fake_quant.grid.axis is None)


def _converted(deployed: Deployed, trained: Mapping[str, FakeQuant], settings: Settings) -> Method:
    """With the state of the `trained` fake quantizers. `deployed` is used up."""
    with plain_torch():
        for fake_quant in deployed.placement.fake_quants():
            if fake_quant.name in trained:
                fake_quant.load_state_dict(trained[fake_quant.name].state_dict())
        of_constants = _measure_constants(deployed)
        in_float = deployed.captured.copy()  # for verification and the report
        observed = pipeline.observe(settings, deployed.captured.graph, deployed.placement).eval()
        _require_eval_only_ranges(deployed, of_constants)
        return Method(pipeline.convert(observed), in_float)


def _measure_constants(deployed: Deployed) -> set[FakeQuant]:
    """A constant that a rewrite made, as for a number in the model's code, is no tensor in training."""
    found = set[FakeQuant]()
    for (source, _), fake_quant in deployed.placement.edges.items():
        if isinstance(fake_quant, ActivationFakeQuant) and marks.is_constant(source):
            found.add(fake_quant)
            if not fake_quant.has_data:
                fake_quant.enable_observer()
                fake_quant.eval()(evaluate(deployed.captured.graph, source))
    return found


def _require_eval_only_ranges(deployed: Deployed, of_constants: set[FakeQuant]) -> None:
    """Training never reaches a branch that only eval mode runs. The example is no stand-in: it may be all zeros."""
    fake_quants = [
        each
        for each in deployed.placement.fake_quants()
        if isinstance(each, ActivationFakeQuant) and not isinstance(each, PassThroughFakeQuant)
    ]
    unseen = [fake_quant.name for fake_quant in fake_quants if not fake_quant.has_data]
    if 0 < len(unseen) < len(fake_quants) - len(of_constants):  # conversion refuses a model that saw no data at all
        raise CalibrationError(
            f"Training never reached {', '.join(map(repr, unseen[:3]))}{', ...' * (len(unseen) > 3)}, so those have "
            "no ranges. Before converting, call the model in eval mode on some real samples. If its observers are "
            "frozen, first call prepared.apply(torchao.quantization.pt2e.enable_observer)."
        )
