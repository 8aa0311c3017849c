"""A weighted sum of bilinear samples, as in deformable attention, as one product for each query.

    y[n, c, q] = sum over p of a[n, q, p] grid_sample(x)[n, c, q, p] = sum over p and k of a[n, q, p] w[k] x[k, c]

The k are the four pixels around a sample, with zeros outside the map, and w has their shares. Outside the delegate,
those pixels are only copied: one by one, or where there are many samples, from a table that has each four side by side.
That alone is slower than the portable kernel. It pays by what the model does next, on rows of only a few points.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.graph import marks
from xnnquant.graph.constants import folded
from xnnquant.graph.editing import Builder, computed_calls, is_editable
from xnnquant.graph.inlining import emit_formula
from xnnquant.graph.nodes import arguments, aten, calls, has_fixed_sizes, is_float32, operand, rank, shape, sole_user

_BILINEAR, _ZEROS_OUTSIDE = 0, 0
_MARGIN = 2  # a sample that is further out reads only zeros
_MOST_PIXELS = 1 << 24  # their positions are computed in float32
_MOST_COPIED = 1 << 25  # elements. They take four times the memory of the samples.

# Instructions on a Cortex-A76. A pair is for one sample, and for each of its channels.
_PORTABLE_SAMPLE = 90, 16
_PORTABLE_SUM = 20  # for each row of points
_PORTABLE_JOIN = 30  # for each piece of such a row
_SAMPLE = 290, 8
_COORDINATES = 150  # for each sample
_COORDINATE_CALLS = 80_000
_MAP_ELEMENT = 5
_TABLE_ELEMENT = 16
_TABLE_SAVING = 170  # for each sample


def sum_samples_by_products(module: GraphModule) -> None:
    for total in computed_calls(module, aten.sum.dim_IntList):
        given = arguments(total)
        product = given["self"]
        if given["dim"] in ([-1], [3]) and not given["dtype"] and _is_a_step(product, aten.mul.Tensor):
            left, right = product.args
            joined, weights = (left, right) if _samplers_in(left) else (right, left)
            _rewrite(Builder(module, total), joined, weights)


def _rewrite(emit: Builder, joined: Node, weights: Node) -> None:
    samplers = _samplers_in(joined)
    if not samplers or not _weighs_all_channels_alike(weights, joined):
        return
    maps = [operand(each) for each in samplers]
    grids = [operand(each, 1) for each in samplers]
    portable, one_by_one, from_a_table = _costs(maps, joined, has_fixed_grids=all(map(marks.is_constant, grids)))
    if portable <= min(one_by_one, from_a_table):
        return
    has_table = from_a_table < one_by_one
    geometry = list(map(emit.constant, _geometry(samplers)))
    reads = emit_formula(emit, _indices_and_shares, [grids, weights, geometry, has_table])
    sums = emit_formula(emit, _summed, [maps, *(folded(emit, each) for each in reads), has_table])
    emit.replace(emit.reshape(sums, shape(emit.origin)))


def _is_a_step(node: Node, target: object) -> bool:
    """Whether it calls this, for one reader."""
    is_plain = calls(node, target) and is_float32(node) and has_fixed_sizes(node)
    return is_plain and sole_user(node) is not None and is_editable(node)


def _samplers_in(joined: Node) -> list[Node]:
    """The `grid_sample`s whose points this has side by side, by a cat or by a flattened stack."""
    parts = [joined]
    cat = operand(joined) if _is_a_step(joined, aten.reshape.default) else joined
    if _is_a_step(cat, aten.cat.default) and arguments(cat)["dim"] % rank(cat) == 3:
        parts = list(arguments(cat)["tensors"])
        if any(shape(part)[:3] != shape(joined)[:3] for part in parts):
            return []
        parts = [operand(part) if _is_a_step(part, aten.reshape.default) else part for part in parts]
    are_samplers = all(_is_bilinear(part) and shape(part)[:3] == shape(joined)[:3] for part in parts)
    return parts if are_samplers and rank(joined) == 4 else []


def _is_bilinear(node: Node) -> bool:
    if not _is_a_step(node, aten.grid_sampler.default) or rank(node) != 4 or not has_fixed_sizes(operand(node)):
        return False
    given = arguments(node)
    return (given["interpolation_mode"], given["padding_mode"]) == (_BILINEAR, _ZEROS_OUTSIDE)


def _weighs_all_channels_alike(weights: Node, samples: Node) -> bool:
    batch, _, queries, points = shape(samples)
    return is_float32(weights) and shape(weights) == (batch, 1, queries, points)


def _costs(maps: Sequence[Node], joined: Node, *, has_fixed_grids: bool) -> tuple[float, float, float]:
    """Of the model's own operators, of reading the pixels one by one, and of reading them from a table."""
    batch, channels, queries, points = shape(joined)
    samples = batch * queries * points
    pixels = sum(_pixels(shape(each)) for each in maps)

    def of_all_samples(each: int, a_channel: int) -> int:
        return samples * (each + a_channel * channels)

    rows = batch * channels * queries
    pieces = len(maps) if len(maps) > 1 else 0
    portable = of_all_samples(*_PORTABLE_SAMPLE) + rows * (_PORTABLE_SUM + pieces * _PORTABLE_JOIN)
    if pixels > _MOST_PIXELS or 4 * channels * samples > _MOST_COPIED:
        return portable, math.inf, math.inf
    one_by_one = of_all_samples(*_SAMPLE) + pixels * channels * _MAP_ELEMENT
    if not has_fixed_grids:
        one_by_one += _COORDINATE_CALLS + samples * _COORDINATES
    return portable, one_by_one, one_by_one + pixels * channels * _TABLE_ELEMENT - samples * _TABLE_SAVING


