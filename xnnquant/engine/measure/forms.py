"""What a graph shows of its outputs: where they were joined, and which choices and random numbers they follow.

A choice turns floats into an index or a truth value, as a top-k or a threshold does. The least error can change it.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.graph import attributes
from xnnquant.graph.closeness import is_inexact
from xnnquant.graph.nodes import (
    arguments,
    before_observers,
    inputs_among,
    is_size,
    is_tensor,
    operand,
    operator_name,
    upstream,
    value,
)
from xnnquant.graph.torch_private import pytree

_RANKINGS = {"topk", "sort", "argsort"}
_PICKS = {"argmax", "argmin", "max", "min", "median", "mode", "kthvalue", "bucketize", "nonzero"}
_PICKS |= {"nms", "batched_nms"}
EXACT_TESTS = {"eq", "ne"}
_TESTS = {*EXACT_TESTS, "gt", "ge", "lt", "le", "greater", "greater_equal", "less", "less_equal"}
_LAYERS = ("linear", "conv", "mm", "matmul", "einsum", "embedding", "lstm", "gru", "rnn_", "attention")
_DRAWS = ("rand", "bernoulli", "normal", "uniform", "multinomial", "exponential", "poisson")
_RESHAPES = {"view", "reshape", "unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "view_copy"}
_COPIES = {"clone", "contiguous", "alias", "detach", "to", "to_copy", "type_as", "dropout"}
_PERMUTES = {"permute", "permute_copy", "transpose", "t", "movedim"}
_JOINS = {"cat", "concat", "concatenate", "stack"}
_DEEPEST = 12  # operators between an output and the tensors that were joined for it
_MOST_TRACED = 1 << 25  # values of an output whose joins are looked for


class Rows(NamedTuple):
    """Where an output has the rows that a choice selected."""

    group: str  # the same for all outputs that describe the same rows
    axis: int
    list_axes: tuple[int, ...] = ()  # those that tell separate lists apart, as the batch does
    are_ranked: bool = False  # whether their order means something


@dataclass(frozen=True)
class Form:
    """One output. With only a name, it is compared value by value.

    Attributes:
        cuts: For each axis along which tensors were joined, where each but the first begins.
        is_label: Whether it holds nothing but choices, in whatever dtype.
        is_rounded: Whether it is integers that were cast from floats, as a uint8 picture is.
        has_free_size: Whether the data decides one of its sizes.
    """

    name: str
    cuts: Mapping[int, Sequence[int]] = field(default_factory=dict)
    rows: Rows | None = None
    is_label: bool = False
    is_rounded: bool = False
    has_free_size: bool = False
    follows_a_choice: bool = False
    is_random: bool = False


def forms_of(graph: GraphModule, output_names: Sequence[str]) -> list[Form]:
    """Of what a program returns for this graph: the inputs that it writes to, and then its outputs."""
    written = written_inputs_of(graph)
    results = [*written.values(), *pytree.tree_leaves(graph.graph.output_node().args)]
    inputs = graph.graph.find_nodes(op="placeholder")
    names = [*(f"input {inputs[position].target}" for position in written), *output_names]
    flow = Flow(graph)
    return [flow.form(name, result) for name, result in zip(names, results, strict=True)]


def written_inputs_of(graph: GraphModule) -> dict[int, Node]:
    """By their positions, the inputs that the graph writes to, each with the value that it leaves there."""
    written = attributes.state_nodes(graph)
    stores = {operand(node): operand(node, 1) for node in graph.graph.nodes if attributes.is_closing_store(node)}
    inputs = graph.graph.find_nodes(op="placeholder")
    return {position: stores.get(node, node) for position, node in enumerate(inputs) if node in written}


class Flow:
    """Where a graph's choices and random numbers go."""

    def __init__(self, graph: GraphModule) -> None:
        nodes = list(graph.graph.nodes)
        layers = [node for node in nodes if any(word in _name(node) for word in _LAYERS)]
        self._nodes = nodes
        self._after_a_layer = _downstream(nodes, layers)
        self._before_a_layer = upstream(nodes, layers)
        self.choices = [node for node in nodes if node in self._after_a_layer and _is_choice(node)]
        self._after_a_choice = _downstream(nodes, self.choices)
        self._after_a_draw = _downstream(nodes, filter(_is_draw, nodes))
        self._rankings = _carried_rankings(nodes, self.choices)

    def last_choices(self) -> list[Node]:
        """Those that shape the outputs. One that only routes data to further layers is a part of the model.

        So is a test for equality, as for the peaks of a heat map: rounding makes ties, and that is a real harm.
        """
        results = self._nodes[-1].all_input_nodes
        returned = {ranking for result in results for ranking in self._rankings[result]}
        last = [node for node in self.choices if node in returned or node not in self._before_a_layer]
        return [node for node in last if _name(node) not in EXACT_TESTS]

    def before_last_draws(self) -> list[Node]:
        """The layers' results that are mixed with random numbers on their way to the outputs."""
        last = self._after_a_draw - self._before_a_layer
        sources = [each for node in self._nodes if node in last and _name(node) for each in inputs_among(node.args)]
        return [each for each in sources if each in self._after_a_layer and each not in self._after_a_draw]

    def form(self, name: str, result: object) -> Form:
        if not is_tensor(result):
            return Form(name)
        sources = _sources_of_integers(result)
        is_label = any(map(_is_choice, sources))
        return Form(
            name,
            cuts=cuts_of(result),
            rows=self._rows(result),
            is_label=is_label,
            is_rounded=bool(sources) and not is_label and not is_float(result),
            has_free_size=any(map(_is_free, value(result).shape)),
            follows_a_choice=result in self._after_a_choice,
            is_random=result in self._after_a_draw,
        )

    def _rows(self, result: Node) -> Rows | None:
        sizes = value(result).shape
        free_axes = [axis for axis, size in enumerate(sizes) if _is_free(size)]
        if free_axes:
            is_selected = len(free_axes) == 1 and result in self._after_a_choice
            return Rows(str(sizes[free_axes[0]]), free_axes[0]) if is_selected else None
        if not self._rankings[result]:
            return None
        ranking = max(self._rankings[result])
        ranked, axis = _ranked_sizes(ranking)
        own = [str(size) for size in sizes]
        if own[: len(ranked)] == ranked:
            list_axes = tuple(each for each in range(len(ranked)) if each != axis)
        elif own[:axis] == ranked[:axis] and ranked[axis] in own[axis:]:
            list_axes = tuple(range(axis))
        else:
            list_axes = ()
        rows = next(each for each, size in enumerate(own) if size == ranked[axis] and each not in list_axes)
        lists = [own[each] for each in list_axes if own[each] != "1"]
        return Rows(" of ".join([*lists, own[rows]]), rows, list_axes, arguments(ranking).get("sorted", True))


