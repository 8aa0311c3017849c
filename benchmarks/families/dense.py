"""Models that predict for each place in an image: segmentation, detection and pose."""

from typing import Any

import torch
from timm.models import hrnet
from timm.models.resnet import BasicBlock
from torch import Tensor, nn
from torch.nn import functional
from torchvision import ops
from torchvision.models import detection, mobilenetv3, segmentation

from benchmarks.families.kit import Input, Maker, any_image, from_module, from_transformers

CLASSES = 3


def stem(channels: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, channels, 3, 4, 1), nn.ReLU())


class Features(nn.Module):
    """A backbone with the output that torchvision's DeepLab asks for."""

    def __init__(self) -> None:
        super().__init__()
        self.low, self.high = stem(16), nn.Conv2d(16, 16, 3, 2, 1)

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        return {"out": self.high(self.low(image))}


def lite_segmenter() -> nn.Module:
    """With a block of each stage of MobileNetV3. The head is so light that less would leave little but resizes."""
    settings, _ = mobilenetv3._mobilenet_v3_conf("mobilenet_v3_large", dilated=True)
    backbone = mobilenetv3.MobileNetV3([settings[index] for index in (0, 1, 3, 6, 10, 12)], 16)
    return segmentation.lraspp._lraspp_mobilenetv3(backbone, CLASSES)


def double_conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(ops.Conv2dNormActivation(inputs, outputs), ops.Conv2dNormActivation(outputs, outputs))


class UNet(nn.Module):
    """Goes up in both usual ways: by resizing to the skipped tensor, then by a transposed convolution."""

    def __init__(self) -> None:
        super().__init__()
        self.encode_fine, self.encode_middle, self.bottom = double_conv(3, 8), double_conv(8, 16), double_conv(16, 32)
        self.decode_middle, self.decode_fine = double_conv(48, 16), double_conv(16, 8)
        self.pool, self.up, self.head = nn.MaxPool2d(2), nn.ConvTranspose2d(16, 8, 2, 2), nn.Conv2d(8, CLASSES, 1)

    def forward(self, image: Tensor) -> Tensor:
        fine = self.encode_fine(image)
        middle = self.encode_middle(self.pool(fine))
        coarse = functional.interpolate(self.bottom(self.pool(middle)), middle.shape[-2:], mode="bilinear")
        middle = self.decode_middle(torch.cat([middle, coarse], 1))
        return self.head(self.decode_fine(torch.cat([fine, self.up(middle)], 1)))


class Pyramid(nn.Module):
    """A feature pyramid over three levels of a backbone, with the pooled level on top.

    It has the 64 channels of EfficientDet's smallest. Published ones have no fewer, and torchvision's has 256.
    """

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            [stem(16), *(ops.Conv2dNormActivation(width, 2 * width, 3, 2) for width in (16, 32))]
        )
        self.pyramid = ops.FeaturePyramidNetwork([16, 32, 64], 64, ops.feature_pyramid_network.LastLevelMaxPool())

    def forward(self, features: Tensor) -> list[Tensor]:
        levels = {}
        for name, stage in self.stages.named_children():
            levels[name] = features = stage(features)
        return list(self.pyramid(levels).values())


class Detector(nn.Module):
    """A feature pyramid and a detection head, without the post-processing that does not export."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.fine, self.coarse, self.head = stem(16), nn.Conv2d(16, 32, 3, 2, 1), head
        self.pyramid = ops.FeaturePyramidNetwork([16, 32], 32)
        # The heads start with tiny weights and a large bias, which would make the class scores all but constant.
        for module in head.modules():
            if isinstance(module, nn.Conv2d):
                module.reset_parameters()
                nn.init.kaiming_normal_(module.weight)

    def forward(self, image: Tensor) -> Any:
        fine = self.fine(image)
        return self.head(list(self.pyramid({"0": fine, "1": self.coarse(fine)}).values()))


def silu_conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Module:
    return ops.Conv2dNormActivation(inputs, outputs, kernel, stride, activation_layer=nn.SiLU)


class CrossStagePartial(nn.Module):
    """Half of the channels go through a residual bottleneck, and half go around it."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half = outputs // 2
        self.through, self.around = silu_conv(inputs, half), silu_conv(inputs, half)
        self.bottleneck = nn.Sequential(silu_conv(half, half), silu_conv(half, half, 3))
        self.merge = silu_conv(outputs, outputs)

    def forward(self, features: Tensor) -> Tensor:
        through = self.through(features)
        return self.merge(torch.cat([through + self.bottleneck(through), self.around(features)], 1))


