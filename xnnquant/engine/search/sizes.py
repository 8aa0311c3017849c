"""The one estimate of a program's size."""

import math

from torch.fx import Node

from xnnquant.config.precisions import Precision, activation_dtype
from xnnquant.config.schemes import Scheme
from xnnquant.graph.layers import weight_of
from xnnquant.graph.nodes import shape


def weight_bytes(node: Node, precision: Precision) -> float:
    """Of a layer's weight or a table, with its scales. Any other operator has none."""
    weight = weight_of(node)
    if weight is None:
        return 0
    sizes = shape(weight)
    count = math.prod(sizes)
    if not isinstance(precision, Scheme):
        return activation_dtype(precision).itemsize * count
    grid = precision.weights
    scales = 2 * count / grid.group_size if grid.group_size else 4 * sizes[0]
    return count * grid.bits / 8 + scales
