"""A graph as JSON and a set of tensors. Reading it imports nothing and runs nothing.

A node is {"op", "target", "args", "kwargs", "meta"}, and refers to an earlier one by its position,
so the format depends on operator schemas alone and not on generated names.
"""

import ast
import itertools
import keyword
import math
import operator
import unicodedata
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from xnnquant.graph import attributes
from xnnquant.graph.control_flow import OPEN_FORMS
from xnnquant.graph.torch_private import HigherOrderOperator, OpOverload

_OPERATORS = "getitem add sub mul truediv floordiv mod neg pow eq ne lt le gt ge and_ or_ not_ pos abs"
_FUNCTIONS: dict[str, Any] = {
    **{f"operator.{name}": getattr(operator, name) for name in _OPERATORS.split()},
    **{f"xnnquant.{function.__name__}": function for function in OPEN_FORMS},
    **{f"math.{name}": getattr(math, name) for name in ("floor", "ceil", "trunc")},
    **{
        f"torch.sym_{name}": getattr(torch, f"sym_{name}")
        for name in ("int", "float", "max", "min", "not", "ite", "sum")
    },
}
_NAMES = {function: name for name, function in _FUNCTIONS.items()}
_TORCH_CONSTANTS = torch.dtype | torch.layout | torch.memory_format
_REACHABLE = (GraphModule, Tensor, FunctionType, MethodType)  # from a graph's `self`


def encode_graph(
    module: GraphModule, tensors: dict[str, Tensor], describe: Callable[[Node], Any], prefix: str = ""
) -> list[dict[str, Any]]:
    """Adds the graph's tensors to `tensors`. Raises ValueError for what the format cannot hold."""
    positions = {node: position for position, node in enumerate(module.graph.nodes)}
    encoded = []
    for node in positions:
        entry: dict[str, Any] = {"op": node.op}
        if node.op == "get_attr":
            item, entry["target"] = attributes.fetch(module, node.target), node.target
            if isinstance(item, GraphModule):
                entry["graph"] = encode_graph(item, tensors, describe, f"{prefix}{node.target}/")
            elif isinstance(item, Tensor):
                tensors[f"{prefix}{node.target}"] = item.detach().clone(memory_format=torch.contiguous_format)
            else:
                raise ValueError(f"it holds a {type(item).__name__} at {node.target!r}")
        elif node.op == "call_function":
            entry["target"] = _encode_target(node.target)
        elif node.op == "call_module":
            raise ValueError(f"it calls the module {node.target!r}")
        if node.op in ("call_function", "output"):
            entry["args"] = _encode(list(node.args), positions)
            entry["kwargs"] = {name: _encode(item, positions) for name, item in node.kwargs.items()}
        if meta := describe(node):
            entry["meta"] = meta
        encoded.append(entry)
    return encoded


def _encode_target(target: Any) -> str:
    if isinstance(target, OpOverload):
        return f"ops.{target}"
    if isinstance(target, HigherOrderOperator):
        return f"ops.higher_order.{target.name()}"
    if target not in _NAMES:
        raise ValueError(f"it calls {target}, which is not an operator")
    return _NAMES[target]


def _encode(item: Any, positions: dict[Node, int]) -> Any:
    if isinstance(item, Node):
        return {"node": positions[item]}
    if isinstance(item, list | tuple):
        parts = [_encode(part, positions) for part in item]
        return parts if isinstance(item, list) else {"tuple": parts}
    if isinstance(item, float) and not math.isfinite(item):
        return {"float": str(item)}
    if isinstance(item, _TORCH_CONSTANTS):
        return {"torch": str(item).removeprefix("torch.")}
    if isinstance(item, torch.device):
        return {"device": str(item)}
    if item is None or isinstance(item, bool | int | float | str):
        return item
    raise ValueError(f"an operator has an argument of type {type(item).__name__}")


def decode_graph(
    encoded: list[dict[str, Any]],
    tensors: dict[str, Tensor],
    restore: Callable[[Node, Any], None],
    input_names: list[str] | None = None,
    prefix: str = "",
) -> GraphModule:
    """FX generates Python from a graph, so every name that reaches the code is checked to be only a name."""
    graph, found = Graph(), {}
    nodes: list[Node] = []
    names = iter(input_names or (f"input_{count}" for count in itertools.count()))
    for entry in encoded:
        args = tuple(_decode(entry.get("args", []), nodes))
        kwargs = {_identifier(name): _decode(item, nodes) for name, item in entry.get("kwargs", {}).items()}
        if entry["op"] == "placeholder":
            node = graph.placeholder(next(names))
        elif entry["op"] == "get_attr":
            if not all(map(_is_only_a_name, (path := entry["target"]).split("."))):
                raise ValueError(f"{path!r} is not a tensor's name")
            is_graph = "graph" in entry
            found[path] = (
                decode_graph(entry["graph"], tensors, restore, None, f"{prefix}{path}/")
                if is_graph
                else tensors[prefix + path]
            )
            node = graph.create_node("get_attr", path)
        elif entry["op"] == "output":
            node = graph.output(args[0])
        else:
            node = graph.call_function(_decode_target(entry["target"]), args, kwargs)
        if "meta" in entry:
            restore(node, entry["meta"])
        nodes.append(node)
    return GraphModule(found, graph)


def _is_only_a_name(name: str) -> bool:
    """FX puts a name between double quotes as it is. It must neither end them, nor lead into Python's own objects."""
    spelled = unicodedata.normalize("NFKC", name)  # as Python reads an identifier
    if spelled.startswith("__") and any(hasattr(kind, spelled) for kind in _REACHABLE):
        return False
    try:
        return '"' not in name and ast.literal_eval(f'"{name}"') == name
    except (SyntaxError, ValueError):
        return False


def _identifier(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise ValueError(f"{name!r} is not an argument's name")
    return name


def _decode_target(name: str) -> Any:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    root, *parts = name.split(".")
    found: Any = torch.ops
    if root == "ops" and len(parts) <= 3:
        for part in parts:
            found = getattr(found, _identifier(part), None)
    # Two of PyTorch's operators read or write files, and no exported model needs them.
    if not isinstance(found, OpOverload | HigherOrderOperator) or parts[1] in ("from_file", "save"):
        raise ValueError(f"the operator {name!r} is unknown here; import the library that defines it")
    return found


def _decode(item: Any, nodes: list[Node]) -> Any:
    if isinstance(item, list):
        return [_decode(part, nodes) for part in item]
    if not isinstance(item, dict):
        return item
    ((kind, content),) = item.items()
    if kind == "torch" and isinstance(vars(torch).get(content), _TORCH_CONSTANTS):
        return vars(torch)[content]
    readers: dict[str, Callable[[Any], Any]] = {
        "node": nodes.__getitem__,
        "tuple": lambda parts: tuple(_decode(parts, nodes)),
        "float": float,
        "device": torch.device,
    }
    return readers[kind](content)
