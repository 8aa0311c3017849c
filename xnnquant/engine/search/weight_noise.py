"""The noise of the weights that GPTQ will round, at a cost that suits a large model: no layer is run again.

A weight's importance is taken as the product of its row's and its column's. A sample of rows stands for all in the
error, and a sample of columns in how much of that GPTQ will cancel.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import GraphModule, Node

from xnnquant.config.grids import WeightGrid
from xnnquant.engine.algorithms.gptq import remaining_noise
from xnnquant.engine.calibration.sensitivity import Gradients
from xnnquant.engine.calibration.statistics import RowLimit
from xnnquant.graph import marks
from xnnquant.graph.constants import evaluate
from xnnquant.graph.layers import Layer
from xnnquant.graph.nodes import operand

# How much of a weight stands for all of it. These are rules of thumb, which bound the time.
_SAMPLED_ROWS = 256
_SAMPLED_COLUMNS = 256


class WeightNoises:
    """For linears and tables. Each noise is a sum over the samples that have been added."""

    def __init__(self, graph: GraphModule, layers: Collection[Node]) -> None:
        self._graph = graph
        self._layers = layers
        self._rows: dict[Node, Any] = defaultdict(float)
        self._columns: dict[Node, Any] = defaultdict(float)
        self._grams: dict[Node, Any] = defaultdict(float)
        self._rows_seen = Counter[Node]()

    @property
    def wanted(self) -> set[Node]:
        """The tensors whose values and gradients `add` needs."""
        nodes = {*self._layers, *map(_input_of, self._layers)}
        return {node for node in nodes if not marks.is_constant(node)}

    @torch.no_grad()
    def add(self, found: Gradients) -> None:
        layers = [node for node in self._layers if node in found and _input_of(node) in found]
        layers = [node for node in layers if found[node][0].numel()]
        powers = {}
        for source in dict.fromkeys(map(_input_of, layers)):
            tensor, _ = found[source]
            rows = tensor.reshape(-1, tensor.shape[-1]).float()
            rows = rows * RowLimit().factors(rows)
            self._grams[source] += rows[:, :_SAMPLED_COLUMNS].T @ rows[:, :_SAMPLED_COLUMNS]
            self._rows_seen[source] += len(rows)
            powers[source] = rows.square_()
        for node in layers:
            _, gradient = found[node]
            gradient = gradient.reshape(-1, gradient.shape[-1]).float().square()
            power = powers[_input_of(node)]
            self._rows[node] += power.sum(1) @ gradient
            self._columns[node] += gradient.sum(1) @ power

    @torch.no_grad()
    def of(self, node: Node, grid: WeightGrid) -> float:
        if node not in self._rows:
            return 0.0
        weight = evaluate(self._graph, operand(node, 1 if Layer.of(node) else 0)).float()
        sampled = weight[:: math.ceil(len(weight) / _SAMPLED_ROWS)]
        importance = self._columns[node] / self._columns[node].mean().clamp(min=1e-30)
        errors = (grid.simulate(sampled, grid.least_error_scale(sampled)) - sampled).square() @ importance
        share = (errors / sampled.square().sum(1)).nan_to_num(0).mean()
        return float((share * self._reach(node, weight)).nan_to_num(0))

    def _reach(self, node: Node, weight: torch.Tensor) -> torch.Tensor:
        """What the noise would be if the error were as large as the weight."""
        if Layer.of(node) is None:
            return self._rows[node].mean()
        source = _input_of(node)
        gram = self._grams[source]
        uncancelled = remaining_noise(gram[None], self._rows_seen[source]) / gram.trace().clamp(min=1e-30)
        powers = torch.linalg.vector_norm(weight, dim=1).square()
        return self._rows[node] @ powers / weight.shape[1] * uncancelled


def _input_of(node: Node) -> Node:
    """A table's error is in its own result."""
    layer = Layer.of(node)
    return layer.input if layer else node
