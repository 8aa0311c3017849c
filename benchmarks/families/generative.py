"""Models whose output is an image."""

from torch import Tensor, nn

from benchmarks.families.kit import Axis, Input, Maker, from_module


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
    """The feed-forward kind, with reflection padding and instance norm."""

    def conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
        return nn.Sequential(nn.ReflectionPad2d(kernel // 2), nn.Conv2d(inputs, outputs, kernel, stride))

    def normalized(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
        return nn.Sequential(conv(inputs, outputs, kernel, stride), nn.InstanceNorm2d(outputs, affine=True))

    down = normalized(3, 8, 9), nn.ReLU(), normalized(8, 16, stride=2), nn.ReLU()
    up = nn.Upsample(scale_factor=2), normalized(16, 8), nn.ReLU(), conv(8, 3, 9)
    return nn.Sequential(*down, Residual(normalized(16, 16), nn.ReLU(), normalized(16, 16)), *up)


def dcgan() -> nn.Module:
    def grow(inputs: int, outputs: int, stride: int = 2, padding: int = 1) -> nn.Module:
        conv = nn.ConvTranspose2d(inputs, outputs, 4, stride, padding, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())

    to_pixels = nn.ConvTranspose2d(16, 3, 4, 2, 1, bias=False), nn.Tanh()
    return nn.Sequential(grow(32, 64, stride=1, padding=0), grow(64, 32), grow(32, 16), *to_pixels)


TASKS: dict[str, dict[str, Maker]] = {
    "super-resolution": {"EDSR": from_module(edsr)},
    "style transfer": {"FastStyle": from_module(style_transfer)},
    "image generation": {"DCGAN": from_module(dcgan, Input((Axis("batch", 4, 2), 32, 1, 1)))},
}
