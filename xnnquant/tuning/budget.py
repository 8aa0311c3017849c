"""The accuracy budget that `tune` holds each candidate to."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from xnnquant.capture.exporting import FORWARD, Captured
from xnnquant.capture.reference import copied
from xnnquant.capture.samples import run_in_batches
from xnnquant.capture.signature import Flat, Signature
from xnnquant.errors import ConfigError
from xnnquant.graph.attributes import runnable_copy
from xnnquant.graph.closeness import is_inexact
from xnnquant.graph.torch_private import pytree
from xnnquant.program.accuracy import measure
from xnnquant.program.truth import Truth
from xnnquant.report.outputs import output_reports

Run = Callable[[Flat], list[Any]]  # its mutable buffers carry over from call to call, as the model's do


def simulation(graph: GraphModule, signature: Signature) -> Run:
    runnable = runnable_copy(graph)
    return lambda flat: pytree.tree_leaves(signature.call(runnable, flat))


class _Candidate(nn.Module):
    """What `evaluate` is given: it takes the model's arguments, at any batch size."""

    def __init__(self, signature: Signature, run: Run) -> None:
        super().__init__()
        self._signature, self._run = signature, run
        self.on_cpu = nn.Parameter(torch.empty(0), requires_grad=False)  # callers look for the device here
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        signature = self._signature
        outputs = run_in_batches(
            signature, signature.flatten(args, kwargs), lambda flat: self._run(signature.check(flat))
        )
        return pytree.tree_unflatten(outputs, signature.out_spec)


class Budget:
    def __init__(self, captured: Captured, truth: Truth, min_sqnr: Any, evaluate: Any, max_drop: Any) -> None:
        self.signature, self.min_sqnr, self.evaluate, self.max_drop = captured.signature, min_sqnr, evaluate, max_drop
        self.truth, outputs = truth, [each for each in truth.scored.outputs[0] if isinstance(each, Tensor)]
        if min_sqnr is not None and not any(map(is_inexact, outputs)):
            raise ConfigError("min_sqnr needs a float output, and the model has none. Pass evaluate and max_drop.")
        self.baseline = self._score(simulation(captured.graph, self.signature)) if evaluate else 0.0
        if self.baseline == -math.inf:
            raise ConfigError("evaluate gave NaN or an infinity for the float model. It must return a finite score.")

    def _score(self, run: Run) -> float:
        score = self.evaluate(_Candidate(self.signature, run))
        try:
            return float(score) if math.isfinite(score) else -math.inf
        except (TypeError, ValueError, RuntimeError) as error:
            raise ConfigError(f"evaluate must return one number, and it returned {score!r}.") from error

    def judge(self, start: Callable[[], Run]) -> tuple[float, str]:
        """By how much the budget is met, or missed if negative, and the same in words."""
        found = []
        if self.min_sqnr is not None:
            run, scored = start(), self.truth.scored
            errors = measure(
                {FORWARD: self.signature.output_names}, scored, [copied(run(each)) for _, each in scored.calls]
            )
            sqnr = min((each.sqnr for each in output_reports(errors, self.truth) if each.sqnr is not None), default=0)
            samples = f"on the {self.truth.basis} samples"
            found.append((sqnr - self.min_sqnr, f"{sqnr:.1f} dB {samples}, for a budget of {self.min_sqnr:g} dB"))
        if self.evaluate:
            drop = self.baseline - self._score(start())
            found.append((self.max_drop - drop + 1e-9, f"a drop of {drop:.4g}, for a budget of {self.max_drop:g}"))
        return min((margin for margin, _ in found), default=0), " and ".join(text for _, text in found)
