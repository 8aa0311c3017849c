"""torchvision's `roi_align`, which the runtime lacks, as products with weights that the boxes give.

A bin is the mean of a grid of bilinear samples, and that separates by axis:

    y[box, c, i, j] = sum over r and s of down[box, i, r] across[box, j, s] x[picture of the box, c, r, s]

down[box, i, r] is the mean over the bin's samples p of max(0, 1 - |p - r|). A sample that is more than a pixel outside
counts as zero, and any other is moved inside. On a small map these are two matrix products. On a large one nearly all
weights are zero, so only the pixels around each sample are read.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import GraphModule

from xnnquant.annotation.rewrites.linear_maps import weighted_rows
from xnnquant.graph.editing import Builder, is_editable
from xnnquant.graph.inlining import emit_formula
from xnnquant.graph.nodes import arguments, example_shape, is_float32, is_torchvisions

_PRODUCTS_A_TAP = 8  # on Arm, reading and weighing one value takes as many instructions as this many products
# Several samples in a bin are over half a pixel apart. So four reach one pixel, and one more is for rounding.
_SAMPLES_NEAR_A_PIXEL = 5


def expand_roi_align(module: GraphModule) -> None:
    for node in [node for node in module.graph.nodes if is_torchvisions(node, "roi_align")]:
        if not is_editable(node) or not is_float32(node):
            continue
        given = arguments(node)
        pictures, _, height, width = example_shape(given["input"])
        taps = (2 * given["sampling_ratio"]) ** 2
        products = pictures * height * width / example_shape(node)[-1] + width
        is_sparse = given["sampling_ratio"] > 0 and products > taps * _PRODUCTS_A_TAP
        emit = Builder(module, node)
        emit.leave_module()
        emit.keep_float32("it finds and reads the positions of roi_align")
        emit.replace(emit_formula(emit, _by_taps if is_sparse else _by_matrices, list(given.values())))


def _steps(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)


def _is_positive(x: Tensor) -> Tensor:
    """One or zero. The delegate has no comparisons."""
    return x.ceil().clamp(0, 1)


@dataclass(frozen=True)
class _Axis:
    """The bins of all boxes along one axis. Its tensors broadcast to [boxes, bins, 1, 1]."""

    side: int
    starts: Tensor
    size: Tensor  # of a bin
    samples: Tensor  # in a bin
    ratio: int  # the same as a number, or 0 if it goes by the bin's size

    @staticmethod
    def of(low: Tensor, high: Tensor, side: int, bins: int, ratio: int, is_aligned: bool) -> "_Axis":
        length = high - low if is_aligned else (high - low).clamp(min=1)
        # Dividing by a constant would become a product, whose rounding can add a sample to a box of whole pixels.
        zero = length * 0
        size = length / (zero + bins)
        samples = zero + ratio if ratio > 0 else size.ceil()
        return _Axis(side, low + _steps(bins, low).view(1, -1, 1, 1) * size, size, samples, max(ratio, 0))

    def sample(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """The positions of each bin's samples of these numbers, and their shares in its mean."""
        divisor = self.samples.clamp(min=1)
        positions = self.starts + (numbers + 0.5) * self.size / divisor
        counts = 1 - _is_positive(torch.maximum(-1 - positions, positions - self._everywhere(self.side)))
        if not self.ratio:
            counts = counts * _is_positive(self.samples - numbers)
        return torch.minimum(positions.relu(), self._everywhere(self.side - 1)), counts / divisor

    def _everywhere(self, number: int) -> Tensor:
        return self.size.new_full([1, 1, 1, 1], number)

    def matrix(self) -> Tensor:
        """[boxes, bins, side]."""
        pixels = _steps(self.side, self.size).view(1, 1, 1, -1)
        numbers = _steps(self.ratio or _SAMPLES_NEAR_A_PIXEL, self.size).view(1, 1, -1, 1)
        if not self.ratio:
            spacing = (self.size / self.samples.clamp(min=1)).clamp(min=0.5)
            first = ((pixels - 1 - self.starts) / spacing - 0.5).floor()
            numbers = numbers + torch.minimum(first, self.samples - 1).relu()
        positions, shares = self.sample(numbers)
        return ((1 - (positions - pixels).abs()).relu() * shares).sum(2)

    def taps(self) -> tuple[Tensor, Tensor]:
        """The pixels on both sides of each sample, and their weights, as [boxes, bins, 2 * samples]."""
        positions, shares = self.sample(_steps(self.ratio, self.size).view(1, 1, -1, 1))
        before = positions.floor()
        after = torch.minimum(before + 1, self._everywhere(self.side - 1))
        weights_after = (positions - before) * shares
        weights = torch.cat([shares - weights_after, weights_after], 2)
        return torch.cat([before, after], 2).squeeze(3), weights.squeeze(3)


def _axes(x: Tensor, boxes: Tensor, scale: float, rows: int, columns: int, ratio: int, aligned: bool) -> list[_Axis]:
    corners = (boxes * scale - 0.5 * aligned).view(boxes.shape[0], 5, 1, 1)
    return [
        _Axis.of(corners[:, 2:3], corners[:, 4:5], x.shape[2], rows, ratio, aligned),
        _Axis.of(corners[:, 1:2], corners[:, 3:4], x.shape[3], columns, ratio, aligned),
    ]


def _by_matrices(x: Tensor, boxes: Tensor, *options: object) -> Tensor:
    pictures, channels, height, width = x.shape
    down, across = (axis.matrix() for axis in _axes(x, boxes, *options))  # type: ignore[arg-type]
    count, rows, _ = down.shape
    if not isinstance(pictures, int) or pictures > 1:
        is_own = (1 - (boxes[:, :1].floor() - _steps(pictures, boxes)).abs()).relu()
        down = down.unsqueeze(2) * is_own.view(count, 1, pictures, 1)
    lines = x.permute(0, 2, 1, 3).reshape(1, pictures * height, channels * width)
    by_rows = torch.bmm(down.reshape(1, count * rows, pictures * height), lines)
    result = torch.bmm(by_rows.reshape(count, rows * channels, width), across.transpose(1, 2))
    return result.reshape(count, rows, channels, across.shape[1]).transpose(1, 2).contiguous()


def _by_taps(x: Tensor, boxes: Tensor, *options: object) -> Tensor:
    pictures, channels, height, width = x.shape
    down, across = _axes(x, boxes, *options)  # type: ignore[arg-type]
    lines, line_weights = down.taps()
    places, place_weights = across.taps()
    count, rows, taps = lines.shape
    columns = places.shape[1]
    line_starts = (lines.long() + boxes[:, :1, None].long() * height) * width
    indices = line_starts[:, :, None, :, None] + places.long()[:, None, :, None, :]
    weights = line_weights[:, :, None, :, None] * place_weights[:, None, :, None, :]

    pixels = x.permute(0, 2, 3, 1).reshape(pictures * height * width, channels)
    bins = count * rows * columns
    result = weighted_rows(pixels, indices, weights.reshape(bins, 1, taps * taps))
    return result.reshape(count, rows, columns, channels).permute(0, 3, 1, 2).contiguous()
