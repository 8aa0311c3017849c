"""Arithmetic as add, sub and mul of two tensors, the only form that the delegate runs in int8."""

from torch.fx import GraphModule, Node

from xnnquant.config.selectors import choice_of
from xnnquant.graph import marks
from xnnquant.graph.constants import evaluate
from xnnquant.graph.editing import Builder, editable_calls
from xnnquant.graph.layers import Layer, layers
from xnnquant.graph.nodes import arguments, aten, is_float32, rank, shape

ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor)
_SPELLINGS = {
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar), aten.add.Tensor),
    **dict.fromkeys((aten.sub.Tensor, aten.sub.Scalar, aten.subtract.Tensor), aten.sub.Tensor),
    **dict.fromkeys((aten.rsub.Tensor, aten.rsub.Scalar), aten.rsub.Tensor),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar, aten.multiply.Tensor, aten.multiply.Scalar), aten.mul.Tensor),
    **dict.fromkeys((aten.div.Tensor, aten.div.Scalar, aten.true_divide.Tensor), aten.div.Tensor),
}


def unify_arithmetic(module: GraphModule) -> None:
    for node in editable_calls(module, aten.pow.Tensor_Scalar):
        if is_float32(node.args[0]) and node.args[1] == 2:
            node.update_arg(1, 2)  # the delegate refuses 2.0
        if is_float32(node.args[0]) and node.args[1] == 3:  # as in a spelled-out GELU; the portable kernel is slow
            emit = Builder(module, node)
            emit.keep_float("part of a power")
            emit.replace(emit(aten.mul.Tensor, emit(aten.mul.Tensor, node.args[0], node.args[0]), node.args[0]))
    for node in editable_calls(module, *_SPELLINGS):
        given, target = arguments(node), _SPELLINGS[node.target]
        left, right, alpha = given["self"], given["other"], given.get("alpha", 1)
        is_number = isinstance(right, int | float)
        if not (is_float32(left) and (is_number or is_float32(right))) or isinstance(alpha, Node):
            continue
        if marks.is_constant(node) or (node.target in ARITHMETIC and not is_number and not node.kwargs):
            continue
        emit = Builder(module, node)
        if is_number:
            right = emit.scalar(right, node)
        if target == aten.rsub.Tensor:
            target, left, right = aten.sub.Tensor, right, left
        if alpha != 1:
            right = emit(aten.mul.Tensor, right, emit.scalar(alpha, right))
        if target == aten.div.Tensor and marks.is_constant(right) and evaluate(module, right).abs().min() > 1e-30:
            target, right = aten.mul.Tensor, emit(aten.reciprocal.default, right)
        emit.replace(emit(target, left, right))


def give_each_call_its_operands(module: GraphModule) -> None:
    """The delegate stores a constant once, in one layout and at one scale, whatever its other readers need."""
    for node in editable_calls(module, *ARITHMETIC, aten.cat.default):
        if is_float32(node) and not marks.is_constant(node):
            _separate_constants(Builder(module, node), node)
    for layer in layers(module):
        _separate_bias(module, layer)


def _separate_constants(emit: Builder, node: Node) -> None:
    for constant in filter(marks.is_constant, node.all_input_nodes):
        if is_float32(constant) and rank(constant) < rank(node) == 4:
            node.replace_input_with(
                constant, emit.reshape(constant, [1] * (4 - rank(constant)) + list(shape(constant)))
            )
        elif len(constant.users) > 1 and (rank(node) == 4 or choice_of(node).asks_for_static):
            node.replace_input_with(constant, emit(aten.alias.default, constant))


def _separate_bias(module: GraphModule, layer: Layer) -> None:
    """A static bias is quantized for its call's input scale."""
    if (
        layer.bias
        and len(layer.bias.users) > 1
        and choice_of(layer.node).asks_for_static
        and not marks.is_constant(layer.node)
    ):
        layer.node.update_arg(2, Builder(module, layer.node)(aten.alias.default, layer.bias))
