"""Copying the body of a branch or a loop into the graph around it."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule, Node, map_arg

from xnnquant.annotation.rewrites.in_place import remove_mutations
from xnnquant.annotation.rewrites.regions import inline_regions
from xnnquant.graph import attributes, marks, origins
from xnnquant.graph.editing import Builder, bypass
from xnnquant.graph.nodes import inputs_among, is_float32, operator_name, rank, value

_MODULE_TYPES = {
    "linear": nn.Linear,
    "conv1d": nn.Conv1d,
    "conv2d": nn.Conv2d,
    "conv3d": nn.Conv3d,
    "conv_transpose1d": nn.ConvTranspose1d,
    "conv_transpose2d": nn.ConvTranspose2d,
    "embedding": nn.Embedding,
    "layer_norm": nn.LayerNorm,
    "lstm": nn.LSTM,
    "gru": nn.GRU,
}


def has_weights(control_flow: Node) -> bool:
    operands = filter(is_float32, control_flow.all_input_nodes)
    matrices = [each for each in operands if marks.is_constant(each) and rank(each) >= 2]
    return any(map(origins.parameter_path, matrices))


def private_body(module: GraphModule, reader: Node) -> GraphModule:
    """A copy to edit, as one pure graph. In the plugin flow the caller's program has the same body."""
    body = attributes.copy_graph(attributes.fetch(module, reader.target))
    body.meta[marks.USER_LOWERS] = module.meta.get(marks.USER_LOWERS, False)
    inline_regions(body)
    remove_mutations(body)
    return body


def results_of(body: GraphModule) -> list[Node]:
    return inputs_among(body.graph.output_node().args)


def items_of(emit: Builder, node: Node) -> list[Node]:
    return [emit.untraced(item, operator.getitem, node, index) for index, item in enumerate(value(node))]


def replace_items(node: Node, results: Sequence[Node]) -> None:
    """Put these in place of a call that returns several tensors."""
    for user in list(node.users):
        bypass(user, results[user.args[1]])  # type: ignore[index]
    readers = [source for source in node.all_input_nodes if source.op == "get_attr" and len(source.users) == 1]
    for each in (node, *readers):
        node.graph.erase_node(each)


class BodyCopier:
    """Emits a body's calls into the graph around it, as often as needed. What the body stores is copied once."""

    def __init__(self, emit: Builder, body: GraphModule) -> None:
        self._emit = emit
        self._body = body
        self._stored: dict[Node, Node] = {}

    def inline(self, inputs: Sequence[Any]) -> list[Node]:
        """The results of one run."""
        copies = dict(zip(self._body.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in self._body.graph.nodes:
            if node.op == "get_attr":
                copies[node] = self.stored(node)
            elif node.op == "call_function":
                args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
                copies[node] = self._placed(self._emit.untraced(value(node), node.target, *args, **kwargs), node)
        return [copies[result] for result in results_of(self._body)]

    def call(self, node: Node, inputs: dict[Node, Node]) -> Node:
        """One call on other `inputs`, which may have other sizes."""
        args, kwargs = map_arg((node.args, node.kwargs), lambda source: inputs.get(source) or self.stored(source))
        return self._placed(self._emit(node.target, *args, **kwargs), node)

    def stored(self, node: Node) -> Node:
        """The outer graph's node for a constant of the body, or for an inner body."""
        if node not in self._stored:
            self._stored[node] = self._read(node) if node.op == "get_attr" else self.call(node, {})
        return self._stored[node]

    def _read(self, node: Node) -> Node:
        outer = self._emit.module
        item = attributes.fetch(self._body, node.target)
        if not isinstance(item, Tensor):
            return store_body(self._emit, item)
        path = str(node.target)
        if attributes.exists(outer, path) and attributes.fetch(outer, path) is item:
            readers = [each for each in outer.graph.find_nodes(op="get_attr", target=path) if each < self._emit.origin]
            reader = readers[0] if readers else self._emit.read(path)
        else:
            reader = self._emit.constant(item, path)
        reader.meta[marks.PARAMETER] = origins.parameter_path(node)
        return reader

    def _placed(self, copy: Node, node: Node) -> Node:
        if marks.KEEP_FLOAT in node.meta:
            copy.meta[marks.KEEP_FLOAT] = node.meta[marks.KEEP_FLOAT]
        if marks.MODULES not in copy.meta:  # which it has once the selectors have been applied
            _place_by_weight(copy)
        return copy


def store_body(emit: Builder, body: GraphModule) -> Node:
    """A node that reads this body."""
    path = attributes.unused_path(emit.module, "_body")
    attributes.store(emit.module, path, body)
    with emit.module.graph.inserting_before(emit.origin):
        return emit.module.graph.get_attr(path)


def _place_by_weight(node: Node) -> None:
    """Export does not record the modules that a body calls. Selectors need them, and a weight's path shows them."""
    if getattr(node.target, "namespace", None) != "aten":
        return
    constants = filter(marks.is_constant, node.all_input_nodes)
    weight = next(filter(None, map(origins.parameter_path, constants)), "")
    owner = weight.rpartition(".")[0]
    stack = dict(node.meta.get("nn_module_stack") or {})
    known = {path for path, _ in origins.exported_stack(node)}
    for path in origins.prefixes(owner):
        if path not in known:
            kind = _MODULE_TYPES.get(operator_name(node.target), nn.Module) if path == owner else nn.Module
            stack[f"body_{path}"] = path, origins.type_name(kind)
    node.meta["nn_module_stack"] = stack
