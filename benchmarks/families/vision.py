"""Image classifiers.

Those with a norm in each block have the widths of their smallest published members. A norm's work grows with the width
and a layer's with its square, so in a narrower model the norms would decide the count.
"""

import dataclasses
from typing import Any

import timm
import torch
from timm.models import byobnet, efficientvit_mit, fastvit, ghostnet, mobilevit, nfnet, res2net
from torch import nn
from torchvision import models
from torchvision.models import inception, mnasnet, regnet

from benchmarks.families.kit import ANY_IMAGE, FIXED_IMAGE, Axis, Input, Maker, any_image, fit_batch_norm, from_module

CLASSES = 10
PHOTO = Input((1, 3, 128, 128))
IMAGE_FOR_STRIDE_32 = Input((1, 3, Axis("height", 96, 64, step=32), Axis("width", 128, 64, step=32)))


def from_timm(name: str, image: Input = ANY_IMAGE, **options: Any) -> Maker:
    return from_module(lambda: timm.create_model(name, num_classes=CLASSES, **options), image)


def classifier(*blocks: nn.Module, channels: int) -> nn.Module:
    """For the families whose own class has a fixed depth."""
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES))


def stem(channels: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, channels, 3, 2, 1, bias=False), nn.BatchNorm2d(channels), nn.ReLU())


def resnet(block: type = models.resnet.BasicBlock, **options: Any) -> nn.Module:
    return models.ResNet(block, [1, 1, 1, 1], num_classes=CLASSES, **options)


def bottlenecks(block: type[nn.Module], **options: Any) -> nn.Module:
    """Two of timm's blocks: the first halves the size, and the second has the identity as its shortcut."""
    shortcut = timm.models.resnet.downsample_conv(16, 64, 1, stride=2)
    return classifier(stem(16), block(16, 16, 2, shortcut, **options), block(64, 16, **options), channels=64)


def mobilenet_v3() -> nn.Module:
    settings, _ = models.mobilenetv3._mobilenet_v3_conf("mobilenet_v3_small")
    return models.MobileNetV3(settings[:5], 64, num_classes=CLASSES)


def mixer() -> nn.Module:
    model = timm.models.MlpMixer(CLASSES, 64, num_blocks=1, embed_dim=512)
    model.head.reset_parameters()  # it starts as zeros, which would hide every error
    return model


def inception_v3() -> nn.Module:
    """The two A blocks are equal, so the same average pool occurs twice."""
    return classifier(
        inception.BasicConv2d(3, 256, kernel_size=3, stride=4),
        nn.MaxPool2d(3, 2),
        inception.InceptionA(256, pool_features=32),
        inception.InceptionA(256, pool_features=32),
        inception.InceptionC(256, channels_7x7=16),
        channels=768,
    )


def vgg() -> nn.Module:
    features = models.vgg.make_layers([16, "M", 32, 32, "M", 32, "M"])
    head = nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, CLASSES)
    return nn.Sequential(features, nn.AdaptiveAvgPool2d(7), nn.Flatten(), *head)


def mnas() -> nn.Module:
    stacks = mnasnet._stack(16, 24, 3, 2, 3, 2, 0.1), mnasnet._stack(24, 40, 5, 2, 3, 2, 0.1)
    return classifier(stem(16), *stacks, channels=40)


def regnet_y() -> nn.Module:
    stages = regnet.BlockParams([1, 2], [16, 32], [8, 8], [1.0, 1.0], [2, 2], se_ratio=0.25)
    return models.RegNet(stages, CLASSES, stem_width=16)


def ghost() -> nn.Module:
    blocks = ghostnet.GhostBottleneck(16, 48, 24, 5, stride=2, se_ratio=0.25), ghostnet.GhostBottleneck(24, 72, 24)
    return classifier(stem(16), *blocks, channels=24)


def repvgg() -> nn.Module:
    """With its three branches, as it is trained."""
    blocks = byobnet.RepVggBlock(3, 16, stride=2), byobnet.RepVggBlock(16, 32, stride=2), byobnet.RepVggBlock(32, 32)
    return classifier(*blocks, channels=32)


def normalizer_free() -> nn.Module:
    config = dataclasses.replace(nfnet.model_cfgs["test_nfnet"], depths=(1, 1), channels=(32, 64), stem_type="3x3")
    model = nfnet.NormFreeNet(config, CLASSES)
    for (block,) in model.stages:
        nn.init.ones_(block.conv3.gain)  # it starts as zeros, which would hide the branch
    return model


def mobile_vit() -> nn.Module:
    layers = byobnet.LayerFn(act=nn.SiLU)
    downsample = byobnet.BottleneckBlock(
        16, 32, stride=2, bottle_ratio=2, group_size=1, downsample="", linear_out=True, layers=layers
    )
    attend = mobilevit.MobileVitBlock(32, transformer_dim=32, transformer_depth=1, patch_size=2, layers=layers)
    return classifier(stem(16), downsample, attend, channels=32)


def poolformer() -> nn.Module:
    return timm.models.MetaFormer(
        num_classes=CLASSES,
        depths=(1, 1),
        dims=(64, 128),
        mlp_act=nn.GELU,
        mlp_bias=True,
        norm_layers=timm.layers.GroupNorm1,
        downsample_norm=None,
        layer_scale_init_values=0.5,
        res_scale_init_values=None,
        use_mlp_head=False,
    )


