"""Slices along a fixed axis of a tensor whose other sizes vary. Importing this module imports ExecuTorch.

XNNPACK reads a size of zero as "all of this axis", on each call anew. ExecuTorch's partitioner refuses such a slice,
and its serializer would write the example's sizes, so both get it here, through their extension points.
"""

from typing import Any

import torch
from executorch.backends.xnnpack.operators.node_visitor import get_node_visitors, register_node_visitor
from executorch.backends.xnnpack.partition.config.generic_node_configs import SliceCopyConfig
from executorch.backends.xnnpack.utils.utils import PERM_NCHW_TO_NHWC
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from xnnquant.graph.nodes import aten, calls_to, operand, shape, symbolic_count, value
from xnnquant.runtime.executorch_private import edge_operators


@torch.library.custom_op("xnnquant::slice", mutates_args=())
def _slice(tensor: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    return aten.slice_copy(tensor, dim, start, end, step)


_slice.register_fake(aten.slice_copy.Tensor)


class VariableSliceConfig(SliceCopyConfig):
    def check_constraints(self, node: Node, ep: ExportedProgram) -> bool:
        if not _cuts_a_fixed_axis(node):
            return super().check_constraints(node, ep)
        hidden = {each: value(each) for each in (node, operand(node))}
        try:
            for each, fake in hidden.items():
                each.meta["val"] = fake.new_empty([size if isinstance(size, int) else 2 for size in shape(each)])
            return super().check_constraints(node, ep)
        finally:
            for each, fake in hidden.items():
                each.meta["val"] = fake


def _cuts_a_fixed_axis(node: Node) -> bool:
    sizes = shape(operand(node))
    if not symbolic_count(sizes) or len(node.all_input_nodes) > 1 or len(node.args) < 2:
        return False
    dim: Any = node.args[1]
    return isinstance(sizes[dim], int)


def name_variable_slices(partition: ExportedProgram) -> None:
    edge = edge_operators()
    slices = [
        node for node in calls_to(partition.graph_module, edge.aten.slice_copy.Tensor) if _cuts_a_fixed_axis(node)
    ]
    for node in slices:
        node.target = edge.xnnquant.slice.default
    if slices:
        partition.graph_module.recompile()


_SliceVisitor: Any = type(get_node_visitors(None, None, None)["aten.slice_copy.Tensor"])


@register_node_visitor
class _VariableSliceVisitor(_SliceVisitor):
    target = "xnnquant.slice.default"

    def define_node(self, node: Node, xnn_graph: Any, vals_to_ids: dict[Node, int], debug_handle: int) -> None:
        super().define_node(node, xnn_graph, vals_to_ids, debug_handle)
        sizes = [size if isinstance(size, int) else 0 for size in shape(node)]
        if "XNN_NHWC_NODE" in node.meta:
            sizes = [sizes[dim] for dim in PERM_NCHW_TO_NHWC]
        xnn_graph.xnodes[-1].xnode_union.sizes = sizes
