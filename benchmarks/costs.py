"""Fit the prices of xnnquant's estimate of work to small probes, and write them to `cost_table.py`.

    python -m benchmarks.costs

A phone's are instructions, counted under qemu. x86's are nanoseconds on this machine.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import nnls
from torch.fx import GraphModule

from benchmarks import instructions, measure
from benchmarks.probes import CONFIGS, IN_HALF, Probe, all_probes
from xnnquant import XNNPACKQuantizer
from xnnquant.annotation import pipeline
from xnnquant.annotation.planning import cost_table
from xnnquant.annotation.planning.costs import graph_amounts
from xnnquant.annotation.planning.kernels import Amounts
from xnnquant.api.options import checked_settings
from xnnquant.capture.exporting import capture_as_is
from xnnquant.deploy.method import Method
from xnnquant.runtime.loading import LoadedMethod
from xnnquant.runtime.lowering import lower
from xnnquant.runtime.targets import Call

_ROUNDS = 50
_CALLS_IN_A_ROUND = 8
_HEADER = '''"""The price of each amount that `kernels.py` counts. `python -m benchmarks.costs` writes this file."""

# Instructions on a Cortex-A76, and nanoseconds on an x86 processor with AVX-512 VNNI.
PRICES: dict[str, dict[str, float]] = {
'''


@dataclass(frozen=True)
class Built:
    graph: GraphModule
    program: bytes
    call: Call


def build(probe: Probe) -> Built:
    inputs = probe.inputs
    captured = capture_as_is(probe.model, inputs, {}, None)
    quantizer = XNNPACKQuantizer().set_global(CONFIGS[probe.precision]).set_module_name(IN_HALF, torch.float16)
    settings = checked_settings(quantizer, None)
    pipeline.plan(settings, [captured.graph], reviews=False)
    observed = pipeline.observe(settings, captured.graph)
    with torch.no_grad():
        observed(*inputs)
    graph = pipeline.convert(observed)
    lowered = lower({"forward": Method(graph, captured).export(with_history=False)})
    return Built(graph, lowered.program, Call("forward", list(inputs)))


def nanoseconds(probes: Sequence[Built]) -> list[float]:
    """The least of each, in rounds, since whatever else the machine does can only add to a time."""
    methods = [LoadedMethod(each.program) for each in probes]
    least = [math.inf] * len(probes)
    for _ in range(_ROUNDS):
        for index, method in enumerate(methods):
            for _ in range(_CALLS_IN_A_ROUND):
                start = time.perf_counter_ns()
                method(probes[index].call.inputs)
                least[index] = min(least[index], time.perf_counter_ns() - start)
    return least


def fit(amounts: Sequence[Amounts], work: Sequence[float]) -> dict[str, float]:
    """The prices, none of them negative, with the least relative error. What any call takes is left out of them."""
    names = sorted({name for each in amounts for name in each})
    table = np.array([[*(each[name] for name in names), 1] for each in amounts], dtype=float)
    relative = table / np.array(work)[:, None]
    norms = np.linalg.norm(relative, axis=0)
    solution, _ = nnls(relative / norms, np.ones(len(work)), maxiter=100 * len(names))
    errors = np.abs(relative / norms @ solution - 1)
    print(f"{len(work)} probes are off by {np.median(errors):.1%} in the median, and {errors.max():.0%} at most.")
    return dict(zip(names, (solution / norms)[:-1], strict=True))


def write_table(prices: dict[str, dict[str, float]]) -> None:
    lines = []
    for target, table in prices.items():
        lines.append(f'    "{target}": {{')
        lines += [f'        "{name}": {float(f"{price:.3g}")},' for name, price in table.items() if price]
        lines.append("    },")
    Path(cost_table.__file__).write_text(_HEADER + "\n".join(lines) + "\n}\n")


def main() -> None:
    measure.use_threads(1)
    probes = [build(probe) for probe in all_probes()]
    amounts = [sum(graph_amounts(each.graph).values(), Amounts()) for each in probes]
    counts = [1e6 * instructions.of_one_call(each.program, each.call) for each in probes]
    times = nanoseconds(probes)
    write_table({"phone": fit(amounts, counts), "x86": fit(amounts, times)})


if __name__ == "__main__":
    main()
