"""Cancel the mean error of weight rounding: E[(Q(W) - W) x] = (Q(W) - W) E[x], which the bias can take back.

Where it is known, the mean error that the layer inherits from those before it goes too. Not before a ReLU: there most
of that mean may come from the values that it cuts off, and correcting it moves the others the wrong way.

A dynamic layer's error shrinks with its input, and a correction does not. So such a layer is corrected only if its
input keeps its size when the model's data is faint, as it does behind a norm.
"""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.observers.fake_quant import fake_quant_at
from xnnquant.annotation.rewrites.activations import clamp_bounds
from xnnquant.engine.algorithms.structure.channels import add_to_bias
from xnnquant.engine.calibration.blockwise import LayerInput
from xnnquant.engine.calibration.gains import Gain
from xnnquant.engine.calibration.moments import InputMoments
from xnnquant.engine.calibration.simulation import rounding_of
from xnnquant.graph.closeness import decibels
from xnnquant.graph.layers import Layer
from xnnquant.graph.nodes import aten, calls, sole_user

_LEAST_GAIN_DB = 0.1  # a rule of thumb: about 2% of the noise
# In power. Behind a norm the ratio is up to 1. The margin of two is a rule of thumb, as few samples make it uncertain.
_MOST_MEAN_OVER_FAINT = 2.0


def apply(known: LayerInput, when_faint: InputMoments | None, *, is_forced: bool) -> list[Gain]:
    """`when_faint` is what a dynamic layer reads when the model gets faint copies of the samples."""
    quantized, moments, inherited = known.layer, known.moments, known.inherited
    if not (layer := quantized.layer) or not moments:
        return []
    if not is_forced and when_faint and _may_outweigh_input(moments.mean, when_faint):
        return []
    error = rounding_of(quantized.fake_quant)(quantized.weight).sub_(quantized.weight).to(moments.total.device)
    unseen = inherited.held_out_errors(error).transpose(0, 1).flatten(1) if inherited else torch.zeros(0)
    drift, scatter = _drift_and_scatter(layer, error, moments)
    if inherited and not _is_rectified(quantized.module, layer.node):
        drift = drift - inherited.mean
    removed = float(drift.square().sum())
    gain, is_real = decibels(scatter + removed, scatter), removed > 2 * scatter / moments.count
    if len(unseen):
        gain = decibels(unseen.square().sum(), (unseen - drift).square().sum())
    # Beside all the noise in held-out rows, even a harmful drift looks small. But a new bias costs bytes.
    least = 0.0 if len(unseen) and layer.bias else _LEAST_GAIN_DB
    if not (is_forced or (is_real and moments.count >= 8 and gain > least)):
        return []
    add_to_bias(quantized.module, layer, -drift.to(quantized.weight.device))
    return [Gain("bias correction", quantized.name, gain)]


def _may_outweigh_input(mean: Tensor, when_faint: InputMoments) -> bool:
    if not when_faint.is_usable:
        return False
    return bool(mean.square().sum() > _MOST_MEAN_OVER_FAINT * when_faint.power.sum())


def _is_rectified(module: GraphModule, node: Node) -> bool:
    while (reader := sole_user(node)) and (calls(reader, aten.add.Tensor) or fake_quant_at(module, reader)):
        node = reader
    return reader is not None and clamp_bounds(reader) is not None


def _drift_and_scatter(layer: Layer, error: Tensor, moments: InputMoments) -> tuple[Tensor, float]:
    """The mean error of each output channel, and the power of the error around those means."""
    extent = moments.extent
    typical = moments.mean.view(1, -1, *[1] * len(extent)).expand(1, -1, *extent)  # shows what padding does
    drift = layer.apply(typical, error)[0].reshape(layer.out_channels, -1).mean(1)
    variance = (moments.power - moments.mean.square()).clamp(min=0)
    return drift, float(torch.bmm(layer.by_channel(error.square_()).sum(3), variance.view(layer.groups, -1, 1)).sum())
