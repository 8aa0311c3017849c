"""The names of operators without weights, which hold whatever the selectors and the rewrites do.

'block:mul' is the first multiply in the `forward` of 'block', and 'block:mul#3' the third. Where a rewrite has made
several operators of that call, the later ones are 'block:mul#3.2' and so on.
"""

import re
from collections import Counter

from torch.fx import GraphModule, Node

from xnnquant.graph import marks, origins
from xnnquant.graph.nodes import is_size, operator_name

# What the engine may add operators for. Those are float, and named like 'block.fc:smoothing'.
SMOOTHING, ROTATION = "smoothing", "rotation"

_STEP = re.compile(r"(.*)#(\d+)\.\d+")


def operator_label(node: Node) -> str:
    """The name that all calls of this operator in its module begin with."""
    operator = node.meta.get(marks.ADDED_FOR) or operator_name(node.meta.get(marks.OPERATOR, node.target))
    return f"{origins.module_path(node)}:{operator}".lstrip(":")


def numbered(name: str, number: int) -> str:
    return name if number == 1 else f"{name}#{number}"


def step_name(call: str, step: int) -> str:
    if step == 1:
        return call
    return f"{call}.{step}" if "#" in call else f"{call}#1.{step}"


def call_of_step(name: str) -> str:
    """The call that a step is part of. Any other name stays."""
    match = _STEP.fullmatch(name)
    return numbered(match[1], int(match[2])) if match else name


def mark_calls(graph: GraphModule) -> None:
    """Name the operators of an exported graph."""
    paths = [path for node in graph.graph.nodes for path in node.meta[marks.MODULES]]
    paths += [str(node.target) for node in graph.graph.find_nodes(op="get_attr")]
    children = {path.partition(".")[0] for path in paths}
    counts = Counter[str]()
    for node in graph.graph.nodes:
        if node.op != "call_function" or marks.is_constant(node) or is_size(node):
            continue
        label = operator_label(node)
        if label in children:  # 'relu' would select the model's child of that name
            label = f":{label}"
        counts[label] += 1
        node.meta[marks.CALL] = numbered(label, counts[label])
