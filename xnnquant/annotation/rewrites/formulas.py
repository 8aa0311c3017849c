"""The longer formulas of `decompositions.py`. They are traced, so none branches on a variable size."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xnnquant.graph.nodes import bound_of

_LONGEST_AXIS = 1 << 31  # of the runtime, for a size that has no bound yet
_LARGEST_MATRIX = 8  # each row takes some fifteen operators
_ERFC_TAIL = 3  # from here on, ten terms of the continued fraction are as exact as float32


def signbit(x: Tensor) -> Tensor:
    """The reciprocal shows the sign of a zero."""
    return (x < 0) | (x.reciprocal() < 0)


def copysign(x: Tensor, sign: Tensor | float) -> Tensor:
    if isinstance(sign, Tensor):
        return x.abs() * torch.where(signbit(sign), -1.0, 1.0)
    return x.abs() * math.copysign(1, sign)


def hypot(a: Tensor, b: Tensor) -> Tensor:
    """Over the larger side, so that no square overflows or vanishes. The delegate's root of infinity is NaN."""
    limits = torch.finfo(torch.result_type(a, b))
    larger = torch.maximum(a.abs(), b.abs()).clamp(min=limits.smallest_normal)
    divisor = larger.clamp(max=limits.max)
    return ((a / divisor).square() + (b / divisor).square()).clamp(max=2).sqrt() * larger


def round_to_decimals(x: Tensor, decimals: int) -> Tensor:
    power = 10.0 ** abs(decimals)
    return (x * power).round() / power if decimals >= 0 else (x / power).round() * power


def erfc(x: Tensor) -> Tensor:
    """1 - erf(x) would lose the tail, which is exp(-x^2) / sqrt(pi) / (x + (1/2) / (x + (2/2) / (x + ...)))."""
    x = x.double()
    far = x.clamp(min=_ERFC_TAIL)
    fraction = far
    for term in range(10, 0, -1):
        fraction = far + term / 2 / fraction
    tail = (-far * far).exp() / (fraction * math.sqrt(math.pi))
    return torch.where(x > _ERFC_TAIL, tail, 1 - x.erf())


def _powers_of_two(up_to: int | None) -> list[int]:
    return [1 << bit for bit in range((_LONGEST_AXIS - 1 if up_to is None else up_to).bit_length())]


def _positions(like: Tensor, dim: int) -> Tensor:
    """Along one axis, in a shape that broadcasts."""
    sizes = [size if axis == dim % like.dim() else 1 for axis, size in enumerate(like.shape)]
    return torch.arange(like.shape[dim], device=like.device).view(sizes)


def running(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    """A prefix scan by doubling: after the step of distance d, each place has combined its last 2d values."""
    if x.dim() == 0:
        return x.clone()
    length = x.shape[dim]
    longest = bound_of(length)
    for distance in _powers_of_two(None if longest is None else max(longest - 1, 0)):
        if isinstance(length, int):
            later = combine(x.narrow(dim, 0, length - distance), x.narrow(dim, distance, length - distance))
            x = torch.cat([x.narrow(dim, 0, distance), later], dim)
        else:
            earlier = _positions(x, dim) - distance
            x = torch.where(earlier >= 0, combine(x.index_select(dim, earlier.flatten().clamp(min=0)), x), x)
    return x


def cumprod(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    return running(torch.mul, x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64)), dim)


def cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor] | None:
    """The index is that of the last value that was no lower than all before it. A NaN is higher than all."""
    if x.dim() == 0:
        return None
    values = running(lambda earlier, own: torch.where((own >= earlier) | (own != own), own, earlier), x, dim)
    is_record = (x == values) | (x != x)
    return values, running(torch.maximum, is_record * _positions(x, dim), dim)


