"""The report of `verify`, on a program that comes without its graphs."""

from typing import Any

from torch import nn
from torch.export import Dim, ShapesCollection

from xnnquant.backend.summary import summarize
from xnnquant.backend.targets import Call
from xnnquant.calibration.dataset import Sample
from xnnquant.capture.exporting import FORWARD, Model, capture_as_is, in_mode, is_exported
from xnnquant.capture.reference import copied
from xnnquant.capture.signature import Signature, is_variable
from xnnquant.capture.snapshot import Snapshot
from xnnquant.report.costs import CostReport, Workload, lower_in_float, measure_costs
from xnnquant.report.lazy import measured
from xnnquant.report.report import Report


class AnyProgramReport(Report):
    """It holds the caller's model until the costs have been measured."""

    _source: tuple[bytes, bytes | None, Model, Signature, Workload]

    @classmethod
    def of(
        cls, program: bytes, data: bytes | None, model: Model, signature: Signature, workload: Workload, **known: Any
    ) -> Report:
        report = cls([], summarize(program), {}, [], suggestions=[], **known)
        del vars(report)["costs"]
        report._source = program, data, model, signature, workload
        return report

    @measured
    def costs(self) -> CostReport:
        program, data, model, signature, workload = self._source
        calls = [*workload.timed, *workload.largest]
        found = measure_costs(program, lambda: _in_float(model, signature, calls), workload, data)
        del self._source
        return found


def _in_float(model: Model, signature: Signature, calls: list[Call]) -> bytes:
    """A size that differs among the calls is variable, up to the room that the program has."""
    largest = max(calls, key=lambda call: Sample(*call).nbytes)
    example, shapes = copied(largest.inputs), ShapesCollection()
    for position, spec in enumerate(signature.inputs):
        if is_variable(spec) and not is_exported(model):
            seen = zip(*(call.inputs[position].shape for call in calls), strict=True)
            varied = [axis for axis, sizes in enumerate(seen) if len(set(sizes)) > 1]
            shapes[example[position]] = {axis: Dim.AUTO(max=spec.sizes[axis].largest) for axis in varied}
    module = model if isinstance(model, nn.Module) else nn.Module()
    before = Snapshot(module, with_parameters=False)
    try:
        with in_mode(module, training=False):
            captured = capture_as_is(model, *signature.unflatten(example), shapes if len(shapes) else None)
    finally:
        before.restore()
    return lower_in_float({FORWARD: captured})
