"""The report of a graph from `convert_pt2e`. Its script does the lowering, so the accuracy is simulated."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from torch.fx import GraphModule

from xnnquant import progress
from xnnquant.annotation import modes
from xnnquant.annotation.conversion.state import FIRST_STATE
from xnnquant.capture.exporting import FORWARD, Captured, export_graph
from xnnquant.capture.fingerprint import fingerprint_of
from xnnquant.capture.labels import read_samples
from xnnquant.capture.reference import Reference
from xnnquant.capture.samples import additive_masks
from xnnquant.capture.signature import Signature
from xnnquant.capture.widening import other_dtypes
from xnnquant.config.selectors import Selectors
from xnnquant.config.settings import Settings
from xnnquant.deploy.method import Method
from xnnquant.deploy.program import Program
from xnnquant.deploy.report.layer_error import measure_layers
from xnnquant.deploy.report.layers import layer_rows
from xnnquant.deploy.report.report import Report
from xnnquant.deploy.report.work import Estimate
from xnnquant.deploy.verification.truth import Truth, ask_the_model
from xnnquant.engine.calibration.recording import record, validation_calls
from xnnquant.engine.plugin_outcome import Outcome
from xnnquant.graph import attributes
from xnnquant.runtime.targets import Call

_SIMULATED = "These figures are of the converted graph in PyTorch. xnnquant.verify checks the program on the runtime."
_NO_SAMPLES = "The accuracy was not measured, since the prepared graph had kept no samples. Pass validation=."
_RESTORED = "The result comes from a state_dict, which has no record of the layers' decisions or of the techniques."


def converted_report(converted: GraphModule, outcome: Outcome, validation: Iterable[Any] | None) -> Report:
    """Measured in full, so that it holds no sample."""
    source = _captured(outcome.in_float)
    graph = _runnable(converted)
    attributes.load_state(graph, attributes.state_of(source.graph))  # the script may have called it meanwhile
    reference = Reference(source.graph, is_private=True)
    held_out: Sequence[Call] = ()
    if validation is not None:
        held_out = validation_calls(lambda: record(source, read_samples(validation, source, reference)))
    calls = [*held_out, *(sample.call for sample in outcome.dataset.everything)]
    truth = Truth(())
    if calls:
        signature = source.signature.with_room_for([call.inputs for call in calls])
        source = dataclasses.replace(source, signature=signature, example=calls[0].inputs)
        with progress.stage("Running the model"):
            truth = ask_the_model(reference, {FORWARD: source}, outcome.dataset, held_out)
    program = Program({FORWARD: Method(graph, source)}, Settings(Selectors()), truth, list(outcome.gains))
    notes = [*outcome.notes, _SIMULATED if calls else _NO_SAMPLES]
    if outcome.is_restored:
        notes.append(_RESTORED)
    return _measured(program, notes)


def _runnable(graph: GraphModule) -> GraphModule:
    """A copy in float32 and in eval mode."""
    copy = export_graph(graph, (), {}, None).cpu()
    modes.switch_to_eval(copy)
    return copy


def _captured(in_float: GraphModule) -> Captured:
    """Still without an example, and with its state as it was before calibration."""
    graph = _runnable(in_float)
    first_state = graph.meta.get(FIRST_STATE, {})
    attributes.load_state(graph, {path: each for path, each in first_state.items() if attributes.exists(graph, path)})
    signature = Signature.of(graph, other_dtypes(in_float))
    return Captured(graph, signature, [], additive_masks(graph), fingerprint_of(graph))


def _measured(program: Program, notes: list[str]) -> Report:
    if not program.truth.scored.calls:
        return Report(list(layer_rows(program, {}, {}, {})), None, {}, program.gains, notes, [])
    with progress.stage("Comparing the layers"):
        errors = measure_layers(program.float_graphs, program.graphs, program.truth.first_calls)
    estimate = Estimate(program.methods)
    rows = layer_rows(program, {}, errors, estimate.shares)
    worst_first = sorted(rows, key=lambda row: (row.own_sqnr is None, row.own_sqnr or 0))
    outputs = program.simulated_verdict().outputs
    return Report(worst_first, None, {}, program.gains, notes, [], outputs, work=estimate.report)
