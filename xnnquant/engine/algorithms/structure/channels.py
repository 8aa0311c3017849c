"""Sets of tensors whose channels can be rescaled without changing the model's result.

If f(s x) = s f(x) for s > 0 holds for every operator between some producers and all their readers,
then dividing the producers' channels by s and multiplying the readers' weights by s cancels out.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.rows import layer_name
from xnnquant.graph import edits, history, marks
from xnnquant.graph.constants import evaluate, set_argument
from xnnquant.graph.layers import Layer
from xnnquant.graph.nodes import (
    arguments,
    aten,
    calls,
    example_shape,
    is_float32,
    is_size,
    operand,
    operator_name,
    rank,
    shape,
    tensor_inputs,
)

_POINTWISE = {"relu", "leaky_relu", "prelu", "dropout", "feature_dropout", "clone", "alias", "detach", "neg"}
_GATES = {"sigmoid", "silu", "gelu", "tanh", "hardtanh", "hardsigmoid", "hardswish"}
# The positions of each norm's factor and shift among its arguments.
_NORMS = {aten.layer_norm.default: (2, 3), aten.rms_norm.default: (2, None), aten.batch_norm.default: (1, 2)}


class Layout(NamedTuple):
    """Index i of dimension `dim`, counted from the end, belongs to channel i // repeat."""

    dim: int
    repeat: int = 1


@dataclass
class ChannelGroup:
    channels: int
    producers: list[Node] = field(default_factory=list)  # layers, norms, or multiplications by a constant
    consumers: list[Layer] = field(default_factory=list)
    tensors: dict[Node, Layout] = field(default_factory=dict)
    obstacle: str | None = None

    @property
    def producing_layers(self) -> list[Layer]:
        sources = (operand(node) if calls(node, aten.batch_norm.default) else node for node in self.producers)
        return [layer for layer in map(Layer.of, sources) if layer]

    @property
    def is_between_layers(self) -> bool:
        return len(self.producing_layers) == len(self.producers)

    @property
    def name(self) -> str:
        return ", ".join(layer_name(layer.node) for layer in self.consumers)

    def spread(self, layer: Layer, vector: Tensor) -> Tensor:
        """One entry for each of a consumer's inputs, from one for each channel."""
        return vector.repeat_interleave(self.tensors[layer.input].repeat)


def find_groups(module: GraphModule) -> list[ChannelGroup]:
    """One group around each layer's input. Those with an `obstacle` cannot be rescaled."""
    groups: list[ChannelGroup] = []
    seen: set[tuple[Node, int]] = set()
    for node in module.graph.nodes:
        layer = _users_layer(node)
        if layer and (layer.input, layer.channel_dim) not in seen and is_float32(layer.input):
            group = _flood(*_narrowest(layer.input, Layout(layer.channel_dim)))
            seen.update((tensor, layout.dim) for tensor, layout in group.tensors.items())
            seen.add((layer.input, layer.channel_dim))
            groups += [group] if group.consumers else []
    return groups


def _users_layer(node: Node) -> Layer | None:
    return None if node.meta.get(marks.HELPER) or marks.is_constant(node) else Layer.of(node)


def _narrowest(tensor: Node, layout: Layout) -> tuple[Node, Layout]:
    """Behind a flatten, the channels are the producer's and not the flattened features."""
    source = tensor
    while not _is_producer(source) and (carried := _carried_inputs(source)):
        source = carried[0]
    layer = _users_layer(source)
    return (
        (source, Layout(layer.channel_dim)) if layer and _reaches(source, layer, tensor, layout) else (tensor, layout)
    )


def _reaches(source: Node, layer: Layer, tensor: Node, layout: Layout) -> bool:
    found = _flood(source, Layout(layer.channel_dim)).tensors.get(tensor) if rank(tensor) < rank(source) else None
    return found is not None and found.dim == layout.dim


