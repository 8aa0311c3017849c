"""Whether a program's outputs agree with its converted graph's.

Rounding is chaotic: a one-step difference in an early layer changes later roundings, until the program differs from
its graph about as much as the graph does from the float model. So that distance sets the tolerance, up to a cap.
An output beyond it gets a second opinion: the graph is run with noise in its roundings and decisions, and the
program may be wherever that takes the graph. This is what makes room for near ties.

Selected rows and the small parts of an output do not show in that distance, so the measure compares them.
"""

import functools
import itertools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from xnnquant.capture.reference import Outputs
from xnnquant.deploy.simulation import simulate
from xnnquant.deploy.verification.calls import describe
from xnnquant.deploy.verification.yardstick import Forms, Yardstick
from xnnquant.engine.measure.errors import OutputError
from xnnquant.engine.measure.forms import Form
from xnnquant.errors import ProgramError
from xnnquant.graph.closeness import RUINED_DB, VALUES_AT_ONCE
from xnnquant.runtime.targets import Call

_NOISE_FACTOR = 2.0  # times the distance between the graph and the float model
_SIGNAL_SHARE = 0.03  # plus this share of the graph's output
_CAP = 0.5  # but at most this share of it
_SPREAD_FACTOR = 1.5  # times the distance that noise moves the graph
SOUND_DB = RUINED_DB + 6  # the runtime may be twice as far from the graph as the model is
_FLOAT_OPINIONS, _INTEGER_OPINIONS = 4, 24

Series = list[Tensor | None]  # one output over a method's calls


@dataclass(frozen=True)
class Fault:
    call: int
    output: int
    what: str


class Expectation:
    """What a sequence of calls should give. `erratic` is as in `Answered`."""

    def __init__(
        self,
        graphs: Mapping[str, GraphModule],
        float_graphs: Mapping[str, GraphModule],
        sequence: Sequence[Call],
        forms: Forms,
        erratic: Sequence[int] = (),
    ) -> None:
        start = time.perf_counter()
        self._expected: list[Any] = simulate(graphs, sequence)
        self.seconds, self.calls = time.perf_counter() - start, sequence
        if None in self._expected:
            method, inputs = sequence[self._expected.index(None)]
            raise ProgramError(
                f"The converted graph of {method!r} fails on {describe(inputs)}, and the model does not."
            )
        self._graphs, self._float_graphs = graphs, float_graphs
        self._forms = forms
        self.erratic = erratic
        self._noisy: list[list[Outputs | None]] = []

    @functools.cached_property
    def _in_float(self) -> list[Outputs | None]:
        return simulate(self._float_graphs, self.calls)

    def fault_in(self, results: Sequence[Outputs]) -> Fault | None:
        # A program returns the inputs that it has changed before its outputs.
        results = [got[len(got) - len(wanted) :] for got, wanted in zip(results, self._expected, strict=True)]
        for method in dict.fromkeys(call.method for call in self.calls):
            calls = [index for index, call in enumerate(self.calls) if call.method == method]
            for position, form in enumerate(self._forms[method]):
                if fault := next(_ExpectedOutput(self, calls, position, form).faults(results), None):
                    return fault
        return self._fault_by_the_measure(results)

    def _fault_by_the_measure(self, results: Sequence[Outputs]) -> Fault | None:
        """In selected rows, or in a part that is too small to show in its whole output."""
        yardstick = Yardstick(self._forms, self._graphs, self.calls, self._expected)
        outputs = {output.form.name: output for output in yardstick.measure.outputs}
        for error in yardstick.measure.errors(results):
            has_parts = error.reading is not None and bool(error.reading.width or error.reading.set_values)
            if error.form.is_random or not (error.form.rows or has_parts) or not (ruin := yardstick.ruin(error)):
                continue
            # Where rounding takes the graph anywhere near as far, that is for the bar against the model to judge.
            runs = itertools.chain([self._in_float], self.noisy_runs(_FLOAT_OPINIONS))
            others = (each for run in runs for each in yardstick.measure.errors(run) if each.name == error.name)
            if not any(yardstick.ruin(each) or least_sqnr(each) < SOUND_DB for each in others):
                call = error.calls[0]
                position = outputs[error.name].position % len(self._expected[call])
                return Fault(
                    call, position, f"has {ruin.replace('the model', 'the graph')}, where there is no near tie"
                )
        return None

    def noisy_runs(self, count: int) -> Iterator[list[Outputs | None]]:
        for seed in range(count):
            if seed == len(self._noisy):
                self._noisy.append(simulate(self._graphs, self.calls, seed))
            yield self._noisy[seed]


def least_sqnr(error: OutputError) -> float:
    return min((part.sqnr for part in error.parts), default=math.inf)


