"""Adding and replacing nodes, with the metadata that selectors, torchao and debuggers read."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from xnnquant.graph import attributes, history, marks, origins, scratch
from xnnquant.graph.nodes import aten, calls_to, is_tensor, rank, same_sizes, shape, symbolic_count, value
from xnnquant.graph.torch_private import FakeTensorMode, call_on_fakes, pytree

_PLACE = ("nn_module_stack", marks.MODULES, "stack_trace", history.KEY)
_INHERITED = (*_PLACE, "custom")
_INHERITED_MARKS = (
    *(marks.CHOICE, marks.OPERATOR, marks.CALL, marks.ADDED_FOR, marks.COUNTERPART),
    *(marks.KEEP_FLOAT, marks.KEEP_FLOAT32, marks.NO_RANGE),
)
_REWRITE = "xnnquant.rewrite"


def fake_mode(node: Node) -> FakeTensorMode:
    """The mode that the fake tensors of this node's graph belong to."""
    for nodes in ([node], node.graph.nodes):
        for candidate in nodes:
            for leaf in pytree.tree_leaves(value(candidate)):
                if hasattr(leaf, "fake_mode"):
                    return leaf.fake_mode
    return FakeTensorMode()


def is_annotated(node: Node) -> bool:
    return Q_ANNOTATION_KEY in node.meta


def is_editable(node: Node) -> bool:
    """False for a node that another quantizer has annotated, or whose value it observes."""
    return not is_annotated(node) and not any(map(is_annotated, node.users))


def bypass(node: Node, replacement: Node) -> None:
    """Let the readers of `node` read `replacement`, and remove it."""
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def editable_calls(module: GraphModule, *targets: object) -> list[Node]:
    return [node for node in calls_to(module, *targets) if is_editable(node)]


def computed_calls(module: GraphModule, *targets: object) -> list[Node]:
    """The editable calls whose results depend on the model's inputs."""
    return [node for node in editable_calls(module, *targets) if not marks.is_constant(node)]


def new_input(body: GraphModule, fake: Any) -> Node:
    """A placeholder, at the graph's insertion point."""
    node = body.graph.placeholder("input")
    node.target = node.name
    node.meta["val"] = fake
    return node


def tidy(module: GraphModule) -> None:
    module.graph.eliminate_dead_code()
    attributes.drop_unused(module)
    module.recompile()


