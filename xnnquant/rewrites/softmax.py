"""Keep a softmax over the width of a feature map from running over its channels.

The delegate holds a conv's result as NHWC, and takes a softmax over whatever is last. A reshape
makes it restore the layout first.
"""

from torch.fx import GraphModule, Node

from xnnquant.graph.editing import Builder, editable_calls
from xnnquant.graph.nodes import aten, is_tensor, operand, rank

SOFTMAXES = (aten.softmax.int, aten._softmax.default, aten.special_softmax.default, aten._safe_softmax.default)
# The results of these are in the ordinary layout, whatever their inputs' was.
_RESETS_LAYOUT = (aten.reshape.default, aten.linear.default, aten.matmul.default)


def guard_feature_map_softmax(module: GraphModule) -> None:
    maybe_nhwc: set[Node] = set()
    for node in module.graph.nodes:
        if node.op == "placeholder" and is_tensor(node):
            if not node.meta["val"].is_contiguous():
                maybe_nhwc.add(node)
        elif node.target not in _RESETS_LAYOUT and (
            _wants_nhwc(node) or not maybe_nhwc.isdisjoint(node.all_input_nodes)
        ):
            maybe_nhwc.add(node)
    for node in editable_calls(module, *SOFTMAXES):
        if operand(node) in maybe_nhwc and rank(node) == 4 and node.args[1] in (-1, 3):
            emit = Builder(module, node)
            *rest, width = sizes = emit.sizes(operand(node))
            rows = emit.reshape(operand(node), [emit.product(rest), width])
            emit.replace(emit.reshape(emit(node.target, rows, -1, *node.args[2:], **node.kwargs), sizes))


def _wants_nhwc(node: Node) -> bool:
    words = ("conv", "pool", "upsample", "mean", "max", "prelu", "batch_norm")
    return node.op == "call_function" and any(word in str(node.target).replace("softmax", "") for word in words)
