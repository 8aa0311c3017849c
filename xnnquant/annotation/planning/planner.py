"""Reads a rewritten graph and decides each operator's precision. It changes only `node.meta`."""

import dataclasses
from typing import Any

from torch.fx import GraphModule, Node

from xnnquant.annotation.planning import conditions, fallbacks
from xnnquant.annotation.planning.decisions import Decision, decided_nodes, decision_of, scheme_of
from xnnquant.annotation.planning.fragile import find_fragile
from xnnquant.annotation.planning.half import half_obstacle, updates_of_state
from xnnquant.annotation.planning.operators import Kind, Row, is_layer, kind_of, row_of
from xnnquant.annotation.planning.rows import is_selected_by_its_name, layer_name, row_names
from xnnquant.annotation.planning.unbounded import unbounded_operators
from xnnquant.annotation.rewrites.activations import FUSABLE
from xnnquant.config.schemes import Scheme
from xnnquant.config.selectors import AUTOMATIC, Choice, choice_of
from xnnquant.graph import marks, origins
from xnnquant.graph.editing import is_annotated
from xnnquant.graph.layers import Layer, any_weight_of, own_weight_path, weight_of
from xnnquant.graph.marks import runs_half
from xnnquant.graph.nodes import aten, calls, is_float32, operand, operator_name, shape, sole_user, tensor_inputs

_FOLLOWING = (Kind.CLAMP, Kind.MOVEMENT, Kind.TABLE)
_EXACT = (Kind.CLAMP, Kind.MOVEMENT, Kind.JOIN)
_ALL_EMBEDDINGS = "xnnquant.all_embeddings"  # a key of `GraphModule.meta`


def plan(module: GraphModule, *, all_embeddings: bool) -> None:
    """With `all_embeddings`, an embedding is quantized even if no selector names it."""
    fragile = find_fragile(module)
    never_half = unbounded_operators(module) | updates_of_state(module) | fragile
    never_half |= {
        node: node.meta[marks.KEEP_FLOAT32] for node in module.graph.nodes if marks.KEEP_FLOAT32 in node.meta
    }
    names = row_names(module)
    module.meta[_ALL_EMBEDDINGS] = all_embeddings
    for node in module.graph.nodes:
        if is_annotated(node) and marks.DECISION in node.meta:  # by an earlier quantizer of our kind
            continue
        node.meta.pop(marks.DECISION, None)
        node.meta.pop(marks.FRAGILE, None)
        if node in never_half:
            node.meta[marks.FRAGILE] = never_half[node]
        row = row_of(node)
        asks_for_half = choice_of(node).is_half and is_float32(node)
        if node not in names or not (row or any_weight_of(node) or asks_for_half or is_selected_by_its_name(node)):
            continue
        fragility = fragile.get(node) or node.meta.get(marks.KEEP_FLOAT)
        node.meta[marks.DECISION] = _decide(node, names[node], row, fragility, all_embeddings)
    _follow_inputs(module)
    _follow_half_inputs(module)


def plan_again(module: GraphModule) -> None:
    """After an edit of the graph or of its marks."""
    plan(module, all_embeddings=module.meta[_ALL_EMBEDDINGS])


def _weight_name(node: Node) -> str:
    """A tied weight goes by the name that it has in this layer's own module."""
    stray = None if weight_of(node) else any_weight_of(node)
    return (origins.parameter_path(stray) if stray else own_weight_path(node)) or f"{layer_name(node)}.weight"


def _decide(node: Node, name: str, row: Row | None, fragility: str | None, all_embeddings: bool) -> Decision:
    choice = choice_of(node)
    weight = None if node.meta.get(marks.HELPER) else any_weight_of(node)
    operator = row.name if row else operator_name(node.target)
    if node.meta.get(marks.HELPER):
        operator = operator_name(node.meta.get(marks.OPERATOR, node.target))
    decision = Decision(name, operator, choice.selector, weight=_weight_name(node) if weight else None)
    has_weights = weight is not None or (row is not None and row.kind in (Kind.LAYER, Kind.UNSUPPORTED))

    def stays_float(reason: str, asked: bool = True) -> Decision:
        return dataclasses.replace(decision, reason=reason, is_fallback=asked and has_weights)

    if is_annotated(node):
        return dataclasses.replace(decision, selector="another quantizer", reason="it was annotated already")
    if choice.is_half:
        obstacle = half_obstacle(node)
        return stays_float(f"float32, because {obstacle}") if obstacle else dataclasses.replace(decision, is_half=True)
    if choice.scheme is None and choice.selector == AUTOMATIC:
        return stays_float("the search found int8 not worth its noise here" if has_weights else "", asked=False)
    if choice.scheme is None:
        reason = "excluded by its selector" if choice.is_veto else "no selector gives it a config"
        return stays_float(reason if has_weights or choice.is_veto else "", asked=False)
    if row is None or row.kind is Kind.UNSUPPORTED:
        return stays_float(row.limits.rstrip(".") if row else "the delegate has no int8 form of it with this weight")
    if choice.scheme.is_dynamic and not has_weights and not (fragility and row.kind is Kind.CLAMP):
        return decision
    general_obstacle = None if row.kind is Kind.EMBEDDING else conditions.any_operator(node)
    obstacle = general_obstacle or row.obstacle(node)
    if obstacle:
        return stays_float(obstacle) if has_weights or is_float32(node) else decision
    if row.kind is Kind.EMBEDDING and not (all_embeddings or choice.is_direct):
        return stays_float("it would need the quantized kernel library, so a selector must name it", asked=False)
    if row.kind is Kind.RECURRENT and choice.scheme.is_dynamic:
        return stays_float("unrolling it needs a fixed sequence length and constant weights")
    if fragility and row.kind is not Kind.MOVEMENT:
        return stays_float(fragility, asked=weight is not None)
    unknown = node.meta.get(marks.NO_RANGE)
    if unknown and not choice.scheme.is_dynamic and row.kind is not Kind.EMBEDDING:
        if row.kind is not Kind.LAYER or node.meta.get(marks.HELPER) or fallbacks.dynamic_obstacle(Layer(node)):
            return stays_float(unknown)
        choice = dataclasses.replace(choice, scheme=dataclasses.replace(choice.scheme, is_dynamic=True))
        decision = dataclasses.replace(decision, reason=f"dynamic, because {unknown}")
    return _with_scheme(decision, node, row, choice)


