"""`Unit`: operators of a planned graph that get one precision together, and how a choice is written into the graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch.fx import GraphModule, Node

from xnnquant.annotation.planning import fallbacks
from xnnquant.annotation.planning.automatic import dynamic_scheme
from xnnquant.annotation.planning.decisions import scheme_of
from xnnquant.annotation.planning.half import half_obstacle
from xnnquant.annotation.planning.operators import Kind, kind_of
from xnnquant.annotation.planning.planner import plan_again, runs_static
from xnnquant.annotation.planning.unbounded import growing_with
from xnnquant.config.precisions import FLOAT16, FLOAT32, Precision
from xnnquant.config.schemes import Scheme
from xnnquant.config.selectors import AUTOMATIC, Choice, choice_of
from xnnquant.graph import marks
from xnnquant.graph.attention import attentions
from xnnquant.graph.editing import is_annotated
from xnnquant.graph.layers import Layer
from xnnquant.graph.marks import runs_half
from xnnquant.graph.nodes import aten, calls, is_float32, operand, sole_user

Schemes = Callable[[Node], Sequence[Scheme]]  # the integer precisions that are open to a layer or a table


@dataclass
class Unit:
    """A layer with its activation, an attention, or any other operator, each with the movement that follows it.

    Attributes:
        head: The node that names it. All that the unit reads is computed before it.
        precisions: Those that are open to it. The first is the one that it has.
    """

    head: Node
    nodes: list[Node]
    precisions: list[Precision] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.head.name

    @property
    def is_open(self) -> bool:
        return len(self.precisions) > 1

    def precision_of(self, node: Node, precision: Precision) -> Precision:
        """What one of its nodes runs in, if the unit has this precision."""
        if precision is FLOAT16:
            return FLOAT32 if half_obstacle(node) else FLOAT16
        if isinstance(precision, Scheme) and precision.is_dynamic and node is not self.head:
            return FLOAT32
        return precision


def present_precision(node: Node) -> Precision:
    return scheme_of(node) or (FLOAT16 if runs_half(node) else FLOAT32)


def eight_bit_schemes(node: Node) -> list[Scheme]:
    """A static layer may become dynamic. One that does without a range is given none, as that saves little."""
    layer = Layer.of(node)
    if layer is None or not runs_static(node):
        return []
    scheme, _ = fallbacks.fit_layer(layer, dynamic_scheme())
    return [scheme] if scheme else []


def units_of(graph: GraphModule, *, with_half: bool, schemes: Schemes = eight_bit_schemes) -> list[Unit]:
    """In running order. The graph's inputs and its output are units too, which have only float32."""
    owners: dict[Node, Unit] = {}
    for attention in attentions(graph):
        if all(_is_ours(node) and not runs_static(node) for node in attention.nodes):
            owners |= dict.fromkeys(attention.nodes, Unit(attention.result, list(attention.nodes)))
    units = []
    for node in graph.graph.nodes:
        if marks.is_constant(node):
            continue
        leader = _leader(node)
        if node not in owners and leader in owners:
            owners[node] = owners[leader]
            owners[node].nodes.append(node)
        unit = owners.setdefault(node, Unit(node, [node]))
        if unit.head is node:
            units.append(unit)
    any_size = _of_any_size(graph)
    for unit in units:
        may_be_half = with_half and any_size.isdisjoint(unit.nodes)
        unit.precisions = _open_precisions(unit, may_be_half, schemes)
    return units


def _of_any_size(graph: GraphModule) -> set[Node]:
    """A model without static ranges bears inputs in any units. So float16 may only come where a norm has set them."""
    if any(map(runs_static, graph.graph.nodes)):
        return set()
    return growing_with(graph, list(filter(is_float32, graph.graph.find_nodes(op="placeholder"))))


def _leader(node: Node) -> Node | None:
    """The node whose precision this one has, whatever is asked for it."""
    if _is_gated_by_itself(node):
        return operand(node, 1)
    if kind_of(node) not in (Kind.CLAMP, Kind.MOVEMENT):
        return None
    source = operand(node)
    if runs_static(source) != runs_static(node):
        return None
    is_fused = kind_of(node) is Kind.CLAMP and Layer.of(source) is not None and sole_user(source) is node
    return source if runs_static(source) or is_fused else None


def _is_gated_by_itself(node: Node) -> bool:
    """Whether this is the product of x * sigmoid(x) in int8, which is one lookup table."""
    if not calls(node, aten.mul.Tensor) or not runs_static(node):
        return False
    source, gate = node.args
    return calls(gate, aten.sigmoid.default) and runs_static(gate) and operand(gate) is source


def _is_ours(node: Node) -> bool:
    """A weight that several methods share stays as it is, or it would be stored twice."""
    is_taken = is_annotated(node) or marks.SHARED_WEIGHT in node.meta
    return choice_of(node).selector == AUTOMATIC and not is_taken


def _open_precisions(unit: Unit, with_half: bool, schemes: Schemes) -> list[Precision]:
    head = unit.head
    present = present_precision(head)
    if not _is_ours(head) or kind_of(head) is Kind.RECURRENT:
        return [present]
    precisions = [present, *schemes(head)]
    if kind_of(head) is not Kind.EMBEDDING:
        precisions.append(FLOAT32)
    has_known_range = not any(marks.NO_RANGE in node.meta for node in unit.nodes)
    first = unit.nodes[0]  # an attention's scores may be float16 where its sum of values cannot
    if with_half and has_known_range and not (half_obstacle(head) and half_obstacle(first)):
        precisions.append(FLOAT16)
    return list(dict.fromkeys(precisions))


def give_precisions(graph: GraphModule, units: Sequence[Unit], precisions: Mapping[str, Precision]) -> None:
    """Plan the graph anew, with these precisions for the units. They may be those of a copy of it."""
    nodes = {node.name: node for node in graph.graph.nodes}
    for unit in units:
        wanted = precisions[unit.name]
        if wanted == unit.precisions[0]:
            continue
        for node in filter(_is_ours, unit.nodes):
            if node.name in nodes:
                nodes[node.name].meta[marks.CHOICE] = _choice(unit.precision_of(node, wanted))
    plan_again(graph)


def _choice(precision: Precision) -> Choice:
    if isinstance(precision, Scheme):
        return Choice(precision, AUTOMATIC)
    return Choice(None, AUTOMATIC, is_half=precision is FLOAT16)
