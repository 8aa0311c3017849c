"""Better integers than the nearest: a search for clipping, and then error compensation.

Where a layer inherits an error from those before it, its weights first move to cancel what its inputs predict of that.
The scales are fixed before the integers, in the form that the program stores, so the result lies on the deployed grid.
"""

import functools
import math
import zlib

import torch
from torch import Tensor
from torch.fx import GraphModule

from xnnquant.algorithms.compensation import Compensation
from xnnquant.algorithms.technique import Inherited, Moments, Statistics
from xnnquant.calibration.gains import Gain, decibels
from xnnquant.calibration.moments import InputMoments
from xnnquant.calibration.quantized_layers import QuantizedLayer, quantized_layers
from xnnquant.config.recovery import Recovery
from xnnquant.graph import marks
from xnnquant.observers.grids import WeightGrid

_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.72, 0.64, 0.55, 0.45)
_MOST_AT_ONCE = 1 << 23  # weights; the work takes several times their memory
_WIDEST_CHEAP, _WIDEST_CHEAP_PATCH, _AMPLE_ROWS_PER_INPUT = 2048, 400, 4
_STEM_CHANNELS = 4
_WIDEST_PATCH = 2304  # compensation takes time cubic in the width, and a wider conv has few positions to learn from


def wants(module: GraphModule, recovery: Recovery) -> list[Moments]:
    requests, layers = [], quantized_layers(module)
    # In a network without depthwise layers, each 8-bit conv can gain on its own result while the output loses. A stem
    # is the exception: neighbouring pixels are so alike that they make up for most of each other's error.
    is_depthwise = any(each.layer and each.layer.groups > 1 and each.sizes[1] == 1 for each in layers)
    for each in layers:
        may_gain = each.layer and (each.layer.is_linear or is_depthwise or each.sizes[1] <= _STEM_CHANNELS)
        if each.layer and _is_wanted(each, recovery, math.inf if may_gain else 0):
            is_affordable = each.layer.is_linear or math.prod(each.sizes[1:]) <= _WIDEST_PATCH
            requests.append(Moments(each.node, with_gram=is_affordable and not each.fake_quant.is_shared))
    return requests


def apply(module: GraphModule, statistics: Statistics, recovery: Recovery) -> list[Gain]:
    @functools.lru_cache(maxsize=1)
    def compensation_for(moments: InputMoments) -> Compensation | None:
        found = None if moments.gram is None else Compensation(moments.gram, float(moments.gram_count))
        return found if found and found.is_usable else None

    gains = []
    for each in statistics.layers:
        moments = statistics.moments.get(each.node)
        if not _is_wanted(each, recovery, float(moments.gram_count) if moments else 0):
            continue
        inherited = statistics.inherited.get(each.node)
        if each.fake_quant.is_shared:
            moments = inherited = None
        weight, grid = each.weight, each.fake_quant.grid
        key = each.node.meta.get(marks.SHARED_WEIGHT, each.name), grid, zlib.crc32(weight.contiguous().numpy().data)
        found = statistics.rounded.get(key)
        if found is None:
            found = _choose_integers(each, moments, compensation_for(moments) if moments else None, inherited)
        if inherited is None:  # or it depends on the other layers
            statistics.rounded[key] = found
        if (gain := found[2]) > 0:
            each.fake_quant.chosen = found[:2]
            has_gram = moments is not None and moments.gram is not None
            gains.append(Gain("error-compensating rounding" if has_gram else "clipping search", each.name, gain))
    return gains


