"""Quantize a pretrained ResNet-18, and compare its program with the float one on the ExecuTorch runtime."""

import argparse
from pathlib import Path

import timm
import torch
from sklearn.datasets import load_sample_images
from torchvision.transforms import v2

import xnnquant


def crops(model: torch.nn.Module, count: int) -> list[torch.Tensor]:
    """Random views of the two photos that scikit-learn ships."""
    photos = [torch.tensor(photo).permute(2, 0, 1) / 255 for photo in load_sample_images().images]
    normalize = v2.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    view = v2.Compose([v2.RandomResizedCrop(224, scale=(0.2, 1)), v2.RandomHorizontalFlip(), normalize])
    return [view(photos[index % 2])[None].contiguous() for index in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf_hub:timm/resnet18.a1_in1k", help="any name that timm takes")
    parser.add_argument("--output", type=Path, default=Path("resnet18.pte"))
    parser.add_argument(
        "--verify-on", action="append", default=[], metavar="CPU", help="such as cortex-a76; needs qemu"
    )
    arguments = parser.parse_args()
    output = arguments.output
    torch.manual_seed(0)
    model = timm.create_model(arguments.model, pretrained=True).eval()
    calibration, unseen = crops(model, 32), crops(model, 32)

    result = xnnquant.quantize(model, calibration[0], calibration, validation=unseen)
    result.save(output, verify_on=arguments.verify_on)
    print(result.report.summary, result.report.program, f"Wrote {output}", sep="\n\n")


if __name__ == "__main__":
    main()
