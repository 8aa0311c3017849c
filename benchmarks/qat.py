"""When QAT pays: on a new task, with coarse weights, and with activations that int8 harms. And what its steps cost.

python -m benchmarks.qat DATA transfer [--seeds SEED ...]
python -m benchmarks.qat DATA weights
python -m benchmarks.qat DATA activations
python -m benchmarks.qat DATA step

Each accuracy is measured on the runtime, on samples that neither calibration nor training saw.
"""

import argparse
import copy
import math
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
import torchvision
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as stock
from PIL import Image
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torchvision.transforms import v2

import xnnquant
from xnnquant.errors import quietly

CALIBRATION_SAMPLES, TIMED_STEPS = 32, 7
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def mobilenet_v2(data: Path) -> nn.Module:
    model = torchvision.models.mobilenet_v2(dropout=0.0)
    model.load_state_dict(torch.load(data / "mobilenet_v2-b0353104.pth"))
    return model.eval()


def photos(data: Path, indices: Tensor) -> Tensor:
    pixels = np.stack([Image.open(data / "imagenet" / f"{index:03}.jpg").convert("RGB") for index in indices.tolist()])
    return torch.from_numpy(pixels).div(255).sub_(MEAN).div_(STD).permute(0, 3, 1, 2).contiguous()


def static(**options: Any) -> xnnquant.XNNPACKQuantizer:
    return xnnquant.XNNPACKQuantizer().set_global(xnnquant.get_symmetric_quantization_config(**options))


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


class Digits:
    """MobileNetV2 with a new head, and handwritten digits for it to learn. Batch norm's statistics stay frozen."""

    def __init__(self, data: Path, seed: int) -> None:
        self.seed, (pixels, self.labels) = seed, map(torch.tensor, load_digits(return_X_y=True))
        self.images = F.interpolate(pixels.float().view(-1, 1, 8, 8) / 4 - 2, 64, mode="bilinear").repeat(1, 3, 1, 1)
        self.seen, self.unseen = torch.randperm(len(pixels), generator=torch.manual_seed(seed)).split(1000)
        self.model, self.calibration = mobilenet_v2(data), self.images[self.seen[:CALIBRATION_SAMPLES]].split(1)
        self.model.classifier[1] = nn.Linear(1280, 10).eval()

    def fine_tune(self, model: nn.Module, steps: int) -> float:
        """Each model gets the same batches."""
        batches = iter(self.seen[torch.randint(len(self.seen), (steps, 16), generator=torch.manual_seed(self.seed))])
        parts = {model.features: 1e-4, model.classifier: 3e-3}
        groups = [{"params": part.parameters(), "lr": rate} for part, rate in parts.items()]
        return train(groups, lambda: F.cross_entropy(model(self.images[at := next(batches)]), self.labels[at]), steps)

    def top1(self, model: nn.Module | xnnquant.QuantizedModel) -> float:
        return top1(model, self.images[self.unseen], self.labels[self.unseen])


def transfer(data: Path, steps: int, seeds: Sequence[int] = range(6)) -> None:
    """With the default precisions. Training is chaotic, so one seed says little of which way is better."""
    rows = []
    for task in (Digits(data, seed) for seed in seeds):
        example, in_float = task.calibration[0], copy.deepcopy(task.model)
        prepared = xnnquant.prepare_qat(task.model, example, calibration=task.calibration).train()
        minutes = task.fine_tune(in_float, steps), task.fine_tune(prepared, steps)
        results = in_float, xnnquant.quantize(in_float, example, task.calibration), xnnquant.convert(prepared)
        rows.append([*map(task.top1, results), *minutes])
        print(f"Seed {task.seed}: {', '.join(f'{each:.2f}' for each in rows[-1])}", flush=True)
    means = (statistics.mean(column) for column in zip(*rows, strict=True))
    print("Float {:.2f}%, then quantize {:.2f}%, QAT {:.2f}%; CPU minutes: float {:.1f}, QAT {:.1f}".format(*means))
    if len(gains := [qat - rounded for _, rounded, qat, *_ in rows]) > 1:
        error = statistics.stdev(gains) / len(gains) ** 0.5
        print(f"QAT gains {statistics.mean(gains):+.2f} points, with a standard error of {error:.2f}")