class _ExpectedOutput:
    """One output of one method, over all its calls."""

    def __init__(self, expectation: Expectation, calls: list[int], position: int, form: Form) -> None:
        self.expectation, self.calls, self.position, self._form = expectation, calls, position, form
        self.expected = self._series(expectation._expected)
        self.sizes = self._distances([None if each is None else torch.zeros_like(each) for each in self.expected])

    def _series(self, results: Sequence[Outputs | None]) -> Series:
        leaves = [outputs[self.position] if (outputs := results[call]) else None for call in self.calls]
        return [torch.as_tensor(leaf) if isinstance(leaf, Tensor | int | float) else None for leaf in leaves]

    def _others(self, count: int) -> Iterator[Series]:
        """The float model, and then noisy runs of the graph."""
        yield self._series(self.expectation._in_float)
        yield from map(self._series, self.expectation.noisy_runs(count))

    def _distances(self, other: Series) -> list[float]:
        """For each call the RMS distance, or its mean over all calls if that is larger: one may be small by luck."""
        own = [_distance(*pair) for pair in zip(other, self.expected, strict=True)]
        usual = math.sqrt(sum(each**2 for each in own) / len(own))
        return [max(each, usual) for each in own]

    def faults(self, results: Sequence[Outputs]) -> Iterator[Fault]:
        actual = self._series(results)
        for index, (got, wanted) in enumerate(zip(actual, self.expected, strict=True)):
            if wanted is not None and (what := self._fault(index, got, wanted, actual)):
                yield Fault(self.calls[index], self.position, what)

    def _fault(self, index: int, got: Tensor | None, wanted: Tensor, actual: Series) -> str | None:
        if got is None:
            return "is not a tensor"
        if (got.dtype, got.dim()) != (wanted.dtype, wanted.dim()):
            return f"is {got.dtype} {list(got.shape)}, and not {wanted.dtype} {list(wanted.shape)}"
        if (self._form.rows or self._form.is_random) and (got.shape == wanted.shape or self._form.has_free_size):
            return None  # rows are matched later, and the runtime's random numbers are its own
        if got.shape == wanted.shape:
            if got.isfinite().all() and self._is_vouched_for(index, actual):
                return None
            is_integral = not wanted.is_floating_point() and not wanted.is_complex()
            what = self._integer_fault(index, got, wanted) if is_integral else self._fault_of_floats(index, got, wanted)
            if what is None and not is_integral and self._has_faded(index, got, wanted, actual):
                return "has lost most of its size"
        else:
            what = f"has the shape {list(got.shape)}, and not {list(wanted.shape)}"
        # Where the size depends on the data, and so on the rounding, the elements cannot be paired.
        opinions = _INTEGER_OPINIONS if got.shape != wanted.shape else _FLOAT_OPINIONS if what else 0
        noisy = (self._series(run)[index] for run in self.expectation.noisy_runs(opinions))
        return None if any(each is not None and each.shape != wanted.shape for each in noisy) else what

    def _is_vouched_for(self, index: int, actual: Series) -> bool:
        """Whether this call is erratic, and another such call shows that the runtime works there."""
        erratic = [own for own, call in enumerate(self.calls) if call in self.expectation.erratic]
        if index not in erratic:
            return False
        return any(_distance(actual[own], self.expected[own]) <= self._tolerance(own) for own in erratic)

    def _floor(self, index: int) -> float:
        wanted = self.expected[index]
        count = 1 if wanted is None else max(wanted.numel(), 1)
        return _SIGNAL_SHARE * self.sizes[index] + 1e-6 / math.sqrt(count)

    def _tolerance(self, index: int) -> float:
        from_float = self._distances(self._series(self.expectation._in_float))[index]
        return self._floor(index) + min(_NOISE_FACTOR * from_float, (_CAP - _SIGNAL_SHARE) * self.sizes[index])

    def _fault_of_floats(self, index: int, got: Tensor, wanted: Tensor) -> str | None:
        error, size = _distance(got, wanted), self.sizes[index]
        lost = wanted.isfinite() & ~got.isfinite()
        floor = self._floor(index)
        if error <= floor and not lost.any():
            return None
        others = self._others(_FLOAT_OPINIONS)
        in_float = next(others)
        if (exact := in_float[index]) is not None and exact.shape == wanted.shape:
            lost &= exact.isfinite()
        if lost.any():
            return "has NaN or infinite values"
        allowed = self._tolerance(index)
        if error <= allowed or any(error <= floor + _SPREAD_FACTOR * self._distances(run)[index] for run in others):
            return None
        return f"is off by {error:.3g}, against a size of {size:.3g} and a tolerance of {allowed:.3g}"

    def _has_faded(self, index: int, got: Tensor, wanted: Tensor, actual: Series) -> bool:
        """However far noise moves a chaotic graph, its output keeps its size."""
        if _distance(got, wanted) <= _CAP * self.sizes[index] + 1e-6:
            return False
        return sum(map(_size, actual)) < (1 - _CAP) * sum(map(_size, self.expected))

    def _integer_fault(self, index: int, got: Tensor, wanted: Tensor) -> str | None:
        got, low, high = got.long(), wanted.long(), wanted.long()
        others = (other[index] for other in self._others(_INTEGER_OPINIONS))
        while (wrong := int(((got < low) | (got > high)).sum())) > _SIGNAL_SHARE * got.numel():
            other = next(others, False)
            if other is False:
                return f"differs in {wrong} of its {got.numel()} values, where there is no near tie"
            if isinstance(other, Tensor) and other.shape == wanted.shape:
                low, high = low.minimum(other.long()), high.maximum(other.long())
        return None


def _distance(first: Tensor | None, second: Tensor | None) -> float:
    """The RMS difference where both are finite, and zero for tensors that cannot be compared."""
    if first is None or second is None or first.shape != second.shape or not first.numel():
        return 0.0
    precise = torch.complex128 if second.is_complex() else torch.float64
    parts = zip(*(each.flatten().split(VALUES_AT_ONCE) for each in (first, second)), strict=True)
    norms = [float((a.to(precise) - b.to(precise)).abs().nan_to_num(0, 0, 0).norm()) for a, b in parts]
    return math.hypot(*norms) / math.sqrt(first.numel())


def _size(tensor: Tensor | None) -> float:
    return 0.0 if tensor is None else _distance(torch.zeros_like(tensor), tensor)
