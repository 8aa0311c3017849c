"""What a library's preprocessing does to a picture, in the terms that an app needs.

Each processor has settings of its own for that, and rules that no setting shows. So it is measured, on plain pictures.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xnnquant.errors import ModelError
from xnnquant.hub.vision.pictures import import_pillow

Process = Callable[[Any], Tensor]  # from a Pillow image to [channels, height, width]

_SHORT_SIDE, _LONG_SIDE = 512, 2048
_STRIPE = 128  # the width of a stripe whose image shows the scale
_DARK, _LIGHT = 64, 192  # clear of the ends, where a filter's overshoot would be clipped
_SAME_SCALE = 0.1


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width} x {self.height}"


@dataclass(frozen=True)
class Normalization:
    """Channel c of the model's input is `frame[..., order[c]] * scale[c] + offset[c]`."""

    order: list[int]
    scale: Tensor  # [channels, 1, 1]
    offset: Tensor

    def of(self, frame: Tensor) -> Tensor:
        """[1, channels, height, width], from uint8 [height, width, channels]."""
        planes = frame.permute(2, 0, 1).unsqueeze(0).float()
        if self.order != sorted(self.order):
            planes = torch.cat([planes[:, channel : channel + 1] for channel in self.order], 1)
        return planes * self.scale + self.offset

    def undone(self, pixels: Tensor) -> Tensor:
        planes = ((pixels - self.offset) / self.scale).round().clamp(0, 255).to(torch.uint8)
        return planes[torch.tensor(self.order).argsort()].permute(1, 2, 0).contiguous()

    @property
    def channels(self) -> str:
        return "grey" if len(self.order) == 1 else "".join("RGB"[channel] for channel in self.order)

    def __str__(self) -> str:
        mean = _listed(-self.offset / self.scale / 255)
        deviation = _listed(1 / self.scale / 255)
        return f"(byte / 255 - mean) / std, with mean {mean} and std {deviation}"


def _listed(values: Tensor) -> str:
    return f"[{', '.join(f'{value + 0:.5g}' for value in values.flatten().tolist())}]"


@dataclass(frozen=True)
class Framing:
    """A picture is scaled, and then its middle is cut out."""

    size: Size
    scaled: Size  # with `keeps_shape`, the picture just covers this
    keeps_shape: bool
    resample: int  # Pillow's number for the filter

    def at(self, size: Size) -> "Framing":
        """The same share of the picture, at another size."""
        sides = [round(new * scaled / old) for new, scaled, old in zip(size, self.scaled, self.size, strict=True)]
        return Framing(size, Size(*sides), self.keeps_shape, self.resample)

    def of(self, picture: Any) -> Tensor:
        """uint8 [height, width, channels]."""
        scaled = self.scaled
        if self.keeps_shape:
            factor = max(scaled.width / picture.width, scaled.height / picture.height)
            scaled = Size(round(picture.width * factor), round(picture.height * factor))
        left = (scaled.width - self.size.width) // 2
        top = (scaled.height - self.size.height) // 2
        box = left, top, left + self.size.width, top + self.size.height
        return torch.from_numpy(np.atleast_3d(np.array(picture.resize(scaled, self.resample).crop(box))))

    def __str__(self) -> str:
        method = import_pillow().Resampling(self.resample).name.lower()
        if not self.keeps_shape:
            scaling = f"stretch the upright picture to {self.scaled} pixels"
        elif self.scaled.width == self.scaled.height:
            scaling = f"scale the upright picture so that its shorter side has {self.scaled.width} pixels"
        else:
            scaling = f"scale the upright picture so that it just covers {self.scaled} pixels"
        is_cut = self.keeps_shape or self.scaled != self.size
        return f"{scaling} ({method}, antialiased)" + (f", and cut out the central {self.size}" if is_cut else "")


class Preprocessing:
    """The library does the work wherever it gives the program's one size. Otherwise the `framing` does."""

    def __init__(self, process: Process, channels: int, resample: int, size: Size | None) -> None:
        if channels not in (1, 3):
            raise ModelError(f"The model takes {channels} channels, and a picture has 1 or 3. Use xnnquant.quantize.")
        self._process = process
        self._mode = "L" if channels == 1 else "RGB"
        self.normalization = self._measured_normalization(channels)
        own = self._measured_framing(resample)
        if own is None:
            square = self._frame_by_library(self._plain("black"))
            whole = size or Size(square.shape[1], square.shape[0])
            self.framing = Framing(whole, whole, keeps_shape=False, resample=resample)
        else:
            self.framing = own.at(size or own.size)
        self._is_the_librarys = self.framing == own

    def frame(self, picture: Any) -> Tensor:
        """uint8 [height, width, channels], from what `read_picture` gave."""
        picture = picture.convert(self._mode)
        return self._frame_by_library(picture) if self._is_the_librarys else self.framing.of(picture)

    def _frame_by_library(self, picture: Any) -> Tensor:
        return self.normalization.undone(self._process(picture))

    def _plain(self, colour: Any, size: tuple[int, int] = (_SHORT_SIDE, _SHORT_SIDE)) -> Any:
        return import_pillow().new("RGB", size, colour).convert(self._mode)

    def _measured_normalization(self, channels: int) -> Normalization:
        def centre(colour: Any) -> Tensor:
            pixels = self._process(self._plain(colour))
            if pixels.dim() != 3 or len(pixels) != channels:
                raise ModelError(
                    f"The model's processor makes {list(pixels.shape)} of a picture, and not {channels} channels of "
                    "pixels. Prepare the samples yourself, and use xnnquant.quantize."
                )
            return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2].float()

        black = centre("black")
        scale = (centre("white") - black) / 255
        order = [0] if channels == 1 else ((centre((0, 1, 2)) - black) / scale).round().long().tolist()
        return Normalization(order, scale.view(-1, 1, 1), black.view(-1, 1, 1))

    def _measured_framing(self, resample: int) -> Framing | None:
        """None where the size follows the picture's, or where the picture is padded."""
        wide, wide_scaled = self._sizes(Size(_LONG_SIDE, _SHORT_SIDE))
        tall, tall_scaled = self._sizes(Size(_SHORT_SIDE, _LONG_SIDE))
        scaled = Size(tall_scaled.width, wide_scaled.height)
        if wide != tall or scaled.width < wide.width or scaled.height < wide.height:
            return None
        is_stretched = abs(wide_scaled.width / tall_scaled.width - 1) < _SAME_SCALE
        return Framing(wide, scaled, keeps_shape=not is_stretched, resample=resample)

    def _sizes(self, size: Size) -> tuple[Size, Size]:
        """What a picture of this size comes out as, and what it was scaled to on the way."""
        dark = self._plain((_DARK,) * 3, size)
        empty = self._frame_by_library(dark)[..., 0].float()

        def image_of(stripe: Size) -> Tensor:
            """1 where a stripe through the middle comes to lie."""
            picture = dark.copy()
            corner = (size.width - stripe.width) // 2, (size.height - stripe.height) // 2
            picture.paste(self._plain((_LIGHT,) * 3, stripe), corner)
            return (self._frame_by_library(picture)[..., 0] - empty) / (_LIGHT - _DARK)

        width = float(image_of(Size(_STRIPE, size.height)).sum(1).max())
        height = float(image_of(Size(size.width, _STRIPE)).sum(0).max())
        scaled = Size(round(width * size.width / _STRIPE), round(height * size.height / _STRIPE))
        return Size(empty.shape[1], empty.shape[0]), scaled
