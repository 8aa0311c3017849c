"""Nearest upsampling by whole factors, which the delegate lacks, as two cats: one repeats pixels, the other rows.

They work on the channels-last form, where each copy is long. A depthwise transposed conv is several times slower.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from xnnquant.annotation.rewrites.resizing import has_a_fixed_matrix, has_rounded_sizes
from xnnquant.graph import marks
from xnnquant.graph.editing import Builder, can_reshape_to, editable_calls
from xnnquant.graph.nodes import arguments, aten, has_fixed_sizes, is_float32, operand, shape, symbolic_count

_AS_2D = {
    aten.upsample_nearest1d.vec: aten.upsample_nearest2d.vec,
    aten._upsample_nearest_exact1d.vec: aten._upsample_nearest_exact2d.vec,
    aten.upsample_linear1d.vec: aten.upsample_bilinear2d.vec,
}


def lift_1d_upsampling(module: GraphModule) -> None:
    """Lowering would make gathers of it. As a picture of width one, it can run in the delegate."""
    for node in editable_calls(module, *_AS_2D):
        if not is_float32(node) or marks.is_constant(node) or not _is_faster_as_a_picture(node):
            continue
        given = arguments(node)
        emit = Builder(module, node)
        given["input"] = emit(aten.unsqueeze.default, operand(node), 3)
        if given["scale_factors"]:
            given["scale_factors"] = [*given["scale_factors"], 1.0]
        else:
            given["output_size"] = [*given["output_size"], 1]
        emit.replace(emit(aten.squeeze.dim, emit(_AS_2D[node.target], *given.values()), 3))


def _is_faster_as_a_picture(node: Node) -> bool:
    if node.target == aten.upsample_linear1d.vec:
        return has_fixed_sizes(node) and (has_a_fixed_matrix(node, 2) or not has_rounded_sizes(node))
    return node.target == aten.upsample_nearest1d.vec or _repeats(node, 2) is not None


def expand_nearest_upsampling(module: GraphModule) -> None:
    for node in editable_calls(module, aten.upsample_nearest2d.vec, aten._upsample_nearest_exact2d.vec):
        source = operand(node)
        if not is_float32(node) or marks.is_constant(node) or not can_reshape_to(shape(source)):
            continue
        down = _repeats(node, 2)
        across = _repeats(node, 3)
        if down is None or across is None or down == across == 1:
            continue
        emit = Builder(module, node)
        batch, channels, height, width = emit.sizes(source)
        rows = emit.product([batch, height])
        pixels = emit.reshape(emit.permute(source, [0, 2, 3, 1]), [rows, width, channels])
        wide = emit(aten.cat.default, [pixels] * across, 2)
        lines = emit.reshape(wide, [rows, emit.product([width, across, channels])])
        tall = emit(aten.cat.default, [lines] * down, 1)
        image = emit.reshape(tall, [batch, emit.product([height, down]), emit.product([width, across]), channels])
        for dim, size in enumerate(shape(node)[2:], 1):
            if isinstance(size, int):
                image = emit.slice(image, dim, 0, size)
        emit.replace(emit.permute(image, [0, 3, 1, 2]))


def _repeats(node: Node, dim: int) -> int | None:
    """How often each line is repeated, if that is the same for all but the last, as from 13 lines to 25."""
    factors = arguments(node)["scale_factors"]
    if factors:
        factor = factors[dim - 2]
        return int(factor) if isinstance(factor, int | float) and factor >= 1 and factor % 1 == 0 else None
    inputs = shape(operand(node))[dim]
    outputs = shape(node)[dim]
    if symbolic_count([*shape(operand(node))[2:], *shape(node)[2:]]) or outputs < inputs:
        return None
    count = math.ceil(outputs / inputs)
    if outputs % inputs == 0:
        return count
    module: Any = node.graph.owning_module
    if module.meta.get(marks.FEWER_REWRITES) or "exact" in str(node.target):
        return None
    read = F.interpolate(torch.arange(inputs, dtype=torch.float32).view(1, 1, -1), outputs).flatten()
    return count if read.long().equal(torch.arange(outputs) // count) else None
