"""Models whose output is an image."""

import torch
from torch import Tensor, nn

from benchmarks.families.kit import HEADS, LAYERS, WIDTH, Axis, Family, Input, Maker, from_module, with_inputs
from benchmarks.workloads import FirstOutput


class Residual(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


def edsr() -> nn.Module:
    """Residual blocks inside one long skip connection, then a pixel shuffle that doubles the size."""

    def conv(inputs: int = 16, outputs: int = 16) -> nn.Module:
        return nn.Conv2d(inputs, outputs, 3, padding=1)

    blocks = [Residual(conv(), nn.ReLU(), conv()) for _ in range(2)]
    return nn.Sequential(conv(3), Residual(*blocks, conv()), conv(16, 64), nn.PixelShuffle(2), conv(16, 3))


def style_transfer() -> nn.Module:
    """The feed-forward kind, with reflection padding and instance norm, at the published widths of its outer stages."""

    def conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
        return nn.Sequential(nn.ReflectionPad2d(kernel // 2), nn.Conv2d(inputs, outputs, kernel, stride))

    def normalized(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
        return nn.Sequential(conv(inputs, outputs, kernel, stride), nn.InstanceNorm2d(outputs, affine=True))

    down = normalized(3, 32, 9), nn.ReLU(), normalized(32, 64, stride=2), nn.ReLU()
    up = nn.Upsample(scale_factor=2), normalized(64, 32), nn.ReLU(), conv(32, 3, 9)
    return nn.Sequential(*down, Residual(normalized(64, 64), nn.ReLU(), normalized(64, 64)), *up)


def dcgan() -> nn.Module:
    def grow(inputs: int, outputs: int, stride: int = 2, padding: int = 1) -> nn.Module:
        conv = nn.ConvTranspose2d(inputs, outputs, 4, stride, padding, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())

    to_pixels = nn.ConvTranspose2d(16, 3, 4, 2, 1, bias=False), nn.Tanh()
    return nn.Sequential(grow(32, 64, stride=1, padding=0), grow(64, 32), grow(32, 16), *to_pixels)


def steps(below: int) -> Input:
    return Input((1,), lambda shape: torch.randint(below, shape))


def diffusion_unet() -> Family:
    """Two levels, with attention to the picture and to a prompt at the coarser one."""
    import diffusers  # only these families need it

    model = diffusers.UNet2DConditionModel(
        block_out_channels=(64, 128),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=128,
        attention_head_dim=4,
    )
    denoiser = FirstOutput(model, "sample", "timestep", "encoder_hidden_states")
    return with_inputs(denoiser, Input((1, 4, 12, 12)), steps(1000), Input((1, 16, 128)))


def latent_decoder() -> Family:
    import diffusers

    model = diffusers.AutoencoderKL(
        block_out_channels=(64, 128),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        layers_per_block=0,
    )
    return with_inputs(nn.Sequential(model.post_quant_conv, model.decoder), Input((1, 4, 8, 8)))


def diffusion_transformer() -> Family:
    import diffusers

    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=HEADS,
        attention_head_dim=WIDTH // HEADS,
        num_layers=LAYERS,
        sample_size=16,
        num_embeds_ada_norm=100,
    )
    denoiser = FirstOutput(model, "hidden_states", "timestep", "class_labels")
    return with_inputs(denoiser, Input((1, 4, 16, 16)), steps(1000), steps(100))


TASKS: dict[str, dict[str, Maker]] = {
    "super-resolution": {"EDSR": from_module(edsr)},
    "style transfer": {"FastStyle": from_module(style_transfer)},
    "image generation": {"DCGAN": from_module(dcgan, Input((Axis("batch", 4, 2), 32, 1, 1)))},
    "diffusion": {"Diffusion-U-Net": diffusion_unet, "Latent-decoder": latent_decoder, "DiT": diffusion_transformer},
}
