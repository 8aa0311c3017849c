"""The clips that a speech model is calibrated and scored on, with what the model itself makes of each."""

import itertools
import math
import os
from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xnnquant.errors import CalibrationError, ConfigError, FileFormatError, ModelError, warn
from xnnquant.hub.data.folders import visible_files
from xnnquant.hub.samples import Counts, Split, shuffled, split_samples
from xnnquant.hub.speech import audio, voice
from xnnquant.hub.speech.prompt import Steering, WhisperPrompt, generate
from xnnquant.hub.speech.whisper import DECODER, ENCODER
from xnnquant.runtime.targets import Call

_MOST_CLIPS, _FEWEST_TO_FIT, _JUDGING, _MADE_UP_REPORTED = 24, 3, 2, 3
_MOST_TOKENS = 128  # 30 seconds of English take fewer, and a model that repeats itself would take all it can
_NEAR_TIE = 0.01
_NOT_SOUND = {".txt", ".json", ".jsonl", ".csv", ".tsv", ".md", ".srt", ".vtt"}  # transcripts lie beside recordings


class Sounds(NamedTuple):
    split: Split
    is_synthetic: bool  # the reported ones
    example: Tensor  # always synthetic


class Clip(NamedTuple):
    samples: Tensor
    features: Tensor
    heard: Tensor  # the encoder's result
    tokens: Tensor  # from `generate`, with the prompt
    logits: Tensor  # [1, tokens - 1, vocabulary], once `with_logits` has added them

    def calls(self, steps: int) -> list[Call]:
        """A runner's first ones, if the program says what the model did."""
        tokens = self.tokens[:-1][:steps]
        steps_of = [[token.view(1, 1).clone(), self.heard, torch.tensor([at])] for at, token in enumerate(tokens)]
        return [Call(ENCODER, [self.features]), *(Call(DECODER, inputs) for inputs in steps_of)]


def recordings_in(calibration: object) -> list[Any]:
    """Paths or samples. Nothing is read yet."""
    if isinstance(calibration, str | os.PathLike):
        path = Path(calibration)
        if not path.exists():
            raise FileFormatError(f"There is no {path}. Name a folder of recordings.")
        found: list[Any] = [path]
        if path.is_dir():
            found = [each for each in visible_files(path) if each.suffix.lower() not in _NOT_SOUND]
    elif isinstance(calibration, Tensor | np.ndarray) and calibration.ndim == 1:
        found = [calibration]
    elif isinstance(calibration, Iterable):
        found = list(calibration)
    else:
        raise ConfigError(f"calibration is a {type(calibration).__name__}. Pass a folder, or a list of recordings.")
    if not found:
        name = calibration if isinstance(calibration, str | os.PathLike) else "calibration"
        raise CalibrationError(f"{name} holds no recordings. Add some, or leave it out.")
    return found


def choose_sounds(recordings: Sequence[Any], rate: int, length: int) -> Sounds:
    """Half of the user's are only scored. Where too few are left to fit to, the synthetic voice adds some."""
    sentences = [next(audio.windows(each, rate, length)) for each in voice.sentences(rate)]

    def speak(count: int, reported_count: int) -> tuple[list[Tensor], list[Tensor]]:
        return sentences[::-1][:count], sentences[:reported_count]

    own = _drawn(recordings, rate, length) if recordings else []
    wanted = Counts(_FEWEST_TO_FIT, _JUDGING, choosing=0, reported=math.ceil(len(own) / 2) or _MADE_UP_REPORTED)
    split = split_samples(own, speak, wanted, held_out_share=Fraction(1, 2))
    return Sounds(split, is_synthetic=not own, example=sentences[0])


def _drawn(recordings: Sequence[Any], rate: int, length: int) -> list[Tensor]:
    """From across the recordings. Each gives its first window, and more if they are few."""
    most_of_each = math.ceil(_MOST_CLIPS / len(recordings))
    found: list[Tensor] = []
    faults: list[FileFormatError] = []
    for recording in shuffled(recordings):
        try:
            found += itertools.islice(audio.windows(recording, rate, length), most_of_each)
        except FileFormatError as error:
            faults.append(error)
        if len(found) >= _MOST_CLIPS:
            break
    if not found:
        raise faults[0]
    if faults:
        warn(f"{len(faults)} of the files for calibration cannot be read, and are left out. {faults[0]}")
    return found[:_MOST_CLIPS]


def features_of(extractor: Any, samples: Tensor) -> Tensor:
    return extractor(samples.numpy(), sampling_rate=extractor.sampling_rate, return_tensors="pt")["input_features"]


@torch.no_grad()
def listen(model: Any, extractor: Any, prompt: WhisperPrompt, samples: Tensor) -> Clip:
    encoded = model.model.encoder(features := features_of(extractor, samples))
    most = min(_MOST_TOKENS, model.config.max_target_positions - len(prompt.choices))
    tokens = generate(model, None, prompt.options, most, encoder_outputs=encoded).sequences[0]
    return Clip(samples.clone(), features, encoded.last_hidden_state, tokens, torch.empty(0))


@torch.no_grad()
def with_logits(model: Any, steering: Steering, clip: Clip) -> Clip:
    """Those of the model's own forward, centred and steered as the program's. They must lead where `generate` went."""
    own = model(encoder_outputs=(clip.heard,), decoder_input_ids=clip.tokens[None, :-1], use_cache=False).logits
    logits = steering(own - own.mean(-1, keepdim=True), torch.arange(own.shape[1]))
    if (logits[0].amax(1) - logits[0].gather(1, clip.tokens[1:, None])[:, 0]).max() > _NEAR_TIE:
        raise ModelError(
            "The model's generate takes other tokens than its logits, its prompt and its suppressed tokens give. A "
            "runner could not follow that. Pass the model as WhisperForConditionalGeneration, with no code of its own."
        )
    return clip._replace(logits=logits)
