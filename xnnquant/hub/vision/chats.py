"""Chats about pictures, in which the float model writes the answers."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xnnquant import progress
from xnnquant.capture.exporting import FORWARD
from xnnquant.engine.calibration.dataset import Sample
from xnnquant.errors import ConfigError
from xnnquant.hub.text import chat, writing
from xnnquant.hub.text.cached import own_logits
from xnnquant.hub.text.graphs import LONGEST_CHUNK, Limits
from xnnquant.hub.vision.decoder import Inputs, JoinedModel
from xnnquant.hub.vision.processor import OneTile, for_each_token

_AFTER_A_PROMPT, _LEAST_ANSWER = 120, 8  # tokens


class Chat(NamedTuple):
    picture: Tensor
    features: Tensor  # the model's own embeddings of it
    question: str
    tokens: Tensor
    is_answer: Tensor  # for each token, whether the model wrote the next

    @property
    def prompt_length(self) -> int:
        return int(self.is_answer.int().argmax()) + 1

    def inputs(self, picture_token: int) -> Inputs:
        return Inputs.of(self.tokens, picture_token, self.features, self.is_answer)

    def sample(self, picture_token: int) -> Sample:
        return Sample(FORWARD, list(self.inputs(picture_token)))


def limits_for(tile: OneTile, context: int, end_tokens: list[int]) -> Limits:
    """The runner does not prefill in chunks, so one call must hold a picture. Nor does it check the context first."""
    if context < (least := len(_prompt(tile, "")) + 2 * _LEAST_ANSWER):
        raise ConfigError(
            f"A context of {context} leaves no room for an answer, since a picture takes {tile.layout.count} tokens. "
            f"Ask for at least {least}."
        )
    return Limits(context, min(max(LONGEST_CHUNK, least + _AFTER_A_PROMPT), context), next(iter(end_tokens), None))


def _prompt(tile: OneTile, question: str) -> list[int]:
    rendered = tile.layout.asking(tile.tokenizer, question, **chat.on_the_same_day(tile.tokenizer))
    return tile.layout.encode(tile.tokenizer, rendered)


def opened(tile: OneTile, picture: Tensor, features: Tensor, question: str, longest: int) -> Chat:
    """With its first prompt alone, which is cut if it leaves no room for an answer."""
    while len(tokens := _prompt(tile, question)) > longest - _LEAST_ANSWER and question:
        question = question[: len(question) * 3 // 4]
    return Chat(picture, features, question, torch.tensor(tokens), torch.zeros(len(tokens), dtype=torch.bool))


@torch.no_grad()
def continued(
    model: Any,
    tile: OneTile,
    chats: Sequence[Chat],
    questions: Sequence[str],
    *,
    longest: int,
    looks_ahead: bool,
    device: torch.device,
) -> list[Chat]:
    """Sampled at temperature 1, with a fixed seed. When an answer ends, the next of the `questions` follows."""
    length = min(max(len(each.tokens) for each in chats) + _AFTER_A_PROMPT, longest)
    later = (chat.encode(tile.tokenizer, chat.prompt_formats(tile.tokenizer, each)[1]) for each in questions[:64])
    next_turns = itertools.cycle(later)
    end_tokens = chat.end_tokens(model, tile.tokenizer)

    def in_place_of(token: int) -> list[int]:
        turn = next(next_turns) if token in end_tokens else []
        return turn or [token]

    tokens = writing.with_blanks([each.tokens for each in chats], length)
    draws = writing.draws_for(tokens)
    writer = writing.in_bfloat16(model, device)
    at_once = math.ceil(len(chats) / writing.batches_for(model, len(chats), length))
    batches = _batches(chats, tile.layout.token, at_once)
    written = list(chats)
    with progress.stage("Writing answers", sum(length - start for start, _ in batches)) as bar:
        for start, places in batches:
            joined = JoinedModel(writer, Limits(length, start, None), looks_ahead, goes_back=False, logits_to_keep=1)
            openings = [chats[place].inputs(tile.layout.token).cut(0, start) for place in places]
            rows = tokens[places]
            logits_at = functools.partial(_logits_at, joined, openings, rows, tile.layout.token, device)
            is_chosen = writing.fill_blanks(rows, draws[places], start, logits_at, bar.update, in_place_of)
            for place, row, flags in zip(places, rows, is_chosen, strict=True):
                written[place] = chats[place]._replace(tokens=row, is_answer=flags.roll(-1))
    return written


def _batches(chats: Sequence[Chat], picture_token: int, at_once: int) -> list[tuple[int, list[int]]]:
    """The places of chats whose pictures end at the same position, each batch after that position."""
    ends = [int((each.tokens == picture_token).nonzero().max()) + 1 for each in chats]
    batches = []
    for end in dict.fromkeys(ends):
        places = [place for place, each in enumerate(ends) if each == end]
        batches += [(end, places[first : first + at_once]) for first in range(0, len(places), at_once)]
    return batches


def _logits_at(
    joined: JoinedModel,
    openings: Sequence[Inputs],
    rows: Tensor,
    picture_token: int,
    device: torch.device,
    position: int,
) -> Tensor:
    """The first call takes the openings, with their pictures, and each later one a token. None may write a picture."""
    inputs = openings
    start = 0
    if position > openings[0].tokens.shape[1]:
        start = position - 1
        inputs = [Inputs.of_text(row[start:position], openings[0].embeddings.shape[-1]) for row in rows]
    tokens, _, embeddings, is_picture, _ = (torch.cat(each).to(device) for each in zip(*inputs, strict=True))
    logits = joined(tokens, tokens.new_tensor([start]), embeddings, is_picture, embeddings.new_ones(1))[:, -1]
    logits[:, picture_token : picture_token + 1] = -torch.inf
    return logits


def own_inputs(tile: OneTile, whole: Chat) -> dict[str, Any]:
    """What the processor makes of the picture and the first prompt, followed by the rest of the chat as text."""
    given = tile.inputs(whole.picture, whole.question)
    places = torch.arange(len(whole.tokens)).clamp(max=given["input_ids"].shape[1] - 1)
    longer = {name: item[:, places] for name, item in for_each_token(given).items()}
    return given | longer | {"input_ids": whole.tokens[None]}


def logits_of(model: Any, tile: OneTile, whole: Chat) -> Tensor:
    """[tokens, vocabulary], from the model's own `forward` on the picture itself."""
    return own_logits(model, **own_inputs(tile, whole))[0]