class PyramidPooling(nn.Module):
    """YOLO's SPPF: one max pool three times in a row, with all the stages joined."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.narrow, self.merge = silu_conv(channels, channels // 2), silu_conv(2 * channels, channels)
        self.pool = nn.MaxPool2d(5, 1, 2)

    def forward(self, features: Tensor) -> Tensor:
        stages = [self.narrow(features)]
        for _ in range(3):
            stages.append(self.pool(stages[-1]))
        return self.merge(torch.cat(stages, 1))


class Yolo(nn.Module):
    """After YOLOv5: a box, its confidence and its classes for each cell of two levels."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(silu_conv(3, 16, 3, 2), silu_conv(16, 32, 3, 2), CrossStagePartial(32, 32))
        self.coarse = nn.Sequential(silu_conv(32, 32, 3, 2), PyramidPooling(32))
        self.up, self.neck = nn.Upsample(scale_factor=2), CrossStagePartial(64, 32)
        self.heads = nn.ModuleList(nn.Conv2d(32, 5 + CLASSES, 1) for _ in range(2))

    def forward(self, image: Tensor) -> Tensor:
        fine = self.fine(image)
        coarse = self.coarse(fine)
        levels = self.neck(torch.cat([self.up(coarse), fine], 1)), coarse
        cells = [head(level).flatten(2) for head, level in zip(self.heads, levels, strict=True)]
        return torch.cat(cells, 2).transpose(1, 2).sigmoid()


class HighResolution(nn.Module):
    """After HRNet: two resolutions side by side that exchange their features, then a heat map for each joint."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.transition = stem(16), ops.Conv2dNormActivation(16, 32, 3, 2)
        self.exchange = hrnet.HighResolutionModule(2, BasicBlock, [1, 1], [16, 32], [16, 32], "SUM")
        self.last = hrnet.HighResolutionModule(2, BasicBlock, [1, 1], [16, 32], [16, 32], "SUM", False)
        self.head = nn.Conv2d(16, 17, 1)

    def forward(self, image: Tensor) -> Tensor:
        fine = self.stem(image)
        return self.head(self.last(self.exchange([fine, self.transition(fine)]))[0])


TASKS: dict[str, dict[str, Maker]] = {
    "segmentation": {
        "U-Net": from_module(UNet, any_image(step=4)),
        "DeepLabV3": from_module(
            lambda: segmentation.DeepLabV3(Features(), segmentation.deeplabv3.DeepLabHead(16, CLASSES, (2, 4)))
        ),
        "LR-ASPP": from_module(lite_segmenter),
        "SegFormer": from_transformers(
            "SegformerForSemanticSegmentation",
            {"pixel_values": any_image(step=8)},
            num_encoder_blocks=2,
            depths=[1, 1],
            hidden_sizes=[32, 64],  # as in B0, the smallest
            sr_ratios=[2, 1],
            decoder_hidden_size=64,
        ),
    },
    "detection": {
        "FPN": from_module(Pyramid),
        "RetinaNet": from_module(lambda: Detector(detection.retinanet.RetinaNetHead(32, 2, CLASSES))),
        "FCOS": from_module(lambda: Detector(detection.fcos.FCOSHead(32, 1, CLASSES, num_convs=1))),
        "SSDLite": from_module(
            lambda: Detector(detection.ssdlite.SSDLiteHead([32, 32], [2, 2], CLASSES, nn.BatchNorm2d))
        ),
        "YOLOv5": from_module(Yolo, any_image(step=8)),
        "YOLOS": from_transformers(
            "YolosForObjectDetection",
            {"pixel_values": Input((1, 3, 128, 128))},
            hidden_size=192,  # as in the smallest
            intermediate_size=768,
            num_attention_heads=3,
            num_hidden_layers=1,
            image_size=[128, 128],
            num_detection_tokens=4,
        ),
    },
    "pose": {"HRNet": from_module(HighResolution, any_image(step=8))},
}
