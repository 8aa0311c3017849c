"""The rounding noise that a layer would add, measured on sampled activations.

Errors in different channels are taken as independent, so each noise is a vector of powers.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.decisions import scheme_of
from xnnquant.annotation.planning.planner import fused_chain, runs_static
from xnnquant.config.grids import simulate_dynamic
from xnnquant.config.schemes import Scheme
from xnnquant.engine.algorithms.structure.channels import ChannelGroup
from xnnquant.engine.calibration.statistics import ByTensor, ChannelStatistics
from xnnquant.graph.constants import evaluate
from xnnquant.graph.layers import Layer

# Both values are rules of thumb.
# A channel that was quiet in the sample may be louder later, so it is never amplified by more than this.
_QUIETEST = 1 / 8
# Clipping always errs the same way, so it adds up over neighbouring positions where rounding cancels.
_CLIPPING_WEIGHT = 8


def activation_error(statistics: ChannelStatistics, scheme: Scheme) -> Tensor:
    """The rounding error of each sampled value."""
    rows = statistics.rows
    if scheme.is_dynamic:
        return simulate_dynamic(rows) - rows
    return scheme.inputs.grid.simulate(rows, statistics.lows.min(), statistics.highs.max()) - rows


def activation_noise(
    statistics: ChannelStatistics, scheme: Scheme, scale: Tensor, shift: Tensor | float = 0.0
) -> Tensor:
    """For each channel, in its present units, if the tensor were quantized as (x - shift) / scale."""
    moved = statistics.rescaled(scale, shift)
    squares = activation_error(moved, scheme).square_()
    if not scheme.is_dynamic:
        squares = squares.where(moved.rows.abs() <= moved.magnitude.max(), squares * _CLIPPING_WEIGHT)
    return squares.mean(0) * scale.square()


def output_noise(statistics: ChannelStatistics, scheme: Scheme, strength: float) -> Tensor:
    """For each channel of a static layer's result, with its channels evened out by `strength`."""
    halves = (statistics.crossed(half) for half in (0, 1))
    noises = [activation_noise(half, scheme, relative_magnitude(half.magnitude) ** strength) for half in halves]
    return torch.stack(noises).mean(0)


def weight_noise(layer: Layer, weight: Tensor, scheme: Scheme, power: Tensor) -> Tensor:
    """For each output channel, given the power of each input channel."""
    error = layer.by_channel(scheme.weights.simulate(weight).sub_(weight).square_()).sum(3)
    return torch.bmm(error, power.view(layer.groups, -1, 1)).flatten()


def input_weights(layer: Layer, weight: Tensor) -> Tensor:
    """For each input channel, the factor by which its noise reaches the output."""
    return torch.linalg.vector_norm(layer.by_channel(weight), dim=(1, 3)).square().flatten()


def relative_magnitude(magnitude: Tensor) -> Tensor:
    """Magnitudes relative to a typical channel's. A dead channel counts as typical."""
    alive = magnitude[magnitude > 0]
    if not len(alive):
        return torch.ones_like(magnitude)
    return torch.where(magnitude > 0, magnitude / alive.median(), 1.0).clamp(min=_QUIETEST)


class Form(NamedTuple):
    """One way to choose a group's factors."""

    strength: float  # how much of the activations' imbalance moves into the weights
    shift: Tensor | None
    is_by_power: bool = False  # by each channel's root mean square, and not by its extremes


class _Rounded(NamedTuple):
    """A tensor of a group that is rounded to int8."""

    whole: ChannelStatistics
    halves: list[ChannelStatistics]  # each crossed with the other
    scheme: Scheme
    reach: Tensor  # for each channel, the factor by which its noise reaches the consumers' outputs

    @staticmethod
    def of(found: ChannelStatistics, scheme: Scheme, reach: Tensor) -> "_Rounded":
        return _Rounded(found, [found.crossed(0), found.crossed(1)], scheme, reach)


