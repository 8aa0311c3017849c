"""The tensors by which the engine judges a graph: floats whose error grows with the error before them.

That is not so after a choice or a random number, so there the tensors before it count.
"""

from collections.abc import Iterable

from torch.fx import GraphModule, Node

from xnnquant.engine.measure.forms import Flow, is_float
from xnnquant.graph import attributes, marks
from xnnquant.graph.nodes import before_observers, inputs_among, is_size, operand


def returned(graph: GraphModule) -> list[Node]:
    """The float outputs. For an index or a truth value, the floats that it is computed from."""
    return _floats_behind(inputs_among(graph.graph.output_node().args))


def judged(graph: GraphModule, flow: Flow) -> list[Node]:
    """Those, what it stores, and what its last choices and random numbers act on. Observers do not change the order."""
    stored = [operand(node, 1) for node in graph.graph.nodes if attributes.is_closing_store(node)]
    chosen_from = [operand(choice) for choice in flow.last_choices()]
    return _floats_behind([*returned(graph), *stored, *chosen_from, *flow.before_last_draws()])


def ending_at(graph: GraphModule, choices: Iterable[Node]) -> GraphModule:
    """A copy that returns what these choices choose from. They may be those of a graph that it was made from."""
    copy = attributes.copy_graph(graph)
    by_name = {node.name: node for node in copy.graph.nodes}
    copy.graph.output_node().args = (tuple(operand(by_name[choice.name]) for choice in choices),)
    return copy


def _floats_behind(ends: Iterable[Node]) -> list[Node]:
    found: dict[Node, Node] = {}
    pending = list(ends)
    for node in pending:
        source = before_observers(node)
        if not is_float(node):
            pending += [each for each in node.all_input_nodes if each not in pending and not is_size(each)]
        elif source.op == "call_function" and not marks.is_constant(source):
            found.setdefault(source, node)
    return list(found.values())
