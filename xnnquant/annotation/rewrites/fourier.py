"""Discrete Fourier transforms of a fixed size, as fixed matrices.

With w(n) = exp(-2 pi i / n), X[k] = sum over t of w(n)^(kt) x[t]. A short transform is that one matrix. A long one
would cost n products a point, and megabytes. So with n = AB, t = aB + b and k = c + Ad, it takes two steps, after
Cooley and Tukey:

    X[c + Ad] = sum over b of w(B)^(bd) w(n)^(bc) (sum over a of w(A)^(ac) x[aB + b])

A real signal's spectrum is symmetric, so only its first half is computed, and only that half is read by the inverse.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from xnnquant.annotation.rewrites import pairs
from xnnquant.annotation.rewrites.linear_maps import apply_matrix
from xnnquant.annotation.rewrites.pairs import Pair
from xnnquant.graph.editing import Builder
from xnnquant.graph.nodes import aten, shape

_PURPOSE = "a Fourier transform"
_TILE = 16  # columns of one step of a matrix kernel. Fewer cost as much.
_COST_OF_TWO_STEPS = 64  # their transposes and twiddles take as many instructions on Arm as this many products a point


@dataclass(frozen=True)
class Transform:
    """Along one axis. A real side has the signal, and the other side then has the first half of its spectrum."""

    points: int
    is_inverse: bool = False
    has_real_side: bool = False
    scale: float = 1.0

    @property
    def inputs(self) -> int:
        return self.points // 2 + 1 if self.has_real_side and self.is_inverse else self.points

    @property
    def outputs(self) -> int:
        return self.points // 2 + 1 if self.has_real_side and not self.is_inverse else self.points

    @property
    def products_a_point(self) -> float:
        return self._products(self._first_radix) / self.points

    def apply(self, emit: Builder, source: Pair, dim: int) -> Pair:
        """As in torch, the input is cut or filled up with zeros to the transform's size."""
        last = pairs.each_part(emit, source, lambda part: emit(aten.transpose.int, part, dim, -1))
        last = pairs.each_part(emit, last, lambda part: resized(emit, part, -1, self.inputs))
        if self._gives_real:
            counts = emit.constant(self._counts_in_the_whole_spectrum())
            last = pairs.multiply(emit, last, Pair(counts, 0.0))
        result = self._in_one_step(emit, last) if self._first_radix == 1 else self._in_two_steps(emit, last)
        return pairs.each_part(emit, result, lambda part: emit(aten.transpose.int, part, dim, -1))

    def of_frames(self, emit: Builder, frames: Node) -> Pair:
        """Real [..., frames, points] to [..., bins, frames], for many frames.

        With the frames as columns, the second step has a matrix for each c, which holds the twiddles too.
        """
        divisors = [each for each in range(1, self.points + 1) if self.points % each == 0]
        first_radix = next(each for each in divisors if each * each >= self.points)
        second_radix = self.points // first_radix
        depth = math.ceil(self.outputs / first_radix)
        *leading, _ = emit.sizes(frames)
        lines = emit.product(leading)

        roots = self._roots(first_radix, first_radix, first_radix) * self.scale
        first = torch.stack([roots.real, roots.imag], 1).view(1, 2 * first_radix, first_radix)
        roots = self._roots(self.points, depth * first_radix, second_radix).view(depth, first_radix, -1).transpose(0, 1)
        second = torch.cat([torch.cat([roots.real, -roots.imag], 2), torch.cat([roots.imag, roots.real], 2)], 1)

        columns = emit.permute(emit.as_rows(frames), [1, 0])
        by_a = emit.reshape(columns, [1, first_radix, emit.product([second_radix, lines])])
        by_c = emit(aten.bmm.default, emit.constant(first.float()), by_a)
        by_c_and_b = emit.reshape(by_c, [first_radix, 2 * second_radix, lines])
        by_c_and_d = emit(aten.bmm.default, emit.constant(second.float()), by_c_and_b)
        bins = emit.reshape(emit.permute(by_c_and_d, [1, 0, 2]), [2 * depth * first_radix, lines])
        parts = [emit.slice(bins, 0, start, self.outputs) for start in (0, depth * first_radix)]
        order = [*range(1, len(leading)), 0, len(leading)]
        return Pair(*(emit.permute(emit.reshape(part, [self.outputs, *leading]), order) for part in parts))

    @property
    def _gives_real(self) -> bool:
        return self.has_real_side and self.is_inverse

    @property
    def _first_radix(self) -> int:
        """A, or 1 for a single matrix. Of equal work, the smallest matrices are best."""
        divisors = [each for each in range(1, self.points // 2 + 1) if self.points % each == 0]
        return min(divisors, key=lambda radix: (self._products(radix), radix + self.points // radix), default=1)

    def _products(self, first_radix: int) -> int:
        input_parts = 1 if self.has_real_side and not self.is_inverse else 2
        output_parts = 1 if self._gives_real else 2
        if first_radix == 1:
            return input_parts * self.inputs * output_parts * _in_tiles(self.outputs)
        first_step = input_parts * self.inputs * 2 * _in_tiles(first_radix)
        second_step = 2 * self.points * output_parts * _in_tiles(self.outputs // first_radix)
        return first_step + second_step + _COST_OF_TWO_STEPS * self.points

    def _counts_in_the_whole_spectrum(self) -> Tensor:
        bins = torch.arange(self.inputs)
        return torch.where(2 * bins % self.points == 0, 1.0, 2.0)

    def _roots(self, order: int, rows: int, columns: int) -> Tensor:
        """w(order)^(row * column). At quarter turns, the part that should be zero is exactly so."""
        steps = torch.outer(torch.arange(rows), torch.arange(columns)) % order
        angles = steps.double() * ((2 if self.is_inverse else -2) * math.pi / order)
        cosines = angles.cos().masked_fill((4 * steps + order) % (2 * order) == 0, 0)
        sines = angles.sin().masked_fill(2 * steps % order == 0, 0)
        return torch.complex(cosines, sines)

    def _in_one_step(self, emit: Builder, source: Pair) -> Pair:
        matrix = self._roots(self.points, self.outputs, self.inputs) * self.scale
        return _product(emit, _joined(emit, source, -1), matrix, only_real=self._gives_real)

    def _in_two_steps(self, emit: Builder, source: Pair) -> Pair:
        first_radix = self._first_radix
        second_radix = self.points // first_radix
        *leading, _ = emit.sizes(source.real)  # type: ignore[arg-type]
        lines = emit.product(leading)
        depth = math.ceil(self.inputs / second_radix)

        def as_grid(part: Node) -> Node:
            return emit.reshape(resized(emit, part, -1, depth * second_radix), [lines, depth, second_radix])

        by_b_and_a = emit.permute(_joined(emit, pairs.each_part(emit, source, as_grid), 1), [0, 2, 1])
        by_b_and_c = _product(emit, by_b_and_a, self._roots(first_radix, first_radix, depth) * self.scale)
        twiddles = self._roots(self.points, second_radix, first_radix)
        factors = Pair(emit.constant(twiddles.real.float()), emit.constant(twiddles.imag.float()))
        by_c_and_b = emit.permute(_joined(emit, pairs.multiply(emit, by_b_and_c, factors), 1), [0, 2, 1])

        result = self._second_step(emit, by_c_and_b)
        return pairs.each_part(emit, result, lambda part: emit.reshape(part, [*leading, self.outputs]))

    def _second_step(self, emit: Builder, by_c_and_b: Node) -> Pair:
        """[lines, outputs]. Half a spectrum ends early in the last d."""
        first_radix = self._first_radix
        second_radix = self.points // first_radix
        roots = self._roots(second_radix, math.ceil(self.outputs / first_radix), second_radix)

        def bins(source: Node, matrix: Tensor) -> Pair:
            by_c_and_d = _product(emit, source, matrix, only_real=self._gives_real)
            return pairs.each_part(emit, by_c_and_d, lambda part: _column_by_column(emit, part))

        whole_rows, rest = divmod(self.outputs, first_radix)
        if rest and whole_rows % _TILE == 0:  # that d would take a tile of its own, for each c
            first = bins(by_c_and_b, roots[:-1])
            last = bins(emit.slice(by_c_and_b, 1, 0, rest), roots[-1:])
            result = Pair(*(emit(aten.cat.default, list(parts), 1) for parts in zip(first, last, strict=True)))
        else:
            result = bins(by_c_and_b, roots)
        if isinstance(result.imag, Node) and self.has_real_side and self.points % 2 == 0 and second_radix % 2:
            # The middle bin is real, and with an odd B only up to rounding, which would flip its angle.
            result = Pair(result.real, resized(emit, emit.slice(result.imag, 1, 0, self.outputs - 1), 1, self.outputs))
        return Pair(*(resized(emit, part, 1, self.outputs) if isinstance(part, Node) else part for part in result))


def resized(emit: Builder, source: Node, dim: int, length: int) -> Node:
    """Cut at the end of an axis of a fixed size, or filled up with zeros there."""
    missing = length - shape(source)[dim]
    if missing <= 0:
        return emit.slice(source, dim, 0, length)
    return emit.pad(source, dim, after=missing)


def _in_tiles(columns: int) -> int:
    return math.ceil(columns / _TILE) * _TILE


def _joined(emit: Builder, pair: Pair, dim: int) -> Node:
    """The real parts, and after them the imaginary ones, if there are any."""
    if isinstance(pair.real, Node) and pair.imag == 0:
        return pair.real
    return emit(aten.cat.default, list(pairs.whole(emit, pair)), dim)


def _product(emit: Builder, joined: Node, matrix: Tensor, *, only_real: bool = False) -> Pair:
    """A complex matrix along the last axis."""
    width = shape(joined)[-1]
    to_real = torch.cat([matrix.real, -matrix.imag], 1)[:, :width]
    to_imag = torch.cat([matrix.imag, matrix.real], 1)[:, :width]
    real = apply_matrix(emit, joined, to_real, -1, _PURPOSE)
    return Pair(real, 0.0 if only_real else apply_matrix(emit, joined, to_imag, -1, _PURPOSE))


def _column_by_column(emit: Builder, grids: Node) -> Node:
    lines, rows, columns = emit.sizes(grids)
    return emit.reshape(emit.permute(grids, [0, 2, 1]), [lines, emit.product([rows, columns])])
