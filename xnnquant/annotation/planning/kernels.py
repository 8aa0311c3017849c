"""Which kernel runs an operator, and how much it has to do: its products, results, rows and so on.

`cost_table.py` has a price for each of these amounts, under the same name.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from xnnquant.annotation.planning.attention import chunk_count
from xnnquant.annotation.rewrites.no_ops import DROPOUTS
from xnnquant.annotation.rewrites.norms import VECTORIZED_WIDTH
from xnnquant.config.precisions import Floats, Precision, activation_dtype
from xnnquant.config.schemes import Scheme
from xnnquant.graph import layers
from xnnquant.graph.nodes import (
    arguments,
    aten,
    calls,
    example_shape,
    inputs_among,
    is_tensor,
    operand,
    operator_name,
    per_dimension,
    shape,
    sole_user,
    tensor_inputs,
    value,
)
from xnnquant.graph.quantized import unconverted

Amounts: TypeAlias = Counter[str]

# The rows, columns and depth that one step of a Cortex-A76's matrix kernel covers. Smaller sizes cost as much.
_TILES = {
    "float32": {"matrix": (4, 16, 1), "window": (6, 8, 1), "transposed": (1, 8, 1), "product": (6, 8, 1)},
    "float16": {"matrix": (6, 16, 1), "window": (6, 16, 1), "transposed": (1, 16, 1), "product": (6, 16, 1)},
    "static": {"matrix": (4, 16, 4), "window": (4, 16, 4), "transposed": (1, 16, 4)},
    "dynamic": {"matrix": (4, 4, 32), "window": (4, 16, 4), "transposed": (1, 16, 4)},
}
_NARROW_KERNEL_DEPTH = 3  # one column gets a narrower kernel, which adds as many terms for the price of a step
_VECTOR_BYTES = 16
_TYPE_NAMES = {torch.int8: "int8", torch.float16: "float16", torch.float32: "float32"}

_FUNCTIONS = {  # those of one element that the delegate has, by the kernel that stands for them
    **dict.fromkeys(("relu", "hardtanh", "clamp", "abs", "neg", "floor", "ceil", "square", "sqrt", "rsqrt"), "clamp"),
    **dict.fromkeys(("hardswish", "leaky_relu", "prelu"), "hardswish"),
    **dict.fromkeys(("sigmoid", "silu", "tanh", "exp", "elu"), "sigmoid"),
    **dict.fromkeys(("gelu", "log", "sin", "cos"), "gelu"),
}
_ARITHMETIC = ("add", "sub", "mul", "div", "maximum", "minimum", "batch_norm")
_PORTABLE = {  # the operators outside the delegate that are far from the usual price
    **dict.fromkeys(
        ("select", "expand", "repeat", "roll", "clone", "copy", "sum", "zeros", "ones", "full"), "portable copy"
    ),
    **dict.fromkeys(("split", "split_with_sizes", "chunk", "unbind"), "portable copy"),
    **dict.fromkeys(("mean", "var", "amax", "amin", "argmax", "argmin", "any", "to", "glu"), "portable reduction"),
    **dict.fromkeys(("erf", "pow", "softmax", "gather", "scatter", "flip"), "portable function"),
}
_VIEWS = (
    *("reshape", "view", "flatten", "unflatten", "squeeze", "unsqueeze", "alias", "detach", "contiguous", "getitem"),
    *map(operator_name, DROPOUTS),
)
_TAKE_A_CLAMP = (layers.LINEAR, *layers.CONVOLUTIONS, aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor)


def amounts_of(node: Node, precision: Precision) -> Amounts:
    """Of this operator's own kernel, without a dynamic layer's `input_quantization`."""
    if node.op != "call_function" or not _results(node) or operator_name(node.target) in _VIEWS:
        return Amounts()
    kernel = _kernel_of(node)
    return kernel(node, precision) if kernel else _portable(node)


def is_outside_the_delegate(node: Node) -> bool:
    if operator_name(node.target) in _VIEWS:
        return False
    return _kernel_of(node) in (None, _norm, _embedding)


def takes_pixel_pairs(node: Node, precision: Precision) -> bool:
    """Whether lowering transposes this conv's picture two pixels at a time."""
    if not calls(node, *layers.CONV2D) or activation_dtype(precision) == torch.float32:
        return False
    layer = layers.Layer(node)
    _, stride, dilation, *_ = layer.window[-1]
    suits_pairs = layers.reads_pixel_pairs(shape(layer.input), shape(layer.weight), stride, dilation)
    return suits_pairs and value(layer.input).is_contiguous()


