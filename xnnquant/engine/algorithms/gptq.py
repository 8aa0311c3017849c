"""GPTQ (Frantar et al. 2023): round a weight one input column at a time, and make up for each error in the rest.

With the inputs' Gram matrix H = L L^T, the output's error is |L^T (w - q)|^2. L is triangular, so going from the last
column to the first, each choice of an integer settles one term of that sum.

Where a layer inherits an error from those before it, its weights first move to cancel what its inputs predict of that.
The scales are fixed before the integers, in the form that the program stores, so the result lies on the deployed grid.

Both steps put their error where the samples have no signal, such as the colours of grey pictures. A cautious fit adds
the mean of H's diagonal to that diagonal, as if half of the app's data were inputs that are unrelated and equally loud.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from xnnquant.config.grids import WeightGrid
from xnnquant.engine.calibration.blockwise import Inherited, LayerInput
from xnnquant.engine.calibration.gains import Gain
from xnnquant.engine.calibration.moments import InputMoments
from xnnquant.engine.calibration.quantized_layers import QuantizedLayer
from xnnquant.graph import products, scratch
from xnnquant.graph.closeness import decibels

_BLOCK = 128  # columns, as in the authors' code; it changes the time, and not the result
_MOST_AT_ONCE = 1 << 23  # weights; the work takes several times their memory
_DAMPING = 0.01  # of the diagonal's median; the authors' code adds this share of its mean
# These bound the time, which is cubic in the width. In RegNetY-200MF, patches of up to 150 gave 0.05 dB less, and
# asking for only one row for each input gave no more.
_WIDEST_CHEAP = 2048
_WIDEST_CHEAP_PATCH = 400
_WIDEST_PATCH = 2304  # 3 x 3 taps of 256 channels; a wider conv has few positions to learn from
_AMPLE_ROWS_PER_INPUT = 4
_AMPLE_ROWS = _WIDEST_CHEAP  # short texts give no more, and a wide linear gains already with one row for each input
# Of the typical input's: one that was silent in calibration may not stay so. Without this floor, RegNetY-200MF and
# EfficientNet-Lite0 lose 0.2 and 0.3 dB.
_LEAST_IMPORTANCE = 0.05


class _Compensation:
    """For the layers that read one input. `gram` is [groups, width, width], with a matrix for each group of a conv."""

    def __init__(self, gram: Tensor, rows_seen: float, *, is_cautious: bool = False) -> None:
        self.order = gram.diagonal(0, 1, 2).sum(0).argsort(stable=True)  # the loudest inputs are rounded first
        damped = gram[:, self.order[:, None], self.order]
        diagonal = damped.diagonal(0, 1, 2)
        floor = _DAMPING * diagonal.median(1, keepdim=True).values + 1e-6 * diagonal.amax(1, keepdim=True) + 1e-30
        if is_cautious:
            floor += diagonal.mean(1, keepdim=True)
        # With few rows for its width the Gram matrix is mostly chance, so lean further towards plain rounding.
        diagonal.mul_(1.001 + min(1.0, len(self.order) / rows_seen / 4)).add_(floor)
        self.factor, failed = torch.linalg.cholesky_ex(damped)
        self.is_usable = not failed.any()

    def least_squares(self, cross: Tensor) -> Tensor:
        """The weights, as [groups, outputs, width], that best predict what has these products with the inputs."""
        return torch.cholesky_solve(cross[:, self.order], self.factor)[:, self.order.argsort()].mT

    def round(self, weight: Tensor, grid: WeightGrid, scale: Tensor) -> Tensor:
        groups, width, _ = self.factor.shape
        steps = grid.unblock(scale[:, None].expand_as(grid.blocks(weight)), weight)
        wanted, steps = (each.reshape(groups, -1, width).mT[:, self.order].contiguous() for each in (weight, steps))
        errors, integers = torch.empty_like(wanted), torch.empty_like(wanted, dtype=torch.int8)
        for stop in range(width, 0, -_BLOCK):
            start = max(stop - _BLOCK, 0)
            shares = self.factor[:, start:, start:stop].mT / self.factor.diagonal(0, 1, 2)[:, start:stop, None]
            block = wanted[:, start:stop] + products.matmul(shares[:, :, stop - start :], errors[:, stop:])
            for index in reversed(range(start, stop)):
                here, row = slice(index, index + 1), slice(index - start, index - start + 1)
                column = torch.baddbmm(
                    block[:, row], shares[:, row, row.stop : stop - start], errors[:, index + 1 : stop]
                )
                integers[:, here] = column.div_(steps[:, here]).round_().clamp_(grid.qmin, grid.qmax)
                torch.addcmul(wanted[:, here], column, steps[:, here], value=-1, out=errors[:, here])
        return integers[:, self.order.argsort()].mT.reshape(weight.shape).contiguous()


def remaining_noise(gram: Tensor, rows_seen: float) -> float:
    """What an error of power 1 in every weight of a row adds to its result, once GPTQ has made up for what it can."""
    compensation = _Compensation(gram, rows_seen)
    left = compensation.factor.diagonal(0, 1, 2).square() if compensation.is_usable else gram.diagonal(0, 1, 2)
    return float(left.sum())


def is_wanted(quantized: QuantizedLayer, switch: bool | None, rows: float = math.inf) -> bool:
    """Per-channel 8-bit weights gain little, so they get it only where it is cheap and the data is ample."""
    grid, width, layer = quantized.fake_quant.grid, math.prod(quantized.sizes[1:]), quantized.layer
    is_coarse = grid.qmax < 127 or grid.axis is None
    widest = 0 if layer is None or layer.is_transposed else _WIDEST_CHEAP if layer.is_linear else _WIDEST_CHEAP_PATCH
    is_cheap = width <= widest and rows >= min(_AMPLE_ROWS_PER_INPUT * width, _AMPLE_ROWS)
    wanted = is_coarse or is_cheap if switch is None else switch
    return wanted and quantized.fake_quant.observer is None and not grid.power_of_two


def needs_gram(quantized: QuantizedLayer, switch: bool | None) -> bool:
    is_affordable = len(quantized.sizes) == 2 or math.prod(quantized.sizes[1:]) <= _WIDEST_PATCH
    return is_wanted(quantized, switch) and is_affordable and not quantized.fake_quant.is_shared


def apply(group: Sequence[LayerInput], switch: bool | None, *, is_cautious: bool) -> list[Gain]:
    """Choose the integers of layers that read one tensor."""

    @functools.lru_cache(maxsize=1)
    def compensation_for(moments: InputMoments) -> _Compensation | None:
        if moments.gram is None:
            return None
        found = _Compensation(moments.gram, moments.gram_count, is_cautious=is_cautious)
        return found if found.is_usable else None

    gains = []
    for each in group:
        layer, moments, inherited = each.layer, each.moments, each.inherited
        if not is_wanted(layer, switch, moments.gram_count if moments else 0):
            continue
        if layer.fake_quant.is_shared:
            moments = inherited = None
        compensation = compensation_for(moments) if moments else None
        integers, scales, gain = _choose_integers(layer, moments, compensation, inherited, is_cautious=is_cautious)
        if gain > 0:
            layer.fake_quant.chosen = scratch.stored(integers), scales
            gains.append(Gain("error-compensating rounding" if compensation else "clipping search", layer.name, gain))
    return gains


def _choose_integers(
    quantized: QuantizedLayer,
    moments: InputMoments | None,
    compensation: _Compensation | None,
    inherited: Inherited | None,
    *,
    is_cautious: bool,
) -> tuple[Tensor, Tensor, float]:
    """Integers and scales, and the decibels that they gain over plain rounding: on held-out rows, if there are any."""
    whole, layer, grid = quantized.weight, quantized.layer, quantized.fake_quant.grid
    has_free_rows = grid.axis == 0 and (layer is None or layer.is_linear)
    count = max(_MOST_AT_ONCE // whole[0].numel(), 1) if has_free_rows else len(whole)
    device = moments.total.device if moments else whole.device
    integers, scales, noises = [], [], torch.zeros(2, dtype=torch.float64, device=device)
    for start in range(0, len(whole), count):
        weight, outputs = whole[start : start + count].to(device), slice(start, start + count)
        importance = None
        if layer and moments:
            importance = layer.scaled(torch.ones_like(weight), inputs=_importance(moments, is_cautious=is_cautious))
        wanted = _adjusted(weight, compensation, inherited, outputs) if compensation and inherited else weight
        scales.append(grid.least_error_scale(wanted, importance))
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
    return torch.cat(integers).to(whole.device), torch.cat(scales).to(whole.device), decibels(*noises)


def _importance(moments: InputMoments, *, is_cautious: bool) -> Tensor:
    if is_cautious:
        return moments.power + moments.power.mean()
    return moments.power.clamp(min=_LEAST_IMPORTANCE * float(moments.power.mean()))


def _adjusted(weight: Tensor, compensation: _Compensation, inherited: Inherited, outputs: slice) -> Tensor:
    """The weights that cancel the inherited error, as far as held-out rows bear it out.

    That is worth about 1 dB in RegNetY-200MF and EfficientNet-Lite0.
    """
    if inherited.cross is None or not inherited.held_out_patches.numel():
        return weight
    change = compensation.least_squares(inherited.cross[..., outputs])
    effect = products.matmul(inherited.held_out_patches, change.mT)
    share = (effect * inherited.held_out_lack[..., outputs]).sum() / effect.square().sum()
    return weight + change.reshape(weight.shape) * share.nan_to_num(0).clamp(0, 1)


def _fitted_noise(error: Tensor, gram: Tensor) -> Tensor:
    error = error.reshape(len(gram), -1, gram.shape[1])
    error = error[:, :: -(-error.shape[1] // 512)]
    return ((error @ gram) * error).sum()
