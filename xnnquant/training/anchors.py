"""Carry the points of the deployed graph over to its twins in another trace of the same model."""

from collections import Counter
from dataclasses import dataclass

from torch.fx import GraphModule, Node

from xnnquant.graph import marks
from xnnquant.graph.layers import Layer
from xnnquant.observers.points import FollowerPoint, Point, WeightPoint
from xnnquant.planning.annotation import Placement
from xnnquant.training.norm_gain import weight_edge

Site = tuple[int, str, int]  # the exported operator, one that it was rewritten to, and which of those


def sites(module: GraphModule) -> dict[Node, Site]:
    found, counts = {}, Counter[object]()
    for node in module.graph.nodes:
        if twin := node.meta.get(marks.TWIN):
            found[node] = twin[0], str(node.target), counts[twin, node.target]
            counts[twin, node.target] += 1
    return found


@dataclass(frozen=True)
class Anchors:
    """A placement in terms that hold for every trace."""

    outputs: dict[Site, Point]
    inputs: dict[tuple[Site, int], Point]

    @staticmethod
    def of(module: GraphModule, placement: Placement) -> "Anchors":
        site = sites(module)
        outputs = {
            site[node]: point for node, point in placement.outputs.items() if not isinstance(point, FollowerPoint)
        }
        inputs = {
            (site[reader], reader.all_input_nodes.index(source)): point
            for (source, reader), point in placement.edges.items()
            if source not in placement.outputs
        }
        return Anchors(outputs, inputs)

    def insert_into(self, module: GraphModule) -> None:
        calls: dict[tuple[Node, Point], Node] = {}

        def through(point: Point, source: Node, before: Node) -> Node:
            if (source, point) not in calls:
                module.add_module(name := f"point_{len(calls)}", point)
                with module.graph.inserting_before(before):
                    calls[source, point] = module.graph.call_module(name, (source,))
            return calls[source, point]

        site = sites(module)
        edges = []
        for node in site:
            for index, source in enumerate(node.all_input_nodes):
                if point := self.inputs.get((site[node], index)):
                    layer = Layer.of(node) if isinstance(point, WeightPoint) else None
                    edges.append((*(weight_edge(module, layer, point) if layer else (source, node)), point))
        for source, reader, point in sorted(edges, key=lambda edge: edge[1]):
            reader.replace_input_with(source, through(point, source, reader))
        for node in site:
            if point := self.outputs.get(site[node]):
                for reader in list(node.users):
                    reader.replace_input_with(node, through(point, node, node.next))