def input_quantization(layer: Node) -> Amounts:
    """A dynamic linear or pointwise conv finds a range for each row, and another conv one for the whole picture."""
    elements = _elements(operand(layer))
    if not layers.Layer(layer).is_pointwise:
        return _amounts("quantization by picture", calls=1, elements=elements)
    depth = example_shape(operand(layer))[layers.Layer(layer).channel_dim]
    rows = elements // max(depth, 1)
    *_, tile_depth = _TILES["dynamic"]["matrix"]
    return _amounts("quantization by row", elements=elements, rows=rows, padding=rows * (-depth % tile_depth))


def passing(tensor: Node, side: str) -> Amounts:
    """The runtime copies a method's inputs, and a caller in Python its outputs."""
    return _amounts(side, tensors=1, bytes=_elements(tensor) * value(tensor).dtype.itemsize)


def conversion(tensor: Node, source: torch.dtype, result: torch.dtype) -> Amounts:
    """From int8 to float16, the way leads through float32."""
    if source == result:
        return Amounts()
    if (source, result) == (torch.int8, torch.float16):
        return conversion(tensor, source, torch.float32) + conversion(tensor, torch.float32, result)
    return _amounts(f"{_TYPE_NAMES[source]} to {_TYPE_NAMES[result]}", calls=1, elements=_elements(tensor))