def _is_wanted(quantized: QuantizedLayer, recovery: Recovery, rows: float) -> bool:
    """Per-channel 8-bit weights gain little, so they get it only where it is cheap and the data is ample."""
    grid, width, layer = quantized.fake_quant.grid, math.prod(quantized.sizes[1:]), quantized.layer
    is_coarse = grid.qmax < 127 or grid.axis is None
    widest = 0 if layer is None or layer.is_transposed else _WIDEST_CHEAP if layer.is_linear else _WIDEST_CHEAP_PATCH
    is_cheap = width <= widest and rows >= _AMPLE_ROWS_PER_INPUT * width
    wanted = is_coarse or is_cheap if recovery.optimize_rounding is None else recovery.optimize_rounding
    return wanted and quantized.fake_quant.observer is None and not grid.power_of_two


def _choose_integers(
    quantized: QuantizedLayer,
    moments: InputMoments | None,
    compensation: Compensation | None,
    inherited: Inherited | None,
) -> tuple[Tensor, Tensor, float]:
    """Integers and scales, and the decibels that they gain over plain rounding: on held-out rows, if there are any."""
    whole, layer, grid = quantized.weight, quantized.layer, quantized.fake_quant.grid
    has_free_rows = grid.axis == 0 and (layer is None or layer.is_linear)
    count = max(_MOST_AT_ONCE // whole[0].numel(), 1) if has_free_rows else len(whole)
    integers, scales, noises = [], [], torch.zeros(2, dtype=torch.float64)
    for start in range(0, len(whole), count):
        weight, outputs = whole[start : start + count], slice(start, start + count)
        importance = layer.scaled(torch.ones_like(weight), inputs=moments.power) if layer and moments else None
        wanted = weight + _cure(compensation, inherited, outputs, weight) if compensation and inherited else weight
        scales.append(search_clipping(wanted, grid, importance))
        integers.append(
            compensation.round(wanted, grid, scales[-1]) if compensation else grid.quantize(wanted, scales[-1])
        )
        for index, rounded in enumerate((grid.simulate(weight), grid.dequantize(integers[-1], scales[-1]))):
            error = rounded.sub_(weight)
            if inherited and inherited.held_out_patches.numel():
                noises[index] += inherited.held_out_errors(error, outputs).square().sum()
            elif moments and moments.gram is not None:
                noises[index] += _fitted_noise(error, moments.gram)
            else:
                noises[index] += (error.square_() if importance is None else error.square_() * importance).sum()
    return torch.cat(integers), torch.cat(scales), decibels(*noises)


def _cure(compensation: Compensation, inherited: Inherited, outputs: slice, weight: Tensor) -> Tensor | float:
    """The change of the weights that cancels the inherited error, as far as held-out rows bear it out."""
    if inherited.cross is None or not inherited.held_out_patches.numel():
        return 0.0
    change = compensation.least_squares(inherited.cross[..., outputs])
    effect = inherited.held_out_patches @ change.mT
    share = (effect * inherited.held_out_lack[..., outputs]).sum() / effect.square().sum()
    return change.reshape(weight.shape) * share.nan_to_num(0).clamp(0, 1)


def _fitted_noise(error: Tensor, gram: Tensor) -> Tensor:
    error = error.reshape(len(gram), -1, gram.shape[1])
    error = error[:, :: -(-error.shape[1] // 512)]
    return ((error @ gram) * error).sum()


def search_clipping(weight: Tensor, grid: WeightGrid, importance: Tensor | None = None) -> Tensor:
    """For each block, the scale with the least squared error. `importance` weighs each element."""
    blocks, covering = grid.blocks(weight), grid.covering_scale(weight)
    weighing = None if importance is None else grid.blocks(importance)
    best, least = covering, torch.full_like(covering, torch.inf)
    for shrink in _SHRINKS:
        scale = grid.deployable(covering * shrink)
        errors = (
            (blocks / scale[:, None]).round_().clamp_(grid.qmin, grid.qmax).mul_(scale[:, None]).sub_(blocks).square_()
        )
        error = (errors if weighing is None else errors.mul_(weighing)).sum(1)
        best, least = torch.where(error < least, scale, best), least.minimum(error)
    return torch.where(least.isfinite(), best, grid.deployable(covering))
