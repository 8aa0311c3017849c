"""The benchmark's models, each with its calibration data, evaluation data and metric."""

import functools
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from PIL import Image
from scipy import signal
from scipy.io import wavfile
from torch import Tensor, nn

from benchmarks import voice
from xnnquant.files import cache_entry

CALIBRATION_SAMPLES = 32
TOKENS = 64
TEXT_WINDOWS = 48
SPEECH_CLIPS = 16
TRANSCRIBED_CLIPS = 60
CLIP_SECONDS = 4
CALIBRATION_PHOTOS = range(0, 1000, 32)
UNSEEN_PHOTOS = [index for index in range(1000) if index % 8]

Sample = tuple[Tensor, ...]


@dataclass
class Workload:
    model: nn.Module
    calibration: list[Sample]
    evaluation: list[Sample]
    metric: str | None = None  # "top-1", "perplexity", "detections" or "word errors"; None for no task
    labels: Tensor | None = None
    tuning: Sequence[tuple[Sample, int]] = ()  # labelled samples for a search, apart from the evaluation data
    transcripts: Sequence[str] = ()  # of the evaluation data
    transcribe: Callable[[Tensor], list[str]] | None = None  # from the model's outputs

    @property
    def is_convolutional(self) -> bool:
        return any(isinstance(module, nn.BatchNorm2d) for module in self.model.modules())


class FirstOutput(nn.Module):
    """Gives a transformers model positional inputs and a plain tensor as its output."""

    def __init__(self, model: nn.Module, *input_names: str, **options: object) -> None:
        super().__init__()
        self.model, self.input_names, self.options = model, input_names, options
        self.eval()

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.input_names, inputs, strict=True)), **self.options)[0]


class Detections(nn.Module):
    """Gives a transformers detector one output: for each query, its box and then the score of each class."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        found = self.model(pixel_values=pixels)
        scores = found.logits.softmax(-1)[..., :-1]  # the last class is "no object"
        return torch.cat([found.pred_boxes, scores], -1)


def _photo(data: Path, index: int, mean: tuple, std: tuple) -> Sample:
    picture = Image.open(data / "imagenet" / f"{index:03}.jpg").convert("RGB")
    image = (torch.from_numpy(np.array(picture)) / 255 - torch.tensor(mean)) / torch.tensor(std)
    return (image.permute(2, 0, 1)[None].contiguous(),)


def _imagenet(model: nn.Module, data: Path, mean: tuple, std: tuple) -> Workload:
    calibration = [_photo(data, index, mean, std) for index in CALIBRATION_PHOTOS]
    evaluation = [_photo(data, index, mean, std) for index in UNSEEN_PHOTOS]
    return Workload(model, calibration, evaluation, "top-1", torch.tensor(UNSEEN_PHOTOS))


def timm_classifier(name: str, data: Path) -> Workload:
    model = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
    return _imagenet(model, data, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])


def detector(name: str, data: Path) -> Workload:
    """The photos have no boxes, so it is scored against the float model's detections."""

    def photo(index: int) -> Sample:
        return _photo(data, index, timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)

    model = Detections(transformers.AutoModelForObjectDetection.from_pretrained(name))
    return Workload(model, list(map(photo, CALIBRATION_PHOTOS)), list(map(photo, UNSEEN_PHOTOS[::8])), "detections")


def mobilenet_v2(data: Path) -> Workload:
    model = torchvision.models.mobilenet_v2().eval()
    model.load_state_dict(torch.load(data / "mobilenet_v2-b0353104.pth"))
    return _imagenet(model, data, timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)


def vision_transformer(name: str, data: Path) -> Workload:
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return _imagenet(FirstOutput(model, "pixel_values"), data, (0.5,) * 3, (0.5,) * 3)


def labelled_sentences(path: Path) -> list[list[str]]:
    return [line.rsplit("\t", 1) for line in path.read_text(encoding="utf-8").splitlines()]


def sentences_of(path: Path) -> list[str]:
    """The file has spaces before punctuation and within contractions."""
    return [re.sub(r" (n't|'\w+|[,.!?])", r"\1", text) for text, _ in labelled_sentences(path)]


