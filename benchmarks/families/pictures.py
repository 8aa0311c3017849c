"""What apps do with a picture besides naming and finding things: embed, cut out, measure, read and enlarge it."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torchvision import ops

from benchmarks.families.kit import Axis, Family, Input, Maker, from_module, with_inputs

WIDTH = 128
TOWER = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
PHOTO = Input((1, 3, 128, 128))
PHOTO_FOR_PATCHES_OF_14 = Input((1, 3, 112, 112))
LINE_OF_TEXT = Input((1, 1, 32, Axis("width", 128, 64, step=4)))


class NamedOutput(nn.Module):
    """Gives a model of transformers a picture, and returns the one output that an app reads."""

    def __init__(self, model: nn.Module, output_name: str) -> None:
        super().__init__()
        self.model = model
        self.output_name = output_name

    def forward(self, picture: Tensor) -> Tensor:
        return getattr(self.model(pixel_values=picture), self.output_name)


def with_live_weights(model: nn.Module) -> nn.Module:
    """Libraries start layers with zeros, or with tiny weights and a large bias, which would hide their errors."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Linear) and module.weight.requires_grad:
            module.reset_parameters()
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
    for table in model.parameters():
        if table.dim() > 1 and not table.any():
            nn.init.normal_(table, std=0.02)
    return model


def reading(output_name: str, class_name: str, picture: Input, options: Callable[[], dict[str, Any]]) -> Maker:
    def build() -> nn.Module:
        model_class = getattr(transformers, class_name)
        return NamedOutput(with_live_weights(model_class(model_class.config_class(**options()))), output_name)

    return from_module(build, picture)


def contrastive_tower() -> dict[str, Any]:
    return {**TOWER, "intermediate_size": 4 * WIDTH, "image_size": 128, "patch_size": 16}


def dino() -> dict[str, Any]:
    """Its table of positions is for a larger picture, as the published one is, so the model resizes it."""
    return {**TOWER, "image_size": 224, "patch_size": 14}


def depth_anything() -> dict[str, Any]:
    backbone = {**dino(), "num_hidden_layers": 2, "out_indices": [1, 2], "reshape_hidden_states": False}
    return {
        "backbone_config": transformers.Dinov2Config(**backbone),
        "reassemble_hidden_size": WIDTH,
        "reassemble_factors": [4, 2],
        "neck_hidden_sizes": [32, 64],
        "fusion_hidden_size": 32,
        "head_hidden_size": 16,
        "depth_estimation_type": "metric",  # the other head ends in a ReLU, which random weights leave at zero
    }


def sam_encoder() -> dict[str, Any]:
    """One block attends within padded windows, and one over the whole picture."""
    blocks = {"num_hidden_layers": 2, "window_size": 7, "global_attn_indexes": [1]}
    return {**TOWER, **blocks, "image_size": 192, "output_channels": 64}


def vit_pose() -> dict[str, Any]:
    backbone = transformers.VitPoseBackboneConfig(**TOWER, image_size=[128, 96], out_indices=[1])
    return {"backbone_config": backbone, "num_labels": 17}


def vit_matte() -> dict[str, Any]:
    backbone = transformers.VitDetConfig(
        **TOWER,
        num_channels=4,
        image_size=128,
        window_size=4,
        window_block_indices=[0],
        residual_block_indices=[0],
        use_relative_position_embeddings=True,
        out_indices=[1],
    )
    decoder = {"convstream_hidden_sizes": [16, 32, 64], "fusion_hidden_sizes": [64, 32, 16, 16]}
    return {"backbone_config": backbone, "hidden_size": WIDTH, **decoder}


def swin2sr() -> dict[str, Any]:
    """The second block shifts its windows."""
    return {"image_size": 16, "embed_dim": 60, "depths": [2], "num_heads": [2], "window_size": 8}


class MasksForClicks(nn.Module):
    """SAM's prompt encoder and mask decoder, which an app runs again for each click."""

    def __init__(self) -> None:
        super().__init__()
        decoder = {"hidden_size": WIDTH, "mlp_dim": 512, "num_attention_heads": 4, "num_hidden_layers": 1}
        config = transformers.SamConfig(
            vision_config={**sam_encoder(), "num_pos_feats": WIDTH // 2, "initializer_range": 1.0},
            prompt_encoder_config={"hidden_size": WIDTH, "image_size": 256},
            mask_decoder_config=decoder,
        )
        self.model = with_live_weights(transformers.SamModel(config))
        del self.model.vision_encoder

    def forward(self, embeddings: Tensor, points: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        found = self.model(image_embeddings=embeddings, input_points=points, input_labels=labels)
        return found.pred_masks, found.iou_scores


def sam_decoder() -> Family:
    points = Input((1, 1, 2, 2), lambda shape: 256 * torch.rand(shape))
    labels = Input((1, 1, 2), lambda shape: torch.randint(2, shape))
    return with_inputs(MasksForClicks(), Input((1, WIDTH, 16, 16)), points, labels)


class TextRecognizer(nn.Module):
    """After CRNN, as in EasyOCR: convs leave one row of features, which an LSTM reads in both directions."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            ops.Conv2dNormActivation(1, 32),
            nn.MaxPool2d(2),
            ops.Conv2dNormActivation(32, 64),
            nn.MaxPool2d(2),
            ops.Conv2dNormActivation(64, 64),
            nn.MaxPool2d((2, 1)),
        )
        self.reader = nn.LSTM(64, 64, batch_first=True, bidirectional=True)
        self.characters = nn.Linear(128, 96)

    def forward(self, line: Tensor) -> Tensor:
        columns = self.features(line).mean(2).transpose(1, 2)
        return self.characters(self.reader(columns)[0]).log_softmax(-1)


TASKS: dict[str, dict[str, Maker]] = {
    "picture embedding": {
        "CLIP": reading("image_embeds", "CLIPVisionModelWithProjection", PHOTO, contrastive_tower),
        "SigLIP": reading("pooler_output", "SiglipVisionModel", PHOTO, contrastive_tower),
        "DINOv2": reading("last_hidden_state", "Dinov2Model", PHOTO_FOR_PATCHES_OF_14, dino),
    },
    "segmentation by clicks": {
        "SAM encoder": reading("last_hidden_state", "SamVisionModel", Input((1, 3, 192, 192)), sam_encoder),
        "SAM decoder": sam_decoder,
    },
    "depth": {
        "Depth Anything": reading(
            "predicted_depth", "DepthAnythingForDepthEstimation", PHOTO_FOR_PATCHES_OF_14, depth_anything
        )
    },
    "pose": {"ViTPose": reading("heatmaps", "VitPoseForPoseEstimation", Input((1, 3, 128, 96)), vit_pose)},
    "matting": {"ViTMatte": reading("alphas", "VitMatteForImageMatting", Input((1, 4, 128, 128)), vit_matte)},
    "text recognition": {"CRNN": from_module(TextRecognizer, LINE_OF_TEXT)},
    "super-resolution": {
        "Swin2SR": reading("reconstruction", "Swin2SRForImageSuperResolution", Input((1, 3, 16, 24)), swin2sr)
    },
}
