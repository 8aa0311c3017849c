"""Attention over a long sequence, in pieces: softmax(Q K) V is the cat of the same for slices of the heads and of Q.

The scores of all heads at once can be larger than the rest of a program's memory, and stay in no cache.
"""

import math

from torch.fx import GraphModule, Node, map_arg

from xnnquant.annotation.planning.decisions import mark_as_step
from xnnquant.graph import marks
from xnnquant.graph.editing import Builder
from xnnquant.graph.layers import LINEAR
from xnnquant.graph.nodes import aten, calls, calls_to, has_fixed_sizes, is_tensor, operand, shape, sole_user, value

_FEW_SCORES = 1 << 20


def split_large_attention(module: GraphModule, most_scores: int | None = None) -> None:
    """For a finished graph, float or converted, since the techniques look for attention as a whole.

    By default a piece's scores and weights together are as large as a linear's result. Less would save nothing.
    """
    results = [value(node).numel() for node in calls_to(module, LINEAR) if is_tensor(node) and has_fixed_sizes(node)]
    most_scores = most_scores or max(_FEW_SCORES, max(results, default=0) // 2)
    for weights in calls_to(module, aten.softmax.int):
        nodes = _attention_around(weights)
        if nodes and value(weights).numel() > most_scores:
            emit = Builder(module, nodes[-1])
            emit.replace(_in_pieces(emit, nodes, most_scores))
            for node in reversed(nodes[:-1]):
                module.graph.erase_node(node)
    module.recompile()


def _attention_around(weights: Node) -> list[Node]:
    """Its nodes in running order, from the scores to the result. Empty unless this softmax is a plain attention's."""
    scores = operand(weights)
    is_over_keys = weights.args[1] in (-1, 2)
    if not (calls(scores, aten.bmm.default) and sole_user(scores) and is_over_keys):
        return []
    if not is_tensor(scores) or not has_fixed_sizes(scores):
        return []
    # In float16, the values are summed in chunks: each has a slice of the weights and a product, and those are added.
    chunks = [user for user in weights.users if calls(user, aten.slice.Tensor) and user.args[1] == 2]
    products = []
    for source in chunks or [weights]:
        product = sole_user(source)
        if not calls(product, aten.bmm.default) or operand(product) is not source:
            return []
        products.append(product)
    sums = {sole_user(product) for product in products[1:]}
    if len(products) != len(weights.users) or not all(calls(each, aten.add.Tensor) for each in sums):
        return []
    nodes = sorted({scores, weights, *chunks, *products, *filter(None, sums)})
    return nodes if _is_closed(nodes) else []


def _is_closed(nodes: list[Node]) -> bool:
    """Whether only the last one is read from outside, and only the products read anything from there."""
    inside = set(nodes)
    others = [node for node in nodes if not calls(node, aten.bmm.default)]
    reads_inside = all(inside.issuperset(node.all_input_nodes) for node in others)
    return reads_inside and all(inside.issuperset(node.users) for node in nodes[:-1])


def _in_pieces(emit: Builder, nodes: list[Node], most_scores: int) -> Node:
    scores, result = nodes[0], nodes[-1]
    heads, rows, keys = shape(scores)
    products = [node for node in nodes if calls(node, aten.bmm.default)]

    def cut(source: Node, dim: int, run: range, reader: Node) -> Node:
        piece = emit.slice(source, dim, run.start, len(run))
        return source if piece is source else mark_as_step(piece, reader)

    def cat(pieces: list[Node], dim: int) -> Node:
        return mark_as_step(emit(aten.cat.default, pieces, dim), result) if len(pieces) > 1 else pieces[0]

    groups = []
    for some_heads in _runs(heads, most_scores // (rows * keys)):
        queries = cut(operand(scores), 0, some_heads, scores)
        seconds = {product: cut(operand(product, 1), 0, some_heads, product) for product in products}
        pieces = [
            _attend(emit, nodes, cut(queries, 1, some_rows, scores), seconds)
            for some_rows in _runs(rows, most_scores // keys)
        ]
        groups.append(cat(pieces, 1))
    joined = cat(groups, 0)
    if marks.DECISION in result.meta:
        joined.meta[marks.DECISION] = result.meta[marks.DECISION]
    return joined


def _attend(emit: Builder, nodes: list[Node], queries: Node, seconds: dict[Node, Node]) -> Node:
    """A copy of the attention's nodes, for these queries, and with these second operands for its products."""
    copies = {operand(nodes[0]): queries}
    for node in nodes:
        if node in seconds:
            copy = emit(aten.bmm.default, copies[operand(node)], seconds[node])
        else:
            copy = emit(node.target, *map_arg(node.args, copies.__getitem__))
        copies[node] = mark_as_step(copy, node)
    return copies[nodes[-1]]


def _runs(size: int, longest: int) -> list[range]:
    """As even as they can be."""
    count = math.ceil(size / max(longest, 1))
    length = math.ceil(size / count)
    return [range(start, min(start + length, size)) for start in range(0, size, length)]
