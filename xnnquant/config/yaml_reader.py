"""Reads YAML or JSON as plain data, with the line of each key, and within fixed limits."""

import json
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from xnnquant.errors import FileFormatError
from xnnquant.files import PathLike

MOST_BYTES = 4 << 20
MOST_DEPTH = 16
_MOST_VALUES = 1_000_000  # with aliases expanded
_TOO_DEEP = f"nested more than {MOST_DEPTH} levels deep, the limit for a recipe."
_SCALAR_TAGS = tuple(f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float"))
_Loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class Place:
    """Where a value stands in a file. `place / key` is the place of one of its entries."""

    file: str
    keys: tuple[str, ...] = ()
    lines: dict[tuple[str, ...], int] = field(default_factory=dict)

    def __truediv__(self, key: str) -> "Place":
        return Place(self.file, (*self.keys, key), self.lines)

    def __str__(self) -> str:
        line = f", line {self.lines[self.keys]}" if self.keys in self.lines else ""
        return f"{self.file}{line}" + (f" ({' > '.join(self.keys)})" if self.keys else "")


def read(path: PathLike) -> tuple[Any, Place]:
    place = Place(str(path))
    try:
        with Path(path).open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise FileFormatError(f"{path} is larger than {MOST_BYTES >> 20} MB, the limit for a recipe.")
        return json.loads(content, cls=_Decoder, place=place), place
    except OSError as error:
        raise FileFormatError(f"Cannot read the recipe {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise FileFormatError(f"{path} is not UTF-8 text. Save the recipe as UTF-8.") from error
    except yaml.YAMLError as error:
        if "nesting depth" in str(error):  # some builds of libyaml have a limit of their own, and reach it first
            raise FileFormatError(f"{path}: {_TOO_DEEP}") from error
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        where = f", line {mark.line + 1}" if mark else ""
        raise FileFormatError(
            f"{path}{where}: invalid YAML: {problem}. Indent with spaces, and quote a name that starts with '*'."
        ) from error


class _Decoder(json.JSONDecoder):
    """`json.loads` turns the bytes into text. YAML's parser then reads both formats, since it alone knows lines."""

    def __init__(self, place: Place) -> None:
        self.place = place

    def decode(self, s: str, *_: Any) -> Any:
        text = textwrap.dedent(s).rstrip()
        _check_events(text, self.place)
        root = yaml.compose(text, _Loader)
        return None if root is None else _Builder().build(root, self.place)


def _check_events(text: str, place: Place) -> None:
    """The event stream needs no recursion, so depth is checked there, before a tree is built."""
    depth = 0
    events: Any = yaml.parse(text, _Loader)
    for event in events:
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        where = f"{place}, line {event.start_mark.line + 1}"
        if depth > MOST_DEPTH:
            raise FileFormatError(f"{where}: {_TOO_DEEP}")
        if getattr(event, "tag", None):
            raise FileFormatError(f"{where}: a recipe is plain data, and cannot have the tag {event.tag}. Remove it.")


class _Builder:
    def __init__(self) -> None:
        self.count = 0
        self.scalars = yaml.constructor.SafeConstructor()

    def build(self, node: yaml.Node, place: Place, depth: int = 0) -> Any:
        self.count += 1
        if self.count > _MOST_VALUES or depth > MOST_DEPTH:
            raise FileFormatError(f"{place.file}: its aliases expand beyond the limits for a recipe.")
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, place, depth + 1) for item in node.value]
        if not isinstance(node, yaml.MappingNode):
            is_typed = node.tag in _SCALAR_TAGS and len(node.value) < 100
            try:
                return self.scalars.construct_object(node) if is_typed else node.value
            except ValueError:  # YAML takes '0x_' for a number
                return node.value
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, item in node.value:
            name = key.value if isinstance(key, yaml.ScalarNode) else "?"  # as typed: the name 1.10 is not a number
            place.lines[(*place.keys, name)] = key.start_mark.line + 1
            if name in own:
                raise FileFormatError(f"{place / name}: this key is given twice. Remove one.")
            if name == "<<" and isinstance(item, yaml.MappingNode):
                merged |= self.build(item, place, depth + 1)
            else:
                own[name] = self.build(item, place / name, depth + 1)
        return merged | own
