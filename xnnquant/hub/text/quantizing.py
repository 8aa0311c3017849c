"""`quantize_language_model`: from a Hugging Face model to a program that generates."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from xnnquant import progress
from xnnquant.api.options import checked_device, task_settings
from xnnquant.capture.exporting import FORWARD
from xnnquant.config.precisions import Processor
from xnnquant.config.recovery import Recovery
from xnnquant.config.settings import Settings
from xnnquant.engine.calibration.dataset import Sample
from xnnquant.engine.search.sizes import check_max_bytes
from xnnquant.errors import ConfigError
from xnnquant.files import PathLike
from xnnquant.graph import scratch
from xnnquant.graph.tracing import exclusively
from xnnquant.hub import loading
from xnnquant.hub.memory import give_back_memory
from xnnquant.hub.result import TaskResult
from xnnquant.hub.samples import decoder_dataset
from xnnquant.hub.search import Choosing, TaskSearch, check_max_kl
from xnnquant.hub.task import Task
from xnnquant.hub.text import chat, graphs, notes, preparation, react_native, reporting
from xnnquant.hub.text.generation import runner_constants
from xnnquant.hub.text.text_files import Document, read_documents
from xnnquant.hub.text.text_parts import text_parts
from xnnquant.hub.text.tokenizer import files_for_the_runner
from xnnquant.hub.vision.quantizing import quantize_with_pictures
from xnnquant.quantizer import XNNPACKQuantizer


class QuantizedLanguageModel(TaskResult):
    """A language model as a program for ExecuTorch's `TextLLMRunner`, or with pictures for its `MultimodalRunner`.

    `quantize_language_model` makes one. Its folder has `model.pte`, `tokenizer.json`, `tokenizer_config.json` for
    React Native, and `tokenizer_swift.json`.
    """

    @exclusively
    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        max_new_tokens: int | None = 256,
        *,
        image: Any = None,
        system: str | None = None,
        thinking: bool | None = None,
        on_text: Callable[[str], object] | None = None,
    ) -> str:
        """The model's reply, from the runtime, with the likeliest token at each step.

        The reply stops at the end of the turn, after `max_new_tokens`, or at the end of the context.

        Args:
            prompt: A user's turn, or the chat so far as messages with a `role` and `content`. For a model without a
                chat template, text to continue.
            image: For a model that was quantized with `images=True`: a path, a Pillow image or a uint8 array, or a list
                of them. They go before the user's first turn.
            system: A system prompt.
            thinking: False asks a model that thinks before it answers not to. By default its template decides.
            on_text: Gets each piece of the reply as soon as it is made.
        """
        return self._runner.generate(prompt, max_new_tokens, on_text, system, thinking, image)


@exclusively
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
    float_images: bool = False,
    target: Processor | None = None,
) -> QuantizedLanguageModel:
    """Quantize a causal language model of transformers, with a cache, to 4 and 8 bits. The model is not changed.

    Args:
        model: A Hugging Face name, a folder, or a loaded model, which may have PEFT adapters or take pictures too.
        tokenizer: A tokenizer or its name. By default the one that is stored with the model.
        calibration: Strings or chats, or a text or JSON Lines file. The float model writes what is still needed.
        context: How many tokens the cache holds. The default gives way to a model that has fewer positions.
        max_kl: The result is the smallest program whose KL is at most this, on a part of the text that nothing is
            fitted to. By default 0.05. The report measures on yet another part, so its KL may be a little higher.
        max_bytes: The most that `model.pte` may take. Without `max_kl`, all of it is spent on accuracy.
        quantizer: Selectors to keep. Unless it has a global config, xnnquant chooses for all other layers.
        recovery: Switches for the accuracy techniques.
        device: Where to write the text and round the weights, such as "cuda". By default the CPU.
        images: Keep a vision-language model's encoder, for `MultimodalRunner`. `tokenizer` is then its processor, and
            `calibration` a folder of pictures, JSON Lines, or a list of pictures or of pairs of a picture and a prompt.
            The decoder is int8, unless you pass `max_kl` or `max_bytes`.
        float_images: As `images`, but the program takes a picture as float32 and not as bytes, for React Native.
        target: "phone" or "x86": whose time the choice of precisions saves. By default the quantizer's, or a phone.
    """
    settings = task_settings(quantizer, recovery, target)
    # Bias correction would take a second pass, and a bias for each layer, for an error that GPTQ has cancelled.
    settings = settings.with_recovery(correct_bias=bool(settings.recovery.correct_bias))
    check_max_bytes(max_bytes)
    check_max_kl(max_kl)
    device = checked_device(device)
    for name, switch in {"images": images, "float_images": float_images}.items():
        if not isinstance(switch, bool):
            raise ConfigError(
                f"{name}= must be True or False, and is a {type(switch).__name__}. Pass pictures as calibration=."
            )
    if images or float_images:
        task, program = quantize_with_pictures(
            model, tokenizer, calibration, context, max_kl, max_bytes, settings, device, takes_floats=float_images
        )
        return QuantizedLanguageModel(task, program)
    documents = None if calibration is None else read_documents(calibration)
    with progress.every_stage(), scratch.in_use():
        task, choosing = _text_task(model, tokenizer, documents, context, max_bytes, settings, device)
        give_back_memory()
        search = TaskSearch(task, settings, preparation.probes(task.dataset, _first_tokens))
        program = search.best(max_kl, max_bytes, choosing)
    return QuantizedLanguageModel(task, program)


def _text_task(
    model: Any,
    tokenizer: Any,
    documents: list[Document] | None,
    context: int,
    max_bytes: int | None,
    settings: Settings,
    device: torch.device,
) -> tuple[Task, Choosing]:
    with progress.stage("Loading"):
        loaded = loading.load_language_model(model)
        tokenizer = loading.load_tokenizer(tokenizer, loaded, model)
        context = loading.fit_context(loaded, context)
        ends = chat.end_tokens(loaded, tokenizer)
        files = files_for_the_runner(tokenizer, ends=ends)
        limits = graphs.Limits.of(context, ends)
        constants = runner_constants(loaded, tokenizer, limits)
        rewired, experts = preparation.rewired(loaded)
    with progress.stage("Exporting"):
        captured = graphs.capture_cached(rewired, limits)
        preparation.plan(captured.graph, settings, max_bytes)
    give_back_memory()
    parts = text_parts(loaded, tokenizer, documents, min(context, graphs.LONGEST_CHUNK), device)
    give_back_memory()
    dataset = decoder_dataset(_samples(parts.fitted), _samples(parts.judging), device)
    with progress.stage("Asking the model"):
        task = Task(
            graphs={FORWARD: preparation.decoder_graph(captured, dataset)},
            dataset=dataset,
            truth=graphs.truth_of(loaded, captured, parts.reported[0], limits),
            scripts=[reporting.script_of(loaded, window) for window in parts.reported],
            contract=reporting.contract(experts),
            constants=constants,
            files=files.by_name(),
            notes=[*notes.on_prompts(tokenizer), *react_native.notes(tokenizer), *files.notes],
        )
        choosing = Choosing(
            scripts=[reporting.script_of(loaded, window) for window in parts.choosing],
            samples=_samples(parts.choosing),
            counted=[slice(-1) for _ in parts.choosing],
        )
    return task, choosing


def _first_tokens(sample: Sample, count: int) -> Sample:
    tokens, position = sample.inputs
    return Sample(sample.method, [tokens[:, :count], position])


def _samples(windows: Sequence[Tensor]) -> list[Sample]:
    return [Sample(FORWARD, graphs.inputs_at(each)) for each in windows]
