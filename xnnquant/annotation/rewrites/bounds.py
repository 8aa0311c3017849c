"""Padding a variable size to its bound, and cropping it again.

ExecuTorch's own partitioner refuses a size that the data decides, so in the plugin flow a layer runs at that size's
bound: layer(x) = crop(layer(pad(x))). Beyond x a conv reads zeros, as it does in its own padding, and a linear's rows
are independent. Our own lowering needs none of this.
"""

import operator

from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from xnnquant.annotation.rewrites.activations import FUSABLE
from xnnquant.config.selectors import choice_of
from xnnquant.graph import marks
from xnnquant.graph.editing import Builder, bypass, is_editable
from xnnquant.graph.layers import Layer, layers
from xnnquant.graph.nodes import aten, bound_of, calls, rank, shape, sole_user, value


def padding_positions(emit: Builder, length: Node) -> Node:
    """For `index_select`, to repeat the last element up to the bound. Unlike zeros, it is data that the model knows."""
    last = emit.less_one(length)
    return emit(aten.clamp.default, emit(aten.arange.default, bound_of(value(length))), None, last)


def pad_to_bound(emit: Builder, tensor: Node, dim: int, *, with_zeros: bool = False) -> Node:
    length = emit(aten.sym_size.int, tensor, dim)
    if not with_zeros:
        return emit(aten.index_select.default, tensor, dim, padding_positions(emit, length))
    missing = emit(operator.sub, bound_of(value(length)), length)
    return emit.pad(tensor, dim, after=missing)


def crop(emit: Builder, tensor: Node, dim: int, length: Node) -> Node:
    """Unlike a slice, it needs no guard on the length."""
    return emit(aten.index_select.default, tensor, dim, emit(aten.arange.default, length))


def pad_layers_to_bounds(module: GraphModule) -> None:
    if not module.meta.get(marks.USER_LOWERS):
        return
    for layer in layers(module):
        sizes = shape(layer.input)
        dims = [dim for dim, size in enumerate(sizes) if has_free_unbacked_symbols(size)]
        has_bounds = all(bound_of(sizes[dim]) for dim in dims)
        if dims and has_bounds and choice_of(layer.node).scheme and is_editable(layer.node):
            _run_at_the_bounds(module, layer, dims)


def _run_at_the_bounds(module: GraphModule, layer: Layer, dims: list[int]) -> None:
    node = layer.node
    emit = Builder(module, node)
    lengths = {dim: _length_of_result(emit, layer, dim) for dim in dims}
    padded = layer.input
    for dim in dims:
        padded = pad_to_bound(emit, padded, dim, with_zeros=True)
    result = emit(node.target, padded, *node.args[1:], **node.kwargs)
    result.meta = node.meta | {"val": value(result)}
    activation = sole_user(node)
    if calls(activation, *FUSABLE) and is_editable(activation):
        result = Builder(module, activation)(activation.target, result, *activation.args[1:], **activation.kwargs)
        node = activation
    emit = Builder(module, node)
    for dim, length in lengths.items():
        result = crop(emit, result, dim, length)
    bypass(node, result)
    if node is not layer.node:
        module.graph.erase_node(layer.node)


def _length_of_result(emit: Builder, layer: Layer, dim: int) -> Node:
    length = emit(aten.sym_size.int, layer.input, dim)
    spatial_dim = dim - rank(layer.input) - layer.channel_dim - 1
    if spatial_dim < 0:
        return length
    kernel, stride, dilation, padding, output_padding = layer.window[spatial_dim]
    reach = dilation * (kernel - 1) + 1
    if layer.is_transposed:
        return emit(operator.add, emit(operator.mul, length, stride), reach - stride - padding + output_padding)
    return emit(operator.add, emit(operator.floordiv, emit(operator.add, length, padding - reach), stride), 1)
