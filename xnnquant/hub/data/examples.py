"""Pictures and texts with their labels, from a folder, a file or a list. No picture is read yet."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from xnnquant.errors import CalibrationError, FileFormatError
from xnnquant.hub.data import fields
from xnnquant.hub.data.folders import visible_files
from xnnquant.hub.data.records import RECORD_SUFFIXES, read_records
from xnnquant.hub.vision.pictures import import_pillow, is_picture, picture_suffixes

_PICTURE_FORMS = "Give a folder of pictures, or a table or JSON Lines whose column 'image' names their files."
_TEXT_FORMS = "Give a file with one text on each line, or a table or JSON Lines with a column 'text'."
_USUAL_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF")  # whose first bytes no stray file has by chance
_INDEX_FILES = ("metadata.csv", "metadata.jsonl")  # as Hugging Face's data sets label a folder of pictures


class Words(tuple[str, ...]):
    """A text that is split into words already, each of which has a tag."""


class Example(NamedTuple):
    source: Any  # a picture or its path; a text, a pair of texts, or `Words`
    place: str  # for messages
    label: Any = None  # as it is written
    folders: tuple[str, ...] = ()  # those between the named folder and its file, one of which may be its label

    @property
    def is_pair(self) -> bool:
        return isinstance(self.source, tuple) and not isinstance(self.source, Words)


def picture_examples(data: Any, name: str) -> list[Example]:
    """`name` is what a message calls data that has no path."""
    if isinstance(data, str | os.PathLike):
        found = _pictures_at(_existing(data, _PICTURE_FORMS))
        name = os.fspath(data)
    else:
        is_one = is_picture(data) and getattr(data, "ndim", 0) != 4
        found = [_picture(item, place, Path()) for place, item in _items([data] if is_one else data, name)]
    if not found:
        raise CalibrationError(f"{name} holds no pictures. {_PICTURE_FORMS}")
    return found


def text_examples(data: Any, name: str) -> list[Example]:
    """Two strings in a list are taken for a pair of texts."""
    if isinstance(data, str | os.PathLike):
        found = _texts_at(_existing(data, _TEXT_FORMS))
        name = os.fspath(data)
    else:
        found = [_text(item, place) for place, item in _items(data, name)]
    found = [each for each in found if "".join(each.source).strip()]
    if not found:
        raise CalibrationError(f"{name} holds no texts. {_TEXT_FORMS}")
    return found


def _existing(name: str | os.PathLike[str], forms: str) -> Path:
    if not os.path.exists(name):
        raise FileFormatError(f"There is no {os.fspath(name)}. {forms}")
    return Path(name)


def _items(data: Any, name: str) -> Iterable[tuple[str, Any]]:
    if isinstance(data, Mapping) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise CalibrationError(f"{name} is a {type(data).__name__}. Pass a path, or a list of pictures or texts.")
    return ((f"Item {number} of {name.lower()}", item) for number, item in enumerate(data))


def _pictures_at(path: Path) -> list[Example]:
    suffixes = picture_suffixes()
    if path.is_dir():
        for index in (path / name for name in _INDEX_FILES):
            if index.is_file():
                return _pictures_at(index)
        files = [each for each in visible_files(path) if each.suffix.lower() in suffixes or _is_unnamed_picture(each)]
        return [Example(each, str(each), folders=each.parent.relative_to(path).parts) for each in files]
    if path.suffix.lower() in suffixes:
        return [Example(path, str(path))]
    if path.suffix.lower() not in (*RECORD_SUFFIXES, ".txt"):
        raise CalibrationError(f"{path} is neither a picture nor a list of them. {_PICTURE_FORMS}")
    found = [_picture(record, place, path.parent) for place, record in read_records(path)]
    for example in found:
        if not os.path.isfile(example.source):
            raise FileFormatError(f"{example.place} names no file beside it. {_PICTURE_FORMS}")
    return found


def _is_unnamed_picture(path: Path) -> bool:
    """A download or a cache often has no suffix, or a made-up one. Pillow goes by the first bytes."""
    pillow = import_pillow()
    try:
        pillow.open(path, formats=_USUAL_FORMATS).close()
    except (OSError, pillow.DecompressionBombError):
        return False
    return True


def _picture(item: Any, place: str, folder: Path) -> Example:
    picture = item
    label = None
    if isinstance(item, Mapping):
        picture = fields.field(item, fields.PICTURES)
        label = fields.field(item, fields.LABELS)
    elif isinstance(item, tuple | list) and len(item) == 2:
        picture, label = item
    if not is_picture(picture):
        raise CalibrationError(f"{place} holds {fields.kind_of_record(item)}, and no picture. {_PICTURE_FORMS}")
    return Example(folder / picture if isinstance(picture, str | os.PathLike) else picture, place, label)


def _texts_at(path: Path) -> list[Example]:
    if not path.is_dir():
        return [_text(record, place) for place, record in read_records(path)]
    found = []
    for file in visible_files(path):
        if file.suffix.lower() in (*RECORD_SUFFIXES, ".txt"):
            folders = file.parent.relative_to(path).parts
            found += [each._replace(folders=folders) for each in _texts_at(file)]
    return found


def _text(item: Any, place: str) -> Example:
    texts: Sequence[Any] = [item]
    label = None
    if isinstance(item, Mapping):
        label = fields.field(item, fields.LABELS)
        words = fields.field(item, fields.WORDS)
        if isinstance(words, list) and all(isinstance(word, str) for word in words):
            return Example(Words(map(_printable, words)), place, label)
        texts = fields.texts_of(item) or _only_text(item, label)
    elif isinstance(item, tuple | list):
        texts = item
        if len(item) > 2 or (len(item) == 2 and not isinstance(item[1], str)):
            *texts, label = item
    if len(texts) not in (1, 2) or not all(isinstance(text, str) for text in texts):
        raise CalibrationError(f"{place} holds {fields.kind_of_record(item)}, and no text. {_TEXT_FORMS}")
    texts = tuple(map(_printable, texts))
    return Example(texts[0] if len(texts) == 1 else texts, place, label)


def _only_text(record: Mapping[Any, Any], label: object) -> list[str]:
    texts = [value for value in record.values() if isinstance(value, str) and value is not label]
    return texts if len(texts) == 1 and fields.field(record, fields.PICTURES) is None else []


def _printable(text: str) -> str:
    """JSON may hold half of an emoji, which a tokenizer refuses."""
    return text.encode(errors="replace").decode().strip()
