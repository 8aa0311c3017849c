"""The report's advice: for the layers that the table blames most, a better precision that a quick trial confirms."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch.fx import GraphModule, Node

from xnnquant import progress
from xnnquant.annotation import pipeline
from xnnquant.annotation.planning.costs import graph_work
from xnnquant.annotation.planning.half import half_obstacle
from xnnquant.capture.exporting import FORWARD, Captured
from xnnquant.config.precisions import FLOAT16, FLOAT32, PHONE, Precision
from xnnquant.config.schemes import Scheme
from xnnquant.config.selectors import Choice, name_label
from xnnquant.deploy.program import Program
from xnnquant.deploy.tuning.budget import trial_program, worst_sqnr
from xnnquant.deploy.verification.truth import Answered, Truth, answers_of
from xnnquant.engine.calibration.half_limits import mark_unsafe_in_half
from xnnquant.engine.search.configs import DYNAMIC, STATIC, fitted, is_int8, is_tunable
from xnnquant.engine.search.observing_again import observed_like
from xnnquant.engine.search.selectable import configs_of, layer_selectors, measure
from xnnquant.engine.search.sizes import weight_bytes
from xnnquant.engine.search.units import Unit, present_precision, units_of
from xnnquant.errors import quietly
from xnnquant.graph import marks
from xnnquant.graph.attributes import state_paths
from xnnquant.graph.closeness import decibels
from xnnquant.graph.layers import Layer
from xnnquant.graph.tracing import exclusively

LEAST_GAIN_DB = 1.0
# These are rules of thumb, which bound the time.
_MOST_LAYERS = 3
_MOST_SCORED = 16
_PASSES = 2
_SPELLINGS = {
    DYNAMIC: "get_symmetric_quantization_config(is_per_channel=True, is_dynamic=True)",
    STATIC: "get_symmetric_quantization_config(is_per_channel=True)",
    torch.float16: "torch.float16",
    None: "None",
}


@exclusively
@torch.no_grad()
@progress.stage("Trying advice")
@quietly()  # the result has given its warnings
def tried_advice(program: Program) -> list[str]:
    """A trial changes one layer of the result. The others are not calibrated or fitted again."""
    if program.observed is None:
        return []
    present = program.methods[FORWARD].source.copy()
    promising = _promising_changes(program, present.graph, program.observed)
    if not promising:
        return []
    choosing = _to_choose_by(program)
    reported = _to_report(program)
    chosen_by = _sqnr(program, choosing)
    lines = []
    for name, precisions in promising.items():
        for precision in precisions:
            changed = _changed(program, present, name, precision)
            scored = [(_sqnr(each, choosing), each) for each in _trials(program, program.observed, changed, name)]
            sqnr, trial = max(scored, key=lambda pair: pair[0])
            if sqnr - chosen_by >= LEAST_GAIN_DB:
                gain = _sqnr(trial, reported) - _sqnr(program, reported)
                lines.append((gain, _line(program, present.graph, changed.graph, name, precision, gain)))
                break
    return [line for _, line in sorted(lines, reverse=True)]


def _promising_changes(program: Program, graph: GraphModule, observed: GraphModule) -> dict[str, list[Precision]]:
    """For the few layers that cause the most noise, the precisions that would gain enough by the table."""
    with_half = program.settings.target == PHONE
    if with_half:
        mark_unsafe_in_half(graph, program.dataset.fitted)
    units = units_of(graph, with_half=False)
    names = layer_selectors(graph)
    calls = defaultdict[str, list[Unit]](list)
    for unit in units:
        unit.precisions = unit.precisions[:1]
        if is_tunable(unit.head):
            calls[names[unit.head]].append(unit)
    if not calls:
        return {}
    better = {name: _better_precisions(own[0].head, with_half) for name, own in calls.items()}
    for name, own in calls.items():
        for unit in own:
            unit.precisions = list(dict.fromkeys([*unit.precisions, *better[name]]))
    table = measure(graph, observed, units, program.dataset, program.settings.target, _PASSES)

    def noise(own: Sequence[Unit], precision: Precision | None = None) -> float:
        return sum(table.option(unit.name, precision or unit.precisions[0]).cost.noise for unit in own)

    total = sum(map(noise, calls.values()))
    promising = {}
    for name in sorted(calls, key=lambda name: noise(calls[name]), reverse=True)[:_MOST_LAYERS]:
        others = max(total - noise(calls[name]), 0.0)
        enough = [each for each in better[name] if decibels(total, others + noise(calls[name], each)) >= LEAST_GAIN_DB]
        if enough:
            promising[name] = enough
    return promising


def _better_precisions(node: Node, with_half: bool) -> list[Precision]:
    """The cheaper first. A dynamic conv is slow, and a table has no float16 form."""
    present = present_precision(node)
    layer = Layer.of(node)
    found: list[Precision | None] = []
    if layer is None or layer.is_linear:
        found.append(fitted(node, DYNAMIC))
    elif isinstance(present, Scheme) and present.weights.axis is None:
        found.append(fitted(node, STATIC))
    if with_half and not half_obstacle(node):
        found.append(FLOAT16)
    return [each for each in (*found, FLOAT32) if each and each != present]


def _changed(program: Program, present: Captured, name: str, precision: Precision) -> Captured:
    changed = present.copy()
    scheme = precision if isinstance(precision, Scheme) else None
    for node in _calls(changed.graph, name):
        node.meta[marks.CHOICE] = Choice(scheme, name_label(name), is_direct=True, is_half=precision is FLOAT16)
    pipeline.decide(program.settings, changed.graph)
    return changed


def _trials(program: Program, earlier: GraphModule, changed: Captured, name: str) -> Iterator[Program]:
    """Later layers make up for an error that is now gone. So those in int8 are also tried with plain rounding."""
    first_call = _calls(changed.graph, name)[0]
    later = [
        node.name
        for node in changed.graph.graph.nodes
        if node > first_call and is_tunable(node) and is_int8(present_precision(node))
    ]
    for plain in dict.fromkeys([(), tuple(later)]):
        observed = observed_like(changed.graph, earlier, program.dataset, program.settings, plain)
        yield trial_program(changed, observed, program.truth, program.settings)


def _calls(graph: GraphModule, name: str) -> list[Node]:
    return [node for node, selector in layer_selectors(graph).items() if selector == name]


def _sqnr(program: Program, truth: Truth) -> float:
    """Zero for a model without a float output, which thus gains nothing."""
    return worst_sqnr(program.simulated_verdict(truth=truth)) or 0.0


def _line(
    program: Program, present: GraphModule, changed: GraphModule, name: str, precision: Precision, gain: float
) -> str:
    node = _calls(present, name)[0]
    added_bytes = weight_bytes(node, precision) - weight_bytes(node, present_precision(node))
    old_work = sum(graph_work(present, program.settings.target).values())
    new_work = sum(graph_work(changed, program.settings.target).values())
    code = f"quantizer.set_module_name({name!r}, {_SPELLINGS[configs_of(node)[precision]]})"
    return f"{code}  # {gain:+.1f} dB, {added_bytes:+,.0f} bytes, {new_work / old_work - 1:+.0%} work"


def _to_choose_by(program: Program) -> Truth:
    calls = [sample.call for sample in program.dataset.judging[:_MOST_SCORED]]
    return Truth([], scored=answers_of(program.float_graphs, calls), basis="validation")


def _to_report(program: Program) -> Truth:
    """The gain that is printed is not the one that a change was chosen for, where there are other samples."""
    truth, judging = program.truth, {id(sample.inputs) for sample in program.dataset.judging}
    others = [index for index, call in enumerate(truth.scored.calls) if id(call.inputs) not in judging]
    has_state = any(map(state_paths, program.graphs.values()))
    kept = (range(len(truth.scored.calls)) if has_state or not others else others)[:_MOST_SCORED]
    scored = Answered([truth.scored.calls[index] for index in kept], [truth.scored.outputs[index] for index in kept])
    return Truth([], scored=scored, basis="validation")
