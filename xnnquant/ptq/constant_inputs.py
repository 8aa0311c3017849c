"""Noticing an input that never varied in calibration, such as a recurrent state that was always zero."""

from torch import Tensor

from xnnquant.capture.exporting import Captured
from xnnquant.capture.signature import Flat, TensorInput
from xnnquant.errors import warn

_FEWEST_REPEATS = 4


class InputWatch:
    def __init__(self, method: Captured) -> None:
        self._names = {
            position: spec.name
            for position, spec in enumerate(method.signature.inputs)
            if isinstance(spec, TensorInput) and spec.dtype.is_floating_point and position not in method.masks
        }
        self._first: Flat = []
        self._varied: set[int] = set()
        self._count = 0

    def add(self, sample: Flat) -> None:
        self._first, self._count = self._first or sample, self._count + 1
        for position, (first, leaf) in enumerate(zip(self._first, sample, strict=True)):
            is_open = isinstance(leaf, Tensor) and position not in self._varied and leaf.numel() and first.numel()
            if is_open and not (leaf.equal(first) or (_is_flat(first) and (leaf == first.flatten()[0]).all())):
                self._varied.add(position)

    def warn(self) -> None:
        """One sample that was given many times shows nothing, unless an input of it holds a single value."""
        is_telling = self._varied and self._count >= _FEWEST_REPEATS
        for position, name in self._names.items() if self._count > 1 else ():
            leaf = self._first[position]
            if position not in self._varied and leaf.numel() and (is_telling or (_is_flat(leaf) and leaf.numel() > 1)):
                warn(
                    f"The input {name!r} was the same in all {self._count} calibration samples, so the program is "
                    "fitted to that value alone. If it varies in the app, as a state does, calibrate on real values."
                )


def _is_flat(tensor: Tensor) -> bool:
    return bool((tensor == tensor.flatten()[0]).all())