class GroupNoise:
    """The noise in a group's consumers' outputs, as a function of the channel scales."""

    _MOST_OUTPUTS = 1024  # a linear's rows are alike enough for a sample to stand for them

    def __init__(self, module: GraphModule, group: ChannelGroup, consumers: list[Layer], statistics: ByTensor) -> None:
        self.group = group
        self.consumers: list[tuple[Layer, Tensor, float, ChannelStatistics]] = []
        self.producers: list[tuple[Layer, Tensor, Scheme, Tensor]] = []  # those with per-tensor weights
        self.reach = torch.zeros(group.channels)
        self.signal, columns = 0.0, []
        inputs: dict[tuple[Node, int, Scheme], _Rounded] = {}  # layers that round one tensor alike share its noise
        for layer in consumers:
            found = statistics[layer.input.name, layer.channel_dim]
            weight = evaluate(module, layer.weight)
            reach = input_weights(layer, weight)
            self.reach += self.per_channel(reach).sum(1)
            self.signal += float(reach @ found.rows.var(0, correction=0))
            largest = layer.by_channel(weight).amax((1, 3)).maximum(-layer.by_channel(weight).amin((1, 3)))
            columns.append(self.per_channel(largest.flatten()).amax(1))
            sample = weight[:: -(-len(weight) // self._MOST_OUTPUTS)] if layer.is_linear else weight
            self.consumers.append((layer, sample, len(weight) / len(sample), found))
            key = layer.input, layer.channel_dim, _scheme(layer)
            if key not in inputs:
                inputs[key] = _Rounded.of(found, _scheme(layer), torch.zeros_like(reach))
            inputs[key].reach.add_(reach)
        self.columns = torch.stack(columns).amax(0)
        self.rounded = list(inputs.values())
        for layer in group.producing_layers:
            scheme, last = scheme_of(layer.node), fused_chain(layer.node)[-1]
            made, fed = (statistics.get((tensor.name, layer.channel_dim)) for tensor in (last, layer.input))
            if made and scheme and runs_static(layer.node) and all(last is not other.input for other in consumers):
                self.rounded.append(_Rounded.of(made, scheme, self.reach))  # such as a branch of a residual sum
            if scheme and scheme.weights.axis is None and fed:
                self.producers.append((layer, evaluate(module, layer.weight), scheme, fed.power))

    def per_channel(self, vector: Tensor) -> Tensor:
        return vector.view(self.group.channels, -1)

    def scale_for(self, form: Form, half: int | None = None) -> Tensor:
        """From one half of the sample, or from all of it."""
        if not form.strength:
            return torch.ones(self.group.channels)
        centre = 0.0 if form.shift is None else form.shift
        if form.is_by_power:  # a crossed half has the other's rows
            seen = [each.whole if half is None else each.halves[1 - half] for each in self.rounded]
            magnitudes = [(found.rows - centre).square_().mean(0).sqrt() for found in seen]
            columns = self.reach.sqrt()
        else:
            seen = [each.whole if half is None else each.halves[half] for each in self.rounded]
            magnitudes = [(found.high - centre).maximum(centre - found.low) for found in seen]
            columns = self.columns
        magnitude = torch.stack([self.per_channel(each).amax(1) for each in magnitudes]).amax(0)
        return relative_magnitude(magnitude) ** form.strength / relative_magnitude(columns) ** (1 - form.strength)

    def noise(self, form: Form) -> float:
        """Scales that fit a sample closely clip what comes later, so each half is judged by the other's."""
        shift = form.shift
        total, moved = torch.zeros(()), 0.0 if shift is None else shift
        for half in (0, 1):
            scale = self.scale_for(form, half)
            for each in self.rounded:
                factors = scale.repeat_interleave(len(each.reach) // len(scale))
                total += activation_noise(each.halves[half], each.scheme, factors, moved) @ each.reach / 2
        scale = self.scale_for(form)
        for layer, weight, share, found in self.consumers:
            factors = self.group.spread(layer, scale)
            scaled = layer.scaled(weight, inputs=factors)
            power = found.power if shift is None else (found.rows - shift).square_().mean(0)
            total += share * weight_noise(layer, scaled, _scheme(layer), power / factors.square()).sum()
        for layer, weight, scheme, power in self.producers:
            lost = weight_noise(layer, layer.scaled(weight, outputs=1 / scale), scheme, power)
            total += (lost * scale.square()) @ self.reach
        return float(total)


def _scheme(layer: Layer) -> Any:
    return scheme_of(layer.node)
