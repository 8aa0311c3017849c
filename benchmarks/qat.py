"""What QAT gains on MobileNetV2 with per-tensor weights or DistilBERT with 4-bit ones, and what its steps cost.

python -m benchmarks.qat DATA accuracy
python -m benchmarks.qat DATA step --model distilbert

`step` uses only the public API, so with PYTHONPATH it also measures another release.
"""

import argparse
import random
import resource
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
import transformers
from PIL import Image
from torch import Tensor, nn

import xnnquant

BATCH, CALIBRATION_SAMPLES, TIMED_STEPS, TOKENS = 8, 32, 7, 40
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])

Sample = tuple[Tensor, ...]


def mobilenet(data: Path) -> nn.Module:
    model = torchvision.models.mobilenet_v2(dropout=0.0)
    model.load_state_dict(torch.load(data / "mobilenet_v2-b0353104.pth"))
    return model.eval()


def photos(data: Path, indices: list[int]) -> Tensor:
    pixels = np.stack([Image.open(data / "imagenet" / f"{index:03}.jpg").convert("RGB") for index in indices])
    return torch.from_numpy(pixels).div(255).sub_(MEAN).div_(STD).permute(0, 3, 1, 2).contiguous()


def quantizer(**options: object) -> xnnquant.XNNPACKQuantizer:
    return xnnquant.XNNPACKQuantizer().set_global(xnnquant.get_symmetric_quantization_config(**options))


def quantizer_for(name: str) -> xnnquant.XNNPACKQuantizer:
    four_bits = {"is_per_channel": True, "is_dynamic": True, "weight_qmin": -8, "weight_qmax": 7}
    return quantizer(**four_bits if name == "distilbert" else {})


@dataclass
class Task:
    model: nn.Module
    calibration: list[Sample]
    unseen: list[Sample]  # by calibration and by training
    draw: Callable[[], Sample]  # a batch to train on
    trains: Callable[[nn.Parameter], bool]
    rate: float


def photo_task(data: Path) -> Task:
    unseen, training = photos(data, list(range(1, 1000, 5))), photos(data, [n for n in range(1000) if n % 5 != 1])
    calibration = training[:: len(training) // CALIBRATION_SAMPLES]
    samples = ([(image,) for image in images.split(1)] for images in (calibration, unseen))
    return Task(mobilenet(data), *samples, lambda: (training[torch.randperm(800)[:BATCH]],), lambda _: True, 2e-5)


class Logits(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(SENTIMENT)
        self.eval()

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.model(ids, mask).logits


def sentence_task(data: Path) -> Task:
    """So few steps move no 4-bit weight to another integer, so only biases and norms train."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SENTIMENT)
    own, dev = (
        [line.rsplit("\t", 1)[0] for line in (data / f"sst2-{part}.tsv").read_text(encoding="utf-8").splitlines()]
        for part in ("calibration", "dev")
    )
    training = [sentence.split() for sentence in own + dev[::2]]

    def encode(sentences: list[str], length: int) -> Sample:
        found = tokenizer(sentences, padding="max_length", truncation=True, max_length=length, return_tensors="pt")
        return found["input_ids"], found["attention_mask"]

    def draw() -> Sample:
        chosen = random.sample(training, 2 * BATCH)
        return encode([" ".join(words[random.randrange(len(words) // 2 + 1) :]) for words in chosen], TOKENS // 2)

    samples = ([encode([each], TOKENS) for each in part] for part in (own[:CALIBRATION_SAMPLES], dev[1::2]))
    return Task(Logits(), *samples, draw, lambda parameter: parameter.dim() == 1, 2e-4)


def distil(student: nn.Module, task: Task, steps: int) -> None:
    """In eval mode, so without dropout, as the teacher runs."""
    parameters = [each for each in student.parameters() if each.requires_grad_(task.trains(each)).requires_grad]
    optimizer = torch.optim.Adam(parameters, task.rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, task.rate, steps, pct_start=0.1, cycle_momentum=False)
    for _ in range(steps):
        with torch.no_grad():
            wanted = task.model(*(batch := task.draw()))
        optimizer.zero_grad()
        F.mse_loss(student(*batch), wanted).backward()
        optimizer.step()
        schedule.step()


def accuracy(data: Path, name: str, steps: int) -> None:
    """On the runtime."""
    task = sentence_task(data) if name == "distilbert" else photo_task(data)
    model, example, chosen = task.model, task.calibration[0], quantizer_for(name)
    with torch.no_grad():
        exact = torch.cat([model(*sample) for sample in task.unseen])

    def show(label: str, result: xnnquant.QuantizedModel) -> None:
        logits = torch.cat([result(*sample) for sample in task.unseen])
        sqnr = 20 * (exact.norm() / (logits - exact).norm()).log10()
        agreement = (logits.argmax(1) == exact.argmax(1)).float().mean()
        print(f"{label}: {sqnr:.2f} dB, and float's top-1 on {agreement:.1%} of {len(exact)} samples", flush=True)

    prepared = xnnquant.prepare_qat(model, example, chosen, calibration=task.calibration)
    show("Step 0", xnnquant.convert(prepared))
    start = time.process_time()
    distil(prepared, task, steps)
    show(f"Step {steps}, after {(time.process_time() - start) / 60:.1f} CPU minutes", xnnquant.convert(prepared))
    show("quantize", xnnquant.quantize(model, example, task.calibration, quantizer=chosen))


def step(data: Path, name: str) -> None:
    """Forward and backward, in CPU time, and the peak memory of the whole process."""
    if name == "mobilenetv2":
        model, batch, chosen = mobilenet(data), photos(data, list(range(BATCH))), quantizer(is_per_channel=True)
    else:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(SENTIMENT)
        batch, chosen = torch.randint(model.config.vocab_size, (BATCH, 32)), quantizer_for(name)
    prepared, times = xnnquant.prepare_qat(model.train(), batch, chosen), []
    for _ in range(1 + TIMED_STEPS):
        start = time.process_time()
        prepared.zero_grad()
        outputs = prepared(batch)
        getattr(outputs, "logits", outputs).square().mean().backward()
        times.append(time.process_time() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{name}: first step {times[0]:.2f} s, then {statistics.median(times[1:]):.2f} s, peak {peak:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("figure", choices=["accuracy", "step"])
    parser.add_argument("--model", choices=["mobilenetv2", "distilbert"], default="mobilenetv2")
    parser.add_argument("--steps", type=int, default=150)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    random.seed(0)
    if arguments.figure == "accuracy":
        accuracy(arguments.data, arguments.model, arguments.steps)
    else:
        step(arguments.data, arguments.model)


if __name__ == "__main__":
    main()
