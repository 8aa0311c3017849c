"""The rows of a layer's input that are only padding, and reach no output.

In short texts that are padded to one length they are most rows, and unlike the others. A correction that is fitted to
them moves the real tokens the wrong way.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.engine.calibration.dataset import Sample
from xnnquant.engine.calibration.runner import elements
from xnnquant.engine.calibration.sensitivity import gradients
from xnnquant.errors import quietly
from xnnquant.graph.attributes import state_paths
from xnnquant.graph.layers import Layer
from xnnquant.graph.nodes import shape

# These are rules of thumb, which bound the time.
_LEAST_SHARE = 1 / 8  # of the rows. Less padding does little harm, and no word of a text is so common.
_BACKWARD_PASSES = 2


@dataclass(frozen=True)
class _Marker:
    """A value of one input that may stand for padding, such as a mask's zero or a token's id."""

    position: int
    value: float

    def marks(self, sample: Sample) -> Tensor:
        return sample.inputs[self.position].flatten() == self.value


class Padding:
    """It is found only where an input has a value for each row, and where gradients show that nothing reads it."""

    def __init__(self, graph: GraphModule, samples: Sequence[Sample], layers: Iterable[Layer]) -> None:
        self._markers: dict[Node, _Marker] = {}
        rows = {each.input: elements(each.node) // shape(each.weight)[0] for each in layers if each.is_linear}
        candidates = [] if state_paths(graph) else _common_values(graph, samples, set(rows.values()))
        if not candidates:
            return
        probed = samples[:_BACKWARD_PASSES]
        for tensor, idle in _idle_rows(graph, probed, list(rows)).items():
            counts = {marker: _idle_count(marker, probed, idle) for marker in candidates}
            best = max(candidates, key=counts.__getitem__)
            if counts[best]:
                self._markers[tensor] = best

    def real_rows(self, tensor: Node, sample: Sample) -> Tensor | None:
        """For each row, whether it is no padding. None if this tensor has none."""
        marker = self._markers.get(tensor)
        return ~marker.marks(sample) if marker else None


def _common_values(graph: GraphModule, samples: Sequence[Sample], row_counts: set[int]) -> list[_Marker]:
    found = []
    for position, placeholder in enumerate(graph.graph.find_nodes(op="placeholder")):
        if elements(placeholder) < 2 or elements(placeholder) not in row_counts:
            continue
        leaves = [sample.inputs[position].flatten() for sample in samples]
        if leaves[0].is_complex():
            continue
        values, counts = torch.cat(leaves).double().unique(return_counts=True)
        is_common = (counts >= _LEAST_SHARE * counts.sum()) & (counts < counts.sum())
        found += [_Marker(position, value) for value in values[is_common].tolist()]
    return found


@quietly()  # without gradients, no row is found idle
def _idle_rows(graph: GraphModule, samples: Sequence[Sample], tensors: Sequence[Node]) -> dict[Node, list[Tensor]]:
    """For each tensor and each sample, which rows have no gradient."""

    def at_random(output: Tensor, generator: torch.Generator) -> Tensor:
        return torch.randn(output.shape, generator=generator, dtype=output.dtype)

    idle: dict[Node, list[Tensor]] = {}
    for found in gradients(graph, samples, tensors, at_random):
        for tensor, (_, gradient) in found.items():
            idle.setdefault(tensor, []).append(~gradient.any(-1).flatten())
    return idle


def _idle_count(marker: _Marker, samples: Sequence[Sample], idle: Sequence[Tensor]) -> int:
    """How many rows it marks, or zero unless all of those are idle and some others are not."""
    marks = [marker.marks(sample) for sample in samples]
    if [len(each) for each in marks] != [len(each) for each in idle]:
        return 0
    is_marked = torch.cat(marks)
    is_idle = torch.cat(list(idle))
    return int(is_marked.sum()) if is_idle[is_marked].all() and not is_idle.all() else 0
