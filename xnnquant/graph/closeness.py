"""How close two results are."""

import math
from collections.abc import Sequence
from typing import Any, SupportsFloat

import torch
from torch import Tensor

EXACT_DB = 120.0  # about what float32 itself can tell apart
RUINED_DB = 12.0  # the error is a quarter of the signal
RUINED_SHARE = 10 ** (-RUINED_DB / 10)  # the same, as a share of the power
MASK_MAGNITUDE = 5e3  # -10000 is the smallest constant in common use as "minus infinity"
NEGLIGIBLE = 1e-6  # an error of this size is float32's own, even where the result is zero
_FAR = 1e4  # the divergence of logits that are not finite
VALUES_AT_ONCE = 1 << 18  # the sums take several copies in float64
_FEW_VALUES = 0.03  # of the integers: they may be ties


def decibels(before: SupportsFloat, after: SupportsFloat) -> float:
    """The ratio of two powers. Zeros give a large finite number, so that results stay sortable and valid JSON."""
    return 10 * math.log10(max(float(before), 1e-30) / max(float(after), 1e-30))


def sqnr(signal: float, noise: float) -> float:
    if noise == 0:
        return EXACT_DB
    return max(-EXACT_DB, min(EXACT_DB, decibels(signal / noise, 1)))  # as a ratio, since both may be tiny


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def powers(expected: Tensor, actual: Tensor) -> Tensor:
    """Signal and noise power where a finite answer is expected. For integers, their count and how many differ."""
    if not is_inexact(expected):
        return torch.tensor([expected.numel(), int((expected != actual).sum())], dtype=torch.float64)
    if expected.numel() > VALUES_AT_ONCE and expected.shape == actual.shape:
        parts = (each.flatten().split(VALUES_AT_ONCE) for each in (expected, actual))
        return torch.stack(list(map(powers, *parts))).sum(0)
    finite = expected.isfinite()
    expected, error = expected.where(finite, 0).abs().double(), (actual - expected).where(finite, 0).abs().double()
    return torch.stack([expected.square().sum(), error.nan_to_num(1e30, 1e30, 1e30).square().sum()])


def divergences(expected: Tensor, actual: Tensor) -> Tensor:
    """The KL divergence for each row of logits. A few rows at a time, since a vocabulary is wide."""
    found = []
    for wanted, got in zip(*(each.reshape(-1, each.shape[-1]).split(8) for each in (expected, actual)), strict=True):
        exact = wanted.float().log_softmax(-1)
        terms = (exact - got.log_softmax(-1)).mul_(exact.exp()).where(exact > -torch.inf, 0)
        found.append(terms.sum(-1).nan_to_num(_FAR, _FAR))
    return torch.cat(found)


def paired(expected: Any, actual: Any) -> tuple[Tensor, Tensor] | None:
    """Two outputs as tensors of one shape, if they can be compared. Dimensions of size 1 do not change any value."""
    if not all(isinstance(each, Tensor | int | float) for each in (expected, actual)):
        return None
    expected, actual = torch.as_tensor(expected), torch.as_tensor(actual)
    return (expected, actual.reshape(expected.shape)) if expected.squeeze().shape == actual.squeeze().shape else None


def first_difference(expected: Sequence[Any], actual: Sequence[Any], least_db: float) -> tuple[int, str] | None:
    """The position of the first output that is not the same, and how it differs."""
    if len(expected) != len(actual):
        return 0, f"is one of {len(actual)}, and not of {len(expected)}"
    for index, (wanted, got) in enumerate(zip(expected, actual, strict=True)):
        if (pair := paired(wanted, got)) is None:
            if isinstance(wanted, Tensor):
                return index, f"has the shape {list(getattr(got, 'shape', ()))}, and not {list(wanted.shape)}"
            continue
        signal, noise = powers(*pair).tolist()
        if not is_inexact(pair[0]) and noise > _FEW_VALUES * signal:
            return index, f"differs in {noise:.0f} of {signal:.0f} values"
        if is_inexact(pair[0]) and sqnr(signal, noise) < least_db and noise > NEGLIGIBLE**2 * pair[0].numel():
            return index, f"has only {sqnr(signal, noise):.1f} dB"
    return None
