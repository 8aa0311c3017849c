"""A pretrained model with the user's data for it. The data is looked at first, since that fails sooner."""

from collections.abc import Mapping
from typing import Any

from xnnquant.errors import ConfigError
from xnnquant.hub.data.examples import Example, picture_examples, text_examples
from xnnquant.hub.pretrained.checkpoints import Checkpoint
from xnnquant.hub.pretrained.model import Kind, Pretrained
from xnnquant.hub.pretrained.picture_models import PictureModel
from xnnquant.hub.pretrained.preprocessing import Size
from xnnquant.hub.pretrained.text_models import TextModel


def open_pretrained(
    checkpoint: Checkpoint,
    data: Mapping[str, Any],
    *,
    frames: bool = False,
    size: Any = None,
    context: int | None = None,
    processor: Any = None,
) -> tuple[Pretrained, list[list[Example]]]:
    """The model, and the examples of each of `data`, whose keys are for messages. None gives no examples."""
    kind = checkpoint.kind
    if not kind.takes_text:
        if context is not None:
            raise ConfigError(f"A context is for texts, and this is {kind.value}. Leave it out.")
        checked_size = _checked_size(size)
        examples = [[] if each is None else picture_examples(each, name) for name, each in data.items()]
        return PictureModel(checkpoint, processor, checked_size, frames), examples

    if frames or size is not None:
        raise ConfigError(f"Frames and a size are for pictures, and this is {kind.value}. Leave them out.")
    examples = [[] if each is None else text_examples(each, name) for name, each in data.items()]
    if kind is Kind.TEXT_CLASSES:
        examples = list(map(_with_labels_apart, examples))
    has_pairs = any(example.is_pair for each in examples for example in each)
    return TextModel(checkpoint, processor, context, has_pairs), examples


def _checked_size(size: Any) -> Size | None:
    if size is None:
        return None
    sides = list(size) if isinstance(size, tuple | list) else [size, size]
    if len(sides) != 2 or not all(type(side) is int and side > 0 for side in sides):
        raise ConfigError(f"size={size!r} must be a number of pixels, such as 224, or a width and a height.")
    return Size(*sides)


def _with_labels_apart(examples: list[Example]) -> list[Example]:
    """Two strings in a list are a pair of texts, unless the second ones are few and short, as labels are."""
    if not examples or not all(each.is_pair and each.label is None for each in examples):
        return examples
    seconds = {each.source[1] for each in examples}
    if len(seconds) == len(examples) or any(len(text.split()) > 2 for text in seconds):
        return examples
    return [each._replace(source=each.source[0], label=each.source[1]) for each in examples]
