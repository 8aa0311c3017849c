"""Whether a change helps the whole model, on samples that it was not fitted to."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.observers.fake_quant import ActivationFakeQuant
from xnnquant.annotation.planning.annotation import Placement, place_fake_quants
from xnnquant.annotation.planning.decisions import decided_nodes
from xnnquant.annotation.planning.half import has_half
from xnnquant.engine.calibration import runner
from xnnquant.engine.calibration.dataset import Dataset, Sample
from xnnquant.engine.calibration.half_noise import TiledHalfKernels
from xnnquant.engine.calibration.observing import observe
from xnnquant.engine.calibration.sample_counts import affordable, answers_that_fit
from xnnquant.engine.calibration.sensitivity import readings_of
from xnnquant.engine.calibration.simulation import rounding_of, with_fake_quants
from xnnquant.engine.measure import answers
from xnnquant.engine.measure.forms import Flow
from xnnquant.engine.measure.values import Reading
from xnnquant.graph import scratch
from xnnquant.graph.closeness import decibels, divergences
from xnnquant.graph.tracing import same_random_numbers

Graphs = Mapping[str, GraphModule]  # by method

_LEAST_JUDGING, _LEAST_FOR_RANGES = 8, 8
_DB_FOR_A_SHARE = 10 / math.log(10)  # of a small change in a power
_USUAL_GAIN_DB = 1.0  # of a technique. A comparison with a larger standard error cannot show it.
_STANDARD_ERRORS = 2.0  # a loss beyond these is no chance


@dataclass(frozen=True)
class Score:
    noises: Tensor  # for each sample, as a share of the signal in all of them
    sqnr: float  # of the worst part of any answer
    variance: float  # of the total noise, by the luck of rounding. An answer of few values has much.

    def gain_over(self, other: "Score") -> float:
        """In dB. The total is often one sample's luck, and the typical sample hides a rare harm, so both count."""
        ratios = [decibels(*pair) for pair in zip(other.noises, self.noises, strict=True)]
        return (decibels(other.noises.sum(), self.noises.sum()) + sum(ratios) / max(len(ratios), 1)) / 2

    def doubt(self, other: "Score") -> float:
        """The loss against `other`, in dB, that is too little evidence against a change that its layers gain from.

        It is zero where the answers have values enough for a verdict, and 5 dB for six samples of two logits.
        """
        error = _DB_FOR_A_SHARE * math.hypot(self._relative_error, other._relative_error)
        return _STANDARD_ERRORS * error if error > _USUAL_GAIN_DB else 0.0

    def bears_out_a_gain(self, other: "Score", least: float) -> bool:
        """Whether a change that its layers gain from is likely to gain the whole model so many decibels."""
        return self.gain_over(other) + self.doubt(other) > least

    @property
    def _relative_error(self) -> float:
        total = float(self.noises.sum())
        return math.sqrt(self.variance) / total if 0 < total < math.inf else 0.0


class _Run(NamedTuple):
    """For each judged tensor and each last choice of a graph, its value in each sample."""

    answers: list[list[Tensor]]
    choices: list[list[Any]]


