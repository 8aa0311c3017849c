"""What the calibration sample shows about the channels of a graph's tensors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from xnnquant.graph.attributes import copy_graph

_ROWS = 512


@dataclass(frozen=True)
class ChannelStatistics:
    low: Tensor  # of each channel, over the whole sample
    high: Tensor
    rows: Tensor  # [positions, channels], drawn evenly from it

    def rescaled(self, scale: Tensor | float, shift: Tensor | float = 0.0) -> "ChannelStatistics":
        return ChannelStatistics(*((part - shift) / scale for part in (self.low, self.high, self.rows)))

    @property
    def magnitude(self) -> Tensor:
        return self.high.maximum(-self.low)

    @property
    def power(self) -> Tensor:
        return self.rows.square().mean(0)


Statistics = dict[tuple[Node, int], ChannelStatistics]  # by tensor and channel dimension


def watch(module: GraphModule, inputs: Sequence[Any], visit: Callable[[str, Any], None]) -> None:
    """Run a graph on flat inputs, and show `visit` each node's name and value."""

    class Watcher(Interpreter):
        def run_node(self, node: Node) -> Any:
            result = super().run_node(node)
            visit(node.name, result)
            return result

    with torch.no_grad():
        Watcher(module).run(*inputs, enable_io_processing=False)


def gather(
    module: GraphModule, samples: Sequence[Sequence[Any]], wanted: Iterable[tuple[Node, int]]
) -> Statistics:
    """Statistics for each tensor and channel dimension. A tensor that was empty or not finite is left out."""
    requests: dict[str, list[tuple[Node, int]]] = {}
    for node, dim in dict.fromkeys(wanted):
        requests.setdefault(node.name, []).append((node, dim))
    found: Statistics = {}
    generator, quota = torch.Generator().manual_seed(0), -(-_ROWS // len(samples))

    def visit(name: str, tensor: Any) -> None:
        for key in requests.get(name, ()) if isinstance(tensor, Tensor) and tensor.numel() else ():
            columns = tensor.movedim(key[1], -1)[None]
            others = tuple(range(columns.dim() - 1))
            picks = torch.randperm(columns[..., 0].numel(), generator=generator)[:quota]
            new = ChannelStatistics(
                columns.amin(others), columns.amax(others), columns[torch.unravel_index(picks, columns.shape[:-1])]
            )
            if old := found.get(key):
                new = ChannelStatistics(old.low.minimum(new.low), old.high.maximum(new.high), torch.cat([old.rows, new.rows]))
            found[key] = new

    runnable = copy_graph(module)  # running may change its buffers
    for sample in samples if requests else ():
        watch(runnable, sample, visit)
    return {key: each for key, each in found.items() if each.magnitude.isfinite().all()}
