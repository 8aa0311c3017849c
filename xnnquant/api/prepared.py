"""A model that is exported and planned, and waits for its data. `quantize`, `prepare` and `tune` all start so."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from torch import nn

from xnnquant import pipeline, progress
from xnnquant.backend.targets import Call
from xnnquant.calibration.dataset import Dataset
from xnnquant.calibration.recording import Recording, record
from xnnquant.capture import labels, samples
from xnnquant.capture.exporting import FORWARD, Captured
from xnnquant.capture.reference import Reference
from xnnquant.config.settings import Settings
from xnnquant.errors import CalibrationError
from xnnquant.graph.tracing import takes_turns
from xnnquant.program.making import make_program
from xnnquant.program.program import Program
from xnnquant.program.truth import Truth, ask_the_model, require_faithful_export
from xnnquant.report.evaluation import Evaluate, Evaluation
from xnnquant.report.review import warn_of_a_poor_result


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
        scored = [] if validation is None else self._validation(validation)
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

    def _validation(self, data: Iterable[Any]) -> list[Call]:
        try:
            found = self.read(data)
        except CalibrationError as error:
            message = str(error).replace("Calibration", "Validation").replace("calibration", "validation")
            raise CalibrationError(message) from None
        return list(found.opening) or [sample.call for sample in found.everything]


def quantized(planned: Captured, dataset: Dataset, truth: Truth, settings: Settings) -> Program:
    """`planned` is used up."""
    program = make_program({FORWARD: planned}, dataset, truth, settings)
    program.dataset = dataset.smaller()
    warn_of_a_poor_result(program)
    return program


class PreparedModel(nn.Module):
    """Call it on real samples, as you would the model, and then pass it to `convert`."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job, self.recording, self.observer_enabled = job, Recording(job.planned), True
        self.eval()

    def __getstate__(self) -> dict[str, Any]:
        """The caller's model may not be fit to copy, so a copy is held to the export."""
        return vars(self) | {"_job": vars(self._job) | {"reference": None}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        job = object.__new__(Job)
        vars(job).update(state["_job"], reference=Reference(state["_job"]["exported"].graph))
        super().__setstate__(state | {"_job": job})

    def enable_observer(self, enabled: bool = True) -> None:
        self.observer_enabled = enabled

    def disable_observer(self) -> None:
        self.enable_observer(False)

    @takes_turns
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        method = self._job.planned
        flat = method.signature.flatten(args, kwargs, CalibrationError)
        inputs = samples.check_sample(method.signature, flat, method.masks)
        return self.recording.call(inputs, keeps=self.observer_enabled)

    def convert(self) -> Program:
        dataset = self.recording.collector.dataset()
        truth = self._job.truth(dataset)
        return quantized(self._job.planned.copy(), dataset, truth, self._job.settings)
