"""Attention with a cache of keys and values that is updated in place.

transformers lets a model's attention and its masks be replaced by name. Ours store each layer's new keys and values,
and attend to all that are stored.

The cache is [heads, slots, width]. Its filled part is then a few long runs of memory, which the delegate's `bmm` reads
as they are. That is the runtime's fastest attention: ExecuTorch's `custom_sdpa` reads with strides, and once for each
query head. A layer that sees only a window reads only that. In a long context its slots are a ring: the window, and
the tokens that a chat can go back over.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from xnnquant.graph.torch_private import shares_storage
from xnnquant.hub.text import history, state

IMPLEMENTATION = "xnnquant_cached"
KEYS, VALUES = "keys", "values"
_LOWEST = torch.finfo(torch.float32).min
WINDOW_REACH = 2048  # tokens that a chat can go back. It is the default context, where no position is then lost.


@dataclass
class _View:
    """What the layers with one mask see."""

    slots: int
    written: Tensor  # the slot of each new token
    length: int  # of the slots that are read
    read: Tensor | None  # those slots, unless they are the first
    mask: Tensor  # [1, 1, new tokens, length]
    biases: dict[int, Tensor] = field(default_factory=dict)  # by how many query heads share a key head
    stored: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # each new tensor, and all so far

    def remember(self, kind: str, new: Tensor) -> Tensor:
        """Layers that attend to the very same keys and values share a cache too."""
        if id(new) not in self.stored:
            rows = new.flatten(0, 1)
            past = state.current().buffer(kind, [len(rows), self.slots, rows.shape[-1]], rows)
            past[:, self.written] = rows
            seen = past.narrow(1, 0, self.length) if self.read is None else past.index_select(1, self.read)
            self.stored[id(new)] = new, seen
        return self.stored[id(new)][1]

    def bias(self, sharing: int) -> Tensor:
        if sharing not in self.biases:
            self.biases[sharing] = torch.where(self.mask[0], 0.0, _LOWEST).repeat(1, sharing, 1)
        return self.biases[sharing]


def register(transformers: Any) -> None:
    """After this, `set_attn_implementation` takes `IMPLEMENTATION`."""
    transformers.AttentionInterface.register(IMPLEMENTATION, attend)
    transformers.AttentionMaskInterface.register(IMPLEMENTATION, make_mask)


def pass_positions(model: nn.Module) -> None:
    """Some attentions scale their queries by position, which they take from a cache and not from `position_ids`."""
    for module in model.modules():
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        if code is None or "ALL_ATTENTION_FUNCTIONS" not in code.co_names:
            continue
        if "get_seq_length" in code.co_names or "cache_position" in code.co_varnames:
            module.register_forward_pre_hook(_with_the_position, with_kwargs=True)


def _with_the_position(_: nn.Module, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    if not state.is_stepping():
        return None
    if options.get("cache_position") is not None:  # as early releases of transformers 5 pass it
        return args, options | {"cache_position": state.current().positions}
    return args, options | {name: _LengthOnly() for name in ("cache", "past_key_values") if name in options}


class _LengthOnly:
    """Stands for a cache of transformers'. It stores nothing, since `attend` does."""

    def get_seq_length(self, *_: Any) -> Tensor:
        return state.current().position

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def make_mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Tensor:
    step = state.current()
    window = local_size or step.context
    reach = max(WINDOW_REACH, step.chunk)
    if window + step.chunk > step.context:  # one call may see it all
        window = step.context
    slots = min(window - 1 + reach, step.context)
    length = step.seen(window)
    written, read = step.positions, None
    held = torch.arange(length, device=written.device)  # the positions that are attended to
    if window < step.context:
        end = (step.position + step.count).clamp(max=step.context)
        held = held + (end - length)
        read = held
    if slots < step.context:
        step.history.move_rings(history.WINDOW_START, reach)
        written, read = written % slots, held % slots
    first = written.new_zeros(1, 1)
    mask = mask_function(first, first, step.positions[:, None], held[None])
    if step.together is not None:
        is_ahead = step.together[(held - step.position).clamp(min=0)][None] & (held[None] > step.positions[:, None])
        mask = mask | (step.together[:, None] & is_ahead)
    mask = mask[None, None]
    step.shared.setdefault(_View, []).append(_View(slots, written, length, read, mask))
    return mask


def attend(
    _: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """The query heads that share a key head are stacked as more rows, so keys and values are read once."""
    (view,) = (each for each in state.current().shared[_View] if shares_storage(each.mask, attention_mask))
    batch, heads, _count, width = query.shape
    keys, values = view.remember(KEYS, key), view.remember(VALUES, value)
    rows = (query * (options.get("scaling") or width**-0.5)).reshape(len(keys), -1, width)
    scores = torch.bmm(rows, keys.transpose(1, 2))
    if cap := options.get("softcap"):
        scores = (scores / cap).tanh() * cap
    attended = torch.bmm((scores + view.bias(heads // key.shape[1])).softmax(-1), values)
    return attended.reshape(batch, heads, -1, values.shape[-1]).transpose(1, 2), None
