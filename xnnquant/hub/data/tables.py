"""A table as a spreadsheet or a script saves it: with any usual separator, with or without a header and a title."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from xnnquant.errors import CalibrationError
from xnnquant.hub.data import fields

_SEPARATORS = "\t;|,"  # among equals the first wins, since prose has it more seldom
_KNOWN_NAMES = {*fields.INPUTS, *fields.LABELS}
# These are rules of thumb.
_SURVEYED_ROWS = 1000
_MOST_ROWS_ABOVE_A_HEADER = 20
_SHARE_WITH_A_SEPARATOR = 0.8  # of the rows. In fewer, it is punctuation.
_WORDS_OF_PROSE = 3  # a label has fewer


class _Row(NamedTuple):
    line: int
    cells: list[str]  # up to the last that is filled


@dataclass(frozen=True)
class _Layout:
    separator: str
    header: _Row | None
    body: list[_Row]  # its first rows
    width: int

    @property
    def merit(self) -> tuple[int, bool, float]:
        """The more, the likelier it is that the table has this separator."""
        known_names = len(_known_names(self.header)) if self.header else 0
        fitting = sum(len(row.cells) == self.width for row in self.body)
        return known_names, self.width > 1, fitting / max(len(self.body), 1)


def table_records(text: str, path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's cells by their columns' names, after its place for messages."""
    layout = max((_layout(text, separator) for separator in _SEPARATORS), key=lambda each: each.merit)
    if not layout.body:
        return
    names = _column_names(layout, path)
    for row in _checked_rows(text, layout.separator, path):
        if row.line < layout.body[0].line:
            continue
        place = f"Line {row.line} of {path}"
        if len(row.cells) > layout.width:
            raise CalibrationError(
                f"{place} has {len(row.cells)} cells, where the table has {layout.width} columns. Put a text that "
                f"holds {layout.separator!r} in double quotes, or save one text on each line of a .txt file."
            )
        yield place, dict(itertools.zip_longest(names, row.cells, fillvalue=""))


