"""NaN and infinity, which a rewrite must keep where the model has them, and bring nowhere else.

The delegate's arithmetic and its clamp treat them as PyTorch does. Other kernels do not: on x86 a maximum drops a NaN,
`exp` makes it zero, and the root of infinity is NaN. On Arm, `log` makes both finite. So a rewrite that brings in one
of those adds a term that is zero for every number.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node

from xnnquant.graph import marks
from xnnquant.graph.constants import evaluate
from xnnquant.graph.editing import Builder
from xnnquant.graph.layers import CONVOLUTIONS, LINEAR, weight_of
from xnnquant.graph.nodes import (
    arguments,
    aten,
    calls,
    is_float32,
    is_second_power,
    is_size,
    is_tensor,
    operand,
    operator_name,
    value,
)
from xnnquant.graph.quantized import DEQUANTIZE, Unit, is_conversion

_LIMITS = torch.finfo(torch.float32)
# These have no finite result for some numbers.
_PARTIAL = {"log", "log2", "log10", "log1p", "logit", "xlogy", "exp", "expm1", "sinh", "cosh", "var", "std"}
_PARTIAL |= {"acos", "asin", "acosh", "atanh", "remainder", "fmod", "floor_divide", "pow"}
_ROOTS_AND_RECIPROCALS = {"sqrt", "rsqrt", "reciprocal"}
_DIVISIONS = {"div", "divide", "true_divide"}


def with_nans_of(emit: Builder, result: Node, source: Node) -> Node:
    return emit(aten.sub.Tensor, result, emit(aten.clamp.default, source, 0.0, 0.0))


def infinities_of(emit: Builder, source: Node) -> Node:
    """Plus infinity and NaN as they are, and zero for all else."""
    return emit(aten.clamp.default, emit(aten.add.Tensor, source, emit.scalar(_LIMITS.min, source)), 0.0)


def exponential(emit: Builder, source: Node) -> Node:
    return with_nans_of(emit, emit(aten.exp.default, source), source)


def logarithm(emit: Builder, source: Node) -> Node:
    return emit(aten.add.Tensor, emit(aten.log.default, source), infinities_of(emit, source))


def root(emit: Builder, source: Node) -> Node:
    finite = emit(aten.clamp.default, source, None, _LIMITS.max)
    return emit(aten.add.Tensor, emit(aten.sqrt.default, finite), infinities_of(emit, source))


def without_minus_infinity(emit: Builder, source: Node) -> Node:
    """With plus infinity in its place."""
    bounded = emit(aten.clamp.default, source, _LIMITS.min)
    return emit(aten.add.Tensor, bounded, infinities_of(emit, emit(aten.neg.default, source)))


def steps_before(last: Node, sources_of: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """This node and all that leads to it, as far as `sources_of` goes."""
    steps: set[Node] = set()
    pending = [last]
    while pending:
        step = pending.pop()
        if step not in steps:
            steps.add(step)
            pending += [] if marks.is_constant(step) else sources_of(step)
    return steps


def has_non_finite_constants(step: Node) -> bool:
    if marks.is_constant(step):
        module: Any = step.graph.owning_module
        return is_float32(step) and not evaluate(module, step).isfinite().all()
    return any(isinstance(each, float) and not math.isfinite(each) for each in step.args)


def origins(last: Node, *, since_layers: bool = False) -> set[Node]:
    """The nodes of a converted graph that may bring a NaN or an infinity into this tensor, short of an overflow."""

    def sources_of(step: Node) -> list[Node]:
        if calls(step, DEQUANTIZE[Unit.TENSOR]) or _is_integer(step):
            return []
        if since_layers and calls(step, LINEAR, *CONVOLUTIONS):
            return []
        if is_conversion(step):  # a dynamic one passes them on in its scales
            return [operand(step)]
        return [each for each in step.all_input_nodes if each is not weight_of(step)]

    return set(filter(_is_an_origin, steps_before(last, sources_of)))


def _is_integer(node: Node) -> bool:
    return is_size(node) or (is_tensor(node) and not value(node).is_floating_point() and not value(node).is_complex())


def _is_an_origin(step: Node) -> bool:
    if _is_integer(step):
        return False
    if has_non_finite_constants(step):
        return True
    if marks.is_constant(step):
        return False
    if step.op != "call_function":  # an input, or state
        return True
    name = operator_name(step.target)
    if name in _DIVISIONS:
        return not _is_kept_from_zero(step.args[1])
    if name in _ROOTS_AND_RECIPROCALS:
        return not _is_kept_from_zero(step.args[0])
    return name in _PARTIAL and not is_second_power(step)


def _is_kept_from_zero(divisor: Any) -> bool:
    """A constant or a size, or a norm's statistic with its epsilon."""
    while calls(divisor, aten.sqrt.default, aten.expand_as.default):
        divisor = operand(divisor)
    if not is_tensor(divisor) or marks.is_constant(divisor):
        return True
    if calls(divisor, aten.add.Tensor):
        return not is_tensor(divisor.args[1]) or marks.is_constant(divisor.args[1])
    return calls(divisor, aten.clamp.default, aten.clamp_min.default) and bool(arguments(divisor)["min"])
