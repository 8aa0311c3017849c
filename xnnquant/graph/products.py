"""Large float32 matrix products, which are most of calibration's time."""

import platform
from typing import Any

import torch
from torch import Tensor

from xnnquant.graph import torch_private

HAS_ONEDNN = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
_PLAIN = Tensor, torch.nn.Parameter
_LEAST_WORK = 1 << 22  # multiplications
_ROWS_AT_ONCE, _BAND = 1024, 512


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch's. On x86 that goes to MKL, which takes over twice as long as oneDNN on AMD's processors."""
    tensors = [input, weight] if bias is None else [input, weight, bias]
    is_plain = all(type(each) in _PLAIN and each.is_cpu and each.dtype == torch.float32 for each in tensors)
    is_large = is_plain and weight.dim() == 2 and input.dim() > 1 and input.numel() * len(weight) >= _LEAST_WORK
    is_trained = torch.is_grad_enabled() and any(each.requires_grad for each in tensors[1:])
    fits = is_large and input.shape[-1] == weight.shape[1] and (bias is None or bias.shape == weight.shape[:1])
    if not fits or is_trained or not HAS_ONEDNN:
        return torch.nn.functional.linear(input, weight, bias)
    if torch.is_grad_enabled() and input.requires_grad:
        return _FrozenLinear.apply(input, weight, bias)
    # With gaps between a weight's rows or columns, it would take a kernel that is a hundred times slower.
    dense = weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
    return torch_private.onednn_linear(input, dense, None if bias is None else bias.contiguous())


class _FrozenLinear(torch.autograd.Function):
    """Only its input has a gradient, which is the same kind of product."""

    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(weight)
        return linear(input, weight, bias).detach()  # a view could never be written to

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = context.saved_tensors
        return linear(gradient, weight.T), None, None


def bmm(left: Tensor, right: Tensor) -> Tensor:
    """As torch's. Large matrices go through `linear` one by one, unless joining their results would cost more."""
    is_plain = left.dim() == right.dim() == 3 and len(left) == len(right) > 0 and not torch.is_grad_enabled()
    if not is_plain or left[0].numel() * right.shape[2] < _LEAST_WORK:
        return torch.bmm(left, right)
    if len(left) == 1:
        return matmul(left, right)
    if right.shape[2] > left.shape[2]:
        return torch.bmm(left, right)
    return torch.stack([linear(rows, columns.T) for rows, columns in zip(left, right, strict=True)])


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Of two stacks of matrices."""
    return linear(left[0], right[0].T)[None] if len(left) == len(right) == 1 else left @ right


class ProductSum:
    """The sum of left^T right, over pairs of [groups, rows, width]. It waits for enough rows to multiply at speed."""

    def __init__(self, zeros: Tensor) -> None:
        self._total, self._waiting = zeros, list[tuple[Tensor, Tensor]]()
        self._is_symmetric = False  # and so only its upper half is filled in

    def add(self, left: Tensor, right: Tensor) -> None:
        self._waiting.append((left, right))
        if sum(each.shape[1] for each, _ in self._waiting) >= _ROWS_AT_ONCE:
            self._add_waiting()

    def _add_waiting(self) -> None:
        self._is_symmetric = all(left is right for left, right in self._waiting)
        lefts, rights = zip(*self._waiting, strict=True)
        left = torch.cat([each.mT for each in lefts], 2)
        right, self._waiting = left.mT if self._is_symmetric else torch.cat(rights, 1), []
        step = _BAND if self._is_symmetric else left.shape[1]
        for start in range(0, left.shape[1], step):
            self._total[:, start : start + step, start:] += matmul(left[:, start : start + step], right[..., start:])

    def total(self) -> Tensor:
        if self._waiting:
            self._add_waiting()
        if self._is_symmetric:
            for start in range(_BAND, self._total.shape[1], _BAND):
                self._total[:, start:, start - _BAND : start] = self._total[:, start - _BAND : start, start:].mT
        self._is_symmetric = False
        return self._total
