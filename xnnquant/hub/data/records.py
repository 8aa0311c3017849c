"""The records of a file: JSON Lines, one JSON array, a table, or lines of text. Each comes after its place."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from xnnquant.errors import CalibrationError
from xnnquant.hub.data.tables import table_records

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers", ".parquet")
RECORD_SUFFIXES = (*JSON_SUFFIXES, *_TABLE_SUFFIXES)

Placed = tuple[str, Any]  # a record's place, for messages, and the record


def read_records(path: Path) -> Iterator[Placed]:
    """The suffix says what the file holds. JSON Lines are read as they are needed."""
    suffix = path.suffix.lower()
    if suffix in JSON_SUFFIXES:
        return _json_records(path)
    text = read_text(path)
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    has_columns = len(lines) > 1 and all("\t" in line for _, line in lines)  # as a spreadsheet saves "Text"
    if suffix in _TABLE_SUFFIXES or has_columns:
        return table_records(text, path)
    return ((f"Line {number} of {path}", line) for number, line in lines)


def read_text(path: Path, most_characters: int = -1) -> str:
    with _opened(path) as file:
        return _checked(file.read(most_characters), path)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if path.suffix.lower() in _SPREADSHEET_SUFFIXES:
        raise CalibrationError(f"{path} is a kind of table that xnnquant does not read. Save it as CSV, in UTF-8.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise CalibrationError(f"Cannot read the calibration text {path}: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise _not_text(path) from None


def _checked(text: str, path: Path) -> str:
    if "\0" in text:
        raise _not_text(path)
    return text


def _not_text(path: Path) -> CalibrationError:
    return CalibrationError(f"{path} is not UTF-8 text. Save the calibration text as UTF-8.")


def _json_records(path: Path) -> Iterator[Placed]:
    with _opened(path) as file:
        lines = ((number, _checked(line, path)) for number, line in enumerate(file, 1))
        filled = (each for each in lines if each[1].strip())
        opening = list(itertools.islice(filled, 2))
        if opening and _opens_an_array(opening[0][1], is_the_only_line=len(opening) == 1):
            yield from _array_records(dict(itertools.chain(opening, filled)), path)
            return
        for number, line in itertools.chain(opening, filled):
            yield f"Line {number} of {path}", _parsed({number: line}, path)


def _opens_an_array(line: str, *, is_the_only_line: bool) -> bool:
    """A line of JSON Lines may be a whole list itself, such as a chat."""
    line = line.strip()
    return line.startswith("[") and (is_the_only_line or not _is_json(line))


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _array_records(lines: dict[int, str], path: Path) -> Iterator[Placed]:
    records = _parsed(lines, path)
    is_one_chat = records and all(isinstance(each, Mapping) and {"role", "from"} & each.keys() for each in records)
    for number, record in enumerate([records] if is_one_chat else records, 1):
        yield f"Record {number} of {path}", record


def _parsed(lines: dict[int, str], path: Path) -> Any:
    """`lines` are by their numbers."""
    try:
        return json.loads("".join(lines.values()))
    except (ValueError, RecursionError) as error:
        position = min(getattr(error, "lineno", 1), len(lines)) - 1
        raise CalibrationError(
            f"Line {list(lines)[position]} of {path} is not JSON: {getattr(error, 'msg', 'it is nested too deeply')}. "
            "Write one whole record on each line, as JSON Lines has it, or one array of all records."
        ) from error
