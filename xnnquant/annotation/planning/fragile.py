"""What int8 would ruin, as far as the graph's structure and constants show it."""

import math
from collections.abc import Callable

from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.operators import Kind, kind_of
from xnnquant.annotation.rewrites.activations import clamp_bounds
from xnnquant.graph import marks
from xnnquant.graph.closeness import MASK_MAGNITUDE
from xnnquant.graph.constants import evaluate
from xnnquant.graph.layers import weight_of
from xnnquant.graph.nodes import (
    aten,
    calls,
    inputs_among,
    is_float32,
    is_tensor,
    operand,
    operator_name,
    tensor_inputs,
    value,
)
from xnnquant.graph.torch_private import pytree

_Sources = Callable[[Node], list[Node]]

_COORDINATE_MAGNITUDE = 8

_CARRIERS = {"expand", "repeat", "to", "to_copy", "type_as", "clone", "alias", "detach", "unsqueeze", "squeeze"}
_CARRIERS |= {"select", "flatten", "unflatten", "transpose", "getitem", "split", "chunk", "dropout", "index", "neg"}
_CARRIERS |= {"add", "sub", "rsub", "mul", "div", "cat", "where", "masked_fill", "triu", "tril", "maximum", "minimum"}
_FILLS = {"full", "full_like", "new_full", "fill", "scalar_tensor"}
_SOFTMAXES = {"softmax", "log_softmax", "safe_softmax", "special_softmax", "logsumexp"}
_SQUASHING = {"sigmoid", "softmax", "tanh", "hardsigmoid"}
_STATISTICS = {"mean", "sum", "pow", "square", "var", "abs", "sqrt", "clamp", "clamp_min", "linalg_vector_norm"}
_SUMMING = {"add", "mul", "sum", "mean", "sqrt", "avg_pool2d"}
_INVERTING = {"rsqrt", "sqrt", "reciprocal", "log", "log10", "log2"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div"}
_POSITIONAL = {"sin", "cos", "floor", "ceil", "round", "trunc", "grid_sampler", "grid_sampler_2d", "remainder"}


def find_fragile(module: GraphModule) -> dict[Node, str]:
    """The operators to keep in float, each with its reason."""
    nodes = [node for node in module.graph.nodes if node.op == "call_function" and not marks.is_constant(node)]
    magnitudes = {
        source: float(evaluate(module, source).abs().max())
        for node in nodes
        if _carries(node)
        for source in node.all_input_nodes
        if marks.is_constant(source) and is_float32(source) and source.meta["val"].numel()
    }
    learned = _learned(nodes, tensor_inputs)
    sources_of = tensor_inputs if module.meta.get(marks.DECODING_ENDS_AT_TUPLES) else _data_inputs
    decoding = set() if module.meta.get(marks.INT8_DECODING) else _decoding(nodes, sources_of)
    found = {
        "it decodes the last layers' results, which costs little in float": decoding,
        "it mixes bounded scores with much larger values": _mixed_joins(nodes, magnitudes),
        "it computes positions or indices": _positions(nodes, learned),
        "its peaks are found by comparing neighbours, which int8 would make equal": _peaks(nodes),
        "it keeps a divisor or a logarithm away from zero": _floors(nodes),
        "it computes the statistics of a norm": _norm_statistics(nodes),
        "it holds or applies a mask": _masks(nodes, magnitudes, learned),
    }
    return {node: reason for reason, members in found.items() for node in members}


def _data_inputs(node: Node) -> list[Node]:
    """Its tensors, also those that come several at once, as from a split or an LSTM."""
    return [source for source in node.all_input_nodes if is_tensor(source) or isinstance(value(source), list | tuple)]


def _learned(nodes: list[Node], sources_of: _Sources) -> set[Node]:
    """All that some layer's result flows into."""
    learned: set[Node] = set()
    for node in nodes:
        if weight_of(node) or calls(node, aten.bmm.default) or not learned.isdisjoint(sources_of(node)):
            learned.add(node)
    return learned


def _name(node: Node) -> str:
    return operator_name(node.target) if node.op == "call_function" else ""


def _carries(node: Node) -> bool:
    """Whether the magnitudes of this operator's inputs show in its result."""
    return _name(node) in _CARRIERS or kind_of(node) in (Kind.MOVEMENT, Kind.CLAMP)


def _upstream(nodes: list[Node], seeds: set[Node], allowed: set[Node]) -> set[Node]:
    """The `seeds` and their ancestors, as far as they are `allowed`."""
    reached = set()
    for node in reversed(nodes):
        if node in allowed and (node in seeds or any(user in reached for user in node.users)):
            reached.add(node)
    return reached


def _masks(nodes: list[Node], magnitudes: dict[Node, float], learned: set[Node]) -> set[Node]:
    huge = {node for node, magnitude in magnitudes.items() if not magnitude < MASK_MAGNITUDE}
    for node in nodes:
        if (_carries(node) or _name(node) in _FILLS) and not calls(node, aten.hardtanh.default, aten.relu.default):
            numbers = [] if kind_of(node) is Kind.MOVEMENT and _name(node) != "constant_pad_nd" else node.args[1:]
            has_huge_number = any(isinstance(n, int | float) and abs(n) >= MASK_MAGNITUDE for n in numbers)
            if (has_huge_number and is_float32(node)) or not huge.isdisjoint(node.all_input_nodes):
                huge.add(node)
    # A mask that arrives as an input shows only by its place: added to scores on their way to a softmax.
    carriers = set(filter(_carries, nodes))
    scores = _upstream(nodes, {node.all_input_nodes[0] for node in nodes if _name(node) in _SOFTMAXES}, carriers)
    given = {
        source
        for node in nodes
        if _name(node) == "scaled_dot_product_attention"
        for source in inputs_among(node.args[3:4])
    }
    for node in nodes:
        if node in scores:
            is_applied = _name(node) in ("add", "sub") and not learned.issuperset(tensor_inputs(node))
            if is_applied or not huge.isdisjoint(node.all_input_nodes):
                huge.add(node)
    return huge | _upstream(nodes, huge | given, huge | (carriers - learned))


def _inversions(nodes: list[Node]) -> set[Node]:
    """Roots, logarithms and divisors, for which small values matter as much as large ones."""
    found = set()
    for node in nodes:
        exponent = node.args[1] if _name(node) == "pow" else None
        if _name(node) in _INVERTING or (isinstance(exponent, int | float) and exponent < 1):
            found.add(node)
        elif _name(node) == "div":
            found.update(filter(is_tensor, node.args[1:2]))
    return found


def _floors(nodes: list[Node]) -> set[Node]:
    """From a clamp's small positive limit, which int8 would round to zero, to the inversion that it protects."""
    floored: set[Node] = set()
    for node in nodes:
        bounds = clamp_bounds(node)
        if (bounds and bounds[0] > 0) or (_carries(node) and not floored.isdisjoint(node.all_input_nodes)):
            floored.add(node)
    inversions = _inversions(nodes)
    return _upstream(nodes, inversions | {source for node in inversions for source in node.all_input_nodes}, floored)


def _norm_statistics(nodes: list[Node]) -> set[Node]:
    """From a division or root back to the squares that feed it, and forward to where it is applied."""
    seeds = _inversions(nodes)
    energies: set[Node] = set()  # squares, and weighted sums of them
    for node in nodes:
        is_sum = _name(node) in _SUMMING or kind_of(node) in (Kind.MOVEMENT, Kind.LAYER)
        sources = [source for source in tensor_inputs(node) if not marks.is_constant(source)]
        if _is_square(node) or (is_sum and sources and energies.issuperset(sources)):
            energies.add(node)
    statistics = set()
    for node in reversed(nodes):
        is_wanted = node in seeds or any(user in statistics and not _is_square(user) for user in node.users)
        is_eps = _name(node) == "add" and any(map(marks.is_constant, node.all_input_nodes))
        is_step = _name(node) in _STATISTICS | _INVERTING or kind_of(node) is Kind.MOVEMENT or is_eps
        if is_wanted and (is_step or node in energies):
            statistics.add(node)
    applied = {user for node in statistics if _name(node) in _INVERTING | {"pow"} for user in node.users}
    applied = {node for node in applied if not weight_of(node)}
    centred = {node for node in nodes if _name(node) == "sub" and not statistics.isdisjoint(node.users)}
    return statistics | applied | centred | {n for node in centred for n in node.all_input_nodes if _name(n) == "mean"}


def _is_square(node: Node) -> bool:
    is_power = _name(node) == "pow" and isinstance(node.args[1], int | float) and node.args[1] > 1
    return (
        is_power or _name(node) in ("square", "var", "abs") or (_name(node) == "mul" and node.args[0] is node.args[1])
    )


def _positions(nodes: list[Node], learned: set[Node]) -> set[Node]:
    """Arithmetic on raw inputs that ends as an angle, an index or a comparison, where one step changes the answer."""
    seeds = set()
    for node in nodes:
        if _name(node) in _POSITIONAL:
            seeds.update(node.all_input_nodes[-1:])
        elif any(
            not leaf.is_floating_point() for leaf in pytree.tree_leaves(node.meta.get("val")) if hasattr(leaf, "dtype")
        ):
            seeds.update(node.all_input_nodes)
    return _upstream(nodes, seeds, set(filter(_carries, nodes)) - learned)


def _peaks(nodes: list[Node]) -> set[Node]:
    """From a test of a heat map against its own max pool, back to and including the layer that makes the map."""
    pools = set()
    for test in (node for node in nodes if _name(node) in ("eq", "ne", "ge", "le", "gt", "lt")):
        sides = tensor_inputs(test)
        pools |= {side for side in sides if "max_pool" in _name(side) and side.args[0] in sides}
    light = _upstream(nodes, pools, {node for node in nodes if not weight_of(node) and len(tensor_inputs(node)) == 1})
    return light | {source for node in light for source in tensor_inputs(node) if weight_of(source)}


def _decoding(nodes: list[Node], sources_of: _Sources) -> set[Node]:
    """All around the arithmetic that takes the last layers' results to other units, as to pixels on a grid of anchors.

    Each int8 result on that way would have 256 values for the whole picture.
    """
    products = {node for node in nodes if weight_of(node) or calls(node, aten.bmm.default)}
    inner = _upstream(nodes, products, set(nodes))
    read = inner | {source for node in inner for source in tensor_inputs(node)}
    learned = _learned(nodes, sources_of)
    tail = learned - inner
    decoded: set[Node] = set()
    for node in nodes:
        if node not in tail:
            continue
        sources = sources_of(node)
        # A residual sum or a gate combines only what layers compute or read.
        has_other_operand = any(marks.is_constant(each) or not (each in learned or each in read) for each in sources)
        is_arithmetic = operator_name(node.meta.get(marks.OPERATOR, node.target)) in _ARITHMETIC
        if (is_arithmetic and has_other_operand) or not decoded.isdisjoint(sources):
            decoded.add(node)
    fused = {node for node in tail if kind_of(node) is Kind.CLAMP and operand(node) in products}
    return _upstream(nodes, decoded, tail - fused)


def _mixed_joins(nodes: list[Node], magnitudes: dict[Node, float]) -> set[Node]:
    """From a cat of probabilities with values that a large constant scaled, such as pixel coordinates, onwards."""
    size: dict[Node, float] = dict(magnitudes)  # a rough magnitude, for the tensors that have a known one
    mixed: set[Node] = set()
    for node in nodes:
        known = [size[source] for source in tensor_inputs(node) if source in size]
        if _name(node) in _SQUASHING:
            size[node] = 1
        elif known and _carries(node):
            size[node] = math.prod(known) if _name(node) == "mul" else max(known)
            is_mixing = _name(node) == "cat" and min(known) <= 1 and max(known) >= _COORDINATE_MAGNITUDE
            if is_mixing or not mixed.isdisjoint(node.all_input_nodes):
                mixed.add(node)
    return mixed
