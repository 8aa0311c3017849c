"""A model that is exported and planned, and waits for its data. `quantize`, `prepare` and `tune` all start so."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any

from torch import nn

from xnnquant import migrations, progress
from xnnquant.annotation import pipeline
from xnnquant.capture import labels, samples
from xnnquant.capture.exporting import FORWARD, Captured
from xnnquant.capture.pickling import Pickled
from xnnquant.capture.reference import Reference
from xnnquant.config.settings import Settings
from xnnquant.deploy.build import make_program
from xnnquant.deploy.program import Program
from xnnquant.deploy.report.accuracy_gate import simulated_ruin, warn_of_a_poor_result
from xnnquant.deploy.report.evaluation import Evaluate, Evaluation
from xnnquant.deploy.verification.truth import Truth, ask_the_model, require_faithful_export
from xnnquant.engine.calibration.dataset import Dataset, Sample
from xnnquant.engine.calibration.recording import Recording, record, validation_calls
from xnnquant.errors import CalibrationError, quietly
from xnnquant.graph.tracing import exclusively


class Job:
    """It holds the caller's model, and so must not outlive the call or the prepared model that made it."""

    def __init__(self, reference: Reference, exported: Captured, settings: Settings, *, has_data: bool = True) -> None:
        self.reference, self.exported, self.settings = reference, exported, settings
        self.planned = exported.copy()
        pipeline.plan(settings, [self.planned.graph], has_data=has_data)

    def read(self, data: Any) -> Dataset:
        return record(self.planned, labels.read_samples(data, self.planned, self.reference))

    @progress.stage("Running the model")
    def truth(self, dataset: Dataset, validation: Iterable[Any] | None = None) -> Truth:
        """Also gives each size without a limit room for all the samples."""
        scored = [] if validation is None else validation_calls(lambda: self.read(validation))
        seen = [sample.inputs for sample in dataset.everything] + [call.inputs for call in scored]
        signature = self.planned.signature.with_room_for(seen)
        self.exported = dataclasses.replace(self.exported, signature=signature)
        self.planned = dataclasses.replace(self.planned, signature=signature)
        truth = ask_the_model(self.reference, {FORWARD: self.planned}, dataset, scored)
        require_faithful_export(truth, self.reference, {FORWARD: self.exported})
        return truth

    def evaluation(self, evaluate: Evaluate | None) -> Evaluation | None:
        exported = self.exported
        return None if evaluate is None else Evaluation(evaluate, exported.signature, self.reference, exported.graph)


def quantized(planned: Captured, dataset: Dataset, truth: Truth, settings: Settings) -> Program:
    """`planned` is used up."""
    spare = None if dataset.fitted else planned.copy()
    program = make_program({FORWARD: planned}, dataset, truth, settings)
    if spare and simulated_ruin(program):
        # The example may be made up, so nothing is fitted to it. But it can show which layers do the harm.
        with quietly():  # the first run has given the warnings
            program = make_program({FORWARD: spare}, Dataset(judging=[Sample(FORWARD, spare.example)]), truth, settings)
    program.dataset = dataset.smaller()
    warn_of_a_poor_result(program)
    return program


class PreparedModel(nn.Module):
    """Call it on real samples, as you would the model, and then pass it to `convert`."""

    _has_lost_samples = False  # after a pickle or a `state_dict`, which hold none
    _has_lost_its_plan = False  # after the pickle of an earlier release

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job, self.recording, self.observer_enabled = job, Recording(job.planned), True
        self.eval()

    def __deepcopy__(self, memo: dict[int, Any]) -> "PreparedModel":
        """The caller's model may not be fit to copy, so a copy is held to the export."""
        twin = object.__new__(PreparedModel)
        memo[id(self)] = twin
        state = vars(self) | {"_job": vars(self._job) | {"reference": None}}
        twin._take_state(copy.deepcopy(state, memo))
        return twin

    def _take_state(self, state: dict[str, Any]) -> None:
        job = object.__new__(Job)
        vars(job).update(state["_job"], reference=Reference(state["_job"]["exported"].graph))
        super().__setstate__(state | {"_job": job})

    def __getstate__(self) -> dict[str, Any]:
        """Only the float graph and the settings. The samples and the example inputs may be private."""
        job = self._planned_job()
        return {"exported": Pickled.of(job.exported), "settings": job.settings, "observes": self.observer_enabled}

    @exclusively
    def __setstate__(self, state: dict[str, Any]) -> None:
        if migrations.holds_a_whole_job(state):
            self._take_state(state | {"_has_lost_its_plan": True})
            return
        PreparedModel.__init__(self, _job_of(state["exported"].captured(), state["settings"]))
        self.enable_observer(state["observes"])
        self._has_lost_samples = True

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._has_lost_samples = True

    def _planned_job(self) -> Job:
        if self._has_lost_its_plan:
            exported = migrations.exported_again(self._job.exported, has_state=self.recording.has_state)
            self._job = _job_of(exported, self._job.settings)
            self._has_lost_its_plan = False
        return self._job

    def enable_observer(self, enabled: bool = True) -> None:
        self.observer_enabled = enabled

    def disable_observer(self) -> None:
        self.enable_observer(False)

    @exclusively
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        method = self._job.planned
        flat = method.signature.flatten(args, kwargs, CalibrationError)
        inputs = samples.check_sample(method.signature, flat, method.masks)
        return self.recording.call(inputs, keeps=self.observer_enabled)

    def convert(self) -> Program:
        dataset = self.recording.collector.dataset()
        if self._has_lost_samples and not dataset.fitted:
            raise CalibrationError(
                "A prepared model's pickle or state_dict holds no samples, since they may be private. Call this one on "
                "the samples again. To keep a calibration, convert it, and call save_state on the result."
            )
        job = self._planned_job()
        truth = job.truth(dataset)
        return quantized(job.planned.copy(), dataset, truth, job.settings)


def _job_of(exported: Captured, settings: Settings) -> Job:
    """Without the caller's model, it is held to the export."""
    with quietly():  # `prepare` has given the warnings
        return Job(Reference(exported.graph), exported, settings)
