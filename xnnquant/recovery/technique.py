"""What a recovery technique is: a module with two functions, and a place in the lists of `ptq/steps.py`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.config.recovery import Recovery
from xnnquant.recovery.gains import Gain
from xnnquant.recovery.moments import InputMoments
from xnnquant.recovery.statistics import ChannelStatistics


class Channels(NamedTuple):
    """A request for a tensor's `ChannelStatistics`, from the first samples. Only a float graph can have them."""

    tensor: Node
    dim: int


class Moments(NamedTuple):
    """A request for a layer's `InputMoments`, which are streamed from all samples during calibration."""

    layer: Node
    with_gram: bool = False


Request = Channels | Moments
RoundingCache = dict[object, tuple[Tensor, Tensor]]  # lets methods, and a search's trials, round each weight once


@dataclass
class Statistics:
    """The answers. One is missing where there was no data, or none that was finite."""

    channels: dict[tuple[Node, int], ChannelStatistics] = field(default_factory=dict)
    moments: dict[Node, InputMoments] = field(default_factory=dict)
    rounded: RoundingCache = field(default_factory=dict)


class Technique(Protocol):
    """It sees one graph. Methods that share a weight get equal statistics for it, and so reach the same result."""

    def wants(self, module: GraphModule, recovery: Recovery) -> Iterable[Request]:
        """The statistics that `apply` needs."""

    def apply(self, module: GraphModule, statistics: Statistics, recovery: Recovery) -> list[Gain]:
        """Edit the graph, and say what that gained. Both functions do nothing where `recovery` forbids it."""
