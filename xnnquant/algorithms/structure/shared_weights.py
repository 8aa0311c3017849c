"""Which layers of a program's methods have one weight. It is stored once if they all end with the same integers."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterator

from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.graph import marks
from xnnquant.graph.constants import evaluate
from xnnquant.graph.layers import Layer, layers
from xnnquant.planning.decisions import scheme_of


def digest(weight: Tensor) -> str:
    """Values identify a weight, since its names differ from method to method, and folding has made some."""
    return f"{list(weight.shape)} {hashlib.sha256(weight.contiguous().numpy().data).hexdigest()}"


def mark_shared_weights(graphs: Collection[GraphModule]) -> bool:
    """Give each quantized layer whose weight is in another graph too a mark that outlasts edits. True if any has."""
    users: dict[str, list[tuple[GraphModule, Node]]] = defaultdict(list)
    for graph in graphs if len(graphs) > 1 else ():
        for layer in layers(graph):
            if scheme_of(layer.node) and not layer.node.meta.get(marks.HELPER):
                users[digest(evaluate(graph, layer.weight))].append((graph, layer.node))
    shared = {identity: found for identity, found in users.items() if len({graph for graph, _ in found}) > 1}
    for identity, found in shared.items():
        for _, node in found:
            node.meta[marks.SHARED_WEIGHT] = identity
    return bool(shared)


def sharing_layers(graph: GraphModule) -> Iterator[tuple[str, Layer]]:
    for node in graph.graph.nodes:
        if identity := node.meta.get(marks.SHARED_WEIGHT):
            yield identity, Layer(node)


def diverged(graphs: Collection[GraphModule]) -> set[str]:
    """The shared weights that edits have made unequal."""
    forms = defaultdict(set)
    for graph in graphs:
        for identity, layer in sharing_layers(graph):
            forms[identity].add(digest(evaluate(graph, layer.weight)))
    return {identity for identity, found in forms.items() if len(found) > 1}
