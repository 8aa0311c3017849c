"""Start training from what post-training quantization makes of the model."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import nn
from torch.fx import GraphModule

from xnnquant import progress
from xnnquant.backend.targets import Call
from xnnquant.calibration.gains import Gain
from xnnquant.capture import samples
from xnnquant.capture.signature import Flat
from xnnquant.config.settings import Settings
from xnnquant.errors import quietly
from xnnquant.graph.constants import fold_constants
from xnnquant.observers.fake_quant import ActivationFakeQuant
from xnnquant.program.program import FORWARD, Program
from xnnquant.program.simulation import simulate
from xnnquant.ptq.prepared import calibrated
from xnnquant.qat import carrying
from xnnquant.qat.conversion import converted
from xnnquant.qat.deployed import Deployed, Deployment
from xnnquant.qat.rescaling import hold_weights
from xnnquant.qat.start import Start
from xnnquant.report.layer_error import output_sqnr

_COMPARED_SAMPLES = 4
_MOST_LOST_DB = 1.5  # two programs that differ only by float rounding come within this of each other


class Calibrated(NamedTuple):
    start: Start
    deployed: Deployed  # with that start, and with ranges in its fake quantizers
    gains: list[Gain]


def calibrate(model: nn.Module, deployment: Deployment, calibration: Iterable[Any]) -> Calibrated:
    """`model` is a private float copy on the CPU."""
    plain = deployment.plan(model, Start(), reviews=True)
    carrying.name_nodes(plain)
    fold_constants(plain.captured.graph)
    kept, stream = samples.keep_some(samples.read_samples(calibration, plain.captured.signature, plain.captured.masks))
    compared = kept[-_COMPARED_SAMPLES:]

    def attempt(settings: Settings, data: Iterable[Flat], total: int | None) -> tuple[Calibrated, float, float]:
        """With the accuracy of post-training quantization, and of the start that was read off it."""
        with quietly():  # training may well mend a poor result
            program = calibrated(plain.captured.copy(), settings, kept, data, total)._convert()
        result = _carried(model, deployment, plain.captured.graph, program, compared)
        first = converted(deployment.plan(model, result.start), result.deployed.placement.fake_quants(), settings).graph
        exact = plain.captured.graph
        return result, _accuracy(exact, program.graphs[FORWARD], compared), _accuracy(exact, first, compared)

    settings = dataclasses.replace(deployment.settings, subclass=None).with_recovery(rotate=False)
    result, wanted, reached = attempt(settings, stream, progress.length_of(calibration))
    if reached < wanted - _MOST_LOST_DB:  # a technique has changed the graph in a way that the model cannot follow
        simpler, _, other = attempt(settings.with_recovery(equalize=False, smooth=False), kept, len(kept))
        result = simpler if other > reached else result
    return result


def _carried(
    model: nn.Module, deployment: Deployment, plain: GraphModule, program: Program, compared: Sequence[Flat]
) -> Calibrated:
    final = program.graphs[FORWARD]
    start = carrying.read_start(plain, program.float_graphs[FORWARD], final, compared)
    deployed = deployment.plan(model, start)
    carrying.read_weights(start, deployed, final)
    hold_weights(deployed.nodes, deployed.placement, start)
    ranges = carrying.read_ranges(deployed, final)
    for fake_quant in deployed.placement.fake_quants():
        if isinstance(fake_quant, ActivationFakeQuant) and fake_quant.name in ranges:
            fake_quant.start_from(*ranges[fake_quant.name])
    return Calibrated(start, deployed, program.gains)


def _accuracy(exact: GraphModule, graph: GraphModule, compared: Sequence[Flat]) -> float:
    calls = [Call(FORWARD, sample) for sample in compared]
    pairs = zip(simulate({FORWARD: exact}, calls), simulate({FORWARD: graph}, calls), strict=True)
    return sum(output_sqnr(expected, got) for expected, got in pairs if expected and got) / len(calls)
