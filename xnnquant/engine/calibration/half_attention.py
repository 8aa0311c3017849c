"""What float16 does to each attention on Arm, and which centres it gets.

The errors of a long sum are no independent roundings: small terms and small weights are lost altogether. So this
repeats Arm's arithmetic, on a few of the queries.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.attention import chunk_count, half_nodes, most_terms
from xnnquant.annotation.planning.half import LARGEST, SMALLEST_NORMAL
from xnnquant.engine.calibration import runner
from xnnquant.engine.calibration.dataset import Sample
from xnnquant.graph import marks
from xnnquant.graph.attention import Attention, attentions, factor_of, only_scales
from xnnquant.graph.constants import evaluate
from xnnquant.graph.nodes import arguments, aten, calls, operand, shape, symbolic_count

NO_CENTRE = torch.zeros(())
# These two bound the time.
_SAMPLES = 3
_QUERIES = 16
# XNNPACK's float16 softmax gives no weight to a key that has less than this share of the largest weight.
_LEAST_SHARE = 2.0**-14
# The relative error of its exponential, which is a polynomial of the second degree.
_EXPONENTIAL_ERROR = 1.5e-3
# A centre is not worth its work below this share of noise: 50 dB, where int8 for the next layer gives about 40.
_NEGLIGIBLE_NOISE = 1e-5
_MOST_NOISE = 1e-3  # 30 dB, where one attention would be noisier than a whole model in int8 should be
_LEAST_GAIN = 1.25  # in noise power, which is 1 dB
_VANISHING = -1e9  # a score that takes a key out, wherever the others lie


class Seen(NamedTuple):
    """An attention's tensors for one sample, with a few of its queries."""

    queries: Tensor
    keys: Tensor  # [stacks, width, keys]
    weights: Tensor  # zero for a query that attends to nothing
    values: Tensor

    @staticmethod
    def of(queries: Tensor, keys: Tensor, weights: Tensor, values: Tensor) -> "Seen":
        rows = torch.linspace(0, queries.shape[1] - 1, min(_QUERIES, queries.shape[1])).long()
        weights = weights[:, rows]
        # A row that is masked as a whole comes out even, or as NaN.
        attends = weights.amax(-1, keepdim=True) > weights.amin(-1, keepdim=True)
        return Seen(queries[:, rows], keys, torch.where(attends, weights, 0.0), values)

    @property
    def result(self) -> Tensor:
        return self.weights @ self.values

    @property
    def mean_key(self) -> Tensor:
        """Of those that are attended to, [stacks, width, 1]."""
        return self.keys @ _shares(self.weights).mT

    @property
    def mean_value(self) -> Tensor:
        """Of those that are attended to, [stacks, 1, width]."""
        return _shares(self.weights) @ self.values

    @property
    def mean_faint_value(self) -> Tensor:
        """Of those whose weights are too small for float16. As a centre, it stands in for them."""
        return _shares(torch.where(self.weights < SMALLEST_NORMAL, self.weights, 0.0)) @ self.values

    def lengthened(self, most_keys: float) -> "Seen":
        """With the same result from more keys, as a longer input than calibration had will have."""
        copies = max(int(most_keys // self.weights.shape[-1]), 1)
        weights = self.weights.repeat(1, 1, copies) / copies
        return Seen(self.queries, self.keys.repeat(1, 1, copies), weights, self.values.repeat(1, copies, 1))


def _shares(weights: Tensor) -> Tensor:
    """Of each key, over all queries."""
    return nn.functional.normalize(weights.sum(1, keepdim=True), p=1, dim=-1)


@torch.no_grad()
def measure_attention(graph: GraphModule, samples: Sequence[Sample]) -> dict[Node, str]:
    """Mark each attention of a planned graph with the centres that help it, and with the noise that is left.

    Returns the products that are still too noisy for float16, each with its reason.
    """
    unsafe = {}

    def mark(attention: Attention, seen: list[Seen]) -> None:
        widths = shape(operand(attention.scores))[-1], shape(attention.result)[-1]
        if symbolic_count(widths):
            return
        attention.scores.meta.pop(marks.KEY_CENTRE, None)
        attention.result.meta.pop(marks.VALUE_CENTRE, None)
        for step in attention.steps:  # their noise counts for the products
            step.meta[marks.HALF_NOISE] = torch.zeros(())
        if _mark_scores(graph, attention, seen) > _MOST_NOISE:
            unsafe[attention.scores] = "its scores are too large for the steps of float16"
        if attention.result in half_nodes(attention) and _mark_result(attention, seen) > _MOST_NOISE:
            unsafe[attention.result] = "float16 would lose too many small terms of its sum"

    visit_attentions(graph, samples, mark)
    return unsafe


def visit_attentions(
    graph: GraphModule, samples: Sequence[Sample], visit: Callable[[Attention, list[Seen]], None]
) -> None:
    """Show `visit` each attention with its tensors for the first samples. They are not all held at once."""
    samples = samples[:_SAMPLES]
    by_result = {each.result: each for each in attentions(graph)}
    readers = Counter(source for each in by_result.values() for source in _operands(each))
    held: dict[Node, list[Tensor]] = defaultdict(list)
    calls_so_far = Counter[Node]()

    def hold(node: Node, tensor: Any) -> None:
        if node in readers and not marks.is_constant(node):
            held[node].append(tensor)
        calls_so_far[node] += 1
        if node not in by_result or calls_so_far[node] < len(samples):
            return
        sources = _operands(by_result[node])
        tensors = [held.get(source) or [evaluate(graph, source)] * len(samples) for source in sources]
        seen = [Seen.of(*each) for each in zip(*tensors, strict=True) if all(map(Tensor.numel, each))]
        if seen:
            visit(by_result[node], seen)
        readers.subtract(sources)
        for source in sources:
            if not readers[source]:
                held.pop(source, None)

    if by_result and samples:
        runner.run(graph, samples, hold)


def _operands(attention: Attention) -> list[Node]:
    return [operand(product, index) for product in (attention.scores, attention.result) for index in (0, 1)]


def _mark_scores(graph: GraphModule, attention: Attention, seen: list[Seen]) -> float:
    """Returns the variance of the scores that the softmax gets, which is the share of noise in its result."""
    gain = gain_of(graph, attention)
    noise = _average(attention, [score_noise(each, NO_CENTRE) for each in seen])
    attention.scores.meta[marks.HALF_NOISE] = noise
    if noise.mean() * gain**2 > _NEGLIGIBLE_NOISE and _may_centre_keys(attention):
        means = [each.mean_key for each in seen]
        _try_centre(attention, marks.KEY_CENTRE, means, seen, score_noise)
    return float(attention.scores.meta[marks.HALF_NOISE].mean()) * gain**2


def _mark_result(attention: Attention, seen: list[Seen]) -> float:
    """Returns the share of noise in the result."""
    seen = [each.lengthened(most_terms(attention.result)) for each in seen]
    noise_of = functools.partial(
        result_noise, chunks=chunk_count(attention.result), has_half_softmax=attention.softmax in half_nodes(attention)
    )
    noise = _average(attention, [noise_of(each, NO_CENTRE) for each in seen])
    attention.result.meta[marks.HALF_NOISE] = noise
    power = _average(attention, [each.result.square().mean(1, keepdim=True) for each in seen])
    if noise.mean() > _NEGLIGIBLE_NOISE * power.mean() and _may_centre_values(attention):
        _try_centre(attention, marks.VALUE_CENTRE, [each.mean_value for each in seen], seen, noise_of)
        _try_centre(attention, marks.VALUE_CENTRE, [each.mean_faint_value for each in seen], seen, noise_of)
    return float(attention.result.meta[marks.HALF_NOISE].mean() / power.mean())


def _try_centre(
    attention: Attention, mark: str, means: list[Tensor], seen: list[Seen], noise_of: Callable[[Seen, Tensor], Tensor]
) -> None:
    """Take the average of the samples' `means` as the centre, if each sample gains from that of the others."""
    if len(seen) < 2:
        return
    noises = []
    for index, sample in enumerate(seen):
        others = means[:index] + means[index + 1 :]
        noises.append(noise_of(sample, _average(attention, others)))
    noise = _average(attention, noises)
    product = attention.scores if mark == marks.KEY_CENTRE else attention.result
    if noise.mean() * _LEAST_GAIN < product.meta[marks.HALF_NOISE].mean():
        product.meta[mark] = _rounded(_average(attention, means))  # so that float16 adds back what was taken off
        product.meta[marks.HALF_NOISE] = noise


def gain_of(graph: GraphModule, attention: Attention) -> float:
    """What its scores are multiplied by on their way to the softmax."""
    factors = filter(None, map(factor_of, attention.before_softmax))
    return math.prod(float(evaluate(graph, factor)) for factor in factors)


def score_noise(seen: Seen, centre: Tensor) -> Tensor:
    """The variance of a score, [stacks, 1, 1]. A key counts as much as it is attended to."""
    keys = seen.keys - centre
    error = _half_product(seen.queries, keys) - seen.queries @ keys
    counted = torch.where(seen.weights > 0, error.square(), 0.0)
    return (counted * seen.weights).sum(2, keepdim=True).mean(1, keepdim=True)


def result_noise(seen: Seen, centre: Tensor, chunks: int, has_half_softmax: bool) -> Tensor:
    """The mean square of the error in each channel of the result, [stacks, 1, width]."""
    values = (seen.values - centre).clamp(-LARGEST, LARGEST)
    weights = seen.weights
    variance = torch.zeros(())
    if has_half_softmax:
        kept = torch.where(weights >= weights.amax(-1, keepdim=True) * _LEAST_SHARE, weights, 0.0)
        weights = nn.functional.normalize(kept, p=1, dim=-1)
        variance = (weights * _EXPONENTIAL_ERROR).square() @ values.square()
    parts = map(_half_product, weights.chunk(chunks, 2), values.chunk(chunks, 1))
    error = sum(parts) - seen.weights @ values
    return (error.square() + variance).mean(1, keepdim=True)


def _half_product(left: Tensor, right: Tensor) -> Tensor:
    """As Arm's kernel computes it: each term is added exactly, and the sum so far is then rounded."""
    total = torch.zeros(())
    for column, row in zip(_rounded(left).split(1, 2), _rounded(right).split(1, 1), strict=True):
        total = _rounded(torch.addcmul(total, column, row))
    return total


def _rounded(tensor: Tensor) -> Tensor:
    """XNNPACK has the processor take numbers below the smallest normal one as zero."""
    return nn.functional.hardshrink(tensor, SMALLEST_NORMAL).half().float()


def _average(attention: Attention, tensors: list[Tensor]) -> Tensor:
    """Over the samples, and also over the stacks if their number varies. What has overflowed counts as huge."""
    if not isinstance(shape(attention.scores)[0], int):
        tensors = [each.mean(0, keepdim=True) for each in tensors]
    return torch.stack(tensors).mean(0).nan_to_num(nan=LARGEST**2, posinf=LARGEST**2)


def _may_centre_keys(attention: Attention) -> bool:
    """Whether a number that is added to a whole row of scores reaches the softmax as such."""
    return all(map(_keeps_a_shift, attention.before_softmax))


def _keeps_a_shift(step: Node) -> bool:
    if calls(step, aten.masked_fill.Scalar):
        fill = arguments(step)["value"]
        return isinstance(fill, int | float) and fill <= _VANISHING
    return only_scales(step) or calls(step, aten.add.Tensor, aten.sub.Tensor)


def _may_centre_values(attention: Attention) -> bool:
    """Whether each row of weights still sums to one."""
    return all(calls(step, aten.reshape.default) for step in attention.after_softmax)
