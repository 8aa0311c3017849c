"""A sort, which the runtime lacks, is a top-k of all. A median or a k-th value is one place in that order.

A top-k leaves equal values in any order, and PyTorch's sort keeps theirs. So where the indices are read, position i is
ranked by the key x + |x| i 2^-51, in the bits that float64 has beyond float32's. Other types have no bits to spare.
Their indices are sorted once more, by run * length + index, where `run` counts the distinct values so far.
"""

import operator

import torch
from torch.fx import GraphModule, Node

from xnnquant.annotation.rewrites.bodies import replace_items
from xnnquant.graph import marks
from xnnquant.graph.editing import Builder, editable_calls
from xnnquant.graph.nodes import arguments, aten, bound_of, calls, is_tensor, operand, rank, shape, value

_SORTS = (aten.sort.default, aten.sort.stable, aten.msort.default)
_ARGSORTS = (aten.argsort.default, aten.argsort.stable)
_MEDIANS = (aten.median.default, aten.median.dim)

_KEY_STEP = 2.0**-51
_MOST_KEYS = 1 << 25  # so many steps stay short of the next float32
_NEAR_ZERO = 2.0**-125  # gives zeros a step too
_INFINITY = 1e39  # beyond float32, and still with room for steps


def sorts_to_topk(module: GraphModule) -> None:
    for node in editable_calls(module, *_SORTS, *_ARGSORTS, *_MEDIANS, aten.kthvalue.default):
        has_results = is_tensor(node) or all(calls(user, operator.getitem) for user in node.users)
        if not has_results or marks.is_constant(node) or not rank(operand(node)):
            continue
        emit = Builder(module, node)
        emit.keep_float("part of a sort")
        results = _results(emit, node)
        if is_tensor(node):
            emit.replace(results[node.target in _ARGSORTS])
        else:
            replace_items(node, results)
    module.graph.eliminate_dead_code()


def _reads_indices(node: Node) -> bool:
    return node.target in _ARGSORTS or any(calls(user, operator.getitem) and user.args[1] for user in node.users)


def _results(emit: Builder, node: Node) -> list[Node]:
    """The values and the indices. What nothing reads is dropped later."""
    given = arguments(node)
    source = operand(node)
    if node.target == aten.median.default:
        source = emit(aten.reshape.default, source, [-1])
    dim = given.get("dim", 0) % rank(source)
    is_descending = given.get("descending", False)
    if _reads_indices(node) or value(source).dtype == torch.bool:
        indices = _stable_order(emit, source, dim, is_descending)
        values = emit(aten.gather.default, source, dim, indices)
    else:
        values, indices = _rank_all(emit, source, dim, is_descending)
    if node.target in (*_SORTS, *_ARGSORTS):
        return [values, indices]

    if node.target in _MEDIANS:
        picked = _medians(emit, values, indices, dim)
    else:
        place = emit.less_one(given["k"])
        picked = [emit(aten.select.int, each, dim, place) for each in (values, indices)]
    return [emit(aten.unsqueeze.default, each, dim) for each in picked] if given.get("keepdim") else picked


def _rank_all(emit: Builder, source: Node, dim: int, is_descending: bool) -> list[Node]:
    both = emit(aten.topk.default, source, emit.sizes(source)[dim], dim, is_descending)
    return [emit(operator.getitem, both, index) for index in (0, 1)]


def _positions(emit: Builder, source: Node, dim: int, dtype: torch.dtype) -> Node:
    return emit(aten.arange.default, emit.sizes(source)[dim], dtype=dtype, device=value(source).device)


def _stable_order(emit: Builder, source: Node, dim: int, is_descending: bool) -> Node:
    has_spare_bits = value(source).is_floating_point() and value(source).dtype != torch.float64
    if has_spare_bits and (bound_of(shape(source)[dim]) or 0) <= _MOST_KEYS:
        return _rank_all(emit, _distinct_keys(emit, source, dim, is_descending), dim, is_descending)[1]

    if value(source).dtype == torch.bool:  # which a top-k does not take
        source = emit(aten.to.dtype, source, torch.uint8)
    values, indices = _rank_all(emit, source, dim, is_descending)
    before = emit(aten.clamp.default, emit(aten.sub.Tensor, _positions(emit, source, dim, torch.int64), 1), 0)
    is_new = emit(aten.ne.Tensor, values, emit(aten.index_select.default, values, dim, before))
    firsts = emit(aten.mul.Tensor, emit(aten.cumsum.default, is_new, dim), emit.sizes(source)[dim])
    keys, _ = _rank_all(emit, emit(aten.add.Tensor, firsts, indices), dim, is_descending=False)
    return emit(aten.sub.Tensor, keys, firsts)


def _distinct_keys(emit: Builder, source: Node, dim: int, is_descending: bool) -> Node:
    """A NaN counts as the greatest value, as it does for PyTorch."""
    finite = emit(aten.clamp.default, emit(aten.to.dtype, source, torch.float64), -_INFINITY, _INFINITY)
    numbers = emit(aten.masked_fill.Scalar, finite, emit(aten.isnan.default, source), 2 * _INFINITY)
    magnitudes = emit(aten.add.Tensor, emit(aten.abs.default, numbers), _NEAR_ZERO)
    positions = emit.reshape(_positions(emit, source, dim, torch.float64), [-1] + [1] * (rank(source) - 1 - dim))
    steps = emit(aten.mul.Tensor, positions, -_KEY_STEP if is_descending else _KEY_STEP)
    return emit(aten.add.Tensor, numbers, emit(aten.mul.Tensor, magnitudes, steps))


def _medians(emit: Builder, values: Node, indices: Node, dim: int) -> list[Node]:
    """The lower of the two middle values. A NaN, which is sorted last, takes its place."""
    last = emit.less_one(emit.sizes(values)[dim])
    middle = last // 2 if isinstance(last, int) else emit(operator.floordiv, last, 2)
    has_nan = emit(aten.isnan.default, emit(aten.select.int, values, dim, -1))
    return [
        emit(aten.where.self, has_nan, emit(aten.select.int, each, dim, -1), emit(aten.select.int, each, dim, middle))
        for each in (values, indices)
    ]
