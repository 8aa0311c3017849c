"""The pictures and prompts to calibrate and score on: the user's, and made-up ones where those are too few."""

import os
from collections.abc import Iterable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xnnquant.errors import CalibrationError, FileFormatError
from xnnquant.hub.data import fields
from xnnquant.hub.data.fields import kind_of_record
from xnnquant.hub.data.folders import visible_files
from xnnquant.hub.data.records import RECORD_SUFFIXES, read_records
from xnnquant.hub.samples import Counts, Split, shuffled, split_samples
from xnnquant.hub.text.preparation import JUDGING
from xnnquant.hub.vision import drawing
from xnnquant.hub.vision.pictures import Frame, is_picture, picture_suffixes, read_picture

_MOST_PICTURES, _FEWEST_TO_FIT, _MOST_SCORED = 30, 11, 6
_FORMS = 'Give a folder of pictures, or JSON Lines such as {"image": "cat.jpg", "prompt": "What is this?"}.'
_PROMPTS = (
    "Describe this picture.",
    "What is in this image?",
    "What colors do you see?",
    "Write a short caption for this photo.",
    "Can you describe this image in detail?",
    "Is there any text? What does it say?",
    "Where could this have been taken, and why?",
    "How many objects are there?",
    "What is the main subject? Answer briefly.",
    "Tell me a story about this picture.",
    "Is there a person or an animal in it?",
    "What is in the background?",
    "What could this be used for?",
)


class PictureExample(NamedTuple):
    picture: Any  # its source, and then its bytes. None for a prompt that suits any picture.
    prompt: str | None


class Examples(NamedTuple):
    split: Split
    prompts: list[str]  # for pictures that have none, and for later turns
    is_made_up: bool  # the reported ones


def examples_in(calibration: Any) -> list[PictureExample]:
    """No picture is read yet."""
    if isinstance(calibration, str | os.PathLike):
        found, name = _at(Path(calibration)), os.fspath(calibration)
    else:
        is_batch = getattr(calibration, "ndim", 0) == 4
        is_one = (is_picture(calibration) and not is_batch) or isinstance(calibration, Mapping)
        items = calibration if isinstance(calibration, Iterable) and not is_one else [calibration]
        found, name = [_example(item, "The calibration", Path()) for item in items], "The calibration"
    if not found:
        raise CalibrationError(f"{name} holds no pictures. {_FORMS} Or pass none, to let xnnquant draw some.")
    return found


def _at(path: Path) -> list[PictureExample]:
    suffixes = picture_suffixes()
    if not path.exists():
        raise FileFormatError(f"There is no {path}. {_FORMS}")
    if path.is_dir():
        return [PictureExample(each, None) for each in visible_files(path) if each.suffix.lower() in suffixes]
    if path.suffix.lower() in RECORD_SUFFIXES:
        return [_example(record, place, path.parent) for place, record in read_records(path)]
    if path.suffix.lower() in suffixes:
        return [PictureExample(path, None)]
    raise CalibrationError(f"{path} is neither a picture nor JSON Lines. {_FORMS}")


def _example(item: Any, place: str, folder: Path) -> PictureExample:
    picture, prompt = item, None
    if isinstance(item, Mapping):
        picture = fields.field(item, fields.PICTURES)
        picture = picture[0] if isinstance(picture, list | tuple) and picture else picture
        prompt = item.get("prompt") or item.get("question") or item.get("messages") or item.get("conversations")
        prompt = _first_request(prompt) if isinstance(prompt, list) else prompt
    elif isinstance(item, tuple | list) and len(item) == 2:
        picture, prompt = item
    if not (is_picture(picture) or (picture is None and prompt)) or not isinstance(prompt, str | None):
        raise CalibrationError(
            f"{place} holds {kind_of_record(item)}, and not a picture with or without a prompt. {_FORMS}"
        )
    return PictureExample(folder / picture if isinstance(picture, str | os.PathLike) else picture, prompt)


def _first_request(messages: list[Any]) -> Any:
    """Of a chat as transformers or LLaVA's data sets have it."""
    for message in messages:
        if isinstance(message, Mapping) and message.get("role", message.get("from")) in ("user", "human"):
            if isinstance(content := message.get("content", message.get("value")), list):
                return "".join(str(part.get("text") or "") for part in content if isinstance(part, Mapping))
            return content
    return messages


def read_drawn(examples: list[PictureExample]) -> list[PictureExample]:
    """Those that will be used, from all over the list, with their pictures read. So a broken one is named early."""
    shown = [each for each in examples if each.picture is not None]
    places: Tensor = torch.linspace(0, max(len(shown) - 1, 0), min(len(shown), _MOST_PICTURES)).round().long()
    drawn = [
        PictureExample(_small(read_picture(shown[place].picture)), shown[place].prompt) for place in places.tolist()
    ]
    return drawn + [each for each in examples if each.picture is None]


def _small(picture: Any) -> Any:
    """Thirty photos at their full size would take a gigabyte."""
    return picture.reduce(max(min(picture.size) // 1024, 1))


def choose_examples(examples: list[PictureExample], frame: Frame, placeholder: str, *, has_a_search: bool) -> Examples:
    """A third of the user's pictures is only scored, and a search gets another third. Made-up ones fill the rest up."""

    def cleaned(prompt: str | None) -> str | None:
        return (
            prompt and prompt.replace(placeholder, "").replace("<image>", "").encode(errors="replace").decode().strip()
        )

    def draw(count: int, reported_count: int) -> tuple[list[PictureExample], list[PictureExample]]:
        drawn = [PictureExample(frame.around(drawing.draw(number)), None) for number in range(count + reported_count)]
        return drawn[:count], drawn[count:]

    own = [PictureExample(frame.around(each), cleaned(prompt)) for each, prompt in examples if each is not None]
    # Drawn pictures are easier than photos, so a search gets them only where it would have no photo.
    choosing_count = min(len(own) // 3, _MOST_SCORED) or _MOST_SCORED
    wanted = Counts(_FEWEST_TO_FIT, JUDGING, choosing_count if has_a_search else 0, _MOST_SCORED)
    split = split_samples(shuffled(own), draw, wanted, held_out_share=Fraction(1, 3))
    prompts = list(dict.fromkeys(filter(None, (cleaned(each.prompt) for each in examples))))
    return Examples(split, prompts or list(_PROMPTS), not own)
