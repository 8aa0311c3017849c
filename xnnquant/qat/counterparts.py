"""The nodes that stand for each of the model's calls, as it was exported and after the rewrites."""

from collections import defaultdict
from collections.abc import Collection, Iterator

import torch
from torch.fx import GraphModule, Node

from xnnquant.graph import marks
from xnnquant.graph.constants import evaluate
from xnnquant.graph.layers import any_weight_of
from xnnquant.graph.nodes import inputs_among, is_size, is_tensor, operator_name, same_sizes, shape, value

_FOLDABLE = ("add", "sub", "mul", "div", "batch_norm", "native_batch_norm_legit_no_training")
_LONGEST_WALK = 256  # an unrolled layer is deeper than Python recurses, and finds its operands itself


def call_of(node: Node) -> int | None:
    """The position of the call that this node is a part of."""
    return node.meta.get(marks.COUNTERPART)


def float_inputs(node: Node) -> list[Node]:
    """In the order of a `Call`'s operands."""
    found = inputs_among((node.args, node.kwargs))
    return [source for source in found if is_tensor(source) and value(source).is_floating_point()]


def _by_call(module: GraphModule) -> dict[int, list[Node]]:
    found = defaultdict(list)
    for node in module.graph.nodes:
        if (call := call_of(node)) is not None and not marks.is_constant(node) and not is_size(node):
            found[call].append(node)
    return dict(found)


class Counterparts:
    def __init__(self, exported: GraphModule, deployed: GraphModule) -> None:
        self._exported_graph, self._deployed_graph = exported, deployed
        self.exported, self.deployed = _by_call(exported), _by_call(deployed)
        self.layers = {call for call, nodes in self.exported.items() if any(map(any_weight_of, nodes))}

    def operands(self, call: int) -> list[Node]:
        """The exported node for each of the call's operands."""
        nodes = self.exported.get(call, [])
        found = [source for node in nodes for source in float_inputs(node) if call_of(source) != call]
        return found if sum(bool(float_inputs(node)) for node in nodes) == 1 else list(dict.fromkeys(found))

    def positions(self, call: int) -> dict[Node, list[int]]:
        """For each variable tensor that the call's deployed nodes read, the operands that hold it."""
        wanted = [index for index, source in enumerate(self.operands(call)) if not marks.is_constant(source)]
        nodes = self.deployed[call]
        sources = list(self._sources(nodes[-1], call, set())) if len(wanted) > 1 else []
        if len(sources) != len(wanted):
            read = (each for node in nodes for each in float_inputs(node) if call_of(each) != call)
            sources = list(dict.fromkeys(each for each in read if not marks.is_constant(each)))
        found = defaultdict(list)
        for source, position in zip(sources, wanted * len(sources) if len(wanted) == 1 else wanted, strict=False):
            found[source].append(position)
        return dict(found)

    def _sources(self, node: Node, call: int, seen: set[Node]) -> Iterator[Node]:
        """From left to right, which a rewrite keeps although it may emit its nodes in another order."""
        for source in float_inputs(node):
            if call_of(source) != call and not marks.is_constant(source):
                yield source
            elif call_of(source) == call and source not in seen and len(seen) < _LONGEST_WALK:
                seen.add(source)
                yield from self._sources(source, call, seen)

    def constant_operand(self, call: int, node: Node) -> tuple[int, list[Node]] | None:
        """The operand that a deployed constant is made from, and the nodes that lead from there to it."""
        way = [node]
        while way[-1].all_input_nodes:
            way.append(way[-1].all_input_nodes[0])
        constants = [(index, each) for index, each in enumerate(self.operands(call)) if marks.is_constant(each)]
        for is_same in (_is_same_node, self._has_same_value):  # a rewrite may have dropped the node for an equal one
            for position, operand in constants:
                for length, step in enumerate(way):
                    if is_tensor(step) and same_sizes(shape(step), shape(operand)) and is_same(step, operand):
                        return position, way[:length][::-1]
        return None

    def _has_same_value(self, deployed: Node, exported: Node) -> bool:
        return torch.equal(evaluate(self._deployed_graph, deployed), evaluate(self._exported_graph, exported))

    def last_folded(self, call: int) -> int:
        """The last call that a rewrite has made a part of this one, such as its batch norm or its adapter's sum."""
        last = current = call
        while True:
            users = (user for node in self.exported.get(current, ()) for user in node.users if value(user) is not None)
            readers = {call_of(user) for user in users if not is_size(user)} - {current}
            if len(readers) != 1 or (reader := readers.pop()) is None or reader in self.deployed:
                return last
            current = reader
            if any(operator_name(node.target) in _FOLDABLE for node in self.exported[current]):
                last = current

    def merged_readers(self, call: int) -> Iterator[tuple[int, int]]:
        """Where the adapters that were merged into this layer read its input: each call, and its operand."""
        own = self._erased_before(call) | {call}
        branches = self._erased_before(end := self.last_folded(call), without=own) | {end} - own
        for reader in branches:
            variables = [
                (index, each) for index, each in enumerate(self.operands(reader)) if not marks.is_constant(each)
            ]
            if len(variables) == 1 and call_of(variables[0][1]) not in {*branches, call}:
                yield reader, variables[0][0]

    def _erased_before(self, call: int, without: Collection[int] = ()) -> set[int]:
        found, pending = set[int](), [call]
        while pending:
            for producer in map(call_of, self.operands(pending.pop())):
                if producer in self.exported and not any(producer in each for each in (self.deployed, found, without)):
                    found.add(producer)
                    pending.append(producer)
        return found


def _is_same_node(deployed: Node, exported: Node) -> bool:
    return (deployed.name, deployed.target) == (exported.name, exported.target)
