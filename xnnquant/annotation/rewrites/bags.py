"""An EmbeddingBag, which the runtime lacks, as a lookup of all its ids and a reduction of each bag's rows.

Bags of one length are a dimension to reduce. With offsets, the sums of a few bags are a product M rows, where M[b, i]
is one if id i is in bag b. Otherwise they come from a scan, and so do maxima: after step s, a row holds the result for
the last 2^s rows of its bag. That work does not grow with the number of bags. An empty bag gives zeros.
"""

import math
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from xnnquant.annotation.rewrites.pooling import ignores_indices, replace_values
from xnnquant.graph import marks
from xnnquant.graph.editing import Builder, editable_calls
from xnnquant.graph.layers import BAGS
from xnnquant.graph.nodes import arguments, aten, bound_of, calls, operand, rank, same_sizes, shape, value

_SUM, _MEAN, _MAX = range(3)
_MOST_BAGS_IN_A_PRODUCT = 64  # for more, a scan takes fewer instructions
_LONGEST_UNBOUNDED = 1 << 24  # ids, where export was given no limit; each doubling is one more step of a scan


def bags_to_lookups(module: GraphModule) -> None:
    for node in editable_calls(module, *BAGS):
        if ignores_indices(node) and not marks.is_constant(node):
            replace_values(node, _reduced(module, node))
    module.graph.eliminate_dead_code()


def _reduced(module: GraphModule, node: Node) -> Node:
    given = arguments(node)
    ids = _as_a_matrix(node) or given["indices"]
    padding = given.get("padding_idx")
    padding = -1 if padding is None else padding  # F.embedding_bag has counted a negative one from the end
    options = padding, given["scale_grad_by_freq"], given["sparse"]
    rows = Builder(module, node)(aten.embedding.default, given["weight"], ids, *options)

    emit = Builder(module, node)
    emit.keep_float32("it reduces the rows of a bag")
    is_counted = emit(aten.ne.Scalar, ids, padding) if padding >= 0 else None
    rows = _weighed(emit, given, rows, is_counted)
    bags = _Rows(emit, ids) if rank(ids) == 2 else _Runs(emit, given)
    if given["mode"] == _SUM:
        return bags.sums(rows)
    if given["mode"] == _MAX and rank(ids) == 2 and is_counted is None:
        return bags.maxima(rows)
    counts = emit(aten.unsqueeze.default, bags.counts(is_counted), 1)
    if given["mode"] == _MAX:
        return emit(aten.masked_fill.Scalar, bags.maxima(rows), emit(aten.eq.Scalar, counts, 0), 0)
    divisors = emit(aten.to.dtype, emit(aten.clamp.default, counts, 1), value(rows).dtype)
    return emit(aten.div.Tensor, bags.sums(rows), divisors)


def _weighed(emit: Builder, given: dict[str, Any], rows: Node, is_counted: Node | None) -> Node:
    """Each row times its weight, and the rows of padding as values that do not change a result."""
    if given["mode"] == _MAX and is_counted is not None:
        zeros = emit(aten.zeros_like.default, is_counted, dtype=value(rows).dtype)
        penalties = emit(aten.masked_fill.Scalar, zeros, emit(aten.logical_not.default, is_counted), -math.inf)
        return emit(aten.add.Tensor, rows, emit(aten.unsqueeze.default, penalties, -1))
    if given["per_sample_weights"] is not None:
        factors = emit.reshape(given["per_sample_weights"], emit.sizes(rows)[:-1])
        if is_counted is not None:
            factors = emit(aten.masked_fill.Scalar, factors, emit(aten.logical_not.default, is_counted), 0)
    elif is_counted is not None:
        factors = emit(aten.to.dtype, is_counted, value(rows).dtype)
    else:
        return rows
    return emit(aten.mul.Tensor, rows, emit(aten.unsqueeze.default, factors, -1))


def _as_a_matrix(node: Node) -> Node | None:
    """The ids as [bags, length], if that is how the model gave them. F.embedding_bag has flattened them."""
    given = arguments(node)
    flat = given["indices"]
    offsets = given["offsets"]
    if not calls(flat, aten.reshape.default) or not calls(offsets, aten.arange.start_step) or rank(operand(flat)) != 2:
        return None
    span = arguments(offsets)
    steps = map_arg((span["start"], span["end"], span["step"]), value)
    has_a_bag_in_each_row = same_sizes(steps, (0, shape(flat)[0], shape(operand(flat))[1]))
    return operand(flat) if has_a_bag_in_each_row and not given["include_last_offset"] else None


