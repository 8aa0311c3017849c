"""What QAT gains on a trained MobileNetV2 with per-tensor weights, and what its steps cost.

python -m benchmarks.qat DATA accuracy
python -m benchmarks.qat DATA step --model distilbert

`step` uses only the public API, so with PYTHONPATH it also measures another release.
"""

import argparse
import resource
import statistics
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
import transformers
from PIL import Image
from torch import Tensor, nn

import xnnquant

BATCH, CALIBRATION_SAMPLES, TIMED_STEPS = 8, 32, 7
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def mobilenet(data: Path) -> nn.Module:
    model = torchvision.models.mobilenet_v2(dropout=0.0)
    model.load_state_dict(torch.load(data / "mobilenet_v2-b0353104.pth"))
    return model.eval()


def photos(data: Path, indices: list[int]) -> Tensor:
    pixels = np.stack([Image.open(data / "imagenet" / f"{index:03}.jpg").convert("RGB") for index in indices])
    return torch.from_numpy(pixels).div(255).sub_(MEAN).div_(STD).permute(0, 3, 1, 2).contiguous()


def quantizer(**options: object) -> xnnquant.XNNPACKQuantizer:
    return xnnquant.XNNPACKQuantizer().set_global(xnnquant.get_symmetric_quantization_config(**options))


def distil(student: nn.Module, teacher: nn.Module, images: Tensor, steps: int, rate: float) -> None:
    optimizer = torch.optim.Adam(student.train().parameters(), rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps, pct_start=0.1, cycle_momentum=False)
    for _ in range(steps):
        batch = images[torch.randperm(len(images))[:BATCH]]
        batch = batch.flip(-1) if torch.rand(()) < 0.5 else batch
        with torch.no_grad():
            wanted = teacher(batch)
        optimizer.zero_grad()
        F.mse_loss(student(batch), wanted).backward()
        optimizer.step()
        schedule.step()


def accuracy(data: Path, steps: int, rate: float) -> None:
    """On the runtime, with a fifth of the photos, which neither calibration nor training sees."""
    model = mobilenet(data)
    unseen, training = photos(data, list(range(1, 1000, 5))), photos(data, [n for n in range(1000) if n % 5 != 1])
    calibration = training[:: len(training) // CALIBRATION_SAMPLES].split(1)
    with torch.no_grad():
        exact = torch.cat([model(batch) for batch in unseen.split(BATCH)])

    def show(name: str, result: xnnquant.QuantizedModel) -> None:
        logits = torch.cat([result(image) for image in unseen.split(1)])
        sqnr = 20 * (exact.norm() / (logits - exact).norm()).log10()
        agreement = (logits.argmax(1) == exact.argmax(1)).float().mean()
        print(f"{name}: {sqnr:.2f} dB, and float's top-1 on {agreement:.1%} of {len(unseen)} photos", flush=True)

    show("quantize", xnnquant.quantize(model, calibration[0], calibration, quantizer=quantizer()))
    prepared = xnnquant.prepare_qat(model, calibration[0], quantizer(), calibration=calibration)
    show("Step 0", xnnquant.convert(prepared))
    start = time.process_time()
    distil(prepared, model, training, steps, rate)
    show(f"Step {steps}, after {(time.process_time() - start) / 60:.1f} CPU minutes", xnnquant.convert(prepared))


def step(data: Path, name: str) -> None:
    """Forward and backward, in CPU time, and the peak memory of the whole process."""
    if name == "mobilenetv2":
        model, batch, options = mobilenet(data), photos(data, list(range(BATCH))), {"is_per_channel": True}
    else:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(SENTIMENT)
        batch = torch.randint(model.config.vocab_size, (BATCH, 32))
        options = {"is_per_channel": True, "is_dynamic": True, "weight_qmin": -8, "weight_qmax": 7}
    prepared, times = xnnquant.prepare_qat(model.train(), batch, quantizer(**options)), []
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
    parser.add_argument("--model", choices=["mobilenetv2", "distilbert"], default="mobilenetv2", help="for step")
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--rate", type=float, default=2e-5)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if arguments.figure == "accuracy":
        accuracy(arguments.data, arguments.steps, arguments.rate)
    else:
        step(arguments.data, arguments.model)


if __name__ == "__main__":
    main()
