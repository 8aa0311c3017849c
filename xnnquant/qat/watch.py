"""`Watch`: tells weights that have trained from weights that were replaced, which the ranges no longer suit."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

from xnnquant.qat.state import QuantizationState

_ELEMENTS = 64
_JUMP = 0.7  # of a weight's size. Two independent draws are 1.4 apart, and a step of training far less.


class Watch:
    """Keeps a few elements of each parameter, as they were at first and at the last look."""

    def __init__(self, model: nn.Module, state: QuantizationState, quantized: Collection[str]) -> None:
        self._model, self._state, self._was_loaded = model, state, False
        names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
        self._is_quantized = torch.tensor([name in quantized for name in names], dtype=torch.bool)
        self._first = self._last = self._elements()
        self._steps = float(state.steps or 0)

    def _elements(self) -> Tensor:
        found = (each.detach().reshape(-1) for _, each in self._model.named_parameters(remove_duplicate=False))
        rows = [each[:: len(each) // _ELEMENTS + 1].float() for each in found]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True).cpu() if rows else torch.zeros(0, 1)

    @property
    def has_trained(self) -> bool:
        return bool(self._state.steps) or not self._elements().equal(self._first)

    def count_a_step(self) -> None:
        if self._state.steps is not None:
            self._steps = float(self._state.steps.add_(1))

    def note_a_load(self, *, is_checkpoint: bool) -> None:
        """A checkpoint brings the ranges for its weights. Other weights are looked at before their first use."""
        self._was_loaded = not is_checkpoint
        if is_checkpoint:
            self._last, self._steps = self._elements(), float(self._state.steps or 0)

    def finds_other_weights(self, has_outgrown_its_ranges: Callable[[], bool]) -> bool:
        """Since the last look. That function decides on a small change, which may have trained on this start."""
        has_start, was_loaded, self._was_loaded = self._state.steps is not None, self._was_loaded, False
        if not has_start and not was_loaded:
            return False
        before, self._last = self._last, self._elements()
        steps, self._steps = self._steps, float(self._state.steps or 0)
        # Other steps come with an average of a model in training, and so do its ranges.
        if steps != self._steps or not len(self._is_quantized) == len(before) == len(self._last):
            return False
        old, new = before[self._is_quantized], self._last[self._is_quantized]
        changes = ((new - old).norm(dim=1) / new.norm(dim=1).maximum(old.norm(dim=1))).nan_to_num(0)
        is_first_change = before.equal(self._first) and not before.equal(self._last)
        if (changes > _JUMP).any() or (has_start and was_loaded and is_first_change and changes.any()):
            return True
        # Before any step, it was loaded into a submodule, or written to.
        return has_start and (was_loaded or (is_first_change and not steps)) and has_outgrown_its_ranges()
