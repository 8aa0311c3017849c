"""The name of each row in a plan or a report. Each of them is a selector too."""

from collections import Counter

from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.operators import row_of
from xnnquant.annotation.rewrites.operands import give_each_call_its_operands
from xnnquant.config.selectors import FILTER, Resolver, choice_of, name_label
from xnnquant.graph import marks, origins
from xnnquant.graph.call_names import numbered, operator_label, step_name
from xnnquant.graph.editing import is_annotated
from xnnquant.graph.layers import any_weight_of, own_weight_path, weight_of


def layer_name(node: Node) -> str:
    """The name that all calls of this layer begin with."""
    return _name_by_weight(node) or operator_label(node)


def _name_by_weight(node: Node) -> str:
    path = own_weight_path(node)
    if path:
        return path.removesuffix(".weight")
    if weight_of(node) and not node.meta.get(marks.HELPER):
        return origins.module_path(node)
    return ""


def row_names(module: GraphModule) -> dict[Node, str]:
    """A name of its own for each operator of a rewritten graph."""
    nodes = [node for node in module.graph.nodes if node.op == "call_function" and not marks.is_constant(node)]
    # The others have a row only in float16, which must not change a number.
    nodes.sort(key=lambda node: not (row_of(node) or any_weight_of(node)))
    calls = {node.meta.get(marks.CALL) for node in nodes}
    blocks = {block for node in nodes for block in origins.prefixes(_name_by_weight(node))[:-1]}
    steps = Counter[str]()
    counts = Counter[str]()
    names = {}
    for node in nodes:
        call = node.meta.get(marks.CALL)
        # The path of a module that borrows a weight would also select the layers that it has of its own.
        is_in_a_block = not own_weight_path(node) and origins.module_path(node) in blocks
        if call and (is_in_a_block or not _name_by_weight(node)):
            steps[call] += 1
            names[node] = step_name(call, steps[call])
            continue
        name = layer_name(node)
        counts[name] += 1
        while numbered(name, counts[name]) in calls:
            counts[name] += 1
        names[node] = numbered(name, counts[name])
    return names


def is_selected_by_its_name(node: Node) -> bool:
    """Such a call keeps its row, even if it is not rewritten to the operators that the delegate has in int8."""
    return marks.CALL in node.meta and choice_of(node).selector == name_label(node.meta[marks.CALL])


def select_rows(module: GraphModule, resolver: Resolver) -> None:
    """Apply the names that only the rewritten graph has, such as that of one layer of an unrolled LSTM."""
    if not resolver.has_unmatched_names():
        return
    choices = resolver.choose_rows(row_names(module))
    for node, choice in choices.items():
        if not is_annotated(node) and choice_of(node).selector != FILTER:
            node.meta[marks.CHOICE] = choice
    if any(choice.asks_for_static for choice in choices.values()):
        give_each_call_its_operands(module)
        module.recompile()
