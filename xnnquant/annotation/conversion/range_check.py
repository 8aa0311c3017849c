"""The last check: an operator whose range would wipe out one of its operands goes back to float."""

import dataclasses
import functools
from collections import Counter

from torch.fx import GraphModule, Node

from xnnquant.annotation.conversion.wiring import Wiring
from xnnquant.annotation.observers.activations import WIDEST_CAT, span_of, span_ratio
from xnnquant.annotation.observers.fake_quant import ActivationFakeQuant, PassThroughFakeQuant
from xnnquant.annotation.planning.decisions import decided_nodes
from xnnquant.annotation.planning.operators import Kind, is_layer, kind_of
from xnnquant.annotation.planning.planner import fused_chain, read_whole_by_layers, runs_static
from xnnquant.errors import CalibrationError
from xnnquant.graph import marks
from xnnquant.graph.nodes import aten, calls_to

# How much wider than an operand the result may be. The parts of a cat are read for themselves, so they need more steps.
_WIDEST = {aten.cat.default: WIDEST_CAT, aten.add.Tensor: 64, aten.sub.Tensor: 64}


def require_ranges(wiring: Wiring, followers: set[ActivationFakeQuant]) -> None:
    fake_quants = dict.fromkeys(fake_quant for reader in wiring.reads for fake_quant in wiring.inputs_of(reader))
    for fake_quant in (each for each in fake_quants if each not in followers):
        if not fake_quant.has_data:
            raise CalibrationError(
                f"No data has reached {fake_quant.name!r}, so it has no range. Before converting, call the prepared "
                "model on a few dozen real samples, or use a dynamic config, which needs none."
            )
        if not fake_quant.has_range:
            raise CalibrationError(
                f"{fake_quant.name!r} saw NaN or infinite values during calibration. Check the data and the float "
                "model, or keep that layer in float with set_module_name(name, None)."
            )


def harmed_operators(module: GraphModule, wiring: Wiring) -> dict[Node, str]:
    """Each with the reason."""
    span = functools.cache(_span)
    shared = _with_several_readers(module, wiring)
    undone: dict[Node, str] = {}
    quantized_anyway = read_whole_by_layers(module)
    for node, decision in decided_nodes(module):
        if not runs_static(node) or is_layer(node) or not wiring.inputs_of(node):
            continue
        chain = fused_chain(node)
        inputs, output = wiring.inputs_of(node), wiring.output_of(chain[-1])
        reason = next((undone[source] for source in node.all_input_nodes if source in undone), None)
        if any(fake_quant.has_data and not fake_quant.has_range for fake_quant in (*inputs, output) if fake_quant):
            reason = f"{decision.name} saw infinite values"
        elif not reason and _joins_separate_scales(output, is_read_as_int8=False):
            reason = _separate_scales(node)
        elif not reason and node.target in _WIDEST:
            at_stake = inputs
            if chain[-1] in quantized_anyway:  # then a cat still gives its scale to an operand's other readers
                at_stake = [each for each in inputs if each in shared and node.target == aten.cat.default]
            ratio = span_ratio(map(span, inputs), map(span, at_stake))
            if ratio > _WIDEST[node.target]:
                reason = f"the operands of {decision.name} differ {ratio:.0f}-fold in range"
        if reason:
            undone.update(dict.fromkeys(chain, reason))
    return undone


def _with_several_readers(module: GraphModule, wiring: Wiring) -> set[ActivationFakeQuant]:
    """Also those that only hand on the scale of such a fake quantizer."""
    readers = Counter(fake_quant for node in wiring.reads for fake_quant in set(wiring.inputs_of(node)))
    shared = {fake_quant for fake_quant, count in readers.items() if count > 1}
    for node in module.graph.nodes:
        output = wiring.output_of(node)
        if isinstance(output, PassThroughFakeQuant) and not shared.isdisjoint(wiring.inputs_of(node)):
            shared.add(output)
    return shared


def return_to_float(module: GraphModule, wiring: Wiring) -> None:
    for node in module.graph.nodes:
        if isinstance(output := wiring.output_of(node), PassThroughFakeQuant) and not output.has_data:
            output.cover(wiring.inputs_of(node))
    for node, reason in (undone := harmed_operators(module, wiring)).items():
        _decide_on_float(node, reason)
    for reader, reads in wiring.reads.items():
        if not runs_static(reader):
            for source in list(reads):
                if source in undone or (reader in undone and not _gives_int8(source)):
                    del reads[source]
    _join_in_float(module, wiring)


def _join_in_float(module: GraphModule, wiring: Wiring) -> None:
    """A cat of separately trained scales, whose result all its readers still see rounded, as they did in training."""
    static = filter(runs_static, calls_to(module, aten.cat.default))
    cats = [node for node in static if _joins_separate_scales(wiring.output_of(node), is_read_as_int8=True)]
    for node in reversed(cats):  # so that a cat before this one still counts as int8
        wiring.reads[node] = {source: each for source, each in wiring.reads[node].items() if _gives_int8(source)}
        _decide_on_float(node, _separate_scales(node))


def _joins_separate_scales(output: ActivationFakeQuant | None, *, is_read_as_int8: bool) -> bool:
    if not isinstance(output, PassThroughFakeQuant) or not output.operands:
        return False
    return output.is_read_as_int8 == is_read_as_int8 and output.operands[0].has_left_its_peers


def _separate_scales(cat: Node) -> str:
    return f"the operands of {cat.meta[marks.DECISION].name} were trained with scales of their own"


def _decide_on_float(node: Node, reason: str) -> None:
    node.meta[marks.DECISION] = dataclasses.replace(node.meta[marks.DECISION], scheme=None, reason=reason)


def _gives_int8(node: Node) -> bool:
    return runs_static(node) or any(kind_of(source) is Kind.RECURRENT for source in node.all_input_nodes)


def _span(fake_quant: ActivationFakeQuant) -> float:
    """Zero where it is unknown, or where it trains: the program must round as training did."""
    if fake_quant.trains or not fake_quant.has_range:
        return 0.0
    return span_of(fake_quant.bounds if isinstance(fake_quant, PassThroughFakeQuant) else fake_quant.own_range())
