"""Casts to and from float16, and linears in it, in the delegate. Importing this module imports ExecuTorch.

XNNPACK converts on every processor, at the speed of a copy, and the delegate's format has a node for that. Only
ExecuTorch's partitioner and serializer lack it, so both get it here, through their extension points.
"""

from typing import Any

import torch
from executorch.backends.xnnpack.operators.node_visitor import NodeVisitor, get_node_visitors, register_node_visitor
from executorch.backends.xnnpack.partition.config.generic_node_configs import ToDimOrderCopyConfig
from executorch.backends.xnnpack.serialization.xnnpack_graph_schema import XNNConvert, XNode
from executorch.backends.xnnpack.utils.utils import is_param_node
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from xnnquant.graph.nodes import calls_to, operand, rank, value
from xnnquant.runtime.executorch_private import edge_operators


@torch.library.custom_op("xnnquant::convert", mutates_args=())
def _convert(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, copy=True)


_convert.register_fake(lambda tensor, dtype: tensor.new_empty(tensor.shape, dtype=dtype))


@torch.library.custom_op("xnnquant::half_linear", mutates_args=())
def _half_linear(tensor: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.nn.functional.linear(tensor, weight, bias)


_half_linear.register_fake(torch.nn.functional.linear)


def _is_half_cast(node: Node) -> bool:
    """A tensor of rank 4 may be in another layout inside the delegate."""
    return {value(operand(node)).dtype, value(node).dtype} == {torch.float32, torch.float16} and rank(node) < 4


class CastConfig(ToDimOrderCopyConfig):
    def check_constraints(self, node: Node, ep: ExportedProgram) -> bool:
        return self.check_common_constraints(node, ep) if _is_half_cast(node) else super().check_constraints(node, ep)


def name_casts(partition: ExportedProgram) -> None:
    """The serializer would take the usual operator for a change of layout."""
    edge = edge_operators()
    for node in filter(_is_half_cast, calls_to(partition.graph_module, edge.dim_order_ops._to_dim_order_copy.default)):
        node.target, node.args, node.kwargs = edge.xnnquant.convert.default, (operand(node), value(node).dtype), {}
    partition.graph_module.recompile()


@register_node_visitor
class _ConvertVisitor(NodeVisitor):
    target = "xnnquant.convert.default"

    def define_node(self, node: Node, xnn_graph: Any, vals_to_ids: dict[Node, int], debug_handle: int) -> None:
        self.define_nodes_tensor_inputs_outputs(node, xnn_graph, vals_to_ids)
        convert = XNNConvert(input_id=vals_to_ids[operand(node)], output_id=vals_to_ids[node], flags=0)
        xnn_graph.xnodes.append(XNode(xnode_union=convert, debug_handle=debug_handle))


# Registering a visitor leaves None under its class's name.
_LinearVisitor: Any = type(get_node_visitors(None, None, None)["aten.linear.default"])


@register_node_visitor
class _HalfLinearVisitor(_LinearVisitor):
    """Stores the weight and the bias in four bytes, as ExecuTorch's visitor for convs does."""

    target = "xnnquant.half_linear.default"

    def define_tensor(self, tensor: Node, *args: Any, **options: Any) -> None:
        is_constant = is_param_node(self.exported_program, tensor)
        super().define_tensor(tensor, *args, **(options | {"force_fp32": is_constant}))
