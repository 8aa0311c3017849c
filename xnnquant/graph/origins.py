"""Where in the user's model a node came from."""

import re

from torch.fx import Node

from xnnquant.graph import marks

_PARAMETRIZED = re.compile(r"parametrizations\.(\w+)\.original\d*$")
_GENERATED = ("_constant", "_folded", "lifted_tensor", "_tensor_constant")


def module_stack(node: Node) -> list[tuple[str, str]]:
    """The path and qualified type name of each module around this node, outermost first."""
    stack = exported_stack(node)
    for depth, path in enumerate(node.meta.get(marks.MODULES, ())[: len(stack)]):
        stack[depth] = (path, stack[depth][1])
    return stack


def exported_stack(node: Node) -> list[tuple[str, str]]:
    """The same with the paths that export has recorded, which `module_paths.py` corrects."""
    stack = []
    for path, kind in (node.meta.get("nn_module_stack") or {}).values():
        if not path.startswith("_empty_nn_module_stack"):
            stack.append((re.sub(r"^L\['self'\]\.?", "", path), kind if isinstance(kind, str) else type_name(kind)))
    return stack


def module_path(node: Node) -> str:
    stack = module_stack(node)
    return stack[-1][0] if stack else ""


def type_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def parameter_path(node: Node) -> str | None:
    """The name of the parameter or buffer that a constant is, or was computed from."""
    while True:
        if marks.PARAMETER in node.meta:
            return node.meta[marks.PARAMETER]
        if node.op == "get_attr":
            path = str(node.target)
            return None if path.startswith(_GENERATED) else _PARAMETRIZED.sub(r"\1", path)
        if not node.all_input_nodes:
            return None
        node = node.all_input_nodes[0]


def prefixes(path: str) -> list[str]:
    """'a', 'a.b' and 'a.b.c' for 'a.b.c'."""
    parts = path.split(".") if path else []
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def is_within(path: str, ancestor: str) -> bool:
    return not ancestor or path == ancestor or path.startswith(f"{ancestor}.")
