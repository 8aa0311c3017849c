"""Train a small depthwise network on scikit-learn's digits, fine-tune it with QAT, and ship the .pte.

python examples/qat_digits.py
torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/qat_digits.py
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import xnnquant

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
TRAINING_IMAGES = 1200


def unit(inputs: int, outputs: int, kernel: int, **options: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False, **options)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU6())


def network() -> nn.Module:
    body = unit(1, 16, 3), unit(16, 16, 3, groups=16, stride=2), unit(16, 32, 1), unit(32, 32, 3, groups=32)
    return nn.Sequential(*body, unit(32, 32, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int, rate: float) -> None:
    wrapped = nn.parallel.DistributedDataParallel(model) if RANKS > 1 else model
    optimizer = torch.optim.Adam(wrapped.train().parameters(), rate)
    for epoch in range(epochs):
        optimizer.param_groups[0]["lr"] = rate * (1 - epoch / epochs)
        shard = torch.randperm(len(labels))[: len(labels) // RANKS * RANKS][RANK::RANKS]
        for rows in shard.split(64 // RANKS):
            optimizer.zero_grad()
            F.cross_entropy(wrapped(images[rows]), labels[rows]).backward()
            optimizer.step()
    model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("digits.pte"))
    output = parser.parse_args().output
    if RANKS > 1:
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    pixels, classes = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(classes))
    images, test_images = (pixels[order].float().view(-1, 1, 8, 8) / 8 - 1).split(TRAINING_IMAGES)
    labels, test_labels = classes[order].split(TRAINING_IMAGES)

    model = network()
    train(model, images, labels, epochs=10, rate=1e-2)

    config = xnnquant.get_symmetric_quantization_config(is_per_channel=True, is_qat=True)
    prepared = xnnquant.prepare_qat(model, images[:1], xnnquant.XNNPACKQuantizer().set_global(config))
    train(prepared, images, labels, epochs=2, rate=1e-3)
    xnnquant.freeze_observers(prepared)
    xnnquant.freeze_batch_norm(prepared)
    train(prepared, images, labels, epochs=1, rate=2e-4)

    if RANK == 0:
        result = xnnquant.convert(prepared)
        result.save(output)
        for name, run in (("float", model), ("int8", result)):
            correct = sum(
                int(run(image[None]).argmax() == label) for image, label in zip(test_images, test_labels, strict=True)
            )
            print(f"{name}: {100 * correct / len(test_labels):.1f}% correct")
        print(f"Wrote {output}")
    if RANKS > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
