"""The calls that verification makes of a method. An app loads it once, and then calls it with data of any size."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from xnnquant.backend.targets import Call
from xnnquant.capture.signature import Flat, Signature, TensorInput, Variable
from xnnquant.graph.torch_private import pytree

_MOST_SAMPLES = 3
_CALLS_WITH_STATE = 12
_MOST_JOINT_GROWTH = 16  # all sizes at their largest together are tried if that is at most this many samples' worth

Counts = Mapping[str, int]  # a value for each symbol


def sample_calls(recorded: Sequence[Call], examples: Mapping[str, Flat], *, has_state: bool) -> list[Call]:
    """The recorded calls in their order, and the examples. With state they repeat, since a fault may show late."""
    counts, calls = Counter[str](), []
    for call in recorded:
        counts[call.method] += 1
        if has_state or counts[call.method] <= _MOST_SAMPLES:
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
    signature: Signature, sample: Flat, capacities: Mapping[int, Sequence[int]], *, from_one: bool
) -> list[Flat]:
    """Middling sizes, slightly larger ones, each size at its largest, all at their smallest, and middling ones again.

    The runtime plans its memory on the first call. A fault in that shows best on slight growth, and not from size 1.

    Args:
        capacities: For the position of each variable input, the sizes that the program has room for.
        from_one: Start at 1 where the range starts at 2, which is what export records for a Dim without a `min`.
    """
    declared: dict[str, int] = {}
    most: dict[str, int] = {}
    derived = set()
    for position, capacity in capacities.items():
        for size, room in zip(signature.inputs[position].sizes, capacity, strict=True):
            if isinstance(size, Variable) and size.symbol.isidentifier():
                declared[size.symbol] = max(size.low, 1)
                limit = min((room - size.offset) // size.factor, size.high or room)
                most[size.symbol] = min(most.get(size.symbol, limit), limit)
                if (size.factor, size.offset) != (1, 0):
                    derived.add(size.symbol)
    if not declared:
        return []
    least = {symbol: 1 if from_one and low == 2 and symbol not in derived else low for symbol, low in declared.items()}
    middle = {symbol: min(math.isqrt(low * most[symbol]) | 1, most[symbol]) for symbol, low in declared.items()}
    steps = [middle, {symbol: min(count + 1, most[symbol]) for symbol, count in middle.items()}]
    steps += [least | {symbol: count} for symbol, count in most.items()]
    if _growth(signature, sample, most) <= _MOST_JOINT_GROWTH:
        steps.append(most)
    return [_resized(signature, sample, counts) for counts, _ in itertools.groupby([*steps, least, middle])]


def _sizes(spec: TensorInput, leaf: Tensor, counts: Counts) -> list[int]:
    return [
        size.factor * counts[size.symbol] + size.offset if isinstance(size, Variable) and size.symbol in counts else had
        for size, had in zip(spec.sizes, leaf.shape, strict=True)
    ]


def _growth(signature: Signature, sample: Flat, counts: Counts) -> float:
    pairs = [(spec, leaf) for spec, leaf in zip(signature.inputs, sample, strict=True) if isinstance(leaf, Tensor)]
    return max(torch.Size(_sizes(spec, leaf, counts)).numel() / max(leaf.numel(), 1) for spec, leaf in pairs)


def _resized(signature: Signature, sample: Flat, counts: Counts) -> Flat:
    """The sample cropped or tiled, so that its values stay real ones: token ids stay in the vocabulary."""
    resized = []
    for spec, leaf in zip(signature.inputs, sample, strict=True):
        if isinstance(leaf, Tensor) and leaf.numel():
            sizes = _sizes(spec, leaf, counts)
            for dim, size in enumerate(sizes):
                leaf = leaf.index_select(dim, torch.arange(size) % leaf.shape[dim])
            leaf = spec.empty(sizes).copy_(leaf)
        resized.append(leaf)
    return resized


def describe(inputs: Flat) -> str:
    return ", ".join(str(list(leaf.shape)) for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, Tensor))
