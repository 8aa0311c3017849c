"""A captured graph in a pickle. FX pickles only a graph's code, which loses each node's shape and module."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from xnnquant.capture.exporting import Captured, capture
from xnnquant.capture.signature import Flat, Signature
from xnnquant.errors import ModelError
from xnnquant.graph import attributes, marks
from xnnquant.graph.serialization import decode_graph, encode_graph
from xnnquant.graph.torch_private import copy_call_structure, pytree

_KEPT = ("nn_module_stack", marks.GIVEN_GRID)  # the keys of `node.meta` that a new export could not find again
_CARRIED = "xnnquant.carried"  # they pass through that export under this key of the node's "custom" entries


@dataclass(frozen=True)
class Pickled:
    """It has zeros for the example inputs, which are often a real sample."""

    operators: list[dict[str, Any]]
    tensors: dict[str, Tensor]
    parameters: list[str]
    input_names: list[str]
    calling: Graph  # an empty one, which only says how the inputs and outputs are nested
    signature: Signature
    example: Flat
    from_one: frozenset[str]
    shared_modules: list[list[str]] | None = None

    @staticmethod
    def of(captured: Captured) -> "Pickled":
        graph = captured.graph
        tensors: dict[str, Tensor] = {}
        try:
            operators = encode_graph(graph, tensors, _kept_meta)
        except ValueError as error:
            raise ModelError(f"This prepared model cannot be pickled: {error}. Pickle the float model.") from error
        calling = Graph()
        copy_call_structure(graph.graph, calling)
        return Pickled(
            operators,
            tensors,
            parameters=[path for path, _ in graph.named_parameters(remove_duplicate=False) if path in tensors],
            input_names=[str(node.target) for node in graph.graph.find_nodes(op="placeholder")],
            calling=calling,
            signature=captured.signature,
            example=pytree.tree_map_only(Tensor, torch.zeros_like, captured.example),
            from_one=captured.from_one,
            shared_modules=graph.meta.get(marks.SHARED_MODULES),
        )

    def captured(self) -> Captured:
        graph = decode_graph(self.operators, self.tensors, _carry_meta, self.input_names)
        for path in self.parameters:
            tensor = self.tensors[path]
            attributes.store(graph, path, torch.nn.Parameter(tensor, tensor.is_floating_point()))
        copy_call_structure(self.calling, graph.graph)
        captured = captured_again(graph, self.signature, self.example, self.from_one)
        if self.shared_modules is not None:
            captured.graph.meta[marks.SHARED_MODULES] = self.shared_modules
        return captured


def _kept_meta(node: Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in _KEPT if key in node.meta}


def _carry_meta(node: Node, meta: dict[str, Any]) -> None:
    node.meta["custom"] = {_CARRIED: meta}


def captured_again(graph: GraphModule, signature: Signature, example: Flat, from_one: frozenset[str]) -> Captured:
    """Of a graph that still runs, and has lost what export knew of it."""
    program = signature.export(graph, example)
    fresh = capture(program, program.example_inputs, is_private=True)
    for node in fresh.graph.graph.nodes:
        custom = dict(node.meta.pop("custom", {}))
        node.meta.update(custom.pop(_CARRIED, {}))
    return dataclasses.replace(fresh, signature=signature, example=example, from_one=from_one)
