"""Arithmetic on a complex tensor that is held as two real ones.

(a + ib)(c + id) = (ac - bd) + i(ad + bc), z / w = z conj(w) / |w|^2, and exp(a + ib) = exp(a)(cos b + i sin b).
A part may be a plain number, so that a real operand or a factor of 1j costs no work on zeros.
"""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch.fx import Node

from xnnquant.annotation.rewrites.movement import RESHAPES
from xnnquant.graph.editing import Builder
from xnnquant.graph.nodes import arguments, aten, calls, operand, rank, same_sizes, shape

Part: TypeAlias = Node | float

_TINY = torch.finfo(torch.float32).smallest_normal
_HUGE = torch.finfo(torch.float32).max


class Pair(NamedTuple):
    """At least one part is a tensor. The two broadcast to the complex tensor's shape."""

    real: Part
    imag: Part


def whole(emit: Builder, pair: Pair) -> tuple[Node, Node]:
    """Both parts as tensors of the full shape."""
    real, imag = pair
    if not isinstance(real, Node):
        real = emit(aten.full_like.default, imag, real)
    if not isinstance(imag, Node):
        imag = emit(aten.full_like.default, real, imag)
    if same_sizes(shape(real), shape(imag)):
        return real, imag
    both = emit(aten.broadcast_tensors.default, [real, imag])
    return emit(operator.getitem, both, 0), emit(operator.getitem, both, 1)


def each_part(emit: Builder, pair: Pair, linear_map: Callable[[Node], Node]) -> Pair:
    """Apply a real linear map, such as a movement. It leaves a part that is zero at zero."""
    if isinstance(pair.real, Node) and pair.imag == 0:
        return Pair(linear_map(pair.real), 0.0)
    return Pair(*map(linear_map, whole(emit, pair)))


def unpacked(emit: Builder, packed: Node) -> Pair:
    """From a real tensor whose last axis has the two parts. A slice of that axis would copy them one by one."""
    if calls(packed, aten.stack.default) and arguments(packed)["dim"] in (-1, rank(packed) - 1):
        return Pair(*arguments(packed)["tensors"])
    source = operand(packed) if calls(packed, *RESHAPES) else packed
    planes = emit.permute(emit.reshape(source, [emit.product(emit.sizes(packed)[:-1]), 2]), [1, 0])
    sizes = emit.sizes(packed)[:-1]
    return Pair(*(emit.reshape(emit(aten.slice.Tensor, planes, 0, index, index + 1), sizes) for index in range(2)))


def packed(emit: Builder, pair: Pair) -> Node:
    """The inverse of `unpacked`."""
    real, imag = whole(emit, pair)
    sizes = emit.sizes(real)
    planes = [emit.reshape(part, [1, emit.product(sizes)]) for part in (real, imag)]
    return emit.reshape(emit.permute(emit(aten.cat.default, planes, 0), [1, 0]), [*sizes, 2])


def times(emit: Builder, left: Part, right: Part) -> Part:
    if left == 0 or right == 0:
        return 0.0
    if isinstance(left, Node):
        return left if right == 1 else emit(aten.mul.Tensor, left, right)
    return times(emit, right, left) if isinstance(right, Node) else left * right


def plus(emit: Builder, left: Part, right: Part) -> Part:
    if isinstance(left, Node):
        return left if right == 0 else emit(aten.add.Tensor, left, right)
    return plus(emit, right, left) if isinstance(right, Node) else left + right


def minus(emit: Builder, left: Part, right: Part) -> Part:
    if isinstance(left, Node) and isinstance(right, Node):
        return emit(aten.sub.Tensor, left, right)
    return plus(emit, left, times(emit, right, -1.0))


def _over(emit: Builder, left: Part, right: Part) -> Part:
    if not isinstance(right, Node):
        return times(emit, left, 1 / right if right else math.inf)
    if left == 0:
        return 0.0
    return emit(aten.div.Tensor, left if isinstance(left, Node) else emit.scalar(left, right), right)


def add(emit: Builder, left: Pair, right: Pair) -> Pair:
    return Pair(plus(emit, left.real, right.real), plus(emit, left.imag, right.imag))


def subtract(emit: Builder, left: Pair, right: Pair) -> Pair:
    return Pair(minus(emit, left.real, right.real), minus(emit, left.imag, right.imag))


def multiply(emit: Builder, left: Pair, right: Pair, product: Callable[[Builder, Part, Part], Part] = times) -> Pair:
    """`product` is any real one that is linear in both factors, such as a matmul."""
    real = minus(emit, product(emit, left.real, right.real), product(emit, left.imag, right.imag))
    imag = plus(emit, product(emit, left.real, right.imag), product(emit, left.imag, right.real))
    return Pair(real, imag)


