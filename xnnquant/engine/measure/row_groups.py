"""`RowGroup`: the outputs that describe one set of selected rows, such as boxes, scores and classes."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from xnnquant.engine.measure.errors import Decisions, Finds, OutputError
from xnnquant.engine.measure.outputs import ModelOutput, Series, as_numbers, error_of
from xnnquant.engine.measure.rows import NO_PARTNER, RowMatcher, as_lists
from xnnquant.engine.measure.values import Reading
from xnnquant.graph.closeness import is_inexact

_LEADING = 0.25  # of the largest lead over the last row: for a detector, about its usual threshold


def needs_matching(members: Sequence[ModelOutput]) -> bool:
    """The best few scores alone need none: a changed order leaves them as they are."""
    first = members[0]
    if len(members) > 1 or first.is_label or first.form.has_free_size or not first.form.rows:
        return True
    return any(as_lists(answer, first.form.rows).shape[2] > 1 for answer in first.expected.values())


class RowGroup:
    """The outputs that describe one set of rows. Each is compared on the rows that have a partner."""

    def __init__(self, members: Sequence[ModelOutput]) -> None:
        self._members = members
        self._are_ranked = all(member.form.rows and member.form.rows.are_ranked for member in members)
        calls = sorted(set.intersection(*(set(member.expected) for member in members)))
        self._expected = {call: self._lists([member.expected[call] for member in members]) for call in calls}
        # A row's width may vary with the input's size, as a mask's does, or it may have random numbers in it. Then only
        # the others can tell rows apart.
        by_member = [[lists[index].flatten(0, 1) for lists in self._expected.values()] for index in range(len(members))]
        self._keys = [index for index, rows in enumerate(by_member) if len({each.shape[1] for each in rows}) == 1]
        self._keys = [index for index in self._keys if not members[index].form.is_random] or self._keys
        keys = [torch.cat(by_member[index]) for index in self._keys]
        self._padding = _padding(keys)
        if self._padding is not None:
            is_real = self._is_real(keys)
            keys = [rows[is_real] for rows in keys]
        self._matcher = RowMatcher(
            keys,
            [members[index].is_label for index in self._keys],
            are_ordered=members[0].form.has_free_size or self._are_ranked,
        )
        self._leading = _leading_rows(self._expected, self._keys) if self._are_ranked else {}
        self._readings = [
            None if member.is_label else Reading.of(list(map(as_numbers, rows)), _cuts_of_a_row(member))
            for member, rows in zip(members, by_member, strict=True)
        ]

    def _lists(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(outputs, self._members, strict=True)
        return [as_lists(output, member.form.rows) for output, member in pairs if member.form.rows]

    def errors(self, actual: Mapping[ModelOutput, Series]) -> Iterator[tuple[ModelOutput, OutputError]]:
        """Each member with its error. There are none if the two sides cannot be read as the same kind of rows."""
        finds, leading, first, fault = {}, {}, {}, None
        pairs: list[dict[int, tuple[Tensor, Tensor]]] = [{} for _ in self._members]
        for call, expected in self._expected.items():
            given = [actual[member].get(call) for member in self._members]
            outputs = [output for output in given if output is not None]
            if len(outputs) < len(given):
                continue
            ranks = [member.expected[call].dim() for member in self._members]
            if not self._keys or ranks != [output.dim() for output in outputs]:
                return
            lists = self._lists(outputs)
            if [each.shape[::2] for each in lists] != [each.shape[::2] for each in expected]:
                return
            own_keys, other_keys = ([side[index] for index in self._keys] for side in (expected, lists))
            partners = self._matcher.partners(own_keys, other_keys)
            is_real = self._is_real(own_keys)
            is_found = (partners != NO_PARTNER) & is_real
            finds[call] = Finds(is_found[is_real], max(int(self._is_real(other_keys).sum() - is_found.sum()), 0))
            if call in self._leading:
                leading[call] = Finds(is_found[self._leading[call]], 0)
            if self._are_ranked and partners.shape[1] > 1:
                is_in_front = is_found[:, 0] & (2 * partners[:, 0] < partners.shape[1])
                first[call] = Finds(is_in_front[is_real[:, 0]], 0)
            if any(a.isfinite().all() and not b.isfinite().all() for a, b in zip(expected, lists, strict=True)):
                fault = "NaN or infinite values"
            if is_found.any():
                places = is_found.nonzero()[:, 0], partners[is_found]
                for own, wanted, other in zip(pairs, expected, lists, strict=True):
                    own[call] = wanted[is_found], other[places]
        rows = Decisions("rows", finds)
        few = [Decisions("best rows", leading), Decisions("first rows in their places", first)]
        for member, reading, own in zip(self._members, self._readings, pairs, strict=True):
            error = error_of(member.form, reading, own)
            yield member, dataclasses.replace(error, decisions=rows, scores=None, few=few, fault=fault)

    def _is_real(self, keys: Sequence[Tensor]) -> Tensor:
        """For each row, whether it is more than what fills a list up."""
        if self._padding is None:
            return torch.ones(keys[0].shape[:-1], dtype=torch.bool)
        rows = torch.cat([each.double() for each in keys], -1)
        return ~torch.isclose(rows, self._padding, atol=1e-6).all(-1)


def _padding(outputs: Sequence[Tensor]) -> Tensor | None:
    """The row of one number, such as zeros, that the lists are filled up with. Each output has all the model's rows."""
    rows = torch.cat([output.double() for output in outputs], 1) if outputs else torch.zeros(0, 0)
    is_flat = (rows == rows[:, :1]).all(1)
    if rows.shape[1] < 2 or not any(map(is_inexact, outputs)) or is_flat.sum() < 2:
        return None
    return rows[is_flat, 0].mode().values


def _leading_rows(expected: Mapping[int, Sequence[Tensor]], keys: Sequence[int]) -> dict[int, Tensor]:
    """By call, the rows that are well ahead of their list's last, by the column that the lists are sorted by."""
    numbers = {}
    for call, lists in expected.items():
        floats = [lists[index].double() for index in keys if lists[index].is_floating_point()]
        if floats and floats[0].shape[1] > 2:
            numbers[call] = torch.cat(floats, -1)
    if not numbers:
        return {}
    steps = torch.cat([each.diff(dim=1).flatten(0, 1) for each in numbers.values()])
    is_sorted = ((steps <= 0).all(0) | (steps >= 0).all(0)) & steps.any(0)
    if not is_sorted.any():
        return {}
    column = int(is_sorted.nonzero()[0])
    leads = {call: (each[..., column] - each[:, -1:, column]).abs() for call, each in numbers.items()}
    largest = max(float(each.max()) for each in leads.values())
    return {call: each > _LEADING * largest for call, each in leads.items()}


def _cuts_of_a_row(output: ModelOutput) -> dict[int, Sequence[int]]:
    """Its joins, once its rows are [rows, columns]. That is plain only where the columns are one axis."""
    rows = output.form.rows
    sizes = next(iter(output.expected.values())).shape
    axes = [axis for axis, size in enumerate(sizes) if rows and axis not in (rows.axis, *rows.list_axes) and size > 1]
    return {1: output.form.cuts[axes[0]]} if len(axes) == 1 and axes[0] in output.form.cuts else {}