def _flood(start: Node, layout: Layout) -> ChannelGroup:
    # Export may leave a size that a layer fixes as a formula of a variable one.
    group = ChannelGroup(example_shape(start)[layout.dim])
    pending: list[tuple[Node, Layout | None]] = [(start, layout)]

    def refuse(reason: str) -> None:
        group.obstacle = group.obstacle or reason

    while pending:
        tensor, found = pending.pop()
        if found is None or group.tensors.get(tensor, found) != found:
            refuse(f"{_describe(tensor)} mixes the channels")
            continue
        if tensor in group.tensors:
            continue
        group.tensors[tensor] = found
        if _is_producer(tensor):
            group.producers.append(tensor)
            if found != _produced_layout(tensor):
                refuse(f"{_describe(tensor)} has its channels along another dimension")
        elif sources := _carried_inputs(tensor):
            pending += [(source, _across(tensor, tensor, source, found, group.channels)) for source in sources]
        else:
            refuse(f"{_describe(tensor)} does not commute with a scale")
        for user in tensor.users:
            if (layer := _users_layer(user)) and layer.input is tensor:
                group.consumers.append(layer)
                if layer.channel_dim != found.dim:
                    refuse(f"{_describe(user)} has its channels along another dimension")
            elif tensor in _carried_inputs(user) and not _is_producer(user):
                pending.append((user, _across(user, tensor, user, found, group.channels)))
            elif not is_size(user):
                refuse(f"{_describe(user)} does not commute with a scale")
    for layer in (*group.consumers, *group.producing_layers):
        if layer.shares_weight:
            refuse(f"{_describe(layer.node)} shares its weight with another call")
    return group


def _describe(node: Node) -> str:
    names = {"output": "the model's output", "placeholder": "the model's input", "get_attr": "a constant"}
    return names.get(node.op) or repr(layer_name(node))


def _factor_position(node: Node) -> int | None:
    """Which argument holds one factor for each channel of this norm or multiplication."""
    if calls(node, *_NORMS):
        position = _NORMS[node.target][0]
        factor = node.args[position] if position < len(node.args) else None
        return position if marks.is_constant(factor) and rank(factor) == 1 else None  # type: ignore[arg-type]
    if calls(node, aten.mul.Tensor) and rank(node):
        for position, factor in enumerate(node.args):
            if (
                is_float32(factor)
                and marks.is_constant(factor)
                and shape(factor)[-1:] == (math.prod(shape(factor)),) != (1,)
            ):
                return position
    return None


def _is_producer(node: Node) -> bool:
    return _users_layer(node) is not None or _factor_position(node) is not None


def _produced_layout(node: Node) -> Layout:
    if layer := Layer.of(node):
        return Layout(layer.channel_dim)
    return Layout(1 - rank(node) if calls(node, aten.batch_norm.default) else -1)


def _carried_inputs(node: Node) -> list[Node]:
    """The inputs whose channel scales pass through this operator unchanged."""
    if node.op != "call_function" or not is_float32(node) or marks.is_constant(node):
        return []
    name, sources = operator_name(node.target), tensor_inputs(node)
    if name in ("add", "sub"):
        return sources if all(map(is_float32, node.args)) and not any(map(marks.is_constant, sources)) else []
    if calls(node, aten.cat.default):
        return [] if any(map(marks.is_constant, sources)) else sources
    if name == "mul":
        signals = [s for s in node.args if is_float32(s) and not marks.is_constant(s) and not _is_gate(s)]
        return signals if len(signals) == 1 else []
    is_linear = _reach(node) is not None or name in ("reshape", "permute")
    return sources[:1] if is_linear else []


def _is_gate(node: Node) -> bool:
    while calls(node, aten.reshape.default):
        node = operand(node)
    return node.op == "call_function" and operator_name(node.target) in _GATES


