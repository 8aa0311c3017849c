"""What was decided for each operator. Annotation applies these decisions, and the report prints them."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate
from torch.fx import GraphModule, Node

from xnnquant.config.precisions import FLOAT16
from xnnquant.config.schemes import Scheme
from xnnquant.config.selectors import FLOAT
from xnnquant.graph import marks
from xnnquant.graph.layers import CONVOLUTIONS, LINEAR
from xnnquant.graph.nodes import calls

_STEP = "step"  # the operator of a node that is one of several for a planned one


@dataclass(frozen=True)
class Decision:
    name: str  # the user's module path; for an operator without weights, the operator's name follows it
    operator: str
    selector: str
    scheme: Scheme | None = None  # None for float
    reason: str = ""  # why it is float, or differs from what the selector asked for
    weight: str | None = None  # the name of its parameter
    is_fallback: bool = False  # a layer that did not get what its selector asked for
    is_half: bool = False  # without a scheme: float16

    @property
    def precision(self) -> str:
        if self.is_half:
            return FLOAT16.value
        if self.scheme is None:
            return FLOAT
        grid = self.scheme.weights
        if self.operator == "recurrent":
            return "float, int8 input and output"
        mode = "" if self.operator == "embedding" else "dynamic " if self.scheme.is_dynamic else "static "
        if self.weight is None:
            return f"{mode}int8"
        unit = f", groups of {grid.group_size}" if grid.group_size else ", per tensor" if grid.axis is None else ""
        return f"{mode}int{grid.bits}{unit}"


def decision_of(node: Node) -> Decision | None:
    return node.meta.get(marks.DECISION)


def scheme_of(node: Node) -> Scheme | None:
    decision = decision_of(node)
    return decision.scheme if decision else None


def mark_as_step(node: Node, planned: Node) -> Node:
    """Give a new node the precision of the planned one that it helps to compute. No table lists it."""
    decision = decision_of(planned)
    if decision:
        node.meta[marks.DECISION] = dataclasses.replace(decision, operator=_STEP)
    return node


def decided_nodes(module: GraphModule) -> list[tuple[Node, Decision]]:
    return [(node, node.meta[marks.DECISION]) for node in module.graph.nodes if marks.DECISION in node.meta]


def layers_off_plan(module: GraphModule, outside: Collection[str]) -> list[str]:
    """The layers among those `outside` the delegate that were to run in int8 inside it."""
    return [
        decision.name
        for node, decision in decided_nodes(module)
        if decision.name in outside and decision.scheme and calls(node, LINEAR, *CONVOLUTIONS)
    ]


def is_notable(decision: Decision) -> bool:
    """Whether a table should list it. Data movement, and float glue that nobody asked about, would bury the rest."""
    is_glue = decision.operator in ("reshape", "permute", "slice", _STEP)
    return decision.weight is not None or (not is_glue and bool(decision.scheme or decision.is_half or decision.reason))


def format_table(rows: Sequence[Sequence[Any]], headers: Sequence[str]) -> str:
    return tabulate(rows, headers, disable_numparse=True)


@dataclass(frozen=True, repr=False)
class Plan:
    """The decisions for one graph, in the order that it runs."""

    decisions: tuple[Decision, ...]
    notes: tuple[str, ...] = ()  # what calibration may add to them

    @staticmethod
    def of(module: GraphModule) -> "Plan":
        return Plan(tuple(decision for _, decision in decided_nodes(module) if is_notable(decision)))

    def __iter__(self) -> Iterator[Decision]:
        return iter(self.decisions)

    def __len__(self) -> int:
        return len(self.decisions)

    def __repr__(self) -> str:
        rows = [(d.name, d.operator, d.precision, d.selector, d.reason) for d in self.decisions]
        table = format_table(rows, ("layer", "operator", "precision", "selector", "reason"))
        return "\n\n".join([table, *self.notes])
