"""The tensors that a graph reads by name. Copies of it, and in the plugin flow the caller, share them, so they are
replaced and never written.
"""

import copy
import itertools
import mmap
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from xnnquant.graph.nodes import aten, calls, operand, written_inputs
from xnnquant.graph.torch_private import copy_call_structure

_LARGE_STATE = 1 << 18  # bytes
SHARED_STATE = "xnnquant.shared_state"  # a key of `GraphModule.meta`: the buffers that any method writes


def fetch(module: nn.Module, path: Any) -> Any:
    found: Any = module
    for name in path.split("."):
        found = getattr(found, name)
    return found


def exists(module: nn.Module, path: str) -> bool:
    try:
        fetch(module, path)
    except AttributeError:
        return False
    return True


def store(module: nn.Module, path: Any, item: Any) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        if not hasattr(module, parent):
            module.add_module(parent, nn.Module())
        module = getattr(module, parent)
    if hasattr(module, name):
        delattr(module, name)
    if isinstance(item, Tensor) and not isinstance(item, nn.Parameter):
        module.register_buffer(name, item)
    else:
        setattr(module, name, item)


def unused_path(module: nn.Module, wanted: str) -> str:
    """`wanted`, or that with a number. The count is remembered, so that many requests stay linear."""
    counts = vars(module).setdefault("_xnnquant_name_counts", {})
    for count in itertools.count(counts.get(wanted, 0)):
        path = f"{wanted}_{count}" if count else wanted
        if not exists(module, path):
            break
    counts[wanted] = count
    return path


def drop_unused(module: GraphModule) -> None:
    """Forget the tensors that no node reads, so that they reach neither checkpoints nor programs."""
    used = {node.target for node in module.graph.find_nodes(op="get_attr")}
    containers: list[tuple[str, nn.Module]] = [("", module)]
    for prefix, container in containers:
        # Any other kind of module, such as an observer, owns its tensors, and may be shared with another graph.
        containers += [
            (f"{prefix}{name}.", child) for name, child in container.named_children() if type(child) is nn.Module
        ]
        for name in [*container._parameters, *container._buffers]:
            if prefix + name not in used:
                delattr(container, name)


def viewed_base(node: Node) -> Node:
    """The tensor whose memory this one may share."""
    while node.all_input_nodes and (
        getattr(node.target, "is_view", False) or node.target is operator.getitem or _returns_its_input(node)
    ):
        node = node.all_input_nodes[0]
    return node


def _returns_its_input(node: Node) -> bool:
    return bool(node.args) and node.args[0] in written_inputs(node)


def is_closing_store(node: Node) -> bool:
    """Whether this gives a buffer or an input its last version, which only a later call would read."""
    return calls(node, aten.copy_.default) and operand(node).op != "call_function" and not node.users


def last_stores(graph: Graph) -> list[Node]:
    """The closing stores that no other operator follows."""
    before_the_output = itertools.islice(reversed(graph.nodes), 1, None)
    return list(itertools.takewhile(is_closing_store, before_the_output))


def _written_nodes(module: GraphModule) -> set[Node]:
    bases = {viewed_base(written) for node in module.graph.nodes for written in written_inputs(node)}
    return {base for base in bases if base.op in ("get_attr", "placeholder")}


def written_paths(module: GraphModule) -> set[str]:
    """The buffers that running this graph changes."""
    return {str(node.target) for node in _written_nodes(module) if node.op == "get_attr"}


def state_nodes(module: GraphModule) -> set[Node]:
    """The buffers and inputs that change, such as a KV cache: in this graph, or in another method of its program."""
    shared = module.meta.get(SHARED_STATE, ())
    return _written_nodes(module) | {node for node in module.graph.find_nodes(op="get_attr") if node.target in shared}


def state_paths(module: GraphModule) -> set[str]:
    return {str(node.target) for node in state_nodes(module) if node.op == "get_attr"}


