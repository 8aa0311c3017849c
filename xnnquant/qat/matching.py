"""Recognize the recorded calls of the deployed model among those that a training loop makes.

Training may take other branches, and a loop may call submodules in an order of its own. What the deployed model never
calls, such as an auxiliary head or a loss, has no counterpart.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from xnnquant.qat.calls import Line
from xnnquant.qat.recording import RecordedCall

NO_LAYER, UNKNOWN_LAYER = -1, 1 << 30


class Origin(NamedTuple):
    """What is known of a tensor that a prepared model made."""

    layer: int = NO_LAYER  # the position of the last layer that it depends on
    rounded_by: frozenset[str] = frozenset()  # the fake quantizers that it has passed since


_UNKNOWN = Origin()
_origins: dict[int, tuple[object, Origin]] = {}  # beside the tensors, so that none carries it into a file


def origin_of(tensor: Tensor) -> Origin:
    return _origins.get(id(tensor), (None, _UNKNOWN))[1]


def set_origin(tensor: Tensor, origin: Origin) -> None:
    if origin != _UNKNOWN and not isinstance(tensor, nn.Parameter):
        key, forget = id(tensor), _origins.pop
        _origins[key] = weakref.ref(tensor, lambda _: forget(key, None)), origin


class Clues(NamedTuple):
    lines: tuple[Line, ...]
    layers: tuple[int, ...]  # for each operand, the last layer that it depends on
    numbers: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Counterpart:
    position: int
    is_layer: bool
    clues: Clues


def counterparts_by_place(
    calls: Sequence[RecordedCall], layers: Collection[int], wanted: Collection[int]
) -> dict[tuple[str, str], list[Counterpart]]:
    """By module and function. The others in the place of a `wanted` call or a layer are kept, to tell them apart."""
    places, last_layers = defaultdict(list), list[int]()
    for position, call in enumerate(calls):
        upstream = tuple(NO_LAYER if producer is None else last_layers[producer] for producer in call.producers)
        last_layers.append(position if position in layers else max(upstream, default=NO_LAYER))
        clues = Clues(call.lines, upstream, call.numbers)
        places[call.module, call.name].append(Counterpart(position, position in layers, clues))
    return {
        place: found
        for place, found in places.items()
        if any(each.is_layer or each.position in wanted for each in found)
    }


class Setting(NamedTuple):
    """The call of a module that a function is called in."""

    is_leaf: bool  # so the lines that lead there may all be its caller's
    is_direct: bool  # not from within the model's `forward`
    taken: set[Counterpart]


def best_match(
    candidates: Sequence[Counterpart], seen: Clues, setting: Setting, uses: Counter[int]
) -> Counterpart | None:
    """Those that no clue tells apart take turns. So a module that training calls more often shares their ranges."""
    for found in _from_strict_to_loose(candidates, seen, setting):
        if found:
            best = min(found, key=lambda each: uses[each.position])
            uses[best.position] += 1
            setting.taken.add(best)
            return best
    return None


def _from_strict_to_loose(
    candidates: Sequence[Counterpart], seen: Clues, setting: Setting
) -> Iterator[list[Counterpart]]:
    same_way = [each for each in candidates if seen.lines[: len(each.clues.lines)] == each.clues.lines]
    same_inputs = [each for each in candidates if each.clues.layers == seen.layers]
    yield [each for each in same_way if each in same_inputs]
    yield same_way
    same_line = [each for each in candidates if each.clues.lines[:1] == seen.lines[:1]]
    yield [each for each in same_line if each in same_inputs]
    # Each mode may have a line of its own.
    yield [each for each in same_inputs if each.clues.numbers == seen.numbers and each not in setting.taken]
    is_astray = all(layer == UNKNOWN_LAYER for layer in seen.layers)
    yield [each for each in same_line if each.is_layer or not is_astray]
    yield [each for each in candidates if setting.is_leaf and (each.is_layer or (setting.is_direct and not is_astray))]
