"""`tune`: the smallest or fastest program within an accuracy budget."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn
from tqdm.auto import tqdm

from xnnquant.api.results import QuantizedModel
from xnnquant.capture import samples as data
from xnnquant.capture.exporting import Captured, Model, capture
from xnnquant.capture.signature import Flat
from xnnquant.config.recovery import Recovery
from xnnquant.errors import CalibrationError, ConfigError, quietly, warn
from xnnquant.ptq.finishing import checked_options
from xnnquant.ptq.prepared import PreparedModel, calibrated
from xnnquant.quantizer import XNNPACKQuantizer, review_selectors, select, snapshot
from xnnquant.recovery.weights import RoundingCache
from xnnquant.tuning import tradeoffs as ladder
from xnnquant.tuning.budget import Budget, simulation
from xnnquant.tuning.tradeoffs import Config, Option

MOST_SAMPLES = 128
_SCORED_SAMPLES = 16
MISSED = "could not meet the budget"


def tune(
    model: Model,
    example_inputs: Any,
    calibration: Iterable[Any],
    *,
    min_sqnr: float | None = None,
    evaluate: Callable[[nn.Module], float] | None = None,
    max_drop: float | None = None,
    objective: Literal["size", "speed"] = "size",
    max_trials: int = 8,
    quantizer: XNNPACKQuantizer | None = None,
    dynamic_shapes: Any = None,
    recovery: Recovery | None = None,
) -> QuantizedModel:
    """Choose each layer's precision among 4-bit, static int8, dynamic int8 and float.

    If no trial meets the budget, this warns and returns the most accurate one.

    Args:
        min_sqnr: The least SQNR of any output against float, in dB, on calibration samples.
        evaluate: Scores a module that is called like the model. Higher is better.
        max_drop: How far that score may fall below the float model's.
        objective: "size" for the smallest program, or "speed" for the fastest on this machine.
        max_trials: How many candidates may be quantized and scored.
        quantizer: Selectors that the search must keep. It decides all other layers, whatever the global config.

    The other arguments are those of `quantize`.
    """
    _check_arguments(calibration, min_sqnr, evaluate, max_drop, objective, max_trials)
    quantizer, recovery = checked_options(quantizer, recovery)
    quantizer.global_config, quantizer._is_automatic = None, True
    captured = capture(model, example_inputs, dynamic_shapes)
    stream = data.read_samples(calibration, captured.signature, data.additive_masks(captured.graph))
    samples, _ = data.keep_some(stream, MOST_SAMPLES)
    budget = Budget(captured, samples[-_SCORED_SAMPLES:], min_sqnr, evaluate, max_drop)
    search = _Search(captured, quantizer, recovery, samples, budget)
    options = search.options()
    with tqdm(desc="Tuning", total=max_trials, unit="trial", leave=False, delay=1) as progress:
        best = search.run(search.timed(options) if objective == "speed" else options, max_trials, progress)
    if best.margin < 0:
        warn(best.note)
    best.result._evidence.notes.append(best.note)
    return best.result


def _check_arguments(
    calibration: object, min_sqnr: Any, evaluate: object, max_drop: Any, objective: str, max_trials: object
) -> None:
    if calibration is None:
        raise CalibrationError("tune needs calibration data to rank the layers. Pass a few dozen real samples.")
    if (evaluate is None) != (max_drop is None) or (min_sqnr is None and evaluate is None):
        raise ConfigError("tune needs a budget: pass min_sqnr, or both evaluate and max_drop.")
    if evaluate is not None and not callable(evaluate):
        raise ConfigError(f"evaluate={evaluate!r} must be a function that takes a model and returns a score.")
    for name, limit in (("min_sqnr", min_sqnr), ("max_drop", max_drop)):
        if limit is not None and not (isinstance(limit, int | float) and math.isfinite(limit) and limit >= 0):
            raise ConfigError(f"{name}={limit!r} must be a number that is not negative.")
    if objective not in ("size", "speed"):
        raise ConfigError(f"objective={objective!r} is unknown. Use 'size' or 'speed'.")
    if not isinstance(max_trials, int) or max_trials < 1:
        raise ConfigError(f"max_trials={max_trials!r} must be a positive whole number.")


@dataclass
class _Trial:
    result: QuantizedModel
    margin: float
    note: str = ""


@dataclass
class _Search:
    captured: Captured
    quantizer: XNNPACKQuantizer
    recovery: Recovery
    samples: list[Flat]
    budget: Budget
    cache: RoundingCache = dataclasses.field(default_factory=dict)
    selectors: dict[str, str] = dataclasses.field(default_factory=dict)  # for a layer whose name would select more

    def options(self) -> dict[str, list[Option]]:
        """Ranked on the graph after equalization and smoothing, which change what is sensitive."""
        part = self.captured.copy()
        review_selectors([select(self.quantizer, part.graph, trainable=False)], must_match=True)
        prepared = PreparedModel(part, self.quantizer, self.recovery, self.samples[: data.MOST_KEPT_SAMPLES])
        self.selectors = ladder.selectors_for_parents(prepared._float.graph)
        return ladder.measure_options(prepared._float.graph, self.samples)

    def build(self, configs: Mapping[str, Config], samples: list[Flat], recovery: Recovery) -> QuantizedModel:
        quantizer, part = snapshot(self.quantizer), self.captured.copy()
        for name, config in configs.items():
            quantizer.set_module_name(self.selectors.get(name, name), config)
        select(quantizer, part.graph, trainable=False)
        with quietly():  # a poor candidate is the search's business
            return calibrated(part, quantizer, recovery, samples[: data.MOST_KEPT_SAMPLES], samples)._convert(
                self.cache
            )

    def timed(self, options: dict[str, list[Option]]) -> dict[str, list[Option]]:
        """The options costed in milliseconds, from one profiled program for each precision."""
        times = {}
        for config in dict.fromkeys(option.config for listed in options.values() for option in listed):
            having = {name: config for name, listed in options.items() if any(o.config == config for o in listed)}
            times[config] = totals = Counter[str]()
            for row in self.build(having, self.samples[:1], Recovery(False, False, False, False, False)).report.layers:
                totals[row.name.partition("#")[0]] += row.milliseconds or 0  # type: ignore[assignment]
        if not any(time for totals in times.values() for time in totals.values()):
            warn("This runtime gave no times for the layers, so tune minimizes size instead.")
            return options
        return {
            name: [dataclasses.replace(o, cost=times[o.config][name]) for o in listed]
            for name, listed in options.items()
        }

    def run(self, options: dict[str, list[Option]], max_trials: int, progress: tqdm) -> _Trial:
        """Bisects the ladder by predicted noise. The best that passes in simulation must pass on the runtime too."""
        steps = ladder.ladder(options)
        noise = [0.0, *itertools.accumulate(step.noise for step in steps)]
        trials: dict[int, _Trial] = {}
        confirmed: set[int] = set()

        def attempt(count: int) -> None:
            configs = dict.fromkeys(options) | {step.layer: step.config for step in steps[:count]}
            result = self.build(configs, self.samples, self.recovery)
            margin, note = self.budget.judge(lambda: simulation(result.module, self.captured.signature))
            trials[count] = _Trial(result, margin, note)
            progress.set_postfix_str(f"{count} of {len(steps)} steps gave {note}", refresh=False)
            progress.update()

        while True:
            low = max((count for count, trial in trials.items() if trial.margin >= 0), default=-1)
            high = min((count for count in trials if count > low), default=len(steps) + 1)
            left = max_trials - len(trials)
            is_settled = high - low <= 1 or left <= 0
            if not is_settled and (left > 1 or low < 0 or low in confirmed):
                attempt(_next_count(noise, low, high, is_last=left == 1 and bool(trials)))
                continue
            best = low if low >= 0 else max(trials, key=lambda count: trials[count].margin)
            if best not in confirmed:
                confirmed.add(best)
                trials[best].margin, trials[best].note = self.budget.judge(trials[best].result._load)
                continue
            trial = trials[best]
            verdict = "met the budget with" if trial.margin >= 0 else f"{MISSED}. The best result has"
            trial.note = f"In {len(trials)} trials, tune {verdict} {trial.note}, on the runtime."
            return trial


def _next_count(noise: list[float], low: int, high: int, *, is_last: bool) -> int:
    """How many steps to try next, between the most that passed and the fewest that failed."""
    if high == len(noise) and not is_last:
        return high - 1  # the cheapest of all may already do
    if low < 0 and is_last:
        return 0
    floor = max(noise[max(low, 0)], noise[min(high, len(noise) - 1)] * 1e-4)
    middle = math.sqrt(floor * noise[min(high, len(noise) - 1)])
    return min(range(low + 1, high), key=lambda count: abs(math.log((noise[count] + 1e-30) / (middle + 1e-30))))
