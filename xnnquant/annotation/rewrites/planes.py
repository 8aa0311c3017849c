"""A volume of [batch, channels, depth, height, width] as a batch of planes, which the delegate's 2-D operators take.

One spatial axis joins the batch. For the depth, that gives [depth * batch, channels, height, width]. The axis comes
first, so that a run of neighbouring planes is one slice. With a batch of one, all that happens here but a stride is a
slice, a pad or a permute of four dimensions, which the delegate does without leaving its channels-last layout.
"""

import operator
from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import Node

from xnnquant.config.selectors import choice_of
from xnnquant.graph.editing import Builder
from xnnquant.graph.nodes import aten, has_fixed_sizes, shape, value

AXES = (2, 3, 4)


def axes_within(axis: int) -> list[int]:
    """The two axes that a plane has, if the planes follow one another along `axis`."""
    return [other for other in AXES if other != axis]


class Window(NamedTuple):
    """Which planes a kernel reads. Negative padding leaves planes out."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int


@dataclass(frozen=True)
class Planes:
    node: Node
    axis: int  # of the volume
    batch: int | Node

    @staticmethod
    def of(emit: Builder, volume: Node, axis: int) -> "Planes":
        batch = emit.sizes(volume)[0]
        sequence = emit.permute(volume, [axis, 0, 1, *axes_within(axis)])
        return Planes(_join_batch(emit, sequence), axis, batch)

    def holding(self, node: Node) -> "Planes":
        """The result of a 2-D operator on these."""
        return Planes(node, self.axis, self.batch)

    def volume(self, emit: Builder) -> Node:
        order = [self.axis, 0, 1, *axes_within(self.axis)]
        return emit.permute(self._sequence(emit), [order.index(dim) for dim in range(5)])

    def along(self, emit: Builder, axis: int) -> "Planes":
        """The same volume, cut along another axis."""
        if axis == self.axis:
            return self
        if self.batch == 1:
            order = [self.axis, 1, *axes_within(self.axis)]
            moved = emit.permute(self.node, [order.index(dim) for dim in (axis, 1, *axes_within(axis))])
            return Planes(moved, axis, 1)
        order = [self.axis, 0, 1, *axes_within(self.axis)]
        moved = emit.permute(self._sequence(emit), [order.index(dim) for dim in (axis, 0, 1, *axes_within(axis))])
        return Planes(_join_batch(emit, moved), axis, self.batch)

    def spread(self, emit: Builder, stride: int) -> "Planes":
        """With `stride` - 1 planes of zeros after each plane."""
        if stride == 1:
            return self
        length, batch, channels, rows, columns = emit.sizes(self._sequence(emit))
        lone = emit.reshape(self.node, [length, 1, batch, channels, rows, columns])
        padded = emit.pad(lone, 1, after=stride - 1)
        return self.holding(emit.reshape(padded, [emit.product([length, stride, batch]), channels, rows, columns]))

    def interleaved(self, emit: Builder, phases: list[Node], length: int) -> "Planes":
        """The first `length` planes, if they are taken from each of the `phases` in turn."""
        sequences = [self.holding(phase)._sequence(emit) for phase in phases]
        count, batch, *rest = emit.sizes(sequences[0])
        joined = emit(aten.cat.default, sequences, 1)
        sequence = emit.reshape(joined, [emit.product([count, len(phases)]), batch, *rest])
        return self.holding(_join_batch(emit, emit.slice(sequence, 0, 0, length)))

    def taps(self, emit: Builder, window: Window) -> list[Node]:
        """For each position in the window, the planes that it reads as the window moves along the axis."""
        if window == Window(1, 1, window.dilation, 0, 0):
            return [self.node]
        if has_fixed_sizes(self.node):
            return self._fixed_taps(emit, window)
        padded = emit.pad(self._sequence(emit), 0, before=max(window.before, 0), after=max(window.after, 0))
        taps = []
        for tap in range(window.size):
            start = max(-window.before, 0) + tap * window.dilation
            unread = max(-window.after, 0) + (window.size - 1 - tap) * window.dilation
            taps.append(_join_batch(emit, emit(aten.slice.Tensor, padded, 0, start, -unread or None, window.stride)))
        return taps

    def _fixed_taps(self, emit: Builder, window: Window) -> list[Node]:
        """The delegate has no slice with a step. So each stride's planes become one row, of which a tap is a column."""
        batch = int(value(self.batch)) if isinstance(self.batch, Node) else self.batch
        total, channels, rows, columns = shape(self.node)
        length = total // batch
        span = window.dilation * (window.size - 1) + 1
        count = (window.before + length + window.after - span) // window.stride + 1
        starts = [max(-window.before, 0) + tap * window.dilation for tap in range(window.size)]

        needed = (starts[-1] // window.stride + count) * window.stride
        before = max(window.before, 0)
        after = max(needed - before - length, 0)
        if choice_of(emit.origin).asks_for_static:
            padded = _join_zeros(emit, self.node, before * batch, after * batch)
        else:
            padded = emit.pad(self.node, 0, before=before * batch, after=after * batch)
        if window.stride == 1:
            return [emit.slice(padded, 0, start * batch, count * batch) for start in starts]

        whole = emit.slice(padded, 0, 0, needed * batch)
        strides = emit.reshape(whole, [needed // window.stride, window.stride * batch, channels, rows * columns])
        taps = []
        for start in starts:
            column = emit.slice(strides, 1, start % window.stride * batch, batch)
            tap = emit.slice(column, 0, start // window.stride, count)
            taps.append(emit.reshape(tap, [count * batch, channels, rows, columns]))
        return taps

    def _sequence(self, emit: Builder) -> Node:
        """As [length, batch, channels, rows, columns]."""
        total, *rest = emit.sizes(self.node)
        return emit.reshape(self.node, [_quotient(emit, total, self.batch), self.batch, *rest])


def _quotient(emit: Builder, total: int | Node, divisor: int | Node) -> int | Node:
    if isinstance(total, int) and isinstance(divisor, int):
        return total // divisor
    quotient = emit(operator.floordiv, total, divisor)
    size = value(quotient)
    return quotient if not isinstance(size, int) and size.node.expr.free_symbols else int(size)


def _join_batch(emit: Builder, sequence: Node) -> Node:
    length, batch, *rest = emit.sizes(sequence)
    return emit.reshape(sequence, [emit.product([length, batch]), *rest])


def _join_zeros(emit: Builder, source: Node, before: int, after: int) -> Node:
    """Padding, but mostly in int8. The delegate pads in float, so only one plane takes that way, to make the zeros."""
    if before == after == 0:
        return source
    zeros = emit.pad(emit.slice(source, 0, 0, 1), 0, before=max(before, after))
    ends = {count: [emit.slice(zeros, 0, 0, count)] if count else [] for count in dict.fromkeys((before, after))}
    return emit(aten.cat.default, [*ends[before], source, *ends[after]], 0)
