"""What is done to a model before its training starts: post-training quantization, or without data equalization."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from xnnquant.annotation import modes, pipeline
from xnnquant.annotation.conversion.weights import weight_at
from xnnquant.annotation.observers.fake_quant import ActivationFakeQuant, PassThroughFakeQuant
from xnnquant.annotation.planning.decisions import decision_of, scheme_of
from xnnquant.annotation.planning.operators import Kind, kind_of
from xnnquant.annotation.rewrites import normalize
from xnnquant.annotation.rewrites.movement import unify_movement
from xnnquant.annotation.rewrites.regions import inline_regions
from xnnquant.capture.exporting import FORWARD, export_graph, in_mode
from xnnquant.capture.labels import read_samples
from xnnquant.capture.reference import Reference
from xnnquant.config.settings import Settings
from xnnquant.engine import ptq
from xnnquant.engine.algorithms import equalization
from xnnquant.engine.algorithms.structure.channels import ChannelGroup, scaled_arguments
from xnnquant.engine.calibration.dataset import Dataset
from xnnquant.engine.calibration.gains import Gain
from xnnquant.engine.calibration.recording import record
from xnnquant.graph import attributes, marks
from xnnquant.graph.constants import evaluate, fold_constants
from xnnquant.graph.edits import edits_of
from xnnquant.graph.layers import weight_of
from xnnquant.graph.marks import runs_half
from xnnquant.graph.nodes import arguments, calls, inputs_among, shape
from xnnquant.graph.quantized import DEQUANTIZE, QUANTIZE, Unit
from xnnquant.graph.torch_private import pytree
from xnnquant.qat.deployment import Deployed, Deployment
from xnnquant.qat.start import Start, hold_weights, weight_fake_quant

_NAME = "xnnquant.name_in_start"  # so that a node can be found in the graphs that are made from its own
_KEPT_SAMPLES = 128
_BATCHES_DIFFER = 1.25  # from the calibration samples, in their extremes, with the same weights


class Calibrated(NamedTuple):
    start: Start
    deployed: Deployed  # with that start, and with ranges in its fake quantizers
    gains: list[Gain]
    sqnr: float  # on the dataset's judging samples
    dataset: Dataset  # enough to calibrate again on


@torch.no_grad()
def calibrate(model: nn.Module, deployment: Deployment, calibration: Iterable[Any] | Dataset) -> Calibrated:
    """`model` is a private float copy on the CPU."""
    plain = _planned(model, deployment)
    if not isinstance(calibration, Dataset):
        dataset = record(plain.captured, read_samples(calibration, plain.captured, Reference(model, is_private=True)))
    elif deployment.place:  # other parts may write its state, so its own calls could not find that again
        dataset = calibration
    else:  # its states are those of other weights
        samples = calibration.opening or calibration.everything
        dataset = record(plain.captured, enumerate(each.inputs for each in samples))
    result = _run_engine({FORWARD: plain}, dataset, deployment.settings)
    return _calibrated(plain, result.observed[FORWARD], result, dataset)


@torch.no_grad()
def calibrate_parts(
    parts: Mapping[str, tuple[nn.Module, Deployment]], dataset: Dataset, settings: Settings
) -> dict[str, Calibrated]:
    """In one run of the engine, which then knows the weights that they share."""
    plain = {name: _planned(model, deployment) for name, (model, deployment) in parts.items()}
    result = _run_engine(plain, dataset, settings)
    return {name: _calibrated(plain[name], result.observed[name], result, dataset.as_forward(name)) for name in parts}


def _planned(model: nn.Module, deployment: Deployment) -> Deployed:
    plain = deployment.plan(model, Start(), reviews=not deployment.place)
    for name, node in plain.nodes.items():
        node.meta[_NAME] = name
    fold_constants(plain.captured.graph)
    return plain


def _run_engine(methods: Mapping[str, Deployed], dataset: Dataset, settings: Settings) -> ptq.Result:
    graphs = {name: each.captured.copy().graph for name, each in methods.items()}
    return ptq.run(graphs, dataset, dataclasses.replace(settings, quantizer=None).with_recovery(rotate=False))


def _calibrated(plain: Deployed, observed: GraphModule, result: ptq.Result, dataset: Dataset) -> Calibrated:
    """One of the result's graphs, as a start. `observed` is used up."""
    start = Start()
    for name, node in _by_name(observed).items():
        if edits := edits_of(node):
            start.tensors[name] = {role: tensor.contiguous().clone() for role, tensor in edits.items()}
    extremes = {
        each.name: _BATCHES_DIFFER * (each.bounds if each.extremes is None else each.extremes)
        for each in observed.modules()
        if isinstance(each, ActivationFakeQuant) and each.method != "minmax"  # an answer must not be clipped
    }
    planned = _by_name(plain.captured.graph)
    halves = _changes_of_float16(planned, _by_name(observed))  # conversion replaces the products of an attention
    converted = pipeline.convert(observed)
    final = _by_name(converted)
    for name, node in planned.items():
        if name in final and (precision := _changed_precision(node, final[name])):
            start.precisions[name] = precision
    start.precisions.update(halves)
    deployed = Deployed(plain.planned, plain.exported, plain.recorder, start)
    _take_weights(start, deployed, converted)
    _take_ranges(deployed, final, extremes)
    kept = dataclasses.replace(dataset, fitted=dataset.fitted[:_KEPT_SAMPLES], scored=dataset.scored[:_KEPT_SAMPLES])
    return Calibrated(start, deployed, result.gains, result.sqnr, kept)


