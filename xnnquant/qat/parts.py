"""QAT for the submodules of a model that does not export whole."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

from xnnquant.capture.exporting import FORWARD
from xnnquant.config.settings import Settings
from xnnquant.deploy.program import Program
from xnnquant.deploy.report.accuracy_gate import simulated_ruin, warn_of_a_poor_result
from xnnquant.deploy.verification.truth import Answered, ask_the_graphs
from xnnquant.engine.calibration.whole_model import WholeModel
from xnnquant.qat.calibration import calibrate_parts
from xnnquant.qat.deployment import plain_torch
from xnnquant.qat.interception import outside_all_models
from xnnquant.qat.model import Training, new_training
from xnnquant.runtime.targets import Call


class TrainableParts:
    """Puts each part into the whole model, to train from what the engine made of it. They go on sharing tensors."""

    _validation: Sequence[Call] = ()  # for an earlier release's pickle

    def __init__(self, whole: WholeModel, settings: Settings, validation: Sequence[Call]) -> None:
        self._settings = settings
        self._validation = validation
        self._trainings: dict[str, Training] = {}
        dataset = whole.read()
        self._calls = list(dataset.opening) or [each.call for each in dataset.smaller().everything]
        for part, example in whole.examples.items():
            self._trainings[part.name] = new_training(
                part.owner(whole.model),
                example.inputs,
                settings,
                example.dynamic_shapes,
                gets_a_start=True,
                place=whole.places[part],
            )
        with outside_all_models(), plain_torch():
            in_float = {name: (each.float_copy(), each.deployment) for name, each in self._trainings.items()}
            calibrated = calibrate_parts(in_float, dataset, settings)
        for part in whole.parts:
            training = self._trainings[part.name]
            training.begin_from(calibrated[part.name])
            whole.model.set_submodule(part.path, training.model.train(part.owner(whole.model).training))

    def __getstate__(self) -> dict[str, Any]:
        """The samples may be private."""
        return vars(self) | {"_calls": [], "_validation": ()}

    def convert(self) -> Program:
        """Each part is held to its own module first."""
        alone = {name: training.convert() for name, training in self._trainings.items()}
        methods = {name: each.methods[FORWARD] for name, each in alone.items()}
        gains = list(dict.fromkeys(gain for each in alone.values() for gain in each.gains))
        truth = ask_the_graphs({name: method.source for name, method in methods.items()}, self._calls, self._validation)
        program = Program(
            methods, self._settings, truth, gains, [note for each in alone.values() for note in each.notes]
        )
        program.fault = next(filter(None, (each.fault for each in alone.values())), None)
        if self._calls:  # each part has been judged on its own last batches
            is_sound = not any(map(simulated_ruin, alone.values()))
            basis: Literal["validation", "calibration"] = "validation" if self._validation else "calibration"
            program.truth = dataclasses.replace(truth, basis=basis, float_is_a_means=is_sound)
        elif not all(each.truth.scored.calls for each in alone.values()):  # after a pickle, their examples are zeros
            program.truth = dataclasses.replace(truth, scored=Answered())
        warn_of_a_poor_result(program)
        return program
