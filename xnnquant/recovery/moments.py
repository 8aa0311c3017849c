"""Moments of a layer's input, streamed during calibration for bias correction and rounding."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from xnnquant.graph.layers import Layer
from xnnquant.graph.nodes import operand, shape
from xnnquant.recovery.windows import Window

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
        self.dim, self.window = dim, window
        self.register_buffer("extents", torch.zeros(-dim - 1, dtype=torch.float64))  # summed over all rows
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("total", torch.zeros(channels, dtype=torch.float64))
        self.register_buffer("squares", torch.zeros(channels, dtype=torch.float64))
        self.register_buffer("gram", None)
        self.register_buffer("gram_count", torch.zeros((), dtype=torch.float64))

    def forward(self, tensor: Tensor) -> None:
        columns = tensor.movedim(self.dim, -1)[None]
        others, rows = tuple(range(columns.dim() - 1)), columns[..., 0].numel()
        self.extents += rows * torch.tensor(tensor.shape[tensor.dim() + self.dim + 1 :])
        self.count += rows
        self.total += columns.sum(others)
        self.squares += columns.square().sum(others)
        if self.window and self.gram is not None and self.gram_count < _MOST_GRAM_ROWS:
            patches = self.window.patches(tensor)
            self.gram.baddbmm_(patches.mT, patches)
            self.gram_count += patches.shape[1]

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


def insert_tap(module: GraphModule, layer: Layer, with_gram: bool, number: int) -> None:
    """Layers that read the same tensor in the same way share a tap."""
    tap, sizes = find_tap(module, layer), shape(layer.weight)
    if tap is None:
        tap = InputMoments(
            sizes[0] if layer.is_transposed else sizes[1] * layer.groups, layer.channel_dim, Window.of(layer)
        )
        module.add_module(f"tap_{number}", tap)
        with module.graph.inserting_before(layer.node):
            module.graph.call_module(f"tap_{number}", (layer.input,))
    if with_gram and tap.window and tap.gram is None:
        tap.gram = torch.zeros(layer.groups, *[math.prod(sizes[1:])] * 2)


def _tap_at(module: GraphModule, node: Node) -> InputMoments | None:
    found = module.get_submodule(str(node.target)) if node.op == "call_module" else None
    return found if isinstance(found, InputMoments) else None


def find_tap(module: GraphModule, layer: Layer) -> InputMoments | None:
    taps = filter(None, (_tap_at(module, user) for user in operand(layer.node).users))
    return next((tap for tap in taps if (tap.dim, tap.window) == (layer.channel_dim, Window.of(layer))), None)


def remove_taps(module: GraphModule) -> None:
    for node in list(module.graph.find_nodes(op="call_module")):
        if _tap_at(module, node):
            module.graph.erase_node(node)
            delattr(module, node.target)


def merge_taps(taps: Sequence[InputMoments]) -> None:
    """Sum over all ranks, with one collective for each dtype."""
    buffers = [buffer for tap in taps for buffer in tap.buffers()]
    for dtype in (torch.float64, torch.float32) if dist.is_available() and dist.is_initialized() else ():
        if parts := [buffer for buffer in buffers if buffer.dtype == dtype]:
            packed = torch.cat([part.flatten() for part in parts])
            dist.all_reduce(packed)
            for part, total in zip(parts, packed.split([part.numel() for part in parts]), strict=True):
                part.copy_(total.view_as(part))
