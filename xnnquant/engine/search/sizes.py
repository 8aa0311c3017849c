"""The one estimate of a program's size."""

import math
from collections.abc import Collection

from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.decisions import decided_nodes
from xnnquant.config.precisions import Precision
from xnnquant.config.schemes import Scheme
from xnnquant.errors import ConfigError
from xnnquant.graph import attributes, marks
from xnnquant.graph.layers import Layer, weight_of
from xnnquant.graph.nodes import is_tensor, shape

_BYTES_PER_BIAS = 4
_BYTES_PER_FLOAT = 4  # also of a float16 layer: `runtime/half_regions.py` says why
# Of a program's own description, rounded up. A small program has more operators outside the delegate, which take more.
_BYTES_PER_PROGRAM = 9000
_FIRST_NODES = 500
_BYTES_PER_FIRST_NODE = 260
_BYTES_PER_NODE = 130


def weight_bytes(node: Node, precision: Precision) -> float:
    """Of a layer's weight or a table, with its scales. Any other operator has none."""
    weight = weight_of(node)
    if weight is None:
        return 0
    sizes = shape(weight)
    count = math.prod(sizes)
    if not isinstance(precision, Scheme):
        return _BYTES_PER_FLOAT * count
    grid = precision.weights
    scales = 2 * count / grid.group_size if grid.group_size else 4 * sizes[0]
    return count * grid.bits / 8 + scales


def program_bytes(graph: GraphModule, *, may_gain_biases: bool = True) -> int:
    """At most how large a program of this planned graph is. Bias correction may give a layer a bias."""
    rounded = {weight_of(node) for node in _quantized_layers(graph)}
    size = _rounded_bytes(graph) + _stored_bytes(graph, without=rounded | attributes.state_nodes(graph))
    if may_gain_biases:
        layers = filter(None, map(Layer.of, _quantized_layers(graph)))
        size += sum(_BYTES_PER_BIAS * layer.out_channels for layer in layers if not layer.bias)
    first_nodes = min(len(graph.graph.nodes), _FIRST_NODES)
    later_nodes = len(graph.graph.nodes) - first_nodes
    return math.ceil(size + _BYTES_PER_PROGRAM + _BYTES_PER_FIRST_NODE * first_nodes + _BYTES_PER_NODE * later_nodes)


def _stored_bytes(graph: GraphModule, without: Collection[Node | None]) -> int:
    constants = [node for node in graph.graph.find_nodes(op="get_attr") if node not in without and is_tensor(node)]
    return sum(attributes.fetch(graph, node.target).nbytes for node in constants)


def _quantized_layers(graph: GraphModule) -> list[Node]:
    return [node for node, each in decided_nodes(graph) if each.scheme and each.weight and weight_of(node)]


def _rounded_bytes(graph: GraphModule) -> float:
    """A weight that is tied, or called twice, counts once."""
    by_weight = {
        node.meta.get(marks.TIED_TABLE, weight_of(node)): weight_bytes(node, node.meta[marks.DECISION].scheme)
        for node in _quantized_layers(graph)
    }
    return sum(by_weight.values())


def check_max_bytes(max_bytes: object) -> None:
    is_number = isinstance(max_bytes, int | float) and not isinstance(max_bytes, bool)
    if max_bytes is not None and not (is_number and 0 < max_bytes < math.inf):  # type: ignore[operator]
        raise ConfigError(f"max_bytes={max_bytes!r} must be a positive number of bytes, such as 90_000_000.")


def require_room(smallest: Collection[GraphModule], max_bytes: float) -> None:
    """Refuse before any long work, where the integers of these planned graphs alone do not fit."""
    if max_bytes < sum(map(_rounded_bytes, smallest)):
        raise too_small(max_bytes, sum(map(program_bytes, smallest)), "at most ")


def too_small(max_bytes: float, smallest: float, qualifier: str = "") -> ConfigError:
    return ConfigError(
        f"No program fits into {max_bytes:.0f} bytes. The smallest possible has {qualifier}{smallest:.0f} bytes "
        f"({math.ceil(smallest / 1e4) / 100:.2f} MB). Allow at least that."
    )
