"""The user's samples: finding them in folders and files, and splitting them so that none fitted is reported on."""

import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xnnquant.engine.calibration.dataset import CPU, Dataset, Sample
from xnnquant.errors import CalibrationError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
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


def visible_files(folder: Path) -> list[Path]:
    """At any depth, in the order of their paths."""
    found = []
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.is_file() and not is_hidden:
            found.append(path)
    return found


def read_text(path: Path, most_characters: int = -1) -> str:
    """JSON Lines are read up to the end of the line that the limit falls in."""
    not_text = CalibrationError(f"{path} is not UTF-8 text. Save the calibration text as UTF-8.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(most_characters)
            if path.suffix.lower() in JSON_SUFFIXES:
                text += file.readline()
    except OSError as error:
        raise CalibrationError(f"Cannot read the calibration text {path}: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise not_text from None
    if "\0" in text:
        raise not_text
    return text


def read_records(path: Path, most_characters: int = -1, *, may_be_one_list: bool = False) -> Iterator[tuple[str, Any]]:
    """Those of a JSON Lines file, each after its place for messages. A line of text may be a list itself: a chat."""
    text = read_text(path, most_characters)
    if may_be_one_list and text.lstrip().startswith("["):
        for number, record in enumerate(_parsed(text, str(path)), 1):
            yield f"Record {number} of {path}", record
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            place = f"Line {number} of {path}"
            yield place, _parsed(line, place)


def _parsed(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CalibrationError(
            f"{place} is not JSON. Write one whole record on each line, as JSON Lines has it."
        ) from error


def kind_of_record(item: object) -> str:
    """For a message on one that cannot be used."""
    if isinstance(item, Mapping):
        return f"the keys {', '.join(map(str, item))}"
    return f"a {type(item).__name__}"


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
