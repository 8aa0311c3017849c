"""From a picture as people have it to the bytes that a program takes."""

import contextlib
import io
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xnnquant.errors import ConfigError, FileFormatError, XnnquantError, summary

STRETCH, CROP, PAD = "stretch", "crop", "pad"


def import_pillow() -> Any:
    try:
        from PIL import Image
    except ImportError as error:
        raise XnnquantError("Pictures need Pillow. Run: pip install pillow") from error
    return Image


def picture_suffixes() -> set[str]:
    """An iPhone's photos count too, so that they get a message where Pillow cannot read them."""
    pillow = import_pillow()
    readable = {suffix for suffix, kind in pillow.registered_extensions().items() if kind in pillow.OPEN}
    stubs = {".h5", ".hdf", ".bufr", ".grib", ".mpg", ".mpeg"}  # Pillow only recognizes these
    return (readable | {".mpo", ".heic", ".heif"}) - stubs


def is_picture(item: object) -> bool:
    return isinstance(item, str | os.PathLike | Tensor | np.ndarray | import_pillow().Image)


def read_picture(source: Any, least_side: int | None = None) -> Any:
    """A file, a Pillow image or an array of bytes, as a viewer shows it: upright, in sRGB, and on white.

    With `least_side`, a large JPEG file may come out smaller, which takes a fraction of the time.
    """
    pillow = import_pillow()
    if not is_picture(source):
        raise ConfigError(f"A picture must be a path, a Pillow image or an array, and is a {type(source).__name__}.")
    if isinstance(source, Tensor | np.ndarray):
        return _as_seen(pillow.fromarray(_rows_of_pixels(source)))
    name = "this Pillow image" if isinstance(source, pillow.Image) else os.fspath(source)
    try:
        with contextlib.nullcontext(source) if isinstance(source, pillow.Image) else pillow.open(source) as opened:
            if least_side and opened is not source:
                opened.draft(None, (least_side, least_side))
            return _as_seen(opened)
    except pillow.UnidentifiedImageError as error:
        what = "is not a picture that Pillow reads" if os.path.getsize(name) else "is empty"
        raise FileFormatError(f"{name} {what}. Name a picture, such as a JPEG, PNG or WebP file.") from error
    except pillow.DecompressionBombError as error:
        raise FileFormatError(f"{name} has too many pixels to read safely. Scale it down.") from error
    except Exception as error:  # each of Pillow's decoders has errors of its own
        if isinstance(error, OSError) and error.strerror:
            raise FileFormatError(f"Cannot read the picture {name}: {error.strerror}.") from error
        raise FileFormatError(f"{name} is damaged or cut short. Save it again. {summary(error, 200)}") from error


def _rows_of_pixels(source: Tensor | np.ndarray) -> np.ndarray:
    is_bytes, sizes = source.dtype in (torch.uint8, np.dtype(np.uint8)), list(source.shape)
    has_channels = len(sizes) == 3 and (sizes[2] in (1, 3, 4) or sizes[0] in (1, 3, 4))
    if not is_bytes or not all(sizes) or not (len(sizes) == 2 or has_channels):
        raise ConfigError(
            f"A picture's array must be uint8, as [height, width, 3] or [3, height, width], and is {source.dtype} "
            f"{sizes}. Pass it before any normalization."
        )
    array = np.atleast_3d(source.cpu().numpy() if isinstance(source, Tensor) else source)
    array = array if array.shape[2] in (1, 3, 4) else array.transpose(1, 2, 0)
    return np.ascontiguousarray(array[..., 0] if array.shape[2] == 1 else array)


def _as_seen(opened: Any) -> Any:
    from PIL import Image, ImageOps

    if not opened.width * opened.height:
        raise ValueError("It has no pixels.")
    picture = ImageOps.exif_transpose(opened)
    if picture.mode.startswith("I") or picture.mode == "F":
        picture = Image.fromarray(_in_eight_bits(np.nan_to_num(np.asarray(picture, np.float64)), picture.mode))
    if not picture.has_transparency_data:
        return _in_srgb(picture)
    picture, page = picture.convert("RGBA"), Image.new("RGB", picture.size, "white")
    page.paste(_in_srgb(picture.convert("RGB")), mask=picture.getchannel("A"))
    return page


def _in_eight_bits(values: np.ndarray, mode: str) -> np.ndarray:
    """Pillow's own conversion would clip. Only 16-bit modes say what white is, and for the others the values do."""
    whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(mode, (65535,))
    white = next((each for each in whites if values.max() <= each), values.max())
    return (values * (255 / white)).round().clip(0, 255).astype(np.uint8)


def _in_srgb(picture: Any) -> Any:
    from PIL import ImageCms

    if profile := picture.info.get("icc_profile"):
        with contextlib.suppress(ImageCms.PyCMSError, ImportError):  # a viewer ignores a profile that does not fit too
            return ImageCms.profileToProfile(
                picture, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
    return picture.convert("RGB")


@dataclass(frozen=True)
class Frame:
    """The one size that a program takes, and how the model's processor brings a picture to it."""

    width: int
    height: int
    fit: str = STRETCH
    resample: int = 3  # Pillow's number for the filter
    background: tuple[int, ...] = (0, 0, 0)
    is_float: bool = False  # the same values as float32, which is all that React Native can send

    def around(self, picture: Any) -> Tensor:
        """Values from 0 to 255 as [3, height, width], from what `read_picture` gave."""
        from PIL import ImageOps

        size = self.width, self.height
        if self.fit == CROP:
            picture = ImageOps.fit(picture, size, self.resample)
        elif self.fit == PAD:
            factor = min(self.width / picture.width, self.height / picture.height)
            inner = picture.resize([max(round(side * factor), 1) for side in picture.size], self.resample)
            picture = import_pillow().new("RGB", size, tuple(self.background))
            picture.paste(inner, ((self.width - inner.width) // 2, (self.height - inner.height) // 2))
        planes = torch.from_numpy(np.array(picture.resize(size, self.resample))).permute(2, 0, 1).contiguous()
        return planes.float() if self.is_float else planes

    def __str__(self) -> str:
        how = {STRETCH: "stretched to", CROP: "scaled and cut to its central", PAD: "scaled and padded to"}[self.fit]
        colour = f" with the colour {tuple(self.background)}" * (self.fit == PAD)
        kind = ", as floats from 0 to 255" if self.is_float else ""
        return f"{how} {self.width} x {self.height} pixels{colour}{kind}"
