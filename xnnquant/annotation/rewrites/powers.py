"""Powers with a constant exponent, of which the delegate has only the square, by the operators that it has.

    x^(2 n) = (x x)^n        x^(n + 1) = x^n x        x^(n + 1/2) = x^n sqrt(x)        x^-p = 1 / x^p

Any other exponent that is no whole number gives x^p = exp(p log x), and a constant base b^x = exp(x log b).
"""

import math

from torch.fx import GraphModule, Node

from xnnquant.annotation.rewrites import non_finite
from xnnquant.graph import marks
from xnnquant.graph.constants import evaluate
from xnnquant.graph.editing import Builder, computed_calls
from xnnquant.graph.nodes import aten, is_float32, is_tensor, operand, rank, value

# Each product adds a rounding. Up to here, they stay within a millionth of the result.
_LARGEST_EXPONENT = 16


def spell_out_powers(module: GraphModule) -> None:
    for node in computed_calls(module, aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.reciprocal.default):
        exponent = _exponent(module, node)
        if exponent is None or not is_float32(operand(node)) or not rank(operand(node)):
            continue
        is_delegated = node.target == aten.pow.Tensor_Scalar and exponent == 2
        if not is_delegated and 0 < abs(exponent) <= _LARGEST_EXPONENT and is_float32(node):
            emit = Builder(module, node)
            emit.replace(_power(emit, operand(node), exponent))
    for node in filter(is_float32, computed_calls(module, aten.pow.Scalar)):
        base, source = node.args
        if isinstance(base, int | float) and 0 < base < math.inf and base != 1 and is_float32(source) and rank(source):
            emit = Builder(module, node)
            scaled = emit(aten.mul.Tensor, source, emit.scalar(math.log(base), source))
            emit.replace(non_finite.exponential(emit, scaled))


def _exponent(module: GraphModule, node: Node) -> float | None:
    """None unless it is one constant number."""
    if node.target == aten.reciprocal.default:
        return -1
    exponent = node.args[1]
    if isinstance(exponent, int | float):
        return exponent
    if marks.is_constant(exponent) and is_tensor(exponent) and value(exponent).numel() == 1:
        return float(evaluate(module, exponent)) if rank(exponent) <= rank(operand(node)) else None
    return None


def _power(emit: Builder, base: Node, exponent: float) -> Node:
    if exponent < 0:
        divisor = base if exponent == -1 else _power(emit, base, -exponent)
        return emit(aten.div.Tensor, emit.scalar(1, base), divisor)
    if exponent == 1:  # a copy, since the base may be an input, and the result an output
        return emit(aten.mul.Tensor, base, emit.scalar(1, base))
    if exponent % 1 == 0:
        return _whole_power(emit, base, int(exponent))
    if exponent == 0.5:
        return non_finite.root(emit, base)
    base = non_finite.without_minus_infinity(emit, base)  # whose power is that of plus infinity
    if exponent % 1 == 0.5:
        return emit(aten.mul.Tensor, _whole_power(emit, base, int(exponent)), non_finite.root(emit, base))
    scaled = emit(aten.mul.Tensor, non_finite.logarithm(emit, base), emit.scalar(exponent, base))
    return non_finite.exponential(emit, scaled)


def _whole_power(emit: Builder, base: Node, exponent: int) -> Node:
    if exponent == 1:
        return base
    even = _whole_power(emit, emit(aten.mul.Tensor, base, base), exponent // 2)
    return emit(aten.mul.Tensor, even, base) if exponent % 2 else even
