"""Models of video."""

from torch import nn
from torchvision.models.video import resnet

from benchmarks.families.kit import TRANSFORMER, Input, Maker, from_module, from_transformers


def r2plus1d() -> nn.Module:
    """The stem and the first two stages, with one block each."""
    model = resnet.VideoResNet(resnet.BasicBlock, [resnet.Conv2Plus1D] * 4, [1, 1, 1, 1], resnet.R2Plus1dStem)
    model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(128, 100)
    return model


TASKS: dict[str, dict[str, Maker]] = {
    "video classification": {
        "R(2+1)D": from_module(r2plus1d, Input((1, 3, 4, 24, 24))),
        "VideoMAE": from_transformers(
            "VideoMAEForVideoClassification",
            {"pixel_values": Input((1, 4, 3, 64, 64))},
            **TRANSFORMER,
            image_size=64,
            num_frames=4,
            num_labels=100,
        ),
    }
}
