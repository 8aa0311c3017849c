"""Complex tensors as pairs of real ones, since the delegate has no complex dtype and the runtime few kernels for it.

`pairs.py` has the arithmetic, and `fourier.py` and `spectrograms.py` the transforms. All of it stays float32: a
spectrum spans many orders of magnitude, and a logarithm often follows.

An operator without a rule here stays complex. Its operands are joined again, and its result is taken apart.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from xnnquant.annotation.rewrites import pairs, spectrograms
from xnnquant.annotation.rewrites.fourier import Transform
from xnnquant.annotation.rewrites.movement import PERMUTES, RESHAPES
from xnnquant.annotation.rewrites.no_ops import CASTS
from xnnquant.annotation.rewrites.pairs import Pair, Part
from xnnquant.graph import marks
from xnnquant.graph.editing import Builder, is_editable
from xnnquant.graph.nodes import (
    arguments,
    aten,
    calls,
    inputs_among,
    is_float32,
    is_second_power,
    is_tensor,
    operand,
    operator_name,
    rank,
    same_sizes,
    shape,
    sole_user,
    symbolic_count,
    value,
)
from xnnquant.graph.torch_private import pytree

_STFTS = (aten.stft.default, aten.stft.center)
_FFTS = {f"fft_{way}{side}fft{axes}" for way in ("", "i") for side in ("", "r") for axes in ("", "2", "n")}
_PRODUCTS = {"matmul", "mm", "bmm", "einsum", "outer", "mv"}
_CONJUGATING = (aten.adjoint.default, aten.mH.default)
# These are real linear maps of their float operands, so they apply to each part.
_LINEAR = {
    *(operator_name(target) for target in (*PERMUTES, *RESHAPES) if target not in _CONJUGATING),
    *("slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind", "tensor_split", "unfold"),
    *("cat", "concat", "concatenate", "stack", "hstack", "vstack", "expand", "repeat", "tile", "repeat_interleave"),
    *("index", "index_select", "gather", "flip", "roll", "fft_fftshift", "fft_ifftshift", "diagonal", "tril", "triu"),
    *("slice_scatter", "select_scatter", "index_put", "copy", "clone", "contiguous", "alias", "detach", "where"),
    *("sum", "mean", "cumsum", "neg", "pad", "constant_pad_nd", "masked_fill", "resolve_conj", "resolve_neg"),
}
_NUMBERS_AMONG_OPERANDS = {"where": ("self", "other"), "masked_fill": ("value",)}
_NUMBERS_AMONG_OPERANDS |= dict.fromkeys(("pad", "constant_pad_nd"), ("value",))
# The runtime's FFT of a real signal takes 17 instructions a point on Arm, which is about this many products.
_PRODUCTS_OF_THE_KERNEL = 64
_MOST_PRODUCTS = 4096  # without a kernel. The matrices for a prime size near this take 16 MB.


def split_complex_tensors(module: GraphModule, *, trainable: bool) -> None:
    nodes = [node for node in module.graph.nodes if _involves_complex(node)]
    if not nodes or not all(map(is_editable, nodes)):
        return
    splitter = _Splitter(module, trainable)
    for node in nodes:
        splitter.visit(node)
    module.graph.eliminate_dead_code()


def _is_complex(node: Node) -> bool:
    """Also a list of such tensors."""
    return any(getattr(leaf, "dtype", None) == torch.complex64 for leaf in pytree.tree_leaves(value(node)))


def _involves_complex(node: Node) -> bool:
    if node.op not in ("call_function", "output"):
        return False
    return any(map(_is_complex, (node, *node.all_input_nodes))) or (calls(node, *_STFTS) and is_float32(node))


class _Splitter:
    """Writes the pairs beside the complex nodes, which die once nothing reads them."""

    def __init__(self, module: GraphModule, trainable: bool) -> None:
        self.module = module
        self.trainable = trainable
        self.pairs: dict[Node, Pair] = {}
        self.replaced: set[Node] = set()  # the complex nodes that the runtime is not to compute

    def visit(self, node: Node) -> None:
        emit = Builder(self.module, node)
        emit.keep_float32("it is part of complex arithmetic")
        result = self._computed(emit, node) if node.op == "call_function" and _has_plain_operands(node) else None
        if isinstance(result, Node):
            emit.replace(result)
        elif result is None:
            for source in filter(self.replaced.__contains__, node.all_input_nodes):
                if not calls(source, *_STFTS):  # which is quicker on the runtime's kernels than joining its parts
                    node.replace_input_with(source, self._joined(emit, source))
        else:
            self.pairs[node] = result
            if not self._has_a_fast_kernel(node):
                self.replaced.add(node)

    def _joined(self, emit: Builder, source: Node) -> Node:
        return emit(aten.complex.default, *pairs.whole(emit, self.pairs[source]))

    def _has_a_fast_kernel(self, node: Node) -> bool:
        """A product of two spectra, as in a convolution by FFT, need not leave the runtime's complex dtype."""
        if not calls(node, aten.mul.Tensor) or marks.is_constant(node):
            return False
        return all(self._is_on_the_runtime(each) and same_sizes(shape(each), shape(node)) for each in node.args)  # type: ignore[arg-type]

    def _is_on_the_runtime(self, node: Any) -> bool:
        return is_tensor(node) and _is_complex(node) and node not in self.replaced

    def _pair(self, emit: Builder, source: Any) -> Pair:
        if not isinstance(source, Node):
            return Pair(float(source.real), float(source.imag))
        if source in self.pairs:
            return self.pairs[source]
        if not _is_complex(source):
            return Pair(source if is_float32(source) else emit(aten.to.dtype, source, torch.float32), 0.0)
        if marks.is_constant(source):
            self.pairs[source] = Pair(emit(aten.real.default, source), emit(aten.imag.default, source))
        else:
            self.pairs[source] = pairs.unpacked(emit, emit(aten.view_as_real.default, source))
        return self.pairs[source]

    def _computed(self, emit: Builder, node: Node) -> Pair | Node | None:
        """The pair of a complex result, the node for a real one, or None for an operator that stays."""
        name = operator_name(node.target)
        if node.target is operator.getitem:
            pieces = self.pairs.get(operand(node))
            return Pair(*(emit(operator.getitem, part, node.args[1]) for part in pieces)) if pieces else None
        if getattr(node.target, "namespace", None) != "aten" or calls(node, aten.copy_.default):
            return None
        if name in ("stft", "istft"):
            return self._spectrogram(emit, node)
        if name in _FFTS:
            return self._fft(emit, node)
        if not _is_complex(node):
            return self._real_result(emit, node)
        if name in _LINEAR:
            return self._linear_map(emit, node)
        if name in _PRODUCTS:
            return self._product(emit, node)
        result = self._elementwise(emit, node)
        return result if result and _has_the_shape_of(node, result) else None

    def _elementwise(self, emit: Builder, node: Node) -> Pair | None:
        name = operator_name(node.target)
        given = arguments(node)
        if name == "zeros":
            return Pair(emit(node.target, *node.args, **(node.kwargs | {"dtype": torch.float32})), 0.0)
        if name == "complex":
            return Pair(given["real"], given["imag"])
        if name == "polar":
            return pairs.polar(emit, given["abs"], given["angle"])
        if not is_tensor(given.get("self")) or not all(map(is_tensor, node.all_input_nodes)):
            return None
        if name == "view_as_complex":
            return pairs.unpacked(emit, given["self"])
        own = self._pair(emit, given["self"])
        if calls(node, *CASTS):
            return own
        if name == "zeros_like":
            return Pair(emit(aten.zeros_like.default, pairs.whole(emit, own)[0]), 0.0)
        if name in _OF_ONE:
            return _OF_ONE[name](emit, own)
        if name == "pow" and given["exponent"] == 2:
            return pairs.multiply(emit, own, own)
        if name not in _OF_TWO:
            return None
        other = self._pair(emit, given["other"])
        if name == "rsub":
            own, other = other, own
        other = pairs.multiply(emit, other, self._pair(emit, given.get("alpha", 1)))
        return _OF_TWO[name](emit, own, other)

    def _real_result(self, emit: Builder, node: Node) -> Node | None:
        name = operator_name(node.target)
        source = node.args[0]
        if not is_tensor(source) or not _is_complex(source):
            return None
        if name in ("abs", "sym_size") and self._is_on_the_runtime(source):
            return None
        pair = self._pair(emit, source)
        if name in ("abs", "absolute"):
            for square in [reader for reader in node.users if is_second_power(reader) and is_editable(reader)]:
                square.replace_all_uses_with(pairs.energy(emit, pair))  # type: ignore[arg-type]
            return pairs.magnitude(emit, pair, trainable=self.trainable)
        if name == "angle":
            return pairs.angle(emit, pair, trainable=self.trainable)
        if name == "view_as_real":
            return self._packed(emit, node, pair)
        if name in ("real", "imag"):
            return pairs.whole(emit, pair)[name == "imag"]
        if name in ("sym_size", "sym_numel") or (calls(node, *CASTS) and is_float32(node)):
            return emit(node.target, pairs.whole(emit, pair)[0], *node.args[1:], **node.kwargs)
        return None

    def _packed(self, emit: Builder, node: Node, pair: Pair) -> Node | None:
        """Most readers of the two parts side by side only take them apart again, or add up their squares."""
        for reader in filter(is_editable, list(node.users)):
            if calls(reader, aten.select.int) and reader.args[1] in (-1, rank(node) - 1):
                reader.replace_all_uses_with(pairs.whole(emit, pair)[reader.args[2]])  # type: ignore[index]
            elif total := _sum_of_squares(reader):
                total.replace_all_uses_with(pairs.energy(emit, pair))  # type: ignore[arg-type]
        is_a_plain_copy = calls(node, aten.view_as_real.default) and self._is_on_the_runtime(operand(node))
        return None if is_a_plain_copy else pairs.packed(emit, pair)

    def _linear_map(self, emit: Builder, node: Node) -> Pair | None:
        given = arguments(node)
        if given.get("dtype") is not None:
            return None
        sources = [each for each in node.all_input_nodes if _is_complex(each) or is_float32(each)]
        parts = {source: pairs.whole(emit, self._pair(emit, source)) for source in sources}
        numbers = [key for key in _NUMBERS_AMONG_OPERANDS.get(operator_name(node.target), ()) if _is_number(given[key])]

        def applied_to(index: int) -> Node:
            changed = dict(map_arg(given, lambda source: parts[source][index] if source in parts else source))
            changed |= {key: self._pair(emit, given[key])[index] for key in numbers}
            positional = list(changed.values())[: len(node.args)]
            return emit(node.target, *positional, **{key: changed[key] for key in node.kwargs})

        return Pair(applied_to(0), applied_to(1))

    def _product(self, emit: Builder, node: Node) -> Pair | None:
        factors = inputs_among(node.args)
        if len(factors) != 2:
            return None

        def real_product(emit: Builder, *parts: Part) -> Part:
            if 0 in parts:
                return 0.0
            in_turn = iter(parts)
            return emit(node.target, *map_arg(node.args, lambda _: next(in_turn)), **node.kwargs)

        left, right = (pairs.each_part(emit, self._pair(emit, factor), lambda part: part) for factor in factors)
        return pairs.multiply(emit, left, right, real_product)

    def _spectrogram(self, emit: Builder, node: Node) -> Pair | Node | None:
        given = arguments(node)
        window = given["window"]
        has_variable_frames = any(isinstance(given[key], Node) for key in ("n_fft", "hop_length", "win_length"))
        has_unusual_window = window is not None and (not is_float32(window) or symbolic_count(shape(window)))
        if has_variable_frames or has_unusual_window or given.get("align_to_window"):
            return None
        has_no_kernel = _is_complex(node) == _is_complex(given["self"])
        if has_no_kernel and Transform(given["n_fft"]).products_a_point > _MOST_PRODUCTS:
            return None
        source = self._pair(emit, given["self"])
        if calls(node, *_STFTS):
            result = spectrograms.stft(emit, source, given)
            return result if _is_complex(node) else self._packed(emit, node, result)
        result = spectrograms.istft(emit, source, given)
        return result if _is_complex(node) else pairs.whole(emit, result)[0]

    def _fft(self, emit: Builder, node: Node) -> Pair | Node | None:
        steps = _transforms(node)
        if not steps:
            return None
        products = max(transform.products_a_point for _, transform in steps)
        if not any(transform.has_real_side for _, transform in steps):
            limit = _MOST_PRODUCTS
        elif operand(node) in self.replaced:  # joining the parts for the kernel costs twice what the kernel does
            limit = spectrograms.MOST_INVERSE_PRODUCTS
        else:
            limit = _PRODUCTS_OF_THE_KERNEL
        if products > limit:
            return None
        result = self._pair(emit, operand(node))
        for dim, transform in steps:
            result = transform.apply(emit, result, dim)
        return result if _is_complex(node) else pairs.whole(emit, result)[0]


