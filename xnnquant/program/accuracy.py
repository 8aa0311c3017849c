"""Each output's error against the caller's model, call by call, and the figures that follow from that."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from xnnquant.capture.reference import Outputs
from xnnquant.graph.closeness import NEGLIGIBLE, is_inexact, paired, powers, sqnr
from xnnquant.program.truth import Answered

_CONFIDENCE = 1.645  # standard errors, for a one-sided bound at 95%


@dataclass(frozen=True)
class OutputError:
    name: str
    is_float: bool
    calls: list[int]  # the positions of the scored calls that have this output
    powers: Tensor  # [calls, 2]: signal and noise, or for integers how many there are and how many differ
    sizes: Tensor  # how many values each has
    vectors: Sequence[tuple[Tensor, Tensor]] = ()  # each call's, expected and found, if the output has that form

    def among(self, calls: Collection[int]) -> "OutputError | None":
        rows = [row for row, call in enumerate(self.calls) if call in calls]
        kept = [self.calls[row] for row in rows]
        return OutputError(self.name, self.is_float, kept, self.powers[rows], self.sizes[rows]) if rows else None

    @property
    def sqnr(self) -> float:
        return sqnr(*self.powers.sum(0).tolist())

    @property
    def agreement(self) -> float:
        count, wrong = self.powers.sum(0).tolist()
        return 1 - wrong / count

    @property
    def worst_sqnr(self) -> float:
        """Of one call. One whose result is all zeros has none."""
        return min((sqnr(signal, noise) for signal, noise in self.powers.tolist() if signal), default=self.sqnr)

    @property
    def cautious_sqnr(self) -> float:
        """What the total over many more such samples is likely to reach.

        Rare samples often cause most of the noise, and a few samples miss them. So the noise is taken as log-normal,
        with the spread of its upper half, and this is the confidence bound of its mean by Cox's method.
        """
        signal, noises = float(self.powers[:, 0].mean()), self.powers[:, 1]
        if len(logs := noises[noises > 0].log()) < 2:
            return self.sqnr
        variance, count = 2 * float((logs - logs.quantile(0.5)).clamp(min=0).square().mean()), len(logs)
        margin = _CONFIDENCE * math.sqrt(variance / count + variance**2 / (2 * (count - 1)))
        bound = min(float(logs.quantile(0.5)) + variance / 2 + margin, float(logs.max()))
        return min(self.sqnr, max(sqnr(signal, math.exp(bound)), self.worst_sqnr))


def measure(
    names: Mapping[str, Sequence[str]], scored: Answered, results: Sequence[Outputs | None]
) -> list[OutputError]:
    """`names` has those of each method's outputs. An output whose size depends on the data counts where it is equal."""
    found = []
    for method, own in names.items():
        answered = {index: got for index, got in enumerate(results) if got and scored.calls[index].method == method}
        for position, name in enumerate(own, -len(own)):  # a program returns the inputs that it changed first
            tried = {index: paired(scored.outputs[index][position], got[position]) for index, got in answered.items()}
            if pairs := {index: pair for index, pair in tried.items() if pair and pair[0].numel()}:
                label, expected = f"{method}: {name}" if len(names) > 1 else name, [each for each, _ in pairs.values()]
                rows, sizes = [_powers(*pair) for pair in pairs.values()], [each.numel() for each in expected]
                figures = is_inexact(expected[0]), list(pairs), torch.stack(rows), torch.tensor(sizes)
                found.append(OutputError(label, *figures, list(pairs.values()) * all(map(_is_vectors, expected))))
    return found


def _is_vectors(output: Tensor) -> bool:
    """One vector, or one for each member of a batch. A pooled feature map keeps dimensions of size 1."""
    return output.is_floating_point() and (output.dim() == 1 or sum(size > 1 for size in output.shape[1:]) == 1)


def _powers(expected: Tensor, actual: Tensor) -> Tensor:
    found = powers(expected, actual)
    return found * torch.tensor([1, 0]) if found.max() < NEGLIGIBLE**2 * expected.numel() and not found[0] else found