def _pixels(sizes: Sequence[int]) -> int:
    """Of a map with its margins. The one before a line or a picture also comes after the one before it."""
    batch, _, height, width = sizes
    return (batch * (height + _MARGIN) + _MARGIN) * (width + _MARGIN) + _MARGIN


def _geometry(samplers: Sequence[Node]) -> list[Tensor]:
    """The constants of `_indices_and_shares`, for each point. A map with its margins is scaled to span 0 to 1."""
    by_point = []
    first_row = 0
    for sampler in samplers:
        sizes = shape(operand(sampler))
        batch, _, height, width = sizes
        sides = torch.tensor([width, height], dtype=torch.float64)
        extents = sides + _MARGIN
        scales = (sides - int(arguments(sampler)["align_corners"])) / 2 / extents
        shifts = ((sides - 1) / 2 + _MARGIN) / extents
        starts = first_row + torch.arange(batch) * extents.prod()
        by_point += [(scales, shifts, extents, extents[:1], starts)] * shape(sampler)[3]
        first_row += _pixels(sizes)
    *by_axis, starts = (torch.stack(each, 1).unsqueeze(2).float() for each in zip(*by_point, strict=True))
    return [*by_axis, starts.transpose(0, 1).contiguous()]


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]


def _with_margins(picture: Tensor) -> Tensor:
    """As [pixels, channels]."""
    batch, channels, height, _ = picture.shape
    lines = picture.reshape(batch, channels, -1).permute(0, 2, 1).reshape(batch, height, -1)
    pixels = F.pad(lines, (_MARGIN * channels, 0, _MARGIN, 0)).reshape(-1, channels)
    return F.pad(pixels, (0, 0, 0, _pixels(picture.shape) - len(pixels)))


def _table(levels: list[Tensor], widths: list[int]) -> Tensor:
    upper = _joined(levels, 0)
    lines = [width + _MARGIN for width in widths]
    lower = _joined([F.pad(level[line:], (0, 0, 0, line)) for level, line in zip(levels, lines, strict=True)], 0)
    return torch.cat([upper[:-1], lower[:-1], upper[1:], lower[1:]], 1)


def _indices_and_shares(
    grids: list[Tensor], weights: Tensor, geometry: list[Tensor], has_table: bool
) -> tuple[Tensor, Tensor]:
    """For each query. Until then the tensors are [axis or pixel, point, query], so that arithmetic has long runs."""
    scales, shifts, extents, line_lengths, starts = geometry
    batch, _, queries, points = weights.shape
    count = batch * queries
    coordinates = _joined([grid.reshape(count, -1, 2) for grid in grids], 1).permute(2, 1, 0)
    positions = (coordinates * scales + shifts).clamp(0.0, 1.0) * extents
    corners = positions.floor()
    rows = (corners[:1] + corners[1:] * line_lengths).reshape(points, batch, queries) + starts
    rows = rows.reshape(1, points, count)
    if not has_table:
        left = torch.cat([rows, rows + line_lengths])
        rows = torch.cat([left, left + 1])
    indices = rows.permute(2, 1, 0).reshape(count, -1).long().clamp(min=0)  # a NaN has no integer

    fractions = positions - corners
    whole = weights.reshape(1, count, points).permute(0, 2, 1)
    below = whole * fractions[1:]
    by_line = torch.cat([whole - below, below])
    right = by_line * fractions[:1]
    shares = torch.cat([by_line - right, right])
    return indices, shares.permute(2, 1, 0).reshape(count, 1, 4 * points)


def _summed(maps: list[Tensor], indices: Tensor, shares: Tensor, has_table: bool) -> Tensor:
    batch, channels, _, _ = maps[0].shape
    levels = list(map(_with_margins, maps))
    if has_table:
        table = _table(levels, [each.shape[3] for each in maps])
        pixels = F.embedding(indices, table).reshape(len(indices), -1, channels)
    else:
        pixels = F.embedding(indices, _joined(levels, 0))
    return torch.bmm(shares, pixels).reshape(batch, -1, channels).permute(0, 2, 1)
