"""A recipe's file, as YAML or JSON. ruamel.yaml reads both. This adds limits, and the line of each key."""

import io
import json
import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.representer import SafeRepresenter

from xnnquant.errors import FileFormatError
from xnnquant.files import PathLike, write_atomically

_MOST_BYTES = 4 << 20
_MOST_DEPTH = 16
_MOST_VALUES = 1_000_000  # with aliases expanded

_TAG = "tag:yaml.org,2002:"
# Narrower than YAML's numbers, among which are some that Python cannot read, such as 0x_.
_NUMBER = re.compile(r"[-+]?([0-9][0-9_]{0,17}(\.[0-9]*)?|0x[0-9a-fA-F]{1,16})")
_HEADER = "# An xnnquant recipe. A config is `float`, `float16`, or arguments of get_symmetric_quantization_config.\n"


@dataclass(frozen=True)
class Location:
    """Where a value stands in a file. `location / key` is that of one of its entries."""

    file: str
    keys: tuple[str, ...] = ()
    lines: dict[tuple[str, ...], int] = field(default_factory=dict)

    def __truediv__(self, key: str) -> "Location":
        return Location(self.file, (*self.keys, key), self.lines)

    def __str__(self) -> str:
        line = f", line {self.lines[self.keys]}" if self.keys in self.lines else ""
        keys = f" ({' > '.join(self.keys)})" if self.keys else ""
        return f"{self.file}{line}{keys}"


def read(path: PathLike) -> tuple[Any, Location]:
    """The file's content as plain data, and the location of its top."""
    location = Location(str(path))
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = _MOST_DEPTH + 1  # it counts a scalar as a level
    try:
        root = yaml.compose(_read_text(path))
        if root is None:
            return None, location
        _TreeCheck().visit(root, location)
        return yaml.constructor.construct_document(root), location
    except MaxDepthExceededError as error:
        raise FileFormatError(
            f"{path}, line {error.problem_mark.line + 1}: nested more than {_MOST_DEPTH} levels deep, "
            "the limit for a recipe."
        ) from error
    except (YAMLError, AssertionError) as error:  # it asserts that a %YAML directive names a version that it knows
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or error
        raise FileFormatError(
            f"{path}{line}: invalid YAML: {problem}. Indent with spaces, and quote a name that starts with '*'."
        ) from error


def _read_text(path: PathLike) -> str:
    try:
        with Path(path).open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise FileFormatError(f"{path} is larger than {_MOST_BYTES >> 20} MB, the limit for a recipe.")
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise FileFormatError(f"Cannot read the recipe {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise FileFormatError(f"{path} is not UTF-8 text. Save the recipe as UTF-8.") from error
    return textwrap.dedent(text.expandtabs())  # ruamel.yaml takes no tab for a space


class _TreeCheck:
    """Goes over the parsed tree before any value is made from it, with its aliases expanded."""

    def __init__(self) -> None:
        self.values = 0

    def visit(self, node: Node, location: Location, depth: int = 0) -> None:
        self.values += 1
        if self.values > _MOST_VALUES or depth > _MOST_DEPTH:
            raise FileFormatError(f"{location.file}: its aliases expand beyond the limits for a recipe.")
        if node.ctag.handle:
            raise FileFormatError(
                f"{location.file}, line {node.start_mark.line + 1}: a recipe is plain data, and cannot have the tag "
                f"{node.tag}. Remove it."
            )
        if isinstance(node, MappingNode):
            self._visit_entries(node, location, depth)
        elif isinstance(node, SequenceNode):
            for item in node.value:
                self.visit(item, location, depth + 1)
        elif node.tag != f"{_TAG}null" and not _NUMBER.fullmatch(node.value):
            node.tag = f"{_TAG}str"  # the recipe says what a word means

    def _visit_entries(self, mapping: MappingNode, location: Location, depth: int) -> None:
        names = set()
        for key, item in mapping.value:
            line = key.start_mark.line + 1
            if not isinstance(key, ScalarNode):
                raise FileFormatError(f"{location.file}, line {line}: a key must be a name. Put it in quotes.")
            entry = location / key.value
            location.lines[entry.keys] = line
            if key.value in names:
                raise FileFormatError(f"{entry}: this key is given twice. Remove one.")
            names.add(key.value)
            if key.tag == f"{_TAG}merge":
                self.visit(item, location, depth + 1)
            else:
                key.tag = f"{_TAG}str"  # as typed: the name 1.10 is not a number
                self.visit(item, entry, depth + 1)


def write(path: PathLike, document: dict[str, Any]) -> None:
    if str(path).lower().endswith(".json"):
        write_atomically(path, json.dumps(document, indent=2) + "\n")
        return
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(document, text)
    write_atomically(path, _HEADER + text.getvalue())


class _Representer(SafeRepresenter):
    """Also quotes the names that a reader of YAML 1.1, such as PyYAML, would take for booleans."""

    def represent_key(self, data: Any) -> Any:
        if data.lower() in ("yes", "no", "on", "off"):
            return self.represent_scalar(f"{_TAG}str", data, style="'")
        return super().represent_key(data)
