"""Linear and convolution calls, seen alike: an input, a constant weight and perhaps a bias."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.graph import attributes, marks, origins
from xnnquant.graph.nodes import (
    arguments,
    aten,
    calls,
    inputs_among,
    is_float32,
    is_tensor,
    is_torchvisions,
    operand,
    per_dimension,
    rank,
    shape,
    sole_user,
    symbolic_count,
)
from xnnquant.graph.quantized import lean

LINEAR = aten.linear.default
CONV1D = (aten.conv1d.default, aten.conv1d.padding)
CONV2D = (aten.conv2d.default, aten.conv2d.padding)
CONV3D = (aten.conv3d.default, aten.conv3d.padding, aten.conv_transpose3d.input)
TRANSPOSED = (aten.conv_transpose1d.default, aten.conv_transpose2d.input)
CONVOLUTIONS = (*CONV1D, *CONV2D, *TRANSPOSED)
DEPTHWISE_TAPS = (3, 4, 9, 25)  # XNNPACK has a kernel for each of these, and a larger window runs as a grouped conv
MATMULS = (aten.addmm.default, aten.mm.default, aten.matmul.default)
BAGS = (
    *(aten.embedding_bag.default, aten.embedding_bag.padding_idx),
    *(aten._embedding_bag.default, aten._embedding_bag_forward_only.default),
)
GATHERS = (aten.index.Tensor, aten.index_select.default)
RECURRENT = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
CELLS = (aten.lstm_cell.default, aten.gru_cell.default, aten.rnn_tanh_cell.default, aten.rnn_relu_cell.default)

_OTHER_PRODUCTS = (
    *(*MATMULS, aten.bmm.default, aten.mv.default, aten.einsum.default, aten.tensordot.default),
    *(aten.baddbmm.default, aten.bilinear.default, *BAGS),
)
_LEAST_EXPERT_WIDTH = 16  # a row's scale and position take 8 bytes
_WEIGHT_POSITION = {
    **dict.fromkeys((LINEAR, *CONVOLUTIONS, *CONV3D, *MATMULS, aten.convolution.default), 1),
    **dict.fromkeys((aten.addmm.default, *RECURRENT, *CELLS), 2),
    aten.embedding.default: 0,
}


def is_deformable_conv(node: Node) -> bool:
    return is_torchvisions(node, "deform_conv2d")


def weight_of(node: Node) -> Node | None:
    """The constant weight of any operator that takes one; the first, where it takes several."""
    if node.op != "call_function" or not (node.target in _WEIGHT_POSITION or is_deformable_conv(node)):
        return None
    weight = node.args[_WEIGHT_POSITION.get(node.target, 1)]
    weight = weight[0] if isinstance(weight, list | tuple) else weight
    return weight if isinstance(weight, Node) and marks.is_constant(weight) else None


def any_weight_of(node: Node) -> Node | None:
    """Also a matrix of the user's in a product that is no layer to the delegate, such as stacked experts."""
    if (weight := weight_of(node)) or not calls(node, *_OTHER_PRODUCTS) or node.meta.get(marks.KEEP_FLOAT):
        return weight
    factors = inputs_among(node.args[calls(node, aten.addmm.default, aten.baddbmm.default) :])
    constants = [source for source in factors if marks.is_constant(source) and is_float32(source)]
    matrices = [source for source in constants if sum(str(size) != "1" for size in shape(source)) >= 2]
    return next(filter(origins.parameter_path, matrices), None)


def gathered_stack(node: Node) -> Node | None:
    """The constant stack of matrices from which this call picks some by the data, as a router picks experts."""
    if not calls(node, *GATHERS) or marks.is_constant(node) or not marks.is_constant(stack := operand(node)):
        return None
    picks_whole = len(node.args[1]) == 1 if isinstance(node.args[1], list) else node.args[1] == 0
    return stack if picks_whole and rank(stack) == 3 and min(shape(stack)[1:]) >= _LEAST_EXPERT_WIDTH else None


def own_weight_path(node: Node) -> str | None:
    """The weight's name, unless it is borrowed from a module elsewhere, as a tied weight is."""
    weight = any_weight_of(node) or gathered_stack(node)
    path = weight and origins.parameter_path(weight)
    return path if path and origins.is_within(path, origins.module_path(node)) else None


def is_stored_for_others(module: GraphModule, node: Node) -> bool:
    """Whether anything else reads the tensor that this layer's weight is, or is computed from."""
    source = weight_of(node)
    while source and len(source.users) == 1 and source.all_input_nodes:
        source = source.all_input_nodes[0]
    if source is None or len(source.users) > 1:
        return source is not None
    readers = [reader for reader in module.graph.find_nodes(op="get_attr") if reader.users and is_tensor(reader)]
    addresses = {reader: attributes.fetch(module, reader.target).data_ptr() for reader in readers}
    return list(addresses.values()).count(addresses.get(source)) > 1  # tied under two names


