"""Calls that the deployed graph spells out in a way that depends on their sizes, such as a recurrent layer's."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from xnnquant.capture.exporting import export_graph
from xnnquant.capture.signature import Signature
from xnnquant.config.selectors import Choice
from xnnquant.errors import ModelError
from xnnquant.graph import marks
from xnnquant.graph.layers import weight_of
from xnnquant.graph.torch_private import pytree
from xnnquant.qat.calls import Call
from xnnquant.qat.formulas import Formula
from xnnquant.qat.sites import Run, Site
from xnnquant.rewrites import rewrite

Kind = tuple[str, int | None]  # an operator, and which of the call's weights it has


def by_kind(nodes: Iterable[Node]) -> dict[Kind, list[Node]]:
    found, weights = defaultdict(list), dict[Node, int]()
    for node in nodes:
        if weight := weight_of(node):
            while weight.all_input_nodes:
                weight = weight.all_input_nodes[0]
        found[str(node.target), weights.setdefault(weight, len(weights)) if weight else None].append(node)
    return found


class _OneCall(nn.Module):
    def __init__(self, call: Call, constants: Collection[int]) -> None:
        """`constants` are the ids of the tensors that are weights."""
        super().__init__()
        leaves, self.structure = pytree.tree_flatten((call.args, call.kwargs))
        self.function, self.others = call.function, [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        tensors = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        self.inputs = [index for index, leaf in tensors.items() if id(leaf) not in constants]
        for index in tensors.keys() - set(self.inputs):
            self.register_parameter(f"leaf_{index}", nn.Parameter(tensors[index].detach().float(), requires_grad=False))

    def forward(self, *inputs: Tensor) -> Any:
        given = dict(zip(self.inputs, inputs, strict=True))
        leaves = [given.get(index, getattr(self, f"leaf_{index}", leaf)) for index, leaf in enumerate(self.others)]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return self.function(*args, **kwargs)


@dataclass
class Unrolled:
    """The body of such a call. It exports and rewrites the call for each size that it meets."""

    name: str
    choice: Choice
    constants: Collection[int]  # the positions of the operands that are
    sites: Mapping[Kind, list[Site]]
    known: dict[str, tuple[Formula, Any] | None] = field(default_factory=dict)

    def __call__(self, call: Call, run: Run) -> Any:
        leaves = pytree.tree_leaves((call.args, call.kwargs))
        key = repr([(leaf.shape, leaf.device) if isinstance(leaf, Tensor) else leaf for leaf in leaves])
        if key not in self.known:
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                torch.autocast(call.operands()[0].device.type, enabled=False),
            ):
                self.known[key] = self._spell_out(call, leaves)
        if found := self.known[key]:
            return pytree.tree_unflatten(list(found[0](leaves, run)), found[1])
        raise ModelError(
            f"This call of {self.name!r} would train in float and be deployed quantized, because it cannot be spelled "
            "out as it is in the program. Give it padded tensors, as the example inputs do, and no packed sequence. Or "
            "keep it in float with set_module_name(name, None)."
        )

    def _spell_out(self, call: Call, leaves: list[Any]) -> tuple[Formula, Any] | None:
        operands = call.operands()
        constants = {id(operand) for position, operand in enumerate(operands) if position in self.constants}
        module = _OneCall(call, constants)
        inputs = [leaves[index].detach().clone() for index in module.inputs]
        try:
            graph = export_graph(
                module, tuple(each.float() if each.is_floating_point() else each for each in inputs), {}, None
            )
        except ModelError:
            return None
        for node in graph.graph.nodes:
            node.meta[marks.CHOICE], node.meta[marks.COUNTERPART] = self.choice, 0
        rewrite(graph, trainable=True)
        found = by_kind(
            node for node in graph.graph.nodes if node.op == "call_function" and not marks.is_constant(node)
        )
        if any(weight is not None and (target, weight) not in found for target, weight in self.sites):
            return None
        sites = {
            node: site
            for kind, own in self.sites.items()
            for node, site in zip(found.get(kind, ()), itertools.cycle(own), strict=False)
        }
        given = dict(zip(graph.graph.find_nodes(op="placeholder"), module.inputs, strict=True))
        for node in graph.graph.find_nodes(op="get_attr"):
            if (index := str(node.target).removeprefix("leaf_")).isdigit():
                given[node] = int(index)
        results = graph.graph.output_node().args[0]
        return Formula(graph, results, given=given, sites=sites), Signature.of(graph).out_spec