class _Rows:
    """Reduces [bags, length, width]."""

    def __init__(self, emit: Builder, ids: Node) -> None:
        self.emit = emit
        self.ids = ids

    def counts(self, is_counted: Node | None) -> Node:
        if is_counted is not None:
            return self.sums(is_counted)
        length = self.emit.sizes(self.ids)[1]
        return self.emit(aten.full.default, [1], length, dtype=torch.int64, device=value(self.ids).device)

    def sums(self, rows: Node) -> Node:
        return self.emit(aten.sum.dim_IntList, rows, [1])

    def maxima(self, rows: Node) -> Node:
        return self.emit(aten.amax.default, rows, [1])


class _Runs:
    """Reduces [ids, width], in which each bag is a run of rows that begins at its offset."""

    def __init__(self, emit: Builder, given: dict[str, Any]) -> None:
        self.emit = emit
        self.ids = given["indices"]
        self.has_weights = given["per_sample_weights"] is not None
        self.length = emit.sizes(self.ids)[0]
        self.device = value(self.ids).device
        self.bounds = emit(aten.to.dtype, given["offsets"], torch.int64)
        if not given["include_last_offset"]:
            self.bounds = emit(aten.cat.default, [self.bounds, self._full([1], self.length)])
        self.starts = emit(aten.slice.Tensor, self.bounds, 0, 0, -1)
        self.ends = emit(aten.slice.Tensor, self.bounds, 0, 1)

    def counts(self, is_counted: Node | None) -> Node:
        emit = self.emit
        if is_counted is None:
            return emit(aten.sub.Tensor, self.ends, self.starts)
        so_far = self._after(0, emit(aten.cumsum.default, is_counted, 0))
        return emit(aten.sub.Tensor, self._pick(so_far, self.ends), self._pick(so_far, self.starts))

    def sums(self, rows: Node) -> Node:
        """In a product, one infinite weight would spoil all bags."""
        has_few_bags = (bound_of(shape(self.starts)[0]) or math.inf) <= _MOST_BAGS_IN_A_PRODUCT
        has_exact_positions = value(rows).dtype == torch.float32 and 0 < self._most_ids() <= _LONGEST_UNBOUNDED
        if has_few_bags and has_exact_positions and not self.has_weights:
            return self._product(rows)
        return self._scan(rows, aten.add.Tensor, 0)

    def maxima(self, rows: Node) -> Node:
        return self._scan(rows, aten.maximum.default, -math.inf)

    def _product(self, rows: Node) -> Node:
        """M is the difference of two steps, which the delegate computes much faster than a comparison."""
        emit = self.emit
        positions = emit(aten.arange.default, self.length, dtype=torch.float32, device=self.device)

        def is_before(bounds: Node) -> Node:
            column = emit.reshape(emit(aten.to.dtype, bounds, torch.float32), [1, -1, 1])
            return emit(aten.clamp.default, emit(aten.sub.Tensor, column, positions), 0.0, 1.0)

        members = emit(aten.sub.Tensor, is_before(self.ends), is_before(self.starts))
        sums = emit(aten.bmm.default, members, emit(aten.unsqueeze.default, rows, 0))
        return emit(aten.squeeze.dim, sums, 0)

    def _scan(self, rows: Node, combine: Any, neutral: float) -> Node:
        """Positions count from one. Row zero is `neutral`, and is read in place of any row outside a bag."""
        emit = self.emit
        rows = self._after(neutral, rows)
        positions = emit(aten.arange.default, emit.sizes(rows)[0], device=self.device)
        ones = emit(aten.ones_like.default, self.bounds)
        passed = emit(aten.index_put.default, emit(aten.zeros_like.default, positions), [self.bounds], ones, True)
        passed_before = emit(aten.sub.Tensor, emit(aten.cumsum.default, passed, 0), passed)
        depths = emit(aten.sub.Tensor, positions, self._pick(self._after(0, self.bounds), passed_before))
        for step in range(max(self._most_ids() - 1, 0).bit_length()):
            is_outside = emit(aten.le.Scalar, depths, 1 << step)
            earlier = emit(aten.masked_fill.Scalar, emit(aten.sub.Tensor, positions, 1 << step), is_outside, 0)
            rows = emit(combine, rows, self._pick(rows, earlier))
        is_empty = emit(aten.eq.Tensor, self.starts, self.ends)
        return self._pick(rows, emit(aten.masked_fill.Scalar, self.ends, is_empty, 0))

    def _most_ids(self) -> int:
        bound = bound_of(shape(self.ids)[0])
        return _LONGEST_UNBOUNDED if bound is None else bound

    def _full(self, sizes: list[int], number: float | Node, dtype: torch.dtype = torch.int64) -> Node:
        return self.emit(aten.full.default, sizes, number, dtype=dtype, device=self.device)

    def _after(self, number: float, rows: Node) -> Node:
        first = self._full([1, *shape(rows)[1:]], number, value(rows).dtype)
        return self.emit(aten.cat.default, [first, rows])

    def _pick(self, rows: Node, positions: Node) -> Node:
        return self.emit(aten.index_select.default, rows, 0, positions)
