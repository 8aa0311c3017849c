"""The plugin flow, where torchao prepares and converts, and the user's own script calibrates and lowers.

`PluginFlow.annotate` leaves a module in the graph that keeps samples of its calls. torchao's conversion calls our last
fake quantizer, and that runs the engine on those samples and puts the result in the prepared graph's place.
"""

import dataclasses
import uuid
import weakref
from collections.abc import Sequence

import torch
from torch.fx import GraphModule
from torchao.quantization.pt2e.quantizer import Quantizer
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from xnnquant.annotation import modes, pipeline
from xnnquant.annotation.conversion import checkpoints, convert_fake_quants
from xnnquant.annotation.conversion.state import set_first_state_aside
from xnnquant.annotation.observers.fake_quant import (
    ActivationFakeQuant,
    WeightFakeQuant,
    fake_quant_at,
    fake_quants_of,
    is_observer,
)
from xnnquant.annotation.planning.annotation import place_fake_quants
from xnnquant.annotation.planning.decisions import Plan
from xnnquant.annotation.planning.planner import plan_again
from xnnquant.annotation.planning.rows import select_rows
from xnnquant.annotation.rewrites import rewrite
from xnnquant.annotation.rewrites.misfolds import refuse_misfolds
from xnnquant.annotation.rewrites.no_ops import DROPOUTS
from xnnquant.capture.exporting import FORWARD
from xnnquant.capture.fingerprint import fingerprint_of
from xnnquant.capture.widening import OTHER_FLOATS, compute_in_float32, other_dtypes
from xnnquant.config.selectors import Resolver
from xnnquant.config.settings import Settings
from xnnquant.engine import ptq
from xnnquant.engine.algorithms.smoothquant import may_add_a_multiply
from xnnquant.engine.calibration import loaded_ranges
from xnnquant.engine.calibration.dataset import Dataset
from xnnquant.engine.calibration.gains import Gain
from xnnquant.engine.calibration.input_recorder import RECORDER, InputRecorder
from xnnquant.engine.calibration.quantized_layers import quantized_layers
from xnnquant.engine.calibration.simulation import copy_observed
from xnnquant.engine.plugin_forms import Origin, follow_checkpoints
from xnnquant.engine.plugin_outcome import OUTCOME, Outcome
from xnnquant.errors import CalibrationError, warn
from xnnquant.graph import attributes, hooks, marks
from xnnquant.graph.closeness import RUINED_DB
from xnnquant.graph.constants import evaluate, set_argument
from xnnquant.graph.editing import bypass, tidy
from xnnquant.graph.layers import layers
from xnnquant.graph.nodes import calls_to, is_tensor, operand, value
from xnnquant.graph.quantized import is_quantization
from xnnquant.graph.tracing import exclusively

_SELECTED_BY = "xnnquant.rewritten_by"  # a key of `GraphModule.meta`: the token of the quantizer whose choices it has
_ORIGIN = "xnnquant.origin"  # a key of `GraphModule.meta`, from the transformation until the annotation
# A graph may be copied or pickled, so it names a quantizer by a token, which is never used again.
_TOKENS: dict[int, uuid.UUID] = {}
_BODY_POSITIONS: dict[object, int] = {torch.ops.higher_order.scan: 0, torch.ops.higher_order.while_loop: 1}


