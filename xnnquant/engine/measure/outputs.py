"""`ModelOutput`: one output of the model over some calls, compared value by value."""

import dataclasses
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from xnnquant.engine.measure.decisions import (
    finds_by_count,
    high_scores,
    label_decisions,
    labels_by_channel,
    masked_values,
)
from xnnquant.engine.measure.errors import Decisions, OutputError
from xnnquant.engine.measure.forms import Form
from xnnquant.engine.measure.values import Reading
from xnnquant.graph.closeness import NEGLIGIBLE, is_inexact, paired

Series = dict[int, Tensor]  # one output, by the position of its call


class ModelOutput:
    def __init__(self, form: Form, method: str, position: int, expected: Series) -> None:
        self.form, self.method, self.position, self.expected = form, method, position, expected
        self.is_label = _is_label(form, list(expected.values()))
        self.reading = (
            None
            if self.is_label
            else Reading.of(list(map(as_numbers, expected.values())), form.cuts, follows_a_choice=form.follows_a_choice)
        )

    def error(self, actual: Series) -> OutputError:
        """Value by value. Where the data decides the size, that works only in the calls in which it is the same."""
        both = {call: (self.expected[call], actual[call]) for call in self.expected.keys() & actual.keys()}
        tried = {call: paired(*both[call]) for call in sorted(both)}
        pairs = {call: pair for call, pair in tried.items() if pair and pair[0].numel()}
        error = error_of(dataclasses.replace(self.form, rows=None), self.reading, pairs)
        if all(tried.values()):
            return error
        counts = {call: finds_by_count(*both[call], is_free=self.form.has_free_size) for call in tried}
        return dataclasses.replace(error, decisions=Decisions("values", counts))


def _is_label(form: Form, answers: Sequence[Tensor]) -> bool:
    if form.is_rounded:  # with only two values it is a mask, unless they are neighbours among a picture's levels
        values = torch.cat([as_numbers(answer).unique() for answer in answers]).unique()
        is_flat = len(values) > 0 and values.min() > 1 and values.max() - values.min() <= 1
        return len(values) <= 2 and not is_flat
    return form.is_label or not is_inexact(answers[0])


def as_numbers(tensor: Tensor) -> Tensor:
    return tensor if is_inexact(tensor) else tensor.float()


def error_of(form: Form, reading: Reading | None, pairs: Mapping[int, tuple[Tensor, Tensor]]) -> OutputError:
    if reading is None:
        return OutputError(form, pairs, decisions=label_decisions(pairs), few=labels_by_channel(pairs))
    pairs = {call: (as_numbers(expected), as_numbers(actual)) for call, (expected, actual) in pairs.items()}
    powers = {call: _powers(reading, *pair) for call, pair in pairs.items()}
    masked, labels = masked_values(reading, pairs), None
    if reading.labels is not None:
        labels = label_decisions({call: (reading.labels_of(a), reading.labels_of(b)) for call, (a, b) in pairs.items()})
    few = [labels] if masked and labels else []
    error = OutputError(form, pairs, reading, powers, masked or labels, high_scores(reading, pairs), few)
    # Without a choice before it, no near tie can move a mask.
    is_exact = not (form.follows_a_choice or reading.may_saturate)
    if masked and is_exact and (masked.found < masked.wanted or masked.added):
        return dataclasses.replace(error, fault=str(masked))
    return error


def _powers(reading: Reading, expected: Tensor, actual: Tensor) -> Tensor:
    """Where the model's answer is zero, float32's own error is none."""
    found = reading.powers(expected, actual)
    is_negligible = (found[:, 0] == 0) & (found[:, 1] < NEGLIGIBLE**2 * expected.numel())
    return found.where(~is_negligible[:, None], 0)
