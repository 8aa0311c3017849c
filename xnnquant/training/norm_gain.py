"""Fake-quantize a weight as it will be deployed, while its batch norm goes on training.

The deployed weight is Q(g W), with the norm's gain g folded in. Training uses Q(g W) / g and leaves
the norm in place, so the norm sees its usual input and the gradients are the float model's.
"""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.graph.editing import Builder, bypass
from xnnquant.graph.layers import Layer
from xnnquant.graph.nodes import aten, calls_to, operand, value
from xnnquant.observers.points import WeightPoint
from xnnquant.rewrites.affine import per_weight_element
from xnnquant.rewrites.batch_norm import gain_of


def without_gain(rounded: Tensor, weight: Tensor, gain: Tensor) -> Tensor:
    # A zero gain, as in a zero-initialized residual branch, must not cut the channel off from its gradient.
    is_alive = gain.abs() > 1e-8
    return torch.where(is_alive, rounded / torch.where(is_alive, gain, 1.0), weight)


def _gain_cancels(point: WeightPoint) -> bool:
    """A symmetric scale for each channel grows with the channel, so Q(g W) / g is just Q(W)."""
    grid = point.grid
    return grid.axis is not None and grid.qmin == -grid.qmax and not grid.power_of_two and point.observer is None


def weight_edge(module: GraphModule, layer: Layer, point: WeightPoint) -> tuple[Node, Node]:
    """The edge on which `point` sees the layer's weight as it will be deployed."""
    norm = layer.norm
    if norm is None or _gain_cancels(point):
        return layer.weight, layer.node
    norm.prepend(layer.node)  # after the norm's own tensors are read
    emit = Builder(module, layer.node)
    gain = per_weight_element(emit, layer, emit(aten.detach.default, gain_of(emit, norm)))
    scaled = emit(aten.mul.Tensor, layer.weight, gain)
    restored = emit.untraced(value(scaled), without_gain, scaled, layer.weight, gain)
    layer.node.update_arg(1, restored)
    return scaled, restored


def remove_gains(module: GraphModule) -> None:
    """Undo `weight_edge`, leaving each point directly between its weight and its layer."""
    for restored in calls_to(module, without_gain):
        point = operand(restored)
        point.update_arg(0, restored.args[1])
        bypass(restored, point)
