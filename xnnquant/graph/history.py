"""Which exported node a node comes from, as torchao's numeric debugger reads it.

The debugger compares an exported node's value with that of the last node that comes from it.
"""

from collections.abc import Hashable, Iterable, Mapping

from torch.fx import GraphModule, Node

from xnnquant.graph.nodes import is_tensor, value
from xnnquant.graph.torch_private import pytree

KEY = "from_node"


def hand_over(origin: Node, node: Node) -> None:
    """Record that `node` now computes the value of `origin`, and no longer its own."""
    if KEY in origin.meta:
        node.meta[KEY] = origin.meta[KEY]


def withdraw(nodes: Iterable[Node]) -> None:
    """Record that these nodes no longer compute an exported node's value, and are steps towards their readers'."""
    for node in sorted(nodes, reverse=True):
        if reader := next((user for user in node.users if user.op == "call_function" and is_tensor(user)), None):
            hand_over(reader, node)


def exported_shapes(module: GraphModule) -> dict[Hashable, str]:
    return {_ancestor(node): _shapes(node) for node in module.graph.nodes if node.op == "call_function"}


def settle(module: GraphModule, exported: Mapping[Hashable, str]) -> None:
    """Where only steps towards an exported node's value are left, count them to the node that reads them."""
    complete: set[Hashable] = set()
    for node in reversed(module.graph.nodes):
        if node.op != "call_function" or (ancestor := _ancestor(node)) in complete:
            continue
        if exported.get(ancestor) == _shapes(node):
            complete.add(ancestor)
        elif reader := next((user for user in node.users if user.op == "call_function"), None):
            hand_over(reader, node)


def _ancestor(node: Node) -> Hashable:
    found, sources = None, node.meta.get(KEY)
    while sources:
        found, sources = (sources[-1].name, sources[-1].graph_id), sources[-1].from_node
    return found


def _shapes(node: Node) -> str:
    return str(pytree.tree_map(lambda leaf: getattr(leaf, "shape", None), value(node)))
