"""A pixel shuffle by f, shuffle(x)[c, f i + k, f j + l] = x[(c, k, l), i, j], by way of the channels-last form.

Lowering makes it one transpose, whose last axis has only f elements. With the channels last, it fills its vectors.
"""

from torch.fx import GraphModule

from xnnquant.graph.editing import Builder, computed_calls
from xnnquant.graph.nodes import arguments, aten, example_shape, is_float32, rank, shape

_FEWEST_CHANNELS = 8
_SHORT_FACTORS = (2, 3)  # four fill a vector


def shuffle_whole_pixels(module: GraphModule) -> None:
    for node in computed_calls(module, aten.pixel_shuffle.default):
        source, factor = arguments(node).values()
        if not is_float32(node) or rank(node) != 4 or 0 in example_shape(node):
            continue
        channels = shape(node)[1]
        if not isinstance(channels, int) or channels < _FEWEST_CHANNELS or factor not in _SHORT_FACTORS:
            continue
        emit = Builder(module, node)
        batch, _, height, width = emit.sizes(source)
        parts = emit.reshape(source, [batch, channels, factor, factor, height, width])
        sizes = [batch, emit.product([height, factor]), emit.product([width, factor]), channels]
        pixels = emit.reshape(emit.permute(parts, [0, 4, 2, 5, 3, 1]), sizes)
        emit.replace(emit.permute(pixels, [0, 3, 1, 2]))