def divide(emit: Builder, left: Pair, right: Pair) -> Pair:
    divisor = right.real
    if right.imag != 0:
        scale, direction = _scaled_to_one(emit, right)
        left = multiply(emit, left, conjugate(emit, direction))
        divisor = times(emit, energy(emit, direction), scale)
    return Pair(_over(emit, left.real, divisor), _over(emit, left.imag, divisor))


def _scaled_to_one(emit: Builder, pair: Pair) -> tuple[Part, Pair]:
    """The size of the larger part, and the pair over it, whose squares neither overflow nor vanish."""
    if not any(isinstance(part, Node) for part in pair):
        return 1.0, pair
    sizes = [emit(aten.abs.default, part) for part in whole(emit, pair)]
    scale = emit(aten.clamp.default, emit(aten.maximum.default, *sizes), _TINY, _HUGE)
    return scale, Pair(_over(emit, pair.real, scale), _over(emit, pair.imag, scale))


def conjugate(emit: Builder, pair: Pair) -> Pair:
    return Pair(pair.real, times(emit, pair.imag, -1.0))


def energy(emit: Builder, pair: Pair) -> Part:
    return plus(emit, times(emit, pair.real, pair.real), times(emit, pair.imag, pair.imag))


def polar(emit: Builder, radius: Part, turn: Part) -> Pair:
    if not isinstance(turn, Node):
        return Pair(times(emit, radius, math.cos(turn)), times(emit, radius, math.sin(turn)))
    return Pair(times(emit, radius, emit(aten.cos.default, turn)), times(emit, radius, emit(aten.sin.default, turn)))


def exponential(emit: Builder, pair: Pair) -> Pair:
    radius = emit(aten.exp.default, pair.real) if isinstance(pair.real, Node) else math.exp(pair.real)
    return polar(emit, radius, pair.imag)


def magnitude(emit: Builder, pair: Pair, *, trainable: bool) -> Node:
    scale, direction = _scaled_to_one(emit, pair)
    least = _TINY if trainable else None  # at zero, a root's gradient is infinite, and that of torch's abs is zero
    # Only an infinite part passes 2. The delegate's root of infinity is NaN, and the product overflows anyway.
    squared = emit(aten.clamp.default, energy(emit, direction), least, 4.0)
    return emit(aten.mul.Tensor, emit(aten.sqrt.default, squared), scale)


def angle(emit: Builder, pair: Pair, *, trainable: bool) -> Node:
    """The delegate lacks atan2. It is the arctangent of the smaller part over the larger, mirrored into its octant."""
    real, imag = whole(emit, pair)
    width = emit(aten.abs.default, real)
    height = emit(aten.abs.default, imag)
    least = math.sqrt(_TINY) if trainable else _TINY  # a quotient's gradient divides by the square
    larger = emit(aten.clamp.default, emit(aten.maximum.default, width, height), least)
    result: Part = _arctangent(emit, emit(aten.div.Tensor, emit(aten.minimum.default, width, height), larger))
    for side, axis in ((emit(aten.sub.Tensor, width, height), math.pi / 4), (real, math.pi / 2), (imag, 0.0)):
        is_mirrored = _has_minus_sign(emit, emit(aten.detach.default, side) if trainable else side)
        mirrored_less_own = plus(emit, times(emit, result, -2.0), 2 * axis)
        result = plus(emit, result, times(emit, is_mirrored, mirrored_less_own))
    return result  # type: ignore[return-value]


def _has_minus_sign(emit: Builder, source: Node) -> Node:
    """One or zero. Dividing first shows the sign of a zero too, which decides between pi and -pi."""
    inverse = emit(aten.div.Tensor, emit.scalar(-1.0, source), source)
    return emit(aten.ceil.default, emit(aten.clamp.default, inverse, 0.0, 1.0))


def _arctangent(emit: Builder, ratio: Node) -> Part:
    """From 0 to 1, atan(x) = x P(x^2). Degree 8 is the least that is as exact as float32."""
    series = np.polynomial.Chebyshev.interpolate(lambda square: np.arctan(square**0.5) / square**0.5, 8, [0, 1])
    square = times(emit, ratio, ratio)
    total: Part = 0.0
    for coefficient in reversed(series.convert(kind=np.polynomial.Polynomial).coef.tolist()):
        total = plus(emit, times(emit, total, square), coefficient)
    return times(emit, total, ratio)
