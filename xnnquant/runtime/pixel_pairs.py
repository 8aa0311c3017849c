"""Give a picture to its first conv in pairs of pixels. Importing this module imports ExecuTorch.

The delegate's convs want the channels last, and transposing three planes takes as long for each element as for each
pair of them. A conv with a stride of two reads the same columns as one with a stride of one does on pairs:

    sum over k of w[c, k] x[c, 2 j + k] = sum over m and p of w[c, 2 m + p] pairs[(c, p), j + m]

That conv has half as many taps of twice the depth, which fills more of its kernel's vectors. This comes after XNNPACK's
passes, which would otherwise transpose the pairs to channels first and back.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from executorch.backends.transforms.utils import create_constant_placeholder
from executorch.backends.xnnpack.operators.node_visitor import get_node_visitors, register_node_visitor
from executorch.backends.xnnpack.utils.quant_utils import is_dequant, is_tagged_as_implicit_q_dq, tag_as_implicit_q_dq
from executorch.backends.xnnpack.utils.utils import get_param_tensor, is_param_node
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from xnnquant.graph.layers import reads_pixel_pairs
from xnnquant.graph.nodes import arguments, calls, calls_to, operand, per_dimension, shape, sole_user, value
from xnnquant.runtime import executorch_private

_edge = executorch_private.edge_operators()


@torch.library.custom_op("xnnquant::lopsided_convolution", mutates_args=())
def _lopsided_convolution(
    tensor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    right: int,
) -> Tensor:
    """A conv with another padding on the right than on the left."""
    return _padded_convolution(
        tensor, weight, bias, stride, padding, dilation, transposed, output_padding, groups, right
    )


@_lopsided_convolution.register_fake
def _padded_convolution(tensor: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    stride, (top, left), dilation, *_, right = geometry
    return F.conv2d(F.pad(tensor, [left, right]), weight, bias, stride, [top, 0], dilation)


# Registering a visitor leaves None under its class's name.
_ConvolutionVisitor: Any = type(get_node_visitors(None, None, None)["aten.convolution.default"])


@register_node_visitor
class _LopsidedConvolutionVisitor(_ConvolutionVisitor):
    target = "xnnquant.lopsided_convolution.default"

    def define_node(self, node: Node, xnn_graph: Any, vals_to_ids: dict[Node, int], debug_handle: int) -> None:
        super().define_node(node, xnn_graph, vals_to_ids, debug_handle)
        xnn_graph.xnodes[-1].xnode_union.padding_right = node.args[-1]


def pair_pixels(partition: ExportedProgram) -> None:
    for conv in calls_to(partition.graph_module, _edge.aten.convolution.default):
        chain = _own_transpose(conv)
        if chain and _suits_pairs(partition, conv):
            _transpose_pairs(chain)
            _convolve_pairs(partition, conv)
            partition.graph_module.recompile()


def _own_transpose(conv: Node) -> list[Node]:
    """The int8 or float16 transpose that only this conv reads, with its quantize and dequantize. Else nothing."""
    source = operand(conv)
    if value(source).dtype == torch.float16:
        chain = [source]
    elif calls(source, _edge.quantized_decomposed.dequantize_per_tensor.default) and is_tagged_as_implicit_q_dq(source):
        quantize = operand(source)
        chain = [*quantize.all_input_nodes[:1], quantize, source]
    else:
        return []
    return chain if calls(chain[0], _edge.aten._to_copy.default) and all(map(sole_user, chain)) else []


def _stored_weight(conv: Node) -> Node:
    weight = operand(conv, 1)
    return operand(weight) if is_dequant(weight) else weight


def _suits_pairs(partition: ExportedProgram, conv: Node) -> bool:
    given = arguments(conv)
    if given["transposed"] or not is_param_node(partition, _stored_weight(conv)) or not sole_user(operand(conv, 1)):
        return False
    stride = per_dimension(given["stride"], 2)[1]
    dilation = per_dimension(given["dilation"], 2)[1]
    return reads_pixel_pairs(shape(operand(conv)), shape(operand(conv, 1)), stride, dilation)


def _transpose_pairs(chain: list[Node]) -> None:
    transpose, *rounding = chain
    graph = transpose.graph
    batch, channels, height, width = shape(transpose)
    by_plane = [batch, channels, height * width // 2, 2]
    by_pair = [batch, height * width // 2, channels, 2]
    tensor = operand(transpose)
    steps = (_edge.aten.view_copy.default, by_plane, by_plane), (_edge.aten.permute_copy.default, [0, 2, 1, 3], by_pair)
    with graph.inserting_before(transpose):
        for operator, argument, sizes in steps:
            tensor = graph.call_function(operator, (tensor, argument))
            tensor.meta["val"] = value(transpose).new_empty(sizes)
            for model in rounding:
                tensor = graph.call_function(model.target, (tensor, *model.args[1:]))  # type: ignore[arg-type]
                tensor.meta["val"] = value(model).new_empty(sizes)
                tag_as_implicit_q_dq(tensor)
    # The serializer takes these for the sizes of a channels-last tensor, since the node is still marked as one.
    paired = [batch, 2 * channels, height, width // 2]
    transpose.target = _edge.aten.view_copy.default
    transpose.args = (tensor, paired)
    transpose.kwargs = {}
    for node in chain:
        node.meta["val"] = value(node).new_empty(paired)


def _convolve_pairs(partition: ExportedProgram, conv: Node) -> None:
    given = arguments(conv)
    top, left = per_dimension(given["padding"], 2)
    stored = _stored_weight(conv)
    weight = _paired_weight(get_param_tensor(partition, stored).detach(), left % 2)
    with partition.graph.inserting_after(stored):
        name = f"{stored.name}_for_{conv.name}"
        paired = create_constant_placeholder(partition, partition.graph, name, InputKind.BUFFER, weight, True)
    paired.meta = {**stored.meta, "val": value(stored).new_empty(weight.shape)}
    reader = conv if operand(conv, 1) is stored else operand(conv, 1)
    reader.replace_input_with(stored, paired)
    operand(conv, 1).meta["val"] = value(operand(conv, 1)).new_empty(weight.shape)

    left_pairs = (left + 1) // 2
    right_pairs = shape(conv)[-1] + weight.shape[-1] - 1 - shape(operand(conv))[-1] - left_pairs
    stride = [per_dimension(given["stride"], 2)[0], 1]
    dilation = per_dimension(given["dilation"], 2)
    conv.target = _edge.xnnquant.lopsided_convolution.default
    conv.args = (*conv.args[:3], stride, [top, left_pairs], dilation, False, [0, 0], 1, right_pairs)


def _paired_weight(weight: Tensor, leading_zeros: int) -> Tensor:
    """From [outputs, channels, rows, columns] to [outputs, 2 * channels, rows, pairs of columns]."""
    trailing_zeros = (weight.shape[-1] + leading_zeros) % 2
    in_pairs = F.pad(weight, [leading_zeros, trailing_zeros]).unflatten(-1, (-1, 2))
    return in_pairs.permute(0, 1, 4, 2, 3).flatten(1, 2).contiguous()
