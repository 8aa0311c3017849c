"""The user's own `evaluate`, as `quantize`, `tune` and `verify` call it: on a module that stands for a program."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from xnnquant import progress
from xnnquant.capture.exporting import FORWARD
from xnnquant.capture.reference import Reference
from xnnquant.capture.samples import run_in_batches
from xnnquant.capture.signature import Flat, Signature
from xnnquant.errors import ConfigError
from xnnquant.graph.attributes import runnable_copy, state_paths
from xnnquant.graph.torch_private import pytree
from xnnquant.graph.tracing import same_random_numbers

Evaluate = Callable[[nn.Module], float]
Run = Callable[[Flat], list[Any]]  # its mutable buffers carry over from call to call, as the model's do


@dataclass(frozen=True)
class ScoreReport:
    """What `evaluate` returned for the `program` on the runtime, None if not finite, and for the `float_model`."""

    program: float | None
    float_model: float

    def __str__(self) -> str:
        figure = "no finite score" if self.program is None else f"{self.program:.5g}"
        return f"evaluate: {figure} for the program, and {self.float_model:.5g} for the float model"


def check_evaluate(evaluate: object) -> None:
    if evaluate is not None and not callable(evaluate):
        raise ConfigError(f"evaluate={evaluate!r} must be a function that takes a model and returns a score.")


class Evaluation:
    """Scores the caller's model at once, so that a faulty `evaluate` fails before any long work."""

    def __init__(
        self, evaluate: Evaluate, signature: Signature, reference: Reference, exported: GraphModule | None = None
    ) -> None:
        """An export with state stands in for the model, since `evaluate` may call that too and move its state on."""

        @torch.inference_mode()
        def model(flat: Flat) -> list[Any]:
            return reference.call(FORWARD, *signature.unflatten(flat))

        self._evaluate, self._signature = evaluate, signature
        run = simulation(exported, signature) if exported and state_paths(exported) else model
        with progress.stage("Evaluating the model"), reference.borrowed():
            self.of_the_model = self.score(run)
        _require_finite(self.of_the_model)

    def score(self, run: Run) -> float:
        return _score(self._evaluate, StandIn(self._signature, run))

    def report(self, run: Run) -> ScoreReport:
        with progress.stage("Evaluating the program"):
            score = self.score(run)
        return ScoreReport(score if math.isfinite(score) else None, self.of_the_model)


class WholeEvaluation:
    """The same for a whole model whose parts are quantized. `evaluate` gets copies of the model itself."""

    def __init__(self, evaluate: Evaluate, in_float: nn.Module) -> None:
        self._evaluate = evaluate
        with progress.stage("Evaluating the model"), torch.no_grad():
            self._of_the_model = _score(evaluate, in_float)
        _require_finite(self._of_the_model)

    def report(self, quantized: nn.Module) -> ScoreReport:
        with progress.stage("Evaluating the program"), torch.no_grad():
            score = _score(self._evaluate, quantized)
        return ScoreReport(score if math.isfinite(score) else None, self._of_the_model)


def _score(evaluate: Evaluate, candidate: nn.Module) -> float:
    """Minus infinity stands for all that is not finite."""
    with same_random_numbers():  # a loader that shuffles gives each candidate the same samples
        score = evaluate(candidate)
    try:
        return float(score) if math.isfinite(score) else -math.inf
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(f"evaluate must return one number, and it returned {score!r}.") from error


def _require_finite(of_the_model: float) -> None:
    if of_the_model == -math.inf:
        raise ConfigError("evaluate gave NaN or an infinity for the float model. It must return a finite score.")


def simulation(graph: GraphModule, signature: Signature) -> Run:
    runnable = runnable_copy(graph)
    return lambda flat: pytree.tree_leaves(signature.call(runnable, flat))


class StandIn(nn.Module):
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
