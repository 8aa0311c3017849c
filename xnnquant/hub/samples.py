"""The user's samples: splitting them so that none fitted is reported on."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xnnquant.engine.calibration.dataset import CPU, Dataset, Sample

_FITTED_BY_AN_ENCODER = 3  # a picture or a clip has about a thousand rows, and costs as much as that many tokens


class Split(NamedTuple):
    fitted: list[Any]  # what the techniques and the ranking of layers are fitted to
    judging: list[Any]  # what decides whether a technique stays
    choosing: list[Any]  # what a search holds to `max_kl`
    reported: list[Any]  # what only the report and the checks of the finished program see


class Counts(NamedTuple):
    """How many samples each part of a `Split` wants."""

    fitted: int
    judging: int
    choosing: int
    reported: int


# Makes so many samples to shape the program, and so many others for the report.
MakeUp = Callable[[int, int], tuple[Sequence[Any], Sequence[Any]]]


def shuffled(items: Sequence[Any]) -> list[Any]:
    """In the same order on each run."""
    order = torch.randperm(len(items), generator=torch.Generator().manual_seed(0))
    return [items[index] for index in order.tolist()]


def split_samples(own: Sequence[Any], make_up: MakeUp, wanted: Counts, held_out_share: Fraction) -> Split:
    """The report gets the first `held_out_share` of the user's samples, a search the next, and the engine the others.

    Made-up ones fill up the parts that shape the program. The report gets such only where the user gave none.
    """
    held_out_count = math.ceil(held_out_share * len(own))
    judging_count = min(len(own) * wanted.judging // sum(wanted), wanted.judging)
    left = iter(own)
    reported = list(itertools.islice(left, min(held_out_count, wanted.reported)))
    choosing = list(itertools.islice(left, min(held_out_count, wanted.choosing)))
    judging = list(itertools.islice(left, judging_count))
    fitted = list(left)

    lacks = [
        (choosing, wanted.choosing - len(choosing)),
        (judging, wanted.judging - len(judging)),
        (fitted, max(wanted.fitted - len(fitted), 0)),
    ]
    missing_count = sum(count for _, count in lacks)
    if missing_count:
        made_up, for_the_report = make_up(missing_count, 0 if own else wanted.reported)
        reported += for_the_report
        spare = iter(made_up)
        for part, count in lacks:
            part += itertools.islice(spare, count)
    return Split(fitted, judging, choosing, reported)


def decoder_dataset(fitted: Sequence[Sample], judging: Sequence[Sample], device: torch.device = CPU) -> Dataset:
    """For a method that gives logits."""
    return Dataset(fitted, judging, judged_by_kl=frozenset({fitted[0].method}), device=device)


def with_an_encoder(dataset: Dataset, method: str, fitted: Sequence[Tensor], judging: Sequence[Tensor]) -> Dataset:
    """Adds a method that takes one picture or clip, and needs only a few of them."""
    few = [Sample(method, [each]) for each in fitted[:_FITTED_BY_AN_ENCODER]]
    last = Sample(method, [judging[-1]])
    return dataclasses.replace(dataset, fitted=[*dataset.fitted, *few], judging=[*dataset.judging, last])