def _by_name(module: GraphModule) -> dict[str, Node]:
    return {node.meta[_NAME]: node for node in module.graph.nodes if _NAME in node.meta}


def _changes_of_float16(planned: dict[str, Node], chosen: dict[str, Node]) -> dict[str, dict[str, Any]]:
    changes: dict[str, dict[str, Any]] = {}
    for name, node in chosen.items():
        if runs_half(node) and not runs_half(planned[name]):
            changes[name] = {"is_half": True}
        elif runs_half(planned[name]) and marks.UNSAFE_IN_HALF in node.meta:
            changes[name] = {"unsafe_in_half": node.meta[marks.UNSAFE_IN_HALF]}
    return changes


def _changed_precision(planned: Node, final: Node) -> dict[str, Any] | None:
    old, new, decision = scheme_of(planned), scheme_of(final), decision_of(final)
    follows = kind_of(planned) in (Kind.CLAMP, Kind.MOVEMENT, Kind.TABLE)  # the others decide for it
    if old and not new and decision and (decision.reason or not follows):
        return {"reason": decision.reason or "calibration found it better so"}
    if new and not follows and (not old or (old.is_dynamic, old.weights) != (new.is_dynamic, new.weights)):
        return {"is_dynamic": new.is_dynamic, "weights": dataclasses.asdict(new.weights)}
    return None


def _take_weights(start: Start, deployed: Deployed, converted: GraphModule) -> None:
    """Add the steps and the integers. `deployed` has the rest of the start in it already."""
    final, seen = _by_name(converted), set()
    for name, node in deployed.nodes.items():
        fake_quant, weight = weight_fake_quant(node, deployed.placement), weight_of(node)
        if not fake_quant or not weight or name not in final or (weight, fake_quant.grid) in seen:
            continue
        seen.add((weight, fake_quant.grid))
        chosen = weight_at(converted, final[name])
        if chosen and not node.meta.get(marks.HELPER) and chosen.data.shape == shape(weight):
            # In the middle of its step, an element keeps its integer until training has a steady reason to move it.
            offset = (chosen.dequantize() - evaluate(deployed.captured.graph, weight)).bfloat16().contiguous()
            start.tensors.setdefault(name, {}).update(scale=chosen.scale.flatten().float().clone(), offset=offset)
    hold_weights(deployed.nodes, deployed.placement, start)


def _take_ranges(deployed: Deployed, final: dict[str, Node], extremes: dict[str, Tensor]) -> None:
    """Give each fake quantizer of an activation the step and the zero point that the program has."""
    names = {node: name for name, node in deployed.nodes.items()}
    operators = []
    for (source, reader), fake_quant in deployed.placement.edges.items():
        if twin := final.get(names.get(reader, "")):
            pairs = zip(inputs_among(reader.args), inputs_among(twin.args), strict=False)
            operators += [(fake_quant, theirs) for ours, theirs in pairs if ours is source]
    for node, fake_quant in deployed.placement.outputs.items():
        if twin := final.get(names.get(node, "")):
            operators += [(fake_quant, user) for user in twin.users]
    for fake_quant, node in operators:
        has_own_range = isinstance(fake_quant, ActivationFakeQuant) and not isinstance(fake_quant, PassThroughFakeQuant)
        if has_own_range and calls(node, QUANTIZE[Unit.TENSOR], DEQUANTIZE[Unit.TENSOR]):
            fake_quant.start_from(arguments(node)["scale"], arguments(node)["zero_point"])
            fake_quant.tolerate(extremes.get(fake_quant.name, fake_quant.bounds))


def equalize_in_place(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Gain]:
    """Equalize the QAT model's own parameters, where that is exact in both modes. Batch norms take the scales."""
    device = attributes.device_of(model)
    args, kwargs = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
    found = []
    for training in (True, False):
        # Batch norm refuses to train on a single value for each channel, and its mode does not matter here.
        with in_mode(model, training=training):
            for module in model.modules():
                module.training &= not hasattr(module, "running_mean")
            graph = export_graph(model, args, kwargs, None)
        inline_regions(graph, trainable=True)
        modes.switch_to_eval(graph)
        normalize(graph, trainable=True)
        unify_movement(graph)
        found.append({paths: group for group in equalization.equalizable_groups(graph) if (paths := _own_paths(group))})
    agreed = {paths: group for paths, group in found[1].items() if paths in found[0]}
    gains = equalization.equalize_groups(graph, list(agreed.values()), 1e-3)
    with torch.no_grad():
        for path in frozenset().union(*agreed):
            attributes.fetch(model, path).copy_(attributes.fetch(graph, path))
    return gains


def _own_paths(group: ChannelGroup) -> frozenset[str] | None:
    """The parameters that rescaling changes, unless one is derived from another or has a second reader."""
    tensors = [tensor for node in group.producers for _, tensor in scaled_arguments(node)]
    tensors += [layer.weight for layer in group.consumers]
    is_plain = all(tensor.op == "get_attr" and len(tensor.users) == 1 for tensor in tensors)
    return frozenset(str(tensor.target) for tensor in tensors) if is_plain else None
