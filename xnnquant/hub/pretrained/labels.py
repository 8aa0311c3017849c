"""From a label as the data spells it to the model's class: by its name, its WordNet id or its index."""

import collections
import functools
import re
import unicodedata
from collections.abc import Sequence

from xnnquant.errors import CalibrationError, closest
from xnnquant.hub.pretrained.checkpoints import import_extra

_WORDNET_ID = re.compile(r"n\d{8}(?!\d)")
_NUMBER = re.compile(r"\d+(\.0*|(\.\d+)?e\+?\d+)?")
_SHOWN = 5  # of a model's labels in a message


def _plain(name: str) -> str:
    return " ".join(re.split(r"[\s_-]+", unicodedata.normalize("NFKC", name).casefold().strip()))


class Classes:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._exact = collections.defaultdict(list)
        self._plain = collections.defaultdict(list)
        self._synonyms = collections.defaultdict(list)
        for index, name in enumerate(names):
            self._exact[name].append(index)
            self._plain[_plain(name)].append(index)
            for synonym in {_plain(each) for each in name.split(",")}:
                self._synonyms[synonym].append(index)
        # Where the classes are called 1 to 5, a number is a name, and never an index.
        self._are_numbers = all(_NUMBER.fullmatch(name) for name in names)

    def candidates(self, label: object) -> list[int]:
        """One index, or several if the label is ambiguous, or none."""
        text = str(label.item() if hasattr(label, "item") else label).strip()
        plain = _plain(text)
        named = self._exact.get(text) or self._plain.get(plain) or self._synonyms.get(plain)
        if named:
            return named
        wordnet_id = _WORDNET_ID.match(plain)
        if wordnet_id:
            return self._by_wordnet_id(wordnet_id[0])
        number = {"true": "1", "false": "0"}.get(plain, unicodedata.normalize("NFKC", text).lower())
        if not _NUMBER.fullmatch(number) or not float(number).is_integer():
            return []
        index = int(float(number))
        if self._are_numbers:
            return self._exact.get(str(index), [])
        return [index] if index < len(self._names) else []

    def index(self, label: object, place: str) -> int:
        found = self.candidates(label)
        if len(found) == 1:
            return found[0]
        if found:
            classes = " or ".join(f"{index} ({self._names[index]!r})" for index in found)
            raise CalibrationError(f"{place} has the label {label!r}, which may be class {classes}. Use the number.")
        if len(self._names) <= _SHOWN:
            known = f"Those are {', '.join(map(repr, self._names))}."
        else:
            known = f"The closest are {closest(str(label), self._names)}."
        numbers = "" if self._are_numbers else f", or its number from 0 to {len(self._names) - 1}"
        raise CalibrationError(
            f"{place} has the label {label!r}, which is none of the model's classes. {known} Give a class's "
            f"name{numbers}."
        )

    def _by_wordnet_id(self, wordnet_id: str) -> list[int]:
        return self._synonyms.get(wordnet_id) or self._imagenet.get(wordnet_id, [])

    @functools.cached_property
    def _imagenet(self) -> dict[str, list[int]]:
        """By WordNet id, if the model's classes are ImageNet's in their usual order."""
        data = import_extra("timm.data")
        subset = data.infer_imagenet_subset({"num_classes": len(self._names)})
        if subset is None:
            return {}
        known = data.ImageNetInfo(subset)
        same = sum(index in self.candidates(known.index_to_description(index).split(",")[0]) for index in self._indices)
        if same < len(self._names) / 2:  # a few are spelled in several ways
            return {}
        return {wordnet_id: [index] for index, wordnet_id in enumerate(known.label_names())}

    @property
    def _indices(self) -> range:
        return range(len(self._names))
