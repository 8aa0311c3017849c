"""torchvision's deformable conv, which the runtime lacks, as a `grid_sample` and a 1 x 1 conv.

y[p] = sum over the taps k of W[k] mask[k, p] x(p * stride - padding + k * dilation + offset[k, p]), where x is read
bilinearly and is zero outside. The samples of all taps become the channels of the conv.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from xnnquant.graph.editing import Builder, is_editable
from xnnquant.graph.layers import is_deformable_conv
from xnnquant.graph.nodes import arguments, aten, has_fixed_sizes, is_float32, operand, shape, value

_BILINEAR, _ZEROS_OUTSIDE = 0, 0


def expand_deformable_convs(module: GraphModule) -> None:
    for node in list(filter(is_deformable_conv, module.graph.nodes)):
        if not is_editable(node) or not is_float32(node) or not has_fixed_sizes(operand(node, 1)):
            continue
        given = arguments(node)
        sampling = Builder(module, node)
        sampling.keep_float32("it finds and reads the positions of a deformable conv")
        samples = _samples(sampling, given)

        emit = Builder(module, node)
        weight = emit(aten.flatten.using_ints, given["weight"], 1)
        weight = emit.reshape(weight, [*shape(weight), 1, 1])
        emit.replace(emit(aten.conv2d.default, samples, weight, given["bias"], [1, 1], [0, 0], [1, 1], given["groups"]))


def _samples(emit: Builder, given: dict[str, Any]) -> Node:
    """As [batch, channels * taps, rows, columns]. Each group of channels has its own offsets, and joins the batch."""
    batch, _, height, width = emit.sizes(given["input"])
    _, _, rows, columns = emit.sizes(given["offset"])
    _, _, kernel_rows, kernel_columns = shape(given["weight"])
    channels = shape(given["input"])[1]
    taps = kernel_rows * kernel_columns
    pictures = emit.product([batch, given["offset_groups"]])

    offsets = emit.reshape(given["offset"], [pictures, taps, 2, rows, columns])
    tap_rows = torch.arange(kernel_rows).repeat_interleave(kernel_columns) * given["dilation_h"] - given["pad_h"]
    tap_columns = torch.arange(kernel_columns).repeat(kernel_rows) * given["dilation_w"] - given["pad_w"]
    down = _coordinates(emit, offsets, 0, tap_rows, given["stride_h"], height)
    across = _coordinates(emit, offsets, 1, tap_columns, given["stride_w"], width)
    pairs = emit.permute(emit(aten.cat.default, [across, down], 2), [0, 1, 3, 4, 2])
    pixels = emit.product([rows, columns])
    grid = emit.reshape(pairs, [pictures, taps, pixels, 2])

    source = emit.reshape(given["input"], [pictures, channels // given["offset_groups"], height, width])
    samples = emit(aten.grid_sampler.default, source, grid, _BILINEAR, _ZEROS_OUTSIDE, False)
    if given["use_mask"]:
        samples = emit(aten.mul.Tensor, samples, emit.reshape(given["mask"], [pictures, 1, taps, pixels]))
    return emit.reshape(samples, [batch, channels * taps, rows, columns])


def _coordinates(emit: Builder, offsets: Node, axis: int, taps: torch.Tensor, stride: int, side: int | Node) -> Node:
    """Along one axis, as `grid_sample` takes them: the centre of pixel i is at (2 i + 1) / side - 1."""
    count = emit.sizes(offsets)[3 + axis]
    steps = emit(aten.arange.default, count, dtype=torch.float32, device=value(offsets).device)
    steps = emit.reshape(steps, [count, 1] if axis == 0 else [1, count])
    centres = emit.constant((taps + 0.5).view(1, -1, 1, 1, 1))
    undeformed = emit(aten.add.Tensor, emit(aten.mul.Tensor, steps, float(stride)), centres)
    positions = emit(aten.add.Tensor, emit.slice(offsets, 2, axis, 1), undeformed)
    return emit(aten.sub.Tensor, emit(aten.div.Tensor, emit(aten.mul.Tensor, positions, 2.0), side), 1.0)
