"""What XNNPACK runs in int8, and on what conditions. Adding an operator is one row here and one test.

Its cost follows from the kernel that `kernels.py` gives it.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from xnnquant.annotation.planning import conditions
from xnnquant.annotation.rewrites.no_ops import DROPOUTS
from xnnquant.graph import layers
from xnnquant.graph.nodes import aten


class Kind(enum.Enum):
    """How an operator's tensors are quantized. The value is its description in the docs."""

    LAYER = "quantized weights, with static or dynamic activations"
    EMBEDDING = "a quantized table, outside the delegate"
    RECURRENT = "dynamic: quantized weights; static: int8 input and output"
    ARITHMETIC = "int8, with a scale of its own"
    JOIN = "int8, with one scale for all inputs and the result"
    CLAMP = "fused into the layer before, or int8 when its input is"
    MOVEMENT = "int8 at its input's scale, when its input is int8"
    TABLE = "one lookup table, when its input and its readers are int8"
    UNSUPPORTED = "float"


@dataclass(frozen=True)
class Row:
    name: str  # in reports and the docs, and the start of its tests' names
    kind: Kind
    targets: tuple[Any, ...]  # the overloads that the graph has after the rewrites
    spellings: tuple[Callable[..., Any], ...]  # as users write it, for `get_supported_operators`
    limits: str = ""  # for the docs
    obstacle: Callable[[Node], str | None] = lambda _: None  # why this call cannot be int8


def _lookup_table(name: str, *spellings: Callable[..., Any]) -> Row:
    """The row of `aten.<name>`, a function of each element alone."""
    return Row(name, Kind.TABLE, (getattr(aten, name).default,), spellings)


_CONTROL_FLOW = tuple(getattr(torch.ops.higher_order, name) for name in ("cond", "while_loop", "scan", "map_impl"))

ROWS = (
    Row(
        "linear",
        Kind.LAYER,
        (layers.LINEAR,),
        (nn.Linear, F.linear),
        "Also a matmul or einsum with a weight. The only layer with 4-bit weights.",
        conditions.layer,
    ),
    Row(
        "conv2d",
        Kind.LAYER,
        layers.CONV2D,
        (nn.Conv2d, nn.Conv3d, F.conv2d, F.conv3d),
        "Dynamic: not depthwise, more than one input channel, and no even kernel with padding='same'.",
        conditions.layer,
    ),
    Row(
        "conv1d",
        Kind.LAYER,
        layers.CONV1D,
        (nn.Conv1d, F.conv1d),
        "Static only. In QAT, one variable size.",
        conditions.layer,
    ),
    Row(
        "conv_transpose",
        Kind.LAYER,
        layers.TRANSPOSED,
        (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d, F.conv_transpose1d, F.conv_transpose2d),
        "With groups, weights are per tensor. Dynamic: 2-D without groups.",
        conditions.layer,
    ),
    Row(
        "embedding",
        Kind.EMBEDDING,
        (aten.embedding.default,),
        (nn.Embedding, nn.EmbeddingBag, F.embedding, F.embedding_bag),
        "Needs the quantized kernel library.",
        conditions.embedding,
    ),
    Row(
        "recurrent", Kind.RECURRENT, layers.RECURRENT, (nn.LSTM, nn.GRU, nn.RNN), "A variable length is always dynamic."
    ),
    Row("add", Kind.ARITHMETIC, (aten.add.Tensor,), (torch.add,), obstacle=conditions.arithmetic),
    Row("sub", Kind.ARITHMETIC, (aten.sub.Tensor,), (torch.sub,), obstacle=conditions.arithmetic),
    Row(
        "mul", Kind.ARITHMETIC, (aten.mul.Tensor,), (torch.mul,), "Also division by a constant.", conditions.arithmetic
    ),
    Row(
        "mean",
        Kind.ARITHMETIC,
        (aten.mean.dim,),
        (torch.mean, nn.AdaptiveAvgPool2d, F.adaptive_avg_pool2d),
        "Over height and width, or over any dimensions of a static layer's result. Its result has a fixed size.",
        conditions.mean,
    ),
    Row("cat", Kind.JOIN, (aten.cat.default,), (torch.cat, torch.stack)),
    Row("relu", Kind.CLAMP, (aten.relu.default,), (nn.ReLU, F.relu)),
    Row(
        "hardtanh",
        Kind.CLAMP,
        (aten.hardtanh.default, aten.clamp.default),
        (nn.Hardtanh, nn.ReLU6, nn.Hardsigmoid, torch.clamp),
        obstacle=conditions.clamp,
    ),
    Row(
        "max_pool",
        Kind.MOVEMENT,
        (aten.max_pool2d.default,),
        (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, F.max_pool2d),
        "The stride is at most the kernel size.",
        conditions.max_pool,
    ),
    Row(
        "reshape",
        Kind.MOVEMENT,
        (aten.reshape.default,),
        (torch.reshape, torch.flatten, torch.squeeze, torch.unsqueeze),
        "One variable size.",
        conditions.reshape,
    ),
    Row("permute", Kind.MOVEMENT, (aten.permute.default, aten.permute_copy.default), (torch.permute, torch.transpose)),
    Row(
        "slice",
        Kind.MOVEMENT,
        (aten.slice.Tensor, aten.slice_copy.Tensor),
        (torch.narrow, torch.select, torch.split, torch.chunk),
        "Step 1, along a fixed axis. In the plugin flow or with state, all sizes are fixed.",
        conditions.slice_,
    ),
    Row("pad", Kind.MOVEMENT, (aten.constant_pad_nd.default,), (F.pad, nn.ZeroPad2d), "With zeros.", conditions.pad),
    Row("dropout", Kind.MOVEMENT, (*DROPOUTS, aten.detach.default), (nn.Dropout,), "Removed from the program."),
    _lookup_table("sigmoid", nn.Sigmoid, nn.SiLU),
    _lookup_table("tanh", nn.Tanh),
    _lookup_table("hardswish", nn.Hardswish),
    _lookup_table("gelu", nn.GELU),
    _lookup_table("leaky_relu", nn.LeakyReLU),
    Row(
        "control flow",
        Kind.UNSUPPORTED,
        _CONTROL_FLOW,
        (),
        "Layers are float in control flow that stays closed.",
    ),
)
_BY_TARGET = {target: row for row in ROWS for target in row.targets}


def row_of(node: Node) -> Row | None:
    return _BY_TARGET.get(node.target) if node.op == "call_function" else None


def kind_of(node: Node) -> Kind | None:
    row = row_of(node)
    return row.kind if row else None


def is_layer(node: Node) -> bool:
    """Whether this operator multiplies one tensor by weights, as a linear, a conv or a recurrent layer does."""
    return kind_of(node) in (Kind.LAYER, Kind.RECURRENT)


def spellings(is_dynamic: bool) -> list[list[Callable[..., Any]]]:
    """The operator patterns that a static or a dynamic config quantizes, in torchao's format."""
    weighted = (Kind.LAYER, Kind.EMBEDDING, Kind.RECURRENT)
    rows = [row for row in ROWS if not is_dynamic or (row.kind in weighted and row.targets != layers.CONV1D)]
    alone = [[spelling] for row in rows for spelling in row.spellings]
    fusing = [] if is_dynamic else [spelling for row in rows if row.kind is Kind.LAYER for spelling in row.spellings]
    return alone + [[layer, relu] for layer in fusing for relu in _BY_TARGET[aten.relu.default].spellings]
