"""Attention over a long sequence, a few heads at a time: softmax(Q K) V is the cat of the same for slices of the heads.

The scores of all heads at once can be larger than the rest of a program's memory, and pass through no cache.
"""

import math

from torch.fx import GraphModule, Node

from xnnquant.graph.nodes import aten, calls, calls_to, has_fixed_sizes, is_tensor, operand, shape, sole_user

_MOST_SCORES = 1 << 21


def split_large_attention(module: GraphModule) -> None:
    """For a finished graph, float or converted, since the techniques look for attention as a whole."""
    graph = module.graph
    for weights in calls_to(module, aten.softmax.int):
        scores, result = operand(weights), sole_user(weights)
        is_attention = calls(scores, aten.bmm.default) and sole_user(scores) and calls(result, aten.bmm.default)
        if not (result and is_attention and operand(result) is weights and weights.args[1] in (-1, 2)):
            continue
        if not (is_tensor(scores) and has_fixed_sizes(scores)):
            continue
        heads, *sizes = shape(scores)
        if (count := max(_MOST_SCORES // math.prod(sizes), 1)) >= heads:
            continue
        with graph.inserting_before(result):
            pieces = [_some_heads(scores, weights, result, first, first + count) for first in range(0, heads, count)]
            joined = graph.call_function(aten.cat.default, (pieces, 0))
        joined.meta["val"] = result.meta.get("val")
        result.replace_all_uses_with(joined)
        for node in (result, weights, scores):
            graph.erase_node(node)
    module.recompile()


def _some_heads(scores: Node, weights: Node, result: Node, start: int, end: int) -> Node:
    call = scores.graph.call_function
    queries, keys, values = (call(aten.slice.Tensor, (each, 0, start, end)) for each in (*scores.args, result.args[1]))
    return call(aten.bmm.default, (call(weights.target, (call(aten.bmm.default, (queries, keys)), -1)), values))  # type: ignore[arg-type]