class Judge:
    """Keeps what the float graphs answer on the judging samples, and scores observed graphs against that.

    An observed graph is made to choose as the float one did, so that the rows after a top-k are the same rows.
    """

    def __init__(self, graphs: Graphs, dataset: Dataset) -> None:
        self.dataset = dataset
        self.samples = {name: self._samples(name, graph) for name, graph in graphs.items()}
        self._expected = {name: self._run(name, graph, runner.in_float) for name, graph in graphs.items()}
        self.readings = {name: self._readings(name, graph) for name, graph in graphs.items()}

    def _judged(self, method: str, graph: GraphModule, flow: Flow) -> list[Node]:
        return answers.returned(graph) if method in self.dataset.judged_by_kl else answers.judged(graph, flow)

    def _samples(self, method: str, graph: GraphModule) -> Sequence[Sample]:
        """A language model's logits are kept on disk."""
        samples = affordable(graph, self.dataset.only(method).judging, _LEAST_JUDGING)
        if scratch.is_in_use():
            return samples
        return samples[: answers_that_fit(graph, self._judged(method, graph, Flow(graph)))]

    def _readings(self, method: str, graph: GraphModule) -> list[Reading]:
        """Learned also from fitted samples, where the judging ones are too few."""
        if method in self.dataset.judged_by_kl:
            return []
        fitted = self.dataset.only(method).fitted
        return readings_of(graph, self._judged(method, graph, Flow(graph)), fitted, self._expected[method].answers)

    def answered(self, method: str) -> list[Sample]:
        """The samples to which the float graph gives numbers. Minus infinity counts as one, since masks set it."""
        answers = self._expected[method].answers
        samples = enumerate(self.samples[method])
        return [sample for index, sample in samples if all(_has_numbers(each[index]) for each in answers)]

    def _run(self, method: str, graph: GraphModule, through: runner.Through, like: _Run | None = None) -> _Run:
        flow = Flow(graph)
        found: dict[Node, list[Tensor]] = {node: [] for node in self._judged(method, graph, flow)}
        chosen: dict[Node, list[Any]] = {node: [] for node in flow.last_choices()}
        given = dict(zip(chosen, like.choices if like else (), strict=False))

        def keep(node: Node, value: Any) -> Any:
            if node in found:
                found[node].append(scratch.stored(value))
            if node in chosen:
                chosen[node].append(value)
            return _with_choice(value, given[node][len(chosen[node]) - 1]) if node in given else None

        call = TiledHalfKernels(graph) if through is rounding_of and has_half(graph) else None
        with same_random_numbers():
            torch.default_generator.manual_seed(0)
            watched = {*found, *chosen}
            runner.run(
                graph, self.samples[method], keep, through, device=self.dataset.device, call=call, watched=watched
            )
        return _Run(list(found.values()), list(chosen.values()))

    def score(self, observed: Graphs) -> Score:
        noises, worst, variance = [], math.inf, 0.0
        for name, graph in observed.items():
            shares = torch.zeros(len(self.samples[name]), dtype=torch.float64)
            for signal, noise, sizes in self._powers(name, graph):
                if signal.any():
                    shares += noise / signal.sum()
                    worst = min(worst, decibels(1, noise.sum() / signal.sum()))
                    # As for a sum of squares of normal errors.
                    variance += float(2 * (noise.sum() / signal.sum()) ** 2 / sizes.sum())
            noises.append(shares)
        return Score(torch.cat(noises), worst, variance)

    def _powers(self, method: str, graph: GraphModule) -> Iterator[Tensor]:
        """For each part of each answer, the samples' signals, their noises, and how many values they have."""
        expected = self._expected[method]
        actual = self._run(method, graph, rounding_of, like=expected)
        for index, (wanted, got) in enumerate(zip(expected.answers, actual.answers, strict=False)):
            pairs = list(zip(wanted, got, strict=True))
            if method in self.dataset.judged_by_kl:
                yield torch.tensor([_divergence(*pair) for pair in pairs], dtype=torch.float64).reshape(-1, 3).T
            elif pairs:
                yield from torch.stack([_powers(self.readings[method][index], *pair) for pair in pairs], 2)


def _has_numbers(answer: Tensor) -> bool:
    return not answer.is_floating_point() or bool((answer < math.inf).all())


def _with_choice(own: Any, given: Any) -> Any:
    """An operator's results, with the indices and truth values of another run."""

    def pick(ours: Tensor, theirs: Tensor) -> Tensor:
        is_comparable = ours.shape == theirs.shape  # not so after a size that the data decides
        return theirs if is_comparable and not ours.is_floating_point() else ours

    return pick(own, given) if isinstance(own, Tensor) else tuple(map(pick, own, given))


def _powers(reading: Reading, expected: Tensor, actual: Tensor) -> Tensor:
    if expected.shape != actual.shape:  # the data decides it
        return torch.zeros(len(reading.parts), 3, dtype=torch.float64)
    powers = reading.powers(expected.cpu(), actual.cpu())
    sizes = powers.new_tensor([part.numel() for part in reading.split(expected.cpu())])
    return torch.column_stack([powers, sizes])


def _divergence(expected: Tensor, actual: Tensor) -> list[float]:
    return [1.0, abs(float(divergences(expected, actual).sum())), expected.numel()]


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
        noises = torch.cat([each.noises for each in scores])
        return Score(noises, min(each.sqnr for each in scores), sum(each.variance for each in scores))


def _static(placement: Placement) -> list[tuple[Node, ActivationFakeQuant]]:
    pairs = [*((source, each) for (source, _), each in placement.edges.items()), *placement.outputs.items()]
    return [(source, each) for source, each in pairs if isinstance(each, ActivationFakeQuant)]
