"""Whether a change helps the whole model, on samples that it was not fitted to."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.calibration import runner
from xnnquant.calibration.dataset import Dataset, Sample
from xnnquant.calibration.observing import observe
from xnnquant.calibration.sample_counts import affordable, answers_that_fit
from xnnquant.calibration.sensitivity import answers
from xnnquant.calibration.simulation import rounding_of, with_fake_quants
from xnnquant.graph import scratch
from xnnquant.graph.closeness import decibels, divergences, powers
from xnnquant.observers.fake_quant import ActivationFakeQuant
from xnnquant.planning.annotation import Placement, place_fake_quants
from xnnquant.planning.decisions import decided_nodes

Graphs = Mapping[str, GraphModule]  # by method

_LEAST_JUDGING, _LEAST_FOR_RANGES = 8, 8


@dataclass(frozen=True)
class Score:
    noises: Tensor  # for each sample, as a share of the signal in all of them
    sqnr: float  # of the worst answer

    def gain_over(self, other: "Score") -> float:
        """In dB. The total is often one sample's luck, and the typical sample hides a rare harm, so both count."""
        ratios = [decibels(*pair) for pair in zip(other.noises, self.noises, strict=True)]
        return (decibels(other.noises.sum(), self.noises.sum()) + sum(ratios) / max(len(ratios), 1)) / 2


class Judge:
    """Keeps what the float graphs answer on the judging samples, and scores observed graphs against that."""

    def __init__(self, graphs: Graphs, dataset: Dataset) -> None:
        self.dataset = dataset
        self.samples = {name: self._samples(graph, dataset.only(name).judging) for name, graph in graphs.items()}
        self._expected = {name: self._answers(name, graph, runner.in_float) for name, graph in graphs.items()}

    def _samples(self, graph: GraphModule, judging: Sequence[Sample]) -> Sequence[Sample]:
        """A language model's logits are kept on disk."""
        return affordable(graph, judging, _LEAST_JUDGING)[: None if scratch.is_in_use() else answers_that_fit(graph)]

    def _answers(self, method: str, graph: GraphModule, through: runner.Through) -> list[list[Tensor]]:
        found: dict[Node, list[Tensor]] = {node: [] for node in answers(graph)}

        def keep(node: Node, value: Any) -> None:
            if node in found:
                found[node].append(scratch.stored(value))

        runner.run(graph, self.samples[method], keep, through, device=self.dataset.device)
        return list(found.values())

    def score(self, observed: Graphs) -> Score:
        noises, worst = [], math.inf
        for name, graph in observed.items():
            shares = torch.zeros(len(self.samples[name]), dtype=torch.float64)
            for expected, actual in zip(self._expected[name], self._answers(name, graph, rounding_of), strict=False):
                measure = _divergence if self.dataset.gives_logits else _powers
                pairs = [measure(*pair) for pair in zip(expected, actual, strict=True)]
                signal, noise = torch.tensor(pairs, dtype=torch.float64).reshape(-1, 2).T
                if signal.any():
                    shares += noise / signal.sum()
                    worst = min(worst, decibels(signal.sum(), noise.sum()))
            noises.append(shares)
        return Score(torch.cat(noises), worst)


def _powers(expected: Tensor, actual: Tensor) -> list[float]:
    return powers(expected, actual).tolist() if expected.shape == actual.shape else [0.0, 0.0]  # the data decides it


def _divergence(expected: Tensor, actual: Tensor) -> list[float]:
    return [1.0, abs(float(divergences(expected, actual).sum()))]


class Trial:
    """Planned float graphs, scored as if they were quantized with plain rounding and the ranges of a few samples.

    Their decisions may change between two scores.
    """

    def __init__(self, graphs: Graphs, judge: Judge) -> None:
        self.graphs, self.judge, self._scores = graphs, judge, dict[object, Score]()
        self._ranges = defaultdict[str, dict[str, Tensor]](dict)  # by method and tensor
        for name, graph in graphs.items():
            placement, data = place_fake_quants(graph, train_all=False), judge.dataset.only(name)
            observe(with_fake_quants(graph, placement), data, affordable(graph, data.fitted, _LEAST_FOR_RANGES))
            for source, fake_quant in _static(placement):
                if fake_quant.has_range:
                    self._ranges[name][source.name] = fake_quant.own_range()

    def placement(self, method: str) -> Placement:
        """The fake quantizers for the present decisions, with their ranges."""
        placement = place_fake_quants(self.graphs[method], train_all=False)
        for source, fake_quant in _static(placement):
            if source.name in self._ranges[method]:
                fake_quant.fix_range(self._ranges[method][source.name])
        return placement

    def score(self, *methods: str) -> Score:
        """Of these methods, or of all."""
        scores = []
        for name in methods or self.graphs:
            key = name, tuple(decision for _, decision in decided_nodes(self.graphs[name]))
            if key not in self._scores:
                self._scores[key] = self.judge.score({name: with_fake_quants(self.graphs[name], self.placement(name))})
            scores.append(self._scores[key])
        return Score(torch.cat([each.noises for each in scores]), min(each.sqnr for each in scores))


def _static(placement: Placement) -> list[tuple[Node, ActivationFakeQuant]]:
    pairs = [*((source, each) for (source, _), each in placement.edges.items()), *placement.outputs.items()]
    return [(source, each) for source, each in pairs if isinstance(each, ActivationFakeQuant)]