class Builder:
    """Emits nodes just before `origin`, as parts of the operation that it stands for."""

    def __init__(self, module: GraphModule, origin: Node) -> None:
        self.module, self.origin = module, origin
        self._mode = fake_mode(origin)
        self._emitted: set[Node] = set()
        self._meta = {key: origin.meta[key] for key in (*_INHERITED, *_INHERITED_MARKS) if key in origin.meta}

    def keep_float(self, reason: str) -> None:
        """Ask the planner not to quantize the arithmetic emitted from here on."""
        self._meta[marks.KEEP_FLOAT] = reason

    def keep_float32(self, reason: str) -> None:
        """Nor to run it in float16."""
        self.keep_float(reason)
        self._meta[marks.KEEP_FLOAT32] = reason

    def rule_out_ranges(self, reason: str) -> None:
        """Ask the planner to make what is emitted from here on dynamic or float."""
        self._meta[marks.NO_RANGE] = reason

    def add_for(self, technique: str, layer: Node | None = None) -> None:
        """Name what is emitted from here on after a technique, and count it to the `layer`'s module and selector."""
        for key in ("nn_module_stack", marks.MODULES, marks.CHOICE):
            if layer is not None and key in layer.meta:
                self._meta[key] = layer.meta[key]
        if not self.module.meta.get(marks.EXPORTED_NAMES):
            self._meta.pop(marks.CALL, None)
            self._meta[marks.ADDED_FOR] = technique

    def leave_module(self) -> None:
        """ExecuTorch's quantizer finds some operators by their innermost module's type, and fails on others there."""
        if stack := self._meta.get("nn_module_stack"):
            self._meta["nn_module_stack"] = {**stack, _REWRITE: (origins.module_path(self.origin), _REWRITE)}

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        return self.untraced(
            call_on_fakes(self._mode, target, *map_arg((args, kwargs), value)), target, *args, **kwargs
        )

    def untraced(self, result: Any, target: Any, *args: Any, **kwargs: Any) -> Node:
        """Emit a call whose fake result is already known."""
        with self.module.graph.inserting_before(self.origin):
            node = self.module.graph.call_function(target, args, kwargs)
        node.meta.update(self._meta, val=result)
        if self.origin.op == "output":  # which has no place in the model
            computed = [source for source in node.all_input_nodes if source.op == "call_function"]
            node.meta.update({key: each.meta[key] for each in computed for key in _PLACE if key in each.meta})
        marks.infer_constant(node)
        self._emitted.add(node)
        return node

    def constant(self, tensor: Tensor, path: str = "_constant") -> Node:
        """A node that reads a new buffer."""
        path = attributes.unused_path(self.module, path)
        if is_tensor(self.origin):
            tensor = tensor.to(value(self.origin).device)
        attributes.store(self.module, path, scratch.stored(tensor))
        return self.read(path)

    def read(self, path: str) -> Node:
        with self.module.graph.inserting_before(self.origin):
            node = self.module.graph.create_node("get_attr", path)
        node.meta["val"] = self._mode.from_tensor(attributes.fetch(self.module, path), static_shapes=True)
        node.meta[marks.CONSTANT] = True
        return node

    def scalar(self, number: float, like: Node) -> Node:
        """A constant of `like`'s rank: beside a conv, a lower rank would cost two layout transposes."""
        return self.constant(torch.full((1,) * rank(like), number, dtype=torch.float64).float())  # it may overflow

    def sizes(self, source: Node) -> list[int | Node]:
        """Each size of a tensor: a number, or a node that reads it at run time."""
        return [
            size if isinstance(size, int) else self(aten.sym_size.int, source, dim)
            for dim, size in enumerate(shape(source))
        ]

    def product(self, sizes: Sequence[int | Node]) -> int | Node:
        result: int | Node = math.prod(size for size in sizes if isinstance(size, int))
        for size in sizes:
            if isinstance(size, Node):
                result = size if result == 1 else self(operator.mul, size, result)
        return result

    def less_one(self, size: int | Node) -> int | Node:
        return size - 1 if isinstance(size, int) else self(operator.sub, size, 1)

    def reshape(self, source: Node, sizes: Sequence[Any]) -> Node:
        """A single symbolic size is written as -1, the only form of it that the delegate takes."""
        if same_sizes(shape(source), tuple(value(size) if isinstance(size, Node) else size for size in sizes)):
            return source
        if symbolic_count(list(sizes)) == 1:
            sizes = [size if isinstance(size, int) else -1 for size in sizes]
        return self(aten.reshape.default, source, list(sizes))

    def as_rows(self, source: Node) -> Node:
        """`source` as a matrix, with its last dimension kept. Inside the delegate, this also ends NHWC."""
        *rest, width = self.sizes(source)
        return self.reshape(source, [self.product(rest), width])

    def slice(self, source: Node, dim: int, start: int, length: int) -> Node:
        if start == 0 and length == shape(source)[dim]:
            return source
        return self(aten.slice.Tensor, source, dim % rank(source), start, start + length)

    def pad(self, source: Node, dim: int, *, before: int | Node = 0, after: int | Node = 0) -> Node:
        """With zeros along one axis."""
        if before == after == 0:
            return source
        later_axes = rank(source) - 1 - dim % rank(source)
        return self(aten.constant_pad_nd.default, source, [0, 0] * later_axes + [before, after], 0.0)

    def permute(self, source: Node, order: Sequence[int]) -> Node:
        return source if list(order) == sorted(order) else self(aten.permute.default, source, list(order))

    def replace(self, result: Node) -> None:
        """Put `result` in place of the origin."""
        name = self.origin.name
        bypass(self.origin, result)
        if result in self._emitted:
            result.name = name


def can_reshape_to(sizes: Sequence[Any]) -> bool:
    return symbolic_count(list(sizes)) <= 1 and not any(isinstance(size, int) and size == 0 for size in sizes)
