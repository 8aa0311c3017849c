"""What a recovery technique is: a module with two functions, and a place in the lists of `ptq/steps.py`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.calibration.gains import Gain
from xnnquant.calibration.moments import InputMoments
from xnnquant.calibration.quantized_layers import QuantizedLayer
from xnnquant.calibration.statistics import ChannelStatistics
from xnnquant.capture.signature import Flat
from xnnquant.config.recovery import Recovery


class Channels(NamedTuple):
    """A request for a tensor's `ChannelStatistics`, from the first samples. Only a float graph can have them."""

    tensor: Node
    dim: int
    is_per_token: bool = False  # each row is quantized on its own, so a huge one counts for no more


class Moments(NamedTuple):
    """A request for a layer's `InputMoments`, and where the samples can be run again, for what it has `Inherited`."""

    layer: Node
    with_gram: bool = False


Request = Channels | Moments
# Lets methods, and a search's trials, round each weight once.
RoundingCache = dict[object, tuple[Tensor, Tensor, float]]


@dataclass
class Inherited:
    """What a layer's result lacks because the layers before it are quantized, and rows to try a cure on."""

    mean: Tensor  # for each output channel
    cross: Tensor | None  # [groups, width, outputs]: its products with the patches of the Gram matrix
    held_out_patches: Tensor  # [groups, rows, width], with no rows if no sample is held out
    held_out_lack: Tensor  # [groups, rows, outputs]

    def held_out_errors(self, change: Tensor, outputs: slice = slice(None)) -> Tensor:
        """What is left on those rows, if the weights of these outputs change by so much."""
        groups, _, width = self.held_out_patches.shape
        return self.held_out_patches @ change.reshape(groups, -1, width).mT - self.held_out_lack[..., outputs]


@dataclass
class Statistics:
    """The answers. One is missing where there was no data, or none that was finite."""

    channels: dict[tuple[Node, int], ChannelStatistics] = field(default_factory=dict)
    moments: dict[Node, InputMoments] = field(default_factory=dict)
    inherited: dict[Node, Inherited] = field(default_factory=dict)
    layers: list[QuantizedLayer] = field(default_factory=list)  # after calibration, those whose turn it is
    rounded: RoundingCache = field(default_factory=dict)
    samples: Sequence[Flat] = ()  # where calls are independent of each other, the first of them
    held_out: Sequence[Flat] = ()  # and some that nothing is fitted to


class Technique(Protocol):
    """It sees one graph. Methods that share a weight get equal statistics for it, and so reach the same result."""

    def wants(self, module: GraphModule, recovery: Recovery) -> Iterable[Request]:
        """The statistics that `apply` needs."""

    def apply(self, module: GraphModule, statistics: Statistics, recovery: Recovery) -> list[Gain]:
        """Edit the graph, and say what that gained. Both functions do nothing where `recovery` forbids it."""