def _rows(text: str, separator: str, quoting: int = csv.QUOTE_MINIMAL, *, strict: bool = False) -> Iterator[_Row]:
    """Those that are not empty."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict)  # type: ignore[arg-type]
    line = 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield _Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(line, error) from None


def _checked_rows(text: str, separator: str, path: Path) -> list[_Row]:
    try:
        return list(_rows(text, separator, _quoting(text, separator), strict=True))
    except csv.Error as error:
        line, cause = error.args
        raise CalibrationError(
            f"Line {line} of {path} is not a row of a table: {cause}. Close each quote, and double those within a text."
        ) from None


def _quoting(text: str, separator: str) -> int:
    """A spreadsheet quotes between tabs too. A script does not, and its texts may begin with a quote."""
    has_a_stray_quote = re.search(r'(?:^|\t)"(?!(?:[^"]|"")*+"(?:\t|$))', text, re.MULTILINE)
    return csv.QUOTE_NONE if separator == "\t" and has_a_stray_quote else csv.QUOTE_MINIMAL


def _layout(text: str, separator: str) -> _Layout:
    rows: list[_Row] = []
    try:
        rows += itertools.islice(_rows(text, separator, _quoting(text, separator)), _SURVEYED_ROWS)
    except csv.Error:  # reading the table names the line
        rows.append(_Row(rows[-1].line + 1 if rows else 1, [""]))
    position = _position_of_known_names(rows)
    if position is not None:
        return _Layout(separator, rows[position], rows[position + 1 :], len(rows[position].cells))

    body = list(itertools.dropwhile(lambda row: len(row.cells) == 1, rows))  # a title has one cell
    widths = [len(row.cells) for row in body if len(row.cells) > 1]
    if len(widths) <= max(_SHARE_WITH_A_SEPARATOR * len(body), len(rows) - len(body)):
        return _Layout(separator, None, rows, 1)
    if _looks_like_a_header(body[0], body[1:]):
        return _Layout(separator, body[0], body[1:], len(body[0].cells))
    return _Layout(separator, None, body, collections.Counter(widths).most_common(1)[0][0])


def _known_names(row: _Row) -> dict[int, str]:
    return {column: cell for column, cell in enumerate(row.cells) if fields.plain_name(cell) in _KNOWN_NAMES}


def _position_of_known_names(rows: list[_Row]) -> int | None:
    """A label such as "question" is a known name too, but comes again in its column."""
    counts = {}
    for position, row in enumerate(rows[:_MOST_ROWS_ABOVE_A_HEADER]):
        others = rows[:position] + rows[position + 1 :]
        names = [name for column, name in _known_names(row).items() if name not in _column(others, column)]
        is_among_data = position and _is_data_above(rows[position - 1], row)
        if names and not is_among_data:
            counts[position] = len(names), len(row.cells)
    return max(counts, key=counts.__getitem__, default=None)


def _is_data_above(above: _Row, row: _Row) -> bool:
    """A header has only names, so a row with prose in it, below one like it, is none."""
    return len(above.cells) == len(row.cells) and any(len(cell.split()) >= _WORDS_OF_PROSE for cell in row.cells)


def _looks_like_a_header(first: _Row, others: list[_Row]) -> bool:
    """For names that are not known: a word above a column of numbers, or only single words above prose."""
    columns = [_column(others, column) for column in range(len(first.cells))]
    if any(_are_numbers([cell]) or cell in column for cell, column in zip(first.cells, columns, strict=True)):
        return False
    if any(len(cell.split()) > _WORDS_OF_PROSE for cell in first.cells):  # a text whose label is a slip
        return False
    is_above_numbers = any(cell and _are_numbers(column) for cell, column in zip(first.cells, columns, strict=True))
    has_single_words = all(len(cell.split()) <= 1 for cell in first.cells) and not _are_files(first.cells[:1])
    return is_above_numbers or (has_single_words and any(_is_prose(each) or _are_files(each) for each in columns))


def _column(rows: list[_Row], column: int) -> list[str]:
    """Its filled cells."""
    return [row.cells[column] for row in rows if column < len(row.cells) and row.cells[column]]


def _are_numbers(cells: list[str]) -> bool:
    return bool(cells) and all(re.fullmatch(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", cell, re.IGNORECASE) for cell in cells)


def _are_files(cells: list[str]) -> bool:
    return bool(cells) and all(re.search(r"\w\.[A-Za-z]\w{1,3}$", cell) for cell in cells)


def _is_prose(cells: list[str]) -> bool:
    return bool(cells) and sum(len(cell.split()) for cell in cells) >= _WORDS_OF_PROSE * len(cells)


def _column_names(layout: _Layout, path: Path) -> list[str]:
    """Where the header names no input, or there is none, the cells show which columns hold it and its label."""
    header = layout.header.cells if layout.header else [""] * layout.width
    names = [fields.plain_name(cell) or f"column {number}" for number, cell in enumerate(header, 1)]
    repeated = [name for name in names if name in _KNOWN_NAMES and names.count(name) > 1]
    if repeated:
        raise CalibrationError(f"{path} has two columns named {repeated[0]!r}. Give each its own name.")
    if set(names) & set(fields.INPUTS):
        return names

    unknown = {column: _column(layout.body, column) for column, name in enumerate(names) if name not in _KNOWN_NAMES}
    inputs = _input_columns(unknown, path)
    others = [column for column, cells in unknown.items() if cells and column not in inputs]
    if len(others) > 1:  # one whose cells all differ numbers the rows
        others = [column for column in others if len(set(unknown[column])) < len(unknown[column])]
    if len(others) == 1 and not set(names) & set(fields.LABELS):
        names[others[0]] = fields.LABELS[0]
    return [inputs.get(column, name) for column, name in enumerate(names)]


def _input_columns(columns: dict[int, list[str]], path: Path) -> dict[int, str]:
    files = [column for column, cells in columns.items() if _are_files(cells)]
    prose = [column for column, cells in columns.items() if _is_prose(cells)]
    words = [column for column, cells in columns.items() if cells and not _are_numbers(cells)]
    if len(files) == 1:
        return {files[0]: fields.PICTURES[0]}
    if len(prose) == 2:
        return {prose[0]: fields.FIRST_TEXTS[0], prose[1]: fields.SECOND_TEXTS[0]}
    if len(prose) > 2 or not words:
        raise CalibrationError(
            f"{path} does not show which column holds the texts or the pictures. Give it a header that names that "
            "column 'text' or 'image', and the labels' column 'label'."
        )
    longest = max(prose or words, key=lambda column: sum(map(len, set(columns[column]))))
    return {longest: fields.TEXTS[0]}
