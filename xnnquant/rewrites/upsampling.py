"""Nearest upsampling by whole factors, which the delegate lacks, as a depthwise transposed conv of ones."""

import torch
from torch.fx import GraphModule

from xnnquant.graph import marks
from xnnquant.graph.editing import Builder, editable_calls
from xnnquant.graph.nodes import arguments, aten, is_float32, operand, shape, symbolic_count
from xnnquant.rewrites.pooling import as_helper_layer


def expand_nearest_upsampling(module: GraphModule) -> None:
    for node in editable_calls(module, aten.upsample_nearest2d.vec, aten._upsample_nearest_exact2d.vec):
        source, factors = operand(node), arguments(node)["scale_factors"]
        channels, sizes = shape(source)[1], [*shape(source)[2:], *shape(node)[2:]]
        if factors is None and not symbolic_count(sizes):
            factors = [sizes[2] / sizes[0], sizes[3] / sizes[1]]
        if not is_float32(node) or marks.is_constant(node) or factors is None or not isinstance(channels, int):
            continue
        if all(isinstance(factor, int | float) and factor >= 1 and factor % 1 == 0 for factor in factors):
            emit, window = Builder(module, node), [int(factor) for factor in factors]
            ones = emit.constant(torch.ones(channels, 1, *window))
            repeated = emit(aten.conv_transpose2d.input, source, ones, None, window, [0, 0], [0, 0], channels)
            emit.replace(as_helper_layer(repeated))
