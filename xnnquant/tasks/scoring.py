"""A language model's figures on held-out text, against the model as it was loaded."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant import progress
from xnnquant.backend.targets import HOST, Call
from xnnquant.calibration import runner
from xnnquant.calibration.dataset import Sample
from xnnquant.calibration.sensitivity import answers
from xnnquant.calibration.simulation import rounding_of
from xnnquant.capture.exporting import FORWARD
from xnnquant.graph import scratch
from xnnquant.graph.closeness import divergences
from xnnquant.report.language import LanguageReport
from xnnquant.tasks.cached import own_logits
from xnnquant.tasks.generation import Stepper
from xnnquant.tasks.graphs import inputs_at
from xnnquant.tasks.memory import give_back_memory

_PREFILLED, _PREFILLS = 128, 3


class Scorer:
    def __init__(self, model: Any, windows: Sequence[Tensor]) -> None:
        self._windows = list(windows)
        # Of the token after each but the last. 16 bits keep KL to 1e-5.
        self._log_probabilities = [
            scratch.stored(own_logits(model, each[None])[0, :-1].log_softmax(-1).half()) for each in windows
        ]
        self._last: tuple[bytes, LanguageReport] | None = None

    @torch.no_grad()
    def simulated_kl(self, observed: GraphModule, device: torch.device) -> float:
        """Of a graph that gives the logits of every token."""
        (output,), wanted, found = answers(observed), iter(self._log_probabilities), list[Tensor]()

        def compare(node: Node, logits: Any) -> None:
            if node is output:
                found.append(divergences(next(wanted).to(device), logits[0, :-1]))

        samples = [Sample(FORWARD, inputs_at(each)) for each in self._windows]
        with progress.stage("Measuring the KL"):
            runner.Runner(observed, samples, rounding_of, device).run_up_to(None, compare)
        return float(torch.cat(found).double().mean())

    def on_the_runtime(self, program: bytes) -> LanguageReport:
        """The memory is not filled in."""
        if not self._last or self._last[0] is not program:
            give_back_memory()
            self._last = program, self._score(program)
            give_back_memory()
        return self._last[1]

    def _score(self, program: bytes) -> LanguageReport:
        """The program gives one token's logits for each call, so this also times decoding."""
        stepper, rows, decoding = Stepper(program), [], []
        with progress.stage("Scoring", sum(map(len, self._log_probabilities))) as bar:
            for tokens, wanted in zip(self._windows, self._log_probabilities, strict=True):
                for position, following in enumerate(tokens[1:]):
                    start = time.perf_counter()
                    logits = stepper.logits(tokens[position : position + 1], position)
                    decoding.append(time.perf_counter() - start)
                    exact = wanted[position].float()
                    losses = -logits.log_softmax(-1)[following], -exact[following]
                    rows.append(
                        torch.stack([divergences(exact, logits)[0], exact[logits.argmax()] == exact.max(), *losses])
                    )
                    bar.update()
        kl, agreement, loss, float_loss = torch.stack(rows).double().mean(0)
        prompt, prefill = self._windows[0].repeat(_PREFILLED)[: min(_PREFILLED, stepper.context)], []
        for _ in range(_PREFILLS):
            start = time.perf_counter()
            stepper.logits(prompt, 0)
            prefill.append(time.perf_counter() - start)
        figures = max(float(kl), 0.0), float(agreement), float(loss.exp()), float(float_loss.exp()), len(rows)
        speeds = len(prompt) / statistics.median(prefill), 1 / statistics.median(decoding)
        return LanguageReport(*figures, len(program), 0, stepper.context, *speeds, None)


def peak_bytes(program: bytes, chunk: int, figures: LanguageReport) -> int | None:
    """A whole chunk at the end of the context is the largest call."""
    largest = Call(FORWARD, inputs_at(torch.zeros(chunk, dtype=torch.int64), figures.context - chunk))
    return HOST.peak_bytes(program, [largest], chunk / figures.prefill_speed)
