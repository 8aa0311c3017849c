"""Spare ExecuTorch's last traces the way through each delegate.

They run the graph that a delegate was made from, only to learn the sizes of its results. That graph has those already.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from xnnquant.graph.nodes import inputs_among, is_tensor, value
from xnnquant.runtime import executorch_private


class _KnownResults:
    """As much of a partition's program as tracing and emitting read. It holds no weights."""

    def __init__(self, partition: ExportedProgram, results: list[Tensor]) -> None:
        self.graph = partition.graph
        self._results = results

    def module(self) -> Callable[..., list[Tensor]]:
        return lambda *_: [torch.empty_strided(each.shape, each.stride(), dtype=each.dtype) for each in self._results]


def use_known_results(delegate: Any) -> None:
    """Not for a size that depends on the data, which each trace names anew. The delegate then no longer runs here."""
    partition = delegate.original_module
    results = inputs_among(partition.graph.output_node().args)
    if all(is_tensor(node) and not has_free_unbacked_symbols(value(node)) for node in results):
        executorch_private.replace_partition(delegate, _KnownResults(partition, [value(node) for node in results]))
