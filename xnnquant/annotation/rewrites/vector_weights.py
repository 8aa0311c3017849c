"""A linear whose weight is a vector, x . w, as one with a matrix of one row.

The partitioner takes such a linear, and the delegate then fails on its shapes.
"""

from torch.fx import GraphModule

from xnnquant.graph import marks
from xnnquant.graph.constants import evaluate
from xnnquant.graph.editing import Builder, computed_calls
from xnnquant.graph.nodes import arguments, aten, is_float32, rank


def vectors_to_matrices(module: GraphModule) -> None:
    for node in filter(is_float32, computed_calls(module, aten.linear.default)):
        source, vector, bias = arguments(node).values()
        if rank(vector) != 1:
            continue
        emit = Builder(module, node)
        if marks.is_constant(vector):
            matrix = emit.constant(evaluate(module, vector)[None].clone())
        else:
            matrix = emit.reshape(vector, [1, *emit.sizes(vector)])
        column = emit(aten.linear.default, emit.as_rows(source), matrix)
        result = emit.reshape(column, emit.sizes(source)[:-1])
        emit.replace(result if bias is None else emit(aten.add.Tensor, result, bias))
