"""The one loop that runs a graph's nodes. Calibration, simulation and QAT each tell it how to compute a node."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from xnnquant.graph import attributes
from xnnquant.graph.control_flow import IdleBranches
from xnnquant.graph.layers import CONVOLUTIONS, LINEAR, Layer
from xnnquant.graph.nodes import calls
from xnnquant.graph.quantized import CHOOSE_PER_TENSOR, dynamic_grids, lean
from xnnquant.graph.torch_private import pytree

Values = dict[str, Any]  # of one run, by node name
Compute = Callable[[Node, Any, Any], Any]  # a node's value, from the values of its args and kwargs


def last_reads(nodes: Sequence[Node]) -> dict[Node, list[str]]:
    """For each of these nodes, the names of the values that no later one reads."""
    last_readers = {source: node for node in nodes for source in (node, *node.all_input_nodes)}
    found: dict[Node, list[str]] = {node: [] for node in nodes}
    for source, reader in last_readers.items():
        found[reader].append(source.name)
    return found


def run_nodes(
    nodes: Iterable[Node],
    values: Values,
    compute: Compute,
    last_read: Mapping[Node, list[str]],
    constant: Callable[[Node], Any] | None = None,
) -> None:
    """Add each node's value to `values`, and drop each after its last read. `constant` gives those that they lack."""

    def read(source: Node) -> Any:
        if constant and source.name not in values:
            return constant(source)
        return values[source.name]

    for node in nodes:
        kwargs = map_arg(node.kwargs, read) if node.kwargs else {}  # most have none, and this loop is hot
        values[node.name] = compute(node, map_arg(node.args, read), kwargs)
        for name in last_read[node]:
            values.pop(name, None)


def call_operator(node: Node, args: Any, kwargs: Any) -> Any:
    if node.target is CHOOSE_PER_TENSOR:
        return dynamic_grids(args[0], _dynamic_span(node), *args[1:])
    return lean(node.target)(*args, **kwargs)


def _dynamic_span(choice: Node) -> tuple[int, ...]:
    """The graph says one range for a dynamic conv's input, and the runtime finds one for each image or pixel."""
    scale = next(iter(choice.users))
    readers = [reader for conversion in scale.users for reader in conversion.users]
    layers = [Layer(reader) for reader in readers if calls(reader, LINEAR, *CONVOLUTIONS)]
    return layers[0].dynamic_span if layers else ()


def run_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    call: Compute = call_operator,
    visit: Callable[[str, Any], None] | None = None,
) -> Any:
    """The flat outputs for flat inputs. `call` computes each operator, and `visit` sees each node's name and value."""
    given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    branches = IdleBranches(module)

    def compute(node: Node, args: Any, kwargs: Any) -> Any:
        if node.op == "call_function":
            result = call(node, args, kwargs)
        elif node.op == "placeholder":
            result = given[node]
        elif node.op == "get_attr":
            result = attributes.fetch(module, node.target)
        elif node.op == "call_module":
            result = attributes.fetch(module, node.target)(*args, **kwargs)
        else:
            result = getattr(args[0], str(node.target))(*args[1:], **kwargs)
        result = branches.shown(node, result)
        if visit:
            visit(node.name, result)
        return result

    nodes = list(module.graph.nodes)
    values: Values = {}
    run_nodes(nodes[:-1], values, compute, last_reads(nodes))
    return map_arg(nodes[-1].args[0], lambda node: values[node.name])


def watch(
    module: GraphModule, inputs: Sequence[Any], visit: Callable[[str, Any], None], call: Compute = call_operator
) -> None:
    """Run a graph on copies of flat inputs, and show `visit` each node's name and value."""
    with torch.no_grad():
        run_graph(module, pytree.tree_map_only(Tensor, Tensor.clone, list(inputs)), call, visit)
