"""Which scales a `cat` may leave apart in QAT, where the plan is made before any range is known.

An int8 cat ties its operands to one scale. Once training shows that this is too coarse for one of them, each keeps its
own, and the cat runs in float. If an int8 operator reads the result, that is rounded to one scale all the same. So an
operand that nothing else reads would gain nothing.
"""

from collections import defaultdict
from collections.abc import Mapping

from torch.fx import Node

from xnnquant.annotation.observers.fake_quant import ActivationFakeQuant, FakeQuant, PassThroughFakeQuant
from xnnquant.graph.nodes import is_size

Edges = Mapping[tuple[Node, Node], FakeQuant]


def allow_separate_scales(outputs: Mapping[Node, FakeQuant], edges: Edges) -> None:
    """For fake quantizers that know their peers. `outputs` is in the graph's order."""
    if not any(each.trains for each in edges.values()):
        return
    moves = {node: each for node, each in outputs.items() if isinstance(each, PassThroughFakeQuant)}
    joins = _operands_of_joins(moves, edges)
    readers = _readers(outputs, edges)
    read_as_int8: set[Node] = set()
    coarse_anyway: set[Node] = set()
    for node, output in reversed(moves.items()):
        static = [reader for reader in readers[output] if edges.get((node, reader)) is output]
        if any(reader not in moves or reader in read_as_int8 for reader in static):
            read_as_int8.add(node)
        is_coarse = node in read_as_int8 if node in joins else coarse_anyway.issuperset(readers[output])
        if is_coarse:
            coarse_anyway.add(node)
    for node, operands in joins.items():
        moves[node].operands = operands
        moves[node].is_read_as_int8 = node in read_as_int8
        for each in operands:
            if not coarse_anyway.issuperset(readers[each]):
                each.allow_own_scale(True)


def _operands_of_joins(
    moves: Mapping[Node, PassThroughFakeQuant], edges: Edges
) -> dict[Node, list[ActivationFakeQuant]]:
    """For each cat of different scales, of which some train: the fake quantizers that its values come from."""
    origins: dict[FakeQuant, tuple[FakeQuant, ...]] = {}
    joins = {}
    for node, output in moves.items():
        inputs = [edges[source, node] for source in node.all_input_nodes if (source, node) in edges]
        distinct = dict.fromkeys(origins.get(each, (each,)) for each in inputs)
        origins[output] = tuple(dict.fromkeys(each for own in distinct for each in own))
        operands = [each for each in origins[output] if isinstance(each, ActivationFakeQuant)]
        if len(distinct) > 1 and any(peer.trains for peer in operands[0].peers):
            joins[node] = operands
    return joins


def _readers(outputs: Mapping[Node, FakeQuant], edges: Edges) -> dict[FakeQuant, set[Node]]:
    found = defaultdict(set)
    for (_, reader), fake_quant in edges.items():
        found[fake_quant].add(reader)
    for node, fake_quant in outputs.items():
        found[fake_quant].update(user for user in node.users if not is_size(user))
    return found