def levit() -> nn.Module:
    model = timm.models.Levit(
        64,
        num_classes=CLASSES,
        embed_dim=(32, 64),
        key_dim=8,
        depth=(1, 0),
        num_heads=(2, 4),
        attn_ratio=2,
        mlp_ratio=2,
    )
    # The attention biases and the scale of each branch's last norm start as zeros, which would hide errors.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d):
            nn.init.ones_(module.weight)
            module.momentum = 1.0
        if hasattr(module, "attention_biases"):
            nn.init.normal_(module.attention_biases)
    return model


def mobilenet_v4() -> nn.Module:
    """Its universal inverted bottlenecks, and the attention with one head of keys of its hybrid members."""
    stages = [
        ["er_r1_k3_s2_e4_c32"],
        ["uir_r1_a3_k5_s2_e4_c64", "mqa_r1_k3_h4_s1_v2_d32_c64", "uir_r1_a3_k0_s1_e2_c64"],
    ]
    blocks = timm.models._efficientnet_builder.decode_arch_def(stages)
    return timm.models.MobileNetV3(blocks, CLASSES, num_features=128, head_norm=True, layer_scale_init_value=0.5)


def fast_vit() -> nn.Module:
    """With its branches merged, as it is deployed."""
    model = fastvit.FastVit(
        num_classes=CLASSES,
        layers=(1, 1),
        token_mixers=("repmixer", "attention"),
        embed_dims=(48, 96),
        mlp_ratios=(3, 3),
        downsamples=(False, True),
        se_downsamples=(False, False),
        pos_embs=(None, fastvit.RepConditionalPosEnc),
        layer_scale_init_value=0.5,
    )
    fit_batch_norm(model, torch.cat([PHOTO.draw() for _ in range(8)]))
    return timm.utils.reparameterize_model(model)


def efficient_vit() -> nn.Module:
    """Its third stage has the linear attention."""
    return efficientvit_mit.EfficientVit(
        widths=(16, 32, 48, 64), depths=(1, 1, 1, 1), head_dim=16, head_widths=(128, 128), num_classes=CLASSES
    )


def edge_next() -> nn.Module:
    """Its second stage attends across channels."""
    model = timm.models.EdgeNeXt(
        num_classes=CLASSES, dims=(32, 48, 64, 96), depths=(1, 2, 1, 1), global_block_counts=(0, 1, 0, 0)
    )
    for name, parameter in model.named_parameters():
        if "gamma" in name:  # it starts near zero, which would hide the branch
            nn.init.constant_(parameter, 0.5)
    return model


TASKS: dict[str, dict[str, Maker]] = {
    "classification": {
        "VGG": from_module(vgg, FIXED_IMAGE),
        "Inception": from_module(inception_v3),
        "ResNet": from_module(resnet),
        "ResNeXt": from_module(lambda: resnet(models.resnet.Bottleneck, groups=8, width_per_group=4)),
        "SE-ResNet": from_module(lambda: bottlenecks(timm.models.resnet.Bottleneck, attn_layer=timm.layers.SEModule)),
        "Res2Net": from_module(lambda: bottlenecks(res2net.Bottle2neck, base_width=32, norm_layer=nn.BatchNorm2d)),
        "RegNet": from_module(regnet_y),
        "RepVGG": from_module(repvgg),
        "DenseNet": from_module(lambda: models.DenseNet(8, (2, 2), 16, num_classes=CLASSES)),
        "SqueezeNet": from_module(lambda: models.squeezenet1_1(num_classes=CLASSES), any_image(step=16)),
        "MobileNetV2": from_module(
            lambda: models.MobileNetV2(CLASSES, inverted_residual_setting=[[1, 16, 1, 1], [6, 24, 2, 2]])
        ),
        "MobileNetV3": from_module(mobilenet_v3),
        "MNASNet": from_module(mnas),
        "ShuffleNetV2": from_module(lambda: models.ShuffleNetV2([2, 1, 1], [8, 16, 32, 64, 64], CLASSES)),
        "GhostNet": from_module(ghost),
        "EfficientNet": from_timm("test_efficientnet"),
        "NFNet": from_module(normalizer_free, any_image(step=8)),
        "ConvNeXt": from_timm("convnext_atto", IMAGE_FOR_STRIDE_32, depths=(1, 1, 1, 1), ls_init_value=0.5),
        "ViT": from_timm("vit_tiny_patch16_224", PHOTO, img_size=128, depth=1),
        "Swin": from_module(
            lambda: models.SwinTransformer([4, 4], 96, [2], [3], [4, 4], num_classes=CLASSES), FIXED_IMAGE
        ),
        "MobileViT": from_module(mobile_vit, any_image(step=8)),
        "LeViT": from_module(levit, FIXED_IMAGE),
        "PoolFormer": from_module(poolformer),
        "MLP-Mixer": from_module(mixer, FIXED_IMAGE),
        "MobileNetV4": from_module(mobilenet_v4, PHOTO),
        "FastViT": from_module(fast_vit, PHOTO),
        "EfficientViT": from_module(efficient_vit, PHOTO),
        "EdgeNeXt": from_module(edge_next, PHOTO),
    }
}
