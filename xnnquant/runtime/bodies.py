"""Close the branches and loops of `graph/control_flow.py`, with delegates in their bodies.

ExecuTorch partitions only the main graph, and in a body the weights would be operands, which the delegate refuses. So
each body is lowered as a stretch of the main graph, between two marker operators that no partition crosses. What
lowering has made of that stretch then moves into a `cond` or a `scan`.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from xnnquant.graph import attributes
from xnnquant.graph.control_flow import (
    COND,
    MAP,
    SCAN,
    enter_branch,
    enters_of,
    join_branches,
    nodes_between,
    replay_loop,
)
from xnnquant.graph.editing import new_input
from xnnquant.graph.nodes import calls_to, is_tensor, operand, value

_LIBRARY = torch.library.Library("xnnquant", "FRAGMENT")
_LIBRARY.define("enter_body(Tensor[] operands, Tensor[] sequences) -> Tensor[]")
_LIBRARY.define("leave_branches(Tensor[] if_true, Tensor[] if_false) -> Tensor[]")
_LIBRARY.define("leave_loop(Tensor entered, Tensor sequence, Tensor[] carries, Tensor[] outputs) -> Tensor[]")
_ENTER = torch.ops.xnnquant.enter_body.default
_LEAVE_BRANCHES = torch.ops.xnnquant.leave_branches.default
_LEAVE_LOOP = torch.ops.xnnquant.leave_loop.default


def _empty(like: Tensor, sizes: Sequence[Any] | None = None) -> Tensor:
    return like.new_empty(like.shape if sizes is None else sizes)


@torch.library.register_fake(_ENTER, lib=_LIBRARY)
def _entered(operands: list[Tensor], sequences: list[Tensor]) -> list[Tensor]:
    return [*map(torch.empty_like, operands), *(_empty(each, each.shape[1:]) for each in sequences)]


@torch.library.register_fake(_LEAVE_BRANCHES, lib=_LIBRARY)
def _joined(if_true: list[Tensor], if_false: list[Tensor]) -> list[Tensor]:
    return [_empty(each) for each in if_true[1:]]


@torch.library.register_fake(_LEAVE_LOOP, lib=_LIBRARY)
def _stacked(entered: Tensor, sequence: Tensor, carries: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
    return [*map(_empty, carries), *(_empty(each, [sequence.shape[0], *each.shape]) for each in outputs)]


def mark_branches(module: GraphModule) -> None:
    """Write the open branches of a converted graph with the markers, which can only be traced."""
    for node in calls_to(module, enter_branch):
        is_taken, operands = node.args
        node.target = _ENTER
        node.args = [is_taken, *operands], []  # type: ignore[misc]
    for node in calls_to(module, join_branches):
        node.target = _LEAVE_BRANCHES
    module.recompile()


def mark_loops(module: GraphModule, *, in_float: bool = False) -> None:
    """The same for its open loops. Each becomes one step, with the main graph's layers or the body's float ones."""
    while loops := calls_to(module, replay_loop):  # a body may hold another
        with module.graph.inserting_before(loops[0]):
            leave = _write_step(module, loops[0], in_float)
        loops[0].replace_all_uses_with(leave)
        module.graph.eliminate_dead_code()
    module.delete_all_unused_submodules()
    attributes.drop_unused(module)
    module.recompile()


def _write_step(module: GraphModule, loop: Node, in_float: bool) -> Node:
    given: Any = loop.args
    reader, carries, sequences, others, recorded, layer_results = given
    graph = module.graph
    body = attributes.fetch(module, reader.target)
    results = body.graph.output_node().args[0]
    first_recorded = len(results) - 2 * len(layer_results)

    enter = graph.call_function(_ENTER, (carries, sequences))
    entered = [graph.call_function(operator.getitem, (enter, index)) for index in range(len(carries) + len(sequences))]
    placeholders = body.graph.find_nodes(op="placeholder")
    copies = dict(zip(placeholders, [*entered, *others], strict=False))
    errors = placeholders[len(copies) :]
    corrections = {next(iter(error.users)): index for index, error in enumerate(errors)}
    for node in body.graph.nodes:
        if node in corrections and in_float:
            copies[node] = copies[operand(node)]
        elif node in corrections:
            index = corrections[node]
            layer_input = copies[results[first_recorded + 2 * index]]
            copies[node] = _copy_layer(layer_results[index], recorded, layer_input)
        elif node.op == "get_attr":
            path = attributes.unused_path(module, "_of_body")
            attributes.store(module, path, attributes.fetch(body, node.target))
            copies[node] = graph.create_node("get_attr", path)
        elif node.op == "call_function":
            copies[node] = graph.node_copy(node, copies.__getitem__)
    returned = [copies[each] for each in results[:first_recorded]]
    return graph.call_function(
        _LEAVE_LOOP, (entered[0], sequences[0], returned[: len(carries)], returned[len(carries) :])
    )


def _copy_layer(result: Node, recorded: Node, layer_input: Node) -> Node:
    """All that leads from a layer's recorded inputs to its `result`, once more for the input of one step."""
    copies: dict[Node, Node] = {}
    for node in sorted(_upstream(result, after=recorded)):
        if recorded in node.all_input_nodes:
            copies[node] = layer_input
        elif any(source in copies for source in node.all_input_nodes):
            copies[node] = result.graph.node_copy(node, lambda source: copies.get(source, source))
    return copies[result]


