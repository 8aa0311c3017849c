"""Text to calibrate and score on, as windows of tokens: the user's, or what the float model writes itself."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from xnnquant import progress
from xnnquant.errors import CalibrationError, ConfigError
from xnnquant.tasks.chat import encode_prompt
from xnnquant.tasks.kv_cache import CachedModel

_MOST_CHARACTERS = 4 << 20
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


def read_texts(calibration: object) -> list[str]:
    """A path names a text file, and so does a string without spaces."""
    is_path = isinstance(calibration, os.PathLike) or (
        isinstance(calibration, str) and (os.path.isfile(calibration) or len(calibration.split()) == 1)
    )
    if is_path:
        return [_read_file(Path(calibration))]  # type: ignore[arg-type]
    texts, size = [], 0
    for text in (
        calibration if isinstance(calibration, Iterable) and not isinstance(calibration, str) else [calibration]
    ):
        if not isinstance(text, str):
            raise CalibrationError(
                f"Calibration text must be strings or a file, and this holds a {type(text).__name__}."
            )
        texts.append(text[:_MOST_CHARACTERS])
        if (size := size + len(text) + 1) > _MOST_CHARACTERS:
            break
    return texts


def _read_file(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS)
    except OSError as error:
        raise CalibrationError(f"Cannot read the calibration text {path}: {error.strerror}.") from error
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise CalibrationError(f"{path} is not UTF-8 text. Save the calibration text as UTF-8.")
    return text


def cut_into_windows(texts: list[str], tokenizer: Any, model: Any, *, count: int, length: int) -> list[Tensor]:
    """Spread evenly over the text. Each starts as a prompt would, with the tokenizer's first token if it has one."""
    texts = [text for text in texts if text.strip()]
    pieces = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
    tokens = _checked([token for piece in pieces for token in piece], model)
    if len(tokens) < _FEWEST_WINDOWS * _SHORTEST_WINDOW:
        raise CalibrationError(
            f"The calibration text has {len(tokens)} tokens. Pass some pages of it, or none, to let the model write."
        )
    first = tokenizer("a")["input_ids"][:1]
    start = torch.tensor(first if first[0] in tokenizer.all_special_ids and first[0] != tokenizer.unk_token_id else [])
    size = min(length - len(start), len(tokens) // _FEWEST_WINDOWS)
    windows = tokens[: len(tokens) // size * size].view(-1, size)
    chosen = torch.linspace(0, len(windows) - 1, min(count, len(windows))).round().long()
    return [torch.cat([start.long(), window]) for window in windows[chosen]]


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
            prompt = encode_prompt(tokenizer, _REQUESTS[index // 4 % len(_REQUESTS)])
        else:
            prompt = tokenizer(_OPENINGS[place % len(_OPENINGS)])["input_ids"]
        given = _checked(prompt or [0], model)[: length // 2]
        row[: len(given)] = given
    cached = CachedModel(model, length)
    with progress.stage("Writing calibration text", length - 1) as bar:
        for position in range(1, length):
            chances = cached(tokens[:, position - 1 : position], torch.tensor([position - 1]))[:, -1].softmax(-1)
            draws = torch.rand(count, 1, generator=generator)
            drawn = torch.searchsorted(chances.cumsum(-1), draws)[:, 0].clamp(max=chances.shape[1] - 1)
            tokens[:, position] = tokens[:, position].where(tokens[:, position] >= 0, drawn)
            bar.update()
    return list(tokens)
