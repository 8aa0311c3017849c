"""Small members of real model families. Each is a model, and a function that draws its inputs.

They are shallow, since lowering takes time for each operator, but have every kind of block of their family.
"""

import functools
from collections.abc import Callable
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch import nn
from torchvision.models import detection, segmentation

from benchmarks.workloads import FirstOutput, Sample, fit_batch_norm

Family = tuple[nn.Module, Callable[[], Sample]]
ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64}
TEXT = {**ENCODER, "vocab_size": 100}
SEQ2SEQ = {"d_model": 32, "vocab_size": 100} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 64))
}


def on_images(make: Callable[[], nn.Module], size: int = 64) -> Family:
    model = make()
    fit_batch_norm(model, torch.randn(16, 3, size, size))
    return model, lambda: (torch.randn(1, 3, size, size),)


def vision(make: Callable[[], nn.Module], size: int = 64) -> Callable[[], Family]:
    return functools.partial(on_images, make, size)


def from_timm(name: str, size: int = 64, **options: Any) -> Callable[[], Family]:
    return vision(lambda: timm.create_model(name, num_classes=10, **options), size)


def words(length: int = 12) -> torch.Tensor:
    return torch.randint(3, 100, (1, length))


INPUTS: dict[str, Callable[[], torch.Tensor]] = {
    "input_ids": words,
    "decoder_input_ids": lambda: words(5),
    "attention_mask": lambda: (torch.arange(12) < torch.randint(6, 13, ())).long()[None],
    "pixel_values": lambda: torch.randn(1, 3, 64, 64),
    "input_values": lambda: torch.randn(1, 1600),
    "input_features": lambda: torch.randn(1, 80, 40),
}


def from_transformers(kind: str, inputs: str = "input_ids attention_mask", **options: Any) -> Callable[[], Family]:
    def make() -> Family:
        model_class = getattr(transformers, kind)
        config = model_class.config_class(**options)
        config.use_cache = False
        names = inputs.split()
        return FirstOutput(model_class(config), *names), lambda: tuple(INPUTS[name]() for name in names)

    return make


def resnet(block: type = torchvision.models.resnet.BasicBlock, **options: Any) -> nn.Module:
    return torchvision.models.ResNet(block, [1, 1, 1, 1], num_classes=10, **options)


def stem(channels: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, channels, 3, 4, 1), nn.ReLU())


