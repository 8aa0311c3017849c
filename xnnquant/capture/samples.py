"""Calibration data as users bring it, turned into checked samples that fit the graph."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule

from xnnquant.capture.signature import Flat, Signature, TensorInput, described, split_call
from xnnquant.errors import CalibrationError, ModelError
from xnnquant.graph.layers import weight_of
from xnnquant.graph.nodes import is_float32, operator_name
from xnnquant.graph.torch_private import pytree

EMPTY = "The calibration data is empty. Pass a few dozen real samples; a generator can be read only once."


def additive_masks(module: GraphModule) -> set[int]:
    """The positions of the inputs that reach only a softmax before any layer, and so may hold minus infinity."""
    fates: dict[Any, set[str]] = {}
    for node in reversed(module.graph.nodes):
        name = operator_name(node.target)
        if "softmax" in name or "attention" in name:
            fates[node] = {"softmax"}
        elif weight_of(node) or node.op == "output":
            fates[node] = {"layer"}
        else:
            fates[node] = set().union(*(fates[user] for user in node.users)) if is_float32(node) else set()
    return {index for index, node in enumerate(module.graph.find_nodes(op="placeholder")) if fates[node] == {"softmax"}}


def check_sample(signature: Signature, flat: Flat, masks: set[int]) -> Flat:
    flat = signature.check(flat, CalibrationError)
    for index, (leaf, wanted) in enumerate(zip(flat, signature.inputs, strict=True)):
        if isinstance(wanted, TensorInput) and leaf.is_floating_point():
            usable = leaf.isfinite() | leaf.isneginf() if index in masks else leaf.isfinite()
            if not usable.all():
                raise CalibrationError(
                    f"The input {wanted.name!r} holds {'NaN' if leaf.isnan().any() else 'infinite'} values, and "
                    "ranges need finite data. Remove or repair that sample."
                )
    return flat


def as_iterable(calibration: Any) -> Iterable[Any]:
    if isinstance(calibration, Tensor | np.ndarray | Mapping):
        return [calibration]  # one batch
    if isinstance(calibration, str | bytes) or not (
        isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")
    ):
        raise CalibrationError(
            f"Calibration data must be an iterable of input tuples, tensors or keyword dicts, and this is a "
            f"{type(calibration).__name__}."
        )
    return calibration


def samples_of_call(
    signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any], masks: set[int]
) -> Iterator[Flat]:
    """One call's inputs, cut to the graph's batch size."""
    flat = signature.flatten(args, kwargs, CalibrationError)
    return (check_sample(signature, batch, masks) for batch, _ in _rebatched(signature, flat))


def read_samples(calibration: Any, signature: Signature, masks: set[int]) -> Iterator[tuple[int, Flat]]:
    count = 0
    for count, sample in enumerate(as_iterable(calibration), 1):
        flat = flatten_sample(signature, sample, count - 1)
        with _naming_sample(count - 1):
            yield from ((count - 1, check_sample(signature, each, masks)) for each, _ in _rebatched(signature, flat))
    if not count:
        raise CalibrationError(EMPTY)


def flatten_sample(signature: Signature, sample: Any, index: int) -> Flat:
    with _naming_sample(index):
        args, kwargs, _ = split_labels(signature, *split_call(sample))
        return signature.flatten(args, kwargs, CalibrationError)


@contextlib.contextmanager
def _naming_sample(index: int) -> Iterator[None]:
    try:
        yield
    except CalibrationError as error:
        raise CalibrationError(f"Calibration sample {index}: {error}") from None


def wrong_size(signature: Signature, flat: Flat, index: int) -> str:
    """A sentence on the first tensor that does not fit even once its batch is cut, or nothing."""
    batch, _ = next(_rebatched(signature, flat))
    for leaf, given, wanted in zip(batch, flat, signature.inputs, strict=True):
        if isinstance(wanted, TensorInput) and isinstance(leaf, Tensor) and leaf.shape != wanted.sizes:
            return f"Calibration sample {index}, input {wanted.name!r}: expected {wanted}, got {described(given)}."
    return ""


def snapshot(sample: Any) -> Any:
    """A sample that stays as it is, though its source fills the same memory again."""
    sample = dict(sample) if isinstance(sample, Mapping) else sample
    sample = pytree.tree_map_only(np.ndarray, np.copy, sample)
    return pytree.tree_map_only(Tensor, lambda leaf: leaf.detach().clone(), sample)


def split_labels(
    signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any], dict[int | str, Any]]:
    """The inputs, and by key or position what a DataLoader's batch has besides: more keys, or one last item."""
    names = set(signature.names)
    if kwargs.keys() > names:
        return args, {name: kwargs[name] for name in signature.names}, {k: kwargs[k] for k in kwargs if k not in names}
    if len(args) == 2 and isinstance(args[0], Mapping) and args[0].keys() >= names:
        return split_labels(signature, (), dict(args[0]))
    return (args[:-1], kwargs, {len(names): args[-1]}) if len(args) == len(names) + 1 else (args, kwargs, {})


def _rebatched(signature: Signature, flat: Flat) -> Iterator[tuple[Flat, int | None]]:
    """Cut a batch to the graph's size, with each piece's count of real rows. A short piece repeats its rows."""
    pairs = list(zip(flat, signature.inputs, strict=True))
    misfits = {
        index: (len(leaf), wanted.sizes[0])
        for index, (leaf, wanted) in enumerate(pairs)
        if isinstance(wanted, TensorInput) and isinstance(leaf, Tensor)
        if not wanted.admits(leaf) and wanted.admits(leaf, first_dim=1) and leaf.dim() and len(leaf)
    }
    if len(set(misfits.values())) != 1:
        yield flat, None
        return
    have, wanted = next(iter(misfits.values()))
    size = (
        wanted
        if isinstance(wanted, int)
        else wanted.factor * min(max(have, wanted.low), wanted.high or have) + wanted.offset
    )
    for start in range(0, have, size):
        rows = start + torch.arange(size) % min(size, have - start)
        yield [leaf[rows] if index in misfits else leaf for index, leaf in enumerate(flat)], min(size, have - start)


def run_in_batches(signature: Signature, flat: Flat, run: Callable[[Flat], list[Any]]) -> list[Any]:
    """The flat outputs for a batch of any size."""
    pieces = []
    for batch, rows in _rebatched(signature, flat):
        outputs = run(batch)
        if rows is None:
            return outputs
        size = next(len(piece) for piece, whole in zip(batch, flat, strict=True) if piece is not whole)
        if not all(output is None or getattr(output, "shape", ())[:1] == (size,) for output in outputs):
            raise ModelError("An output does not start with the batch, so each call needs the example's batch size.")
        pieces.append([None if output is None else output[:rows] for output in outputs])
    return [None if parts[0] is None else torch.cat(parts) for parts in zip(*pieces, strict=True)]


def carried_over(state: Sequence[str], earlier_samples: int, *, has_parts: bool = False) -> str:
    if not state or not earlier_samples:
        return ""
    way = "pass a model" if has_parts else "use quantize_submodules on a model"
    return (
        f"Its state ({', '.join(map(repr, state[:3]))}) carries over from sample to sample, so the {earlier_samples} "
        f"before may have filled a cache. Pass no more samples than it holds, or {way} "
        "whose forward resets the state and then runs a whole sequence. "
    )
