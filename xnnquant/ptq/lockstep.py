"""Running an observed graph on several samples at once, a stretch of operators at a time."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from xnnquant.calibration.simulation import Rounding, rounding_of
from xnnquant.capture.signature import Flat
from xnnquant.graph import attributes
from xnnquant.graph.nodes import operand
from xnnquant.graph.torch_private import pytree


class Lockstep:
    """Each sample starts from the graph's first state. The graph's weights may change until their layer has run."""

    def __init__(self, graph: GraphModule, samples: Sequence[Flat], *, rounds: bool) -> None:
        self._graph, self._rounds = graph, rounds
        inputs = graph.graph.find_nodes(op="placeholder")
        self.values = [{node.name: leaf for node, leaf in zip(inputs, sample, strict=True)} for sample in samples]
        self._waiting = [node for node in graph.graph.nodes if _is_step(node)][::-1]
        self._last_read: dict[Node, list[str]] = defaultdict(list)
        last_readers = {source: node for node in reversed(self._waiting) for source in (node, *node.all_input_nodes)}
        for source, reader in last_readers.items():
            self._last_read[reader].append(source.name)

    def run_up_to(self, name: str, most_bytes: int, fewest_samples: int) -> None:
        """Stops before the node of this name. The last samples are dropped if their values take too much memory."""
        stretch, known = [], dict[Node, Any]()
        while self._waiting[-1].name != name:
            stretch.append(self._waiting.pop())
        roundings = {node: self._rounding(node) for node in stretch if node.op == "call_module"}
        for count, values in enumerate(self.values, 1):

            def read(source: Node, values: dict[str, Any] = values) -> Any:
                if source.name not in values and source not in known:
                    known[source] = self._constant(source)
                return values[source.name] if source.name in values else known[source]

            for node in stretch:
                args, kwargs = map_arg((node.args, node.kwargs), read)
                values[node.name] = roundings.get(node, node.target)(*args, **kwargs)
                for dead in self._last_read[node]:
                    values.pop(dead, None)
            most_bytes -= sum(leaf.nbytes for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor))
            if most_bytes < 0 and count >= fewest_samples:
                del self.values[count:]

    def _rounding(self, node: Node) -> Rounding:
        return rounding_of(self._graph.get_submodule(str(node.target))) if self._rounds else lambda tensor: tensor

    def _constant(self, node: Node) -> Any:
        if node.op == "call_module":
            return self._rounding(node)(self._constant(operand(node)))
        item = attributes.fetch(self._graph, node.target)
        return item.detach() if isinstance(item, Tensor) else item


def _is_step(node: Node) -> bool:
    if node.op == "call_module":
        return bool(node.args) and operand(node).op != "get_attr"
    return node.op == "call_function" and not attributes.is_closing_store(node)