def downstream_of_state(module: GraphModule) -> set[Node]:
    found = state_nodes(module)
    if found:
        for node in module.graph.nodes:
            if not found.isdisjoint(node.all_input_nodes):
                found.add(node)
    return found


def state_of(module: GraphModule) -> dict[str, Tensor]:
    return {path: fetch(module, path) for path in sorted(state_paths(module))}


def load_state(module: GraphModule, values: Mapping[str, Tensor]) -> None:
    for path, tensor in values.items():
        store(module, path, tensor.detach().clone())


def detach_state(module: GraphModule) -> None:
    """Give the graph its own copy of each buffer that it writes, so that running it leaves the model's alone."""
    for path in sorted(state_paths(module)):  # a program lays its buffers out in the order that they are stored in
        tensor = fetch(module, path)  # a loop with gradients has given it a history
        if _is_empty_cache(tensor):
            store(module, path, _unwritten_zeros_like(tensor))
        else:
            store(module, path, copy.deepcopy(tensor) if tensor.is_leaf else tensor.detach().clone())


def _unwritten_zeros_like(tensor: Tensor) -> Tensor:
    """Pages of their own take no memory until they are written to. An allocator would clear pages that it reuses."""
    pages = mmap.mmap(-1, tensor.nbytes, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape).detach()


def _is_empty_cache(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.is_cpu and tensor.is_contiguous() and not tensor.requires_grad
    is_large = tensor.dtype in (torch.float32, torch.float16) and tensor.nbytes >= _LARGE_STATE
    return is_plain and is_large and not tensor.numpy().any()


def copy_graph(module: GraphModule) -> GraphModule:
    """A copy to edit and run freely. It shares only the tensors that the graph does not write to."""
    graph = Graph()
    copies: dict[Any, Any] = {}
    output = graph.output(graph.graph_copy(module.graph, copies))
    output.meta = dict(module.graph.output_node().meta)
    copy_call_structure(module.graph, graph)
    attributes = {}
    for node in graph.nodes:
        if node.op in ("get_attr", "call_module"):
            item = fetch(module, node.target)
            attributes[node.target] = copy_graph(item) if isinstance(item, GraphModule) else item
    result = GraphModule(attributes, graph)
    result.meta.update(module.meta)
    detach_state(result)
    pin_nested_bodies(result)
    return result


def bodies(module: GraphModule) -> list[GraphModule]:
    """The graphs of its loops and branches, however deeply they are nested."""
    found = [module]
    for graph in found:
        items = (fetch(graph, node.target) for node in graph.graph.find_nodes(op="get_attr"))
        found += [item for item in items if isinstance(item, GraphModule)]
    return found[1:]


def pin_nested_bodies(module: GraphModule) -> None:
    """FX's `delete_all_unused_submodules` takes a loop within a loop for unused. It spares a plain attribute."""
    for body in bodies(module):
        vars(body).update(body.named_children())


def runnable_copy(module: GraphModule) -> GraphModule:
    """The graph itself, unless running it would change its state."""
    return copy_graph(module) if state_paths(module) else module


def runnable_copies(methods: Mapping[str, GraphModule]) -> dict[str, GraphModule]:
    """The same for the methods of a program, which share the state that has one path."""
    copies = {name: runnable_copy(graph) for name, graph in methods.items()}
    state: dict[str, Tensor] = {}
    for graph in copies.values():
        for path, tensor in state_of(graph).items():
            store(graph, path, state.setdefault(path, tensor))
    return copies


def forget_state(runnable: GraphModule) -> None:
    """After a runnable copy's last call. A graph is full of cycles, so its caches would wait for the collector."""
    for path in state_paths(runnable):
        store(runnable, path, torch.empty(0))


def device_of(module: nn.Module) -> torch.device:
    first = next(itertools.chain(module.parameters(), module.buffers()), None)
    return torch.device("cpu") if first is None else first.device
