"""Quantize a MobileNetV2 that takes a camera's frame as it comes: uint8, height by width by channels.

The app passes the bytes, and the program scales and normalizes them.
"""

import argparse
from pathlib import Path

import timm
import torch
from sklearn.datasets import load_sample_images
from torch import Tensor, nn
from torchvision.transforms import v2

import xnnquant


class FromCamera(nn.Module):
    """Write the normalization as you would in training. xnnquant finds its fast form."""

    def __init__(self, network: nn.Module, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))

    def forward(self, frame: Tensor) -> Tensor:
        image = frame.permute(2, 0, 1).unsqueeze(0).float() / 255
        return self.network((image - self.mean) / self.std)


def frames(count: int, size: int) -> list[Tensor]:
    """Random views of the two photos that scikit-learn ships. Calibrate on your own camera's frames."""
    photos = [torch.tensor(photo).permute(2, 0, 1) for photo in load_sample_images().images]
    view = v2.Compose([v2.RandomResizedCrop(size, scale=(0.2, 1)), v2.RandomHorizontalFlip()])
    return [view(photos[index % 2]).permute(1, 2, 0).contiguous() for index in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf_hub:timm/mobilenetv2_100.ra_in1k", help="any name that timm takes")
    parser.add_argument("--output", type=Path, default=Path("camera.pte"))
    arguments = parser.parse_args()
    torch.manual_seed(0)
    network = timm.create_model(arguments.model, pretrained=True)
    model = FromCamera(network, network.pretrained_cfg["mean"], network.pretrained_cfg["std"]).eval()
    size = network.pretrained_cfg["input_size"][-1]
    calibration, unseen = frames(32, size), frames(16, size)

    result = xnnquant.quantize(model, calibration[0], calibration)
    result.save(arguments.output)

    with torch.no_grad():
        same = sum(bool(result(frame).argmax() == model(frame).argmax()) for frame in unseen)
    print(f"The same answer as the float model on {same} of {len(unseen)} frames of uint8 {list(unseen[0].shape)}")
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
