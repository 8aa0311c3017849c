"""`Dataset`: samples that are drawn evenly from a stream of any length, to fit to, to judge on and to score.

A sample's place is decided by a hash of its content. So sorted data gives the same dataset as shuffled data, and the
ranks of a distributed job can merge theirs.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from xnnquant.capture.exporting import FORWARD
from xnnquant.capture.signature import Flat, content_key
from xnnquant.runtime.dtypes import STORAGE_DTYPES
from xnnquant.runtime.targets import Call

# These are rules of thumb. The first two keep memory bounded, however long the data is.
_MOST_DRAWN = 1024
_MOST_BYTES = 256 << 20
_ENOUGH_SAMPLES = 64
_BYTES_FOR_ENOUGH = 1 << 30  # large samples get more room
_FEWEST_TO_SPARE = 8  # with fewer, the ranges need every sample
_HELD_OUT_ONE_IN = 4
_MOST_JUDGING = 64
_KEPT = 32
_LONGEST_OPENING = 256
_SHORTEST_OPENING = 12

CPU = torch.device("cpu")

State = Mapping[str, Tensor]  # the buffers that a method reads and writes, by their paths


@dataclass(frozen=True, eq=False)
class Sample:
    """One call, with the state that it found. So samples can be run in any order."""

    method: str
    inputs: Flat
    state: State = field(default_factory=dict)  # a buffer that is missing here has its first value
    number: int = 0  # its place in the user's data, for messages

    @property
    def call(self) -> Call:
        return Call(self.method, self.inputs)

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in (*self.inputs, *self.state.values()) if isinstance(leaf, Tensor))


@dataclass(frozen=True)
class Dataset:
    """Each part is in random order, so its first few samples stand for all of it.

    Attributes:
        fitted: What techniques are fitted to. It starts with the samples that hold an input's extremes.
        judging: What decides whether a technique stays.
        scored: What only the report and the check of the program see.
        covered: The judging samples that the ranges cover too, because there are so few others.
        opening: For a model with state, its first calls in their order.
        unvaried: For each method, the positions of the inputs that have one value in all fitted samples.
        judged_by_kl: The methods whose answer is a distribution over tokens. The others are judged by SQNR.
        device: Where the weights are rounded and the result is judged.
    """

    fitted: Sequence[Sample] = ()
    judging: Sequence[Sample] = ()
    scored: Sequence[Sample] = ()
    covered: Sequence[Sample] = ()
    opening: Sequence[Call] = ()
    unvaried: Mapping[str, Sequence[int]] = field(default_factory=dict)
    judged_by_kl: frozenset[str] = frozenset()
    device: torch.device = CPU

    @property
    def unseen(self) -> list[Sample]:
        """The samples that nothing is fitted to."""
        return [each for each in (*self.scored, *self.judging) if each not in self.covered]

    @property
    def everything(self) -> list[Sample]:
        return list(dict.fromkeys([*self.fitted, *self.judging, *self.scored]))

    def smaller(self) -> "Dataset":
        """For a result to keep."""
        return replace(self, fitted=self.fitted[:_KEPT], judging=self.judging[:_KEPT], scored=(), opening=())

    def only(self, *methods: str) -> "Dataset":
        def own(part: Sequence[Sample]) -> list[Sample]:
            return [sample for sample in part if sample.method in methods]

        return replace(
            self,
            fitted=own(self.fitted),
            judging=own(self.judging),
            scored=own(self.scored),
            covered=own(self.covered),
            opening=(),
        )

    def as_forward(self, method: str) -> "Dataset":
        """One method's samples, for a program that has only that method."""
        own = self.only(method)
        renamed = {sample: replace(sample, method=FORWARD) for sample in own.everything}
        return Dataset(
            fitted=[renamed[sample] for sample in own.fitted],
            judging=[renamed[sample] for sample in own.judging],
            scored=[renamed[sample] for sample in own.scored],
            covered=[renamed[sample] for sample in own.covered],
            unvaried={FORWARD: self.unvaried.get(method, ())},
        )


class Collector:
    """Sees each call once, and keeps a bounded number."""

    def __init__(self, methods: int = 1) -> None:
        self._share, self._reservoirs = 1 / methods, dict[str, _Reservoir]()
        self._opening, self._opening_bytes, self._is_opening = list[Call](), 0, True

    def add(self, call: Call, state: State, number: int, *, is_in_order: bool = False) -> None:
        """With `is_in_order`, the model has state, and its first calls are kept as a sequence too."""
        self._reservoir(call.method).add(call, state, number)
        if is_in_order and self._is_opening:
            self._opening.append(call)
            self._opening_bytes += Sample(*call).nbytes
            is_large = self._opening_bytes > _MOST_BYTES and len(self._opening) >= _SHORTEST_OPENING
            self._is_opening = not is_large and len(self._opening) < _LONGEST_OPENING

    @property
    def is_opening(self) -> bool:
        return self._is_opening

    def end_opening(self) -> None:
        self._is_opening = False

    def merge(self, others: Iterable["Collector"]) -> None:
        for other in others:
            self._opening = self._opening or other._opening
            for method, reservoir in other._reservoirs.items():
                self._reservoir(method).merge(reservoir)

    def _reservoir(self, method: str) -> "_Reservoir":
        return self._reservoirs.setdefault(method, _Reservoir(self._share))

    def dataset(self) -> Dataset:
        parts, unvaried = defaultdict[str, list[Sample]](list), {}
        for method, reservoir in self._reservoirs.items():
            split = _split(*reservoir.samples())
            unvaried[method] = _unvaried([*split["fitted"], *split["covered"]], reservoir.count)
            for name, samples in split.items():
                parts[name] += samples
        return Dataset(**parts, opening=list(self._opening), unvaried=unvaried)  # type: ignore[arg-type]


