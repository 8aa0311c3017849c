"""The figures of a language model's report, measured on the runtime."""

import statistics
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from xnnquant.capture.exporting import Captured
from xnnquant.graph import attributes
from xnnquant.language.generation import Generator
from xnnquant.language.graphs import inputs_at
from xnnquant.report.language import LanguageReport

_PREFILLED, _PREFILLS = 128, 3


def score(generator: Generator, in_float: Captured, windows: Sequence[Tensor], size: int) -> LanguageReport:
    """The program gives one token's logits for each call, so this also times decoding."""
    rows, decoding = [], []
    for tokens in windows:
        wanted = in_float.signature.call(attributes.runnable_copy(in_float.graph), inputs_at(tokens))[0]
        for position, following in enumerate(tokens[1:]):
            start = time.perf_counter()
            logits = generator.logits(tokens[position : position + 1], position)
            decoding.append(time.perf_counter() - start)
            exact, got = wanted[position].log_softmax(-1), logits.log_softmax(-1)
            kl = (exact.exp() * (exact - got)).nansum()
            rows.append(torch.stack([kl, exact.argmax() == got.argmax(), -got[following], -exact[following]]))
    kl, agreement, loss, float_loss = torch.stack(rows).double().mean(0)
    prompt, prefill = windows[0].repeat(_PREFILLED)[: min(_PREFILLED, generator.context)], []
    for _ in range(_PREFILLS):
        start = time.perf_counter()
        generator.logits(prompt, 0)
        prefill.append(time.perf_counter() - start)
    cache = sum(tensor.nbytes for tensor in attributes.state_of(in_float.graph).values())
    figures = max(float(kl), 0.0), float(agreement), float(loss.exp()), float(float_loss.exp()), len(rows)
    speeds = len(prompt) / statistics.median(prefill), 1 / statistics.median(decoding)
    return LanguageReport(*figures, size, cache, generator.context, *speeds)
