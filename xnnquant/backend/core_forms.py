"""Write common operators as lowering would decompose them. If none is left to decompose, it skips a whole trace."""

import operator

from torch.fx import GraphModule

from xnnquant.graph.nodes import arguments, aten, calls_to, per_dimension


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
    module.recompile()
