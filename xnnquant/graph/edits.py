"""What the techniques did to an operator, kept in its `meta`. QAT lays the same edits over a model that trains.

The operator f has become `after * (outputs * f(inputs * before * x) + shift)`. `inputs`, `outputs` and `shift` are
folded into its constants. `before` and `after` are multiplies of their own.
"""

from collections.abc import Mapping
from typing import Literal

from torch import Tensor
from torch.fx import Node

_KEY = "xnnquant.edits"


def edits_of(node: Node) -> Mapping[str, Tensor]:
    return node.meta.get(_KEY, {})


def record_factors(node: Node, role: Literal["before", "inputs", "outputs", "after"], factors: Tensor) -> None:
    edits = dict(edits_of(node))  # copies of the graph share the old one
    if role == "outputs" and "shift" in edits:
        edits["shift"] = edits["shift"] * factors
    node.meta[_KEY] = edits | {role: factors * edits.get(role, 1)}


def forget_multiply(node: Node, role: Literal["before", "after"]) -> None:
    node.meta[_KEY] = {name: tensor for name, tensor in edits_of(node).items() if name != role}


def record_shift(node: Node, shift: Tensor) -> None:
    node.meta[_KEY] = {**edits_of(node), "shift": shift + edits_of(node).get("shift", 0)}
