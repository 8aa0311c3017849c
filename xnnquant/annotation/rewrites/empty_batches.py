"""Convs, pools and `roi_align` on a batch that the data may leave empty, as when a detector finds nothing.

On an empty batch, the delegate fails or returns a wrong shape. Rows are independent, so layer(x) = layer(x and one
row of zeros)[:n]. That row stays through the layers and the elementwise operators that follow.
"""

import torch
from torch.fx import GraphModule, Node, map_arg

from xnnquant.annotation.rewrites.bounds import crop
from xnnquant.graph import marks
from xnnquant.graph.editing import Builder, is_editable
from xnnquant.graph.nodes import aten, is_tensor, is_torchvisions, least_of, operand, operator_name, rank, shape

_WINDOWED = {"conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "max_pool2d", "avg_pool2d"}
_WINDOWED |= {"upsample_bilinear2d"}
_ACTIVATIONS = {"relu6", "hardswish", "hardtanh", "leaky_relu", "prelu", "batch_norm"}  # without the pointwise tag


def keep_batches_filled(module: GraphModule) -> None:
    """In the plugin flow, `bounds.py` pads such layers to their bounds instead."""
    if module.meta.get(marks.USER_LOWERS):
        return
    longer: dict[Node, Node] = {}  # for a tensor, the same with one more row
    counts: dict[Node, Node] = {}
    for node in [node for node in module.graph.nodes if node.op == "call_function" and is_tensor(node)]:
        if not _may_have_no_rows(node) or not is_editable(node):
            continue
        emit = Builder(module, node)
        if is_torchvisions(node, "roi_align") or operator_name(node.target) in _WINDOWED:
            sources = [operand(node, int(is_torchvisions(node, "roi_align")))]
            if sources[0] not in longer:
                counts[sources[0]] = emit(aten.sym_size.int, sources[0], 0)
                longer[sources[0]] = emit.pad(sources[0], 0, after=1)
        else:
            sources = [source for source in node.all_input_nodes if not marks.is_constant(source)]
            if not _is_elementwise(node) or not sources or not all(source in longer for source in sources):
                continue
        operands = {source: longer[source] if source in sources else source for source in node.all_input_nodes}
        args, kwargs = map_arg((node.args, node.kwargs), operands.__getitem__)
        result = emit(node.target, *args, **kwargs)
        result.meta = node.meta | {"val": result.meta["val"]}
        cropped = crop(emit, result, 0, counts[sources[0]])
        longer[cropped] = result
        counts[cropped] = counts[sources[0]]
        emit.replace(cropped)
    module.graph.eliminate_dead_code()


def _may_have_no_rows(node: Node) -> bool:
    count = shape(node)[0] if rank(node) else 1
    return not isinstance(count, int) and count.node.hint is None and least_of(count) == 0


def _is_elementwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or operator_name(node.target) in _ACTIVATIONS
