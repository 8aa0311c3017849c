"""Reads a `Start` off the program that post-training quantization made, whatever techniques it used."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.algorithms.structure.channels import scaled_arguments
from xnnquant.capture.signature import Flat
from xnnquant.conversion.weights import weight_at
from xnnquant.graph import attributes, marks
from xnnquant.graph.constants import evaluate
from xnnquant.graph.layers import Layer, layers, weight_of
from xnnquant.graph.nodes import arguments, aten, calls, inputs_among, is_float32, operand, shape, sole_user
from xnnquant.graph.quantized import DEQUANTIZE, QUANTIZE, Unit
from xnnquant.graph.running import watch
from xnnquant.observers.fake_quant import ActivationFakeQuant, PassThroughFakeQuant
from xnnquant.planning.decisions import decision_of, scheme_of
from xnnquant.planning.operators import Kind, kind_of
from xnnquant.qat.deployed import Deployed
from xnnquant.qat.rescaling import weight_fake_quant
from xnnquant.qat.start import Start

_NAME = "xnnquant.name_in_start"
_FITTING_ROUNDS = 30
_UNCHANGED = 1e-5
_NORMS_AND_SCALES = (aten.layer_norm.default, aten.rms_norm.default, aten.mul.Tensor)


def name_nodes(deployed: Deployed) -> None:
    """So that they can be found in the graphs that are made from this one."""
    for name, node in deployed.nodes.items():
        node.meta[_NAME] = name


def _by_name(module: GraphModule) -> dict[str, Node]:
    return {node.meta[_NAME]: node for node in module.graph.nodes if _NAME in node.meta}


@torch.no_grad()
def read_start(plain: GraphModule, recovered: GraphModule, converted: GraphModule, samples: Sequence[Flat]) -> Start:
    """From the graph before accuracy recovery, the float one after it, and the result. `read_weights` completes it."""
    before, after, final = _by_name(plain), _by_name(recovered), _by_name(converted)
    loudness = [_input_power(graph, samples) for graph in (plain, recovered)]
    start = Start()
    for name, node in before.items():
        if name not in after or name not in final:
            continue
        if precision := _changed_precision(node, final[name]):
            start.precisions[name] = precision
        found: dict[str, Tensor] = {}
        if Layer.of(node) and Layer.of(after[name]):
            weights = evaluate(plain, operand(node, 1)), evaluate(recovered, operand(after[name], 1))
            found = _channel_factors(Layer(node), *weights, [each[name] for each in loudness])
            found |= _shift(_bias(plain, node), _bias(converted, final[name]), found.get("outputs"))
        elif calls(node, aten.embedding.default) and weight_of(node):
            tables = evaluate(plain, operand(node)), evaluate(recovered, operand(after[name]))
            found = _unless_one("outputs", _ratio(tables[1].abs().sum(0), tables[0].abs().sum(0)))
        elif calls(node, *_NORMS_AND_SCALES) and node.target == after[name].target:
            found = _changed_constants(plain, node, recovered, after[name])
        if found:
            start.tensors[name] = found
    for name, side, factors in _added_multiplies(recovered):
        own = start.tensors.setdefault(name, {})
        own[side] = factors * own.get(side, 1)
    return start


def _changed_precision(planned: Node, final: Node) -> dict[str, Any] | None:
    old, new, decision = scheme_of(planned), scheme_of(final), decision_of(final)
    follows = kind_of(planned) in (Kind.CLAMP, Kind.MOVEMENT, Kind.TABLE)  # the others decide for it
    if old and not new and decision and (decision.reason or not follows):
        return {"reason": decision.reason or "calibration found it better so"}
    if new and not follows and (not old or (old.is_dynamic, old.weights) != (new.is_dynamic, new.weights)):
        return {"is_dynamic": new.is_dynamic, "weights": dataclasses.asdict(new.weights)}
    return None


def _input_power(module: GraphModule, samples: Sequence[Flat]) -> dict[str, Tensor]:
    """For each layer, the sum of squares of each input channel."""
    readers: dict[str, list[Layer]] = {}
    for layer in layers(module):
        readers.setdefault(layer.input.name, []).append(layer)
    found: dict[str, Any] = {}

    def visit(name: str, tensor: Any) -> None:
        for layer in readers.get(name, ()):
            rows = tensor.movedim(layer.channel_dim, 0).reshape(tensor.shape[layer.channel_dim], -1)
            key = layer.node.meta.get(_NAME, "")
            found[key] = rows.square().sum(1) + found.get(key, 0)

    for sample in samples:
        watch(attributes.runnable_copy(module), sample, visit)
    return found


def _ratio(new: Tensor, old: Tensor) -> Tensor:
    return torch.where((old != 0) & (new != 0), new / old, 1).nan_to_num(1, 1, 1)


def _unless_one(role: str, factors: Tensor) -> dict[str, Tensor]:
    return {role: factors.flatten().float()} if (factors - 1).abs().max() > _UNCHANGED else {}


def _channel_factors(layer: Layer, old: Tensor, new: Tensor, powers: list[Tensor]) -> dict[str, Tensor]:
    """The factors for rows and for columns that take the old weight to the new."""
    if torch.equal(old, new):
        return {}
    old, new = (layer.by_channel(weight).abs().sum(3).double() for weight in (old, new))
    outputs = torch.ones_like(old[:, :, :1])
    for _ in range(_FITTING_ROUNDS):
        inputs = _ratio(new.sum(1, keepdim=True), outputs.mT @ old)
        outputs = _ratio(new.sum(2, keepdim=True), old @ inputs.mT)
    # The weights leave open a factor that could move from one side to the other. The right one gives the model's own
    # layer inputs of the size that it knows, so that its bias and its norm train as they would have.
    wanted, given = (power.double().view_as(inputs) for power in powers)
    common = _ratio(wanted.sum(2, keepdim=True), (given * inputs.square()).sum(2, keepdim=True)).sqrt()
    return _unless_one("inputs", inputs * common) | _unless_one("outputs", outputs / common)


def _bias(module: GraphModule, layer: Node) -> Tensor | None:
    user = sole_user(layer)
    bias = operand(user, 1) if user and marks.SEPARATE_BIAS in user.meta else arguments(layer)["bias"]
    return evaluate(module, bias).flatten() if bias else None


def _shift(old: Tensor | None, new: Tensor | None, factors: Tensor | None) -> dict[str, Tensor]:
    if new is None:
        return {}
    shift = new - (0 if old is None else old * (1 if factors is None else factors))
    return {"shift": shift} if shift.abs().max() > _UNCHANGED * new.abs().max() else {}


def _changed_constants(plain: GraphModule, node: Node, recovered: GraphModule, twin: Node) -> dict[str, Tensor]:
    old = [evaluate(plain, constant) for _, constant in scaled_arguments(node)]
    new = [evaluate(recovered, constant) for _, constant in scaled_arguments(twin)]
    if not old or len(old) != len(new):
        return {}
    found = _unless_one("outputs", _ratio(new[0], old[0]))
    return found | (_shift(old[1], new[1], found.get("outputs")) if old[1:] else {})


def _named_readers(node: Node) -> list[Node]:
    """The first operators behind this one that the model has too."""
    found = list(node.users)
    for reader in found:
        found += [] if _NAME in reader.meta else [user for user in reader.users if user not in found]
    return [reader for reader in found if _NAME in reader.meta]


def _added_multiplies(recovered: GraphModule) -> Iterator[tuple[str, str, Tensor]]:
    for node in recovered.graph.nodes:
        if _NAME in node.meta or not calls(node, aten.mul.Tensor) or marks.is_constant(node):
            continue
        source, constant = node.args
        if not is_float32(source) or not is_float32(constant) or not marks.is_constant(constant):
            continue
        factors, readers = evaluate(recovered, constant).clone(), _named_readers(node)
        is_for_readers = node.meta.get("nn_module_stack") != source.meta.get("nn_module_stack") or len(source.users) > 1
        if all(map(Layer.of, readers)) and (is_for_readers or not Layer.of(source)):
            yield from ((reader.meta[_NAME], "before", factors) for reader in readers)
        elif _NAME in source.meta and sole_user(source):
            yield source.meta[_NAME], "after", factors


@torch.no_grad()
def read_weights(start: Start, deployed: Deployed, converted: GraphModule) -> None:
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


def read_ranges(deployed: Deployed, converted: GraphModule) -> dict[str, tuple[float, int]]:
    """The step and the zero point that the program has for each fake quantizer of an activation."""
    final, names = _by_name(converted), {node: name for name, node in deployed.nodes.items()}
    operators = []
    for (source, reader), fake_quant in deployed.placement.edges.items():
        if twin := final.get(names.get(reader, "")):
            pairs = zip(inputs_among(reader.args), inputs_among(twin.args), strict=False)
            operators += [(fake_quant, theirs) for ours, theirs in pairs if ours is source]
    for node, fake_quant in deployed.placement.outputs.items():
        if twin := final.get(names.get(node, "")):
            operators += [(fake_quant, user) for user in twin.users]
    return {
        fake_quant.name: (arguments(node)["scale"], arguments(node)["zero_point"])
        for fake_quant, node in operators
        if isinstance(fake_quant, ActivationFakeQuant) and not isinstance(fake_quant, PassThroughFakeQuant)
        if calls(node, QUANTIZE[Unit.TENSOR], DEQUANTIZE[Unit.TENSOR])
    }
