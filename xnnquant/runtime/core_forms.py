"""Write common operators as lowering would decompose them. If none is left to decompose, it skips a whole trace."""

import operator

import torch
from torch.fx import GraphModule

from xnnquant.graph.nodes import arguments, aten, calls_to, is_float32, is_tensor, per_dimension, value
from xnnquant.graph.quantized import CHOOSE_PER_TOKEN, QUANTIZE, Unit


def spell_in_core_operators(module: GraphModule) -> None:
    for node in calls_to(module, aten.conv2d.default):
        source, weight, bias, *sides, groups = arguments(node).values()
        node.target, node.kwargs = aten.convolution.default, {}
        node.args = source, weight, bias, *(per_dimension(each, 2) for each in sides), False, [0, 0], groups
    for node in calls_to(module, aten.softmax.int):
        if (given := arguments(node))["dtype"] is None:
            node.target, node.args, node.kwargs = aten._softmax.default, (given["self"], given["dim"], False), {}
    for node in calls_to(module, aten.layer_norm.default):
        with module.graph.inserting_before(node):
            results = module.graph.call_function(aten.native_layer_norm.default, tuple(arguments(node).values())[:5])
        node.target, node.args, node.kwargs = operator.getitem, (results, 0), {}
    for node in filter(is_float32, calls_to(module, aten.silu.default)):
        with module.graph.inserting_before(node):
            gate = module.graph.call_function(aten.sigmoid.default, node.args)
        gate.meta["custom"] = dict(node.meta.get("custom", {}))
        node.target, node.args = aten.mul.Tensor, (node.args[0], gate)
    for node in calls_to(module, aten.arange.default, aten.arange.start):
        node.target, node.args = aten.arange.start_step, (0, *node.args)[-2:]
    for node in calls_to(module, aten.item.default):
        node.target = aten._local_scalar_dense.default
    for node in filter(is_tensor, calls_to(module, aten.where.Scalar)):  # a stored graph does not know its dtypes
        condition, *numbers = arguments(node).values()
        with module.graph.inserting_before(node):
            options = {"dtype": value(node).dtype}
            tensors = [module.graph.call_function(aten.scalar_tensor.default, (each,), options) for each in numbers]
        node.target, node.args, node.kwargs = aten.where.self, (condition, *tensors), {}
    _use_operators_per_token(module)
    module.recompile()


def _use_operators_per_token(module: GraphModule) -> None:
    """The delegate reads both forms alike. A trace runs all the formula of torchao's, and only the sizes of these."""
    ours = torch.ops.quantized_decomposed
    for chosen in calls_to(module, CHOOSE_PER_TOKEN):
        chosen.target, chosen.args = ours.choose_qparams_per_token_asymmetric.default, (chosen.args[0], torch.int8)
        for node in {reader for part in chosen.users for reader in part.users}:
            source, _, scale, zero_point, dtype, low, high = node.args
            node.args = source, scale, zero_point, low, high, dtype
            if node.target is QUANTIZE[Unit.BLOCK]:
                node.target = ours.quantize_per_token.default
            else:
                node.args += (node.kwargs.get("output_dtype", torch.float32),)
                node.target, node.kwargs = ours.dequantize_per_token.default, {}
