"""Writes a `Start` into the deployed graph, as arithmetic on its constants that conversion folds away."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.algorithms.structure.channels import scaled_arguments
from xnnquant.config.selectors import choice_of
from xnnquant.graph import marks
from xnnquant.graph.editing import Builder, tidy
from xnnquant.graph.layers import Layer, weight_of
from xnnquant.graph.nodes import aten, calls, operand, shape
from xnnquant.observers.fake_quant import WeightFakeQuant
from xnnquant.observers.grids import WeightGrid
from xnnquant.planning import planner
from xnnquant.planning.annotation import Placement
from xnnquant.qat.start import Start
from xnnquant.rewrites.affine import per_weight_element

# Keys of `node.meta`.
RESCALING = "xnnquant.rescaling"
IN_WEIGHT = "xnnquant.in_weight"  # set on a multiply that takes a `Rescaling` into a layer's weight
# The factors of an added multiply, beside the operator that it is for.
BEFORE, AFTER = "xnnquant.before", "xnnquant.after"


class Rescaling(NamedTuple):
    """Each is shaped for the operator's input or result."""

    inputs: Tensor | None
    outputs: Tensor | None
    shift: Tensor | None


def apply_start(module: GraphModule, nodes: Mapping[str, Node], start: Start) -> None:
    for name, precision in start.precisions.items():
        _overrule(nodes[name], precision)
    changed = [(node, start.tensors[name]) for name, node in nodes.items() if name in start.tensors]
    for node, tensors in changed:
        _rescale(module, node, tensors.get("inputs"), tensors.get("outputs"), tensors.get("shift"))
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
    if "reason" in precision:
        node.meta[marks.KEEP_FLOAT] = precision["reason"]
    elif choice.scheme:
        grid = WeightGrid(**precision["weights"])
        scheme = dataclasses.replace(choice.scheme, is_dynamic=precision["is_dynamic"], weights=grid)
        node.meta[marks.CHOICE] = dataclasses.replace(choice, scheme=scheme)


def _multiply(module: GraphModule, before: Node, source: Node, factors: Tensor, side: str, like: Node) -> Node:
    emit = Builder(module, before)
    emit.keep_float("added by accuracy recovery")
    product = emit(aten.mul.Tensor, source, emit.constant(factors))
    product.meta.pop(marks.COUNTERPART, None)
    product.meta |= {key: like.meta.get(key) for key in ("nn_module_stack", marks.CHOICE)}
    product.meta |= {marks.OPERATOR: aten.mul.Tensor, side: factors}
    return product


def _rescale(
    module: GraphModule, node: Node, inputs: Tensor | None, outputs: Tensor | None, shift: Tensor | None
) -> None:
    if inputs is None and outputs is None and shift is None:
        return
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
