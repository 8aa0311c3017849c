"""Batch norm with running statistics is g * x + s, where g = gamma / sqrt(var + eps) and s = beta - g * mean."""

import operator

from torch.fx import GraphModule, Node

from xnnquant.annotation.rewrites.affine import fold_into
from xnnquant.graph import marks
from xnnquant.graph.editing import Builder, bypass, editable_calls, is_editable
from xnnquant.graph.layers import Layer
from xnnquant.graph.nodes import arguments, aten, calls, is_float32, operand, rank, shape, value

_TUPLE_FORMS = (aten._native_batch_norm_legit_no_training.default, aten.native_batch_norm.default)


def unify_batch_norms(module: GraphModule) -> None:
    """A decomposed graph has forms that also return the batch's statistics."""
    for node in editable_calls(module, *_TUPLE_FORMS):
        if all(calls(user, operator.getitem) and user.args[1] == 0 for user in node.users):
            given = arguments(node)
            modes = given.get("training", False), given["momentum"], given["eps"], False
            plain = Builder(module, node)(aten.batch_norm.default, *node.args[:5], *modes)
            for user in list(node.users):
                bypass(user, plain)
            module.graph.erase_node(node)
    for node in editable_calls(module, aten.batch_norm.default):
        tensor, weight, bias, mean, _, _, momentum, eps, _ = arguments(node).values()
        if str(shape(node)) != str(shape(tensor)):  # torchao's change of mode leaves the shape of its own example
            node.meta["val"] = value(tensor)
        if mean is None:  # torchao would try to fold even a norm that has no running statistics
            emit = Builder(module, node)
            results = emit(aten._native_batch_norm_legit.no_stats, tensor, weight, bias, True, momentum, eps)
            emit.replace(emit(operator.getitem, results, 0))


def factor_of(emit: Builder, norm: Node) -> Node:
    given = arguments(norm)
    factor = emit(aten.rsqrt.default, emit(aten.add.Tensor, given["running_var"], given["eps"]))
    return emit(aten.mul.Tensor, factor, given["weight"]) if given["weight"] else factor


def _factor_and_shift(emit: Builder, norm: Node) -> tuple[Node, Node]:
    given, factor = arguments(norm), factor_of(emit, norm)
    shift = emit(aten.neg.default, emit(aten.mul.Tensor, factor, given["running_mean"]))
    return factor, emit(aten.add.Tensor, shift, given["bias"]) if given["bias"] else shift


def _is_fixed(norm: Node) -> bool:
    has_constants = all(map(marks.is_constant, norm.all_input_nodes[1:]))
    return is_editable(norm) and not arguments(norm)["training"] and is_float32(norm) and has_constants


def _fixed_norms(module: GraphModule) -> list[Node]:
    return list(filter(_is_fixed, editable_calls(module, aten.batch_norm.default)))


def fold_batch_norms(module: GraphModule) -> None:
    """Fold where nothing else reads the layer's result. A shared weight gets a copy for each call."""
    for norm in _fixed_norms(module):
        layer = Layer.of(norm.args[0])
        if layer and layer.norm is norm:
            fold_batch_norm_into(module, layer)


def fold_batch_norm_into(module: GraphModule, layer: Layer) -> None:
    """The one that follows this layer, if there is one with fixed statistics."""
    if layer.norm and _is_fixed(layer.norm) and is_editable(layer.node):
        emit = Builder(module, layer.norm)
        fold_into(emit, layer, *_factor_and_shift(emit, layer.norm))


def spell_out_batch_norms(module: GraphModule) -> None:
    """Write the others as a multiply and an add, which torchao will not try to fold."""
    for norm in _fixed_norms(module):
        emit, sizes = Builder(module, norm), [1, shape(norm)[1], *[1] * (rank(norm) - 2)]
        factor, shift = (emit.reshape(vector, sizes) for vector in _factor_and_shift(emit, norm))
        emit.keep_float("part of a batch norm that no layer can absorb")
        emit.replace(emit(aten.add.Tensor, emit(aten.mul.Tensor, operand(norm), factor), shift))
