"""A fixed matrix along one axis, y[..., i, ...] = sum over j of M[i, j] x[..., j, ...], as a linear on that axis.

The matrix is arithmetic, as in a resize or a Fourier transform, and was not learned. Its rows cancel or sum to one,
which rounding would undo, so it never becomes int8, and no technique rounds it. The report lists it under the operator
that it stands for, with no weight. A program stores equal matrices once, at four bytes an entry, so give a large one
in factors.
"""

from torch import Tensor
from torch.fx import Node

from xnnquant.graph import marks
from xnnquant.graph.editing import Builder
from xnnquant.graph.nodes import aten, rank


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
