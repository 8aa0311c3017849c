"""A model's own `forward`, with a cache of keys and values that is updated in place.

transformers lets a model's attention and its masks be replaced by name. Ours store each layer's new keys and values,
and attend to all that are stored, so the model itself runs as if it had no cache.

The cache is [heads, positions, width]. Its filled part is then a few long runs of memory, which the delegate's `bmm`
reads as they are. That is the runtime's fastest attention: ExecuTorch's `custom_sdpa` reads with strides, and once for
each query head.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from xnnquant.capture.reference import SAME_DB
from xnnquant.errors import ModelError, summary
from xnnquant.graph import torch_private
from xnnquant.graph.closeness import first_difference
from xnnquant.tasks.loading import import_transformers

_IMPLEMENTATION = "xnnquant_cached"
_LOWEST = torch.finfo(torch.float32).min


@dataclass
class _Step:
    """One call of the model."""

    cache: nn.Module
    context: int
    positions: Tensor  # of the new tokens
    length: int  # of all that they may attend to
    stored: int = 0
    biases: dict[int, Tensor] = field(default_factory=dict)  # for each mask

    def remember(self, new: Tensor) -> Tensor:
        """All keys or values of a layer so far. A layer is known by its place in the order of the calls."""
        name, new = f"layer_{self.stored // 2}_{('keys', 'values')[self.stored % 2]}", new.flatten(0, 1)
        self.stored += 1
        if not hasattr(self.cache, name):
            self.cache.register_buffer(name, new.new_zeros(len(new), self.context, new.shape[-1]))
        past = self.cache.get_buffer(name)
        past[:, self.positions] = new
        return past.narrow(1, 0, self.length)


_step: ContextVar[_Step] = ContextVar("xnnquant.step")


def _mask(mask_function: Callable[..., Tensor], **_: Any) -> Tensor:
    step, first = _step.get(), torch.zeros(1, 1, dtype=torch.int64)
    return mask_function(first, first, step.positions[:, None], torch.arange(step.length)[None])[None, None]


def _attend(
    _: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """The query heads that share a key head are stacked as more rows, so keys and values are read once."""
    step, (batch, heads, _count, width) = _step.get(), query.shape
    keys, values, sharing = step.remember(key), step.remember(value), heads // key.shape[1]
    if id(attention_mask) not in step.biases:
        step.biases[id(attention_mask)] = torch.where(attention_mask[0], 0.0, _LOWEST).repeat(1, sharing, 1)
    rows = (query * (options.get("scaling") or width**-0.5)).reshape(len(keys), -1, width)
    scores = torch.bmm(rows, keys.transpose(1, 2))
    if cap := options.get("softcap"):
        scores = (scores / cap).tanh() * cap
    attended = torch.bmm((scores + step.biases[id(attention_mask)]).softmax(-1), values)
    return attended.reshape(batch, heads, -1, values.shape[-1]).transpose(1, 2), None


class CachedModel(nn.Module):
    """Gives the logits of tokens [batch, count] that start at a position. Its first call sets the batch size.

    It has the model's submodules under their own names, which is how selectors know them.
    """

    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        for name, module in model.named_children():
            self.add_module(name, module)
        self._model, self.context, self.kv_cache = [model], context, nn.Module()
        self.eval()

    def forward(self, tokens: Tensor, position: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1]) + position
        length = _bounded_size(position + tokens.shape[1], most=self.context)
        token = _step.set(_Step(self.kv_cache, self.context, positions, length))
        try:  # without a mask, the model would search the positions for packed sequences
            options = {"attention_mask": torch.ones_like(tokens), "position_ids": positions[None], "use_cache": False}
            return self._model[0].forward(input_ids=tokens, return_dict=True, **options).logits
        finally:
            _step.reset(token)


def _bounded_size(size: Tensor, *, most: int) -> Any:
    """A size that depends on the data, with the bounds that export needs."""
    number = size.item()
    torch_private.assume(number >= 1)
    torch_private.assume(number <= most)
    return number


@torch.no_grad()
def use_cached_attention(model: Any) -> None:
    """Switch the model over, and refuse it unless calls in pieces give what its own `forward` gives in one."""
    transformers, name = import_transformers(), type(model).__name__
    transformers.AttentionInterface.register(_IMPLEMENTATION, _attend)
    transformers.AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
    tokens = torch.arange(3, 11)[None] % model.get_input_embeddings().num_embeddings
    cached, advice = CachedModel(model, tokens.shape[1]), "quantize_submodules can take it with a cache of your own."
    try:
        model.set_attn_implementation("eager")  # the others leave out what they have no argument for
        expected = model(input_ids=tokens, use_cache=False, return_dict=True).logits
        model.set_attn_implementation(_IMPLEMENTATION)
        pieces = [cached(tokens[:, start:end], torch.tensor([start])) for start, end in ((0, 4), (4, 7), (7, 8))]
    except Exception as error:
        raise ModelError(f"{name} does not run with a cache of keys and values. {advice} {summary(error)}") from error
    if not list(cached.kv_cache.buffers()):
        raise ModelError(f"{name} has no attention that transformers lets a caller replace. {advice}")
    if first_difference([expected], [torch.cat(pieces, 1)], SAME_DB):
        raise ModelError(
            f"{name} gives other results with a cache of keys and values: it looks ahead, has other state such as a "
            f"recurrence, or attends in a way of its own. {advice}"
        )
