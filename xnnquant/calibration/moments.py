"""Moments of a layer's input, for bias correction and rounding."""

import copy
import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from xnnquant.calibration.row_limit import RowLimit
from xnnquant.calibration.windows import Window
from xnnquant.graph.attributes import unused_path
from xnnquant.graph.layers import Layer
from xnnquant.graph.nodes import shape

_MOST_GRAM_ROWS = 16384


class InputMoments(nn.Module):
    _is_impure = True  # keeps FX from removing a call whose result nothing reads

    count: Tensor
    extents: Tensor
    total: Tensor
    squares: Tensor
    gram: Tensor | None
    gram_count: Tensor

    def __init__(self, channels: int, dim: int, window: Window | None) -> None:
        super().__init__()
        self.dim, self.window, self._limit = dim, window, RowLimit()
        self.register_buffer("extents", torch.zeros(-dim - 1, dtype=torch.float64))  # summed over all rows
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("total", torch.zeros(channels, dtype=torch.float64))
        self.register_buffer("squares", torch.zeros(channels, dtype=torch.float64))
        self.register_buffer("gram", None)
        self.register_buffer("gram_count", torch.zeros((), dtype=torch.float64))

    @staticmethod
    def of(layer: Layer) -> "InputMoments":
        sizes = shape(layer.weight)
        channels = sizes[0] if layer.is_transposed else sizes[1] * layer.groups
        return InputMoments(channels, layer.channel_dim, Window.of(layer))

    def keep_gram(self, layer: Layer) -> None:
        if self.window and self.gram is None:
            self.gram = torch.zeros(layer.groups, *[math.prod(shape(layer.weight)[1:])] * 2, dtype=torch.float32)

    def row_factors(self, tensor: Tensor) -> Tensor | float:
        return self._limit.factors(tensor) if self.dim == -1 else 1.0

    def forward(self, tensor: Tensor) -> None:
        self.add(tensor * self.row_factors(tensor) if self.dim == -1 else tensor)

    def add(self, tensor: Tensor) -> Tensor | None:
        """Returns the patches that went into the Gram matrix, if any did."""
        columns = tensor.movedim(self.dim, -1)[None]
        others, rows = tuple(range(columns.dim() - 1)), columns[..., 0].numel()
        self.extents += rows * torch.tensor(tensor.shape[tensor.dim() + self.dim + 1 :])
        self.count += rows
        self.total += columns.sum(others)
        self.squares += columns.square().sum(others)
        if not self.window or self.gram is None or self.gram_count >= _MOST_GRAM_ROWS:
            return None
        patches = self.window.patches(tensor)
        self.gram.baddbmm_(patches.mT, patches)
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


def record_moments(module: GraphModule, layer: Layer, *, with_gram: bool) -> None:
    """Layers that read the same tensor in the same way share their moments."""
    if (moments := find_moments(module, layer)) is None:
        moments, name = InputMoments.of(layer), unused_path(module, "moments")
        module.add_module(name, moments)
        with module.graph.inserting_before(layer.node):
            module.graph.call_module(name, (layer.input,))
    if with_gram:
        moments.keep_gram(layer)


def _moments_at(module: GraphModule, node: Node) -> InputMoments | None:
    found = module.get_submodule(str(node.target)) if node.op == "call_module" else None
    return found if isinstance(found, InputMoments) else None


def find_moments(module: GraphModule, layer: Layer) -> InputMoments | None:
    found = filter(None, (_moments_at(module, user) for user in layer.input.users))
    return next((each for each in found if (each.dim, each.window) == (layer.channel_dim, Window.of(layer))), None)


def remove_moments(module: GraphModule) -> None:
    for node in list(module.graph.find_nodes(op="call_module")):
        if _moments_at(module, node):
            module.graph.erase_node(node)
            delattr(module, node.target)


def pooled_moments(parts: Sequence[InputMoments]) -> InputMoments:
    """What one layer would have seen on all the data of these."""
    total = copy.deepcopy(parts[0])
    for part in parts[1:]:
        total.gram = None if part.gram is None else total.gram
        for name, buffer in total.named_buffers():
            buffer += part.get_buffer(name)
    return total


def sum_over_ranks(moments: Sequence[InputMoments]) -> None:
    """With one collective for each dtype."""
    buffers = [buffer for each in moments for buffer in each.buffers()]
    for dtype in (torch.float64, torch.float32) if dist.is_available() and dist.is_initialized() else ():
        if parts := [buffer for buffer in buffers if buffer.dtype == dtype]:
            packed = torch.cat([part.flatten() for part in parts])
            dist.all_reduce(packed)
            for part, total in zip(parts, packed.split([part.numel() for part in parts]), strict=True):
                part.copy_(total.view_as(part))
