"""What counts as a right answer for each kind of model, on labelled examples."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from xnnquant.deploy.report.accuracy import Callee, LabelledSamples
from xnnquant.errors import CalibrationError, warn
from xnnquant.graph.torch_private import pytree
from xnnquant.hub.data.examples import Example, Words
from xnnquant.hub.pretrained.labels import Classes
from xnnquant.hub.pretrained.model import Kind, Pretrained

_ROWS_AT_ONCE = 1024  # whose similarities to all others are in memory
_RELEVANCE = ("irrelevant", "relevant")

Answers = Iterable[tuple[Any, Any]]  # for each example, its encoding and the model's outputs


def _top_classes(examples: Sequence[Example], answers: Answers) -> Tensor:
    found = [int(logits.argmax()) for _, logits in answers]
    return torch.tensor(found) == torch.tensor([example.label for example in examples])


def _signs(examples: Sequence[Example], answers: Answers) -> Tensor:
    found = [int(logit > 0) for _, logit in answers]
    return torch.tensor(found) == torch.tensor([example.label for example in examples])


def _tags(examples: Sequence[Example], answers: Answers) -> Tensor:
    """A word has the tag of its first token. Those beyond the context have none, and do not count."""
    marks = []
    for example, (encoding, logits) in zip(examples, answers, strict=True):
        tags = logits[0].argmax(1).tolist()
        for word in dict.fromkeys(encoding.word_ids):
            if word is not None:
                marks.append(tags[encoding.word_ids.index(word)] == example.label[word])
    return torch.tensor(marks)


def _neighbours(examples: Sequence[Example], answers: Answers) -> Tensor:
    vectors = functional.normalize(torch.stack([_vector(outputs) for _, outputs in answers]))
    labels = torch.tensor([example.label for example in examples])
    nearest = []
    for rows in torch.arange(len(vectors)).split(_ROWS_AT_ONCE):
        similarities = vectors[rows] @ vectors.T
        similarities[torch.arange(len(rows)), rows] = -torch.inf
        nearest.append(similarities.argmax(1))
    return labels[torch.cat(nearest)] == labels


def _vector(outputs: Any) -> Tensor:
    """The most pooled of the outputs. If that still has places or tokens, their mean."""
    smallest = min(pytree.tree_leaves(outputs), key=Tensor.numel)[0]
    if smallest.dim() == 1:
        return smallest.clone()
    return smallest.mean(0) if smallest.dim() == 2 else smallest.flatten(1).mean(1)


_METRICS: dict[Kind, tuple[str, Callable[[Sequence[Example], Answers], Tensor]]] = {
    Kind.PICTURE_CLASSES: ("top-1 accuracy", _top_classes),
    Kind.TEXT_CLASSES: ("accuracy", _top_classes),
    Kind.TAGS: ("accuracy of the words' tags", _tags),
    Kind.RELEVANCE: ("accuracy of the logit's sign", _signs),
    Kind.EMBEDDING: ("accuracy of the nearest neighbour's label", _neighbours),
    Kind.PICTURE_FEATURES: ("accuracy of the nearest neighbour's label", _neighbours),
}


def has_a_metric(kind: Kind) -> bool:
    return kind in _METRICS


def with_class_numbers(examples: Sequence[Example], model: Pretrained) -> list[Example]:
    """Those that have a label, with its index in its place. Empty if none has, or if the model has no metric."""
    labelled = [each for each in examples if each.label not in (None, "") or each.folders]
    if not has_a_metric(model.kind) or not labelled:
        return []
    if _METRICS[model.kind][1] is _neighbours:
        found = _numbered_as_they_come([each for each in labelled if not each.is_pair])
    else:
        classes = Classes(model.labels or _RELEVANCE)
        if model.kind is Kind.RELEVANCE and not _are_classes(labelled, classes):
            return []
        number = _with_tags if model.kind is Kind.TAGS else _with_class
        found = [number(each, classes) for each in labelled]
    if found and len(labelled) < len(examples):
        first = next(each for each in examples if each.label in (None, "") and not each.folders)
        count = len(examples) - len(labelled)
        warn(f"{first.place} has no label. The accuracy leaves out the {count} of {len(examples)} that have none.")
    return found


def _are_classes(examples: Sequence[Example], classes: Classes) -> bool:
    """Pairs may have grades of relevance or of similarity instead."""
    graded = [each for each in examples if not each.folders and not classes.candidates(each.label)]
    if graded:
        warn(f"{graded[0].place} has the label {graded[0].label!r}. A reranker's accuracy needs labels of 0 and 1.")
    return not graded


def _numbered_as_they_come(examples: Sequence[Example]) -> list[Example]:
    """For a model without classes. With one label, or none that comes twice, neighbours would show nothing."""
    numbers: dict[str, int] = {}
    found = []
    for example in examples:
        name = "/".join(example.folders) if example.label in (None, "") else str(example.label)
        found.append(example._replace(label=numbers.setdefault(name, len(numbers))))
    return found if 1 < len(numbers) < len(found) else []


def _with_class(example: Example, classes: Classes) -> Example:
    label = example.label
    if label in (None, ""):
        label = next(filter(classes.candidates, example.folders), example.folders[-1])
    return example._replace(label=classes.index(label, example.place))


def _with_tags(example: Example, classes: Classes) -> Example:
    words = example.source.split() if isinstance(example.source, str) else example.source
    tags = example.label.split() if isinstance(example.label, str) else example.label
    if example.is_pair or not isinstance(tags, list | tuple) or len(tags) != len(words):
        raise CalibrationError(
            f"{example.place} does not have a tag for each word. Give records such as "
            '{"tokens": ["Ada", "sang"], "tags": ["B-PER", "O"]}, or texts without labels.'
        )
    return example._replace(source=Words(words), label=[classes.index(tag, example.place) for tag in tags])


def labelled_samples(examples: Sequence[Example], model: Pretrained, *, are_kept: bool = False) -> LabelledSamples:
    """Of what `with_class_numbers` gave. Unless they `are_kept`, they are read again for each marking."""
    metric, marks = _METRICS[model.kind]

    def encoded(position: int) -> Any:
        return model.encode(examples[position].source)

    read = functools.cache(encoded) if are_kept else encoded

    def mark(callee: Callee) -> Tensor:
        encodings = map(read, range(len(examples)))
        return marks(examples, ((each, callee(*model.inputs(each))) for each in encodings))

    return LabelledSamples(metric, mark, model.module)