def _upstream(last: Node, after: Node) -> set[Node]:
    found = set()
    pending = [last]
    while pending:
        node = pending.pop()
        if node not in found and node > after:
            found.add(node)
            pending += node.all_input_nodes
    return found


def _is(node: Node, marker: Any) -> bool:
    """Also in the edge dialect, which wraps each operator."""
    return node.op == "call_function" and getattr(node.target, "__name__", "").endswith(marker.__name__)


def _enters_of(leave: Node) -> list[Node]:
    given: Any = leave.args
    if _is(leave, _LEAVE_LOOP):
        return [operand(given[0])]
    return enters_of(leave)


def _leaves(graph: Graph) -> list[Node]:
    """An inner body's comes before that of the body around it."""
    return [node for node in graph.nodes if _is(node, _LEAVE_BRANCHES) or _is(node, _LEAVE_LOOP)]


def bodies_of_nodes(graph: Graph) -> dict[Node, Node]:
    """For each node between markers, the one that enters its innermost body."""
    found: dict[Node, Node] = {}
    for leave in reversed(_leaves(graph)):
        for enter in _enters_of(leave):
            found.update(dict.fromkeys(nodes_between(enter, leave), enter))
    return found


def close_bodies(module: GraphModule, clone: Any) -> None:
    """Move each stretch between markers into a `cond` or a `scan`. `clone` is that operator in the graph's dialect."""
    leaves = _leaves(module.graph)
    for leave in leaves:
        if _is(leave, _LEAVE_LOOP):
            _close_loop(module, leave, clone)
        else:
            _close_branches(module, leave, clone)
    if leaves:
        module.recompile()
    copy_results_of_branches(module, clone)


def copy_results_of_branches(module: GraphModule, copy: Any) -> None:
    """A cond's results stay in its branch's memory, which ExecuTorch gives to every other body of that graph too.

    The operator `copy` must run outside the delegate. A delegate could put it off until after another body.
    """
    for owner in (module, *attributes.bodies(module)):
        if len(calls_to(owner, COND, SCAN, MAP)) < 2:
            continue
        for cond in calls_to(owner, COND):
            for result in filter(is_tensor, list(cond.users)):
                readers = set(result.users)
                cond.append(result)
                with owner.graph.inserting_after(result):
                    result.replace_all_uses_with(_copy(owner.graph, result, copy), readers.__contains__)
        owner.recompile()


def keep_bodies_in_order(module: GraphModule) -> None:
    """Before 1.6, partitioning sorts a graph by depth, which can put another body between a cond and its copies.

    So each body is given the results of the one before it, as operands that it does not read.
    """
    for earlier, later in itertools.pairwise(calls_to(module, COND, SCAN, MAP)):
        results = list(filter(is_tensor, earlier.users))
        if earlier.target is COND:
            results = [copy for result in results for copy in result.users]
        unread = [result for result in results if result not in later.all_input_nodes and result < later]
        given: Any = later.args
        later.args = *given[:-1], (*given[-1], *unread)
        for reader in given[1:3] if later.target is COND else given[:1]:
            _add_unread_inputs(attributes.fetch(module, reader.target), unread)


def _add_unread_inputs(body: GraphModule, operands: Sequence[Node]) -> None:
    with body.graph.inserting_before(next(node for node in body.graph.nodes if node.op != "placeholder")):
        for source in operands:
            new_input(body, value(source))
    body.recompile()


def _copy(graph: Graph, tensor: Node, clone: Any) -> Node:
    copy = graph.call_function(clone, (tensor,))
    copy.meta["val"] = value(tensor)
    return copy


