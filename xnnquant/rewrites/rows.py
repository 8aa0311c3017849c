"""Float work along the last dimension as small linears, so that a transformer's block stays in one delegate.

The delegate has no mean over that dimension, and no slice of a tensor whose size varies. But mean(x) = x u for a column
u of equal entries, and a cat of slices of x, some negated, as in a rotary embedding, is x P for a matrix P of 0 and ±1.
These come after accuracy recovery, which looks for the norms as they were written. They add float linears that the
model does not have, so they are only for a length that varies, as in a model that generates.
"""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.graph import marks
from xnnquant.graph.constants import evaluate
from xnnquant.graph.editing import Builder
from xnnquant.graph.nodes import arguments, aten, calls, calls_to, has_fixed_sizes, is_float32, operand, rank, shape

_WIDEST_SHUFFLE = 256  # its cost grows with the square of the width


def keep_rows_in_the_delegate(module: GraphModule) -> None:
    for node in calls_to(module, aten.mean.dim):
        is_norm = _is_row_work(node, arguments(node)["dim"]) and arguments(node)["keepdim"] and squared(operand(node))
        if is_norm and not has_fixed_sizes(node):
            _mean_of_squares(Builder(module, node), node)
    for node in calls_to(module, aten.cat.default):
        if _is_row_work(node, [arguments(node)["dim"]]) and not has_fixed_sizes(node):
            _shuffle(module, node)
    module.graph.eliminate_dead_code()


def squared(node: Node) -> Node | None:
    """The tensor whose square this is."""
    is_square = (
        (calls(node, aten.pow.Tensor_Scalar) and node.args[1] == 2)
        or (calls(node, aten.mul.Tensor) and node.args[0] is node.args[1])
        or calls(node, aten.square.default)
    )
    return operand(node) if is_square else None


def _is_row_work(node: Node, dims: list[int] | None) -> bool:
    is_float = is_float32(node) and not getattr(node.meta.get(marks.DECISION), "scheme", None)
    return is_float and rank(node) > 1 and [dim % rank(node) for dim in dims or ()] == [rank(node) - 1]


def _times(emit: Builder, source: Node, matrix: Tensor) -> Node:
    return emit(aten.linear.default, source, emit.constant(matrix.T.contiguous()))


def _mean_of_squares(emit: Builder, mean: Node) -> None:
    source, width = operand(operand(mean)), shape(operand(mean))[-1]
    if isinstance(width, int) and is_float32(source):
        squares = emit(aten.mul.Tensor, source, source)
        emit.replace(_times(emit, squares, torch.full([width, 1], 1 / width, dtype=torch.float32)))


def _shuffle(module: GraphModule, cat: Node) -> None:
    pieces = [operand(part) if calls(part, aten.neg.default) else part for part in cat.all_input_nodes]
    if not all(calls(piece, aten.slice.Tensor) and len(piece.all_input_nodes) == 1 for piece in pieces):
        return
    source, *others = {operand(piece) for piece in pieces}
    width, is_along_rows = shape(source)[-1], all(_is_row_work(piece, [arguments(piece)["dim"]]) for piece in pieces)
    if not others and is_along_rows and isinstance(width, int) and width <= _WIDEST_SHUFFLE:
        identity = torch.eye(width, dtype=torch.float32).view(*[1] * (rank(source) - 2), width, width)
        emit = Builder(module, cat)
        emit.replace(_times(emit, source, evaluate(module, cat, {source: identity}).flatten(0, -2)))
