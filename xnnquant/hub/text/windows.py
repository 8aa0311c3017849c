"""Text to calibrate and score on, as windows of tokens: the user's, or what the float model writes itself."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from xnnquant import progress
from xnnquant.engine.calibration.dataset import CPU
from xnnquant.errors import CalibrationError, ConfigError
from xnnquant.hub.text import chat, writing
from xnnquant.hub.text.cached import CachedModel
from xnnquant.hub.text.text_files import Document

_FEWEST_WINDOWS, _SHORTEST_WINDOW = 3, 2
_OPENINGS = (
    "The history of the city begins in",
    "import os\nimport sys\n\n\ndef",
    "In 1987, the band released",
    "Photosynthesis is",
    'class Parser:\n    """',
    "She opened the letter and",
    "The government announced on Tuesday that",
    "#include <stdio.h>\n\n",
    "The species is found in",
    "# Installation\n\n",
    "Theorem 2. Let $f$ be",
    "from typing import",
    "He was born on 12 March",
    "function update(state, action) {\n",
    "The team finished the season with",
    "To make the sauce,",
    "    def __init__(self,",
    "The film received",
    "Patients in the study were",
    "La ville est connue pour",
    '{\n  "name":',
    "During the war, the ship",
    "# Copyright",
    "I have been trying to",
)
_REQUESTS = (
    "Explain how vaccines work.",
    "Write a Python function that merges two sorted lists.",
    "Tell me a short story about a lighthouse.",
    "A train travels 180 km in 2.5 hours. What is its speed? Show your steps.",
    "Give me five tips for a job interview.",
    "Summarize the causes of the French Revolution.",
    "Write an email to move a meeting to Friday.",
    "What is the difference between a process and a thread?",
)
# No window that shapes the program starts with one of these.
_HELD_OUT_OPENINGS = (
    "The river rises in the hills north of",
    "def load_settings(path):\n",
    "Her second novel was published",
    "Researchers have long known that",
    "When the train finally stopped,",
)
_HELD_OUT_REQUESTS = ("How do I keep bread fresh for longer?",)


def cut_into_windows(documents: list[Document], tokenizer: Any, model: Any, *, count: int, length: int) -> list[Tensor]:
    """Spread evenly over the text. Each starts as a prompt would, with the tokenizer's first token if it has one."""
    texts = [
        text.encode(errors="replace").decode()
        for text in (_as_text(tokenizer, document) for document in documents)
        if text.strip()
    ]
    pieces = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
    tokens = _checked([token for piece in pieces for token in piece], model)
    if len(tokens) < _FEWEST_WINDOWS * _SHORTEST_WINDOW:
        raise CalibrationError(
            f"The calibration text has {len(tokens)} tokens. Pass some pages of it, or none, to let the model write."
        )
    start = torch.tensor(chat.first_tokens(tokenizer))
    size = min(length - len(start), len(tokens) // _FEWEST_WINDOWS)
    windows = tokens[: len(tokens) // size * size].view(-1, size)
    chosen = torch.linspace(0, len(windows) - 1, min(count, len(windows))).round().long()
    return [torch.cat([start.long(), window]) for window in windows[chosen]]


def _as_text(tokenizer: Any, document: Document) -> str:
    if isinstance(document, str):
        return document
    if tokenizer.chat_template:
        return chat.render(tokenizer, document, **chat.on_the_same_day(tokenizer))
    return "".join(f"{message['content']}\n\n" for message in document)


def _checked(tokens: list[int], model: Any) -> Tensor:
    if max(tokens, default=0) >= (known := model.get_input_embeddings().num_embeddings):
        raise ConfigError(
            f"The tokenizer gives the token {max(tokens)}, and the model knows {known}. Pass this model's tokenizer."
        )
    return torch.tensor(tokens, dtype=torch.int64)


def _prompts(tokenizer: Any, count: int, openings: Sequence[str], requests: Sequence[str]) -> Iterator[list[int]]:
    """Every fourth is a request in a chat."""
    for index in range(count):
        if index % 4 == 3:
            request = requests[index // 4 % len(requests)]
            yield chat.encode_prompt(tokenizer, request, **chat.on_the_same_day(tokenizer))
        else:
            opening = openings[(index - index // 4) % len(openings)]
            yield chat.first_tokens(tokenizer) + chat.encode(tokenizer, opening)


@torch.no_grad()
def write_windows(
    model: Any, tokenizer: Any, *, count: int, length: int, held_out: int = 0, device: torch.device = CPU
) -> list[Tensor]:
    """Sampled at temperature 1, with a fixed seed, from openings of prose and code and from requests in a chat.

    After `count` windows come `held_out` more, on other subjects.
    """
    prompts = [
        *_prompts(tokenizer, count, _OPENINGS, _REQUESTS),
        *_prompts(tokenizer, held_out, _HELD_OUT_OPENINGS, _HELD_OUT_REQUESTS),
    ]
    tokens = writing.with_blanks([_checked(prompt or [0], model)[: length // 2] for prompt in prompts], length)
    draws = writing.draws_for(tokens)
    writer = writing.in_bfloat16(model, device)
    batches = writing.batches_for(model, len(tokens), length)
    with progress.stage("Writing calibration text", batches * (length - 1)) as bar:
        for batch, own_draws in zip(tokens.tensor_split(batches), draws.tensor_split(batches), strict=True):
            cached = CachedModel(writer, length, chunk=1, goes_back=False)
            logits_at = functools.partial(_logits_at, cached, batch, device)
            writing.fill_blanks(batch, own_draws, 1, logits_at, bar.update)
    return list(tokens)


def _logits_at(cached: CachedModel, tokens: Tensor, device: torch.device, position: int) -> Tensor:
    last = tokens[:, position - 1 : position].to(device)
    return cached(last, last.new_tensor([position - 1]))[:, -1]
