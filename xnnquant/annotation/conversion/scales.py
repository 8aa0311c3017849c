"""Final scales: shared where XNNPACK needs one, and within the ratios that its kernels can represent."""

import math
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.conversion.range_check import require_ranges
from xnnquant.annotation.conversion.wiring import Wiring
from xnnquant.annotation.observers.fake_quant import ActivationFakeQuant, PassThroughFakeQuant
from xnnquant.annotation.planning.annotation import connected
from xnnquant.annotation.planning.operators import Kind, kind_of
from xnnquant.annotation.planning.planner import fused_chain, runs_static
from xnnquant.config.grids import SMALLEST_SCALE, ActivationGrid, Rounding, to_power_of_two
from xnnquant.graph.constants import evaluate
from xnnquant.graph.layers import Layer
from xnnquant.graph.nodes import aten, operand

# XNNPACK needs each requantization factor below 2^8. The margin absorbs float32 rounding.
_LARGEST_RATIO = 2.0**7
_SMALLEST_RATIO = 2.0**-9
# Before a ReLU that lets nothing through, a scaled sum may pass int32's least value, and then wraps around on x86.
_RATIO_FOR_A_DEAD_RESULT = 0.5
# Leaves half of int32 for the sum of products. Some 4-bit kernels work at 16 times the scale.
LARGEST_BIAS = {8: 2.0**30, 4: 2.0**26}
_ROUNDS = 8


@dataclass
class Scale:
    step: float
    zero_point: int
    grid: ActivationGrid

    @property
    def is_dead(self) -> bool:
        """Calibration saw only zeros, which any scale holds."""
        return self.step <= SMALLEST_SCALE

    def raise_to(self, least: float) -> bool:
        if self.step >= least:
            return False
        rounding: Rounding | None = "ceil" if self.grid.power_of_two else None
        self.step = float(to_power_of_two(torch.tensor(least * (1 if rounding else 1.001)), rounding))
        return True


@dataclass
class Scales:
    activations: dict[ActivationFakeQuant, Scale]
    weights: dict[Node, Tensor]  # by layer


@torch.no_grad()
def settle_scales(module: GraphModule, wiring: Wiring) -> Scales:
    scales = Scales(_shared_scales(module, wiring), {})
    for node, fake_quant in wiring.weights.items():
        scales.weights[node] = fake_quant.scale_for(evaluate(module, operand(node, int(kind_of(node) is Kind.LAYER))))
    readers = Counter(
        id(scales.activations[fake_quant]) for node in wiring.reads for fake_quant in wiring.inputs_of(node)
    )
    rescaling = [
        (node, [scales.activations[fake_quant] for fake_quant in inputs], scales.activations[output])
        for node in module.graph.nodes
        if runs_static(node) and kind_of(node) in (Kind.LAYER, Kind.ARITHMETIC)
        if (inputs := wiring.inputs_of(node)) and (output := wiring.output_of(fused_chain(node)[-1]))
    ]
    # Scales only grow, and only a shared one can disturb an operator that was settled before.
    for _ in range(_ROUNDS):
        changes = [
            _limit_layer(module, Layer(node), wiring, scales, inputs[0], output)
            if kind_of(node) is Kind.LAYER
            else _limit_arithmetic(node, inputs, output, readers)
            for node, inputs, output in rescaling
        ]
        if not any(changes):
            break
    return scales


def _shared_scales(module: GraphModule, wiring: Wiring) -> dict[ActivationFakeQuant, Scale]:
    ties = [(fake_quant, fake_quant) for node in wiring.reads for fake_quant in wiring.inputs_of(node)]
    followers: set[ActivationFakeQuant] = set()
    for node in filter(runs_static, module.graph.nodes):
        if isinstance(output := wiring.output_of(node), PassThroughFakeQuant):
            ties += [(output, fake_quant) for fake_quant in wiring.inputs_of(node)]
            followers.add(output)
    require_ranges(wiring, followers)
    scales = {}
    for group in connected(ties):
        leaders = [each for each in group if each not in followers]
        ranges, grid = torch.stack([fake_quant.own_range() for fake_quant in leaders]), leaders[0].grid
        step, zero_point = grid.fit(ranges[:, 0].min(), ranges[:, 1].max())
        scales.update(dict.fromkeys(group, Scale(float(step), int(zero_point), grid)))
    return scales


def _limit_layer(
    module: GraphModule, layer: Layer, wiring: Wiring, scales: Scales, source: Scale, result: Scale
) -> bool:
    changed = source.is_dead and source.raise_to(result.step)
    grid, steps = wiring.weights[layer.node].grid, scales.weights[layer.node]
    if layer.bias is not None:
        least = evaluate(module, layer.bias).abs() / (source.step * LARGEST_BIAS[grid.bits])
        least = least.max()[None] if grid.axis is None else least
        least = to_power_of_two(least.clamp(min=SMALLEST_SCALE), "ceil" if grid.power_of_two else None)
        steps = scales.weights[layer.node] = steps.maximum(least)
    ratio = _RATIO_FOR_A_DEAD_RESULT if result.is_dead else _LARGEST_RATIO
    return result.raise_to(source.step * float(steps.max()) / ratio) or changed


def _limit_arithmetic(node: Node, sources: list[Scale], result: Scale, readers: Counter[int]) -> bool:
    if node.target == aten.mul.Tensor:
        first, second = sources[0], sources[-1]
        changed = result.raise_to(first.step * second.step / _LARGEST_RATIO)
        least = result.step * _SMALLEST_RATIO**1.5
        if first is second:
            return (first.is_dead and first.raise_to(math.sqrt(least))) or changed
        pairs = ((first, second), (second, first))
        return any([one.is_dead and one.raise_to(least / other.step) for one, other in pairs]) or changed
    changed = result.raise_to(max(source.step for source in sources) / _LARGEST_RATIO)
    # An operand this far below the result's step is lost anyway, so a coarser scale costs only its other readers.
    spare = [source for source in sources if source.is_dead or readers[id(source)] == 1]
    return any([source.raise_to(result.step * _SMALLEST_RATIO) for source in spare]) or changed
