"""The figures of a language model's report, measured on the runtime."""

import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xnnquant.backend.targets import HOST, Call
from xnnquant.capture.exporting import FORWARD
from xnnquant.report.language import LanguageReport
from xnnquant.tasks.cached import own_logits
from xnnquant.tasks.generation import Generator
from xnnquant.tasks.graphs import inputs_at

_PREFILLED, _PREFILLS = 128, 3


class ScoredText(NamedTuple):
    tokens: Tensor
    log_probabilities: Tensor  # of the token after each, from the model's own forward. 16 bits keep KL to 1e-5.


def with_answers(model: Any, windows: Sequence[Tensor]) -> list[ScoredText]:
    return [ScoredText(each, own_logits(model, each[None])[0].log_softmax(-1).half()) for each in windows]


def score(generator: Generator, texts: Sequence[ScoredText], program: bytes, cache: int) -> LanguageReport:
    """The program gives one token's logits for each call, so this also times decoding."""
    rows, decoding = [], []
    for tokens, wanted in texts:
        for position, following in enumerate(tokens[1:]):
            start = time.perf_counter()
            logits = generator.logits(tokens[position : position + 1], position)
            decoding.append(time.perf_counter() - start)
            exact, got = wanted[position].float().log_softmax(-1), logits.log_softmax(-1)
            kl = (exact.exp() * (exact - got)).nansum()
            rows.append(torch.stack([kl, exact.argmax() == got.argmax(), -got[following], -exact[following]]))
    kl, agreement, loss, float_loss = torch.stack(rows).double().mean(0)
    prompt, prefill = texts[0].tokens.repeat(_PREFILLED)[: min(_PREFILLED, generator.context)], []
    for _ in range(_PREFILLS):
        start = time.perf_counter()
        generator.logits(prompt, 0)
        prefill.append(time.perf_counter() - start)
    figures = max(float(kl), 0.0), float(agreement), float(loss.exp()), float(float_loss.exp()), len(rows)
    speeds = len(prompt) / statistics.median(prefill), 1 / statistics.median(decoding)
    # A whole chunk at the end of the context is the largest call.
    largest = Call(
        FORWARD, inputs_at(torch.zeros(generator.chunk, dtype=torch.int64), generator.context - generator.chunk)
    )
    peak = HOST.peak_bytes(program, [largest], generator.chunk / speeds[0])
    return LanguageReport(*figures, len(program), cache, generator.context, *speeds, peak)
