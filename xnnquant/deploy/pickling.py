"""A `Program` in a pickle: both graphs of each method, with all that lowering needs, and without any sample."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from xnnquant.capture.exporting import export_graph
from xnnquant.capture.pickling import Pickled, captured_again
from xnnquant.deploy.method import Method
from xnnquant.deploy.verification.truth import Answered, Truth, ask_the_graphs
from xnnquant.deploy.verification.verdict import Verdict
from xnnquant.engine.calibration.dataset import Dataset
from xnnquant.errors import ModelError
from xnnquant.graph import attributes, marks
from xnnquant.graph.serialization import decode_graph, encode_graph
from xnnquant.graph.torch_private import copy_call_structure, pytree
from xnnquant.runtime.operators import load_kernels
from xnnquant.runtime.targets import Call

_KEPT_AS_THEY_ARE = "settings", "gains", "notes", "fault", "constants", "plain", "_verified_on"


def without_samples(fields: Mapping[str, Any], verdict: Verdict | None) -> dict[str, Any]:
    """The state to pickle. The samples may be private, so it has the `verdict` on them in their place."""
    kept = {name: fields.get(name) for name in _KEPT_AS_THEY_ARE}
    methods = {name: PickledMethod.of(method) for name, method in fields["methods"].items()}
    return kept | {"methods": methods, "earlier_verdict": verdict}


def restored(state: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `Program`, from that state."""
    if "truth" in state:  # an earlier release pickled every field, and its graphs as torch does
        methods = {name: _exported_again(each) for name, each in state["methods"].items()}
        return {**state, "methods": methods, "plain": None, "is_restored": True}
    methods = {name: each.method() for name, each in state["methods"].items()}
    return {**state, "methods": methods, "truth": _made_up_truth(methods), "dataset": Dataset(), "is_restored": True}


def _exported_again(method: Method) -> Method:
    """torch's pickle keeps a graph's operators, and none of what export and planning knew of them."""
    old = method.source
    converted = export_graph(old.signature.export(method.graph, old.example), (), {}, None)
    return Method(converted, captured_again(old.graph, old.signature, old.example, old.from_one))


@dataclass(frozen=True)
class PickledMethod:
    operators: list[dict[str, Any]]
    tensors: dict[str, Tensor]
    shared_state: frozenset[str]
    source: Pickled

    @staticmethod
    def of(method: Method) -> "PickledMethod":
        tensors: dict[str, Tensor] = {}
        try:
            operators = encode_graph(method.graph, tensors, _kept_meta)
        except ValueError as error:
            raise ModelError(f"This result cannot be pickled, because {error}. Save its program instead.") from error
        shared_state = method.graph.meta.get(attributes.SHARED_STATE, frozenset())
        return PickledMethod(operators, tensors, shared_state, Pickled.of(method.source))

    def method(self) -> Method:
        load_kernels()
        graph = decode_graph(self.operators, self.tensors, _restore_meta, self.source.input_names)
        copy_call_structure(self.source.calling, graph.graph)
        graph.recompile()
        source = self.source.captured()
        for each in (graph, source.graph):
            each.meta[attributes.SHARED_STATE] = self.shared_state
        return Method(graph, source)


def _kept_meta(node: Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in (marks.DECISION, "custom") if key in node.meta}


def _restore_meta(node: Node, meta: dict[str, Any]) -> None:
    node.meta.update(meta)


def _made_up_truth(methods: Mapping[str, Method]) -> Truth:
    """Calls to hold the runtime to the converted graphs on. They say nothing of the accuracy, so none is scored."""
    generator = torch.Generator().manual_seed(0)

    def made_up(zeros: Tensor) -> Tensor:
        return zeros.clone().uniform_(generator=generator) if zeros.is_floating_point() else zeros

    calls = [Call(name, pytree.tree_map_only(Tensor, made_up, each.source.example)) for name, each in methods.items()]
    truth = ask_the_graphs({name: each.source for name, each in methods.items()}, calls)
    return dataclasses.replace(truth, scored=Answered())
