"""Carry the fake quantizers of the deployed graph over to its counterparts in another trace of the same model."""

from collections import Counter
from dataclasses import dataclass

from torch.fx import GraphModule, Node

from xnnquant.graph import marks
from xnnquant.graph.layers import Layer
from xnnquant.observers.fake_quant import FakeQuant, PassThroughFakeQuant, WeightFakeQuant
from xnnquant.planning.annotation import Placement
from xnnquant.training.norm_factor import weight_edge

Site = tuple[int, str, int]  # the exported operator, one that it was rewritten to, and which of those


def sites(module: GraphModule) -> dict[Node, Site]:
    found, counts = {}, Counter[object]()
    for node in module.graph.nodes:
        if counterpart := node.meta.get(marks.COUNTERPART):
            found[node] = counterpart[0], str(node.target), counts[counterpart, node.target]
            counts[counterpart, node.target] += 1
    return found


@dataclass(frozen=True)
class PortablePlacement:
    """A placement in terms that hold for every trace."""

    outputs: dict[Site, FakeQuant]
    inputs: dict[tuple[Site, int], FakeQuant]

    @staticmethod
    def of(module: GraphModule, placement: Placement) -> "PortablePlacement":
        site = sites(module)
        outputs = {
            site[node]: fake_quant
            for node, fake_quant in placement.outputs.items()
            if not isinstance(fake_quant, PassThroughFakeQuant)
        }
        inputs = {
            (site[reader], reader.all_input_nodes.index(source)): fake_quant
            for (source, reader), fake_quant in placement.edges.items()
            if source not in placement.outputs
        }
        return PortablePlacement(outputs, inputs)

    def insert_into(self, module: GraphModule) -> None:
        calls: dict[tuple[Node, FakeQuant], Node] = {}

        def through(fake_quant: FakeQuant, source: Node, before: Node) -> Node:
            if (source, fake_quant) not in calls:
                module.add_module(name := f"fake_quant_{len(calls)}", fake_quant)
                with module.graph.inserting_before(before):
                    calls[source, fake_quant] = module.graph.call_module(name, (source,))
            return calls[source, fake_quant]

        site = sites(module)
        edges = []
        for node in site:
            for index, source in enumerate(node.all_input_nodes):
                if fake_quant := self.inputs.get((site[node], index)):
                    layer = Layer.of(node) if isinstance(fake_quant, WeightFakeQuant) else None
                    edges.append((*(weight_edge(module, layer, fake_quant) if layer else (source, node)), fake_quant))
        for source, reader, fake_quant in sorted(edges, key=lambda edge: edge[1]):
            reader.replace_input_with(source, through(fake_quant, source, reader))
        for node in site:
            if fake_quant := self.outputs.get(site[node]):
                for reader in list(node.users):
                    reader.replace_input_with(node, through(fake_quant, node, node.next))
