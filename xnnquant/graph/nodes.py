"""Questions about one node of an exported graph."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeGuard

import torch
from torch.fx import GraphModule, Node, map_arg

from xnnquant.graph.torch_private import schema, size_range

aten: Any = torch.ops.aten


def calls(node: object, *targets: object) -> TypeGuard[Node]:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def is_torchvisions(node: Node, name: str) -> bool:
    """By its name, since the operator exists only once torchvision is imported."""
    return node.op == "call_function" and str(node.target) == f"torchvision.{name}.default"


def calls_to(module: GraphModule, *targets: object) -> list[Node]:
    """The calls of these operators in graph order, as a list that edits to the graph leave alone."""
    wanted = set(targets)
    return [node for node in module.graph.nodes if node.op == "call_function" and node.target in wanted]


def operand(node: Node, index: int = 0) -> Node:
    """A positional argument that the operator's schema says is a tensor."""
    return node.args[index]  # type: ignore[return-value]


def arguments(node: Node) -> dict[str, Any]:
    """An operator's arguments by their schema names, with defaults filled in."""
    return {
        argument.name: node.args[index]
        if index < len(node.args)
        else node.kwargs.get(argument.name, argument.default_value)
        for index, argument in enumerate(schema(node.target).arguments)
    }


def inputs_among(arguments: Any) -> list[Node]:
    """The nodes in an argument list, in order and with repeats."""
    found: list[Node] = []
    map_arg(arguments, found.append)
    return found


def value(node: Node) -> Any:
    """The fake tensor, or other stand-in, that export recorded for this node."""
    return node.meta.get("val")


def shape(node: Node) -> tuple[Any, ...]:
    """Export may leave a size symbolic that has only one value, such as the channels after a pixel unshuffle."""
    return tuple(
        size if isinstance(size, int) or size.node.expr.free_symbols else int(size) for size in value(node).shape
    )


def example_shape(node: Node) -> tuple[int, ...]:
    """With each variable size at the example's. One that the data decides counts as 1."""
    return tuple(size if isinstance(size, int) else int(size.node.hint or 1) for size in value(node).shape)


def rank(node: Node) -> int:
    return len(shape(node))


def is_tensor(node: object) -> TypeGuard[Node]:
    return isinstance(node, Node) and isinstance(value(node), torch.Tensor)


def is_float32(node: object) -> TypeGuard[Node]:
    return is_tensor(node) and value(node).dtype == torch.float32


def is_size(node: Node) -> bool:
    return isinstance(value(node), torch.SymInt | int)


def symbolic_count(sizes: tuple[Any, ...] | list[Any]) -> int:
    return sum(not isinstance(size, int) for size in sizes)


def has_fixed_sizes(node: Node) -> bool:
    """Whether every size is known, and none is zero."""
    return not symbolic_count(shape(node)) and math.prod(shape(node)) > 0


def bound_of(size: Any) -> int | None:
    """The greatest value of a size, if it has one."""
    return size if isinstance(size, int) else size_range(size, size.node.expr)[1]


def least_of(size: Any) -> int:
    return size if isinstance(size, int) else size_range(size, size.node.expr)[0]


def same_sizes(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    """Compare by expression, since `==` on symbolic sizes would add a guard to the graph."""
    return list(map(str, first)) == list(map(str, second))


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def upstream(nodes: Sequence[Node], ends: Iterable[Node]) -> set[Node]:
    """The `ends`, and all of these `nodes` that lead to one. `nodes` are in graph order."""
    reached = set(ends)
    for node in reversed(nodes):
        if not reached.isdisjoint(node.users):
            reached.add(node)
    return reached


def before_observers(node: Node) -> Node:
    """The tensor that this one is a rounding of. An observer's call has no shape of its own."""
    while node.op == "call_module" and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node


def tensor_inputs(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if is_tensor(source)]


def operator_name(target: Any) -> str:
    """'conv2d' for aten.conv2d.default, and 'add' for both aten.add.Tensor and aten.add_.Tensor."""
    return str(getattr(target, "__name__", target)).split(".")[0].strip("_")


def is_second_power(node: Node) -> bool:
    if calls(node, aten.pow.Tensor_Scalar):
        return bool(node.args[1] == 2)
    return calls(node, aten.square.default)


def squared(node: Node) -> Node | None:
    """The tensor whose square this is, as a power or as a product."""
    is_own_product = calls(node, aten.mul.Tensor) and node.args[0] is node.args[1]
    return operand(node) if is_own_product or is_second_power(node) else None


def written_inputs(node: Node) -> list[Node]:
    """The tensors that this call changes in place."""
    if node.op != "call_function" or schema(node.target) is None:
        return []
    if node.target in (aten.batch_norm.default, aten.instance_norm.default):  # their schemas do not say
        given = arguments(node)
        updates = given.get("training") or given.get("use_input_stats")
        return [given[name] for name in ("running_mean", "running_var") if updates and given[name] is not None]
    if not schema(node.target).is_mutable:
        return []
    pairs = zip(schema(node.target).arguments, arguments(node).values(), strict=True)
    written = [given for formal, given in pairs if formal.alias_info and formal.alias_info.is_write]
    return [item for given in written for item in (given if isinstance(given, list) else [given]) if item is not None]


def per_dimension(sizes: Any, dimensions: int) -> list[int]:
    """A kernel size, stride or padding, with one entry for each spatial dimension."""
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * dimensions if len(listed) == 1 else listed


def affine_form(size: torch.SymInt) -> tuple[Any, int, int] | None:
    """The symbol, factor and offset of a size that is factor * symbol + offset."""
    expression = size.node.expr
    if not expression.free_symbols:
        return None
    symbol = min(expression.free_symbols, key=str)
    factor, offset = expression.coeff(symbol), expression.subs(symbol, 0)
    is_affine = factor.is_Integer and offset.is_Integer and expression == factor * symbol + offset
    return (symbol, int(factor), int(offset)) if is_affine else None
