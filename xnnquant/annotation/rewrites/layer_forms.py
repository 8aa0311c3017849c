"""One spelling for each kind of layer, and the one that the delegate takes.

x @ W + b = linear(x, W^T, b), and conv(pad(x)) = conv(x) with that padding when it is even.
"""

from torch.fx import GraphModule, Node

from xnnquant.config.selectors import choice_of
from xnnquant.graph import marks
from xnnquant.graph.editing import Builder, editable_calls
from xnnquant.graph.layers import CONV1D, CONV3D, CONVOLUTIONS, MATMULS, Layer, weight_of
from xnnquant.graph.nodes import arguments, aten, calls, operand, per_dimension, rank, shape, symbolic_count

_CONVOLUTION = {
    (3, False): aten.conv1d.default,
    (4, False): aten.conv2d.default,
    (5, False): aten.conv3d.default,
    (3, True): aten.conv_transpose1d.default,
    (4, True): aten.conv_transpose2d.input,
    (5, True): aten.conv_transpose3d.input,
}
_AS_2D = {
    aten.conv1d.default: aten.conv2d.default,
    aten.conv1d.padding: aten.conv2d.padding,
    aten.conv_transpose1d.default: aten.conv_transpose2d.input,
}


def unify_layers(module: GraphModule) -> None:
    for node in editable_calls(module, *MATMULS):
        _matmul_to_linear(Builder(module, node), node)
    for node in editable_calls(module, aten.convolution.default):
        _name_convolution(Builder(module, node), node)
    for node in editable_calls(module, *CONVOLUTIONS, *CONV3D):
        if rank(node) < rank(operand(node, 1)):  # the delegate needs a batch dimension
            emit = Builder(module, node)
            batched = emit(node.target, emit(aten.unsqueeze.default, node.args[0], 0), *node.args[1:], **node.kwargs)
            emit.replace(emit(aten.squeeze.dim, batched, 0))


def _matmul_to_linear(emit: Builder, node: Node) -> None:
    weight, given = weight_of(node), arguments(node)
    if weight is None or rank(weight) != 2 or marks.is_constant(node):
        return
    linear = [given.get("mat1") or given["self"], emit(aten.t.default, weight)]
    if node.target != aten.addmm.default:
        emit.replace(emit(aten.linear.default, *linear))
        return
    addend = given["self"]
    if (given["alpha"], given["beta"]) == (1, 1) and marks.is_constant(addend) and shape(addend) == shape(weight)[1:]:
        emit.replace(emit(aten.linear.default, *linear, addend))
        return
    result = emit(aten.linear.default, *linear)
    if given["alpha"] != 1:
        result = emit(aten.mul.Tensor, result, given["alpha"])
    if given["beta"] != 0:
        result = emit(aten.add.Tensor, result, addend, alpha=given["beta"])
    emit.replace(result)


def _name_convolution(emit: Builder, node: Node) -> None:
    source, weight, bias, stride, padding, dilation, transposed, output_padding, groups = arguments(node).values()
    if target := _CONVOLUTION.get((rank(weight), transposed)):
        rest = (output_padding, groups, dilation) if transposed else (dilation, groups)
        emit.replace(emit(target, source, weight, bias, stride, padding, *rest))


def lift_variable_conv1d(module: GraphModule) -> None:
    """The delegate takes a 1-D conv with one variable size at most, and a 2-D conv of height one with any."""
    for node in editable_calls(module, *CONV1D, aten.conv_transpose1d.default):
        if not Layer.of(node) or symbolic_count(shape(operand(node))) < 2 or not choice_of(node).asks_for_static:
            continue
        emit, given = Builder(module, node), arguments(node)
        for name in ("input", "weight"):
            given[name] = emit(aten.unsqueeze.default, given[name], 2)
        for name, neutral in (("stride", 1), ("dilation", 1), ("padding", 0), ("output_padding", 0)):
            if name in given and not isinstance(given[name], str):
                given[name] = [neutral, *per_dimension(given[name], 1)]
        emit.replace(emit(aten.squeeze.dim, emit(_AS_2D[node.target], *given.values()), 2))


def absorb_padding(module: GraphModule) -> None:
    for node in editable_calls(module, aten.conv1d.default, aten.conv2d.default):
        pad = node.args[0]
        if not Layer.of(node) or not calls(pad, aten.constant_pad_nd.default) or arguments(pad)["value"] != 0:
            continue
        given, spatial, amounts = arguments(node), rank(node) - 2, list(arguments(pad)["pad"])
        amounts += [0] * (2 * spatial - len(amounts))
        is_plain = len(amounts) == 2 * spatial and all(isinstance(amount, int) and amount >= 0 for amount in amounts)
        if is_plain and amounts[::2] == amounts[1::2]:
            own = per_dimension(given["padding"], spatial)
            given |= {"input": pad.args[0], "padding": [a + b for a, b in zip(own, amounts[::-2], strict=True)]}
            node.args, node.kwargs = tuple(given.values()), {}
