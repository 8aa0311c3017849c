"""The encoder and the decoder as graphs, the samples for each, and what they must answer."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import Dim

from xnnquant.capture.exporting import Captured, capture
from xnnquant.capture.reference import Outputs
from xnnquant.deploy.verification.truth import Answered, Truth
from xnnquant.engine.calibration.dataset import Dataset, Sample
from xnnquant.engine.calibration.sensitivity import as_kl, gradients
from xnnquant.engine.search.weight_widths import Probe
from xnnquant.hub.samples import decoder_dataset, with_an_encoder
from xnnquant.hub.speech.clips import Clip
from xnnquant.hub.speech.prompt import Steering
from xnnquant.hub.speech.whisper import DECODER, ENCODER, WhisperDecoder, WhisperEncoder
from xnnquant.hub.task import Task
from xnnquant.hub.text.state import make_buffers
from xnnquant.runtime.targets import Call

_CHECKED_STEPS = 10, 6  # the second clip finds the cache as a longer text has left it


@torch.no_grad()
def capture_methods(model: Any, steering: Steering, clip: Clip) -> dict[str, Captured]:
    """The decoder's graph takes a whole text, which calibration needs. Its signature has the runner's one token."""
    decoder, start = WhisperDecoder(model, steering), torch.tensor([0])
    example = torch.arange(3)[None], clip.heard, start
    make_buffers(decoder, example)
    whole = capture(decoder, example, ({1: Dim.DYNAMIC(max=decoder.context - 1)}, None, None), is_private=True)
    tokens, *others = whole.signature.inputs
    signature = dataclasses.replace(whole.signature, inputs=(dataclasses.replace(tokens, sizes=(1, 1)), *others))
    return {
        ENCODER: capture(WhisperEncoder(model), (clip.features,), is_private=True),
        DECODER: dataclasses.replace(whole, signature=signature, example=clip.calls(1)[-1].inputs),
    }


def dataset_of(fitted: Sequence[Clip], judging: Sequence[Clip]) -> Dataset:
    texts = decoder_dataset(_whole_texts(fitted), _whole_texts(judging))
    return with_an_encoder(texts, ENCODER, [clip.features for clip in fitted], [clip.features for clip in judging])


def probes(task: Task) -> dict[str, Probe]:
    """To rank the layers by. All noise counts as KL, so the encoder's is weighed by the decoder's gradient."""
    sounds = task.dataset.only(ENCODER).fitted
    texts = task.dataset.only(DECODER).fitted[: len(sounds)]
    decoder = task.planned[DECODER]
    heard = decoder.graph.find_nodes(op="placeholder")[1]
    directions = iter([found[heard][1] for found in gradients(decoder, texts, [heard], as_kl)])
    return {ENCODER: Probe(sounds, projection=lambda *_: next(directions)), DECODER: Probe(texts)}


def _whole_texts(clips: Sequence[Clip]) -> list[Sample]:
    return [Sample(DECODER, [clip.tokens[None, :-1], clip.heard, torch.tensor([0])]) for clip in clips]


def truth_of(clips: Sequence[Clip]) -> Truth:
    """A runner's calls for two clips in a row, with the answers of the model's own forward."""
    calls: list[Call] = []
    outputs: list[Outputs] = []
    for index, steps in enumerate(_CHECKED_STEPS):
        clip = clips[index % len(clips)]
        calls += clip.calls(steps)
        outputs.append([clip.heard])
        outputs += [[logits] for logits in clip.logits[:, :steps].split(1, 1)]
    answered = Answered(calls, outputs)
    return Truth([answered], scored=answered)
