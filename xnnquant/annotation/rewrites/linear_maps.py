"""A fixed matrix along one axis, y[..., i, ...] = sum over j of M[i, j] x[..., j, ...], as a linear on that axis.

The matrix is arithmetic, as in a resize or a Fourier transform, and was not learned. Its rows cancel or sum to one,
which rounding would undo, so it never becomes int8, and no technique rounds it. The report lists it under the operator
that it stands for, with no weight. A program stores equal matrices once, at four bytes an entry, so give a large one
in factors.
"""

import math

import torch
from torch import Tensor
from torch.fx import Node

from xnnquant.graph import marks
from xnnquant.graph.editing import Builder
from xnnquant.graph.nodes import aten, rank

_BLOCK_INPUTS = 32  # with fewer, the slices and the cat would take longer than the products that they save
_MOST_BLOCKS = 32  # each takes time to lower
_TILE_OUTPUTS = 16  # the float kernel computes so many at a time


def apply_matrix(emit: Builder, source: Node, matrix: Tensor, dim: int, purpose: str) -> Node:
    """Multiply each line of `source` along `dim` by `matrix`, of [outputs, inputs]. The other sizes may be variable.

    Compute `matrix` in float64. The `purpose`, such as "a bicubic resize", is for the report. Any `dim` but the last
    costs two transposes, of which the later passes drop those that cancel.
    """
    dim %= rank(source)
    order = [other for other in range(rank(source)) if other != dim] + [dim]
    weight = emit.constant(matrix.float().contiguous())
    product = emit(aten.linear.default, emit.permute(source, order), weight)
    product.meta[marks.HELPER] = True
    product.meta[marks.KEEP_FLOAT] = f"it applies the fixed matrix of {purpose}"
    return emit.permute(product, [order.index(each) for each in range(len(order))])


def apply_banded_matrix(emit: Builder, source: Node, matrix: Tensor, dim: int, purpose: str) -> Node:
    """The same for a matrix that is zero away from its diagonal. Each block of its rows reads only what it needs."""
    outputs, inputs = matrix.shape
    dim %= rank(source)
    order = [other for other in range(rank(source)) if other != dim] + [dim]
    lines = emit.permute(source, order)
    pieces = []
    has_blocks = inputs >= 2 * _BLOCK_INPUTS
    count = min(inputs / _BLOCK_INPUTS, _MOST_BLOCKS) if has_blocks else 1
    for block in matrix.split(math.ceil(outputs / count / _TILE_OUTPUTS) * _TILE_OUTPUTS):
        read = (block.any(0).nonzero().flatten().tolist() or [0]) if has_blocks else range(inputs)
        part = emit.slice(lines, -1, read[0], read[-1] + 1 - read[0])
        pieces.append(apply_matrix(emit, part, block[:, read[0] : read[-1] + 1], -1, purpose))
        pieces[-1].meta[marks.TAPS] = None
    joined = pieces[0]
    if len(pieces) > 1:
        joined = emit(aten.cat.default, pieces, rank(source) - 1)
        joined.meta[marks.KEEP_FLOAT] = pieces[0].meta[marks.KEEP_FLOAT]
    return emit.permute(joined, [order.index(each) for each in range(len(order))])


def weighted_rows(rows: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """A formula for a sparse matrix. Each of the `weights`, [sums, 1, terms], goes with a row that `indices` picks."""
    sums, _, terms = weights.shape
    picked = rows.index_select(0, indices.reshape(math.prod(indices.shape)))
    return torch.bmm(weights, picked.reshape(sums, terms, rows.shape[-1]))