def sentiment_classifier(name: str, data: Path) -> Workload:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def encode(sentence: str) -> Sample:
        encoded = tokenizer(sentence, padding="max_length", truncation=True, max_length=TOKENS, return_tensors="pt")
        return encoded["input_ids"], encoded["attention_mask"]

    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    training, dev = (labelled_sentences(data / f"sst2-{part}.tsv") for part in ("calibration", "dev"))
    return Workload(
        FirstOutput(model, "input_ids", "attention_mask"),
        [encode(sentence) for sentence, _ in training[:CALIBRATION_SAMPLES]],
        [encode(sentence) for sentence, _ in dev],
        "top-1",
        torch.tensor([int(label) for _, label in dev]),
        [(encode(sentence), int(label)) for sentence, label in training],
    )


def language_model(name: str, data: Path) -> Workload:
    text = (data / "wikitext2-valid.txt").read_text(encoding="utf-8")[:200_000]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False)["input_ids"]
    windows = [(window.clone(),) for window in tokens.split(TOKENS, dim=1)[:-1]]
    half = len(windows) // 2
    calibration = windows[half :: half // CALIBRATION_SAMPLES][:CALIBRATION_SAMPLES]
    evaluation = windows[: half : half // TEXT_WINDOWS][:TEXT_WINDOWS]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    labels = torch.cat([window for (window,) in evaluation])
    return Workload(FirstOutput(model, "input_ids", use_cache=False), calibration, evaluation, "perplexity", labels)


def speech_encoder(name: str, data: Path) -> Workload:
    """The data folder has no audio, so espeak-ng reads its sentences aloud."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    sentences = [sentence for sentence, _ in labelled_sentences(data / "sst2-dev.tsv")]

    def clip(index: int) -> Sample:
        with tempfile.NamedTemporaryFile(suffix=".wav") as file:
            text = " ".join(sentences[3 * index : 3 * index + 3])
            subprocess.run(["espeak-ng", "--stdin", "-w", file.name], input=text.encode(), check=True)
            rate, sound = wavfile.read(file.name)
        sound = signal.resample_poly(sound / 32768, extractor.sampling_rate, rate)
        return (extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="pt")["input_features"],)

    clips = [clip(index) for index in range(CALIBRATION_SAMPLES + SPEECH_CLIPS)]
    encoder = transformers.WhisperModel.from_pretrained(name).encoder
    return Workload(FirstOutput(encoder, "input_features"), clips[:CALIBRATION_SAMPLES], clips[CALIBRATION_SAMPLES:])


def speech_recognizer(name: str, data: Path) -> Workload:
    """It hears sentences that are short enough for one clip, with silence after them."""
    processor = transformers.AutoProcessor.from_pretrained(name)
    sentences = [text for text in sentences_of(data / "sst2-dev.tsv") if re.fullmatch(r"[a-z,. ]{25,52}", text)]
    sentences = sentences[: CALIBRATION_SAMPLES + TRANSCRIBED_CLIPS]

    def clip(path: Path) -> Sample:
        sound = voice.samples_of(path)
        sound = F.pad(sound, (0, CLIP_SECONDS * voice.RATE - len(sound)))
        return (processor(sound, sampling_rate=voice.RATE, return_tensors="pt")["input_values"],)

    clips = list(map(clip, voice.spoken(sentences, cache_entry("short-sentences"))))
    return Workload(
        FirstOutput(transformers.AutoModelForCTC.from_pretrained(name), "input_values"),
        clips[:CALIBRATION_SAMPLES],
        clips[CALIBRATION_SAMPLES:],
        "word errors",
        transcripts=sentences[CALIBRATION_SAMPLES:],
        transcribe=lambda logits: processor.batch_decode(logits.argmax(-1)),
    )


WORKLOADS: dict[str, Callable[[Path], Workload]] = {
    "resnet18": functools.partial(timm_classifier, "timm/resnet18.a1_in1k"),
    "resnet50": functools.partial(timm_classifier, "timm/resnet50.a1_in1k"),
    "mobilenetv2": mobilenet_v2,
    "mobilenetv3-small": functools.partial(timm_classifier, "timm/mobilenetv3_small_100.lamb_in1k"),
    "efficientnet-b0": functools.partial(timm_classifier, "timm/efficientnet_b0.ra_in1k"),
    "detr": functools.partial(detector, "facebook/detr-resnet-50"),
    "distilbert": functools.partial(sentiment_classifier, "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "distilgpt2": functools.partial(language_model, "distilbert/distilgpt2"),
    "whisper-tiny": functools.partial(speech_encoder, "openai/whisper-tiny"),
    "wav2vec2": functools.partial(speech_recognizer, "facebook/wav2vec2-base-960h"),
    "vit-b16": functools.partial(vision_transformer, "google/vit-base-patch16-224"),
}
