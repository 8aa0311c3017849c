"""What shipping a program costs, beside the float program: size, latency, load time and peak memory."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn
from torch.fx import GraphModule

from xnnquant import progress
from xnnquant.annotation.planning.decisions import format_table
from xnnquant.annotation.rewrites import rewrite_float_operators
from xnnquant.annotation.rewrites.movement import copy_permutes
from xnnquant.capture.exporting import Captured
from xnnquant.deploy.method import Method
from xnnquant.deploy.verification.calls import describe
from xnnquant.errors import ProgramError, XnnquantError, quietly, summary
from xnnquant.graph import attributes
from xnnquant.graph.constants import fold_constants
from xnnquant.runtime.lowering import lower
from xnnquant.runtime.targets import HOST, Call
from xnnquant.runtime.targets.host import Seconds

MOST_TIMED = 32  # calls of each method
_LONGEST_CAUSE = 300


@dataclass(frozen=True)
class Cost:
    """One program on this machine, on one thread. What could not be measured is None, or empty.

    Attributes:
        bytes: Its size, with any external constants.
        milliseconds: By method, the median time of a call after the first.
        load_milliseconds: From the file, which the system has cached, until all methods are ready.
        peak_bytes: The most memory that loading it and calling it adds to a process. Only Linux tells.
    """

    bytes: int
    milliseconds: dict[str, float] = field(default_factory=dict)
    load_milliseconds: float | None = None
    peak_bytes: int | None = None


@dataclass(frozen=True)
class CostReport:
    """The program beside the same model in float32.

    Attributes:
        program, float_program: The `Cost` of each. The second is None if the float model does not lower.
        notes: What the times were measured on, and why anything is missing.
    """

    program: Cost
    float_program: Cost | None
    notes: list[str]

    def rows(self) -> list[list[str]]:
        """The table, as text."""
        ours, others = _figures(self.program), _figures(self.float_program) if self.float_program else {}
        return [
            [name, *(_amount(each, unit) for each in (value, other)), f"{value / other:.2f}" if other else ""]
            for (name, unit), value in ours.items()
            for other in [others.get((name, unit))]
            if value is not None
        ]

    def __str__(self) -> str:
        return costs_text(self.rows(), self.notes)


def costs_text(rows: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    return "\n".join([format_table(rows, ("", "program", "float", "ratio")), *notes]) if rows else ""


def _figures(cost: Cost) -> dict[tuple[str, str], float | None]:
    times = cost.milliseconds.items()
    is_several = len(times) > 1
    return {
        **{(f"latency of {name} here" if is_several else "latency here", "ms"): time for name, time in times},
        ("size", "MB"): cost.bytes / 1e6,
        ("load time", "ms"): cost.load_milliseconds,
        ("peak memory", "MB"): None if cost.peak_bytes is None else cost.peak_bytes / 1e6,
    }


def _amount(value: float | None, unit: str) -> str:
    return "" if value is None else f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


class Workload(NamedTuple):
    """Two sequences of calls, each of which a program takes from its first state."""

    timed: Sequence[Call]
    largest: Sequence[Call]  # for the memory, so each variable size reaches its limit in it


def repeated(calls: Sequence[Call]) -> list[Call]:
    """Enough calls of each method to time it. Only for a program without state."""
    by_method = defaultdict(list)
    for call in calls:
        by_method[call.method].append(call)
    return [call for own in by_method.values() for call in itertools.islice(itertools.cycle(own), MOST_TIMED)]


def lower_in_float(methods: Mapping[str, Captured]) -> bytes:
    options = {"with_history": False, "shares_state": len(methods) > 1}
    return lower({name: Method(_finished(each), each).export(**options) for name, each in methods.items()}).program


def _finished(method: Captured) -> GraphModule:
    """A copy of a float graph, after the last steps that conversion would have given it."""
    graph = attributes.copy_graph(method.graph)
    fold_constants(graph)  # QAT's graph keeps the arithmetic on its weights
    rewrite_float_operators(graph)
    copy_permutes(graph)
    for path in {node.target for node in graph.graph.find_nodes(op="get_attr")}:
        if isinstance(weight := attributes.fetch(graph, path), nn.Parameter):
            attributes.store(graph, path, weight.detach())  # lowering refuses state that a gradient reaches
    graph.recompile()
    return graph


def measure_costs(
    program: bytes, float_program: Callable[[], bytes], workload: Workload, data: bytes | None = None
) -> CostReport:
    """A failure of either program becomes a note."""
    programs, notes = [program], []
    try:
        with progress.stage("Lowering the float model"), quietly():
            programs.append(float_program())
    except Exception as error:  # this is an extra, and the user's own model may raise anything
        notes.append(_failure("There is no float program to compare with", error))
    costs, failure = [Cost(len(program) + len(data or b"")), *(Cost(len(each)) for each in programs[1:])], []
    with progress.stage("Timing"):
        for count in range(len(programs), 0, -1):  # both, and if that fails, the program alone
            try:
                costs[:count], conditions = _measured(programs[:count], workload, data)
            except ProgramError as error:
                failure = [_failure(f"The {'float ' * (count > 1)}program could not be timed", error)]
            else:
                notes = conditions + notes
                break
    return CostReport(costs[0], costs[1] if len(costs) > 1 else None, notes + failure)


def _failure(what: str, error: Exception) -> str:
    cause = str(error).partition("\n")[0] if isinstance(error, XnnquantError) else summary(error)
    return f"{what}. {cause[:_LONGEST_CAUSE]}"


def _measured(programs: Sequence[bytes], workload: Workload, data: bytes | None) -> tuple[list[Cost], list[str]]:
    times, costs = HOST.seconds(programs, workload.timed, data), []
    counted = _counted(workload.timed[: len(times[0].calls)])
    for program, seconds, constants in zip(programs, times, [data, None], strict=False):
        peak = HOST.peak_bytes(program, workload.largest, len(workload.largest), constants)
        costs.append(_cost(len(program) + len(constants or b""), seconds, counted, peak))
    conditions = [
        f"The latency{f' of {name}' * (len(counted) > 1)} is the median of {len(own)} call{'s' * (len(own) > 1)}"
        f"{_sizes([workload.timed[index] for index in own])}."
        for name, own in counted.items()
    ]
    return costs, ["The latency, load time and memory are this machine's, on one thread.", *conditions]


def _counted(calls: Sequence[Call]) -> dict[str, list[int]]:
    """By method, the positions of the calls after its first, which loads it."""
    positions = defaultdict(list)
    for position, call in enumerate(calls):
        positions[call.method].append(position)
    return {name: own[1:] or own for name, own in positions.items()}


def _cost(size: int, seconds: Seconds, counted: Mapping[str, Sequence[int]], peak: int | None) -> Cost:
    latencies = {name: 1e3 * statistics.median(seconds.calls[index] for index in own) for name, own in counted.items()}
    return Cost(size, latencies, 1e3 * statistics.median(seconds.loads), peak)


def _sizes(calls: Sequence[Call]) -> str:
    """Of the first input, or else the first that varies."""
    tensors = [[leaf for leaf in call.inputs if isinstance(leaf, Tensor)] for call in calls]
    ends = [(min(each, key=Tensor.numel), max(each, key=Tensor.numel)) for each in zip(*tensors, strict=True)]
    for least, most in ends:
        if least.shape != most.shape:
            return f", on inputs from {describe([least])} to {describe([most])}"
    return f", on inputs of {describe([ends[0][0]])}" if ends else ""
