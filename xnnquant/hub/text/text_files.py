"""Calibration text as people keep it: plain text, or records of texts or of chats."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from xnnquant.errors import CalibrationError
from xnnquant.hub.data.fields import kind_of_record, texts_of
from xnnquant.hub.data.records import RECORD_SUFFIXES, read_records, read_text
from xnnquant.hub.text.chat import Messages, turns

Document = str | Messages

_MOST_CHARACTERS = 4 << 20
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_FORMS = (
    'Give a string, {"text": ...}, {"messages": [{"role": ..., "content": ...}]} or {"prompt": ..., "completion": ...}.'
)


def read_documents(calibration: object) -> list[Document]:
    """A path names a file, and so does a string without spaces."""
    is_path = isinstance(calibration, os.PathLike) or (
        isinstance(calibration, str) and (os.path.isfile(calibration) or len(calibration.split()) == 1)
    )
    if is_path:
        return _read_file(Path(calibration))  # type: ignore[arg-type]
    is_several = isinstance(calibration, Iterable) and not isinstance(calibration, str | Mapping)
    items: Any = calibration if is_several else [calibration]
    return _first(_document(item, "The calibration text") for item in items)


def _first(documents: Iterable[Document]) -> list[Document]:
    found, size = list[Document](), 0
    for document in documents:
        found.append(document[:_MOST_CHARACTERS] if isinstance(document, str) else document)
        if (size := size + len(str(document)) + 1) > _MOST_CHARACTERS:
            break
    return found


def _read_file(path: Path) -> list[Document]:
    if path.suffix.lower() not in RECORD_SUFFIXES:
        return [read_text(path, _MOST_CHARACTERS)]
    return _first(_document(record, place) for place, record in read_records(path))


def _document(item: Any, place: str) -> Document:
    found = item
    if isinstance(item, Mapping):
        found = item.get("messages") or item.get("conversations") or _exchange(item)
        if not found and texts_of(item):
            found = "\n".join(texts_of(item))
    if isinstance(found, str):
        return found
    if isinstance(found, list | tuple) and found and all(isinstance(each, Mapping) for each in found):
        messages = [_message(each) for each in found]
        if all("role" in each for each in messages):
            return messages
    raise CalibrationError(f"{place} holds {kind_of_record(item)}. {_FORMS}")


def _exchange(record: Mapping[str, Any]) -> Any:
    """A request and its answer, as TRL's and Alpaca's data sets have them."""
    request, answer = record.get("prompt"), record.get("completion")
    if "instruction" in record:
        request, answer = f"{record['instruction']}\n\n{record.get('input') or ''}".strip(), record.get("output")
    if isinstance(request, list) and isinstance(answer, list):
        return request + answer
    return turns(request, answer) if isinstance(request, str) and isinstance(answer, str) else None


def _message(given: Mapping[str, Any]) -> Mapping[str, Any]:
    if "from" in given:
        return {"role": _SHAREGPT_ROLES.get(str(given["from"]), given["from"]), "content": given.get("value")}
    content = given.get("content") or ""  # a call of a tool may have none
    if isinstance(content, list):
        content = "".join(str(part.get("text") or "") if isinstance(part, Mapping) else str(part) for part in content)
    return {**given, "content": content}