def _name(node: Node) -> str:
    return operator_name(node.target) if node.op == "call_function" else ""


def _tensors(node: Node) -> list[Tensor]:
    """The stand-ins that export recorded for its results."""
    return [leaf for leaf in pytree.tree_leaves(value(before_observers(node))) if isinstance(leaf, Tensor)]


def is_float(node: Node) -> bool:
    tensors = _tensors(node)
    return bool(tensors) and all(map(is_inexact, tensors))


def _downstream(nodes: Sequence[Node], starts: Iterable[Node]) -> set[Node]:
    reached = set(starts)
    for node in nodes:
        if not is_size(node) and not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
    return reached


def _is_choice(node: Node) -> bool:
    if _name(node) not in _RANKINGS | _PICKS | _TESTS or not isinstance(node.args[0], Node):
        return False
    return is_float(operand(node)) and not is_float(node)


def _is_draw(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    if "dropout" in _name(node):
        return bool(arguments(node).get("train") and arguments(node).get("p"))
    return _name(node).startswith(_DRAWS)


def _is_free(size: int | torch.SymInt) -> bool:
    """Export names the sizes that the data decides u0, u1 and so on."""
    return not isinstance(size, int) and any(str(symbol).startswith("u") for symbol in size.node.expr.free_symbols)


def _ranked_sizes(ranking: Node) -> tuple[list[str], int]:
    """Its result's sizes, and the axis of its rows. As text, since comparing variable sizes would add a guard."""
    sizes = [str(size) for size in _tensors(ranking)[0].shape] or ["1"]
    return sizes, arguments(ranking)["dim"] % len(sizes)


def _carried_rankings(nodes: Sequence[Node], choices: Sequence[Node]) -> dict[Node, set[Node]]:
    """For each node, the rankings whose rows it still has. A sum over them ends that, and so does a scatter."""
    ranked = {node: _ranked_sizes(node) for node in choices if _name(node) in _RANKINGS}
    counts = {node: sizes[axis] for node, (sizes, axis) in ranked.items()}
    carried: dict[Node, set[Node]] = {}
    for node in nodes:
        arriving = {ranking for source in node.all_input_nodes for ranking in carried[source]}
        if node in counts:
            arriving.add(node)
        if not arriving or _name(node).startswith(("scatter", "index_put", "index_add")):
            carried[node] = set()
            continue
        sizes = {str(size) for tensor in _tensors(node) for size in tensor.shape} - {"1"}
        carried[node] = {ranking for ranking in arriving if counts[ranking] in sizes}
    return carried


def _sources_of_integers(result: Node) -> list[Node]:
    """The operators that turn floats into the integers which this result consists of, if it does."""
    while is_float(result) and _name(result) in _COPIES | _RESHAPES | _PERMUTES:
        result = operand(result)
    sources: list[Node] = []
    pending = [] if is_float(result) else [result]
    for node in pending:
        tensors = [source for source in node.all_input_nodes if _tensors(source)]
        if any(map(is_float, tensors)):
            sources.append(node)
        else:
            pending += [source for source in tensors if source not in pending]
    return sources


def cuts_of(result: Node) -> dict[int, list[int]]:
    """For each axis of a fixed size, the places at which all its values start to come from another tensor."""
    tensors = _tensors(result)
    if len(tensors) != 1 or not 0 < math.prod(_example_sizes(result)) <= _MOST_TRACED:
        return {}
    known: dict[Node, int] = {}
    origins = _origins(result, known, _DEEPEST)
    if len(known) < 2:
        return {}
    found = {}
    for axis, size in enumerate(tensors[0].shape):
        if isinstance(size, int) and size > 1:
            lines = origins.movedim(axis, 0).reshape(size, -1)
            changes = (lines[1:] != lines[:-1]).all(1)
            if changes.any():
                found[axis] = (changes.nonzero().flatten() + 1).tolist()
    return found


def _example_sizes(node: Node) -> list[int]:
    return [size if isinstance(size, int) else size.node.hint or 2 for size in _tensors(node)[0].shape]


def _origins(node: Node, known: dict[Node, int], depth: int) -> Tensor:
    """A tensor of this one's shape, which numbers for each value the tensor that it was moved from."""
    name = _name(node)
    sizes = _example_sizes(node)
    operator: object = node.target
    if depth and name in _JOINS and callable(operator):
        operands = [each for each in inputs_among(node.args[0]) if math.prod(_example_sizes(each))]
        pieces = [_origins(each, known, depth - 1) for each in operands]
        return operator(pieces, *node.args[1:], **node.kwargs)
    if depth and name in _PERMUTES and callable(operator):
        return operator(_origins(operand(node), known, depth - 1), *node.args[1:], **node.kwargs)
    if depth and (name in _COPIES | _RESHAPES or node.op == "call_module"):
        source = _origins(operand(node), known, depth - 1)
        if source.numel() == math.prod(sizes):
            return source.reshape(sizes)
    return torch.tensor(known.setdefault(node, len(known)), dtype=torch.int16).expand(sizes)