class Detector(nn.Module):
    """A feature pyramid and a detection head, without the post-processing that does not export."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.fine, self.coarse, self.head = stem(16), nn.Conv2d(16, 32, 3, 2, 1), head
        self.pyramid = torchvision.ops.FeaturePyramidNetwork([16, 32], 32)

    def forward(self, image: torch.Tensor) -> Any:
        fine = self.fine(image)
        return self.head(list(self.pyramid({"0": fine, "1": self.coarse(fine)}).values()))


class Features(nn.Module):
    """A backbone with the outputs that torchvision's segmentation heads ask for."""

    def __init__(self) -> None:
        super().__init__()
        self.low, self.high = stem(16), nn.Conv2d(16, 16, 3, 2, 1)

    def forward(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        low = self.low(image)
        return {"low": low, "high": (high := self.high(low)), "out": high}


def mobilenet_v3() -> nn.Module:
    settings, _ = torchvision.models.mobilenetv3._mobilenet_v3_conf("mobilenet_v3_small")
    return torchvision.models.MobileNetV3(settings[:5], 64, num_classes=10)


def mixer() -> nn.Module:
    model = timm.models.MlpMixer(10, 64, num_blocks=1, embed_dim=32)
    model.head.reset_parameters()  # it starts as zeros, which would hide every error
    return model


def ssdlite() -> nn.Module:
    return Detector(detection.ssdlite.SSDLiteHead([32, 32], [2, 2], 3, nn.BatchNorm2d))


models, PICTURE, BOTH = torchvision.models, "pixel_values", "input_ids attention_mask decoder_input_ids"
FAMILIES: dict[str, tuple[str, Callable[[], Family]]] = {
    "ResNet": ("classification", vision(resnet)),
    "ResNeXt": ("classification", vision(lambda: resnet(models.resnet.Bottleneck, groups=8, width_per_group=4))),
    "MobileNetV2": (
        "classification",
        vision(lambda: models.MobileNetV2(10, inverted_residual_setting=[[1, 16, 1, 1], [6, 24, 2, 2]])),
    ),
    "MobileNetV3": ("classification", vision(mobilenet_v3)),
    "ShuffleNetV2": ("classification", vision(lambda: models.ShuffleNetV2([2, 1, 1], [8, 16, 32, 64, 64], 10))),
    "SqueezeNet": ("classification", vision(lambda: models.squeezenet1_1(num_classes=10))),
    "DenseNet": ("classification", vision(lambda: models.DenseNet(8, (2, 2), 16, num_classes=10))),
    "Swin": ("classification", vision(lambda: models.SwinTransformer([4, 4], 16, [2], [2], [4, 4], num_classes=10))),
    "EfficientNet": ("classification", from_timm("test_efficientnet")),
    "NFNet": ("classification", from_timm("test_nfnet")),
    "ConvNeXt": ("classification", from_timm("convnext_atto", depths=(1, 1, 1, 1), ls_init_value=0.5)),
    "ViT": ("classification", from_timm("vit_tiny_patch16_224", img_size=64, depth=1)),
    "MLP-Mixer": ("classification", vision(mixer)),
    "DeepLabV3": (
        "segmentation",
        vision(lambda: segmentation.DeepLabV3(Features(), segmentation.deeplabv3.DeepLabHead(16, 3, (2, 4)))),
    ),
    "LR-ASPP": ("segmentation", vision(lambda: segmentation.LRASPP(Features(), 16, 16, 3, 16))),
    "SegFormer": (
        "segmentation",
        from_transformers(
            "SegformerForSemanticSegmentation",
            PICTURE,
            num_encoder_blocks=2,
            depths=[1, 1],
            hidden_sizes=[16, 32],
            sr_ratios=[2, 1],
            decoder_hidden_size=32,
        ),
    ),
    "RetinaNet": ("detection", vision(lambda: Detector(detection.retinanet.RetinaNetHead(32, 2, 3)))),
    "FCOS": ("detection", vision(lambda: Detector(detection.fcos.FCOSHead(32, 1, 3, num_convs=1)))),
    "SSDLite": ("detection", vision(ssdlite)),
    "YOLOS": (
        "detection",
        from_transformers("YolosForObjectDetection", PICTURE, **ENCODER, image_size=[64, 64], num_detection_tokens=4),
    ),
    "Wav2Vec2": (
        "speech",
        from_transformers(
            "Wav2Vec2ForCTC",
            "input_values",
            **TEXT,
            conv_dim=(16, 16),
            conv_stride=(5, 4),
            conv_kernel=(10, 3),
            num_conv_pos_embeddings=16,
            num_conv_pos_embedding_groups=2,
        ),
    ),
    "Whisper": (
        "speech",
        from_transformers(
            "WhisperForConditionalGeneration",
            "input_features decoder_input_ids",
            **SEQ2SEQ,
            max_source_positions=20,
            pad_token_id=0,
        ),
    ),
    "BERT": ("text encoder", from_transformers("BertModel", **TEXT)),
    "RoBERTa": ("text encoder", from_transformers("RobertaModel", **TEXT)),
    "ALBERT": ("text encoder", from_transformers("AlbertModel", **TEXT | {"num_hidden_layers": 2}, embedding_size=16)),
    "MobileBERT": (
        "text encoder",
        from_transformers("MobileBertModel", **TEXT, embedding_size=16, intra_bottleneck_size=16),
    ),
    "GPT-2": ("text decoder", from_transformers("GPT2LMHeadModel", vocab_size=100, n_embd=32, n_layer=1, n_head=4)),
    "Llama": ("text decoder", from_transformers("LlamaForCausalLM", **TEXT, num_key_value_heads=2)),
    "GPT-NeoX": ("text decoder", from_transformers("GPTNeoXForCausalLM", **TEXT)),
    "T5": (
        "encoder-decoder",
        from_transformers(
            "T5ForConditionalGeneration", BOTH, vocab_size=100, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4
        ),
    ),
    "BART": ("encoder-decoder", from_transformers("BartForConditionalGeneration", BOTH, **SEQ2SEQ)),
}
