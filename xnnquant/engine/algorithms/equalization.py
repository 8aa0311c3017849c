"""Cross-layer equalization (Nagel et al. 2019, section 4.1).

Channel c leaves its producers with weight range r1 and enters its consumers with range r2. Dividing
it by sqrt(r1 / r2) makes both sqrt(r1 r2). A layer has two sides, so this repeats until it settles.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.decisions import scheme_of
from xnnquant.annotation.planning.rows import layer_name
from xnnquant.engine.algorithms.structure.channels import ChannelGroup, find_groups, rescale
from xnnquant.engine.calibration.gains import Gain
from xnnquant.errors import ConfigError, closest
from xnnquant.graph.closeness import decibels
from xnnquant.graph.constants import evaluate
from xnnquant.graph.layers import Layer, layers
from xnnquant.graph.nodes import arguments

# These are rules of thumb.
_DEAD = 1e-6  # a channel this far below the largest is left as it is
_THRESHOLD = 1e-2  # finer changes vanish in the rounding, where a step is 1/127 of the range
_MOST_ROUNDS = 2000
_WORTHWHILE_DB = 6  # a whole bit: without data, only a clear imbalance justifies moving per-channel layers


def apply(module: GraphModule, *, is_forced: bool) -> list[Gain]:
    """The weights alone decide."""
    return equalize_groups(module, (equalizable_groups if is_forced else _groups_in_need)(module), _THRESHOLD)


def equalizable_groups(module: GraphModule) -> list[ChannelGroup]:
    return [group for group in find_groups(module) if group.is_between_layers and not group.obstacle]


def _magnitudes(module: GraphModule, layer: Layer) -> Tensor:
    """The largest weight between each output and each input, as deployed: [groups, outputs, inputs]."""
    weight = evaluate(module, layer.weight)
    if layer.norm:
        given = arguments(layer.norm)
        factor = (evaluate(module, given["running_var"]) + given["eps"]).rsqrt()
        weight = layer.scaled(weight, outputs=factor * (evaluate(module, given["weight"]) if given["weight"] else 1))
    return layer.by_channel(weight).abs().amax(3)


def _ranges(group: ChannelGroup, magnitudes: dict[Node, Tensor]) -> tuple[Tensor, Tensor]:
    leaving = [magnitudes[layer.node].amax(2).flatten() for layer in group.producing_layers]
    entering = [magnitudes[layer.node].amax(1).reshape(group.channels, -1).amax(1) for layer in group.consumers]
    return torch.stack(leaving).amax(0), torch.stack(entering).amax(0)


def _is_alive(leaving: Tensor, entering: Tensor) -> Tensor:
    return (leaving > _DEAD * leaving.max()) & (entering > _DEAD * entering.max())


def _all_magnitudes(module: GraphModule, groups: Sequence[ChannelGroup]) -> dict[Node, Tensor]:
    members = {layer for group in groups for layer in (*group.producing_layers, *group.consumers)}
    return {layer.node: _magnitudes(module, layer) for layer in members}


@torch.no_grad()
def equalize_groups(module: GraphModule, groups: Sequence[ChannelGroup], threshold: float) -> list[Gain]:
    magnitudes = _all_magnitudes(module, groups)
    before = [_ranges(group, magnitudes) for group in groups]
    alive = [_is_alive(*ranges) for ranges in before]
    totals = [torch.ones_like(leaving) for leaving, _ in before]
    for _ in range(_MOST_ROUNDS):
        change = 0.0
        for group, total, is_alive in zip(groups, totals, alive, strict=True):
            leaving, entering = _ranges(group, magnitudes)
            scale = torch.where(is_alive, (leaving / entering).sqrt(), 1.0)
            for layer in group.producing_layers:
                magnitudes[layer.node] /= scale.view(layer.groups, -1, 1)
            for layer in group.consumers:
                magnitudes[layer.node] *= group.spread(layer, scale).view(layer.groups, 1, -1)
            total *= scale
            change = max(change, float((scale - 1).abs().max()))
        if change < threshold:
            break
    for group, total in zip(groups, totals, strict=True):
        rescale(module, group, total)
    return [
        Gain("equalization", group.name, decibels(_imbalance(*ranges), _imbalance(*_ranges(group, magnitudes))))
        for group, ranges in zip(groups, before, strict=True)
    ]


def _imbalance(leaving: Tensor, entering: Tensor) -> float:
    """In proportion to the noise that one scale for all channels, on either side, sends through the other."""
    return float(leaving.max() ** 2 * entering.square().sum() + entering.max() ** 2 * leaving.square().sum())


def _groups_in_need(module: GraphModule) -> list[ChannelGroup]:
    """Those with per-tensor weights, and those whose weights alone show that channels will be lost."""
    chosen = []
    for group in equalizable_groups(module):
        schemes = list(filter(None, (scheme_of(layer.node) for layer in (*group.producing_layers, *group.consumers))))
        leaving, entering = _ranges(group, _all_magnitudes(module, [group]))
        even = (leaving * entering).sqrt()
        is_uneven = decibels(_imbalance(leaving, entering), _imbalance(even, even)) > _WORTHWHILE_DB
        if schemes and (is_uneven or any(scheme.weights.axis is None for scheme in schemes)):
            chosen.append(group)
    return chosen


def named_groups(module: GraphModule, pairs: Sequence[tuple[str, str]]) -> list[ChannelGroup]:
    by_name = {layer_name(layer.node): layer for layer in layers(module)}
    by_consumer = {layer: group for group in find_groups(module) for layer in group.consumers}
    chosen: dict[int, ChannelGroup] = {}
    for pair in pairs:
        if isinstance(pair, str) or len(pair) != 2:
            raise ConfigError(f"{pair!r} is not a pair. Pass pairs=[('conv1', 'conv2'), ...].")
        for name in pair:
            if name not in by_name:
                raise ConfigError(
                    f"No conv or linear is named {name!r}. The closest are {closest(str(name), by_name)}."
                )
        first, second = (by_name[name] for name in pair)
        group = by_consumer.get(second)
        if reason := _refusal(first, second, group):
            raise ConfigError(f"Cannot equalize {pair[0]!r} with {pair[1]!r}: {reason}. Leave this pair out.")
        chosen[id(group)] = group  # type: ignore[assignment]
    return list(chosen.values())


def _refusal(first: Layer, second: Layer, group: ChannelGroup | None) -> str | None:
    inputs = second.input.meta["val"].shape[second.channel_dim]
    if inputs % first.out_channels:
        return f"the first has {first.out_channels} output channels, and the second {inputs} input channels"
    if group and group.obstacle:
        return group.obstacle
    if group is None or first not in group.producing_layers or not group.is_between_layers:
        return "the first does not feed the second directly"
    return None