def _transforms(node: Node) -> list[tuple[int, Transform]]:
    """The steps of any of `torch.fft`'s transforms, each with its axis. There are none where a size is variable."""
    name = operator_name(node.target).removeprefix("fft_")
    given = arguments(node)
    is_inverse = name.startswith("i")
    dims = given["dim"]
    if dims is None:
        dims = range(-len(given["s"] or shape(node)), 0)
    dims = [dims] if isinstance(dims, int) else list(dims)
    sizes = [shape(each)[dim] for each in (node, operand(node)) for dim in dims]
    if symbolic_count(sizes) or 0 in sizes or len(node.all_input_nodes) > 1:
        return []
    asked = given.get("s") or [given.get("n")]
    steps = []
    for dim in dims:
        has_real_side = "rfft" in name and dim == dims[-1]
        points = shape(node)[dim]
        if has_real_side and not is_inverse:
            points = shape(operand(node))[dim] if asked[-1] in (None, -1) else asked[-1]
        is_divided = is_inverse != (given["norm"] == "forward")
        scale = 1 / math.sqrt(points) if given["norm"] == "ortho" else 1 / points if is_divided else 1.0
        steps.append((dim, Transform(points, is_inverse, has_real_side, scale)))
    return steps if is_inverse else steps[::-1]


