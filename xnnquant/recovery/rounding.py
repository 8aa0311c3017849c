"""Better integers than the nearest: a search for clipping, then error compensation as in GPTQ (Frantar et al. 2023).

The scales are fixed first, in the form that the program stores, so the result lies on the deployed grid.
"""

import torch
from torch import Tensor

from xnnquant.observers.grids import WeightGrid

_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.72, 0.64, 0.55)
_BLOCK = 128


def search_clipping(weight: Tensor, grid: WeightGrid, importance: Tensor | None = None) -> Tensor:
    """For each block, the scale with the least squared error. `importance` weighs each element."""
    blocks, covering = grid.blocks(weight), grid.covering_scale(weight)
    weighing = None if importance is None else grid.blocks(importance)
    best, least = covering, torch.full_like(covering, torch.inf)
    for shrink in _SHRINKS:
        scale = grid.deployable(covering * shrink)
        errors = (
            (blocks / scale[:, None]).round_().clamp_(grid.qmin, grid.qmax).mul_(scale[:, None]).sub_(blocks).square_()
        )
        error = (errors if weighing is None else errors.mul_(weighing)).sum(1)
        best, least = torch.where(error < least, scale, best), least.minimum(error)
    return torch.where(least.isfinite(), best, grid.deployable(covering))


def compensate(weight: Tensor, grid: WeightGrid, scale: Tensor, gram: Tensor, rows_seen: float) -> Tensor:
    """Round one input column at a time, and push its error onto the columns that its input predicts.

    `gram` is [groups, width, width], with a matrix for each group of a conv.
    """
    groups, width, _ = gram.shape
    order = gram.diagonal(0, 1, 2).sum(0).argsort(descending=True, stable=True)
    hessian = gram[:, order][:, :, order].double()
    diagonal = hessian.diagonal(0, 1, 2)
    floor = 0.01 * diagonal.median(1, keepdim=True).values + 1e-8 * diagonal.amax(1, keepdim=True) + 1e-30
    # With few rows for its width the Gram matrix is mostly chance, so lean further towards plain rounding.
    diagonal.mul_(1 + min(1.0, width / rows_seen / 4)).add_(floor)
    factor, failed = torch.linalg.cholesky_ex(hessian.flip(1, 2))
    if failed.any():
        return grid.quantize(weight, scale)
    # The upper Cholesky factor of the inverse, without forming the inverse.
    spread = torch.linalg.solve_triangular(factor.flip(1, 2).float(), torch.eye(width), upper=True).mT
    steps = grid.unblock(scale[:, None].expand_as(grid.blocks(weight)), weight)
    columns, steps = (tensor.reshape(groups, -1, width).mT[:, order].contiguous() for tensor in (weight, steps))
    integers = torch.empty_like(columns)
    for start in range(0, width, _BLOCK):
        stop = min(start + _BLOCK, width)
        errors = torch.empty_like(columns[:, start:stop])
        for done, index in enumerate(range(start, stop)):
            here = slice(index, index + 1)
            column = torch.baddbmm(columns[:, here], spread[:, here, start:index], errors[:, :done], alpha=-1)
            integers[:, here] = (column / steps[:, here]).round_().clamp_(grid.qmin, grid.qmax)
            column.addcmul_(integers[:, here], steps[:, here], value=-1)
            errors[:, done : done + 1] = column.div_(spread[:, here, here])
        columns[:, stop:].baddbmm_(spread[:, stop:, start:stop], errors, alpha=-1)
    return integers[:, order.argsort()].mT.reshape(weight.shape).contiguous().to(torch.int8)
