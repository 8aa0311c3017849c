"""The work that a program would take on a phone, as estimated from its graphs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.costs import graph_work
from xnnquant.annotation.planning.decisions import decision_of
from xnnquant.config.precisions import PHONE
from xnnquant.deploy.method import Method
from xnnquant.deploy.verification.calls import describe
from xnnquant.graph import attributes, marks
from xnnquant.graph.control_flow import IdleBranches
from xnnquant.graph.running import watch
from xnnquant.graph.torch_private import pytree
from xnnquant.graph.tracing import same_random_numbers


@dataclass(frozen=True)
class WorkReport:
    """An estimate of the instructions that one call takes on a Cortex-A76. It is no latency: it ignores memory.

    Attributes:
        program, float_program: By method, for the program and for the same graph in float32.
        inputs: By method, the sizes of the example's first input, which the estimate is for.
    """

    program: dict[str, float]
    float_program: dict[str, float]
    inputs: dict[str, str]

    def rows(self) -> list[list[str]]:
        """Its part of the table of costs, as text."""
        rows = []
        for name, work in self.program.items():
            in_float = self.float_program[name]
            label = "work on a phone" if len(self.program) == 1 else f"work of {name} on a phone"
            rows.append([label, _millions(work), _millions(in_float), f"{work / in_float:.2f}" if in_float else ""])
        return rows

    def note(self) -> str:
        """What the figures mean."""
        if len(self.inputs) == 1:
            sizes = [f", on an input of {each}" for each in self.inputs.values() if each]
        else:
            sizes = [f", for {name} on {each}" for name, each in self.inputs.items() if each]
        return f"The work is an estimate of a call's instructions on a Cortex-A76{''.join(sizes)}."


def _millions(instructions: float) -> str:
    millions = instructions / 1e6
    return f"{millions:,.0f} M" if millions >= 100 else f"{millions:.3g} M"


class Estimate:
    """Of each method, on its example."""

    def __init__(self, methods: Mapping[str, Method]) -> None:
        self.report = WorkReport({}, {}, {})
        self.shares: dict[tuple[str, str], float] = {}  # by method and layer
        for name, method in methods.items():
            self._add(name, method)

    def _add(self, name: str, method: Method) -> None:
        graph, idle = _with_real_sizes(method)
        work = graph_work(graph, PHONE)
        in_float = graph_work(graph, PHONE, in_float32=True)
        for node in idle & work.keys():
            work[node] = in_float[node] = 0.0
        total = sum(work.values())
        tensors = [leaf for leaf in method.source.example if isinstance(leaf, Tensor)]
        self.report.program[name] = total
        of_the_model = [node for node in in_float if marks.ADDED_FOR not in node.meta]  # and not of a technique
        self.report.float_program[name] = sum(in_float[node] for node in of_the_model)
        self.report.inputs[name] = describe(tensors[:1]) if tensors else ""
        for node, own in work.items():
            decision = decision_of(node)
            if decision and total:
                self.shares[name, decision.name] = own / total


def _with_real_sizes(method: Method) -> tuple[GraphModule, set[Node]]:
    """A copy that has run once, and the nodes of the branches that it has not taken.

    A restored graph has no sizes, and none has those that the data decides.
    """
    graph = attributes.copy_graph(method.graph)
    nodes = {node.name: node for node in graph.graph.nodes}
    branches = IdleBranches(graph)

    def record(name: str, result: Any) -> None:
        branches.shown(nodes[name], result)
        nodes[name].meta["val"] = pytree.tree_map_only(Tensor, _without_data, result)

    with same_random_numbers():
        watch(graph, method.source.example, record)
    marks.mark_constants(graph)
    return graph, set(filter(branches.is_idle, graph.graph.nodes))


def _without_data(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="meta")
