"""Text to calibrate and score on, as windows of tokens: the user's, or what the float model writes itself."""

from typing import Any

import torch
from torch import Tensor

from xnnquant import progress
from xnnquant.errors import CalibrationError, ConfigError
from xnnquant.tasks import chat
from xnnquant.tasks.cached import CachedModel
from xnnquant.tasks.text_files import Document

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


def cut_into_windows(documents: list[Document], tokenizer: Any, model: Any, *, count: int, length: int) -> list[Tensor]:
    """Spread evenly over the text. Each starts as a prompt would, with the tokenizer's first token if it has one."""
    texts = [text for text in (_as_text(tokenizer, document) for document in documents) if text.strip()]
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


@torch.no_grad()
def write_windows(model: Any, tokenizer: Any, *, count: int, length: int) -> list[Tensor]:
    """Sampled at temperature 1, with a fixed seed, from openings of prose and code and from requests in a chat."""
    generator, tokens = torch.Generator().manual_seed(0), torch.full([count, length], -1)
    for index, row in enumerate(tokens):
        is_chat, place = index % 4 == 3, index - index // 4
        if is_chat:
            prompt = chat.encode_prompt(
                tokenizer, _REQUESTS[index // 4 % len(_REQUESTS)], **chat.on_the_same_day(tokenizer)
            )
        else:
            prompt = chat.first_tokens(tokenizer) + chat.encode(tokenizer, _OPENINGS[place % len(_OPENINGS)])
        given = _checked(prompt or [0], model)[: length // 2]
        row[: len(given)] = given
    cached = CachedModel(model, length, chunk=1)
    with progress.stage("Writing calibration text", length - 1) as bar:
        for position in range(1, length):
            chances = cached(tokens[:, position - 1 : position], torch.tensor([position - 1]))[:, -1].softmax(-1)
            draws = torch.rand(count, 1, generator=generator)
            drawn = torch.searchsorted(chances.cumsum(-1), draws)[:, 0].clamp(max=chances.shape[1] - 1)
            tokens[:, position] = tokens[:, position].where(tokens[:, position] >= 0, drawn)
            bar.update()
    return list(tokens)
