"""The steps between calibration and conversion: choose each weight's integers, then cancel their mean error."""

import copy
import math
import zlib

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.config.recovery import Recovery
from xnnquant.graph import marks
from xnnquant.graph.constants import evaluate
from xnnquant.graph.layers import CONVOLUTIONS, LINEAR, Layer
from xnnquant.graph.nodes import aten, calls, operand, shape
from xnnquant.observers.fake_quant import WeightFakeQuant, fake_quant_at
from xnnquant.planning.decisions import decided_nodes
from xnnquant.recovery import rounding
from xnnquant.recovery.channels import add_to_bias
from xnnquant.recovery.gains import Gain, decibels
from xnnquant.recovery.moments import InputMoments, find_tap, insert_tap, remove_taps

RoundingCache = dict[object, tuple[Tensor, Tensor]]  # lets a search over precisions round each weight once

_LEAST_BIAS_GAIN_DB = 0.1
_WIDEST_CHEAP, _AMPLE_ROWS_PER_INPUT = 2048, 4
_WIDEST_PATCH = 2304  # compensation takes time cubic in the width, and a wider conv has few positions to learn from


def _weight_fake_quants(module: GraphModule) -> list[tuple[Node, str, Node]]:
    """Each of the user's quantized layers, its name, and the node that calls its weight's fake quantizer."""
    return [
        (node, decision.name, site)
        for node, decision in decided_nodes(module)
        if calls(node, LINEAR, *CONVOLUTIONS, aten.embedding.default) and not node.meta.get(marks.HELPER)
        if isinstance(
            fake_quant_at(module, site := operand(node, int(node.target != aten.embedding.default))), WeightFakeQuant
        )
    ]


def _wants_rounding(
    node: Node, site: Node, fake_quant: WeightFakeQuant, recovery: Recovery, rows: float = math.inf
) -> bool:
    """Per-channel 8-bit weights gain little, so they get it only where it is cheap and the data is ample."""
    is_coarse, width = fake_quant.grid.qmax < 127 or fake_quant.grid.axis is None, shape(operand(site))[1]
    is_cheap = node.target == LINEAR and width <= _WIDEST_CHEAP and rows >= _AMPLE_ROWS_PER_INPUT * width
    wanted = is_coarse or is_cheap if recovery.optimize_rounding is None else recovery.optimize_rounding
    return wanted and fake_quant.observer is None and not fake_quant.grid.power_of_two


def insert_taps(module: GraphModule, recovery: Recovery) -> None:
    for number, (node, _, site) in enumerate(_weight_fake_quants(module)):
        if node.target == aten.embedding.default:
            continue
        weight = operand(site)
        site.meta["val"], site.meta[marks.CONSTANT] = weight.meta["val"], True
        layer, fake_quant = Layer(node), fake_quant_at(module, site)
        rounds = _wants_rounding(node, site, fake_quant, recovery)
        if rounds or recovery.correct_bias is not False:
            is_affordable = layer.is_linear or math.prod(shape(weight)[1:]) <= _WIDEST_PATCH
            insert_tap(module, layer, rounds and is_affordable and not fake_quant.is_shared, number)
    module.recompile()


@torch.no_grad()
def refine_weights(module: GraphModule, recovery: Recovery, cache: RoundingCache | None = None) -> list[Gain]:
    """Edits a copy of a calibrated graph. It shares its fake quantizers with the original, so they are replaced."""
    gains = []
    for node, name, site in _weight_fake_quants(module):
        weight, fake_quant = evaluate(module, operand(site)), copy.deepcopy(fake_quant_at(module, site))
        setattr(module, str(site.target), fake_quant)
        layer = None if node.target == aten.embedding.default else Layer(node)
        tap = find_tap(module, layer) if layer else None
        tap = tap if tap and tap.is_usable else None
        if _wants_rounding(node, site, fake_quant, recovery, float(tap.gram_count) if tap else 0):
            known = None if fake_quant.is_shared else tap
            gains += _choose_integers(name, layer, weight, fake_quant, known, {} if cache is None else cache)
        if layer and tap and recovery.correct_bias is not False:
            gains += _correct_bias(module, name, layer, weight, fake_quant, tap, forced=bool(recovery.correct_bias))
    remove_taps(module)
    return gains


def _choose_integers(
    name: str,
    layer: Layer | None,
    weight: Tensor,
    fake_quant: WeightFakeQuant,
    tap: InputMoments | None,
    cache: RoundingCache,
) -> list[Gain]:
    grid, gram = fake_quant.grid, tap.gram if tap else None
    importance = layer.scaled(torch.ones_like(weight), inputs=tap.power) if layer and tap else None
    key = name, grid, zlib.crc32(weight.contiguous().numpy().data)
    if key not in cache:
        scale = rounding.search_clipping(weight, grid, importance)
        if tap and gram is not None:
            cache[key] = rounding.compensate(weight, grid, scale, gram, float(tap.gram_count)), scale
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
    fake_quant.chosen = cache[key]
    return [Gain("clipping search" if gram is None else "error-compensating rounding", name, gain)]


def _correct_bias(
    module: GraphModule,
    name: str,
    layer: Layer,
    weight: Tensor,
    fake_quant: WeightFakeQuant,
    tap: InputMoments,
    *,
    forced: bool,
) -> list[Gain]:
    """E[(Q(W) - W) x] = (Q(W) - W) E[x], which the bias can take back."""
    scale = fake_quant.scale_for(weight)
    error = fake_quant.grid.dequantize(fake_quant.integers(weight, scale), scale).sub_(weight)
    typical = tap.mean.view(1, -1, *[1] * len(tap.extent)).expand(1, -1, *tap.extent)  # shows what padding does
    drift = layer.apply(typical, error)[0].reshape(layer.out_channels, -1).mean(1)
    variance = (tap.power - tap.mean.square()).clamp(min=0)
    scatter = float(torch.bmm(layer.by_channel(error.square_()).sum(3), variance.view(layer.groups, -1, 1)).sum())
    removed = float(drift.square().sum())
    gain = decibels(scatter + removed, scatter)
    is_real = tap.count >= 8 and removed > 2 * scatter / tap.count and gain > _LEAST_BIAS_GAIN_DB
    if not (forced or is_real):
        return []
    add_to_bias(module, layer, -drift)
    return [Gain("bias correction", name, gain)]