class PluginFlow:
    """What a quantizer's hooks do when torchao calls them. Other quantizers may work on the graph before and after."""

    def __init__(self, quantizer: Quantizer, settings: Settings) -> None:
        self._quantizer = quantizer
        self._settings = settings

    def transform_for_annotation(self, graph: GraphModule) -> GraphModule:
        if graph.meta.get(pipeline.IS_BODY):
            return graph
        refuse_misfolds(graph)
        origin = Origin(attributes.copy_graph(graph), self._prepare)
        resolver = self._select_and_rewrite(graph)
        # A script may use one quantizer for several graphs, so a selector need not match in each.
        pipeline.review_selectors([resolver], must_match=self._settings.strict)
        graph.meta[_ORIGIN] = origin
        return graph

    def _select_and_rewrite(self, graph: GraphModule) -> Resolver:
        trains = self._trains(graph)
        graph.meta[marks.USER_LOWERS] = True
        marks.mark_methods([graph])
        resolver = pipeline.select(self._settings, graph, trainable=trains)
        # The graph shares its buffers with the caller's model.
        modes.drop_batch_counters(graph)
        if not trains:
            set_first_state_aside(graph)
        rewrite(graph, trainable=trains)
        select_rows(graph, resolver)
        graph.meta[_SELECTED_BY] = _token(self._quantizer)
        return resolver

    def _prepare(self, exported: GraphModule) -> GraphModule:
        """What torchao makes of a graph with this quantizer alone."""
        self._select_and_rewrite(exported)
        return pipeline.insert_observers(self.annotate(exported), self._quantizer)

    def annotate(self, graph: GraphModule) -> GraphModule:
        if graph.meta.get(pipeline.IS_BODY):
            return graph
        was_shielded = modes.unshield_modes(graph)  # by an earlier quantizer of our kind
        if _SELECTED_BY not in graph.meta:
            self._quantizer.transform_for_annotation(graph)
        elif graph.meta[_SELECTED_BY] != _token(self._quantizer):  # composed with a later one of our kind
            select_rows(graph, pipeline.select(self._settings, graph, trainable=self._trains(graph)))
            graph.meta[_SELECTED_BY] = _token(self._quantizer)
        _decide(self._settings, graph)

        trains = self._trains(graph)
        recorder = _take_recorder(graph)  # of an earlier quantizer of our kind
        placement = place_fake_quants(graph)
        _prepare_loops(graph)
        pipeline.annotate(graph, placement, _convert)
        if not trains and (placement.fake_quants() or recorder):
            callback = type(self._quantizer).prepare_obs_or_fq_callback
            has_own_callback = callback is not Quantizer.prepare_obs_or_fq_callback
            _insert_recorder(graph, self._settings, recorder, may_observe_anew=not has_own_callback)
        origin = graph.meta.pop(_ORIGIN, None)
        if origin and placement.fake_quants():
            follow_checkpoints(graph, origin)
        if was_shielded:
            modes.shield_modes(graph)
        return graph

    def explain(self, transformed: GraphModule) -> Plan:
        _decide(dataclasses.replace(self._settings, strict=False), transformed)
        return dataclasses.replace(Plan.of(transformed), notes=self._smoothing_notes(transformed))

    def _smoothing_notes(self, planned: GraphModule) -> tuple[str, ...]:
        switch = self._settings.recovery.smooth
        if switch is False or self._trains(planned):
            return ()
        is_strict = self._settings.strict
        count = sum(may_add_a_multiply(each, is_forced=bool(switch), is_strict=is_strict) for each in layers(planned))
        if not count:
            return ()
        return (
            f"Where the samples show a gain, smoothing adds a float multiply before or after a layer, here at up to "
            f"{count}. Its row in the report is 'LAYER:smoothing'. strict=True keeps those away from static layers, "
            "and Recovery(smooth=False) from all.",
        )

    def _trains(self, graph: GraphModule) -> bool:
        has_training_norm = any("batch_norm" in str(node.target) for node in modes.training_nodes(graph))
        return has_training_norm or any(config.is_qat for config in self._settings.selectors.configs())


def _token(quantizer: Quantizer) -> uuid.UUID:
    if id(quantizer) not in _TOKENS:  # by identity, since a subclass may define equality
        _TOKENS[id(quantizer)] = uuid.uuid4()
        weakref.finalize(quantizer, _TOKENS.pop, id(quantizer))
    return _TOKENS[id(quantizer)]


def _decide(settings: Settings, graph: GraphModule) -> None:
    """A quantized embedding needs a kernel library that the user's script may not load, so it must ask for one."""
    graph.meta[marks.USER_LOWERS] = True
    pipeline.decide(settings, graph, all_embeddings=False)


def _prepare_loops(graph: GraphModule) -> None:
    """`convert_pt2e` refuses a loop's body that was not prepared, and `prepare_qat_pt2e` prepares none."""
    for loop in calls_to(graph, *_BODY_POSITIONS):
        path = str(operand(loop, _BODY_POSITIONS[loop.target]).target)
        attributes.store(graph, path, pipeline.insert_observers(attributes.fetch(graph, path)))


