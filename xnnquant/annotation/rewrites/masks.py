"""An attention's mask, built and applied by arithmetic. The portable kernels for it take an element at a time.

    where(keep, 0, c) = c - c keep                              for a finite c
    any(keep) = sum(keep) > 0
    (m != -inf) = max(min(m, lowest) - lowest, -1) + 1          as 0 and 1
    where(keep, x, c) = max(min(x, high), min(-high, c))        with high = where(keep, inf, c), for c < 0

The last holds for any x but NaN. So it is for an x that has none, and for an attention's scores and their bias, where a
NaN comes from a token whose values bring it into the result anyway. It pays since all heads share the two limits.
"""

import math

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from xnnquant.annotation.rewrites import non_finite
from xnnquant.annotation.rewrites.movement import RESHAPES
from xnnquant.graph import marks
from xnnquant.graph.attention import Attention, attentions
from xnnquant.graph.constants import evaluate, folded, is_constant_number
from xnnquant.graph.editing import Builder, editable_calls
from xnnquant.graph.nodes import (
    arguments,
    aten,
    calls,
    example_shape,
    is_float32,
    operand,
    rank,
    same_sizes,
    shape,
    value,
)

_FILLS = (aten.masked_fill.Scalar, aten.masked_fill.Tensor)
_CHOICES = (aten.where.self, aten.where.ScalarOther, aten.where.ScalarSelf)
_LOWEST = torch.finfo(torch.float32).min
_FEWEST_ELEMENTS = 512  # each saves 30 instructions or more on Arm, and the further operators cost about 10,000


def apply_masks_in_the_delegate(module: GraphModule) -> None:
    masks = _Masks(module)
    attention_at = {step: each for each in attentions(module) for step in _scores_and_biases(each)}
    for node in filter(_is_large, editable_calls(module, *_FILLS, *_CHOICES)):
        masks.build_bias(node)
    for node in filter(_is_large, editable_calls(module, *_FILLS, *_CHOICES)):
        masks.hide_scores(node, attention_at.get(node))
    for node in editable_calls(module, aten.any.dim):
        if _is_large(operand(node)):
            masks.count_allowed_keys(node)


def _is_large(node: Node) -> bool:
    if marks.is_constant(node) or has_free_unbacked_symbols(value(node)):
        return False
    return rank(node) <= 4 and math.prod(example_shape(node)) >= _FEWEST_ELEMENTS


def _scores_and_biases(attention: Attention) -> list[Node]:
    """The steps before its softmax, and the masks of what they add."""
    found = list(attention.before_softmax)
    sums = [step for step in found if calls(step, aten.add.Tensor)]
    for term in (each for step in sums for each in step.all_input_nodes):
        while calls(term, aten.clamp.default, *RESHAPES):
            term = operand(term)
        found.append(term)
    return found


def _may_hide_a_nan(scores: Node, attention: Attention | None) -> bool:
    if attention is None:
        return bool(non_finite.origins(scores))
    of_values = non_finite.origins(operand(attention.result, 1), since_layers=True)
    return not non_finite.origins(scores, since_layers=True) <= of_values


def _parts(node: Node) -> tuple[Node, Node | float, Node | float]:
    """The condition, and the results where it is true and where it is false."""
    first, second, third = arguments(node).values()
    return (second, third, first) if node.target in _FILLS else (first, second, third)


class _Masks:
    """Computes each form of a mask once, for all that read it."""

    def __init__(self, module: GraphModule) -> None:
        self._module = module
        self._floats: dict[Node, Node] = {}
        self._limits: dict[tuple[Node, float, bool], list[Node]] = {}

    def build_bias(self, node: Node) -> None:
        condition, where_true, where_false = _parts(node)
        if not is_float32(node) or not same_sizes(shape(condition), shape(node)) or self._number(where_true) != 0:
            return
        fill = self._number(where_false)
        if fill is not None and abs(fill) <= -_LOWEST:
            emit = Builder(self._module, node)
            cancelling = emit(aten.mul.Tensor, self._as_floats(condition), emit.scalar(-fill, node))
            emit.replace(emit(aten.add.Tensor, cancelling, emit.scalar(fill, node)))

    def count_allowed_keys(self, node: Node) -> None:
        mask, dim, keepdim = arguments(node).values()
        emit = Builder(self._module, node)
        if dim not in (-1, rank(mask) - 1):
            return
        if mask in self._floats:
            allowed = self._floats[mask]
        elif calls(mask, aten.ne.Scalar) and mask.args[1] == -math.inf and is_float32(operand(mask)):
            lowest = emit(aten.clamp.default, operand(mask), None, _LOWEST)
            gaps = emit(aten.sub.Tensor, lowest, emit.scalar(_LOWEST, mask))
            allowed = emit(aten.add.Tensor, emit(aten.clamp.default, gaps, -1.0), emit.scalar(1, mask))
        else:
            return
        emit.replace(emit(aten.gt.Scalar, emit(aten.sum.dim_IntList, allowed, [dim], keepdim), 0))

    def hide_scores(self, node: Node, attention: Attention | None) -> None:
        condition, where_true, where_false = _parts(node)
        hides_where_true = self._number(where_true) is not None
        scores = where_false if hides_where_true else where_true
        fill = self._number(where_true if hides_where_true else where_false)
        if fill is None or not fill < 0 or not is_float32(scores) or not same_sizes(shape(scores), shape(node)):
            return
        if math.prod(example_shape(condition)) == math.prod(example_shape(node)):  # so nothing would be shared
            return
        if _may_hide_a_nan(scores, attention):
            return
        emit = Builder(self._module, node)
        high, low = self._limits_of(emit, condition, fill, hides_where_true=hides_where_true)
        result = emit(aten.minimum.default, scores, high)
        emit.replace(emit(aten.maximum.default, result, low) if fill > -math.inf else result)

    def _number(self, given: Node | float) -> float | None:
        if not isinstance(given, Node):
            return given
        return float(evaluate(self._module, given)) if is_constant_number(given) else None

    def _as_floats(self, mask: Node) -> Node:
        if mask not in self._floats:
            first_reader = Builder(self._module, min(mask.users))
            self._floats[mask] = first_reader(aten.to.dtype, mask, torch.float32)
        return self._floats[mask]

    def _limits_of(self, emit: Builder, condition: Node, fill: float, *, hides_where_true: bool) -> list[Node]:
        """The upper one, and the lower one."""
        key = condition, fill, hides_where_true
        if key not in self._limits:
            choices = (fill, math.inf) if hides_where_true else (math.inf, fill)
            high = emit(aten.where.self, condition, *(emit.scalar(each, condition) for each in choices))
            limits = [high, emit(aten.clamp.default, emit(aten.neg.default, high), None, fill)]
            self._limits[key] = [folded(emit, each) for each in limits]
        return self._limits[key]
