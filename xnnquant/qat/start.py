"""`Start`: what post-training quantization made of a model, in terms that still hold when its weights have trained.

It is written into the deployed graph as arithmetic on constants, which conversion folds away.
"""

import dataclasses
import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.observers.fake_quant import WeightFakeQuant
from xnnquant.annotation.planning import planner
from xnnquant.annotation.planning.annotation import Placement
from xnnquant.annotation.planning.rows import layer_name
from xnnquant.annotation.rewrites.affine import per_weight_element
from xnnquant.config.grids import WeightGrid
from xnnquant.config.selectors import choice_of
from xnnquant.engine.algorithms.structure.channels import scaled_arguments
from xnnquant.errors import FileFormatError
from xnnquant.graph import marks
from xnnquant.graph.call_names import SMOOTHING
from xnnquant.graph.editing import Builder, tidy
from xnnquant.graph.layers import Layer, weight_of
from xnnquant.graph.nodes import aten, calls, operand, shape

_PRECISIONS = "precisions"
# Keys of `node.meta`.
RESCALING = "xnnquant.rescaling"
IN_WEIGHT = "xnnquant.in_weight"  # set on a multiply that takes a `Rescaling` into a layer's weight
# The factors of an added multiply, beside the operator that it is for.
BEFORE, AFTER = "xnnquant.before", "xnnquant.after"


def named_nodes(module: GraphModule) -> dict[str, Node]:
    """The operators of a graph, under names that outlast a new export and suit a `state_dict`."""
    found, counts = {}, Counter[str]()
    for node in module.graph.nodes:
        if node.op == "call_function" and not marks.is_constant(node):
            counts[name := layer_name(node).replace(".", "-")] += 1
            found[name if counts[name] == 1 else f"{name}#{counts[name]}"] = node
    return found


@dataclass
class Start:
    """The model's parameters stay as they were, and this lies on top of them. Both fields go by operator.

    Attributes:
        precisions: Where calibration overruled the plan: a `reason` for float, `is_dynamic` and a `weights` grid,
            `is_half`, or why it is `unsafe_in_half`.
        tensors: Any of the following.
            `before`, `after`: the factors of a multiply that the program has there.
            `inputs`, `outputs`, `shift`: the operator computes outputs * f(inputs * x) + shift, with other constants.
            `scale`, `offset`: the steps of its weight, and what moves each element onto the integer chosen for it.
    """

    precisions: dict[str, dict[str, Any]] = field(default_factory=dict)
    tensors: dict[str, dict[str, Tensor]] = field(default_factory=dict)

    def state_dict(self) -> dict[str, Tensor]:
        """Only float tensors, so that any format of checkpoint holds it, and an average of checkpoints keeps it."""
        text = torch.tensor(list(json.dumps(self.precisions, sort_keys=True).encode()), dtype=torch.float32)
        tensors = {f"{name}/{role}": tensor for name, own in self.tensors.items() for role, tensor in own.items()}
        return {_PRECISIONS: text} | dict(sorted(tensors.items()))

    @staticmethod
    def from_state_dict(state: Mapping[str, Tensor]) -> "Start":
        tensors: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key in state.keys() - {_PRECISIONS}:
            name, _, role = key.rpartition("/")
            dtype = torch.bfloat16 if role == "offset" else torch.float32
            tensors[name][role] = state[key].detach().to("cpu", dtype, copy=True)
        return Start(json.loads(bytes(state[_PRECISIONS].float().round().int().tolist())), dict(tensors))

    def equals(self, other: "Start | None") -> bool:
        ours, theirs = self.state_dict(), other.state_dict() if other else {}
        return ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


class Rescaling(NamedTuple):
    """Each is shaped for the operator's input or result."""

    inputs: Tensor | None
    outputs: Tensor | None
    shift: Tensor | None


def apply_start(module: GraphModule, nodes: Mapping[str, Node], start: Start) -> None:
    if missing := sorted((start.tensors.keys() | start.precisions.keys()) - nodes.keys()):
        raise FileFormatError(
            f"This model lacks {missing[0]!r}, which was calibrated. After calibration=, load a checkpoint only into "
            "the model that it was made from, and replace submodules before prepare_qat."
        )
    for name, precision in start.precisions.items():
        _overrule(nodes[name], precision)
    changed = [(node, start.tensors[name]) for name, node in nodes.items() if name in start.tensors]
    for node, tensors in changed:
        if tensors.keys() & Rescaling._fields:
            _rescale(module, node, *map(tensors.get, Rescaling._fields))
        if "after" in tensors:
            readers, product = list(node.users), _multiply(module, node.next, node, tensors["after"], AFTER, node)
            for reader in readers:
                reader.replace_input_with(node, product)
    for node, tensors in changed:
        if (factors := tensors.get("before")) is not None:
            source = operand(node)
            equal = (user for user in source.users if BEFORE in user.meta and torch.equal(user.meta[BEFORE], factors))
            node.update_arg(0, next(equal, None) or _multiply(module, node, source, factors, BEFORE, node))
    tidy(module)
    planner.plan(module, all_embeddings=True)


