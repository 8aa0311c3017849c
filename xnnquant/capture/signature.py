"""How an exported graph is called, and whether a sample fits it."""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx import GraphModule

from xnnquant.capture import recurrent_layers
from xnnquant.capture.widening import as_dtype, is_torchaos
from xnnquant.errors import ModelError, XnnquantError, summary
from xnnquant.graph.layouts import is_channels_last
from xnnquant.graph.nodes import affine_form, value
from xnnquant.graph.torch_private import assume, call_structure, pytree, size_range
from xnnquant.graph.tracing import any_batch_size

Flat = list[Any]  # the leaves of one call's arguments, in the graph's order
Axis = tuple[int, int]  # an input's position, and one of its dimensions


def _from_numpy(leaf: object) -> object:
    is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"  # labels may be strings
    return torch.from_numpy(np.array(leaf)) if is_numeric else leaf


def leaf_names(name: str, tree: object) -> list[str]:
    """`name`, followed by the keys and indices that lead to each leaf: 'pair_0' for pair[0]."""
    paths = [pytree.keystr(path) for path, _ in pytree.tree_flatten_with_path(tree)[0]]
    return ["_".join([name, *re.findall(r"\w+", path)]) for path in paths]


def split_call(sample: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple or list is positional arguments, a mapping keyword arguments, and all else the only argument."""
    sample = dict(sample) if isinstance(sample, Mapping) else sample
    sample = pytree.tree_map(_from_numpy, sample)
    if isinstance(sample, dict):
        return (), sample
    return (tuple(sample) if isinstance(sample, tuple | list) else (sample,)), {}


@dataclass(frozen=True)
class Variable:
    """A size that may vary: factor * symbol + offset, with the symbol in [low, high]."""

    symbol: str
    low: int
    high: int | None
    traced: int  # the size that export saw, which is also the program's limit where there is no `high`
    factor: int = 1
    offset: int = 0

    @property
    def largest(self) -> int:
        return self.factor * self.high + self.offset if self.high else self.traced

    def admits(self, size: int) -> bool:
        count, rest = divmod(size - self.offset, self.factor)
        # Export records a least size of 2 where the user gave none, and its graphs hold for 1 as well.
        return not rest and (1 if self.low <= 2 else self.low) <= count <= (self.high or math.inf)

    def __str__(self) -> str:
        return f"{self.factor * self.low + self.offset}..{self.high * self.factor + self.offset if self.high else ''}"


@dataclass(frozen=True)
class TensorInput:
    name: str
    dtype: torch.dtype
    sizes: tuple[int | Variable, ...]
    is_channels_last: bool

    def __str__(self) -> str:
        return f"{self.dtype} [{', '.join(map(str, self.sizes))}]"

    def empty(self, sizes: Sequence[int]) -> Tensor:
        layout = torch.channels_last if self.is_channels_last else torch.contiguous_format
        return torch.empty(sizes, dtype=self.dtype, memory_format=layout)

    def admits(self, tensor: Tensor, first_dim: int = 0) -> bool:
        pairs = zip(self.sizes[first_dim:], tensor.shape[first_dim:], strict=False)
        fits = all(size == wanted if isinstance(wanted, int) else wanted.admits(size) for wanted, size in pairs)
        return fits and tensor.dtype == self.dtype and tensor.dim() == len(self.sizes)


def content_key(inputs: Flat, salt: int = 0) -> int:
    """A hash of the values, which is the same in every process."""
    digest = hashlib.sha256(str([salt, *(getattr(leaf, "shape", leaf) for leaf in inputs)]).encode())
    for leaf in inputs:
        if isinstance(leaf, Tensor):
            plain = leaf.dequantize() if is_torchaos(leaf) else leaf  # a quantized weight has no bytes to view
            digest.update(plain.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return int.from_bytes(digest.digest()[:8])


def described(leaf: object) -> str:
    return f"{leaf.dtype} {list(leaf.shape)}" if isinstance(leaf, Tensor) else type(leaf).__name__


def size_up_to(largest: int) -> Any:
    """An entry of `dynamic_shapes`. Export counts from 2, so a limit of 2 would fix the size."""
    return Dim.DYNAMIC(min=2, max=max(largest, 3))


def is_variable(spec: object) -> bool:
    return isinstance(spec, TensorInput) and any(isinstance(size, Variable) for size in spec.sizes)


@dataclass(frozen=True)
class Signature:
    names: tuple[str, ...]
    in_spec: Any
    out_spec: Any
    inputs: tuple[Any, ...]  # for each leaf, a TensorInput, or the constant that export baked in
    widened: frozenset[torch.dtype] = frozenset()  # the model's own dtypes, which stand for float32

    @staticmethod
    def of(module: GraphModule, widened: frozenset[torch.dtype] = frozenset()) -> "Signature":
        structure = call_structure(module.graph)
        fakes = [value(node) for node in module.graph.find_nodes(op="placeholder")]
        args, kwargs = pytree.tree_unflatten(fakes, structure.in_spec)
        given = dict(zip(structure.orig_args, args, strict=False)) | kwargs
        inputs = []
        for name, fake in zip((name for item in given.items() for name in leaf_names(*item)), fakes, strict=True):
            if isinstance(fake, Tensor):
                sizes = tuple(size if isinstance(size, int) else _variable(size) for size in fake.shape)
                fake = TensorInput(name, fake.dtype, sizes, is_channels_last(fake))
            inputs.append(_variable(fake) if isinstance(fake, torch.SymInt) else fake)
        return Signature(tuple(structure.orig_args), structure.in_spec, structure.out_spec, tuple(inputs), widened)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any], error: type[XnnquantError] = ModelError) -> Flat:
        given = dict(zip(self.names, args, strict=False)) | dict(kwargs)
        if len(args) + len(kwargs) != len(self.names) or given.keys() != set(self.names):
            raise error(
                f"The model takes the inputs {', '.join(self.names)}, and got {len(args)} positional ones"
                f"{''.join(f' and {name!r}' for name in kwargs)}. Pass what the example inputs have."
            )
        positional, keywords = self.unflatten([None] * len(self.inputs))
        call = tuple(given[name] for name in self.names[: len(positional)]), {name: given[name] for name in keywords}
        try:
            leaves = self.in_spec.flatten_up_to(call)
        except (ValueError, TypeError) as cause:
            raise error(f"The inputs are not nested like the example inputs. {summary(cause)}") from cause
        return [as_dtype(leaf, self.widened) if self.widened else leaf for leaf in map(_from_numpy, leaves)]

    @property
    def output_names(self) -> list[str]:
        return leaf_names("output", pytree.tree_unflatten(range(self.out_spec.num_leaves), self.out_spec))

    def variables(self) -> list[Variable]:
        """The sizes of the input tensors that may vary."""
        return list(self.variable_axes().values())

    def variable_axes(self) -> dict[Axis, Variable]:
        return {
            (position, dim): size
            for position, spec in enumerate(self.inputs)
            if isinstance(spec, TensorInput)
            for dim, size in enumerate(spec.sizes)
            if isinstance(size, Variable)
        }

    def with_room_for(self, samples: Sequence[Flat]) -> "Signature":
        """A size without a limit has room for what export sees, so let that be the largest of these samples."""

        def widened(position: int, dim: int, size: int | Variable) -> int | Variable:
            if isinstance(size, int) or size.high:
                return size
            return replace(size, traced=max([size.traced, *(each[position].shape[dim] for each in samples)]))

        inputs = [
            replace(spec, sizes=tuple(widened(position, *each) for each in enumerate(spec.sizes)))
            if is_variable(spec)
            else spec
            for position, spec in enumerate(self.inputs)
        ]
        return replace(self, inputs=tuple(inputs))

    def unflatten(self, flat: Flat) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return pytree.tree_unflatten(flat, self.in_spec)

    def by_name(self, flat: Flat) -> dict[str, Any]:
        args, kwargs = self.unflatten(flat)
        return dict(zip(self.names, args, strict=False)) | kwargs

    def check(self, flat: Flat, error: type[XnnquantError] = ModelError) -> Flat:
        """The same inputs, on the CPU and in the memory layout that the program expects."""
        checked = []
        for leaf, wanted in zip(flat, self.inputs, strict=True):
            if isinstance(wanted, TensorInput):
                if not isinstance(leaf, Tensor) or not wanted.admits(leaf):
                    raise error(
                        f"The input {wanted.name!r} has the wrong dtype or shape: expected {wanted}, got "
                        f"{described(leaf)}. Match the example inputs, or pass dynamic_shapes for the sizes that vary."
                    )
                # `contiguous` would keep the arbitrary strides of size-1 dimensions, which the runtime refuses.
                leaf = wanted.empty(leaf.shape).copy_(leaf.detach())
            elif not isinstance(wanted, Variable) and (isinstance(leaf, Tensor) or leaf != wanted):
                raise error(f"Export fixed an input at {wanted!r}, and it is now {leaf!r}. Pass the example's value.")
            checked.append(leaf)
        return checked

    def call(self, module: nn.Module, flat: Flat) -> Any:
        """Inputs are copied, since a model may write to them."""
        args, kwargs = self.unflatten(pytree.tree_map_only(Tensor, Tensor.clone, flat))
        with torch.no_grad():
            return module(*args, **kwargs)

    @any_batch_size()
    def export(self, module: GraphModule, example: Flat) -> ExportedProgram:
        """Export a graph that has this signature, with the same sizes left variable. The graph is edited for that."""
        named = {size.symbol: size for size in self.variables() if (size.factor, size.offset) != (1, 0)}
        roots = {symbol: Dim(symbol, min=size.low, max=size.high) for symbol, size in named.items()}

        def dim(size: Variable) -> Any:
            if size.symbol in roots:
                return size.factor * roots[size.symbol] + size.offset
            return Dim.AUTO(min=size.low, max=size.high)

        shapes, example = ShapesCollection(), list(example)
        for index, wanted in enumerate(self.inputs):
            if is_variable(wanted):  # an example's size of 1 would be taken for a fixed one
                pairs = zip(example[index].shape, wanted.sizes, strict=True)
                example[index] = leaf = wanted.empty([max(given, getattr(size, "traced", 0)) for given, size in pairs])
                shapes[leaf] = {axis: dim(size) for axis, size in enumerate(wanted.sizes) if isinstance(size, Variable)}
        _join_equal_sizes(module, self.inputs)
        return recurrent_layers.export(module, *self.unflatten(example), shapes if len(shapes) else None)


def _join_equal_sizes(module: GraphModule, inputs: Sequence[Any]) -> None:
    """Left apart, they can give sizes that lowering cannot bound. A shared `Dim` would allow them no new guard."""
    nodes = module.graph.find_nodes(op="placeholder")
    first: dict[Variable, tuple[Any, int]] = {}
    for node, wanted in zip(nodes, inputs, strict=True):
        for axis, size in enumerate(getattr(wanted, "sizes", ())):
            if isinstance(size, Variable) and first.setdefault(size, (node, axis)) != (node, axis):
                with module.graph.inserting_after(nodes[-1]):
                    module.graph.call_function(_assume_equal, (*first[size], node, axis))
    module.recompile()


def _assume_equal(one: Tensor, axis: int, other: Tensor, other_axis: int) -> None:
    assume(one.shape[axis] == other.shape[other_axis])


def _variable(size: torch.SymInt) -> int | Variable:
    expression = size.node.expr
    if not expression.free_symbols:
        return int(expression)
    traced = int(size.node.hint or 2)
    if form := affine_form(size):
        symbol, factor, offset = form
        return Variable(str(symbol), *size_range(size, symbol), traced, factor, offset)
    return Variable(str(expression), *size_range(size, expression), traced)
