"""A language model's own `forward`, as the method that ExecuTorch's runners call: tokens and a position to logits."""

from typing import Any

import torch
from torch import Tensor, nn

from xnnquant.capture.reference import SAME_DB
from xnnquant.errors import ModelError, summary
from xnnquant.graph.closeness import first_difference, powers, sqnr
from xnnquant.hub.loading import import_transformers, probe_tokens
from xnnquant.hub.text import history, kv_cache, recurrence, state

_CERTAIN = 1e4  # added to a logit
_MARGIN_DB = 40.0
_PIECES = (0, 4), (4, 7), (7, 8)  # of `probe_tokens`


class CachedModel(nn.Module):
    """Gives the logits of tokens [batch, count] that start at a position. Its first call sets the batch size.

    It has the model's submodules under their own names, which is how selectors know them.

    Args:
        chunk: The most tokens in one call.
        end_token: The answer to a call past the context. A runner that prefills in chunks checks no limit itself.
        goes_back: Whether a call may start before the end of the last one. That takes memory.
    """

    def __init__(
        self, model: Any, context: int, chunk: int, end_token: int | None = None, *, goes_back: bool = True
    ) -> None:
        super().__init__()
        for name, module in model.named_children():
            self.add_module(name, module)
        self._model, self.kv_cache = [model], nn.Module()
        self.context, self.chunk, self.end_token = context, chunk, end_token
        self.capacity = recurrence.capacity_for(model) if goes_back else history.FORWARD_ONLY
        self.eval()

    def forward(self, tokens: Tensor, position: Tensor) -> Tensor:
        return self.answer(tokens, position, input_ids=tokens)

    def answer(self, tokens: Tensor, position: Tensor, together: Tensor | None = None, **inputs: Any) -> Tensor:
        """The model gets `inputs` for these tokens. `together` is as in a `CacheStep`."""
        logits = self._logits(tokens, position, together, inputs)
        if self.end_token is None:
            return logits
        boost = (position + tokens.shape[1] > self.context).float() * _CERTAIN
        return logits + nn.functional.pad(boost.view(1, 1, 1), (self.end_token, logits.shape[-1] - self.end_token - 1))

    def _logits(self, tokens: Tensor, position: Tensor, together: Tensor | None, inputs: dict[str, Any]) -> Tensor:
        may_overrun = self.end_token is not None
        step = state.CacheStep(
            self.kv_cache, self.context, self.chunk, position, tokens.shape[1], together, self.capacity, may_overrun
        )
        # Without a mask, the model would search the positions for packed sequences.
        mask = position.new_ones(tokens.shape)
        options = {"attention_mask": mask, "position_ids": step.positions[None], "use_cache": False}
        with state.stepping(step), recurrence.CausalConvolutions():
            return self._model[0].forward(**inputs, return_dict=True, **options).logits


@torch.no_grad()
def own_logits(model: Any, input_ids: Tensor, **others: Any) -> Tensor:
    """From the model's own `forward`, with its own attention and no cache."""
    used = model.config.get_text_config()._attn_implementation
    model.set_attn_implementation("eager")  # the others leave out what they have no argument for
    try:
        return model(input_ids=input_ids, **others, use_cache=False, return_dict=True).logits
    finally:
        model.set_attn_implementation(used)


def use_state(model: Any) -> None:
    """Switch the model over, for `CachedModel`."""
    kv_cache.register(import_transformers())
    model.set_attn_implementation(kv_cache.IMPLEMENTATION)
    kv_cache.pass_positions(model)
    recurrence.replace_delta_rules(model)


@torch.no_grad()
def require_same_in_pieces(model: Any, expected: Tensor) -> None:
    """Refuse a model unless `probe_tokens` in one call, and then afresh in pieces, give what it gave itself."""
    tokens, name = probe_tokens(model), type(model).__name__
    cached = CachedModel(model, tokens.shape[1], tokens.shape[1])
    advice = "quantize_submodules can take it with a cache of your own."
    try:
        whole = cached(tokens, torch.tensor([0]))
        pieces = [cached(tokens[:, start:end], torch.tensor([start])) for start, end in _PIECES]
    except Exception as error:
        raise ModelError(f"{name} does not run with a cache of keys and values. {advice} {summary(error)}") from error
    if not list(cached.kv_cache.buffers()):
        raise ModelError(f"{name} has no attention that transformers lets a caller replace. {advice}")
    # State that is lost may matter little in a few tokens. So pieces get only a margin beyond float32's own error.
    least = max(SAME_DB, sqnr(*powers(expected, whole).tolist()) - _MARGIN_DB)
    if first_difference([expected], [torch.cat(pieces, 1)], least):
        raise ModelError(
            f"{name} gives other results with a cache of keys and values: it looks ahead, attends in a way of its "
            f"own, or has a recurrence other than short convolutions and the gated delta rule. {advice}"
        )
