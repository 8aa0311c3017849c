"""Running a graph while looking at the values inside it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from xnnquant.graph.quantized import lean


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

    _run(Watcher(module), inputs)


def run_through(module: GraphModule, inputs: Sequence[Any], last: Node) -> None:
    """Run a graph for what its modules record, and skip all that comes after `last`."""

    class Beginning(Runner):
        def run_node(self, node: Node) -> Any:
            return None if node > last else super().run_node(node)

    _run(Beginning(module), inputs)


def _run(runner: Runner, inputs: Sequence[Any]) -> None:
    with torch.no_grad():
        runner.run(*(leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in inputs), enable_io_processing=False)
