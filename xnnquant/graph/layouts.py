"""Which tensors are channels-last, for PyTorch or inside the delegate."""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.graph.attributes import fetch
from xnnquant.graph.control_flow import record_loop
from xnnquant.graph.nodes import aten, calls, is_tensor, rank, value

_WANT_NHWC = ("conv", "pool", "upsample", "mean", "max", "prelu", "batch_norm")
# The results of these are in the ordinary layout, whatever their inputs' was.
_RESET_LAYOUT = (aten.reshape.default, aten.linear.default, aten.matmul.default)


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() == 4 and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)


def reads_channels_last(module: GraphModule) -> bool:
    """Whether an input or a weight has that layout, which the results of its readers then inherit."""
    inputs = [value(node) for node in module.graph.find_nodes(op="placeholder")]
    weights = [fetch(module, node.target) for node in module.graph.find_nodes(op="get_attr")]
    return any(isinstance(tensor, Tensor) and is_channels_last(tensor) for tensor in (*inputs, *weights))


def maybe_nhwc(module: GraphModule) -> set[Node]:
    """The delegate keeps a conv's result as NHWC until an operator asks for the ordinary layout. Some forget to."""
    found: set[Node] = set()
    for node in module.graph.nodes:
        if node.op == "placeholder":
            if is_tensor(node) and not value(node).is_contiguous():
                found.add(node)
        elif node.target not in _RESET_LAYOUT and (_wants_nhwc(node) or not found.isdisjoint(node.all_input_nodes)):
            found.add(node)
    return {node for node in found if is_tensor(node) and rank(node) == 4}


def _wants_nhwc(node: Node) -> bool:
    if calls(node, record_loop):  # it stands for whatever the loop's body computes
        return True
    name = str(node.target).replace("softmax", "")
    return node.op == "call_function" and any(word in name for word in _WANT_NHWC)
