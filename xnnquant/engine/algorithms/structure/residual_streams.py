"""Finding the residual streams of a transformer, with all that writes to them and reads from them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.annotation import connected
from xnnquant.graph import marks
from xnnquant.graph.constants import evaluate
from xnnquant.graph.layers import Layer
from xnnquant.graph.nodes import arguments, aten, calls, calls_to, is_float32, is_size, operand, rank, shape, squared

_NORMS = (aten.layer_norm.default, aten.rms_norm.default)
_MOST_CROSSINGS = 4  # a rule of thumb; each is work at run time


class Reader(NamedTuple):
    """A linear that sees its tensor, perhaps normalized, times `factor` and plus `shift`."""

    layer: Layer
    factor: Tensor
    shift: Tensor


@dataclass
class Branch:
    """All that follows one use of a tensor, up to the linears that it ends in."""

    readers: list[Reader] = field(default_factory=list)
    affine: list[Node] = field(default_factory=list)  # the operators whose factors and shifts those now account for


@dataclass
class Stream:
    width: int
    sums: list[Node]
    writers: list[Layer]
    entries: list[Node]  # the summands that are no linear's, such as embeddings
    branches: dict[tuple[Node, Node], Branch] = field(default_factory=dict)  # by tensor and user
    exits: list[tuple[Node, Node]] = field(default_factory=list)  # the uses that need the tensor as it was
    is_centred: bool = False  # only layer norms read it, so its mean does not matter

    @property
    def readers(self) -> list[Reader]:
        return [reader for branch in self.branches.values() for reader in branch.readers]


def find_streams(module: GraphModule) -> Iterator[Stream]:
    """Those that linears alone read in all but a few places. A norm after each sum, as in BERT, leaves none."""
    sums: dict[Node, None] = {}
    for node in calls_to(module, aten.add.Tensor):
        is_plain = all(is_float32(part) and rank(part) > 1 and _has_rows_of(part, node) for part in node.args)
        if is_plain and not node.kwargs and any(part in sums or _writer(part) for part in node.all_input_nodes):
            sums[node] = None
    for group in connected([(node, part) for node in sums for part in (node, *node.all_input_nodes) if part in sums]):
        parts = list(dict.fromkeys(part for node in sorted(group) for part in node.all_input_nodes if part not in sums))
        writers, entries = list(filter(None, map(_writer, parts))), [part for part in parts if not _writer(part)]
        stream = Stream(shape(group[0])[-1], sorted(group), writers, entries)
        if _find_uses(module, stream) and len(stream.readers) > 1 < len(writers):
            yield stream


def _has_rows_of(node: Node, other: Node) -> bool:
    return isinstance(width := shape(node)[-1], int) and width > 1 and str(width) == str(shape(other)[-1])


def _linear(node: Node) -> Layer | None:
    layer = Layer.of(node)
    return layer if layer and layer.is_linear and not layer.shares_weight and not marks.is_constant(node) else None


def _writer(node: Node) -> Layer | None:
    while calls(node, aten.reshape.default) and len(node.users) == 1 and _has_rows_of(node, operand(node)):
        node = operand(node)
    return _linear(node) if len(node.users) == 1 else None


def _find_uses(module: GraphModule, stream: Stream) -> bool:
    uses = [(tensor, user) for tensor in (*stream.entries, *stream.sums) for user in tensor.users]
    uses = [(tensor, user) for tensor, user in uses if user not in stream.sums and not is_size(user)]
    stream.is_centred = any(calls(user, aten.layer_norm.default) for tensor, user in uses if tensor in stream.sums)
    for tensor, user in uses:
        branch = Branch()
        is_layer_norm = calls(user, aten.layer_norm.default) and _normalizes_rows(user, tensor)
        is_suited = is_layer_norm == stream.is_centred
        if is_suited and (_is_length(user) or _follow(module, user, tensor, branch)):
            stream.branches[tensor, user] = branch
        elif tensor in stream.sums and not is_suited:
            return False
        elif tensor in stream.sums:
            stream.exits.append((tensor, user))
    return len(stream.entries) + len({tensor for tensor, _ in stream.exits}) <= _MOST_CROSSINGS


def _normalizes_rows(norm: Node, source: Node) -> bool:
    others = [each for each in norm.all_input_nodes if each is not source]
    return len(arguments(norm)["normalized_shape"]) == 1 and all(map(marks.is_constant, others))


def _is_length(node: Node) -> bool:
    """Whether it gives only the length of each row, which no rotation changes."""
    return bool(squared(node)) and all(
        calls(user, aten.mean.dim, aten.sum.dim_IntList)
        and [dim % rank(node) for dim in arguments(user)["dim"] or ()] == [rank(node) - 1]
        for user in node.users
    )


def _follow(module: GraphModule, user: Node, tensor: Node, branch: Branch) -> bool:
    """Whether every path from this use of `tensor` reaches a linear, and treats all channels alike on the way."""
    ones = torch.ones(shape(tensor)[-1], dtype=torch.float32)
    pending = [(user, tensor, ones, torch.zeros_like(ones))]
    while pending:
        node, source, factor, shift = pending.pop()
        if (layer := _linear(node)) and marks.TIED_TABLE not in node.meta:
            branch.readers.append(Reader(layer, factor, shift))
        elif not is_size(node):
            after = _after(module, node, source, factor, shift, branch)
            if after is None or any(calls(each, aten.layer_norm.default) for each in node.users):
                return False
            pending += [(each, node, *after) for each in reversed(node.users)]
    return True


def _after(
    module: GraphModule, node: Node, source: Node, factor: Tensor, shift: Tensor, branch: Branch
) -> tuple[Tensor, Tensor] | None:
    """The factor and the shift behind this operator, or None if a rotation would not pass through it."""
    if not is_float32(node) or not rank(node) or not _has_rows_of(node, source):
        return None
    other = next((each for each in node.all_input_nodes if each is not source and is_float32(each)), None)
    is_product, is_sum = calls(node, aten.mul.Tensor), calls(node, aten.add.Tensor) and not node.kwargs
    if calls(node, *_NORMS):
        if not _normalizes_rows(node, source) or shift.any() or (factor != 1).any():
            return None
        given = arguments(node)
        branch.affine.append(node)
        return (
            evaluate(module, given["weight"]) if given["weight"] else factor,
            evaluate(module, given["bias"]) if given.get("bias") else shift,
        )
    if other and (is_product or is_sum) and marks.is_constant(other) and evaluate(module, other).numel() == len(shift):
        if not _has_rows_of(other, source) or rank(node) != rank(source):
            return None
        vector = evaluate(module, other).flatten()
        branch.affine.append(node)
        return (factor * vector, shift * vector) if is_product else (factor, shift + vector)
    if other:  # one number for each row
        is_quotient = calls(node, aten.div.Tensor) and node.args[0] is source
        passes = (is_product or is_quotient) and shape(other)[-1:] in ((), (1,)) and not shift.any()
    else:
        passes = _moves_rows(node)
    return (factor, shift) if passes else None


def _moves_rows(node: Node) -> bool:
    if calls(node, aten.slice.Tensor, aten.select.int):
        return arguments(node)["dim"] % rank(operand(node)) != rank(operand(node)) - 1
    if calls(node, aten.permute.default):
        return arguments(node)["dims"][-1] % rank(node) == rank(node) - 1
    return calls(node, aten.reshape.default)
