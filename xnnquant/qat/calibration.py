"""Start training from what post-training quantization makes of the model."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from xnnquant import pipeline, ptq
from xnnquant.calibration.dataset import Dataset
from xnnquant.calibration.gains import Gain
from xnnquant.calibration.recording import record
from xnnquant.capture.exporting import FORWARD
from xnnquant.capture.labels import read_samples
from xnnquant.capture.reference import Reference
from xnnquant.conversion.weights import weight_at
from xnnquant.graph import marks
from xnnquant.graph.constants import evaluate, fold_constants
from xnnquant.graph.edits import edits_of
from xnnquant.graph.layers import weight_of
from xnnquant.graph.nodes import arguments, calls, inputs_among, shape
from xnnquant.graph.quantized import DEQUANTIZE, QUANTIZE, Unit
from xnnquant.observers.fake_quant import ActivationFakeQuant, PassThroughFakeQuant
from xnnquant.planning.decisions import decision_of, scheme_of
from xnnquant.planning.operators import Kind, kind_of
from xnnquant.qat.deployed import Deployed, Deployment
from xnnquant.qat.rescaling import hold_weights, weight_fake_quant
from xnnquant.qat.start import Start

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
    plain = deployment.plan(model, Start(), reviews=True)
    for name, node in plain.nodes.items():
        node.meta[_NAME] = name
    fold_constants(plain.captured.graph)
    if isinstance(calibration, Dataset):  # its states are those of other weights
        samples: Iterable[Any] = enumerate(each.inputs for each in calibration.opening or calibration.everything)
    else:
        samples = read_samples(calibration, plain.captured, Reference(model, is_private=True))
    dataset = record(plain.captured, samples)
    settings = dataclasses.replace(deployment.settings, subclass=None).with_recovery(rotate=False)
    result = ptq.run({FORWARD: plain.captured.copy().graph}, dataset, settings)
    edits = {name: edits_of(node) for name, node in _by_name(result.observed[FORWARD]).items()}
    extremes = {
        each.name: _BATCHES_DIFFER * (each.bounds if each.extremes is None else each.extremes)
        for each in result.observed[FORWARD].modules()
        if isinstance(each, ActivationFakeQuant) and each.method != "minmax"  # an answer must not be clipped
    }
    converted = pipeline.convert(result.observed[FORWARD])
    final, planned = _by_name(converted), _by_name(plain.captured.graph)
    start = Start(
        {
            name: found
            for name in planned
            if name in final and (found := _changed_precision(planned[name], final[name]))
        },
        {
            name: {role: tensor.contiguous().clone() for role, tensor in own.items()}
            for name, own in edits.items()
            if own
        },
    )
    deployed = deployment.plan(model, start)
    _take_weights(start, deployed, converted)
    _take_ranges(deployed, final, extremes)
    kept = dataclasses.replace(dataset, fitted=dataset.fitted[:_KEPT_SAMPLES], scored=dataset.scored[:_KEPT_SAMPLES])
    return Calibrated(start, deployed, result.gains, result.sqnr, kept)


def _by_name(module: GraphModule) -> dict[str, Node]:
    return {node.meta[_NAME]: node for node in module.graph.nodes if _NAME in node.meta}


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
