"""torchao's `prepare_pt2e` folds each batch norm into the layer before it, before it calls any quantizer.

That is wrong if anything else reads the layer's result or its weight, and for a second norm in a row. It cannot be
undone, since the fold replaces the weight and forgets who read the norm. So it is prevented where we come first, and
refused where the graph shows it.
"""

import operator
from collections import Counter

from torch.fx import GraphModule, Node

from xnnquant.errors import ModelError
from xnnquant.graph import marks, origins
from xnnquant.graph.editing import Builder
from xnnquant.graph.layers import CONV3D, CONVOLUTIONS, LINEAR, Layer
from xnnquant.graph.nodes import aten, calls, calls_to, is_tensor, operand, rank, shape, value
from xnnquant.graph.torch_private import erased_nodes, pytree

_LAYERS = (LINEAR, *CONVOLUTIONS, *CONV3D, aten.convolution.default)
_NORMS = (aten.batch_norm.default, aten._native_batch_norm_legit_no_training.default)
_IS_GUARDED = "xnnquant.norms_are_guarded"  # a key of `GraphModule.meta`


def prevent_misfolds(module: GraphModule) -> None:
    """Put an alias before each norm that torchao would fold wrongly, or fail on. The rewrites remove it again."""

    def is_private(tensor: object) -> bool:
        if not isinstance(tensor, Node) or tensor.op != "get_attr":
            return False
        return sum(len(each.users) for each in module.graph.find_nodes(op="get_attr", target=tensor.target)) == 1

    def is_at_risk(norm: Node) -> bool:
        source = operand(norm)
        if not calls(source, *_LAYERS):
            return _is_a_norms_result(source)  # once that norm is folded, this one reads its layer
        has_own_tensors = all(map(is_private, [*filter(None, source.args[1:3]), *norm.args[1:5]]))
        is_grouped_transposed = Layer(source).is_transposed and Layer(source).groups > 1
        has_same_channels = rank(source) == rank(operand(source, 1)) and not is_grouped_transposed
        return not (has_own_tensors and has_same_channels and len(source.users) == 1)

    for norm in filter(is_at_risk, calls_to(module, *_NORMS)):
        norm.update_arg(0, Builder(module, norm)(aten.alias.default, operand(norm)))
    module.meta[_IS_GUARDED] = True
    module.recompile()


def _is_a_norms_result(node: Node) -> bool:
    return calls(operand(node) if calls(node, operator.getitem) else node, *_NORMS)


def refuse_misfolds(module: GraphModule) -> None:
    """Raise if a norm is gone, and each layer that it can have followed was harmed by the fold."""
    if module.meta.get(_IS_GUARDED):
        return
    read = {node.target for node in module.graph.find_nodes(op="get_attr") if node.users}
    folded = {
        norm: before
        for norm, before in erased_nodes(module.graph, _NORMS).items()
        # A norm that our own rewrites removed has their marks, and one that was only replaced is still read.
        if marks.CONSTANT not in norm.meta and f"{origins.module_path(norm)}.running_mean" not in read
    }
    norm_after = {before: origins.module_path(norm) for norm, before in folded.items()}
    layers = calls_to(module, *_LAYERS)
    norm_counts: Counter[tuple[Node, ...]] = Counter()
    for norm, before in folded.items():
        spanning = [each for each in layers if each <= before < max(each.users, default=each)]
        candidates = tuple(each for each in spanning if _has_the_shape_of(each, norm))
        harms = [_harm(each, before, norm_after) for each in candidates]
        norm_counts[candidates] += 1
        if norm_counts[candidates] > len(candidates) > 0:  # torchao drops a layer's second norm
            harms = ["for which it is the second"]
        if harms and all(harms):
            raise ModelError(
                f"torchao's prepare_pt2e has folded the batch norm {origins.module_path(norm) or norm.name!r} into a "
                f"layer {harms[-1]}, and so changed what the model computes. Export the model again, and call "
                "xnnquant.prepare_pt2e, which takes the same arguments."
            )


def _has_the_shape_of(layer: Node, norm: Node) -> bool:
    result = pytree.tree_leaves(value(norm))
    return bool(result) and is_tensor(layer) and str(shape(layer)) == str(tuple(result[0].shape))


def _is_overtaken(layer: Node) -> bool:
    """Whether a reader of this result alone is listed after a later one, as in a pre-activation residual block.

    Nothing but the fold lists such a reader again, except that a change of mode replaces a dropout.
    """
    listed = list(layer.users)
    return any(
        user.all_input_nodes == [layer] and "dropout" not in str(user.target) and max(listed[: index + 1]) is not user
        for index, user in enumerate(listed)
    )


def _harm(layer: Node, before_norm: Node, norm_after: dict[Node, str]) -> str | None:
    # Readers are listed as they came, so the norm's follow the layer's own. Editing a reader lists it again, which
    # export and other folds do to those that also read a stored tensor or another layer.
    readers = [
        user
        for user in layer.users
        if not any(each.op == "get_attr" or calls(each, *_LAYERS) for each in user.all_input_nodes if each is not layer)
    ]
    if min(layer.users) <= before_norm or readers != sorted(readers) or _is_overtaken(layer):
        return "whose result has a second reader"
    others = [user for tensor in layer.all_input_nodes[1:] for user in tensor.users if user is not layer]
    # Calls that all have the same norm are folded rightly, unless the fold had to give them a bias.
    has_gained_a_bias = str(layer.all_input_nodes[-1].target).endswith("weight_bias")
    if others and (has_gained_a_bias or len({norm_after.get(each) for each in (layer, *others)}) > 1):
        return "whose weight or bias has a second use"
    return None