def reads_pixel_pairs(picture: tuple[Any, ...], weight: tuple[Any, ...], stride: int, dilation: int) -> bool:
    """Whether a conv with these sizes, and this stride and dilation along the width, suits `runtime/pixel_pairs.py`."""
    if len(picture) != 4 or symbolic_count(picture):
        return False
    _, channels, _, width = picture
    return channels == weight[1] == 3 and width % 2 == 0 and (stride, dilation) == (2, 1) and weight[-1] > 1


@dataclass(frozen=True)
class Layer:
    node: Node

    @staticmethod
    def of(node: object) -> "Layer | None":
        """The layer that this node calls, if its weight and bias are constant."""
        if not calls(node, LINEAR, *CONVOLUTIONS) or not is_tensor(node):
            return None
        layer = Layer(node)
        has_constants = marks.is_constant(layer.weight) and (layer.bias is None or marks.is_constant(layer.bias))
        return layer if has_constants and rank(layer.weight) >= 2 else None

    @property
    def input(self) -> Node:
        return operand(self.node, 0)

    @property
    def weight(self) -> Node:
        return operand(self.node, 1)

    @property
    def bias(self) -> Node | None:
        return arguments(self.node)["bias"]

    @property
    def has_other_calls(self) -> bool:
        return any(user is not self.node and Layer.of(user) for user in self.weight.users)

    @property
    def shares_weight(self) -> bool:
        """Whether another call, here or in another method, needs the weight as it is. A change would store it twice."""
        return self.has_other_calls or marks.PINNED_WEIGHT in self.node.meta

    @property
    def is_linear(self) -> bool:
        return self.node.target == LINEAR

    @property
    def is_transposed(self) -> bool:
        return self.node.target in (*TRANSPOSED, aten.conv_transpose3d.input)

    @property
    def groups(self) -> int:
        return arguments(self.node).get("groups", 1)

    @property
    def window(self) -> list[tuple[int, int, int, int, int]]:
        """For each spatial dimension: the kernel's size, stride and dilation, all padding, and the output padding."""
        given, kernel = arguments(self.node), shape(self.weight)[2:]
        strides, dilations, extras = (
            per_dimension(given.get(name, 0), len(kernel)) for name in ("stride", "dilation", "output_padding")
        )
        if isinstance(padding := given.get("padding", 0), str):
            totals = [(size - 1) * step * (padding == "same") for size, step in zip(kernel, dilations, strict=True)]
        else:
            totals = [2 * amount for amount in per_dimension(padding, len(kernel))]
        return list(zip(kernel, strides, dilations, totals, extras, strict=True))

    @property
    def is_pointwise(self) -> bool:
        """Whether each position of the result is computed from the same position of the input, as in a linear."""
        return all((size, stride, padding, extra) == (1, 1, 0, 0) for size, stride, _, padding, extra in self.window)

    @property
    def dynamic_span(self) -> tuple[int, ...]:
        """The dimensions of the input that one dynamic range covers: a token, a pixel or a whole image.

        XNNPACK runs a plain pointwise conv as a linear, whose tokens are the pixels.
        """
        if self.is_linear or (self.is_pointwise and self.groups == 1 and not self.is_transposed):
            return (self.channel_dim,)
        return tuple(range(self.channel_dim, 0))

    @property
    def channel_dim(self) -> int:
        """Where the channels are in the input and output, counted from the end."""
        return 1 - rank(self.weight)

    @property
    def out_channels(self) -> int:
        return shape(self.node)[self.channel_dim]

    @property
    def bias_path(self) -> str:
        """A name for the bias, for a layer that gains one."""
        path = origins.parameter_path(self.weight) or "_constant"
        return path.removesuffix("weight") + "bias" if path.endswith("weight") else f"{path}_bias"

    @property
    def norm(self) -> Node | None:
        """The batch norm that could be folded into this layer."""
        user = sole_user(self.node)
        if not calls(user, aten.batch_norm.default) or user.args[0] is not self.node or user.args[3] is None:
            return None
        return user if rank(self.node) + self.channel_dim == 1 else None

    def by_channel(self, weight: Tensor) -> Tensor:
        """`weight` as [groups, outputs of a group, inputs of a group, taps]."""
        grouped = weight.reshape(self.groups, weight.shape[0] // self.groups, weight.shape[1], -1)
        return grouped.transpose(1, 2) if self.is_transposed else grouped

    def scaled(self, weight: Tensor, *, outputs: Tensor | None = None, inputs: Tensor | None = None) -> Tensor:
        """`weight` with each output channel, or each input channel, multiplied by its factor."""
        grouped = self.by_channel(weight)
        if outputs is not None:
            grouped = grouped * outputs.view(self.groups, -1, 1, 1)
        if inputs is not None:
            grouped = grouped * inputs.view(self.groups, 1, -1, 1)
        return (grouped.transpose(1, 2) if self.is_transposed else grouped).reshape(weight.shape)

    def apply(self, activation: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """What this call computes from other tensors."""
        with torch.no_grad():
            return lean(self.node.target)(activation, weight, bias, *self.node.args[3:], **self.node.kwargs)


def layers(module: GraphModule) -> list[Layer]:
    return [layer for layer in map(Layer.of, module.graph.nodes) if layer]
