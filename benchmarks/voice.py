"""Sentences read aloud, since the data folder has no audio."""

import wave
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download

from xnnquant.hub.speech.audio import windows

RATE = 16000
# Whisper gets two words in five of espeak-ng's wrong, and then chance decides a comparison.
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def spoken(sentences: list[str], folder: Path) -> list[Path]:
    """As WAV files that `AsrModule` and whisper.cpp take: mono, 16-bit, at 16 kHz."""
    paths = [folder / f"{index:03}.wav" for index in range(len(sentences))]
    if missing := [pair for pair in zip(paths, sentences, strict=True) if not pair[0].exists()]:
        from piper import PiperVoice, SynthesisConfig

        folder.mkdir(parents=True, exist_ok=True)
        voice = PiperVoice.load(*(hf_hub_download(VOICE[0], VOICE[1] + suffix) for suffix in ("", ".json")))
        for path, sentence in missing:
            with wave.open(str(path), "wb") as sound:
                voice.synthesize_wav(sentence, sound, SynthesisConfig(noise_scale=0, noise_w_scale=0))
            samples = samples_of(path)
            with wave.open(str(path), "wb") as sound:
                sound.setparams((1, 2, RATE, 0, "NONE", ""))
                sound.writeframes((samples.clamp(-1, 1) * 32767).short().numpy().tobytes())
    return paths


def samples_of(path: Path) -> torch.Tensor:
    return next(windows(path, RATE, 30 * RATE))
