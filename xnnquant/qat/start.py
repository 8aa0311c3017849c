"""`Start`: what post-training quantization made of a model, in terms that still hold when its weights have trained."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.graph import marks
from xnnquant.planning.planner import layer_name

_PRECISIONS = "precisions"


def named_nodes(module: GraphModule) -> dict[str, Node]:
    """The operators of a graph, under names that outlast a new export and suit a `state_dict`."""
    found, counts = {}, Counter[str]()
    for node in module.graph.nodes:
        if node.op == "call_function" and not marks.is_constant(node):
            counts[name := layer_name(node).replace(".", "-")] += 1
            found[name if counts[name] == 1 else f"{name}#{counts[name]}"] = node
    return found


@dataclass
class Start:
    """The model's parameters stay as they were, and this lies on top of them. Both fields go by operator.

    Attributes:
        precisions: Where calibration overruled the plan: a `reason` for float, or `is_dynamic` and a `weights` grid.
        tensors: Any of the following.
            `before`, `after`: the factors of a multiply that the program has there.
            `inputs`, `outputs`, `shift`: the operator computes outputs * f(inputs * x) + shift, with other constants.
            `scale`, `offset`: the steps of its weight, and what moves each element onto the integer chosen for it.
    """

    precisions: dict[str, dict[str, Any]] = field(default_factory=dict)
    tensors: dict[str, dict[str, Tensor]] = field(default_factory=dict)

    def state_dict(self) -> dict[str, Tensor]:
        """Only float tensors, so that any format of checkpoint holds it, and an average of checkpoints keeps it."""
        text = torch.tensor(list(json.dumps(self.precisions, sort_keys=True).encode()), dtype=torch.float32)
        tensors = {f"{name}/{role}": tensor for name, own in self.tensors.items() for role, tensor in own.items()}
        return {_PRECISIONS: text} | dict(sorted(tensors.items()))

    @staticmethod
    def from_state_dict(state: Mapping[str, Tensor]) -> "Start":
        tensors: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key in state.keys() - {_PRECISIONS}:
            name, _, role = key.rpartition("/")
            dtype = torch.bfloat16 if role == "offset" else torch.float32
            tensors[name][role] = state[key].detach().to("cpu", dtype, copy=True)
        return Start(json.loads(bytes(state[_PRECISIONS].float().round().int().tolist())), dict(tensors))

    def equals(self, other: "Start | None") -> bool:
        ours, theirs = self.state_dict(), other.state_dict() if other else {}
        return ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)
