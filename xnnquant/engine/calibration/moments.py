"""Moments of a layer's input, for bias correction and rounding."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from xnnquant.engine.calibration.statistics import RowLimit
from xnnquant.graph.layers import Layer
from xnnquant.graph.nodes import arguments, per_dimension, shape
from xnnquant.graph.products import ProductSum

# Both bound the time that a conv's patches take. With 128 for each image, RegNetY-200MF loses 0.3 dB.
_MOST_GRAM_ROWS = 16384
_PATCHES_PER_IMAGE = 512  # neighbours are much alike, so a bounded sample does better to span more images


@dataclass(frozen=True)
class Window:
    """A conv seen as a linear: each output is a row of the weight times a patch of the input."""

    groups: int
    sides: tuple[tuple[int, int, int, int], ...]  # the span, stride, padding and dilation of each spatial dimension

    @staticmethod
    def of(layer: Layer) -> "Window | None":
        """None for a transposed conv, whose outputs do not all use the same taps."""
        if layer.is_transposed:
            return None
        kernel, given = shape(layer.weight)[2:], arguments(layer.node)
        stride, dilation = (per_dimension(given.get(name, 1), len(kernel)) for name in ("stride", "dilation"))
        spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True)]
        padding = given.get("padding", 0)
        if isinstance(padding, str):
            padding = [span // 2 if padding == "same" else 0 for span in spans]
        sides = zip(spans, stride, per_dimension(padding, len(kernel)), dilation, strict=True)
        return Window(layer.groups, tuple(sides))

    def patches(self, tensor: Tensor) -> Tensor:
        """[groups, positions, inputs of a group * taps], at evenly spread positions."""
        if not (spatial := len(self.sides)):
            return tensor.reshape(1, -1, tensor.shape[-1])
        paddings = [padding for _, _, padding, _ in reversed(self.sides) for _ in range(2)]
        if any(paddings):
            tensor = F.pad(tensor, paddings)
        for dim, (span, stride, _, dilation) in enumerate(self.sides, 2):
            tensor = tensor.unfold(dim, span, stride)[..., ::dilation]
        sizes = tensor.shape[2:-spatial]
        skip = math.ceil((math.prod(sizes) / _PATCHES_PER_IMAGE) ** (1 / spatial))
        tensor = tensor[:, :, *(slice((size - 1) % skip // 2, None, skip) for size in sizes)]
        rows = tensor.movedim(1, 1 + spatial).flatten(0, spatial).flatten(1)
        return rows.unflatten(1, (self.groups, -1)).transpose(0, 1)


class InputMoments:
    def __init__(self, layer: Layer, *, with_gram: bool, device: torch.device | None = None) -> None:
        sizes = shape(layer.weight)
        channels = sizes[0] if layer.is_transposed else sizes[1] * layer.groups
        self.dim, self.window, self._limit = layer.channel_dim, Window.of(layer), RowLimit()
        self.count = self.gram_count = 0
        self.extents = torch.zeros(-self.dim - 1, dtype=torch.float64)  # summed over all rows
        self.total, self.squares = torch.zeros(2, channels, dtype=torch.float64, device=device)
        gram_sizes = layer.groups, *[math.prod(sizes[1:])] * 2
        self._gram = ProductSum(torch.zeros(gram_sizes, device=device)) if with_gram and self.window else None

    @property
    def gram(self) -> Tensor | None:
        return self._gram.total() if self._gram else None

    def row_factors(self, tensor: Tensor) -> Tensor | float:
        return self._limit.factors(tensor) if self.dim == -1 else 1.0

    def add(self, tensor: Tensor) -> Tensor | None:
        """Returns the patches that went into the Gram matrix, if any did."""
        columns = tensor.movedim(self.dim, -1)[None]
        others, rows = tuple(range(columns.dim() - 1)), columns[..., 0].numel()
        self.extents += rows * torch.tensor(tensor.shape[tensor.dim() + self.dim + 1 :])
        self.count += rows
        self.total += columns.sum(others)
        self.squares += columns.square().sum(others)
        if not self.window or self._gram is None or self.gram_count >= _MOST_GRAM_ROWS:
            return None
        patches = self.window.patches(tensor)
        self._gram.add(patches, patches)
        self.gram_count += patches.shape[1]
        return patches

    @property
    def is_usable(self) -> bool:
        return bool(self.count > 0 and self.squares.isfinite().all())

    @property
    def extent(self) -> list[int]:
        """The typical spatial size of the input."""
        return (self.extents / self.count).ceil().int().tolist()

    @property
    def mean(self) -> Tensor:
        return (self.total / self.count).float()

    @property
    def power(self) -> Tensor:
        return (self.squares / self.count).float()
