"""`quantize_language_model`: from a Hugging Face model to a program that generates."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from xnnquant import pipeline, progress, ptq
from xnnquant.algorithms.rotation import ROTATION
from xnnquant.api.options import checked_settings
from xnnquant.calibration.dataset import Dataset, Sample
from xnnquant.capture.exporting import FORWARD, Captured, copy_model
from xnnquant.config.recovery import Recovery
from xnnquant.config.settings import Settings
from xnnquant.files import PathLike
from xnnquant.graph import scratch
from xnnquant.graph.tracing import takes_turns
from xnnquant.program.making import make_program
from xnnquant.program.program import Program
from xnnquant.program.truth import Truth
from xnnquant.quantizer import XNNPACKQuantizer
from xnnquant.tasks import cached, chat, graphs, half_cache, loading, notes, precisions, scoring, text
from xnnquant.tasks.experts import make_experts_dense
from xnnquant.tasks.generation import runner_constants
from xnnquant.tasks.memory import give_back_memory
from xnnquant.tasks.result import QuantizedLanguageModel
from xnnquant.tasks.text_files import Document, read_documents
from xnnquant.tasks.tokenizer import files_for_the_runner
from xnnquant.tuning import size_budget

_TOKENS_PER_CHANNEL = 10  # of the residual stream: rounding learns how the channels go together
_FEWEST_WINDOWS, _MOST_WINDOWS, _EXTRA_WINDOWS = 16, 64, 8
_WINDOWS_FOR_THE_CACHE = 2
_HELD_OUT_EVERY = 13  # one of so many windows judges the techniques, and another is only scored


@takes_turns
def quantize_language_model(
    model: Any,
    tokenizer: Any = None,
    *,
    calibration: Iterable[Any] | PathLike | None = None,
    context: int = loading.DEFAULT_CONTEXT,
    max_bytes: int | None = None,
    quantizer: XNNPACKQuantizer | None = None,
    recovery: Recovery | None = None,
) -> QuantizedLanguageModel:
    """Quantize a causal language model of transformers, with a cache, mostly to 4 bits. The model is not changed.

    Args:
        model: A Hugging Face name, a folder, or a loaded model, which may have PEFT adapters or take pictures too.
        tokenizer: A tokenizer or its name. By default the one that is stored with the model.
        calibration: Strings or chats, or a text or JSON Lines file. By default the float model writes its own text.
        context: How many tokens the cache holds. The default gives way to a model that has fewer positions.
        max_bytes: The size of `model.pte` to spend on accuracy. By default a little more than the least.
        quantizer: Selectors to keep. Unless it has a global config, xnnquant chooses for all other layers.
        recovery: Switches for the accuracy techniques.
    """
    settings = _settings(quantizer, recovery)
    size_budget.check_max_bytes(max_bytes)
    documents = None if calibration is None else read_documents(calibration)
    with progress.every_stage(), scratch.in_use():
        with progress.stage("Loading"):
            loaded = loading.load_language_model(model)
            tokenizer, context = loading.load_tokenizer(tokenizer, loaded, model), loading.fit_context(loaded, context)
            files = files_for_the_runner(tokenizer)
            limits = graphs.Limits.of(context, chat.end_tokens(loaded, tokenizer))
            constants = runner_constants(loaded, tokenizer, limits)
            rewired, experts = _rewired(loaded)
        with progress.stage("Exporting"):
            captured = graphs.capture_cached(rewired, limits)
            pipeline.plan(settings, [captured.graph])
            graphs.require_kernels(loaded, captured.graph)
            precisions.start_from_four_bits(captured.graph)
            pipeline.decide(settings, captured.graph)
            weights, smallest = precisions.smallest_size(captured.graph)
            if max_bytes is not None and max_bytes < weights:
                raise size_budget.too_small(max_bytes, smallest, "at most ")
        windows = _windows(loaded, tokenizer, documents, min(context, graphs.LONGEST_CHUNK))
        truth = graphs.truth_of(loaded, captured, windows[2], limits)
        scored = scoring.with_answers(loaded, windows[2::_HELD_OUT_EVERY])
        del loaded, rewired
        give_back_memory()
        job = _Job(captured, settings, _dataset(windows), truth, constants)
        del captured
        if max_bytes is None:
            program = job.build(None)
        else:
            program = size_budget.within_size(max_bytes, max_bytes - job.smallest, job.build)
    program.notes += [*notes.on_prompts(tokenizer), *files.notes]
    return QuantizedLanguageModel(program, files, scored, experts)


def _rewired(model: Any) -> tuple[Any, notes.Experts | None]:
    """Give the model its state. Returns a copy whose experts are plain linears, which must say what the model did."""
    expected = cached.own_logits(model, cached.probe_tokens(model))
    cached.use_state(model)
    rewired = copy_model(model, {id(each): each for each in model.parameters()})
    experts = make_experts_dense(rewired)
    cached.require_same_in_pieces(rewired, expected)
    return rewired, notes.Experts.of(experts)


def _settings(quantizer: object, recovery: object) -> Settings:
    settings = checked_settings(quantizer, recovery)
    selectors = settings.selectors
    has_selectors = selectors.module_names or selectors.module_types or selectors.operator_types or selectors.filter_fn
    if selectors.global_config is None and has_selectors:
        settings = settings.with_selectors(is_automatic=True)
    return settings


def _windows(model: Any, tokenizer: Any, documents: list[Document] | None, length: int) -> list[Tensor]:
    wanted = math.ceil(_TOKENS_PER_CHANNEL * model.get_input_embeddings().embedding_dim / length)
    count = min(max(wanted, _FEWEST_WINDOWS), _MOST_WINDOWS) + _EXTRA_WINDOWS
    if documents is None:
        return text.write_windows(model, tokenizer, count=count, length=length)
    return text.cut_into_windows(documents, tokenizer, model, count=count, length=length)


def _dataset(windows: Sequence[Tensor]) -> Dataset:
    """In an order in which the first few span the whole text."""
    samples = [Sample(FORWARD, graphs.inputs_at(each)) for each in windows]
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0)).tolist()
    fitted = [samples[index] for index in order if index % _HELD_OUT_EVERY not in (1, 2)]
    return Dataset(fitted, samples[1::_HELD_OUT_EVERY], gives_logits=True)


class _Job:
    """Rotates and smooths the graph once, and then builds programs from that."""

    def __init__(
        self, planned: Captured, settings: Settings, dataset: Dataset, truth: Truth, constants: dict[str, Any]
    ) -> None:
        rescaled, self._gains = ptq.rescale({FORWARD: planned.graph}, dataset, settings)
        self._settings, self._dataset, self._truth, self._constants = settings, dataset, truth, constants
        self._in_float = dataclasses.replace(planned, graph=rescaled[FORWARD])
        self._halved = half_cache.harmless_in_half(self._in_float.graph, dataset.fitted[:_WINDOWS_FOR_THE_CACHE])
        self.smallest = precisions.smallest_size(self._in_float.graph)[1]

    def build(self, spare_bytes: float | None) -> Program:
        give_back_memory()
        method, is_rotated = self._in_float.copy(), any(gain.technique == ROTATION for gain in self._gains)
        with progress.stage("Ranking the layers"):
            precisions.spend_bytes(method.graph, self._dataset.fitted, spare_bytes, is_rotated=is_rotated)
            pipeline.decide(self._settings, method.graph)
        give_back_memory()
        rest = self._settings.without_rescaling()
        program = make_program({FORWARD: method}, self._dataset, self._truth, rest, graphs.keep_last_logits)
        half_cache.store_in_half(program.graphs[FORWARD], self._halved)
        program.settings, program.gains, program.constants = (
            self._settings,
            self._gains + program.gains,
            self._constants,
        )
        give_back_memory()
        return program
