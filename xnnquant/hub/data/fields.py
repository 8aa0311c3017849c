"""The names that people give to the fields of a record, or to the columns of a table."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

# The first of each kind that a record has counts.
TEXTS = ("text", "sentence", "content", "review", "comment", "message", "tweet", "utterance")
FIRST_TEXTS = ("text1", "sentence1", "question1", "text_a", "sentence_a", "query", "question", "premise", "anchor")
SECOND_TEXTS = (
    *("text2", "sentence2", "question2", "text_b", "sentence_b", "text_pair", "passage", "document", "answer"),
    *("context", "hypothesis", "positive"),
)
WORDS = ("tokens", "words")
PICTURES = ("image", "images", "file_name", "filename", "image_path", "file_path", "filepath", "path", "file", "photo")
EXCHANGES = ("prompt", "completion", "instruction")
LABELS = ("label", "labels", "class", "class_name", "category", "target", "sentiment", "intent", "ner_tags", "tags")

INPUTS = (*TEXTS, *FIRST_TEXTS, *SECOND_TEXTS, *PICTURES, *EXCHANGES)


def plain_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().casefold())


def field(record: Mapping[Any, Any], names: Iterable[str]) -> Any:
    """None if the record has none of them."""
    values = {plain_name(name): value for name, value in record.items()}
    return next((values[name] for name in names if values.get(name) is not None), None)


def texts_of(record: Mapping[Any, Any]) -> list[str]:
    """A text, the two of a pair, or none."""
    first = field(record, FIRST_TEXTS)
    plain = field(record, TEXTS)
    second = field(record, SECOND_TEXTS)
    return [each for each in (first, plain, second) if isinstance(each, str)][:2]


def kind_of_record(item: object) -> str:
    """For a message on one that cannot be used."""
    if isinstance(item, Mapping):
        return f"the keys {', '.join(map(str, item))}"
    return f"a {type(item).__name__}"
