"""Activation-aware rescaling, as in SmoothQuant (Xiao et al. 2023): x W = (x / s) (s W).

For each group of channels, several choices of s are tried on sampled activations, and the one with
the least rounding noise is kept. It is folded into the producer where that is exact. A multiply is
added to the graph only for a large gain.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.decisions import scheme_of
from xnnquant.annotation.planning.operators import Kind, kind_of
from xnnquant.annotation.planning.planner import fused_chain, plan_again, runs_static
from xnnquant.annotation.planning.rows import layer_name
from xnnquant.engine.algorithms import noise
from xnnquant.engine.algorithms.structure.channels import ChannelGroup, Layout, find_groups, rescale, scaled_arguments
from xnnquant.engine.algorithms.structure.tied_tables import table_noise
from xnnquant.engine.calibration.gains import Gain
from xnnquant.engine.calibration.statistics import ByTensor, ChannelStatistics, Request
from xnnquant.graph import edits, history, marks
from xnnquant.graph.call_names import SMOOTHING
from xnnquant.graph.closeness import decibels
from xnnquant.graph.constants import evaluate
from xnnquant.graph.editing import Builder, bypass, tidy
from xnnquant.graph.layers import Layer, layers
from xnnquant.graph.nodes import arguments, aten, calls, calls_to, example_shape, operand, rank

# How much of the activations' imbalance moves into the weights: an even grid, of which each tensor takes its best.
_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
_BALANCED = 0.5  # where the weights and the activations have as many bits, the two noises are alike in form
# The rest are rules of thumb. A bit is 6 dB.
_FOLD_GAIN_DB = 0.5  # what factors must gain that fold into the weights
_MULTIPLY_GAIN_DB = 1.0  # and those that cost the app a multiply
_STATIC_GAIN_DB = 3.0  # tightening a static range has a price: data beyond the sample may exceed it
_WIPED_GAIN_DB = 12.0  # where quiet channels count as much as loud ones
_CLEAN_DB = 45.0  # a layer this accurate is not worth a multiply
_POOR_CONV_DB = 33.0  # the same for a conv
_FEWEST_ROWS = 16
_STEADY_FACTOR = 2.0  # a channel that moves by more against the others takes over a bit from them, or loses one
_ADDED = "added by smoothing"  # why a multiply stays float
_MOVEMENT = (aten.reshape.default, aten.permute.default, aten.slice.Tensor)


def requests(module: GraphModule) -> Iterator[Request]:
    for layer in layers(module):
        if scheme := scheme_of(layer.node):
            yield Request(layer.input, layer.channel_dim, is_per_token=scheme.is_dynamic and layer.is_linear)
        if runs_static(layer.node):
            yield Request(fused_chain(layer.node)[-1], layer.channel_dim)


def apply(module: GraphModule, statistics: ByTensor, *, is_forced: bool, is_strict: bool = False) -> list[Gain]:
    smoother = _Smoother(module, dict(statistics), is_forced)
    may_multiply_beside = functools.partial(may_add_a_multiply, is_forced=is_forced, is_strict=is_strict)
    folded = set()
    if statistics:
        for group in find_groups(module):
            if any(layer.input not in group.tensors for layer in group.consumers):
                continue  # a layer may be in two groups, and the first has put a multiply before it
            if not group.obstacle:
                folded.update(group.producers)
                smoother.fold(group)
                continue
            for source in dict.fromkeys(layer.input for layer in group.consumers):
                readers = [layer for layer in group.consumers if layer.input is source]
                smoother.multiply_input(source, list(filter(may_multiply_beside, readers)))
    smoother.plan_multiplies()  # a table before one is float now
    for layer in filter(may_multiply_beside, layers(module)):
        if runs_static(layer.node) and layer.node not in folded and not layer.node.meta.get(marks.HELPER):
            smoother.multiply_output(layer)
    smoother.plan_multiplies()
    return smoother.gains


def may_add_a_multiply(layer: Layer, *, is_forced: bool, is_strict: bool) -> bool:
    """A multiply is float, so it would break up the int8 that a strict quantizer has asked for."""
    if scheme_of(layer.node) is None:
        return False
    return is_forced or not (is_strict and runs_static(layer.node))


def steady(statistics: ByTensor, shifted: ByTensor) -> ByTensor:
    """Of those tensors only whose channels keep their proportions on shifted data, so that it suits their factors."""
    kept = {}
    for key, found in statistics.items():
        if key in shifted:
            change = noise.relative_magnitude(shifted[key].magnitude) / noise.relative_magnitude(found.magnitude)
            if change.max() <= _STEADY_FACTOR and change.min() >= 1 / _STEADY_FACTOR:
                kept[key] = found
    return kept


def added_multiplies(module: GraphModule) -> dict[Node, list[Node]]:
    """Each with the layers that it is there for: the one before it, or those that read it."""
    found = {}
    for product in calls_to(module, aten.mul.Tensor):
        if product.meta.get(marks.KEEP_FLOAT) != _ADDED:
            continue
        source = operand(product)
        if "after" in edits.edits_of(source):
            found[product] = [source if Layer.of(source) else operand(source)]
        elif all(map(Layer.of, product.users)):
            found[product] = list(product.users)
    return found


def undo_idle_multiplies(module: GraphModule) -> None:
    """Fold each multiply back whose layers have since left int8, so that it only costs time."""
    for product, served in added_multiplies(module).items():
        if any(map(scheme_of, served)) or any(map(runs_static, product.users)):
            continue
        source = operand(product)
        factors = evaluate(module, operand(product, 1)).flatten()
        if served[0] < product:
            rescale(module, ChannelGroup(len(factors), served), 1 / factors)
            edits.forget_multiply(source, "after")
            history.hand_over(product, source)
        else:
            readers = [Layer(node) for node in served]
            layout = {product: Layout(readers[0].channel_dim)}
            rescale(module, ChannelGroup(len(factors), [], readers, layout), factors)
            for reader in served:
                edits.forget_multiply(reader, "before")
        bypass(product, source)
    tidy(module)
    plan_again(module)


class _Rescaling(NamedTuple):
    scale: Tensor
    shift: Tensor | None
    gain: float  # in dB
    sqnr: float  # of the consumers, without it


class _Smoother:
    def __init__(self, module: GraphModule, statistics: ByTensor, is_forced: bool) -> None:
        self.module, self.statistics, self.is_forced = module, statistics, is_forced
        self.gains: list[Gain] = []
        self.is_planned = True

    def plan_multiplies(self) -> None:
        if not self.is_planned:
            plan_again(self.module)
        self.is_planned = True

    def seen(self, node: Node, dim: int) -> ChannelStatistics | None:
        found = self.statistics.get((node.name, dim))
        return found if found and (len(found.rows) >= _FEWEST_ROWS or self.is_forced) else None

    def is_worth(self, gain: float, least: float, group: ChannelGroup) -> bool:
        is_fixed = any(runs_static(layer.node) for layer in (*group.consumers, *group.producing_layers))
        return gain > (0 if self.is_forced else _STATIC_GAIN_DB if is_fixed else least)

    def fold(self, group: ChannelGroup) -> None:
        best = self.search(group, self.shifts(group))
        if best and self.is_worth(best.gain, _FOLD_GAIN_DB, group):
            self.apply(group, best.scale, best.shift)
            technique = "activation-aware equalization" if group.is_between_layers else "smoothing"
            self.gains.append(Gain(technique, group.name, best.gain))

    def apply(self, group: ChannelGroup, scale: Tensor, shift: Tensor | None = None) -> None:
        rescale(self.module, group, scale, shift)
        for tensor, (dim, repeat) in group.tensors.items():
            if found := self.statistics.get((tensor.name, dim)):
                moved = 0.0 if shift is None else shift
                self.statistics[tensor.name, dim] = found.rescaled(scale.repeat_interleave(repeat), moved)

    def multiply_input(self, source: Node, readers: list[Layer]) -> None:
        readers = [layer for layer in readers if scheme_of(layer.node) and not layer.shares_weight]
        readers = [layer for layer in readers if layer.channel_dim == readers[0].channel_dim]
        if not readers or not (readers[0].is_linear or _can_be_float(source)):
            return
        dim = readers[0].channel_dim
        group = ChannelGroup(example_shape(source)[dim], [], readers, {source: Layout(dim)})
        if (best := self.search(group, [None])) is None:
            return
        # Beside a conv, a float multiply costs about as much as the layer, so that layer must be in real need.
        is_needed = best.sqnr < (_CLEAN_DB if readers[0].is_linear else _POOR_CONV_DB) or self.is_forced
        if is_needed and self.is_worth(best.gain, _MULTIPLY_GAIN_DB, group):
            rescale(self.module, group, best.scale)
            scaled = self.multiply(min(layer.node for layer in readers), source, 1 / best.scale, dim)
            self.statistics[scaled.name, dim] = self.statistics[source.name, dim].rescaled(best.scale)
            for layer in readers:
                layer.node.update_arg(0, scaled)
                edits.record_factors(layer.node, "before", _along(1 / best.scale, source, dim))
            self.gains.append(Gain("smoothing with a multiply", group.name, best.gain))

    def multiply_output(self, layer: Layer) -> None:
        """A static layer has one output scale. Where float follows anyway, a multiply gives each channel its own."""
        last, scheme = fused_chain(layer.node)[-1], scheme_of(layer.node)
        found = self.seen(last, layer.channel_dim)
        if not found or not scheme or scheme.weights.axis is None or layer.shares_weight:
            return
        if calls(last, aten.hardtanh.default) or not _is_read_in_float(last):
            return

        options = [noise.output_noise(found, scheme, strength) for strength in (0.0, *_STRENGTHS)]
        variance = found.rows.var(0)
        # Loud channels hide the loss of quiet ones in the total, so each is also weighed against itself.
        weighings = (
            (torch.ones_like(variance), _STATIC_GAIN_DB),
            (torch.where(variance > 0, 1 / variance, 0), _WIPED_GAIN_DB),
        )
        for weighing, least in weighings:
            before, *others = (float(option @ weighing) for option in options)
            after, strength = min(zip(others, _STRENGTHS, strict=True))
            if decibels(before, after) > least and decibels(variance @ weighing, before) < _CLEAN_DB:
                self.scale_output(layer, last, noise.relative_magnitude(found.magnitude) ** strength)
                self.gains.append(
                    Gain("output smoothing with a multiply", layer_name(layer.node), decibels(before, after))
                )
                return

    def scale_output(self, layer: Layer, last: Node, scale: Tensor) -> None:
        rescale(self.module, ChannelGroup(len(scale), [layer.node]), scale)
        readers = list(last.users)
        restored = self.multiply(last.next, last, scale, layer.channel_dim, like=layer.node)
        for reader in readers:
            reader.replace_input_with(last, restored)
        edits.record_factors(last, "after", _along(scale, last, layer.channel_dim))
        history.hand_over(last, restored)
        history.withdraw(fused_chain(layer.node))

    def multiply(self, before: Node, source: Node, factors: Tensor, dim: int, like: Node | None = None) -> Node:
        emit = Builder(self.module, before)
        emit.keep_float(_ADDED)
        emit.add_for(SMOOTHING, like)
        product = emit(aten.mul.Tensor, source, emit.constant(_along(factors, source, dim)))
        product.meta[marks.OPERATOR], self.is_planned = aten.mul.Tensor, False
        return product

    def shifts(self, group: ChannelGroup) -> list[Tensor | None]:
        """No shift, and a norm's mean, if only movement lies between it and biases that can make up for it."""
        producer, *others = group.producers
        found = self.seen(group.consumers[0].input, group.consumers[0].channel_dim)
        is_padded = any(not layer.is_linear and _has_borders(layer) for layer in group.consumers)
        is_moved = all(
            layout.repeat == 1 and (tensor is producer or calls(tensor, *_MOVEMENT))
            for tensor, layout in group.tensors.items()
        )
        is_shifting_norm = not others and not group.is_between_layers and len(scaled_arguments(producer)) == 2
        return [None, found.rows.mean(0)] if found and is_shifting_norm and is_moved and not is_padded else [None]

    def search(self, group: ChannelGroup, shifts: Sequence[Tensor | None]) -> _Rescaling | None:
        consumers = [layer for layer in group.consumers if scheme_of(layer.node)]
        inputs = [self.seen(layer.input, layer.channel_dim) for layer in consumers]
        if not consumers or not all(inputs):
            return None
        model = noise.GroupNoise(self.module, group, consumers, self.statistics)
        options = [noise.Form(strength, shift) for shift in shifts for strength in (0.0, *_STRENGTHS)]
        if all(layer.is_linear and not runs_static(layer.node) for layer in consumers):
            # With a range for each token, a channel's rare peaks count for less than its usual size.
            options += [noise.Form(_BALANCED, shift, is_by_power=True) for shift in shifts]
        noises = [model.noise(option) for option in options]
        if any(marks.TIED_TABLE in layer.node.meta for layer in consumers):
            shares = [table_noise(self.module, consumers, model.scale_for(option)) for option in options]
            noises = [own + share * model.signal for own, share in zip(noises, shares, strict=True)]
        best = options[noises.index(min(noises))]
        gain, sqnr = decibels(noises[0], min(noises)), decibels(model.signal, noises[0])
        return _Rescaling(model.scale_for(best), best.shift, gain, sqnr)


def _along(factors: Tensor, tensor: Node, dim: int) -> Tensor:
    """Shaped to multiply that dimension of the tensor."""
    return factors.view([-1 if each == dim % rank(tensor) else 1 for each in range(rank(tensor))])


def _has_borders(layer: Layer) -> bool:
    padding = arguments(layer.node)["padding"]
    return layer.is_transposed or (padding != "valid" and any(padding))


def _can_be_float(node: Node) -> bool:
    """Rescaling comes too late for a tensor that is int8 already. A table can run in float instead."""
    return not runs_static(node) or (kind_of(node) is Kind.TABLE and len(node.users) == 1)


def _is_read_in_float(node: Node) -> bool:
    readers = list(filter(runs_static, node.users))
    while readers and kind_of(readers[-1]) is Kind.MOVEMENT:
        readers += filter(runs_static, readers.pop().users)
    return not readers
