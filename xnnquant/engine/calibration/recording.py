"""From the calls of one method to its `Dataset`."""

from collections.abc import Callable, Iterable
from typing import Any

from xnnquant import progress
from xnnquant.capture.exporting import FORWARD, Captured
from xnnquant.capture.samples import carried_over
from xnnquant.capture.signature import Flat
from xnnquant.engine.calibration.dataset import Collector, Dataset
from xnnquant.errors import CalibrationError, summary
from xnnquant.graph import attributes
from xnnquant.runtime.targets import Call


class Recording:
    """A graph that has state runs on every call, so that each sample has the state that the earlier ones left."""

    def __init__(self, planned: Captured) -> None:
        self.collector, self._count = Collector(), 0
        self._signature, self._graph = planned.signature, attributes.copy_graph(planned.graph)
        self._state = sorted(attributes.state_paths(self._graph))

    @property
    def has_state(self) -> bool:
        return bool(self._state)

    def call(self, inputs: Flat, number: int | None = None, *, keeps: bool = True, answers: bool = True) -> Any:
        """`number` is its sample's place in the user's data. A call that fails is not kept."""
        number, self._count = self._count if number is None else number, self._count + 1
        state = {path: attributes.fetch(self._graph, path).detach().clone() for path in self._state}
        try:
            outputs = self._signature.call(self._graph, inputs) if answers or state else None
        except (RuntimeError, IndexError) as error:
            raise CalibrationError(
                f"The model fails on calibration sample {number}. {carried_over(self._state, number)}{summary(error)}"
            ) from error
        if keeps:
            self.collector.add(Call(FORWARD, inputs), state, number, is_in_order=bool(state))
        return outputs


def validation_calls(read: Callable[[], Dataset]) -> list[Call]:
    """The calls of samples that are only scored. `read` reads them as if for calibration."""
    try:
        found = read()
    except CalibrationError as error:
        message = str(error).replace("Calibration", "Validation").replace("calibration", "validation")
        raise CalibrationError(message) from None
    return list(found.opening) or [sample.call for sample in found.everything]


@progress.stage("Reading the samples")
def record(planned: Captured, samples: Iterable[tuple[int, Flat]]) -> Dataset:
    recording = Recording(planned)
    for number, inputs in samples:
        recording.call(inputs, number, answers=False)
    return recording.collector.dataset()