def _with_scheme(decision: Decision, node: Node, row: Row, choice: Choice) -> Decision:
    scheme = choice.scheme
    reasons: list[str] = []
    if scheme and row.kind is Kind.LAYER:
        scheme, reasons = fallbacks.fit_layer(Layer(node), scheme)
    elif scheme and row.kind is Kind.EMBEDDING:
        scheme, reasons = fallbacks.fit_embedding(shape(node)[-1], scheme)
    elif row.kind is Kind.RECURRENT:
        return dataclasses.replace(decision, scheme=scheme, reason="only a dynamic config quantizes its weights")
    reasons = list(filter(None, [decision.reason, *reasons]))
    return dataclasses.replace(decision, scheme=scheme, reason="; ".join(reasons), is_fallback=bool(reasons))


def runs_static(node: Node) -> bool:
    """Whether this operator reads and writes int8 activations."""
    scheme = scheme_of(node)
    return scheme is not None and not scheme.is_dynamic and kind_of(node) is not Kind.EMBEDDING


def fused_chain(node: Node) -> list[Node]:
    """A static operator, and what runs with it before its result is quantized."""
    chain = [node]
    if kind_of(node) is Kind.LAYER and (norm := Layer(node).norm):
        chain.append(norm)
    after = sole_user(chain[-1])
    fusable = FUSABLE if kind_of(node) is Kind.LAYER else [aten.relu.default] if node.target == aten.add.Tensor else []
    if (
        calls(after, *fusable)
        and is_annotated(after) <= is_annotated(node)
        and not choice_of(after).is_veto
        and not conditions.clamp(after)
        and not getattr(decision_of(after), "reason", "")
    ):
        chain.append(after)
    return chain


def read_whole_by_layers(module: GraphModule) -> set[Node]:
    """The tensors that a static layer quantizes anyway, so that computing them in float would gain nothing."""
    found: set[Node] = set()
    for node in filter(runs_static, reversed(module.graph.nodes)):
        passes_on = not calls(node, aten.slice.Tensor, aten.cat.default) and len(node.all_input_nodes) == 1
        if is_layer(node) or (passes_on and node in found):
            found.update(node.all_input_nodes)
    return found


def _follow_inputs(module: GraphModule) -> None:
    """Clamps, data movement and tables are int8 only where their input already is."""
    wanted: set[Node] = set()  # every reader would quantize this tensor
    for node in reversed(module.graph.nodes):
        if node.users and all(_reads_int8(user, wanted) for user in node.users):
            wanted.add(node)
    quantized: dict[Node, Scheme | None] = {}
    for node in module.graph.nodes:
        row = row_of(node)
        if _copies_one_tensor(node) and runs_static(node) and not is_annotated(node):
            if node not in wanted and not any(map(quantized.get, node.all_input_nodes)):
                node.meta[marks.DECISION] = dataclasses.replace(node.meta[marks.DECISION], scheme=None)
        elif row and row.kind in _FOLLOWING and marks.DECISION in node.meta and not is_annotated(node):
            decision, scheme = node.meta[marks.DECISION], quantized.get(operand(node))
            if decision.reason and node not in quantized:
                continue
            is_idle_table = row.kind is Kind.TABLE and not (node in wanted and decision.scheme)
            if is_idle_table or conditions.any_operator(node) or row.obstacle(node):
                scheme = None
            scheme = quantized.get(node) or scheme
            is_half = decision.is_half and scheme is None
            node.meta[marks.DECISION] = dataclasses.replace(decision, scheme=scheme, reason="", is_half=is_half)
        if runs_static(node) and node not in quantized and kind_of(node) is not Kind.RECURRENT:
            quantized.update(dict.fromkeys(fused_chain(node), scheme_of(node)))


def _copies_one_tensor(node: Node) -> bool:
    """A cat that stands for padding or upsampling. Between float operators, int8 would only add noise."""
    module: Any = node.graph.owning_module
    if not calls(node, aten.cat.default) or module.meta.get(marks.FEWER_REWRITES):
        return False
    origin = operator_name(node.meta.get(marks.OPERATOR, node.target))
    return "pad" in origin or "upsample" in origin


def _follow_half_inputs(module: GraphModule) -> None:
    """What only picks among its inputs' values loses nothing in their float16. A fused activation follows its layer."""
    for node, decision in decided_nodes(module):
        if kind_of(node) not in _EXACT or decision.scheme or decision.reason or is_annotated(node):
            continue
        sources = tensor_inputs(node)
        if all(map(runs_half, sources)) and not half_obstacle(node):
            node.meta[marks.DECISION] = dataclasses.replace(decision, is_half=True)
        elif fused_chain(sources[0])[-1] is node:
            node.meta[marks.DECISION] = dataclasses.replace(decision, is_half=False)


def _reads_int8(user: Node, wanted: set[Node]) -> bool:
    if kind_of(user) in _FOLLOWING or _copies_one_tensor(user):
        return runs_static(user) and user in wanted
    return runs_static(user)
