"""A 3-D conv as a 2-D conv on a volume's planes: y[t] = sum over j of conv2d(x[t * stride + j * dilation], W[j]).

The planes that the sum reads are joined along the channels, and so are the W[j], which makes it one conv. Where the
kernel is flat along some axis, the planes follow that axis, and nothing needs joining. A transposed conv is the same
sum in reverse order, over planes with zeros between them.

Two kinds are faster as several convs, each with its own part of the weight. A depthwise conv would lose its kernel by
the join, so it adds up its terms. A transposed conv would multiply by those zeros, so it has a conv for each phase of
its stride. But a batch norm that still trains can only be folded into a single conv.
"""

import functools
import math
from dataclasses import dataclass

from torch.fx import Node

from xnnquant.annotation.rewrites.planes import AXES, Planes, Window, axes_within
from xnnquant.graph.editing import Builder
from xnnquant.graph.layers import DEPTHWISE_TAPS, Layer
from xnnquant.graph.nodes import arguments, aten, per_dimension, shape


@dataclass(frozen=True)
class Conv3d:
    layer: Layer
    axis: int  # that the planes follow

    @staticmethod
    def of(node: Node, preferred_axis: int) -> "Conv3d":
        """Along the axis that leaves the least to copy. The input is cut along the `preferred_axis` already."""

        def effort(axis: int) -> tuple[int, ...]:
            size, stride, _, padding, _ = Layer(node).window[axis - 2]
            return size, stride, padding, axis != preferred_axis

        return Conv3d(Layer(node), min(AXES, key=effort))

    @property
    def window(self) -> Window:
        """For a transposed conv, over its input with the zeros."""
        size, stride, dilation, padding, extra = self.layer.window[self.axis - 2]
        before = padding // 2
        if not self.layer.is_transposed:
            return Window(size, stride, dilation, before, padding - before)
        reach = dilation * (size - 1) - before
        return Window(size, 1, dilation, reach, reach + extra - (stride - 1))

    @property
    def stride(self) -> int:
        return self.layer.window[self.axis - 2][1]

    @property
    def is_faster_as_a_sum(self) -> bool:
        outputs, inputs, *kernel = shape(self.layer.weight)
        is_depthwise = inputs == 1 and outputs == self.layer.groups > 1 and not self.layer.is_transposed
        return is_depthwise and self.window.size > 1 and math.prod(kernel) // self.window.size <= DEPTHWISE_TAPS[-1]

    @property
    def is_faster_in_phases(self) -> bool:
        """Each phase must have a tap, and as many planes as the others."""
        length = shape(self.layer.node)[self.axis]
        if not self.layer.is_transposed or self.stride == 1 or not isinstance(length, int):
            return False
        has_taps = self.window.dilation == 1 and self.window.size >= self.stride
        return has_taps and isinstance(shape(self.layer.input)[self.axis], int) and length >= self.stride

    def as_one_conv(self, emit: Builder, planes: Planes) -> Planes:
        if self.layer.is_transposed:
            taps = planes.spread(emit, self.stride).taps(emit, self.window)[::-1]
        else:
            taps = planes.taps(emit, self.window)
        return planes.holding(self._convolve(emit, taps, self.layer.weight, self.layer.bias))

    def as_a_sum(self, emit: Builder, planes: Planes) -> Planes:
        terms = []
        for index, tap in enumerate(planes.taps(emit, self.window)):
            weight = emit.slice(self.layer.weight, self.axis, index, 1)
            # With the last term, so that no other sum has to make room for it in its range.
            bias = self.layer.bias if index == self.window.size - 1 else None
            terms.append(self._convolve(emit, [tap], weight, bias))
        return planes.holding(functools.reduce(functools.partial(emit, aten.add.Tensor), terms))

    def in_phases(self, emit: Builder, planes: Planes) -> list[Node]:
        """Plane i of phase r is plane i * stride + r of the result. A phase may have one plane too many."""
        _, stride, _, padding, _ = self.layer.window[self.axis - 2]
        length = shape(self.layer.input)[self.axis]
        count = math.ceil(shape(self.layer.node)[self.axis] / stride)
        phases = []
        for phase in range(stride):
            shift, first_tap = divmod(phase + padding // 2, stride)
            weight = emit(aten.slice.Tensor, self.layer.weight, self.axis, first_tap, None, stride)
            size = shape(weight)[self.axis]
            window = Window(size, 1, 1, size - 1 - shift, count + shift - length)
            phases.append(self._convolve(emit, planes.taps(emit, window)[::-1], weight, self.layer.bias))
        return phases

    def _convolve(self, emit: Builder, taps: list[Node], weight: Node, bias: Node | None) -> Node:
        given = arguments(self.layer.node)
        given["input"] = self._join(emit, taps)
        given["weight"] = self._flatten(emit, weight)
        given["bias"] = bias
        for name in ("stride", "padding", "dilation", "output_padding"):
            if name in given and not isinstance(given[name], str):
                amounts = per_dimension(given[name], 3)
                given[name] = [amounts[axis - 2] for axis in axes_within(self.axis)]
        if self.layer.is_transposed:
            return emit(aten.conv_transpose2d.input, *given.values())
        return emit(aten.conv2d.padding if isinstance(given["padding"], str) else aten.conv2d.default, *given.values())

    def _join(self, emit: Builder, taps: list[Node]) -> Node:
        """The channels are ordered by group, then by tap."""
        groups = self.layer.groups
        if len(taps) == 1:
            return taps[0]
        if groups == 1:
            return emit(aten.cat.default, taps, 1)
        count, channels, rows, columns = emit.sizes(taps[0])
        group_channels = shape(taps[0])[1] // groups
        by_group = [emit.reshape(tap, [count, groups, group_channels, rows, columns]) for tap in taps]
        joined = emit(aten.cat.default, by_group, 2)
        return emit.reshape(joined, [count, emit.product([len(taps), channels]), rows, columns])

    def _flatten(self, emit: Builder, weight: Node) -> Node:
        """A 3-D kernel as a 2-D one, with its input channels in the order of `_join`."""
        first, second, *kernel = shape(weight)
        taps = kernel[self.axis - 2]
        within = axes_within(self.axis)
        sides = [kernel[axis - 2] for axis in within]
        if not self.layer.is_transposed:
            return emit.reshape(emit.permute(weight, [0, self.axis, 1, *within]), [first, taps * second, *sides])
        groups = self.layer.groups
        by_group = emit.reshape(weight, [groups, first // groups, second, *kernel])
        moved = emit.permute(by_group, [0, self.axis + 1, 1, 2, *(axis + 1 for axis in within)])
        return emit.reshape(moved, [taps * first, second, *sides])
