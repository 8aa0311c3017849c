"""Better integers than the nearest: a search for clipping, then error compensation as in GPTQ (Frantar et al. 2023).

The scales are fixed first, in the form that the program stores, so the result lies on the deployed grid.
"""

import math
import zlib

import torch
from torch import Tensor
from torch.fx import GraphModule

from xnnquant.config.recovery import Recovery
from xnnquant.graph import marks
from xnnquant.graph.layers import LINEAR
from xnnquant.observers.grids import WeightGrid
from xnnquant.recovery.gains import Gain, decibels
from xnnquant.recovery.moments import InputMoments
from xnnquant.recovery.quantized_layers import QuantizedLayer, quantized_layers
from xnnquant.recovery.technique import Moments, RoundingCache, Statistics

_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.72, 0.64, 0.55)
_BLOCK = 128
_WIDEST_CHEAP, _AMPLE_ROWS_PER_INPUT = 2048, 4
_WIDEST_PATCH = 2304  # compensation takes time cubic in the width, and a wider conv has few positions to learn from


def wants(module: GraphModule, recovery: Recovery) -> list[Moments]:
    requests = []
    for each in quantized_layers(module):
        if each.layer and _is_wanted(each, recovery):
            is_affordable = each.layer.is_linear or math.prod(each.sizes[1:]) <= _WIDEST_PATCH
            requests.append(Moments(each.node, with_gram=is_affordable and not each.fake_quant.is_shared))
    return requests


def apply(module: GraphModule, statistics: Statistics, recovery: Recovery) -> list[Gain]:
    gains = []
    for each in quantized_layers(module):
        moments = statistics.moments.get(each.node)
        if _is_wanted(each, recovery, float(moments.gram_count) if moments else 0):
            gains += _choose_integers(each, None if each.fake_quant.is_shared else moments, statistics.rounded)
    return gains


def _is_wanted(quantized: QuantizedLayer, recovery: Recovery, rows: float = math.inf) -> bool:
    """Per-channel 8-bit weights gain little, so they get it only where it is cheap and the data is ample."""
    grid, width = quantized.fake_quant.grid, quantized.sizes[1]
    is_coarse = grid.qmax < 127 or grid.axis is None
    is_cheap = quantized.node.target == LINEAR and width <= _WIDEST_CHEAP and rows >= _AMPLE_ROWS_PER_INPUT * width
    wanted = is_coarse or is_cheap if recovery.optimize_rounding is None else recovery.optimize_rounding
    return wanted and quantized.fake_quant.observer is None and not grid.power_of_two


def _choose_integers(quantized: QuantizedLayer, moments: InputMoments | None, cache: RoundingCache) -> list[Gain]:
    weight, layer, grid = quantized.weight, quantized.layer, quantized.fake_quant.grid
    gram = moments.gram if moments else None
    importance = layer.scaled(torch.ones_like(weight), inputs=moments.power) if layer and moments else None
    key = (
        quantized.node.meta.get(marks.SHARED_WEIGHT, quantized.name),
        grid,
        zlib.crc32(weight.contiguous().numpy().data),
    )
    if key not in cache:
        scale = search_clipping(weight, grid, importance)
        if moments and gram is not None:
            cache[key] = compensate(weight, grid, scale, gram, float(moments.gram_count)), scale
        else:
            cache[key] = grid.quantize(weight, scale), scale

    def noise(rounded: Tensor) -> float:
        error = rounded - weight
        if gram is not None:
            error = error.reshape(len(gram), -1, gram.shape[1])
            error = error[:, :: -(-error.shape[1] // 512)]
            return float(((error @ gram) * error).sum())
        return float((error.square_() if importance is None else error.square_() * importance).sum())

    gain = decibels(noise(grid.simulate(weight)), noise(grid.dequantize(*cache[key])))
    if not gain > 0:
        return []
    quantized.fake_quant.chosen = cache[key]
    return [Gain("clipping search" if gram is None else "error-compensating rounding", quantized.name, gain)]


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


def compensate(weight: Tensor, grid: WeightGrid, scale: Tensor, gram: Tensor, rows_seen: float) -> Tensor:
    """Round one input column at a time, and push its error onto the columns that its input predicts.

    `gram` is [groups, width, width], with a matrix for each group of a conv.
    """
    groups, width, _ = gram.shape
    order = gram.diagonal(0, 1, 2).sum(0).argsort(descending=True, stable=True)
    hessian = gram[:, order][:, :, order].double()
    diagonal = hessian.diagonal(0, 1, 2)
    floor = 0.01 * diagonal.median(1, keepdim=True).values + 1e-8 * diagonal.amax(1, keepdim=True) + 1e-30
    # With few rows for its width the Gram matrix is mostly chance, so lean further towards plain rounding.
    diagonal.mul_(1 + min(1.0, width / rows_seen / 4)).add_(floor)
    factor, failed = torch.linalg.cholesky_ex(hessian.flip(1, 2))
    if failed.any():
        return grid.quantize(weight, scale)
    # The upper Cholesky factor of the inverse, without forming the inverse.
    spread = torch.linalg.solve_triangular(factor.flip(1, 2).float(), torch.eye(width), upper=True).mT
    steps = grid.unblock(scale[:, None].expand_as(grid.blocks(weight)), weight)
    columns, steps = (tensor.reshape(groups, -1, width).mT[:, order].contiguous() for tensor in (weight, steps))
    integers = torch.empty_like(columns)
    for start in range(0, width, _BLOCK):
        stop = min(start + _BLOCK, width)
        errors = torch.empty_like(columns[:, start:stop])
        for done, index in enumerate(range(start, stop)):
            here = slice(index, index + 1)
            column = torch.baddbmm(columns[:, here], spread[:, here, start:index], errors[:, :done], alpha=-1)
            integers[:, here] = (column / steps[:, here]).round_().clamp_(grid.qmin, grid.qmax)
            column.addcmul_(integers[:, here], steps[:, here], value=-1)
            errors[:, done : done + 1] = column.div_(spread[:, here, here])
        columns[:, stop:].baddbmm_(spread[:, stop:, start:stop], errors, alpha=-1)
    return integers[:, order.argsort()].mT.reshape(weight.shape).contiguous().to(torch.int8)