def _has_plain_operands(node: Node) -> bool:
    """Other floats than float32 keep their own kernels."""
    leaves = [leaf for each in (node, *node.all_input_nodes) for leaf in pytree.tree_leaves(value(each))]
    dtypes = {leaf.dtype for leaf in leaves if isinstance(leaf, torch.Tensor)}
    return all(each in (torch.float32, torch.complex64) for each in dtypes if each.is_floating_point or each.is_complex)


def _has_the_shape_of(node: Node, pair: Pair) -> bool:
    """Not if a factor of zero has dropped the only part that had it."""
    shapes = [value(part).shape for part in pair if isinstance(part, Node)]
    if any(same_sizes(tuple(each), tuple(value(node).shape)) for each in shapes):
        return True
    return len(shapes) == 2 and same_sizes(tuple(torch.broadcast_shapes(*shapes)), tuple(value(node).shape))


def _is_number(item: object) -> bool:
    return isinstance(item, int | float | complex)


def _sum_of_squares(node: Node) -> Node | None:
    """The sum over the last axis that this square leads to."""
    total = sole_user(node)
    if not is_second_power(node) or not calls(total, aten.sum.dim_IntList) or not is_float32(total):
        return None
    given = arguments(total)
    return total if given["dim"] in ([-1], [rank(node) - 1]) and not given["keepdim"] else None


_OF_ONE: dict[str, Callable[[Builder, Pair], Pair]] = {
    **dict.fromkeys(("conj", "conj_physical"), pairs.conjugate),
    "exp": pairs.exponential,
    "square": lambda emit, pair: pairs.multiply(emit, pair, pair),
    "reciprocal": lambda emit, pair: pairs.divide(emit, Pair(1.0, 0.0), pair),
}
_OF_TWO: dict[str, Callable[[Builder, Pair, Pair], Pair]] = {
    "add": pairs.add,
    **dict.fromkeys(("sub", "subtract", "rsub"), pairs.subtract),
    **dict.fromkeys(("mul", "multiply"), pairs.multiply),
    **dict.fromkeys(("div", "divide", "true_divide"), pairs.divide),
}
