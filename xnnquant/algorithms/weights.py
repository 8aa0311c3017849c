"""The ways to round a model's weights: with GPTQ, with bias correction, with both, or plainly.

Each layer can gain on its own result while the whole model loses, so each way is scored.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.fx import Node

from xnnquant.algorithms import bias_correction, gptq
from xnnquant.algorithms.structure.shared_weights import sharing_layers
from xnnquant.calibration import blockwise, runner
from xnnquant.calibration.dataset import Dataset
from xnnquant.calibration.gains import Gain
from xnnquant.calibration.judge import Graphs, Judge, Score
from xnnquant.calibration.moments import InputMoments
from xnnquant.calibration.quantized_layers import QuantizedLayer, quantized_layers
from xnnquant.calibration.simulation import copy_observed
from xnnquant.config.recovery import Recovery
from xnnquant.graph.attributes import copy_graph


class Candidate(NamedTuple):
    graphs: Graphs
    gains: list[Gain]
    score: Score


def steps(observed: Graphs, recovery: Recovery) -> int:
    """How often `best_rounding` reports a layer, at most."""
    passes = 1 + (recovery.optimize_rounding is None and recovery.correct_bias is not False)
    return passes * sum(len(quantized_layers(graph)) for graph in observed.values())


def best_rounding(
    plain: Candidate, judge: Judge, recovery: Recovery, on_layer: Callable[[], object]
) -> tuple[Candidate, list[str]]:
    """Of the ways that the switches allow, with notes for the report. Without data, the one with most techniques."""
    rounds, corrects, notes = recovery.optimize_rounding, recovery.correct_bias, dict[str, None]()
    observed, dataset = plain.graphs, judge.dataset

    def scored(graphs: Graphs, gains: list[Gain]) -> Candidate:
        return Candidate(graphs, gains, judge.score(graphs) if gains else plain.score)

    def one_pass(rounds: bool | None) -> tuple[Graphs, list[Gain], list[Gain]]:
        def needs(layer: QuantizedLayer) -> bool | None:
            """True for a Gram matrix, False for the other moments alone, and None for nothing."""
            is_needed = layer.layer and (corrects is not False or gptq.is_wanted(layer, rounds))
            return gptq.needs_gram(layer, rounds) if is_needed else None

        graphs, rounded, corrected = {name: copy_observed(graph) for name, graph in observed.items()}, [], []
        shared = _shared_moments(graphs, dataset, needs)
        for name, graph in graphs.items():
            for group in blockwise.layer_inputs(graph, dataset.only(name), needs, shared, notes):
                rounded += gptq.apply(group, rounds)
                for each in group:
                    corrected += bias_correction.apply(each, is_forced=bool(corrects)) if corrects is not False else []
                    on_layer()
        return graphs, rounded, corrected

    both, rounded, corrected = one_pass(rounds)
    found = [scored(both, rounded + corrected)]
    if rounded and corrected and not corrects:
        found.append(scored(_with_integers_of(both, observed), rounded))
    # Bias correction alone takes another pass through the model, so it is tried only if GPTQ has shown no gain.
    if rounded and not rounds and corrects is not False and not found[-1].score.gain_over(plain.score) > 0:
        graphs, _, corrected = one_pass(False)
        found += [scored(graphs, corrected)] * bool(corrected)
    if found[0].gains and not (rounds and rounded) and not (corrects and corrected):
        found.append(plain)
    return max(found, key=lambda each: each.score.gain_over(plain.score)), list(notes)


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
        layers, readers = {each.node: each for each in quantized_layers(graph)}, dict[Node, list[InputMoments]]()
        for identity, layer in sharing_layers(graph):
            if layer.node in layers and (with_gram := needs(layers[layer.node])) is not None:
                moments = found.setdefault(identity, InputMoments(layer, with_gram=with_gram))
                readers.setdefault(layer.input, []).append(moments)

        def add(node: Node, tensor: Tensor, readers: dict[Node, list[InputMoments]] = readers) -> None:
            for moments in readers[node] if node in readers and tensor.numel() else ():
                moments.add(tensor * moments.row_factors(tensor))

        runner.run(graph, dataset.only(name).fitted if readers else (), add)
    return found
