"""When the delegate would refuse an int8 operator. Each check returns the reason, or None."""

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from xnnquant.annotation.rewrites.activations import clamp_bounds
from xnnquant.annotation.rewrites.movement import can_slice
from xnnquant.graph import marks
from xnnquant.graph.layers import LINEAR, Layer
from xnnquant.graph.nodes import (
    arguments,
    bound_of,
    has_fixed_sizes,
    is_float32,
    is_tensor,
    operand,
    per_dimension,
    rank,
    shape,
    symbolic_count,
    tensor_inputs,
    value,
)

MAX_RANK = 6


def is_half_linear(node: Node) -> bool:
    """The one layer that the delegate quantizes in float16. The own flow has made all of a model float32."""
    return node.target == LINEAR and all(value(each).dtype == torch.float16 for each in (node, *tensor_inputs(node)))


def any_operator(node: Node) -> str | None:
    for tensor in filter(is_tensor, (node, *tensor_inputs(node))):
        if not is_float32(tensor) and not is_half_linear(node):
            return f"it works on {value(tensor).dtype}, and only float32 is quantized"
        if rank(tensor) > MAX_RANK:
            return f"a tensor has {rank(tensor)} dimensions, and XNNPACK takes at most {MAX_RANK}"
        if has_free_unbacked_symbols(value(tensor)) and (obstacle := _size_from_data(tensor)):
            return obstacle
        if "0" in map(str, shape(tensor)):
            return "a tensor is empty"
    return None


def _size_from_data(tensor: Node) -> str | None:
    if None in map(bound_of, shape(tensor)):
        return "a size depends on the data, and has no bound. Give it one with torch._check(size <= limit)"
    module = tensor.graph.owning_module
    if module is not None and module.meta.get(marks.USER_LOWERS):
        return "a size depends on the data, which ExecuTorch's own partitioner refuses"
    return None


def layer(node: Node) -> str | None:
    if not marks.is_constant(node.args[1]):
        return "its weight is not a constant"
    found = Layer.of(node)
    if found is None:
        return "its bias is not a constant" if rank(operand(node, 1)) >= 2 else "its weight is a vector"
    if found.bias and shape(found.bias) != (found.out_channels,):
        return "its bias is not one number for each channel"
    if not found.is_linear and rank(found.weight) == 3 and symbolic_count(shape(found.input)) > 1:
        return "the delegate takes a 1-D conv only with at most one variable size"
    return None


def embedding(node: Node) -> str | None:
    if not marks.is_constant(node.args[0]):
        return "its table is not a constant"
    return None if is_float32(node) else f"its table is {value(node).dtype}, and only float32 is quantized"


def arithmetic(node: Node) -> str | None:
    if not all(map(is_tensor, node.args)) or node.kwargs.get("alpha", 1) != 1:
        return "an operand is not a tensor"
    if any(not rank(source) and not marks.is_constant(source) for source in node.all_input_nodes):
        return "an operand has no dimensions, which the delegate cannot quantize at run time"
    return None


def mean(node: Node) -> str | None:
    given = arguments(node)
    is_spatial = rank(operand(node)) == 4 and sorted(dim % 4 for dim in given["dim"] or ()) == [2, 3]
    is_plain = is_spatial and given["keepdim"] and not given["dtype"]
    if not is_plain:
        return "the delegate averages only over height and width"
    # XNNPACK sizes the accumulators of an int8 mean for its first call.
    return (
        "its result's size varies, and an int8 mean is wrong once that grows" if symbolic_count(shape(node)) else None
    )


def clamp(node: Node) -> str | None:
    bounds = clamp_bounds(node)
    return None if bounds and bounds[0] < bounds[1] else "its limits are not two different constants"


def max_pool(node: Node) -> str | None:
    given = arguments(node)
    if rank(node) != 4 or len(node.all_input_nodes) > 1:
        return "the delegate pools only 4-D tensors, with a fixed window"
    window = per_dimension(given["kernel_size"], 2)
    if any(step > size for step, size in zip(per_dimension(given["stride"] or window, 2), window, strict=True)):
        return "its stride is larger than its kernel"
    return (
        "the delegate has ceil_mode only for fixed sizes" if given["ceil_mode"] and not has_fixed_sizes(node) else None
    )


def reshape(node: Node) -> str | None:
    return "more than one of its sizes is variable" if symbolic_count(arguments(node)["shape"]) else None


def slice_(node: Node) -> str | None:
    has_fixed_limits = len(node.all_input_nodes) == 1 or has_fixed_sizes(node)
    if not can_slice(operand(node), arguments(node)["dim"]) or not has_fixed_limits:
        return "the delegate cannot slice at this variable size"
    return None if arguments(node)["step"] == 1 else "its step is not 1"


def pad(node: Node) -> str | None:
    given = arguments(node)
    is_plain = given["value"] == 0 and all(isinstance(amount, int) and amount >= 0 for amount in given["pad"])
    return None if is_plain else "it does not just add zeros"
