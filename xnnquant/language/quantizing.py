"""`quantize_language_model`: from a Hugging Face model to a program that generates."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from xnnquant import pipeline, progress
from xnnquant.algorithms.rotation import ROTATION
from xnnquant.api.options import checked_settings
from xnnquant.capture.exporting import Captured
from xnnquant.config.recovery import Recovery
from xnnquant.config.settings import Settings
from xnnquant.files import PathLike
from xnnquant.graph.tracing import takes_turns
from xnnquant.language import graphs, loading, precisions, text
from xnnquant.language.cached import use_cached_attention
from xnnquant.language.generation import runner_constants
from xnnquant.language.memory import give_back_memory
from xnnquant.language.result import QuantizedLanguageModel
from xnnquant.program.program import FORWARD, Program
from xnnquant.ptq.calibrator import Calibrator
from xnnquant.ptq.prepared import PreparedModel
from xnnquant.ptq.steps import recover_float_graphs
from xnnquant.quantizer import XNNPACKQuantizer
from xnnquant.tuning import size_budget

_TOKENS_PER_CHANNEL = 10  # of the residual stream: rounding learns how the channels go together
_FEWEST_WINDOWS, _MOST_WINDOWS, _SMOOTHING_WINDOWS = 16, 64, 8


@takes_turns
def quantize_language_model(
    model: Any,
    tokenizer: Any = None,
    *,
    calibration: Iterable[str] | PathLike | None = None,
    context: int = loading.DEFAULT_CONTEXT,
    max_bytes: int | None = None,
    quantizer: XNNPACKQuantizer | None = None,
    recovery: Recovery | None = None,
) -> QuantizedLanguageModel:
    """Quantize a causal language model of transformers, with a cache, mostly to 4 bits. The model is not changed.

    Args:
        model: A Hugging Face name, a folder, or a loaded model, which may be in bfloat16 or have LoRA adapters.
        tokenizer: A tokenizer or its name. By default the one that is stored with the model.
        calibration: Strings, or a text file. By default the float model writes its own text.
        context: How many tokens the cache holds. The default gives way to a model that has fewer positions.
        max_bytes: The size of `model.pte` to spend on accuracy. By default a little more than the least.
        quantizer: Selectors to keep. Unless it has a global config, xnnquant chooses for all other layers.
        recovery: Switches for the accuracy techniques.
    """
    settings = _settings(quantizer, recovery)
    size_budget.check_max_bytes(max_bytes)
    texts = None if calibration is None else text.read_texts(calibration)
    with progress.every_stage():
        with progress.stage("Loading"):
            loaded = loading.load_model(model)
            tokenizer, context = loading.load_tokenizer(tokenizer, loaded, model), loading.fit_context(loaded, context)
            use_cached_attention(loaded)
            constants = runner_constants(loaded, tokenizer, context)
        with progress.stage("Exporting"):
            captured = graphs.capture_cached(loaded, context)
            pipeline.plan(settings, [captured.graph])
            precisions.start_from_four_bits(captured.graph)
            pipeline.decide(settings, captured.graph)
            weights, smallest = precisions.smallest_size(captured.graph)
            if max_bytes is not None and max_bytes < weights:
                raise size_budget.too_small(max_bytes, smallest, "at most ")
        windows = _windows(loaded, tokenizer, texts, graphs.chunk_of(context))
        del loaded  # the graph has its own weights
        give_back_memory()
        job = _Job(captured, settings, windows, context, constants)
        if max_bytes is None:
            program = job.build(None)
        else:
            program = size_budget.within_size(max_bytes, max_bytes - job.smallest, job.build)
    return QuantizedLanguageModel(program, tokenizer.backend_tokenizer.to_str(), job.in_float, job.scored)


def _settings(quantizer: object, recovery: object) -> Settings:
    settings = checked_settings(quantizer, recovery)
    selectors = settings.selectors
    has_selectors = selectors.module_names or selectors.module_types or selectors.operator_types or selectors.filter_fn
    if selectors.global_config is None and has_selectors:
        settings = settings.with_selectors(is_automatic=True)
    return settings


def _windows(model: Any, tokenizer: Any, texts: list[str] | None, length: int) -> list[Tensor]:
    wanted = math.ceil(_TOKENS_PER_CHANNEL * model.get_input_embeddings().embedding_dim / length)
    count = min(max(wanted, _FEWEST_WINDOWS), _MOST_WINDOWS) + _SMOOTHING_WINDOWS
    if texts is None:
        return text.write_windows(model, tokenizer, count=count, length=length)
    return text.cut_into_windows(texts, tokenizer, model, count=count, length=length)


class _Job:
    """Rotates and smooths the graph once, and then builds programs from that."""

    def __init__(
        self, planned: Captured, settings: Settings, windows: Sequence[Tensor], context: int, constants: dict[str, Any]
    ) -> None:
        self._settings, self._context, self._constants = settings, context, constants
        # One part of the text judges each layer's rounding, and another is only scored.
        judging, self.scored = windows[1::13], windows[2::13]
        fitted = [each for index, each in enumerate(windows) if index % 13 not in (1, 2)]
        samples, held_out = ([graphs.inputs_at(each) for each in part] for part in (fitted, judging))
        self._calibrator = Calibrator.of_independent(samples, held_out, most=_SMOOTHING_WINDOWS)
        exact = settings.with_recovery(correct_bias=False).recovery  # so that this graph stands for the float model
        recovered, self._gains = recover_float_graphs({FORWARD: planned.graph}, exact, self._calibrator)
        self.in_float = dataclasses.replace(planned, graph=recovered[FORWARD])
        self.smallest = precisions.smallest_size(self.in_float.graph)[1]
        give_back_memory()

    def build(self, spare_bytes: float | None) -> Program:
        method, is_rotated = self.in_float.copy(), any(gain.technique == ROTATION for gain in self._gains)
        with progress.stage("Ranking the layers"):
            precisions.spend_bytes(method.graph, self._calibrator.samples, spare_bytes, is_rotated=is_rotated)
            pipeline.decide(self._settings, method.graph)
        give_back_memory()
        prepared = PreparedModel({FORWARD: method}, self._settings, self._calibrator, gains=self._gains)
        with progress.stage("Calibrating", len(self._calibrator.samples)) as bar:
            for sample in self._calibrator.samples:
                prepared._learn_from(sample)
                bar.update()
        program = prepared._convert(reviews=False)  # the SQNR of logits says little, and the report has KL
        for graph in (*program.graphs.values(), *program.float_graphs.values()):
            graphs.keep_last_logits(graph)
        program.calls, program.samples = graphs.runner_calls(self.scored[0], self._context), ()
        program.constants = self._constants
        del prepared
        give_back_memory()
        return program