def _reach(node: Node) -> set[int] | None:
    """The dimensions, counted from the end, that a scale-preserving operator works across. None for any other."""
    name = operator_name(node.target)
    if name in _POINTWISE or name in ("add", "sub", "mul"):
        return set()
    if node.meta.get(marks.HELPER) or "pool" in name or name.startswith("upsample"):
        return set(range(-int(name[-2]), 0)) if name[-2].isdigit() else None
    if name in ("constant_pad_nd", "pad") and not arguments(node)["value"]:
        return {-1 - index // 2 for index, amount in enumerate(arguments(node)["pad"]) if amount != 0}
    if calls(node, aten.cat.default):
        return {arguments(node)["dim"] % rank(node) - rank(node)}
    if calls(node, aten.mean.dim, aten.slice.Tensor, aten.amax.default) and (dims := arguments(node)["dim"]) != []:
        count = rank(operand(node))
        return None if dims is None else {dim % count - count for dim in (dims if isinstance(dims, list) else [dims])}
    return None


def _across(node: Node, source: Node, target: Node, layout: Layout, channels: int) -> Layout | None:
    """The layout in `target`, given that in `source`. One of the two is `node`, and the other its input."""
    dim, sizes = layout.dim, shape(target)
    if calls(node, aten.permute.default):
        order = [index % len(sizes) for index in arguments(node)["dims"]]
        dim = (order.index(dim % len(sizes)) if target is node else order[dim]) - len(sizes)
    elif calls(node, aten.reshape.default):
        tail = str(math.prod(shape(source)[dim:]))
        fits = [d for d in range(-1, -len(sizes) - 1, -1) if str(math.prod(sizes[d:])) == tail]
        if not fits or not isinstance(sizes[fits[0]], int) or sizes[fits[0]] % channels:
            return None
        return Layout(fits[0], sizes[fits[0]] // channels)
    elif (reach := _reach(node) or set()) and rank(source) != len(sizes):  # a reduction that drops its dimensions
        kept = [d for d in range(-rank(operand(node)), 0) if d not in reach]
        if target is node and dim in reach:
            return None
        dim = kept.index(dim) - len(kept) if target is node else kept[dim]
    elif dim in reach:
        return None
    is_whole = len(sizes) >= -dim and str(sizes[dim]) == str(channels * layout.repeat)
    return Layout(dim, layout.repeat) if is_whole else None


def scaled_arguments(node: Node) -> list[tuple[int, Node]]:
    """The position and node of a producer's factor and, if it has one, its shift."""
    positions = (1, 2) if Layer.of(node) else _NORMS.get(node.target, (_factor_position(node),))
    given = list(arguments(node).values())
    return [(position, given[position]) for position in positions if position is not None and given[position]]


@torch.no_grad()
def rescale(module: GraphModule, group: ChannelGroup, scale: Tensor, shift: Tensor | None = None) -> None:
    """Make the group's tensors (x - shift) / scale. A shift needs a single producer that has a bias."""
    for node in group.producers:
        (position, factor), *biases = scaled_arguments(node)
        layer, values = Layer.of(node), evaluate(module, factor)
        set_argument(module, node, position, layer.scaled(values, outputs=1 / scale) if layer else values / scale)
        for position, bias in biases:
            set_argument(module, node, position, (evaluate(module, bias) - (0 if shift is None else shift)) / scale)
        if shift is not None:
            edits.record_shift(node, -shift)
        edits.record_factors(node, "outputs", 1 / scale)
    for layer in group.consumers:
        weight = evaluate(module, layer.weight)
        if shift is not None:
            add_to_bias(
                module, layer, layer.by_channel(layer.scaled(weight, inputs=group.spread(layer, shift))).sum((2, 3))
            )
        set_argument(module, layer.node, 1, layer.scaled(weight, inputs=group.spread(layer, scale)))
        edits.record_factors(layer.node, "inputs", group.spread(layer, scale))
    history.withdraw(group.tensors if group.producers else ())


def add_to_bias(module: GraphModule, layer: Layer, change: Tensor) -> None:
    bias = change.flatten() + (0 if layer.bias is None else evaluate(module, layer.bias))
    set_argument(module, layer.node, 2, bias, layer.bias_path)
    edits.record_shift(layer.node, change.flatten())
