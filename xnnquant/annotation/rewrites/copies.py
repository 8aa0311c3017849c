"""Copies that would leave the delegate, and that the portable kernels make an element at a time.

roll(x, s) = cat(x[-s:], x[:-s])
scatter(x, y, a:b) = cat(x[:a], y, x[b:])
expand(x) = x * ones, and nothing at all for arithmetic, which broadcasts
gather(x, expand(i)) = whole rows of x, picked by i
flip(x) = x[n - 1, ..., 0]
"""

import math

import torch
from torch.fx import GraphModule, Node

from xnnquant.graph import attributes, marks
from xnnquant.graph.constants import evaluate
from xnnquant.graph.editing import Builder, can_reshape_to, computed_calls
from xnnquant.graph.nodes import (
    arguments,
    aten,
    calls,
    has_fixed_sizes,
    inputs_among,
    is_float32,
    is_tensor,
    operand,
    rank,
    same_sizes,
    shape,
    symbolic_count,
    value,
)

_EXPANDS = (aten.expand.default, aten.expand_as.default, aten.broadcast_to.default, aten.repeat.default)
_BROADCASTING = (
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor),
    *(aten.maximum.default, aten.minimum.default),
)
_MOST_DIMENSIONS = 6  # of a tensor in the delegate
# The portable kernel takes some 200 instructions for each run of elements that it repeats. A product takes 31, and one
# more for each element.
_SHORT_RUN = 128
_MOST_ONES = 4096  # which the program must store


def avoid_portable_copies(module: GraphModule) -> None:
    scatters_to_cats(module)
    steps = (
        ([aten.gather.default], _gather_rows),
        ([aten.flip.default], _select_in_reverse),
        ([aten.roll.default], _roll_by_cats),
        ([aten.repeat_interleave.self_int], _interleave),
        (_EXPANDS, _broadcast),
        ([aten.masked_fill.Scalar], _drop_empty_mask),
        ([aten.cat.default], _separate_repeated_parts),
    )
    for targets, step in steps:
        for node in computed_calls(module, *targets):
            step(Builder(module, node), node)
        module.graph.eliminate_dead_code()


def scatters_to_cats(module: GraphModule) -> None:
    """These are what is left of an assignment to a slice. State is written in place instead."""
    state = attributes.state_nodes(module)
    for node in computed_calls(module, aten.slice_scatter.default, aten.select_scatter.default):
        given = arguments(node)
        base, written = given["self"], given["src"]
        is_plain = all(is_float32(each) and has_fixed_sizes(each) and rank(each) for each in (base, written))
        start = given.get("index", given.get("start")) or 0
        if not is_plain or not isinstance(start, int) or given.get("step", 1) != 1:
            continue
        if attributes.viewed_base(base) not in state and value(written).numel() < value(base).numel():
            _splice(Builder(module, node), base, written, given["dim"] % rank(node), start)


def _splice(emit: Builder, base: Node, written: Node, dim: int, start: int) -> None:
    size = shape(base)[dim]
    start = max(start + size, 0) if start < 0 else start
    if rank(written) < rank(base):
        written = emit.reshape(written, [*shape(base)[:dim], 1, *shape(base)[dim + 1 :]])
    end = start + shape(written)[dim]
    before = [emit.slice(base, dim, 0, start)] if start else []
    after = [emit.slice(base, dim, end, size - end)] if end < size else []
    emit.keep_float("it joins what the model has assigned to a slice with the rest")
    emit.replace(emit(aten.cat.default, [*before, written, *after], dim))


def _separate_repeated_parts(emit: Builder, node: Node) -> None:
    """The partitioner counts a cat's different inputs, and wants two. The delegate drops the clone again."""
    parts = inputs_among(node.args[0])
    if is_float32(node) and len(parts) > 1 and len(set(parts)) == 1:
        node.update_arg(0, [*parts[:-1], emit(aten.clone.default, parts[-1])])


def _roll_by_cats(emit: Builder, node: Node) -> None:
    rolled, shifts, dims = arguments(node).values()
    if not is_float32(node) or not has_fixed_sizes(node) or not dims or symbolic_count(shifts):
        return
    for shift, dim in zip(shifts, dims, strict=True):
        size = shape(node)[dim]
        moved = shift % size
        if moved:
            parts = [emit.slice(rolled, dim, size - moved, moved), emit.slice(rolled, dim, 0, size - moved)]
            rolled = emit(aten.cat.default, parts, dim % rank(node))
    if rolled is not operand(node):
        emit.replace(rolled)


def _select_in_reverse(emit: Builder, node: Node) -> None:
    flipped, dims = arguments(node).values()
    if not rank(node) or not dims or symbolic_count([shape(node)[dim] for dim in dims]):
        return
    for dim in dims:
        positions = emit.constant(torch.arange(shape(node)[dim] - 1, -1, -1))
        flipped = emit(aten.index_select.default, flipped, dim, positions)
    emit.replace(flipped)


def _unexpanded_sizes(node: Node) -> list[int] | None:
    """Those of an expand's input, at the rank of its result. None if this call does more than to broadcast."""
    if not calls(node, *_EXPANDS):
        return None
    sizes = [1] * (rank(node) - rank(operand(node))) + list(shape(operand(node)))
    is_broadcast = all(str(before) in ("1", str(after)) for before, after in zip(sizes, shape(node), strict=True))
    return sizes if is_broadcast else None


