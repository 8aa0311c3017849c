"""Observing a graph under another plan, without repeating the work that an earlier one has had."""

from collections.abc import Collection

from torch.fx import GraphModule

from xnnquant.annotation import pipeline
from xnnquant.annotation.observers.fake_quant import ActivationFakeQuant, PassThroughFakeQuant, fake_quant_at
from xnnquant.annotation.planning.decisions import scheme_of
from xnnquant.config.settings import Settings
from xnnquant.engine.algorithms.structure.channels import add_to_bias
from xnnquant.engine.calibration.dataset import Dataset
from xnnquant.engine.calibration.observing import observe
from xnnquant.engine.calibration.quantized_layers import QuantizedLayer, quantized_layers
from xnnquant.graph.attributes import copy_graph
from xnnquant.graph.constants import evaluate
from xnnquant.graph.nodes import before_observers


def static_ranges(observed: GraphModule, *, with_moved: bool = False) -> dict[str, ActivationFakeQuant]:
    """By the name of their tensor. One that was only moved in int8 is not rounded, and has just its extremes."""
    found = {}
    for node in observed.graph.find_nodes(op="call_module"):
        each = fake_quant_at(observed, node)
        if isinstance(each, ActivationFakeQuant) and (with_moved or not isinstance(each, PassThroughFakeQuant)):
            found[before_observers(node).name] = each
    return found


def observed_like(
    planned: GraphModule, earlier: GraphModule, dataset: Dataset, settings: Settings, plain: Collection[str] = ()
) -> GraphModule:
    """A copy of `planned` with fake quantizers. It has the ranges, integers and biases of `earlier`, where they apply.

    `earlier` is the same float graph, observed under another plan. The nodes named in `plain` take no integers or bias.
    """
    observed = pipeline.observe(settings, copy_graph(planned)).eval()
    known = static_ranges(earlier, with_moved=True)
    wanted = static_ranges(observed, with_moved=True)
    if not wanted.keys() <= known.keys():
        observe(observed, dataset, dataset.fitted)
    for name in wanted.keys() & known.keys():
        wanted[name].take_range_of(known[name])
    rounded = {each.node.name: each for each in quantized_layers(earlier)}
    for layer in quantized_layers(observed):
        if layer.node.name in rounded and layer.node.name not in plain:
            _take_weight(layer, rounded[layer.node.name])
    return observed


def _take_weight(layer: QuantizedLayer, earlier: QuantizedLayer) -> None:
    if layer.fake_quant.grid == earlier.fake_quant.grid:
        layer.fake_quant.chosen = earlier.fake_quant.chosen
    if not (layer.layer and earlier.layer and earlier.layer.bias) or scheme_of(layer.node) != scheme_of(earlier.node):
        return
    correction = evaluate(earlier.module, earlier.layer.bias)
    if layer.layer.bias:
        correction = correction - evaluate(layer.module, layer.layer.bias)
    if correction.any():
        add_to_bias(layer.module, layer.layer, correction)