def _insert_recorder(
    graph: GraphModule, settings: Settings, earlier: InputRecorder | None, *, may_observe_anew: bool
) -> None:
    """`may_observe_anew` is False if a subclass has its own hand in the fake quantizers, so that they must stay."""
    state = {str(node.target): node for node in sorted(attributes.state_nodes(graph)) if node.op == "get_attr"}
    inputs = [*graph.graph.find_nodes(op="placeholder"), *state.values()]
    input_dtypes = {value(node).dtype for node in inputs if is_tensor(node)}
    foreign = frozenset(OTHER_FLOATS) - input_dtypes
    recorder = earlier or InputRecorder(settings, list(state), other_dtypes(graph), foreign, _convert_in_place)
    recorder.may_observe_anew &= may_observe_anew
    graph.add_module(RECORDER, recorder)
    with graph.graph.inserting_before(next(node for node in graph.graph.nodes if node.op == "call_function")):
        buffers = [graph.graph.node_copy(node) for node in state.values()]
        graph.graph.call_module(RECORDER, (*graph.graph.find_nodes(op="placeholder"), *buffers))
    with graph.graph.inserting_before(graph.graph.output_node()):
        graph.graph.call_module(RECORDER)
    graph.recompile()
    recorder.note_plan(graph)
    if not earlier:
        hooks.when_rebuilt(graph, recorder.join)


def _take_recorder(graph: GraphModule) -> InputRecorder | None:
    for node in graph.graph.find_nodes(op="call_module", target=RECORDER):
        for each in (node, *(source for source in node.all_input_nodes if source.op == "get_attr")):
            graph.graph.erase_node(each)
    recorder = getattr(graph, RECORDER, None)
    if recorder:
        delattr(graph, RECORDER)
    return recorder


@exclusively
@torch.no_grad()
def _convert(module: GraphModule) -> None:
    model = fingerprint_of(module)
    _convert_in_place(module)
    checkpoints.keep_graph_in_state_dict(module, model)


def _convert_in_place(module: GraphModule) -> None:
    recorder: InputRecorder | None = getattr(module, RECORDER, None)
    outcome = Outcome(_without_rounding(module), recorder.collector.dataset() if recorder else Dataset())
    if recorder and _has_a_better_result(module, recorder):
        recorder.loaded.restore_result(module)
        outcome.is_restored = True
    else:
        _take_recorder(module)
        if recorder and not _has_trained(module):
            _apply_techniques(module, recorder, outcome)
        convert_fake_quants(module, user_lowers=True)
    outcome.keep_only_samples_to_score()
    module.meta[OUTCOME] = outcome


def _without_rounding(prepared: GraphModule) -> GraphModule:
    """A copy that calls no observer, of any quantizer."""
    graph = attributes.copy_graph(prepared)
    _take_recorder(graph)
    for node in graph.graph.find_nodes(op="call_module"):
        if is_observer(graph, node):
            bypass(node, operand(node))
    graph.delete_all_unused_submodules()
    graph.recompile()
    return graph


def _is_on_cpu(module: GraphModule) -> bool:
    return all(each.is_cpu for each in (*module.parameters(), *module.buffers()))


def _has_trained(module: GraphModule) -> bool:
    """Then the weights are fitted to the rounding as it is. Rounding only to evaluate does not count."""
    for each in fake_quants_of(module):
        has_trained_range = isinstance(each, ActivationFakeQuant) and bool(each.trained)
        has_trained_weight = isinstance(each, WeightFakeQuant) and each.has_passed_a_gradient
        if each.trains or has_trained_range or has_trained_weight:
            return True
    return False


def _has_a_better_result(module: GraphModule, recorder: InputRecorder) -> bool:
    """Whether a checkpoint's result still holds, and the samples at hand cannot give one that is as good."""
    if not recorder.loaded.has_result_for(recorder.digest(module)):
        return False
    if not loaded_ranges.covers(recorder.loaded_ranges, loaded_ranges.ranges_of(module)):
        return False
    has_fewer_samples = len(recorder.collector.dataset().everything) < recorder.loaded.samples
    if has_fewer_samples or not _is_on_cpu(module):
        return True
    return not _samples_stand_for_all(module, recorder)


def _samples_stand_for_all(module: GraphModule, recorder: InputRecorder) -> bool:
    """Whether the ranges may be found again from the samples alone, although some may have been loaded."""
    dataset = recorder.collector.dataset()
    if not dataset.fitted:
        return not loaded_ranges.ranges_of(module)
    if not recorder.loaded_ranges:
        return True
    trial = copy_observed(module)
    _take_recorder(trial)
    compute_in_float32(trial, recorder.widened)
    loaded_ranges.observe_again(trial, dataset)
    return loaded_ranges.covers(loaded_ranges.ranges_of(trial), recorder.loaded_ranges)


