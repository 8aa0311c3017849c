"""Letting the float model write: one loop that samples tokens, and a copy of the model that is quick at it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from xnnquant.capture.exporting import copy_model
from xnnquant.graph import products
from xnnquant.graph.torch_private import has_fast_bfloat16
from xnnquant.hub.text.cached import CachedModel

BLANK = -1  # a place that the model is to fill
_LEAST_ROOM = 512 << 20  # bytes, for the caches of one batch
_WEIGHTS_AT_ONCE = 1 << 20


def with_blanks(prompts: Sequence[Tensor], length: int) -> Tensor:
    tokens = torch.full([len(prompts), length], BLANK)
    for row, prompt in zip(tokens, prompts, strict=True):
        row[: len(prompt)] = prompt
    return tokens


def draws_for(tokens: Tensor) -> Tensor:
    """A random number for each place, the same on each run. So a text does not depend on the batch that it is in."""
    return torch.rand(tokens.shape, generator=torch.Generator().manual_seed(0))


def fill_blanks(
    tokens: Tensor,
    draws: Tensor,
    start: int,
    logits_at: Callable[[int], Tensor],
    on_step: Callable[[], object],
    in_place_of: Callable[[int], list[int]] = lambda token: [token],
) -> Tensor:
    """Sample at temperature 1 into the rows of `tokens`, from `start` on. Returns where the model has chosen.

    Args:
        logits_at: The model's, for each row, at a position before which all tokens are known.
        in_place_of: What is written for a token that the model has chosen, such as a user's turn for an end.
    """
    is_chosen = torch.zeros_like(tokens, dtype=torch.bool)
    for position in range(start, tokens.shape[1]):
        cumulative = logits_at(position).softmax(-1).cumsum(-1)
        own_draws = draws[:, position, None].contiguous().to(cumulative.device)
        drawn = torch.searchsorted(cumulative, own_draws).clamp(max=cumulative.shape[1] - 1)
        is_chosen[:, position] = tokens[:, position] == BLANK
        for row, token in zip(tokens, drawn[:, 0].tolist(), strict=True):
            if row[position] == BLANK:
                written = in_place_of(token)[: len(row) - position]
                row[position : position + len(written)] = torch.tensor(written)
        on_step()
    return is_chosen


def batches_for(model: Any, count: int, length: int) -> int:
    """How many it takes for the caches of one to stay small beside the weights."""
    cached = CachedModel(model, length, chunk=1, goes_back=False)
    room = sum(each.nbytes for each in model.parameters()) // 5
    cached(torch.zeros(1, 1, dtype=torch.int64), torch.tensor([0]))
    needed = count * sum(each.nbytes for each in cached.kv_cache.buffers())
    return min(math.ceil(needed / max(room, _LEAST_ROOM)), count)


class _SmallLinear(nn.Module):
    def __init__(self, layer: nn.Linear, device: torch.device) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight.data, layer.bias  # the model's own code may ask for the weight's dtype
        self._halved = layer.weight.to(device, torch.bfloat16)

    def forward(self, rows: Tensor) -> Tensor:
        if not rows.is_cpu or has_fast_bfloat16():
            result = nn.functional.linear(rows.bfloat16(), self._halved).float()
        else:
            pieces = self._halved.split(max(_WEIGHTS_AT_ONCE // rows.shape[-1], 1))
            result = torch.cat([products.linear(rows, piece.float()) for piece in pieces], -1)
        return result if self.bias is None else result + self.bias


def in_bfloat16(model: Any, device: torch.device) -> Any:
    """Each token reads all the weights, so they must be in memory. Text that is drawn at random needs no more bits."""
    writer = copy_model(model, {id(each): nn.Parameter(each.data, False) for each in model.parameters()})
    for path, module in list(writer.named_modules()):
        if type(module) is nn.Linear:
            writer.set_submodule(path, _SmallLinear(module, device))
    return writer.to(device)
