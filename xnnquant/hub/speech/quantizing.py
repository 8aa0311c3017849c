"""`quantize_speech_model`: from Whisper to the programs that Android's `AsrModule` runs."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from xnnquant import progress
from xnnquant.annotation import pipeline
from xnnquant.api.options import task_settings
from xnnquant.config.precisions import Processor
from xnnquant.config.recovery import Recovery
from xnnquant.config.settings import Settings
from xnnquant.engine.search.sizes import check_max_bytes
from xnnquant.errors import ConfigError
from xnnquant.files import PathLike
from xnnquant.graph import scratch
from xnnquant.graph.tracing import exclusively
from xnnquant.hub.building import build
from xnnquant.hub.folder import TOKENIZER_FILE
from xnnquant.hub.result import TaskResult
from xnnquant.hub.search import TaskSearch
from xnnquant.hub.speech import clips, graphs, mel, reporting, runner, whisper
from xnnquant.hub.speech.prompt import Steering, settle_prompt
from xnnquant.hub.speech.whisper import DECODER, ENCODER
from xnnquant.hub.task import Task, TaskGraph
from xnnquant.quantizer import XNNPACKQuantizer


class QuantizedSpeechModel(TaskResult):
    """Whisper as programs for Android's `AsrModule`.

    `quantize_speech_model` makes one. Its folder has `model.pte`, `preprocessor.pte` and `tokenizer.json`.
    """

    @exclusively
    def transcribe(self, audio: Any, *, on_text: Callable[[str], object] | None = None) -> str:
        """The words of a recording, from the runtime. A long one is cut at pauses, into windows that the model takes.

        Args:
            audio: The path of a recording or a video, at any rate and with any channels. Or one row of float samples,
                at the model's rate.
            on_text: Gets the text of each window as soon as it is made.
        """
        return self._runner.transcribe(audio, on_text)


@exclusively
def quantize_speech_model(
    model: Any,
    processor: Any = None,
    *,
    calibration: Iterable[Any] | PathLike | None = None,
    language: str | None = None,
    max_bytes: int | None = None,
    quantizer: XNNPACKQuantizer | None = None,
    recovery: Recovery | None = None,
    target: Processor | None = None,
) -> QuantizedSpeechModel:
    """Quantize Whisper to int8, with its prompt and its suppressed tokens in the program. The model is not changed.

    Args:
        model: A Hugging Face name, a folder, or a loaded model, which may have PEFT adapters.
        processor: A `WhisperProcessor` or its name. By default the one that is stored with the model.
        calibration: A folder of recordings, or a list of paths or of samples. By default a synthetic voice.
        language: A code such as "de". By default the one that a fine-tune has fixed, or else the program detects it.
        max_bytes: The most for `model.pte`. To fit, the layers that it harms least get 4 bits.
        quantizer: Selectors to keep. Unless it has a global config, xnnquant chooses for all other layers.
        recovery: Switches for the accuracy techniques.
        target: "phone" or "x86": whose time the choice of precisions saves. By default the quantizer's, or a phone.
    """
    settings = task_settings(quantizer, recovery, target)
    check_max_bytes(max_bytes)
    if not isinstance(language, str | None):
        raise ConfigError(f"language={language!r} must be a code such as 'en', or None to detect it.")
    recordings = [] if calibration is None else clips.recordings_in(calibration)
    with progress.every_stage(), scratch.in_use():
        task = _speech_task(model, processor, recordings, language, settings)
        if max_bytes is None:
            program = build(task, settings)
        else:
            program = TaskSearch(task, settings, graphs.probes(task), rescales_first=False).within_size(max_bytes)
    return QuantizedSpeechModel(task, program)


def _speech_task(model: Any, processor: Any, recordings: list[Any], language: str | None, settings: Settings) -> Task:
    with progress.stage("Loading"):
        loaded = whisper.load_whisper(model)
        extractor, tokenizer = whisper.load_processor(processor, loaded, model)
        sounds = clips.choose_sounds(recordings, extractor.sampling_rate, extractor.n_samples)
        prompt = settle_prompt(loaded, clips.features_of(extractor, sounds.split.reported[0]), language)
        tokenizer_json = runner.tokenizer_for_the_runner(tokenizer)
        context = loaded.config.max_target_positions
    with progress.stage("Running the model"):
        steering = Steering(prompt, context)
        listen = functools.partial(clips.listen, loaded, extractor, prompt)
        fitted = [listen(each) for each in sounds.split.fitted]
        judging = [listen(each) for each in sounds.split.judging]
        reported = [clips.with_logits(loaded, steering, listen(each)) for each in sounds.split.reported]
    with progress.stage("Exporting"):
        preprocessor = mel.preprocessor_program(extractor)
        # The result keeps the example, so it is none of the user's recordings.
        methods = graphs.capture_methods(loaded, steering, listen(sounds.example))
        pipeline.plan(settings, [method.graph for method in methods.values()])
    dataset = graphs.dataset_of(fitted, judging)
    return Task(
        graphs={
            ENCODER: TaskGraph(methods[ENCODER]),
            DECODER: TaskGraph(methods[DECODER], cache_samples=dataset.only(DECODER).judging),
        },
        dataset=dataset,
        truth=graphs.truth_of(reported),
        scripts=[reporting.script_of(clip, len(prompt.choices), is_made_up=sounds.is_synthetic) for clip in reported],
        contract=reporting.contract(),
        constants=runner.runner_constants(prompt, context, extractor.sampling_rate),
        files={runner.PREPROCESSOR_FILE: preprocessor, TOKENIZER_FILE: tokenizer_json.encode()},
    )
