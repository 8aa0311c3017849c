"""Computing the parts of a graph that do not depend on its inputs."""

from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node, map_arg

from xnnquant.graph import attributes, marks, scratch
from xnnquant.graph.editing import Builder, bypass, is_editable
from xnnquant.graph.nodes import is_float32, is_tensor, symbolic_count, value
from xnnquant.graph.origins import parameter_path
from xnnquant.graph.quantized import lean

# A result beyond this many elements is stored only if its sources were about as large.
_SMALL_ENOUGH = 1 << 16


@torch.no_grad()
def evaluate(module: GraphModule, node: Node, known: dict[Node, Any] | None = None) -> Any:
    """The value of `node`, given those of the `known` nodes. Without any, `node` must be constant."""
    values = dict(known or {})
    pending = [node]
    while pending:
        current = pending[-1]
        if current in values:
            pending.pop()
        elif missing := [source for source in current.all_input_nodes if source not in values]:
            pending += missing
        elif current.op == "get_attr":
            item = attributes.fetch(module, current.target)
            values[current] = item.detach() if isinstance(item, Tensor) else item
        else:
            args, kwargs = map_arg((current.args, current.kwargs), values.__getitem__)
            values[current] = lean(current.target)(*args, **kwargs)
    return values[node]


def is_constant_number(argument: object) -> TypeGuard[Node]:
    """Whether this is a constant float32 tensor of one element."""
    return is_float32(argument) and marks.is_constant(argument) and value(argument).numel() == 1


def folded(emit: Builder, node: Node) -> Node:
    """A stored tensor in place of a constant, for a pass that no `fold_constants` follows. Any other node stays."""
    if not marks.is_constant(node):
        return node
    return emit.constant(evaluate(emit.module, node).clone(memory_format=torch.contiguous_format))


def set_argument(module: GraphModule, node: Node, index: int, tensor: Tensor, path: str = "_constant") -> None:
    """Give one call a new constant argument. Other readers of the old one keep it."""
    args = [*node.args, *[None] * (index + 1 - len(node.args))]
    old = args[index]
    if isinstance(old, Node) and old.op == "get_attr" and len(old.users) == 1:
        is_parameter = isinstance(attributes.fetch(module, old.target), nn.Parameter)
        tensor = scratch.stored(tensor)
        attributes.store(module, str(old.target), nn.Parameter(tensor) if is_parameter else tensor)
        return
    path = (parameter_path(old) if isinstance(old, Node) else None) or path
    args[index] = constant = Builder(module, node).constant(tensor, path)
    constant.meta[marks.PARAMETER] = path
    node.args = tuple(args)


def fold_constants(module: GraphModule) -> None:
    """Store each constant that the rest of the graph reads, under the name of the parameter it came from."""
    marks.mark_constants(module)
    readers = []
    for node, path in [(node, parameter_path(node)) for node in _worth_storing(module)]:
        tensor = evaluate(module, node).clone(memory_format=torch.contiguous_format)
        reader, sources = Builder(module, node).constant(tensor, "_folded"), node.all_input_nodes
        reader.meta[marks.PARAMETER] = path
        bypass(node, reader)
        readers.append(reader)
        _release(module, sources)
    if not readers:
        return
    module.graph.eliminate_dead_code()
    attributes.drop_unused(module)
    for reader in readers:
        if reader.users and (path := reader.meta[marks.PARAMETER]):
            tensor = attributes.fetch(module, reader.target)
            reader.target = attributes.unused_path(module, path)
            attributes.store(module, reader.target, tensor)
    attributes.drop_unused(module)


def _release(module: GraphModule, sources: list[Node]) -> None:
    """Free the weights that nothing reads any more, or folding would hold all of them twice."""
    pending = list(sources)
    while pending:
        if (source := pending.pop()).users:
            continue
        if source.op == "call_function" and (inputs := source.all_input_nodes):
            source.args, source.kwargs = (), {}
            pending += inputs
        elif source.op == "get_attr":
            readers = module.graph.find_nodes(op="get_attr", target=source.target, sort=False)
            if not any(reader.users for reader in readers):
                attributes.store(module, source.target, torch.empty(0))


def _worth_storing(module: GraphModule) -> list[Node]:
    source_size: dict[Node, int] = {}
    for node in filter(marks.is_constant, module.graph.nodes):
        stored = value(node).numel() if node.op == "get_attr" else 0
        source_size[node] = stored + sum(source_size[source] for source in node.all_input_nodes)

    def is_storable(node: Node) -> bool:
        if not is_tensor(node) or symbolic_count(value(node).shape) or not is_editable(node):
            return False
        return value(node).numel() <= max(_SMALL_ENOUGH, 2 * source_size[node])

    chosen, computed = [], set()
    for node in reversed(module.graph.nodes):
        if node not in source_size:
            computed.add(node)
        elif node.op != "get_attr" and any(user in computed for user in node.users):
            if is_storable(node):
                chosen.append(node)
            else:
                computed.add(node)
    return chosen[::-1]
