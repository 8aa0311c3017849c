"""Detectors as their libraries export them, with the decoding of their boxes."""

import os
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torchvision import ops
from torchvision.models.detection import faster_rcnn, mask_rcnn

from benchmarks.families.kit import Family, Input, Maker, fit_batch_norm, from_module, with_inputs
from benchmarks.families.pictures import with_live_weights

CLASSES = 20
PHOTO = Input((1, 3, 128, 160))
QUERIES = 30


def yolo(file_name: str) -> nn.Module:
    """The blocks and the head of one of ultralytics' own descriptions, on two levels in place of three."""
    os.environ["YOLO_OFFLINE"] = "true"  # or the import looks for a network
    from ultralytics.nn import tasks

    description = tasks.yaml_model_load(file_name)
    backbone = description["backbone"]
    upsample, _, fine_block, *_, coarse_block, head = description["head"]
    description["backbone"] = [backbone[index] for index in (0, 1, 2, 3, 5, 9, 10)]
    description["head"] = [
        upsample,
        [[-1, 3], 1, "Concat", [1]],
        [-1, 1, fine_block[2], [256, False]],
        [6, 1, coarse_block[2], [512, False]],
        [[9, 10], *head[1:]],
    ]
    description["scales"] = {"n": [0.5, 0.25, 512]}
    description["nc"] = CLASSES
    model = tasks.DetectionModel(description, verbose=False)
    model.model[-1].export = True
    model.model[-1].max_det = QUERIES
    if description.get("end2end"):
        model.model[-1].end2end = True
    return with_live_weights(model)


class OnePicture(nn.Module):
    """Hides the arguments with which ultralytics' models also train."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, picture: Tensor) -> Any:
        return self.model(picture)


def from_ultralytics(file_name: str) -> Maker:
    def make() -> Family:
        model = OnePicture(yolo(file_name))
        fit_batch_norm(model, torch.cat([PHOTO.draw() for _ in range(4)]))
        model(PHOTO.draw())  # the head keeps its anchors from its first call
        return with_inputs(model, PHOTO)

    return make


class ScoresAndBoxes(nn.Module):
    """For each query of a detector of transformers, the logits of its classes and its box."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = with_live_weights(model)

    def forward(self, picture: Tensor) -> tuple[Tensor, Tensor]:
        found = self.model(pixel_values=picture)
        return found.logits, found.pred_boxes


_TRANSFORMER = {
    "d_model": 64,
    "num_labels": CLASSES,
    "num_queries": QUERIES,
    "num_feature_levels": 2,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 256,
    "decoder_ffn_dim": 256,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
}
_HYBRID_ENCODER = {
    **_TRANSFORMER,
    "encoder_hidden_dim": 64,
    "encoder_in_channels": [64, 128],
    "decoder_in_channels": [64, 64],
    "feat_strides": [8, 16],
    "encode_proj_layers": [1],
    "num_denoising": 0,
    "freeze_backbone_batch_norms": False,
}
_RESNET = {
    "embedding_size": 32,
    "hidden_sizes": [32, 64, 128],
    "depths": [1, 1, 1],
    "layer_type": "basic",
    "out_indices": [2, 3],
}


def rt_detr() -> nn.Module:
    config = transformers.RTDetrConfig(backbone_config=transformers.RTDetrResNetConfig(**_RESNET), **_HYBRID_ENCODER)
    return ScoresAndBoxes(transformers.RTDetrForObjectDetection(config))


def d_fine() -> nn.Module:
    backbone = transformers.HGNetV2Config(
        depths=[1, 1, 1],
        hidden_sizes=[32, 64, 128],
        stem_channels=[3, 16, 16],
        stage_in_channels=[16, 32, 64],
        stage_mid_channels=[16, 32, 64],
        stage_out_channels=[32, 64, 128],
        stage_num_blocks=[1, 1, 1],
        stage_numb_of_layers=[2, 2, 2],
        stage_downsample=[False, True, True],
        stage_downsample_strides=[2, 2, 2],
        stage_light_block=[False, False, True],
        stage_kernel_size=[3, 3, 5],
        use_learnable_affine_block=True,
        out_indices=[2, 3],
    )
    config = transformers.DFineConfig(
        backbone_config=backbone, decoder_n_points=[3, 6], depth_mult=0.34, tie_word_embeddings=False, **_HYBRID_ENCODER
    )
    return ScoresAndBoxes(transformers.DFineForObjectDetection(config))


def deformable_detr() -> nn.Module:
    backbone = transformers.ResNetConfig(**_RESNET)
    config = transformers.DeformableDetrConfig(backbone_config=backbone, tie_word_embeddings=False, **_TRANSFORMER)
    return ScoresAndBoxes(transformers.DeformableDetrForObjectDetection(config))


class RegionHeads(nn.Module):
    """Mask R-CNN's second stage: the class, the box and the mask of each proposed region of a feature map."""

    def __init__(self, channels: int = 64) -> None:
        super().__init__()
        self.box_head = faster_rcnn.TwoMLPHead(channels * 7 * 7, 128)
        self.box_predictor = faster_rcnn.FastRCNNPredictor(128, CLASSES)
        self.mask_head = mask_rcnn.MaskRCNNHeads(channels, [channels] * 4, 1)
        self.mask_predictor = mask_rcnn.MaskRCNNPredictor(channels, channels, CLASSES)

    def forward(self, features: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits, offsets = self.box_predictor(self.box_head(ops.roi_align(features, [boxes], 7, 1 / 8, 2)))
        masks = self.mask_predictor(self.mask_head(ops.roi_align(features, [boxes], 14, 1 / 8, 2)))
        return logits.softmax(-1), offsets, masks.sigmoid()


def random_boxes(shape: list[int]) -> Tensor:
    corners = 96 * torch.rand(shape[0], 2)
    return torch.cat([corners, corners + 16 + 48 * torch.rand(shape[0], 2)], 1)


TASKS: dict[str, dict[str, Maker]] = {
    "detection": {
        "YOLO11": from_ultralytics("yolo11n.yaml"),
        "YOLO26": from_ultralytics("yolo26n.yaml"),
        "RT-DETR": from_module(rt_detr, PHOTO),
        "D-FINE": from_module(d_fine, PHOTO),
        "Deformable DETR": from_module(deformable_detr, PHOTO),
    },
    "instance segmentation": {
        "YOLO11-seg": from_ultralytics("yolo11n-seg.yaml"),
        "YOLO26-seg": from_ultralytics("yolo26n-seg.yaml"),
        "Mask R-CNN heads": lambda: with_inputs(RegionHeads(), Input((1, 64, 20, 20)), Input((8, 4), random_boxes)),
    },
    "pose": {
        "YOLO11-pose": from_ultralytics("yolo11n-pose.yaml"),
        "YOLO26-pose": from_ultralytics("yolo26n-pose.yaml"),
    },
}
