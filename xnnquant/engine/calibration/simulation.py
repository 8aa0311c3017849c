"""What a fake quantizer will do to its tensor in the program, for techniques that try things out before converting."""

import copy
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from xnnquant.annotation.observers.fake_quant import (
    ActivationFakeQuant,
    DynamicFakeQuant,
    FakeQuant,
    PassThroughFakeQuant,
    WeightFakeQuant,
)
from xnnquant.annotation.planning.annotation import Placement
from xnnquant.config.grids import ActivationGrid, simulate_dynamic
from xnnquant.graph import attributes

Rounding = Callable[[Tensor], Tensor]


def rounding_of(fake_quant: nn.Module) -> Rounding:
    """A static range is read once, now. Any other kind of module changes nothing."""
    if isinstance(fake_quant, WeightFakeQuant):
        return functools.partial(_rounded_weight, fake_quant)
    if isinstance(fake_quant, DynamicFakeQuant):
        return lambda tensor: simulate_dynamic(tensor, fake_quant.span) if tensor.numel() else tensor
    is_static = isinstance(fake_quant, ActivationFakeQuant) and not isinstance(fake_quant, PassThroughFakeQuant)
    if isinstance(fake_quant, ActivationFakeQuant) and is_static and fake_quant.has_range:
        return _static_rounding(fake_quant.grid, *fake_quant.shared_range())
    return lambda tensor: tensor


def _static_rounding(grid: ActivationGrid, low: Tensor, high: Tensor) -> Rounding:
    step, zero_point = map(float, grid.fit(low, high))
    least, most = grid.qmin - zero_point, grid.qmax - zero_point
    return lambda tensor: torch.mul(tensor, 1 / step).round_().clamp_(least, most).mul_(step)


def _rounded_weight(fake_quant: WeightFakeQuant, weight: Tensor) -> Tensor:
    scale = fake_quant.scale_for(weight)
    if not fake_quant.chosen and not fake_quant.held:  # the integers would take two more copies
        return fake_quant.grid.simulate(weight.detach(), scale.detach().to(weight.device))
    return fake_quant.grid.dequantize(fake_quant.integers(weight, scale).to(weight.device), scale.to(weight.device))


def with_fake_quants(planned: GraphModule, placement: Placement) -> GraphModule:
    """A copy that calls these fake quantizers. It is only for running, and much quicker to make than torchao's."""
    module = attributes.copy_graph(planned)
    twins = dict(zip(planned.graph.nodes, module.graph.nodes, strict=True))
    calls: dict[tuple[Node, FakeQuant], Node] = {}

    def through(source: Node, fake_quant: FakeQuant, before: Node) -> Node:
        module.add_module(name := f"trial_{len(calls)}", fake_quant)
        with module.graph.inserting_before(before):
            return module.graph.call_module(name, (source,))

    results = dict(twins)
    for node, fake_quant in placement.outputs.items():
        readers = list(twins[node].users)
        results[node] = calls[node, fake_quant] = through(twins[node], fake_quant, twins[node].next)
        for reader in readers:
            reader.replace_input_with(twins[node], results[node])
    for (source, reader), fake_quant in placement.edges.items():
        if (source, fake_quant) not in calls:
            calls[source, fake_quant] = through(results[source], fake_quant, twins[reader])
        twins[reader].replace_input_with(results[source], calls[source, fake_quant])
    return module


def copy_observed(observed: GraphModule) -> GraphModule:
    """A copy with fake quantizers of its own."""
    module = attributes.copy_graph(observed)
    paths = {str(node.target) for node in module.graph.find_nodes(op="call_module")}
    ours = {path: each for path in paths if isinstance(each := module.get_submodule(path), FakeQuant)}
    integers = {id(each.chosen): each.chosen for each in ours.values() if isinstance(each, WeightFakeQuant)}
    for path, fake_quant in copy.deepcopy(ours, integers).items():  # those are replaced, and never written to
        module.set_submodule(path, fake_quant)
    return module
