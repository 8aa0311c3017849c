"""The calls that verification makes of a method. An app loads it once, and then calls it with data of any size."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence, Set

import torch
from torch import Tensor

from xnnquant.capture.exporting import Captured
from xnnquant.capture.signature import Flat, Signature, TensorInput, Variable, is_variable
from xnnquant.engine.calibration.dataset import Sample
from xnnquant.graph.torch_private import pytree
from xnnquant.runtime.targets import Call

_MOST_SAMPLES = 3
_CALLS_WITH_STATE, _LONGEST_RUN = 12, 6  # of each method, and of one method among several
MOST_GROWTH = 16  # all sizes at their largest together are tried if that is at most this many samples' worth

Counts = Mapping[str, int]  # a value for each symbol


def sample_calls(recorded: Sequence[Call], examples: Mapping[str, Flat], *, has_state: bool) -> list[Call]:
    """The recorded calls in their order, and the examples. With state they repeat, since a fault may show late."""
    counts, calls = Counter[str](), list[Call]()
    for call in recorded:
        run = sum(each.method == call.method for each in calls[-_LONGEST_RUN:])
        is_long_run = len(examples) > 1 and run == _LONGEST_RUN
        if counts[call.method] < (_CALLS_WITH_STATE if has_state else _MOST_SAMPLES) and not is_long_run:
            counts[call.method] += 1
            calls.append(call)
    for method, example in examples.items():
        own = [call.inputs for call in calls if call.method == method]
        if not any(is_same(example, inputs) for inputs in own):
            calls.append(Call(method, example))
        if all(is_same(example, inputs) for inputs in own):
            calls.append(Call(method, [_other_values(leaf) for leaf in example]))
    return [calls[index % len(calls)] for index in range(max(len(calls), _CALLS_WITH_STATE * has_state))]


def is_same(first: Flat, second: Flat) -> bool:
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True) if isinstance(a, Tensor))


def _other_values(leaf: object) -> object:
    is_data = isinstance(leaf, Tensor) and leaf.is_floating_point()
    return torch.empty_like(leaf).copy_(leaf.roll(1)) if is_data else leaf  # type: ignore[arg-type, attr-defined]


def size_calls(
    methods: Mapping[str, Captured], real: Sequence[Call], seen: Sequence[Call]
) -> tuple[list[Call], list[Call]]:
    """Calls across the range of each variable size, and calls below it.

    They are made from the `real` calls. A size that is 1 in any call that was `seen` has that in its range.
    """
    first, within, below = {call.method: call.inputs for call in reversed(real)}, list[Call](), list[Call]()
    for name, method in methods.items():
        ones = {
            symbol for call in seen if call.method == name for symbol in symbols_at_one(method.signature, call.inputs)
        }
        for found, steps in zip(
            (within, below), size_steps(method.signature, first[name], method.from_one | ones), strict=True
        ):
            found += [Call(name, resized(method.signature, first[name], counts)) for counts in steps]
    return within, below


def size_steps(signature: Signature, sample: Flat, from_one: Set[str]) -> tuple[list[Counts], list[Counts]]:
    """Middling sizes, slightly larger ones, each size at its largest, the smallest, and middling ones again.

    The runtime plans its memory on the first call. A fault in that shows best on slight growth, and not from size 1.
    """
    sizes = [size for size in signature.variables() if size.symbol.isidentifier()]
    if not sizes:
        return [], []
    declared = {size.symbol: max(size.low, 1) for size in sizes}
    most = {size.symbol: (size.largest - size.offset) // size.factor for size in sizes}
    least = {symbol: 1 if symbol in from_one else low for symbol, low in declared.items()}
    middle = {symbol: min(math.isqrt(low * most[symbol]) | 1, most[symbol]) for symbol, low in declared.items()}
    steps = [middle, {symbol: min(count + 1, most[symbol]) for symbol, count in middle.items()}]
    steps += [least | {symbol: count} for symbol, count in most.items()]
    if growth(signature, sample, most) <= MOST_GROWTH:
        steps.append(most)
    steps += [*(middle | {symbol: 1} for symbol in least if least[symbol] == 1), least, middle]
    below = [middle | {symbol: count} for symbol, low in least.items() if low > 1 for count in sorted({1, low - 1})]
    return [counts for counts, _ in itertools.groupby(steps)], list(below)


def symbols_at_one(signature: Signature, inputs: Flat) -> set[str]:
    return {
        size.symbol
        for spec, leaf in zip(signature.inputs, inputs, strict=True)
        for size, had in (zip(spec.sizes, leaf.shape, strict=True) if is_variable(spec) else ())
        if isinstance(size, Variable) and had == size.factor + size.offset
    }


def sizes_at_one(methods: Mapping[str, Captured], call: Call) -> set[str]:
    """The symbols of the variable sizes that are 1 in this call."""
    return symbols_at_one(methods[call.method].signature, call.inputs)


def _sizes(spec: TensorInput, leaf: Tensor, counts: Counts) -> list[int]:
    return [
        size.factor * counts[size.symbol] + size.offset if isinstance(size, Variable) and size.symbol in counts else had
        for size, had in zip(spec.sizes, leaf.shape, strict=True)
    ]


def growth(signature: Signature, sample: Flat, counts: Counts) -> float:
    pairs = [(spec, leaf) for spec, leaf in zip(signature.inputs, sample, strict=True) if isinstance(leaf, Tensor)]
    return max(torch.Size(_sizes(spec, leaf, counts)).numel() / max(leaf.numel(), 1) for spec, leaf in pairs)


def resized(signature: Signature, sample: Flat, counts: Counts) -> Flat:
    """The sample cropped or tiled, so that its values stay real ones: token ids stay in the vocabulary."""
    tiled = [
        _tiled(leaf, spec.empty(_sizes(spec, leaf, counts))) if isinstance(leaf, Tensor) and leaf.numel() else leaf
        for spec, leaf in zip(signature.inputs, sample, strict=True)
    ]
    _mend_offsets(signature, sample, tiled)
    return tiled


def resized_like(sample: Flat, other: Flat) -> Flat:
    """The same, to the sizes of another sample."""
    return [
        _tiled(leaf, torch.empty_like(like)) if isinstance(leaf, Tensor) and leaf.numel() else like
        for leaf, like in zip(sample, other, strict=True)
    ]


def _mend_offsets(signature: Signature, sample: Flat, tiled: Flat) -> None:
    """Offsets into a list of ids must rise and stay within it. An EmbeddingBag answers others with any numbers."""
    lists = [index for index, leaf in enumerate(sample) if _holds_integers(leaf)]
    for place, index in enumerate(lists):
        old = sample[index]
        if old[..., 0].any() or (old.diff() < 0).any():
            continue
        nearest_first = [*reversed(lists[:place]), *lists[place + 1 :]]  # ids usually come just before their offsets
        ids = next((other for other in nearest_first if sample[other].shape[-1] >= old.max()), None)
        if ids is None or signature.inputs[ids].sizes[-1] == signature.inputs[index].sizes[-1]:  # a mask, or positions
            continue
        length = tiled[ids].shape[-1]
        new = tiled[index].copy_(tiled[index].clamp(max=length).sort().values)
        if (old[..., -1] == sample[ids].shape[-1]).all() and new.shape[-1] > 1:
            new[..., -1] = length


def _holds_integers(leaf: object) -> bool:
    is_filled = isinstance(leaf, Tensor) and leaf.dim() > 0 and leaf.numel() > 0
    return is_filled and leaf.dtype in (torch.int32, torch.int64)  # type: ignore[attr-defined]


def _tiled(tensor: Tensor, room: Tensor) -> Tensor:
    for dim, size in enumerate(room.shape):
        tensor = tensor.index_select(dim, torch.arange(size) % tensor.shape[dim])
    return room.copy_(tensor)


def ascending(sequence: Sequence[Call], most: int) -> list[Call]:
    """For each method whose sizes vary, at most so many of its calls, from the smallest to the largest."""
    found = []
    for method in dict.fromkeys(call.method for call in sequence):
        by_size = {describe(call.inputs): call for call in sequence if call.method == method}
        own = sorted(by_size.values(), key=lambda call: Sample(*call).nbytes)
        if len(own) > 1:
            places = torch.linspace(0, len(own) - 1, min(most, len(own))).round().long()
            found += [own[place] for place in places]
    return found


def describe(inputs: Flat) -> str:
    return ", ".join(str(list(leaf.shape)) for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, Tensor))


def list_sizes(sequence: Sequence[Call]) -> str:
    sizes = [describe(call.inputs) for call in sequence]
    numbered = "; ".join(f"{count}: {each}" for count, each in enumerate(sizes, 1))
    return f"The calls had the sizes {numbered}.\n" if len(set(sizes)) > 1 else ""
