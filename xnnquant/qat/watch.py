"""`Watch`: tells weights that have trained from weights that were replaced, which a calibration no longer suits."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

_ELEMENTS = 64
_JUMP = 0.7  # of a weight's size. Two independent draws are 1.4 apart, and a step of training far less.


class Watch:
    """Keeps a few elements of each parameter."""

    def __init__(self, model: nn.Module, quantized: Collection[str]) -> None:
        named = dict(model.named_parameters(remove_duplicate=False))
        self._model, self._is_quantized = model, torch.tensor([name in quantized for name in named], dtype=torch.bool)
        self._first = self._last = self._before = self._elements()

    def _elements(self) -> Tensor:
        found = (each.detach().reshape(-1) for _, each in self._model.named_parameters(remove_duplicate=False))
        rows = [each[:: len(each) // _ELEMENTS + 1].float() for each in found]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True).cpu() if rows else torch.zeros(0, 1)

    def look(self) -> None:
        self._before, self._last = self._last, self._elements()

    def _changes(self) -> Tensor:
        """Of the quantized weights, between the last two looks."""
        if not len(self._is_quantized) == len(self._before) == len(self._last):  # the model has other parameters now
            return torch.zeros(0)
        before, last = self._before[self._is_quantized], self._last[self._is_quantized]
        return ((last - before).norm(dim=1) / last.norm(dim=1).maximum(before.norm(dim=1))).nan_to_num(0)

    @property
    def weights_changed(self) -> bool:
        return bool(self._changes().any())

    @property
    def weights_jumped(self) -> bool:
        return bool((self._changes() > _JUMP).any())

    @property
    def was_untouched(self) -> bool:
        """Whether the look before the last found all parameters as they were at first."""
        return self._before.equal(self._first)
