"""The recovery techniques, and the order in which they run. A new one needs only its place in these lists."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch.fx import GraphModule

from xnnquant import progress
from xnnquant.algorithms import (
    bias_correction,
    equalization,
    gptq,
    mixed_precision,
    outliers,
    ranges,
    rotation,
    smoothquant,
)
from xnnquant.algorithms.structure import shared_weights, tied_tables
from xnnquant.algorithms.technique import Request, RoundingCache, Statistics, Technique
from xnnquant.calibration.gains import Gain
from xnnquant.calibration.moments import remove_moments
from xnnquant.calibration.quantized_layers import quantized_layers
from xnnquant.config.recovery import Recovery
from xnnquant.graph import attributes, marks
from xnnquant.graph.editing import tidy
from xnnquant.ptq import blockwise
from xnnquant.ptq.calibrator import Calibrator, Graphs, blaming_the_sample

# These change the float graph, and so come before any range is observed. Each list gets one pass over the data.
BEFORE_CALIBRATION: list[list[Technique]] = [[rotation, equalization], [outliers, smoothquant], [mixed_precision]]
ON_RANGES: list[Technique] = [ranges]
AFTER_CALIBRATION: list[Technique] = [gptq, bias_correction]

_TRIES_AT_SHARING = 3


@torch.no_grad()
@progress.stage("Rescaling channels")
def recover_float_graphs(graphs: Graphs, recovery: Recovery, calibrator: Calibrator) -> tuple[Graphs, list[Gain]]:
    """The graphs are used up.

    A method may have a shared layer in other surroundings, and so rescale it otherwise than the rest. That would
    store it twice, so such weights are pinned, and the techniques start again.
    """
    shares = shared_weights.mark_shared_weights(graphs.values())
    tied_tables.mark_tied_tables(graphs.values())
    for tries_left in reversed(range(_TRIES_AT_SHARING if shares else 1)):
        edited = {name: attributes.copy_graph(graph) for name, graph in graphs.items()} if tries_left else graphs
        gains = []
        for stage in BEFORE_CALIBRATION:
            requests = {name: _requests(stage, graph, recovery) for name, graph in edited.items()}
            gains += _apply(stage, edited, calibrator.channel_statistics(edited, requests), recovery)
        if not (unequal := shared_weights.diverged(edited.values())):
            break
        for graph in graphs.values():
            for identity, layer in shared_weights.sharing_layers(graph):
                if identity in unequal or tries_left == 1:
                    layer.node.meta[marks.PINNED_WEIGHT] = True
    tied_tables.follow_output_layers(edited.values())
    for graph in edited.values():
        tidy(graph)
    return edited, gains


@torch.no_grad()
@progress.stage("Choosing ranges")
def recover_ranges(calibrated: Graphs, recovery: Recovery, calibrator: Calibrator) -> list[Gain]:
    """It changes the fake quantizers, so calibration cannot go on afterwards."""
    return _apply(
        ON_RANGES, calibrated, calibrator.channel_statistics(calibrated, dict.fromkeys(calibrated, ())), recovery
    )


def stream_statistics(observed: GraphModule, recovery: Recovery) -> None:
    Calibrator.stream_moments(observed, _requests(AFTER_CALIBRATION, observed, recovery))


@torch.no_grad()
def recover_weights(
    calibrated: Graphs, recovery: Recovery, calibrator: Calibrator, rounded: RoundingCache
) -> list[Gain]:
    """Edits copies of calibrated graphs. They share their fake quantizers with the originals, so those are replaced."""
    for graph in calibrated.values():
        for each in quantized_layers(graph):
            setattr(graph, str(each.site.target), copy.deepcopy(each.fake_quant))
    gains = []
    with progress.stage("Rounding weights", sum(len(quantized_layers(graph)) for graph in calibrated.values())) as bar:
        for turn in _turns(calibrated, recovery, calibrator, rounded):
            gains += _apply(AFTER_CALIBRATION, calibrated, turn, recovery)
            bar.update(sum(len(statistics.layers) for statistics in turn.values()))
    for graph in calibrated.values():
        remove_moments(graph)
    return gains


def _turns(
    calibrated: Graphs, recovery: Recovery, calibrator: Calibrator, rounded: RoundingCache
) -> Iterator[Mapping[str, Statistics]]:
    """Layer by layer where the samples can be run again, and otherwise all at once, from what calibration streamed."""
    if not calibrator.samples:
        yield Calibrator.streamed_moments(calibrated, rounded)
        return
    ((name, graph),) = calibrated.items()
    requests = _requests(AFTER_CALIBRATION, graph, recovery)
    with blaming_the_sample(graph, earlier_calls=0):
        for statistics in blockwise.turns(graph, requests, calibrator.samples, calibrator.held_out):
            yield {name: dataclasses.replace(statistics, rounded=rounded)}


def _requests(techniques: Iterable[Technique], graph: GraphModule, recovery: Recovery) -> list[Request]:
    return [request for technique in techniques for request in technique.wants(graph, recovery)]


def _apply(
    techniques: Sequence[Technique], graphs: Graphs, statistics: Mapping[str, Statistics], recovery: Recovery
) -> list[Gain]:
    gains: list[Gain] = []
    for name, graph in graphs.items():
        known = {(gain.technique, gain.decibels) for gain in gains}  # a shared layer gains the same in each method
        for technique in techniques:
            found = technique.apply(graph, statistics[name], recovery)
            gains += [gain for gain in found if (gain.technique, gain.decibels) not in known]
    return gains