def _close_loop(module: GraphModule, leave: Node, clone: Any) -> None:
    given: Any = leave.args
    (enter,) = _enters_of(leave)
    entering: Any = enter.args
    carries, sequences = entering
    stretch = _Stretch(module, enter, leave, [*given[2], *given[3]])
    others = stretch.outer_inputs()
    reader = stretch.write_body([*stretch.entered, *others], clone)
    with module.graph.inserting_before(leave):  # a scan refuses one tensor for two carries
        carries = [_copy(module.graph, each, clone) if carries.count(each) > 1 else each for each in carries]
    leave.target = SCAN
    leave.args = reader, carries, sequences, others
    stretch.erase()


def _close_branches(module: GraphModule, leave: Node, clone: Any) -> None:
    given: Any = leave.args
    pairs = zip(_enters_of(leave), given, strict=True)
    sides = [_Stretch(module, enter, leave, results[1:]) for enter, results in pairs]
    is_true = sides[0].enter.args[0][0]  # type: ignore[index]
    for side in sides:
        side.read_operands_directly()
    operands = list(dict.fromkeys(source for side in sides for source in side.outer_inputs()))
    readers = [side.write_body(operands, clone) for side in sides]
    leave.target = COND
    leave.args = is_true, *readers, operands
    for side in sides:
        side.erase()


class _Stretch:
    """The nodes of one body, while they are in the main graph."""

    def __init__(self, module: GraphModule, enter: Node, leave: Node, results: Sequence[Node]) -> None:
        self._module = module
        self.enter = enter
        self._leave = leave
        self._results = list(results)
        self._nodes = sorted(nodes_between(enter, leave) - set(enter.users))
        self._stand_ins: dict[Node, Node] = {}
        self.entered = [self._entered(index) for index in range(sum(map(len, enter.args)))]  # type: ignore[arg-type]

    def _entered(self, index: int) -> Node:
        """Tracing has dropped the items that nothing reads, and a loop's body takes them all."""
        for user in self.enter.users:
            if user.args[1] == index:
                return user
        with self._module.graph.inserting_after(self.enter):
            item = self._module.graph.call_function(operator.getitem, (self.enter, index))
        if value(self.enter) is not None:
            item.meta["val"] = value(self.enter)[index]
        return item

    def read_operands_directly(self) -> None:
        self._stand_ins = dict(zip(self.entered, self.enter.args[0], strict=True))  # type: ignore[arg-type]

    def outer_inputs(self) -> list[Node]:
        """What it reads from the main graph, but for delegates and inner bodies, which move with it."""
        read = [source for node in self._nodes for source in node.all_input_nodes] + self._results
        own = {*self._nodes, *self.entered}
        read = [self._stand_ins.get(source, source) for source in read]
        return list(dict.fromkeys(source for source in read if source not in own and not self._is_module(source)))

    def _is_module(self, node: Node) -> bool:
        return node.op == "get_attr" and not isinstance(attributes.fetch(self._module, node.target), Tensor)

    def write_body(self, inputs: Sequence[Node], clone: Any) -> Node:
        """Returns the node that reads the new body."""
        graph = Graph()
        copies = {}
        for index, source in enumerate(inputs):
            copies[source] = graph.placeholder(f"input_{index}")
            copies[source].meta["val"] = value(source)
        modules: dict[str, GraphModule] = {}

        def copy_of(source: Node) -> Node:
            if self._is_module(source):
                modules[str(source.target)] = attributes.fetch(self._module, source.target)
                return graph.node_copy(source)
            return copies[self._stand_ins.get(source, source)]

        for node in self._nodes:
            args, kwargs = map_arg((node.args, node.kwargs), copy_of)
            copies[node] = graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
            copies[node].meta = dict(node.meta)
        # A result may share no memory with an input, or with another.
        graph.output([_copy(graph, copy_of(result), clone) for result in self._results])
        path = attributes.unused_path(self._module, "body")
        attributes.store(self._module, path, GraphModule(modules, graph))
        with self._module.graph.inserting_before(self._leave):
            return self._module.graph.get_attr(path)

    def erase(self) -> None:
        graph = self._module.graph
        readers = {source for node in self._nodes for source in node.all_input_nodes if self._is_module(source)}
        for node in [*reversed(self._nodes), *self.enter.users, self.enter]:
            graph.erase_node(node)
        for reader in readers:
            if not reader.users:
                graph.erase_node(reader)
                delattr(self._module, str(reader.target))