class _Reservoir:
    """The samples of one method that have the lowest hashes, and those that hold an input's extremes."""

    def __init__(self, share_of_memory: float) -> None:
        self.count, self._share = 0, share_of_memory
        self._drawn: dict[int, Sample] = {}
        self._extremes: dict[int, tuple[tuple[float, int], Sample]] = {}
        self._bytes, self._cutoff = 0, math.inf

    def add(self, call: Call, state: State, number: int) -> None:
        self.count += 1
        key = content_key(call.inputs, self.count if state else 0)  # with state, equal inputs are no repeat
        ranks = [(value, -key) for value in _extremes_of(call.inputs)]
        records = {place: rank for place, rank in enumerate(ranks) if self._is_record(place, rank)}
        if records or key < self._cutoff:
            sample = Sample(*call, {path: tensor.detach().clone() for path, tensor in state.items()}, number)
            self._extremes |= {place: (rank, sample) for place, rank in records.items()}
            self._draw(key, sample)

    def merge(self, other: "_Reservoir") -> None:
        self.count = max(self.count, other.count, len(self._drawn.keys() | other._drawn.keys()))
        self._extremes |= {place: each for place, each in other._extremes.items() if self._is_record(place, each[0])}
        for key, sample in other._drawn.items():
            self._draw(key, sample)

    def _is_record(self, place: int, rank: tuple[float, int]) -> bool:
        return place not in self._extremes or rank > self._extremes[place][0]

    def _draw(self, key: int, sample: Sample) -> None:
        if key < self._cutoff and key not in self._drawn:
            self._drawn[key], self._bytes = sample, self._bytes + sample.nbytes
        while len(self._drawn) > 1 and self._is_overfull():
            self._cutoff = max(self._drawn)
            self._bytes -= self._drawn.pop(self._cutoff).nbytes

    def _is_overfull(self) -> bool:
        room = _MOST_BYTES if len(self._drawn) > _ENOUGH_SAMPLES else _BYTES_FOR_ENOUGH
        return len(self._drawn) > _MOST_DRAWN or self._bytes > room * self._share

    def samples(self) -> tuple[list[Sample], list[Sample]]:
        """Those that hold extremes, and the others."""
        extreme = {-rank[1]: sample for rank, sample in self._extremes.values()}
        others = self._drawn.keys() - extreme.keys()
        return [extreme[key] for key in sorted(extreme)], [self._drawn[key] for key in sorted(others)]


def _extremes_of(inputs: Flat) -> list[float]:
    """For each tensor: how low and how high it goes, and its size. NaN is the most extreme, so that it is noticed."""
    found: list[float] = []
    for leaf in (leaf for leaf in inputs if isinstance(leaf, Tensor) and not leaf.is_complex()):
        low, high = map(float, _comparable(leaf).aminmax()) if leaf.numel() else (math.inf, -math.inf)
        found += [math.inf, math.inf, leaf.numel()] if math.isnan(high) else [-low, high, leaf.numel()]
    return found


def _comparable(leaf: Any) -> Any:
    is_storage_only = isinstance(leaf, Tensor) and leaf.dtype in STORAGE_DTYPES
    return leaf.double() if is_storage_only else leaf


def _split(extreme: list[Sample], others: list[Sample]) -> dict[str, list[Sample]]:
    everything = extreme + others
    held = min(len(everything) // _HELD_OUT_ONE_IN, len(others)) if len(everything) >= _FEWEST_TO_SPARE else 0
    if not held:
        return {"fitted": everything[:-1] or everything, "judging": everything[-1:], "covered": everything[-1:]}
    judging = min(held - held // _HELD_OUT_ONE_IN, _MOST_JUDGING)
    fitted, unseen = everything[:-held], everything[-held:]
    return {"fitted": fitted, "judging": unseen[:judging], "scored": unseen[judging:], "covered": []}


def _unvaried(samples: Sequence[Sample], count: int) -> list[int]:
    """Where all inputs repeat, one sample was given many times. Then only an input that holds a single value counts."""
    repeated, filled, tensors = [], [], 0
    for position, leaves in enumerate(zip(*(map(_comparable, sample.inputs) for sample in samples), strict=True)):
        if isinstance(first := leaves[0], Tensor) and first.numel():
            tensors += 1
            is_filled = all(bool((leaf == first.flatten()[0]).all()) for leaf in leaves)
            # Batches may differ in size, and one batch of equal rows has varied no more than one row.
            has_one_row = first.dim() > 1 and all(
                leaf.equal(first[:1].expand(len(leaf), *first.shape[1:])) for leaf in leaves
            )
            repeated += [position] * (is_filled or has_one_row or all(leaf.equal(first) for leaf in leaves))
            filled += [position] * (is_filled and first.numel() > 1)
    return repeated if len(repeated) < tensors else filled if count > 1 or len(filled) < tensors else []
