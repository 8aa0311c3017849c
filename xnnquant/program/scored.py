"""Samples that nothing was fitted to, with what the float model gives for them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from xnnquant.capture.exporting import Captured
from xnnquant.capture.signature import Flat
from xnnquant.graph.attributes import runnable_copy
from xnnquant.graph.torch_private import pytree

_MOST_BYTES = 512 << 20


@dataclass(frozen=True)
class Scored:
    samples: list[Flat]
    expected: list[list[Any]]

    @staticmethod
    def of(method: Captured, samples: Iterable[Flat]) -> "Scored":
        """As many as fit into memory. `method` must be as it was before recovery, of which some is not exact."""
        scored, graph, size = Scored([], []), runnable_copy(method.graph), 0
        for sample in samples:
            outputs = pytree.tree_leaves(method.signature.call(graph, sample))
            scored.samples.append(sample)
            scored.expected.append(pytree.tree_map_only(Tensor, Tensor.clone, outputs))  # one may be the state itself
            size += sum(leaf.nbytes for leaf in (*sample, *outputs) if isinstance(leaf, Tensor))
            if size > _MOST_BYTES:
                break
        return scored