def _broadcast(emit: Builder, node: Node) -> None:
    sizes = _unexpanded_sizes(node)
    if sizes is None or not is_float32(node) or not 0 < rank(node) <= _MOST_DIMENSIONS:
        return
    source = emit.reshape(operand(node), [1] * (rank(node) - rank(operand(node))) + emit.sizes(operand(node)))
    for reader in list(node.users):
        others = [each for each in reader.all_input_nodes if each is not node and is_tensor(each)]
        if calls(reader, *_BROADCASTING) and others and same_sizes(shape(others[0]), shape(reader)):
            reader.replace_input_with(node, source)
    counts = [after if str(before) == "1" else 1 for before, after in zip(sizes, shape(node), strict=True)]
    if node.users and _has_short_runs(sizes, counts):
        emit.replace(emit(aten.mul.Tensor, source, emit.constant(torch.ones(counts))))


def _has_short_runs(sizes: list[int], counts: list[int]) -> bool:
    """Whether few elements follow the last repeated axis."""
    if symbolic_count(counts) or not 1 < math.prod(counts) <= _MOST_ONES:
        return False
    last_repeated = max(dim for dim, count in enumerate(counts) if count > 1)
    run = sizes[last_repeated + 1 :]
    return not symbolic_count(run) and math.prod(run) < _SHORT_RUN


def _interleave(emit: Builder, node: Node) -> None:
    given = arguments(node)
    source, count, dim = given["self"], given["repeats"], given["dim"]
    if not is_float32(node) or not can_reshape_to(shape(node)) or dim is None or not rank(source):
        return
    run = math.prod(shape(source)[dim % rank(source) + 1 :])
    if isinstance(run, int) and (count == 1 or _has_short_runs([1, run], [count, 1])):
        runs = emit(aten.reshape.default, source, [-1, 1, run])
        emit.replace(emit.reshape(emit(aten.mul.Tensor, runs, emit.constant(torch.ones(1, count, 1))), shape(node)))


def _gather_rows(emit: Builder, node: Node) -> None:
    """As a detector picks the boxes and features of its best anchors."""
    source, dim, index, _ = arguments(node).values()
    sizes = _unexpanded_sizes(index)
    if sizes is None or not rank(node):
        return
    dim %= rank(node)
    others = [axis for axis in range(rank(node)) if axis != dim]
    takes_all_others = all(str(shape(source)[axis]) == str(shape(node)[axis]) for axis in others)
    if not takes_all_others or str(sizes[dim]) != str(shape(node)[dim]):
        return
    if all(str(sizes[axis]) == "1" for axis in others):
        emit.replace(emit(aten.index_select.default, source, dim, emit(aten.reshape.default, operand(index), [-1])))
    elif same_sizes(tuple(sizes), shape(node)[: dim + 1] + (1,) * (rank(node) - dim - 1)):
        emit.replace(_rows_of_each_list(emit, source, dim, operand(index), dim - rank(node)))
    elif dim == rank(node) - 1:
        _gather_for_all_heads(emit, node, sizes)


def _gather_for_all_heads(emit: Builder, node: Node, sizes: list[int]) -> None:
    """As attention picks by relative position. With the repeated axes last, each pick is a row."""
    source, _, index, _ = arguments(node).values()
    repeated = next(axis for axis, size in enumerate(sizes) if str(size) != "1")
    if same_sizes(tuple(sizes[repeated:]), shape(node)[repeated:]):
        order = [*range(repeated, rank(node)), *range(repeated)]
        rows = _rows_of_each_list(emit, emit.permute(source, order), rank(node) - 1 - repeated, operand(index), -1)
        emit.replace(emit.permute(rows, [order.index(axis) for axis in range(rank(node))]))


def _rows_of_each_list(emit: Builder, source: Node, dim: int, picks: Node, axis: int) -> Node:
    """The axes before `dim` tell the lists apart, and each list has its own `picks`, along their `axis`."""
    sizes = emit.sizes(source)
    lists = emit.product(sizes[:dim])
    rows = emit.reshape(source, [emit.product(sizes[: dim + 1]), *sizes[dim + 1 :]])
    starts = emit(aten.mul.Tensor, emit(aten.arange.default, lists, device=value(picks).device), sizes[dim])
    count = emit.sizes(picks)[axis]
    picks = emit(aten.reshape.default, picks, [lists, count])
    positions = emit(aten.add.Tensor, picks, emit(aten.unsqueeze.default, starts, 1))
    if rank(rows) == 2 and symbolic_count(shape(positions)) == 2:  # lowering would overrate a view from one list
        picked = emit(aten.embedding.default, rows, positions)
    else:
        picked = emit(aten.index_select.default, rows, 0, emit(aten.reshape.default, positions, [-1]))
    return emit.reshape(picked, [*sizes[:dim], count, *sizes[dim + 1 :]])


def _drop_empty_mask(emit: Builder, node: Node) -> None:
    """A model that is given no mask of its padding often makes one that hides nothing."""
    source, mask = operand(node), operand(node, 1)
    if not is_float32(node) or not marks.is_constant(mask) or not same_sizes(shape(source), shape(node)):
        return
    if rank(node) and not evaluate(emit.module, mask).any():
        emit.replace(emit(aten.mul.Tensor, source, emit.scalar(1, source)))
