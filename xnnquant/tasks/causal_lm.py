"""`quantize_language_model`: from a Hugging Face model to a program that generates."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from xnnquant import progress
from xnnquant.api.options import checked_device, task_settings
from xnnquant.calibration.dataset import Dataset, Sample
from xnnquant.capture.exporting import FORWARD
from xnnquant.config.recovery import Recovery
from xnnquant.errors import ConfigError
from xnnquant.files import PathLike
from xnnquant.graph import scratch
from xnnquant.graph.tracing import takes_turns
from xnnquant.quantizer import XNNPACKQuantizer
from xnnquant.tasks import chat, graphs, loading, notes, preparation, text
from xnnquant.tasks.generation import runner_constants
from xnnquant.tasks.memory import give_back_memory
from xnnquant.tasks.preparation import JUDGING, SCORED
from xnnquant.tasks.result import QuantizedLanguageModel
from xnnquant.tasks.scoring import Scorer
from xnnquant.tasks.search import Search, check_max_kl
from xnnquant.tasks.text_files import Document, read_documents
from xnnquant.tasks.tokenizer import files_for_the_runner
from xnnquant.tasks.vision_language import quantize_with_pictures
from xnnquant.tuning import size_budget


@takes_turns
def quantize_language_model(
    model: Any,
    tokenizer: Any = None,
    *,
    calibration: Iterable[Any] | PathLike | None = None,
    context: int = loading.DEFAULT_CONTEXT,
    max_kl: float | None = None,
    max_bytes: int | None = None,
    quantizer: XNNPACKQuantizer | None = None,
    recovery: Recovery | None = None,
    device: str | torch.device | None = None,
    images: bool = False,
) -> QuantizedLanguageModel:
    """Quantize a causal language model of transformers, with a cache, to 4 and 8 bits. The model is not changed.

    Args:
        model: A Hugging Face name, a folder, or a loaded model, which may have PEFT adapters or take pictures too.
        tokenizer: A tokenizer or its name. By default the one that is stored with the model.
        calibration: Strings or chats, or a text or JSON Lines file. By default the float model writes its own text.
        context: How many tokens the cache holds. The default gives way to a model that has fewer positions.
        max_kl: The result is the smallest program whose KL on held-out text is at most this. By default 0.05.
        max_bytes: The most that `model.pte` may take. Without `max_kl`, all of it is spent on accuracy.
        quantizer: Selectors to keep. Unless it has a global config, xnnquant chooses for all other layers.
        recovery: Switches for the accuracy techniques.
        device: Where to write the text and round the weights, such as "cuda". By default the CPU.
        images: Keep a vision-language model's encoder, for `MultimodalRunner`. `tokenizer` is then its processor, and
            `calibration` a folder of pictures, JSON Lines, or a list of pictures or of pairs of a picture and a prompt.
            The decoder is int8, unless you pass `max_kl` or `max_bytes`.
    """
    settings = task_settings(quantizer, recovery)
    # Bias correction would take a second pass, and a bias for each layer, for an error that GPTQ has cancelled.
    settings = settings.with_recovery(correct_bias=bool(settings.recovery.correct_bias))
    size_budget.check_max_bytes(max_bytes)
    check_max_kl(max_kl)
    device = checked_device(device)
    if not isinstance(images, bool):
        raise ConfigError(
            f"images= must be True or False, and is a {type(images).__name__}. Pass pictures as calibration=."
        )
    if images:
        return quantize_with_pictures(model, tokenizer, calibration, context, max_kl, max_bytes, settings, device)
    documents = None if calibration is None else read_documents(calibration)
    with progress.every_stage(), scratch.in_use():
        with progress.stage("Loading"):
            loaded = loading.load_language_model(model)
            tokenizer, context = loading.load_tokenizer(tokenizer, loaded, model), loading.fit_context(loaded, context)
            files = files_for_the_runner(tokenizer)
            limits = graphs.Limits.of(context, chat.end_tokens(loaded, tokenizer))
            constants = runner_constants(loaded, tokenizer, limits)
            rewired, experts = preparation.rewired(loaded)
        with progress.stage("Exporting"):
            captured = graphs.capture_cached(rewired, limits)
            preparation.plan(loaded, captured.graph, settings, max_bytes)
        give_back_memory()
        windows = _windows(loaded, tokenizer, documents, min(context, graphs.LONGEST_CHUNK), device)
        dataset, scored = _split(windows, device)
        with progress.stage("Asking the model"):
            truth, scorer = graphs.truth_of(loaded, captured, scored[0], limits), Scorer.of_text(loaded, scored)
        del loaded, rewired
        give_back_memory()
        search = Search(captured, settings, dataset, truth, constants, scorer)
        del captured
        program = search.best(max_kl, max_bytes)
    program.notes += [*notes.on_prompts(tokenizer), *files.notes]
    return QuantizedLanguageModel(program, files, scorer, experts)


def _windows(
    model: Any, tokenizer: Any, documents: list[Document] | None, length: int, device: torch.device
) -> list[Tensor]:
    count = preparation.window_count(model) + JUDGING + SCORED
    if documents is None:
        return text.write_windows(model, tokenizer, count=count, length=length, device=device)
    return text.cut_into_windows(documents, tokenizer, model, count=count, length=length)


def _split(windows: Sequence[Tensor], device: torch.device) -> tuple[Dataset, list[Tensor]]:
    """Into the engine's part and the scored one. Each spans the whole text, and so do the first few that are fitted."""
    shuffled = [windows[index] for index in torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    scored, judging = (min(most, max(len(windows) // 6, 1)) for most in (SCORED, JUDGING))
    samples = [Sample(FORWARD, graphs.inputs_at(each)) for each in shuffled[scored:]]
    return Dataset(samples[judging:], samples[:judging], gives_logits=True, device=device), shuffled[:scored]