def transposition(sizes: Sequence[int], order: Sequence[int], dtype: torch.dtype) -> Amounts:
    """Of a tensor with these sizes, whose dimensions are put in this order."""
    elements = math.prod(sizes)
    runs = _runs_of_neighbours(sizes, order)
    if len(runs) < 2:
        return _copy(elements, 1, dtype)
    lengths = {run[0]: math.prod(sizes[dim] for dim in run) for run in runs}
    read_along = max(lengths)
    written_along = runs[-1][0]
    if read_along == written_along:
        return _copy(elements, elements // max(lengths[read_along], 1), dtype)
    side = _VECTOR_BYTES // dtype.itemsize
    height = lengths[read_along]
    width = lengths[written_along]
    planes = elements // max(height * width, 1)
    strips = planes * math.ceil(height / side)
    kernel = f"{_TYPE_NAMES[dtype]} transpose"
    return _amounts(kernel, calls=1, tiles=strips * (width // side), edges=strips if width % side else 0)


def _runs_of_neighbours(sizes: Sequence[int], order: Sequence[int]) -> list[list[int]]:
    """The dimensions of more than one element, in the groups that stay side by side."""
    moved = [dim % len(sizes) for dim in order if sizes[dim] != 1]
    following = dict(itertools.pairwise(sorted(moved)))
    runs: list[list[int]] = []
    for dim in moved:
        if runs and following.get(runs[-1][-1]) == dim:
            runs[-1].append(dim)
        else:
            runs.append([dim])
    return runs


def _amounts(kernel: str, **amounts: int) -> Amounts:
    return Amounts({f"{kernel}: {name}": amount for name, amount in amounts.items()})


def _results(node: Node) -> list[torch.Tensor]:
    results = value(node) if isinstance(value(node), tuple | list) else [value(node)]
    return [result for result in results if isinstance(result, torch.Tensor)]


def _elements(tensor: Node) -> int:
    return math.prod(example_shape(tensor))


def _type_name(precision: Precision) -> str:
    return _TYPE_NAMES[activation_dtype(precision)]


def _family(precision: Precision) -> str:
    if isinstance(precision, Floats):
        return precision.value
    return "dynamic" if precision.is_dynamic else "static"


def _matrix(kind: str, precision: Precision, rows: int, columns: int, depth: int, taps: int, stacks: int) -> Amounts:
    """A product of [rows, taps * depth] with [taps * depth, columns], for each of the stacks.

    Its `kind` is "matrix" with a weight, "window" or "transposed" with a conv's taps, and "product" with another
    activation.
    """
    family = _family(precision)
    tile_rows, tile_columns, tile_depth = _TILES[family][kind]
    if isinstance(precision, Scheme) and precision.weights.bits == 4:
        family += " 4-bit groups" if precision.weights.group_size else " 4-bit"
    if (family, kind, columns) == ("float32", "matrix", 1):  # as for a norm's mean
        tile_depth = _NARROW_KERNEL_DEPTH
    if rows == 1 and kind in ("matrix", "product"):
        kind += " of one row"
    strips = stacks * math.ceil(rows / tile_rows)
    tiles = strips * math.ceil(columns / tile_columns)
    steps = tiles * taps * math.ceil(depth / tile_depth)
    amounts = _amounts(f"{family} {kind}", calls=1, tiles=tiles, steps=steps)
    if kind in ("window", "transposed"):
        amounts += _amounts(f"{family} {kind}", taps=tiles * taps)
    if kind == "transposed":
        amounts += _amounts(f"{family} {kind}", rows=strips)
    return amounts


def _linear(node: Node, precision: Precision) -> Amounts:
    depth = example_shape(operand(node))[-1]
    rows = _elements(operand(node)) // max(depth, 1)
    return _matrix("matrix", precision, rows, _elements(node) // max(rows, 1), depth, 1, 1)


def _conv(node: Node, precision: Precision) -> Amounts:
    layer = layers.Layer(node)
    _, _, *window = example_shape(layer.weight)
    groups = layer.groups
    depth = example_shape(layer.input)[layer.channel_dim] // groups
    channels = example_shape(node)[layer.channel_dim]
    pixels = _elements(node) // max(channels, 1)
    taps = math.prod(window)
    if layer.is_transposed:  # each result is reached by only some of the taps
        taps = math.ceil(taps / math.prod(stride for _, stride, *_ in layer.window))
        is_alone = pixels == math.prod(example_shape(node)[-len(window) :])  # then XNNPACK takes a pixel at a time
        kind = "transposed" if is_alone else "window"
        return _matrix(kind, precision, pixels, channels // groups, depth, taps, groups)
    if groups == channels > 1 and depth == 1 and taps <= layers.DEPTHWISE_TAPS[-1]:
        return _depthwise(precision, pixels, channels, taps)
    if takes_pixel_pairs(node, precision):
        *_, padding, _ = layer.window[-1]
        taps = window[0] * math.ceil((window[1] + padding // 2 % 2) / 2)
        depth *= 2
    kind = "matrix" if layer.is_pointwise else "window"
    return _matrix(kind, precision, pixels, channels // groups, depth, taps, groups)


def _depthwise(precision: Precision, pixels: int, channels: int, taps: int) -> Amounts:
    taps = min(size for size in layers.DEPTHWISE_TAPS if size >= taps)
    results = pixels * math.ceil(channels / 8) * 8
    kernel = f"{_type_name(precision)} depthwise"
    return _amounts(kernel, calls=1, products=results * taps, results=results, taps=pixels * taps)


def _product(node: Node, precision: Precision) -> Amounts:
    """Of two activations. The second is packed on each call."""
    if not isinstance(precision, Floats):  # the delegate takes no such product in int8
        precision = Floats.FLOAT32
    left, right = inputs_among(node.args)[-2:]
    depth = example_shape(left)[-1]
    rows = example_shape(left)[-2] if len(example_shape(left)) > 1 else 1
    columns = example_shape(right)[-1] if len(example_shape(right)) > 1 else 1
    stacks = _elements(node) // max(rows * columns, 1)
    packing = _amounts(f"{_type_name(precision)} packing", elements=_elements(right))
    chunks = chunk_count(node) if precision is Floats.FLOAT16 and calls(node, aten.bmm.default) else 1
    if chunks == 1:
        return _matrix("product", precision, rows, columns, depth, 1, stacks) + packing
    products = _matrix("product", precision, rows, columns, math.ceil(depth / chunks), 1, stacks * chunks)
    slices = _copy(_elements(left) + _elements(right), stacks * (rows + 1) * chunks, torch.float16)
    return products + packing + slices


def _attention(node: Node, precision: Precision) -> Amounts:
    """One that no rewrite has taken apart."""
    *stacks, rows, width = example_shape(operand(node))
    keys = example_shape(operand(node, 1))[-2]
    count = math.prod(stacks)
    scores = _matrix("product", precision, rows, keys, width, 1, count)
    weights = _amounts(f"{_type_name(precision)} softmax", calls=1, elements=count * rows * keys, rows=count * rows)
    return scores + weights + _matrix("product", precision, rows, width, keys, 1, count)


def _recurrent(node: Node, _: Precision) -> Amounts:
    """Lowering unrolls it into float linears, one for each step and matrix."""
    steps = math.prod(example_shape(operand(node))[:-1])
    amounts = Amounts()
    for weight in arguments(node)["params"]:
        if len(example_shape(weight)) == 2:
            columns, depth = example_shape(weight)
            amounts += _matrix("matrix", Floats.FLOAT32, 1, columns, depth, 1, steps)
    return amounts


def _function(node: Node, precision: Precision) -> Amounts:
    name = operator_name(node.target)
    source = unconverted(operand(node))
    if name in ("relu", "hardtanh", "clamp") and calls(source, *_TAKE_A_CLAMP) and sole_user(source):
        return Amounts()
    elements = _elements(node)
    kernel = _FUNCTIONS.get(name, "clamp")
    if _family(precision) == "static" and kernel != "clamp":
        return _amounts("int8 table", calls=1, elements=elements)
    amounts = _amounts(f"{_type_name(precision)} {kernel}", calls=1, elements=elements)
    if name == "silu" and _family(precision) != "static":
        amounts += _amounts(f"{_type_name(precision)} mul", calls=1, elements=elements, rows=1)
    return amounts


def _arithmetic(node: Node, precision: Precision) -> Amounts:
    if _family(precision) == "static" and _is_gated_by_itself(node):
        return Amounts()
    elements = _elements(node)
    kernel = "add" if _family(precision) == "static" and operator_name(node.target) != "mul" else "mul"
    if sum(_elements(source) > 1 for source in tensor_inputs(node)) < 2:
        return _amounts(f"{_type_name(precision)} {kernel}", calls=1, scaled=elements)
    rows = elements // max(_unbroken_length(node), 1)
    return _amounts(f"{_type_name(precision)} {kernel}", calls=1, elements=elements, rows=rows)


def _is_gated_by_itself(node: Node) -> bool:
    """x * f(x) in int8 becomes part of the table for f."""
    sources = [unconverted(source) for source in tensor_inputs(node)]
    for source, gate in itertools.permutations(sources, 2):
        is_function = gate.op == "call_function" and operator_name(gate.target) in _FUNCTIONS
        if is_function and unconverted(operand(gate)) is source:
            return True
    return False


def _unbroken_length(node: Node) -> int:
    """How many elements the kernel gets at a time: those of the last dimensions that are broadcast alike."""
    sizes = example_shape(node)
    operands = [(1,) * len(sizes) + example_shape(source) for source in tensor_inputs(node)]
    order = [-3, -1, -2, -4] if len(sizes) == 4 else range(-1, -len(sizes) - 1, -1)  # feature maps are channels-last
    dims = [dim for dim in order if sizes[dim] != 1]
    for _, alike in itertools.groupby(dims, lambda dim: [each[dim] == 1 for each in operands]):
        return math.prod(sizes[dim] for dim in alike)
    return 1


def _mean(node: Node, precision: Precision) -> Amounts:
    elements = _elements(operand(node))
    pixels = elements // max(_elements(node), 1)
    return _amounts(f"{_type_name(precision)} mean", calls=1, elements=elements, results=_elements(node), rows=pixels)


def _pool(node: Node, precision: Precision) -> Amounts:
    taps = math.prod(per_dimension(arguments(node)["kernel_size"], 2))
    results = _elements(node)
    pixels = results // max(example_shape(node)[-3], 1)
    passes = math.ceil(taps / 9)  # the kernels read nine pixels at a time
    return _amounts(f"{_type_name(precision)} pool", results=results * passes, pixels=pixels * passes)


def _resize(node: Node, precision: Precision) -> Amounts:
    return _amounts(f"{_type_name(precision)} resize", results=_elements(node))


def _softmax(node: Node, precision: Precision) -> Amounts:
    sizes = example_shape(node)
    return _amounts(f"{_type_name(precision)} softmax", calls=1, elements=math.prod(sizes), rows=math.prod(sizes[:-1]))


def _permute(node: Node, precision: Precision) -> Amounts:
    return transposition(example_shape(operand(node)), arguments(node)["dims"], activation_dtype(precision))


def _copy(elements: int, rows: int, dtype: torch.dtype) -> Amounts:
    return _amounts("copy", calls=1, bytes=elements * dtype.itemsize, rows=rows)


def _partial_copy(node: Node, precision: Precision) -> Amounts:
    """A cat, slice or pad copies a row for each position of the dimensions outside the one that it changes."""
    sizes = example_shape(node)
    source = example_shape(tensor_inputs(node)[0])
    order = [0, 2, 3, 1] if len(sizes) == 4 else list(range(len(sizes)))
    while order and len(source) == len(sizes) and source[order[-1]] == sizes[order[-1]]:
        order.pop()
    rows = math.prod(sizes[dim] for dim in order[:-1]) * len(tensor_inputs(node))
    return _copy(math.prod(sizes), rows, activation_dtype(precision))


def _norm(node: Node, _: Precision) -> Amounts:
    sizes = example_shape(operand(node))
    if operator_name(node.target) == "layer_norm":
        is_narrow = math.prod(arguments(node)["normalized_shape"]) < VECTORIZED_WIDTH
        kernel = "narrow layer norm" if is_narrow else "layer norm"
        return _amounts(kernel, elements=math.prod(sizes), rows=math.prod(sizes[:-1]))
    return _amounts("group norm", elements=math.prod(sizes))


def _embedding(node: Node, precision: Precision) -> Amounts:
    return _amounts("embedding" if isinstance(precision, Floats) else "quantized embedding", elements=_elements(node))


def _portable(node: Node) -> Amounts:
    """ExecuTorch's own kernels are plain loops, which differ a hundredfold in what they do for an element."""
    name = operator_name(node.target)
    sources = tensor_inputs(node)
    if calls(node, *layers.CONV3D):
        products = _elements(node) * math.prod(example_shape(operand(node, 1))[1:])
        return _amounts("portable reduction", calls=1, elements=products)
    if name in ("index_put", "index_copy"):  # into state, in place
        return _amounts("portable copy", calls=1, elements=_elements(sources[-1]))
    if name == "copy":  # a store into the state, which such a write has made already
        is_written = calls(sources[-1], aten.index_put.default)
        return Amounts() if is_written else _amounts("portable copy", calls=1, elements=_elements(node))
    kind = _PORTABLE.get(name, "portable")
    if name in ("index", "index_select") and _picks_whole_rows(node):
        kind = "portable copy"
    counts_its_input = kind == "portable reduction" or name == "sum" or not is_tensor(node)
    counted = sources[:1] if counts_its_input else [node]
    return _amounts(kind, calls=1, elements=sum(map(_elements, counted)))


def _picks_whole_rows(node: Node) -> bool:
    picked: Any = node.args[1]
    if isinstance(picked, int):
        return picked not in (-1, len(example_shape(node)) - 1)
    return len(picked) == 1 and len(example_shape(operand(node))) > 1


_Kernel: TypeAlias = Callable[[Node, Precision], Amounts]
_KERNELS: dict[Any, _Kernel] = {
    layers.LINEAR: _linear,
    **dict.fromkeys(layers.CONVOLUTIONS, _conv),
    **dict.fromkeys((*layers.MATMULS, aten.bmm.default, aten.baddbmm.default), _product),
    aten.scaled_dot_product_attention.default: _attention,
    **dict.fromkeys((aten.max_pool2d.default, aten.avg_pool2d.default), _pool),
    aten.upsample_bilinear2d.vec: _resize,
    **dict.fromkeys((aten.permute.default, aten.permute_copy.default), _permute),
    **dict.fromkeys(
        (
            aten.cat.default,
            aten.slice.Tensor,
            aten.slice_copy.Tensor,
            aten.narrow.default,
            aten.constant_pad_nd.default,
        ),
        _partial_copy,
    ),
    **dict.fromkeys((aten.layer_norm.default, aten.group_norm.default, aten.instance_norm.default), _norm),
}


def _kernel_of(node: Node) -> _Kernel | None:
    """None for an operator that only a portable kernel runs."""
    name = operator_name(node.target)
    if not is_tensor(node):
        return _recurrent if calls(node, *layers.RECURRENT) else None
    if not value(node).is_floating_point():
        return None
    if node.target in _KERNELS:
        return _KERNELS[node.target]
    if name.startswith("embedding"):
        return _embedding
    if name in _FUNCTIONS or (name == "pow" and node.args[1] == 2):
        return _function
    if name in _ARITHMETIC:
        return _arithmetic
    if calls(node, aten.softmax.int) and node.args[1] in (-1, len(example_shape(node)) - 1):
        return _softmax
    if calls(node, aten.mean.dim) and len(example_shape(operand(node))) == 4 and example_shape(node)[2:] == (1, 1):
        return _mean
    return None
