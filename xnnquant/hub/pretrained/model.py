"""`Pretrained`: what the builder needs to know of a model, whatever its kind."""

import abc
import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from xnnquant.hub.data.examples import Example

Inputs = tuple[Tensor, ...]
LABELS_FILE = "labels.txt"


class Kind(enum.Enum):
    """The values are for messages."""

    PICTURE_CLASSES = "an image classifier"
    PICTURE_FEATURES = "a model of image features"
    DETECTION = "a detector"
    SEGMENTATION = "a segmentation model"
    DEPTH = "a depth model"
    TEXT_CLASSES = "a text classifier"
    ESTIMATES = "a regression model for texts"
    TAGS = "a tagger"
    RELEVANCE = "a reranker"
    EMBEDDING = "an embedder"

    @property
    def takes_text(self) -> bool:
        return self in (Kind.TEXT_CLASSES, Kind.ESTIMATES, Kind.TAGS, Kind.RELEVANCE, Kind.EMBEDDING)


class Around(nn.Module):
    """Another `forward` for a network. It shares the network's members, so selectors know them by their own names."""

    network: Any

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        members = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        vars(self).update({name: vars(network)[name] for name in members}, network=network)
        self.eval()


class Pretrained(abc.ABC):
    """
    Attributes:
        module: What the program does, in float.
        labels: The names of its classes, if it has any.
        usage: What the app must do before and after the call.
    """

    kind: Kind
    module: nn.Module
    labels: Sequence[str]
    usage: list[str]
    dynamic_shapes: Any = None

    @abc.abstractmethod
    def encode(self, source: Any) -> Any:
        """The costly part of the way from an example's source to its inputs. The result is small enough to keep."""

    @abc.abstractmethod
    def inputs(self, encoded: Any) -> Inputs:
        """The arguments of one call."""

    @abc.abstractmethod
    def example(self) -> Inputs:
        """A result keeps it, so it is none of the user's samples."""

    @abc.abstractmethod
    def samples(self, examples: Sequence[Example]) -> Iterable[Inputs]:
        """To calibrate or to compare on. Of many examples, only a random part is read."""

    def files(self) -> Mapping[str, bytes]:
        """Those that go beside the program, by their names."""
        if not self.labels:
            return {}
        lines = [" ".join(label.split()) + "\n" for label in self.labels]
        return {LABELS_FILE: "".join(lines).encode()}


def labels_of(config: Any) -> list[str]:
    """Of a model of transformers. Its numbers may have gaps."""
    return [str(config.id2label.get(index, index)) for index in range(config.num_labels)]