def _overrule(node: Node, precision: Mapping[str, Any]) -> None:
    choice = choice_of(node)
    if precision.get("is_half"):
        node.meta[marks.CHOICE] = dataclasses.replace(choice, scheme=None, is_half=True)
    elif "unsafe_in_half" in precision:
        node.meta[marks.UNSAFE_IN_HALF] = precision["unsafe_in_half"]
    elif "reason" in precision:
        node.meta[marks.KEEP_FLOAT] = precision["reason"]
    elif choice.scheme:
        grid = WeightGrid(**precision["weights"])
        scheme = dataclasses.replace(choice.scheme, is_dynamic=precision["is_dynamic"], weights=grid)
        node.meta[marks.CHOICE] = dataclasses.replace(choice, scheme=scheme)


def _multiply(module: GraphModule, before: Node, source: Node, factors: Tensor, side: str, like: Node) -> Node:
    emit = Builder(module, before)
    emit.keep_float("added by accuracy recovery")
    emit.add_for(SMOOTHING, like)
    product = emit(aten.mul.Tensor, source, emit.constant(factors))
    product.meta.pop(marks.COUNTERPART, None)
    product.meta |= {marks.OPERATOR: aten.mul.Tensor, side: factors}
    return product


def _rescale(
    module: GraphModule, node: Node, inputs: Tensor | None, outputs: Tensor | None, shift: Tensor | None
) -> None:
    emit, layer = Builder(module, node), Layer.of(node)
    is_lookup = calls(node, aten.embedding.default)
    (position, factor), *rest = [(0, operand(node))] if is_lookup else scaled_arguments(node)
    bias = rest[0][1] if rest else None

    def times(weight: Node, factors: Node) -> Node:
        product = emit(aten.mul.Tensor, weight, factors)
        product.meta[IN_WEIGHT] = True
        return product

    if layer and inputs is not None:
        factor = times(factor, emit.constant(_per_input(layer, inputs)))
    if outputs is not None:
        vector = emit.constant(outputs)
        factor = times(factor, per_weight_element(emit, layer, vector) if layer else vector)
        bias = bias and emit(aten.mul.Tensor, bias, vector)
    if shift is not None:
        bias = emit(aten.add.Tensor, bias, emit.constant(shift)) if bias else emit.constant(shift)
    node.update_arg(position, factor)
    if bias:
        if layer:
            bias.meta[marks.PARAMETER] = layer.bias_path
        bias_position = rest[0][0] if rest else 2
        node.args = (*node.args[:bias_position], bias, *node.args[bias_position + 1 :])
    sizes = [-1, *[1] * (-1 - layer.channel_dim if layer else 0)]
    node.meta[RESCALING] = Rescaling(*(None if each is None else each.view(sizes) for each in (inputs, outputs, shift)))


def _per_input(layer: Layer, factors: Tensor) -> Tensor:
    """One factor for each input channel, shaped to multiply the weight."""
    outputs, _, *taps = shape(layer.weight)
    if layer.is_transposed:
        return factors.view(-1, 1, *[1] * len(taps))
    by_group = factors.view(layer.groups, -1, *[1] * len(taps))
    return by_group.repeat_interleave(outputs // layer.groups, 0) if layer.groups > 1 else by_group


def weight_fake_quant(node: Node, placement: Placement) -> WeightFakeQuant | None:
    found = placement.edges.get((weight, node)) if (weight := weight_of(node)) else None
    return found if isinstance(found, WeightFakeQuant) else None


def hold_weights(nodes: Mapping[str, Node], placement: Placement, start: Start) -> None:
    """Give each weight its steps and offsets. A start has those only for the first call that reads it."""
    known: dict[object, dict[str, Tensor]] = {}
    for name, node in nodes.items():
        if fake_quant := weight_fake_quant(node, placement):
            tensors = known.setdefault((weight_of(node), fake_quant.grid), start.tensors.get(name, {}))
            if "scale" in tensors:
                fake_quant.held = tensors["scale"], tensors["offset"]