def weights(data: Path, steps: int) -> None:
    """The model that has learnt the digits, with 7 levels and one scale for each weight."""
    task, chosen = Digits(data, 0), static(weight_qmin=-3, weight_qmax=3)
    task.fine_tune(task.model, steps)
    rounded = xnnquant.quantize(task.model, task.calibration[0], task.calibration, quantizer=chosen)
    print(f"Float: {task.top1(task.model):.1f}%\nquantize: {task.top1(rounded):.1f}%", flush=True)
    prepared = xnnquant.prepare_qat(task.model, task.calibration[0], chosen, calibration=task.calibration)
    minutes = task.fine_tune(prepared.train(), steps)
    print(f"QAT, after {minutes:.1f} CPU minutes: {task.top1(xnnquant.convert(prepared)):.1f}%")


def activations(data: Path, steps: int) -> None:
    """MobileNetV3-Small in static int8 distils from its float self, on views of half the photos, without labels."""
    model = timm.create_model("hf_hub:timm/mobilenetv3_small_100.lamb_in1k", pretrained=True).eval()
    seen, unseen = photos(data, torch.arange(0, 1000, 2)), photos(data, labels := torch.arange(1, 1000, 2))
    calibration = seen[:: len(seen) // CALIBRATION_SAMPLES][:CALIBRATION_SAMPLES].split(1)
    view = v2.Compose([v2.RandomResizedCrop(224, (0.4, 1)), v2.RandomHorizontalFlip()])
    print(f"Float: {top1(model, unseen, labels):.1f}%")
    rounded = xnnquant.quantize(model, calibration[0], calibration, quantizer=static(is_per_channel=True))
    print(f"quantize: {top1(rounded, unseen, labels):.1f}%", flush=True)
    prepared = xnnquant.prepare_qat(model, calibration[0], static(is_per_channel=True), calibration=calibration)

    def loss() -> Tensor:
        batch = torch.stack([view(image) for image in seen[torch.randint(len(seen), [8])]])
        with torch.no_grad():
            wanted = model(batch)
        return F.mse_loss(prepared(batch), wanted)

    rates = {True: 3e-5, False: 3e-4}  # of the weights, and of the biases and norms
    groups = [{"params": [p for p in prepared.parameters() if (p.dim() > 1) == key], "lr": rates[key]} for key in rates]
    minutes = train(groups, loss, steps)
    print(f"QAT, after {minutes:.1f} CPU minutes: {top1(xnnquant.convert(prepared), unseen, labels):.1f}%")


def trainable_forms(model: nn.Module, batch: Tensor, *, is_dynamic: bool) -> dict[str, nn.Module]:
    """The model in float, and prepared with one config in three ways."""
    options = {"is_per_channel": True, "is_qat": True, "is_dynamic": is_dynamic}
    theirs = stock.XNNPACKQuantizer().set_global(stock.get_symmetric_quantization_config(**options))
    ours = xnnquant.XNNPACKQuantizer().set_global(xnnquant.get_symmetric_quantization_config(**options))

    def exported() -> nn.Module:
        return torch.export.export(copy.deepcopy(model), (batch,)).module()

    return {
        "float": model,
        "stock": xnnquant.prepare_qat_pt2e(exported(), theirs),
        "prepare_qat_pt2e": xnnquant.prepare_qat_pt2e(exported(), ours),
        "prepare_qat": xnnquant.prepare_qat(model, batch, ours),
    }


def step_seconds(forms: dict[str, nn.Module], batch: Tensor) -> dict[str, float]:
    """The median CPU time of a forward and backward pass. The forms take turns, so that other load hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in forms}
    for _ in range(1 + TIMED_STEPS):
        for name, form in forms.items():
            start = time.process_time()
            form.zero_grad()
            form(batch).square().mean().backward()
            times[name].append(time.process_time() - start)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def step(data: Path, _: int) -> None:
    """A training step on four photos, for a static CNN and a dynamic transformer, beside float's and stock's."""
    batch = photos(data, torch.arange(4))
    transformer = timm.create_model("hf_hub:timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", pretrained=True)
    for name, model in {"MobileNetV2": mobilenet_v2(data), "ViT-Tiny": transformer}.items():
        forms = trainable_forms(model.train(), batch, is_dynamic=model is transformer)
        print(f"{name}:", ", ".join(f"{form} {each:.2f} s" for form, each in step_seconds(forms, batch).items()))


FIGURES = {"transfer": (transfer, 400), "weights": (weights, 400), "activations": (activations, 400), "step": (step, 0)}


@quietly()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("figure", choices=FIGURES)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seeds", type=int, nargs="+", help="for transfer")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    measure, steps = FIGURES[arguments.figure]
    if arguments.seeds and measure is not transfer:
        parser.error("only transfer takes --seeds")
    measure(arguments.data, arguments.steps or steps, **({"seeds": arguments.seeds} if arguments.seeds else {}))


if __name__ == "__main__":
    main()
