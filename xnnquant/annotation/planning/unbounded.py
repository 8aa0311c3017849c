"""The tensors whose size no calibration can bound, so that float16's range may not hold them."""

from collections.abc import Collection

from torch.fx import GraphModule, Node

from xnnquant.graph.attention import attention_of
from xnnquant.graph.layers import weight_of
from xnnquant.graph.nodes import (
    aten,
    calls,
    is_float32,
    is_size,
    is_tensor,
    operand,
    operator_name,
    shape,
    symbolic_count,
)

_EXPONENTIALS = {"exp", "exp2", "expm1", "sinh", "cosh"}
_SUMS = {"sum", "cumsum", "matmul", "bmm", "einsum"}
# These fall to zero as fast as an exponential does.
_VANISHING = {"sigmoid", "softmax", "safe_softmax", "silu", "gelu", "softplus"}
_INVERTING = {"reciprocal", "rsqrt", "log", "log2", "log10"}
_BOUNDING = {"sigmoid", "tanh", "softmax", "safe_softmax", "hardtanh", "sin", "cos", "log", "log2", "log10"}
_NORMS = {"layer_norm", "rms_norm", "group_norm", "instance_norm"}


def unbounded_operators(module: GraphModule) -> dict[Node, str]:
    """Each with its reason. A little more at the input, or a longer one, is many times as much there."""
    nodes = module.graph.nodes
    exponentials = [node for node in nodes if _name(node) in _EXPONENTIALS]
    long_sums = list(filter(_sums_over_a_variable_size, nodes))
    found = {
        "its small values go into a division or a logarithm": _vanishing_before_inversions(module),
        "it grows with a variable size": growing_with(module, long_sums),
        "it grows exponentially with its input": growing_with(module, exponentials),
    }
    return {node: reason for reason, members in found.items() for node in members}


def growing_with(module: GraphModule, sources: Collection[Node]) -> set[Node]:
    """These, and the operators that read or write a tensor that grows with them."""
    growing = set(sources)
    found = set(sources)
    for node in module.graph.nodes:
        if growing.isdisjoint(node.all_input_nodes) or is_size(node):
            continue
        found.add(node)
        if not _bounds_its_input(node):
            growing.add(node)
    return found


def inverted_operand(node: Node) -> Node | None:
    """The tensor whose smallest values matter most to this operator."""
    name = _name(node)
    if name == "div":
        inverted = node.args[1]
    elif name in _INVERTING or (name == "pow" and isinstance(node.args[1], int | float) and node.args[1] < 0):
        inverted = node.args[0]
    else:
        return None
    return inverted if is_float32(inverted) else None


def before_inversions(module: GraphModule) -> set[Node]:
    """Those tensors and their sources, back to the nearest layers."""
    found = {inverted_operand(node) for node in module.graph.nodes}
    for node in reversed(module.graph.nodes):
        if node in found and not weight_of(node):
            found.update(node.all_input_nodes)
    return set(filter(is_float32, found))


def _vanishing_before_inversions(module: GraphModule) -> set[Node]:
    """An attention's weights are summed with its values first."""
    on_the_way = before_inversions(module)
    found: set[Node] = set()
    for node in module.graph.nodes:
        starts = _name(node) in _VANISHING and not attention_of(node)
        goes_on = not weight_of(node) and not found.isdisjoint(node.all_input_nodes)
        if (node in on_the_way and (starts or goes_on)) or inverted_operand(node) in found:
            found.add(node)
    return found


def _name(node: Node) -> str:
    return operator_name(node.target) if node.op == "call_function" else ""


def _sums_over_a_variable_size(node: Node) -> bool:
    """An attention's result is a mean, however many keys it has."""
    if _name(node) not in _SUMS or not is_float32(node) or attention_of(node):
        return False
    if calls(node, aten.bmm.default, aten.matmul.default):
        return bool(symbolic_count(shape(operand(node))[-1:]))
    most_variable = max(symbolic_count(shape(source)) for source in node.all_input_nodes if is_tensor(source))
    return most_variable > (0 if _name(node) == "cumsum" else symbolic_count(shape(node)))


def _bounds_its_input(node: Node) -> bool:
    """A norm that is spelled out ends in a product with an inverse root."""
    is_spelled_out_norm = calls(node, aten.mul.Tensor) and any(_name(each) == "rsqrt" for each in node.all_input_nodes)
    return is_spelled_out_norm or _name(node) in _BOUNDING or _name(node) in _NORMS
