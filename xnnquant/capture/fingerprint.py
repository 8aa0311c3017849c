"""What a saved state keeps of its model, to refuse another."""

from collections.abc import Mapping
from typing import Any

from torch.fx import GraphModule

from xnnquant.graph import origins

_ACTIVATIONS = "torch.nn.modules.activation."

Fingerprint = Mapping[str, Any]


def fingerprint_of(graph: GraphModule) -> Fingerprint:
    """What tells one model from another. The values of the parameters may differ, as after QAT."""
    used = {node.target for node in graph.graph.find_nodes(op="get_attr") if node.users}
    parameters = graph.named_parameters(remove_duplicate=False)
    modules = dict(entry for node in graph.graph.nodes for entry in origins.exported_stack(node))
    return {
        "parameters": {name: list(tensor.shape) for name, tensor in parameters if name in used},
        "modules": {path: kind.removeprefix(_ACTIVATIONS) for path, kind in modules.items() if _ACTIVATIONS in kind},
    }
