"""How close each output is to the float model's: the figure that a report leads with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xnnquant.backend.targets import Call
from xnnquant.program.program import FORWARD, Program
from xnnquant.program.simulation import Outputs, simulate
from xnnquant.program.state_file import output_names
from xnnquant.report.layer_error import powers, sqnr


@dataclass(frozen=True)
class OutputReport:
    """One output of the program on the runtime, against the float model.

    Attributes:
        name: "output", followed by the keys and indices that lead to it. With several methods, after its method's name.
        sqnr: In dB, for an output of floats; otherwise None.
        agreement: The share of equal values, from 0 to 1, for an output of integers or booleans; otherwise None.
        samples: How many calls the figure rests on.
        is_held_out: Whether nothing was fitted to those. If not, the figure may flatter.
    """

    name: str
    sqnr: float | None
    agreement: float | None
    samples: int
    is_held_out: bool

    def __str__(self) -> str:
        figure = f"{self.sqnr:.1f} dB" if self.sqnr is not None else f"{self.agreement:.1%} agreement"
        kind = "unseen" if self.is_held_out else "calibration"
        return f"{self.name}: {figure} against float, on {self.samples} {kind} sample{'s' * (self.samples != 1)}"


def score_outputs(program: Program, run: Callable[[list[Call]], Sequence[Outputs | None]]) -> list[OutputReport]:
    """On the program's unseen samples, or else on the calls that it has recorded. The worst output comes first."""
    if program.scored:
        calls = [Call(FORWARD, sample) for sample in program.scored.samples]
        return compare(program, calls, program.scored.expected, run(calls), is_held_out=True)
    calls = program.calls or [Call(name, method.source.example) for name, method in program.methods.items()]
    pairs = [pair for pair in zip(calls, simulate(program.float_graphs, calls), strict=True) if pair[1] is not None]
    calls = [call for call, _ in pairs]
    return compare(program, calls, [outputs for _, outputs in pairs], run(calls), is_held_out=False)


def compare(
    program: Program, calls: Sequence[Call], expected: Sequence[Any], actual: Sequence[Any], *, is_held_out: bool
) -> list[OutputReport]:
    found = []
    for method, each in program.methods.items():
        own = [(a, b) for call, a, b in zip(calls, expected, actual, strict=True) if call.method == method and a and b]
        names = output_names(each.signature)
        for index, name in enumerate(names, -len(names)):  # a program returns the inputs that it changed first
            pairs = [(a[index], b[index]) for a, b in own if isinstance(a[index], Tensor) and a[index].numel()]
            if pairs := [(a, b) for a, b in pairs if a.shape == b.shape]:
                label = f"{method}: {name}" if len(program.methods) > 1 else name
                found.append(OutputReport(label, *_figures(pairs), len(pairs), is_held_out))
    return sorted(found, key=lambda output: (output.sqnr is None, output.sqnr or output.agreement or 0))


def _figures(pairs: list[tuple[Tensor, Tensor]]) -> tuple[float | None, float | None]:
    if pairs[0][0].is_complex():
        pairs = [(torch.view_as_real(a), torch.view_as_real(b)) for a, b in pairs]
    if pairs[0][0].is_floating_point():
        return sqnr(*torch.stack([powers(*pair) for pair in pairs]).sum(0).tolist()), None
    return None, sum(int((a == b).sum()) for a, b in pairs) / sum(a.numel() for a, _ in pairs)
