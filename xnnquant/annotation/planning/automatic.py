"""The precision that each operator starts from, when xnnquant is left to choose. The search may then change it.

Convolutions, and the operators that lead from one to the next, are static. Linears are dynamic: a
transformer's activations have outliers that no single range holds, and a classifier's logits stay
exact. What follows the last convolution stays float, where it costs little.
"""

import functools

from torch.fx import GraphModule, Node

from xnnquant.annotation.rewrites.patches import cuts_patches
from xnnquant.config.presets import get_symmetric_quantization_config
from xnnquant.config.schemes import Scheme, read_config
from xnnquant.config.selectors import AUTOMATIC, Choice, choice_of
from xnnquant.graph import marks
from xnnquant.graph.layers import CONV3D, CONVOLUTIONS, is_deformable_conv, weight_of
from xnnquant.graph.nodes import aten, calls, calls_to, operand, operator_name, tensor_inputs, value

_SHARE_OF_A_TINY_TABLE = 0.001  # of all weights. In float, it makes the program up to 0.3% larger.
_STRETCH_BREAKERS = ("layer_norm", "rms_norm", "softmax", "attention", "matmul", "bmm", "einsum", "pow", "sqrt")


@functools.cache
def dynamic_scheme() -> Scheme:
    return read_config(get_symmetric_quantization_config(is_per_channel=True, is_dynamic=True))


def dynamic_choice() -> Choice:
    return Choice(dynamic_scheme(), AUTOMATIC)


def choose_automatically(module: GraphModule, *, has_data: bool) -> None:
    static = Choice(read_config(get_symmetric_quantization_config(is_per_channel=True)), AUTOMATIC)
    dynamic = dynamic_choice()
    stretches = _convolutional_stretches(module) if has_data else set()
    for node in _tiny_tables(module):
        if not choice_of(node).selector:
            node.meta[marks.CHOICE] = Choice(None, AUTOMATIC)
    for node in module.graph.nodes:
        if node.op == "call_function" and not choice_of(node).selector:
            node.meta[marks.CHOICE] = static if node in stretches else dynamic


def _tiny_tables(module: GraphModule) -> list[Node]:
    """Int8 would save next to nothing, and all tokens share a few rows, so their error does not average out."""
    if module.meta.get(marks.FEWER_REWRITES):
        return []
    total = sum(parameter.numel() for parameter in module.parameters())
    lookups = [node for node in calls_to(module, aten.embedding.default) if marks.is_constant(operand(node))]
    return [node for node in lookups if value(operand(node)).numel() <= _SHARE_OF_A_TINY_TABLE * total]


def make_lone_patch_convs_dynamic(module: GraphModule) -> None:
    """With float on both sides, as in a vision transformer, a static one saves no time for its two roundings."""
    for node in filter(cuts_patches, module.graph.nodes):
        is_alone = not any(choice_of(each).asks_for_static for each in (*node.all_input_nodes, *node.users))
        if is_alone and choice_of(node).selector == AUTOMATIC:
            node.meta[marks.CHOICE] = dynamic_choice()


def _is_convolution(node: Node) -> bool:
    return calls(node, *CONVOLUTIONS, *CONV3D, aten.convolution.default) or is_deformable_conv(node)


def _convolutional_stretches(module: GraphModule) -> set[Node]:
    def is_light(node: Node) -> bool:
        is_heavy = weight_of(node) or any(word in operator_name(node.target) for word in _STRETCH_BREAKERS)
        return node.op == "call_function" and not is_heavy

    def is_static_convolution(node: Node) -> bool:
        return _is_convolution(node) and (not choice_of(node).selector or choice_of(node).asks_for_static)

    after: set[Node] = set()  # all its inputs come from convolutions
    fed: set[Node] = set()  # and one from a static one
    for node in module.graph.nodes:
        inputs = [source for source in tensor_inputs(node) if not marks.is_constant(source) and source.op != "get_attr"]
        if _is_convolution(node) or (is_light(node) and inputs and after.issuperset(inputs)):
            after.add(node)
            if is_static_convolution(node) or (not _is_convolution(node) and not fed.isdisjoint(inputs)):
                fed.add(node)
    between: set[Node] = set()
    for node in reversed(module.graph.nodes):
        if node in fed and (_is_convolution(node) or not between.isdisjoint(node.users)):
            between.add(node)
    return between
