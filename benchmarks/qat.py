"""When QAT pays: on a new task, and on a network that static int8 harms. And what its steps cost.

python -m benchmarks.qat DATA transfer
python -m benchmarks.qat DATA recovery
python -m benchmarks.qat DATA step

Each accuracy is measured on the runtime, on samples that neither calibration nor training saw.
"""

import argparse
import copy
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torchvision.transforms import v2

import xnnquant
from benchmarks.memory import peak_megabytes
from xnnquant.errors import quietly

CALIBRATION_SAMPLES, SEEDS, TIMED_STEPS = 32, 3, 7
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def mobilenet_v2(data: Path) -> nn.Module:
    model = torchvision.models.mobilenet_v2(dropout=0.0)
    model.load_state_dict(torch.load(data / "mobilenet_v2-b0353104.pth"))
    return model.eval()


def photos(data: Path, indices: Tensor) -> Tensor:
    pixels = np.stack([Image.open(data / "imagenet" / f"{index:03}.jpg").convert("RGB") for index in indices.tolist()])
    return torch.from_numpy(pixels).div(255).sub_(MEAN).div_(STD).permute(0, 3, 1, 2).contiguous()


def static(**options: bool) -> xnnquant.XNNPACKQuantizer:
    return xnnquant.XNNPACKQuantizer().set_global(xnnquant.get_symmetric_quantization_config(True, **options))


def train(groups: list[dict], loss: Callable[[], Tensor], steps: int) -> float:
    """Returns the processor's minutes."""
    start, optimizer = time.process_time(), torch.optim.Adam(groups)
    rates = [group["lr"] for group in groups]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, steps, pct_start=0.1, cycle_momentum=False)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        schedule.step()
    return (time.process_time() - start) / 60


@torch.no_grad()
def top1(model: nn.Module | xnnquant.QuantizedModel, images: Tensor, labels: Tensor) -> float:
    if isinstance(model, xnnquant.QuantizedModel):
        model.to_pte(min_sqnr=-math.inf)
    return 100 * float((torch.cat([model(image) for image in images.split(1)]).argmax(1) == labels).float().mean())


def transfer(data: Path, steps: int) -> None:
    """MobileNetV2 gets a new head, and learns handwritten digits. Both ways see the same batches."""
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = F.interpolate(pixels.float().view(-1, 1, 8, 8) / 4 - 2, 64, mode="bilinear").repeat(1, 3, 1, 1)
    rows = []
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        seen, unseen = torch.randperm(len(labels)).split(1000)
        model, calibration = mobilenet_v2(data), images[seen[:CALIBRATION_SAMPLES]].split(1)
        model.classifier[1] = nn.Linear(1280, 10).eval()

        def fine_tuned(model: nn.Module, seen: Tensor = seen, seed: int = seed) -> float:
            """Batch norm's statistics stay frozen."""
            batches = iter(seen[torch.randint(len(seen), (steps, 16), generator=torch.manual_seed(seed))])
            groups = [
                {"params": model.features.parameters(), "lr": 1e-4},
                {"params": model.classifier.parameters(), "lr": 3e-3},
            ]
            return train(groups, lambda: F.cross_entropy(model(images[rows := next(batches)]), labels[rows]), steps)

        prepared = xnnquant.prepare_qat(model, calibration[0], calibration=calibration)
        minutes = fine_tuned(in_float := copy.deepcopy(model)), fine_tuned(prepared.train())
        results = in_float, xnnquant.quantize(in_float, calibration[0], calibration), xnnquant.convert(prepared)
        rows.append([*(top1(each, images[unseen], labels[unseen]) for each in results), *minutes])
        print(f"Seed {seed}: {rows[-1]}", flush=True)
    means = (statistics.mean(column) for column in zip(*rows, strict=True))
    print("Float {:.2f}%, then quantize {:.2f}%, QAT {:.2f}%; CPU minutes: float {:.1f}, QAT {:.1f}".format(*means))


def recovery(data: Path, steps: int) -> None:
    """MobileNetV3-Small in static int8 distils from its float self, on views of half the photos, without labels."""
    model = timm.create_model("hf_hub:timm/mobilenetv3_small_100.lamb_in1k", pretrained=True).eval()
    seen, unseen = photos(data, torch.arange(0, 1000, 2)), photos(data, labels := torch.arange(1, 1000, 2))
    calibration = seen[:: len(seen) // CALIBRATION_SAMPLES][:CALIBRATION_SAMPLES].split(1)
    view = v2.Compose([v2.RandomResizedCrop(224, (0.4, 1)), v2.RandomHorizontalFlip()])
    print(f"Float: {top1(model, unseen, labels):.1f}%")
    rounded = xnnquant.quantize(model, calibration[0], calibration, quantizer=static())
    print(f"quantize: {top1(rounded, unseen, labels):.1f}%", flush=True)
    prepared = xnnquant.prepare_qat(model, calibration[0], static(learn_ranges=True), calibration=calibration)

    def loss() -> Tensor:
        batch = torch.stack([view(image) for image in seen[torch.randint(len(seen), [8])]])
        with torch.no_grad():
            wanted = model(batch)
        return F.mse_loss(prepared(batch), wanted)

    ranges = list(prepared.xnnquant.parameters())
    weights = [each for name, each in prepared.named_parameters() if not name.startswith("xnnquant.")]
    minutes = train([{"params": weights, "lr": 2e-5}, {"params": ranges, "lr": 5e-3}], loss, steps)
    print(f"QAT, after {minutes:.1f} CPU minutes: {top1(xnnquant.convert(prepared), unseen, labels):.1f}%")


def step(data: Path, _: int) -> None:
    """MobileNetV2's forward and backward pass on 8 photos, in CPU time, beside the float model's."""
    model, batch = mobilenet_v2(data).train(), photos(data, torch.arange(8))
    for name, each in {"float": model, "QAT": xnnquant.prepare_qat(model, batch)}.items():
        times = []
        for _ in range(1 + TIMED_STEPS):
            start = time.process_time()
            each.zero_grad()
            each(batch).square().mean().backward()
            times.append(time.process_time() - start)
        print(f"{name}: {statistics.median(times[1:]):.2f} s, peak {peak_megabytes():.0f} MB")


FIGURES = {"transfer": (transfer, 150), "recovery": (recovery, 600), "step": (step, 0)}


@quietly()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("figure", choices=FIGURES)
    parser.add_argument("--steps", type=int)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    measure, steps = FIGURES[arguments.figure]
    measure(arguments.data, arguments.steps or steps)


if __name__ == "__main__":
    main()
