"""Writing a formula into a graph from plain PyTorch code, where emitting its nodes one by one would hide it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node, map_arg

from xnnquant.graph.editing import Builder, fake_mode
from xnnquant.graph.nodes import inputs_among, value
from xnnquant.graph.torch_private import trace_on_fakes


def emit_formula(emit: Builder, formula: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Emit the operators of `formula(*args)`, and return its result with a node for each tensor.

    The formula gets a fake tensor or a size for each node among `args`. It must not branch on a variable size, write
    in place, or make a tensor from Python's data.
    """
    sources = list(dict.fromkeys(inputs_among(args)))

    def on_fakes(*fakes: Any) -> Any:
        given = dict(zip(sources, fakes, strict=True))
        return formula(*map_arg(tuple(args), given.__getitem__))

    mode = fake_mode(emit.origin)
    with mode:  # the tracer tells tensors apart by identity, and two nodes may share one fake
        fakes = [fake.detach() if isinstance(fake, Tensor) else fake for fake in map(value, sources)]
    graph = trace_on_fakes(mode, on_fakes, fakes)
    graph.eliminate_dead_code()
    copies: dict[Node, Node] = dict(zip(graph.find_nodes(op="placeholder"), sources, strict=True))
    for node in graph.nodes:
        if node.op == "call_function":
            node_args, node_kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = emit(node.target, *node_args, **node_kwargs)
    return map_arg(graph.output_node().args[0], copies.__getitem__)
