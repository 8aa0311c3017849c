"""Giving the static activations of an observed graph their ranges."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import ObserverBase

from xnnquant.annotation.observers.fake_quant import ActivationFakeQuant, FakeQuant, PassThroughFakeQuant, fake_quant_at
from xnnquant.annotation.planning.decisions import decided_nodes
from xnnquant.annotation.rewrites.activations import clamp_bounds
from xnnquant.engine.calibration import runner
from xnnquant.engine.calibration.dataset import Dataset, Sample
from xnnquant.graph import marks
from xnnquant.graph.nodes import operand

FEW_VALUES = 4096  # a rule of thumb: the extremes of fewer values understate those of later data


def observe(
    graph: GraphModule, dataset: Dataset, fitted: Sequence[Sample], on_sample: Callable[[], object] = lambda: None
) -> None:
    """Run these samples of the dataset up to the last observer."""
    observers = [node for node in graph.graph.find_nodes(op="call_module") if _keeps_ranges(graph, node)]
    if not observers:
        return
    sizes = Counter[Node]()

    def count(node: Node, value: Any) -> None:
        sizes[operand(node)] += value.numel()
        if node is observers[-1]:
            on_sample()

    samples = list(dict.fromkeys([*fitted, *dataset.covered]))
    later = (node.name for node in graph.graph.nodes if node > observers[-1] and node.op == "call_function")
    runner.run(graph, samples, count, _observing, end=next(later, None), watched=set(observers))
    if not dataset.unseen:
        return
    for tensor, fake_quant in open_ranges(graph).items():
        if sizes[tensor] < FEW_VALUES:
            _add_headroom(fake_quant, tensor, sizes[tensor])


def _observing(module: nn.Module) -> Callable[[Tensor], Tensor]:
    """An observer that is not ours may rely on the usual strides."""
    if isinstance(module, FakeQuant) and not getattr(module, "observer", None):
        return module
    return lambda tensor: module(tensor.contiguous())


def _keeps_ranges(graph: GraphModule, node: Node) -> bool:
    called = graph.get_submodule(str(node.target))
    return any(isinstance(each, ObserverBase | ActivationFakeQuant) for each in called.modules())


def open_ranges(graph: GraphModule) -> dict[Node, ActivationFakeQuant]:
    """The ranges that are one tensor's alone. A user who names an estimator gets that one, so then there are none."""
    schemes = [each.scheme for _, each in decided_nodes(graph) if each.scheme and not each.scheme.is_dynamic]
    if any(scheme.inputs.method or scheme.outputs.method for scheme in schemes):
        return {}
    found = {}
    for node in graph.graph.find_nodes(op="call_module"):
        each = fake_quant_at(graph, node)
        is_own = isinstance(each, ActivationFakeQuant) and not isinstance(each, PassThroughFakeQuant) and not each.peers
        if is_own and each.has_range and each.bounds.any() and not marks.is_constant(operand(node)):
            found[operand(node)] = each
    return found


def _add_headroom(fake_quant: ActivationFakeQuant, tensor: Node, seen: int) -> None:
    """The extreme of n values grows as the root of log n, so that of a few will soon be exceeded."""
    wider = fake_quant.bounds * math.sqrt(math.log(4 * FEW_VALUES) / math.log(max(seen, 8)))
    for limits in (clamp_bounds(tensor), fake_quant.clip):
        wider = wider.clamp(*limits or (-torch.inf, torch.inf))
    fake_quant.fix_range(wider)
