"""The ways to round a model's weights: with GPTQ, with bias correction, with both, or plainly.

Each layer can gain on its own result while the whole model loses, so each way is scored. Where the best does harm on
shifted copies of the samples, GPTQ is fitted again with caution.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.planner import runs_static
from xnnquant.config.recovery import Recovery
from xnnquant.engine.algorithms import bias_correction, gptq
from xnnquant.engine.algorithms.structure.shared_weights import sharing_layers
from xnnquant.engine.calibration import blockwise, runner, shifts
from xnnquant.engine.calibration.dataset import Dataset, Sample
from xnnquant.engine.calibration.gains import Gain
from xnnquant.engine.calibration.judge import Graphs, Judge, Score
from xnnquant.engine.calibration.moments import InputMoments
from xnnquant.engine.calibration.quantized_layers import QuantizedLayer, quantized_layers
from xnnquant.engine.calibration.shift_judge import Scored, ShiftJudge
from xnnquant.engine.calibration.simulation import copy_observed
from xnnquant.errors import CalibrationError
from xnnquant.graph import marks
from xnnquant.graph.attributes import copy_graph


class Candidate(NamedTuple):
    graphs: Graphs
    gains: list[Gain]
    score: Score
    trust: float = 0.0  # its share of the benefit of the doubt: a half for each of the two techniques


def steps(observed: Graphs, recovery: Recovery) -> int:
    """How often `best_rounding` reports a layer, unless it has to fit GPTQ again."""
    passes = 1 + (recovery.optimize_rounding is None and recovery.correct_bias is not False)
    return passes * sum(len(quantized_layers(graph)) for graph in observed.values())


def best_rounding(
    plain: Scored, judge: Judge, shift_judge: ShiftJudge, recovery: Recovery, on_layer: Callable[[], object]
) -> tuple[Candidate, list[str]]:
    """Of the ways that the switches allow, with notes for the report. Without data, the one with most techniques."""
    ways = _Ways(plain, judge, recovery, on_layer)

    def gain(candidate: Candidate) -> float:
        return candidate.score.gain_over(plain.score) + candidate.trust * candidate.score.doubt(plain.score)

    def is_safe(candidate: Candidate, *, is_strict: bool = False) -> bool:
        if not candidate.gains:
            return True
        after = Scored(candidate.graphs, candidate.score)
        return not shift_judge.harmed_samples(plain.graphs, plain, after, is_strict=is_strict)

    def any_gains_safely(candidates: list[Candidate], *, is_strict: bool = False) -> bool:
        ranked = sorted(candidates, key=gain, reverse=True)
        return any(gain(each) > 0 and is_safe(each, is_strict=is_strict) for each in ranked)

    first = ways.one_pass(recovery.optimize_rounding)
    found = ways.candidates(first)
    if first.rounded and not recovery.optimize_rounding:
        # Caution costs much less accuracy than dropping GPTQ, so it takes less evidence.
        if max(map(gain, found)) > 0 and not any_gains_safely(found, is_strict=True):
            cautious = ways.candidates(ways.one_pass(None, is_cautious=True))
            found = cautious if any_gains_safely(cautious, is_strict=True) else found + cautious
        # Bias correction alone takes another pass through the model, so it is tried only if GPTQ has shown no gain.
        has_shown_gain = gain(found[-1]) > 0 and any_gains_safely(found)
        if recovery.correct_bias is not False and not has_shown_gain:
            found += ways.candidates(ways.one_pass(False))
    is_forced = (recovery.optimize_rounding and first.rounded) or (recovery.correct_bias and first.corrected)
    if first.gains and not is_forced:
        found.append(Candidate(plain.graphs, [], plain.score))
    ranked = sorted(found, key=gain, reverse=True)
    return next(filter(is_safe, ranked), ranked[0]), list(ways.notes)


class _Pass(NamedTuple):
    graphs: Graphs
    rounded: list[Gain]
    corrected: list[Gain]

    @property
    def gains(self) -> list[Gain]:
        return self.rounded + self.corrected


class _Ways:
    """Makes the candidates, each from a copy of the plainly rounded graphs."""

    def __init__(self, plain: Scored, judge: Judge, recovery: Recovery, on_layer: Callable[[], object]) -> None:
        self._plain = plain
        self._judge = judge
        self._corrects = recovery.correct_bias
        self._on_layer = on_layer
        self._when_faint = _faint_moments(plain.graphs, judge.dataset) if recovery.correct_bias is None else {}
        self.notes: dict[str, None] = {}

    def one_pass(self, rounds: bool | None, *, is_cautious: bool = False) -> _Pass:
        """GPTQ as the switch `rounds` says, and bias correction, from the first layer to the last."""

        def needs(layer: QuantizedLayer) -> bool | None:
            """True for a Gram matrix, False for the other moments alone, and None for nothing."""
            is_needed = layer.layer and (self._corrects is not False or gptq.is_wanted(layer, rounds))
            return gptq.needs_gram(layer, rounds) if is_needed else None

        dataset = self._judge.dataset
        graphs = {name: copy_observed(graph) for name, graph in self._plain.graphs.items()}
        shared = _shared_moments(graphs, dataset, needs)
        rounded: list[Gain] = []
        corrected: list[Gain] = []
        for name, graph in graphs.items():
            for group in blockwise.layer_inputs(graph, dataset.only(name), needs, shared, self.notes):
                rounded += gptq.apply(group, rounds, is_cautious=is_cautious)
                for each in group:
                    if self._corrects is not False:
                        when_faint = self._when_faint.get(_identity(name, each.layer))
                        corrected += bias_correction.apply(each, when_faint, is_forced=bool(self._corrects))
                    self._on_layer()
        return _Pass(graphs, rounded, corrected)

    def candidates(self, done: _Pass) -> list[Candidate]:
        """What the pass gave, and then its integers alone."""
        found = [self._scored(done)]
        if done.rounded and done.corrected and not self._corrects:
            integers_alone = _with_integers_of(done.graphs, self._plain.graphs)
            found.append(self._scored(_Pass(integers_alone, done.rounded, [])))
        return found

    def _scored(self, done: _Pass) -> Candidate:
        score = self._judge.score(done.graphs) if done.gains else self._plain.score
        techniques = bool(done.rounded) + bool(done.corrected)
        return Candidate(done.graphs, done.gains, score, trust=techniques / 2)


def _with_integers_of(rounded: Graphs, plain: Graphs) -> Graphs:
    graphs = {name: copy_graph(graph) for name, graph in plain.items()}
    for name, graph in graphs.items():
        for each in quantized_layers(rounded[name]):
            graph.set_submodule(str(each.site.target), each.fake_quant)
    return graphs


def _shared_moments(graphs: Graphs, dataset: Dataset, needs: blockwise.Needs) -> dict[str, InputMoments]:
    """A weight that several methods share sees the float inputs of all, so that each rounds it alike."""
    found: dict[str, InputMoments] = {}
    for name, graph in graphs.items():
        layers = {each.node: each for each in quantized_layers(graph)}
        readers = defaultdict[Node, list[InputMoments]](list)
        for identity, layer in sharing_layers(graph):
            if layer.node in layers and (with_gram := needs(layers[layer.node])) is not None:
                readers[layer.input].append(found.setdefault(identity, InputMoments(layer, with_gram=with_gram)))
        _add_moments(graph, dataset.only(name).fitted, readers)
    return found


def _faint_moments(graphs: Graphs, dataset: Dataset) -> dict[str, InputMoments]:
    """What each dynamic layer reads on faint copies of the samples, by its `_identity`."""
    found: dict[str, InputMoments] = {}
    for name, graph in graphs.items():
        readers = defaultdict[Node, list[InputMoments]](list)
        for each in quantized_layers(graph):
            if each.layer and not runs_static(each.node):
                moments = found.setdefault(_identity(name, each), InputMoments(each.layer, with_gram=False))
                readers[each.layer.input].append(moments)
        copies = shifts.shifted(graph, dataset.only(name), shifts.faint, shifts.glance_count(graph))
        with contextlib.suppress(CalibrationError):  # a model that does not take faint data cannot be harmed on it
            _add_moments(graph, copies, readers)
    return found


def _identity(method: str, layer: QuantizedLayer) -> str:
    """It is the same in each copy of a graph, and in each method that shares the weight."""
    return str(layer.node.meta.get(marks.SHARED_WEIGHT, f"{method} {layer.node.name}"))


def _add_moments(graph: GraphModule, samples: Sequence[Sample], readers: Mapping[Node, list[InputMoments]]) -> None:
    """Run the graph in float, and add each tensor to the moments that read it."""

    def add(node: Node, tensor: Tensor) -> None:
        if tensor.numel():
            for moments in readers[node]:
                moments.add(tensor * moments.row_factors(tensor))

    if readers:
        runner.run(graph, samples, add, watched=readers)