def _apply_techniques(module: GraphModule, recorder: InputRecorder, outcome: Outcome) -> None:
    dataset = outcome.dataset
    if not _is_on_cpu(module):
        warn("The accuracy techniques run on the CPU, and were left out. Call .cpu() before convert_pt2e.")
    elif _samples_stand_for_all(module, recorder):
        _improve(module, recorder, outcome)
        if not dataset.fitted and (recorder.loaded.samples or recorder.has_skipped_calls):
            warn(
                "The accuracy techniques that need samples were left out. Before convert_pt2e, call this graph on a "
                "few dozen real samples, with its observers on."
            )
    else:
        if set(recorder.loaded.unvaried) - _varied(dataset):
            _refuse_unvaried(module, recorder.loaded.unvaried)
        warn(
            "The accuracy techniques were left out, because the ranges come from samples that this graph has not seen. "
            "Before convert_pt2e, call it on those samples, and on any others that its ranges must cover."
        )


def _varied(dataset: Dataset) -> set[int]:
    positions = range(len(dataset.fitted[0].inputs)) if dataset.fitted else ()
    return set(positions) - set(dataset.unvaried.get(FORWARD, ()))


def _refuse_unvaried(module: GraphModule, positions: Sequence[int]) -> None:
    """Without the samples, the operators that depend on such an input cannot be planned again."""
    names = ", ".join(repr(module.graph.find_nodes(op="placeholder")[each].target) for each in positions)
    raise CalibrationError(
        f"These ranges were loaded from a calibration in which {names} never varied, so its other values could break "
        "them. Convert the graph that was calibrated, or calibrate on real values of it."
    )


def _improve(module: GraphModule, recorder: InputRecorder, outcome: Outcome) -> None:
    planned = _without_fake_quants(module) if recorder.may_observe_anew else None
    if planned is None:
        outcome.gains = _refine_in_place(module, outcome.dataset, recorder)
        return
    result = ptq.run({FORWARD: planned}, outcome.dataset, recorder.settings)
    outcome.in_float = result.in_float[FORWARD]
    outcome.gains = result.gains
    outcome.notes = result.notes
    observed = result.observed[FORWARD]
    for node in observed.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            attributes.store(module, node.target, attributes.fetch(observed, node.target))
    module.graph = observed.graph
    if result.sqnr < RUINED_DB:
        warn(
            f"The quantized output is poor: {result.sqnr:.1f} dB against float on the calibration samples. "
            "xnnquant.report(converted) names the worst layers, and xnnquant.verify checks a program."
        )


def _without_fake_quants(prepared: GraphModule) -> GraphModule | None:
    """The planned float graph again. None if the prepared one holds more than its plan, such as another's observers."""
    graph = attributes.copy_graph(prepared)
    names = set()
    for node in list(graph.graph.nodes):
        node.meta.pop(Q_ANNOTATION_KEY, None)
        if fake_quant := fake_quant_at(graph, node):
            names.add((fake_quant.name, type(fake_quant)))
            bypass(node, operand(node))
        elif is_quantization(node.target) or is_observer(graph, node):
            return None
    graph.delete_all_unused_submodules()
    modes.switch_to_eval(graph)
    tidy(graph)
    plan_again(graph)
    planned = place_fake_quants(graph, train_all=False).fake_quants()
    if names != {(each.name, type(each)) for each in planned}:
        return None
    _remove_dropout(graph)
    return graph


def _remove_dropout(graph: GraphModule) -> None:
    """Of a model that was exported in training mode. In eval mode it does nothing but keep layers apart."""
    dropouts = [node for node in calls_to(graph, *DROPOUTS) if operand(node).op != "placeholder"]
    if dropouts:
        for node in dropouts:
            bypass(node, operand(node))
        tidy(graph)
        plan_again(graph)


def _refine_in_place(module: GraphModule, dataset: Dataset, recorder: InputRecorder) -> list[Gain]:
    """Change only ranges, integers and biases. torchao holds the nodes of other observers, which it converts later."""
    widened = attributes.copy_graph(module)
    modes.switch_to_eval(widened)
    compute_in_float32(widened, recorder.widened)
    for each in fake_quants_of(widened):
        each.disable_fake_quant()
    if recorder.has_stale_ranges:
        loaded_ranges.observe_again(widened, dataset)
    graphs, gains = ptq.refine({FORWARD: widened}, dataset, recorder.settings)
    refined = graphs[FORWARD]
    for old, new in zip(quantized_layers(module), quantized_layers(refined), strict=True):
        if old.layer and new.layer and new.layer.bias:
            bias = evaluate(refined, new.layer.bias).to(old.weight.dtype)
            set_argument(module, old.node, 2, bias, old.layer.bias_path)
    for node in module.graph.find_nodes(op="call_module"):
        if fake_quant_at(module, node):
            module.set_submodule(node.target, refined.get_submodule(node.target))
    return gains
