"""Running a graph while looking at the values inside it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from xnnquant.graph.quantized import lean
from xnnquant.graph.torch_private import pytree


class Runner(Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return lean(target)(*args, **kwargs)


def watch(module: GraphModule, inputs: Sequence[Any], visit: Callable[[str, Any], None]) -> None:
    """Run a graph on flat inputs, and show `visit` each node's name and value."""

    class Watcher(Runner):
        def run_node(self, node: Node) -> Any:
            result = super().run_node(node)
            visit(node.name, result)
            return result

    with torch.no_grad():
        Watcher(module).run(*pytree.tree_map_only(Tensor, Tensor.clone, list(inputs)), enable_io_processing=False)
