"""Which tensors the delegate may hold as NHWC.

It keeps a conv's result in that layout, and passes it on until an operator needs the ordinary one.
Some operators need it and do not ask.
"""

from torch.fx import GraphModule, Node

from xnnquant.graph.nodes import aten, is_tensor, rank, value

_WANT_NHWC = ("conv", "pool", "upsample", "mean", "max", "prelu", "batch_norm")
# The results of these are in the ordinary layout, whatever their inputs' was.
_RESET_LAYOUT = (aten.reshape.default, aten.linear.default, aten.matmul.default)


def maybe_nhwc(module: GraphModule) -> set[Node]:
    found: set[Node] = set()
    for node in module.graph.nodes:
        if node.op == "placeholder":
            if is_tensor(node) and not value(node).is_contiguous():
                found.add(node)
        elif node.target not in _RESET_LAYOUT and (_wants_nhwc(node) or not found.isdisjoint(node.all_input_nodes)):
            found.add(node)
    return {node for node in found if is_tensor(node) and rank(node) == 4}


def _wants_nhwc(node: Node) -> bool:
    name = str(node.target).replace("softmax", "")
    return node.op == "call_function" and any(word in name for word in _WANT_NHWC)