def quantile(x: Tensor, shares: Tensor | float, dim: int | None, keepdim: bool, interpolation: str) -> Tensor:
    rows = x.flatten() if dim is None else x.movedim(dim, -1)
    ascending = rows.topk(rows.shape[-1], largest=False).values
    if not isinstance(shares, Tensor):
        shares = x.new_full([], shares)
    places = shares.flatten() * (rows.shape[-1] - 1)
    below = ascending.index_select(-1, places.floor().long())
    above = ascending.index_select(-1, places.ceil().long())
    result = {
        "linear": below.lerp(above, places - places.floor()),
        "midpoint": below.lerp(above, 0.5),
        "lower": below,
        "higher": above,
        "nearest": ascending.index_select(-1, places.round().long()),
    }[interpolation]
    result = result.masked_fill(rows.isnan().any(-1, keepdim=True), math.nan).movedim(-1, 0)
    kept = [1 if dim is None or axis == dim % x.dim() else size for axis, size in enumerate(x.shape)]
    return result.reshape([*shares.shape, *(kept if keepdim else rows.shape[:-1])])


def searchsorted(edges: Tensor, wanted: Any, _int32: bool, right: bool, side: str | None, order: Any) -> Tensor:
    """A binary search, which finds the count of edges before each value bit by bit."""
    if not isinstance(wanted, Tensor):
        wanted = edges.new_full([], wanted, dtype=torch.result_type(edges, wanted))
    if order is not None:
        edges = edges.gather(-1, order)
    values = wanted.flatten() if edges.dim() == 1 else wanted
    length = edges.shape[-1]
    count = torch.zeros_like(values, dtype=torch.int64)
    for step in reversed(_powers_of_two(bound_of(length))):
        more = (count + step).clamp(max=length)
        edge = edges.gather(-1, more - 1)
        count = torch.where(edge > values if right or side == "right" else edge >= values, count, more)
    return count.reshape(wanted.shape)


def histc(x: Tensor, bins: int, low: Any, high: Any) -> Tensor:
    x = x.flatten()
    if low == high:
        is_flat = (x.min() == x.max()).to(x.dtype)
        low, high = x.min() - is_flat, x.max() + is_flat
    is_inside = (x >= low) & (x <= high)
    places = ((x - low) * bins).masked_fill(~is_inside, 0).div(high - low, rounding_mode="trunc")
    return x.new_zeros(bins).scatter_add(0, places.long().clamp(0, bins - 1), is_inside.to(x.dtype))


def adaptive_windows(length: int, count: int, device: torch.device | None = None) -> Tensor:
    """The places that each of a pool's windows reads, as a row that is filled up with its last one."""
    windows = torch.arange(count, device=device).unsqueeze(1)
    starts = (windows * length) // count
    lasts = ((windows + 1) * length - 1) // count
    longest = length if count == 1 else length // count + 2
    return torch.minimum(starts + torch.arange(longest, device=device), lasts)


def adaptive_max_pool(x: Tensor, counts: list[int]) -> tuple[Tensor, Tensor]:
    """One axis after the other."""
    indices = None
    stride = 1
    for dim, count in zip(range(x.dim() - 1, -1, -1), reversed(counts), strict=False):
        length = x.shape[dim]
        windows = adaptive_windows(length, count, x.device)
        places = windows.flatten()
        own = _positions(x, dim) * stride
        indices = own.expand(x.shape) if indices is None else indices + own
        stride *= length

        taken = x.index_select(dim, places).unflatten(dim, windows.shape)
        best = taken.argmax(dim + 1, keepdim=True)
        indices = indices.index_select(dim, places).unflatten(dim, windows.shape).gather(dim + 1, best)
        indices = indices.squeeze(dim + 1)
        x = taken.amax(dim + 1)
    return x, indices  # type: ignore[return-value]


def scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, includes_own: bool) -> Tensor | None:
    """For an extreme, the values are written in rising order of merit, so that the best one comes last."""
    if how == "prod" or x.dim() == 0 or x.dtype == torch.bool:
        return None
    index = index.long()
    source = source[tuple(slice(size) for size in index.shape)]
    if how in ("sum", "mean"):
        total = (x if includes_own else x.scatter(dim, index, 0)).scatter_add(dim, index, source)
        if how == "sum":
            return total
        counts = torch.zeros_like(x).scatter_add(dim, index, torch.ones_like(source))
        counts = counts + 1 if includes_own else counts.clamp(min=1)
        return total / counts if x.is_floating_point() else total // counts
    merit = source if how == "amax" else -source if x.is_floating_point() else ~source
    order = merit.topk(merit.shape[dim], dim, largest=False).indices
    best = x.scatter(dim, index.gather(dim, order), source.gather(dim, order))
    if not includes_own:
        return best
    return torch.where((x > best if how == "amax" else x < best) | (x != x), x, best)


def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, includes_own: bool) -> Tensor | None:
    spread = index.view(_positions(source, dim).shape).expand(source.shape)
    return scatter_reduce(x, dim, spread, source, how, includes_own)


def diagonal_scatter(x: Tensor, source: Tensor, offset: int, first_dim: int, second_dim: int) -> Tensor:
    matrices = x.movedim((first_dim, second_dim), (-2, -1))
    rows = _positions(matrices, -2)
    columns = _positions(matrices, -1)
    along = (rows + min(offset, 0)).flatten().clamp(0, source.shape[-1] - 1)
    written = torch.where(columns - rows == offset, source.index_select(-1, along).unsqueeze(-1), matrices)
    return written.movedim((-2, -1), (first_dim, second_dim))


def bilinear(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, _, width = weight.shape
    halfway = torch.nn.functional.linear(left, weight.transpose(1, 2).flatten(0, 1)).unflatten(-1, (outputs, width))
    result = (halfway * right.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


def _eliminate(rows: Tensor) -> tuple[Tensor, Tensor] | None:
    """Gauss and Jordan's elimination of [A | B] with row swaps. Returns inv(A) B, and A's determinant.

    A program cannot raise an error, so for a singular A the first is not finite.
    """
    size = rows.shape[-2]
    if not isinstance(size, int) or not 0 < size <= _LARGEST_MATRIX:
        return None
    numbers = _positions(rows, -2)
    determinant = torch.ones_like(rows[..., :1, :1])
    for step in range(size):
        best = rows[..., step:, :1].abs().argmax(-2, keepdim=True) + step
        swapped = torch.where(numbers == step, best, torch.where(numbers == best, step, numbers))
        rows = rows.gather(-2, swapped.expand(rows.shape))
        pivot = rows[..., step : step + 1, :1]
        determinant = determinant * torch.where(best == step, pivot, -pivot).masked_fill(determinant == 0, 0)
        unit_row = rows[..., step : step + 1, 1:] / pivot
        rows = torch.where(numbers == step, unit_row, rows[..., 1:] - rows[..., :1] * unit_row)
    return rows, determinant[..., 0, 0]


def determinant(matrices: Tensor) -> Tensor | None:
    found = _eliminate(matrices)
    return None if found is None else found[1]


def solve(matrices: Tensor, wanted: Tensor, is_left: bool = True) -> Tensor | None:
    if not is_left:
        return None
    is_vector = wanted.dim() == 1 or list(map(str, wanted.shape)) == list(map(str, matrices.shape[:-1]))
    columns = wanted.unsqueeze(-1) if is_vector else wanted
    batch = torch.broadcast_shapes(matrices.shape[:-2], columns.shape[:-2])
    found = _eliminate(torch.cat([each.expand(*batch, -1, -1) for each in (matrices, columns)], -1))
    if found is None:
        return None
    return found[0].squeeze(-1) if is_vector else found[0]


def inverse(matrices: Tensor) -> Tensor | None:
    identity = (_positions(matrices, -2) == _positions(matrices, -1)).to(matrices.dtype)
    return solve(matrices, identity)
