"""Rewrites that keep an attention's float result, and steady it in float16. They cost work, so no other one has them.

    q (K - c)^T = q K^T - q c^T     for any centre c. That is one number for each row, which the softmax ignores.
    P V = P (V - c) + c             since each row of P sums to one.
    P V = P1 V1 + P2 V2 + ...       for chunks of the keys.

The centres are constants from calibration, so the values at a masked position never reach another one's result.
"""

import dataclasses
import math
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from xnnquant.annotation.planning.attention import chunk_count
from xnnquant.annotation.planning.decisions import mark_as_step
from xnnquant.annotation.planning.half import LARGEST, has_half
from xnnquant.annotation.planning.operators import Kind, kind_of
from xnnquant.graph import marks
from xnnquant.graph.attention import Attention, attentions
from xnnquant.graph.editing import Builder
from xnnquant.graph.marks import runs_half
from xnnquant.graph.nodes import aten, calls_to, operand, shape, value


def steady_half_attention(module: GraphModule) -> None:
    """For a converted graph."""
    for node in module.graph.nodes:  # it stood in for the steps that are written out here
        node.meta.pop(marks.HALF_NOISE, None)
    if not has_half(module):
        return
    by_product = {product: each for each in attentions(module) for product in (each.scores, each.result)}
    padded = {product for product, each in by_product.items() if _may_be_padded(each)}
    for product in filter(runs_half, calls_to(module, aten.bmm.default)):
        steps = _Steps(module, product)
        if product in by_product and by_product[product].scores is product:
            result = _scores(steps, product, is_padded=product in padded)
        else:
            result = _sum_of_values(steps, product, is_padded=product in padded)
        result.meta[marks.DECISION] = product.meta[marks.DECISION]
        steps.replace(result)
    module.recompile()


def _may_be_padded(attention: Attention) -> bool:
    """A length that the data decides, as a cache's, has no padding. The delegate would take no clamp of it either."""
    return not attention.is_plain and not has_free_unbacked_symbols(value(attention.scores))


def _scores(steps: "_Steps", product: Node, *, is_padded: bool) -> Node:
    queries = operand(product)
    keys = steps.centred(operand(product, 1), product.meta.get(marks.KEY_CENTRE))
    if not is_padded:
        return steps.in_half(aten.bmm.default, queries, keys)
    return steps.bounded(steps.in_half(aten.bmm.default, steps.bounded(queries), steps.bounded(keys)))


def _sum_of_values(steps: "_Steps", product: Node, *, is_padded: bool) -> Node:
    centre = product.meta.get(marks.VALUE_CENTRE)
    values = steps.centred(operand(product, 1), centre)
    if is_padded:
        values = steps.bounded(values)
    result = steps.product_in_chunks(operand(product), values)
    return result if centre is None else steps.in_half(aten.add.Tensor, result, steps.constant(centre))


def _delay_the_cast(tensor: Node) -> None:
    """Where a float32 tensor is only moved in float16, move it in float32. It is then centred before it is rounded."""
    moves = []
    while runs_half(tensor) and kind_of(tensor) is Kind.MOVEMENT:
        moves.append(tensor)
        tensor = operand(tensor)
    if not runs_half(tensor):
        for move in moves:
            move.meta[marks.DECISION] = dataclasses.replace(move.meta[marks.DECISION], is_half=False)


class _Steps(Builder):
    """Emits the steps that stand for one product."""

    def in_half(self, target: Any, *args: Any) -> Node:
        return mark_as_step(self(target, *args), self.origin)

    def centred(self, source: Node, centre: Tensor | None) -> Node:
        if centre is None:
            return source
        _delay_the_cast(source)
        subtract = self.in_half if runs_half(source) else self
        return subtract(aten.sub.Tensor, source, self.constant(centre))

    def bounded(self, source: Node) -> Node:
        """Padding may hold values that calibration never saw. As infinities, they would get past the mask."""
        if marks.is_constant(source):
            return source
        return self.in_half(aten.hardtanh.default, source, -LARGEST, LARGEST)

    def product_in_chunks(self, left: Node, right: Node) -> Node:
        count = chunk_count(self.origin)
        if count == 1:
            return self.in_half(aten.bmm.default, left, right)
        terms = shape(left)[-1]
        length = math.ceil(terms / count)
        parts = []
        for start in range(0, terms, length):
            end = min(start + length, terms)
            columns = self.in_half(aten.slice.Tensor, left, 2, start, end)
            rows = self.in_half(aten.slice.Tensor, right, 1, start, end)
            parts.append(self.in_half(aten.bmm.default, columns, rows))
        total = parts[0]
        for part in parts[1:]:
            total = self.in_half(aten.add.Tensor, total, part)
        return total
