"""Round a weight one input column at a time, and make up for each error in the columns that are left.

This is GPTQ (Frantar et al. 2023). With the inputs' Gram matrix H = L L^T, the output's error is |L^T (w - q)|^2. L is
triangular, so going from the last column to the first, each choice of an integer settles one term of that sum.
"""

import torch
from torch import Tensor

from xnnquant.observers.grids import WeightGrid

_BLOCK = 128


class Compensation:
    """For the layers that read one input. `gram` is [groups, width, width], with a matrix for each group of a conv."""

    def __init__(self, gram: Tensor, rows_seen: float) -> None:
        self.order = gram.diagonal(0, 1, 2).sum(0).argsort(stable=True)  # the loudest inputs are rounded first
        damped = gram[:, self.order[:, None], self.order]
        diagonal = damped.diagonal(0, 1, 2)
        floor = 0.01 * diagonal.median(1, keepdim=True).values + 1e-6 * diagonal.amax(1, keepdim=True) + 1e-30
        # With few rows for its width the Gram matrix is mostly chance, so lean further towards plain rounding.
        diagonal.mul_(1.001 + min(1.0, len(self.order) / rows_seen / 4)).add_(floor)
        self.factor, failed = torch.linalg.cholesky_ex(damped)
        self.is_usable = not failed.any()

    def least_squares(self, cross: Tensor) -> Tensor:
        """The weights, as [groups, outputs, width], that best predict what has these products with the inputs."""
        return torch.cholesky_solve(cross[:, self.order], self.factor)[:, self.order.argsort()].mT

    def round(self, weight: Tensor, grid: WeightGrid, scale: Tensor) -> Tensor:
        groups, width, _ = self.factor.shape
        steps = grid.unblock(scale[:, None].expand_as(grid.blocks(weight)), weight)
        wanted, steps = (each.reshape(groups, -1, width).mT[:, self.order].contiguous() for each in (weight, steps))
        errors, integers = torch.empty_like(wanted), torch.empty_like(wanted, dtype=torch.int8)
        for stop in range(width, 0, -_BLOCK):
            start = max(stop - _BLOCK, 0)
            shares = self.factor[:, start:, start:stop].mT / self.factor.diagonal(0, 1, 2)[:, start:stop, None]
            block = torch.baddbmm(wanted[:, start:stop], shares[:, :, stop - start :], errors[:, stop:])
            for index in reversed(range(start, stop)):
                here, row = slice(index, index + 1), slice(index - start, index - start + 1)
                column = torch.baddbmm(
                    block[:, row], shares[:, row, row.stop : stop - start], errors[:, index + 1 : stop]
                )
                integers[:, here] = column.div_(steps[:, here]).round_().clamp_(grid.qmin, grid.qmax)
                torch.addcmul(wanted[:, here], column, steps[:, here], value=-1, out=errors[:, here])
        return integers[:, self.order.argsort()].mT.reshape(weight.shape).contiguous()
