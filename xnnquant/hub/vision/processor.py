"""The model's own processor, for one tile. What it does to a picture and to a prompt is found by trying it."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from xnnquant.errors import ConfigError, ModelError, XnnquantError, summary
from xnnquant.hub import loading
from xnnquant.hub.text import chat
from xnnquant.hub.vision.pictures import CROP, PAD, STRETCH, Frame, import_pillow, read_picture
from xnnquant.hub.vision.prompts import PictureLayout

PIXELS = "pixel_values"
_TILING = ("do_image_splitting", "do_pan_and_scan", "crop_to_patches")  # transformers' names for one switch
_LARGE = 1024  # pixels, so that a processor that keeps sizes up to a limit shows the limit
_QUESTION = "What is this?"


def refusal(model: Any, cause: str) -> ModelError:
    return ModelError(
        f"{type(model).__name__} cannot take pictures in ExecuTorch's MultimodalRunner: {cause} Leave out --images or "
        "images=True for its text half, or use quantize_submodules with a loop of your own."
    )


def load_processor(given: Any, model: Any, source: object) -> Any:
    """By default the one that is stored with the model, or with the base of its adapters."""
    found, cause = given, ""
    if not _takes_pictures(given):
        found, cause = loading.find_processor("AutoProcessor", _takes_pictures, given, model, source)
    if found is None:
        what = "No processor could be loaded with this model" if given is None else "The tokenizer is no processor"
        raise ConfigError(
            f"{what}, and pictures need one. Save it into the model's folder, or pass what "
            f"AutoProcessor.from_pretrained gives as tokenizer=.{cause}"
        )
    return found


def _takes_pictures(processor: object) -> bool:
    return hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")


class Normalizer(NamedTuple):
    """From a picture's bytes to `pixel_values`, as operators."""

    scale: Tensor
    shift: Tensor
    sizes: torch.Size
    patch: int  # the side of a patch, if the processor makes a row of each

    def __call__(self, picture: Tensor) -> Tensor:
        values = picture.float() * self.scale + self.shift
        if self.patch:
            _, height, width = picture.shape
            grid = values.reshape(3, height // self.patch, self.patch, width // self.patch, self.patch)
            values = grid.permute(1, 3, 2, 4, 0).reshape(-1, self.sizes[-1])
            if unused := self.sizes[-2] - len(values):
                values = nn.functional.pad(values, (0, 0, 0, unused))
        return values.reshape(self.sizes)


class OneTile:
    """
    Attributes:
        others: What the vision encoder gets beside `pixel_values`. It depends only on the size.
    """

    def __init__(self, processor: Any, model: Any, *, is_float: bool = False) -> None:
        self._processor, self._model = processor, model
        self._options = {name: False for name in _TILING if hasattr(processor.image_processor, name)}
        self.tokenizer = copy.copy(loading.load_tokenizer(processor, model, None))
        self.tokenizer.chat_template = processor.chat_template or self.tokenizer.chat_template
        try:
            frame, patch = self._find_frame()
            self.frame = dataclasses.replace(frame, is_float=is_float)
            generator, sizes = torch.Generator().manual_seed(0), [3, self.frame.height, self.frame.width]
            noise = torch.randint(256, sizes, generator=generator, dtype=torch.uint8)
            self.layout = self._find_layout(noise)
            given = self.inputs(noise, _QUESTION)
            self.normalizer = self._find_normalizer(noise, given[PIXELS], patch)
        except XnnquantError:
            raise
        except Exception as error:
            raise refusal(model, f"its processor fails on a picture. {summary(error, 300)}") from error
        self.others = {
            name: item for name, item in given.items() if name != PIXELS and name not in for_each_token(given)
        }

    def inputs(self, picture: Tensor, question: str) -> dict[str, Any]:
        """For the model's own `forward`, from a picture that has the frame's size."""
        return self._called(
            picture, self.layout.asking(self.tokenizer, question, **chat.on_the_same_day(self.tokenizer))
        )

    def _called(self, picture: Tensor, text: str, **options: Any) -> dict[str, Any]:
        if self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token):
            options["add_special_tokens"] = False
        options |= self._options | {"do_resize": False, "return_tensors": "pt"}
        return dict(self._processor(text=[text], images=[[read_picture(picture.byte())]], **options))

    def _unscaled(self, picture: Any) -> Tensor:
        options = self._options | {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
        return self._processor.image_processor([[picture]], **options)[PIXELS].float()

    def _find_frame(self) -> tuple[Frame, int]:
        values = self._unscaled(import_pillow().new("RGB", (_LARGE, _LARGE), "white"))
        resample = int(getattr(self._processor.image_processor, "resample", Frame.resample))
        if values.dim() > 2 and values.shape[-3] == 3 and math.prod(values.shape[:-3]) == 1:
            return self._with_its_fit(Frame(values.shape[-1], values.shape[-2], STRETCH, resample), values.shape), 0
        side, patch = math.isqrt(int(values.count_nonzero()) // 3), math.isqrt(values.shape[-1] // 3)
        if values.shape[:-2] != (1,) or 3 * patch**2 != values.shape[-1] or side % patch:
            raise refusal(
                self._model, f"its processor makes {list(values.shape)} of a picture, which is not one tile of pixels."
            )
        return Frame(side, side, STRETCH, resample), patch

    def _with_its_fit(self, frame: Frame, sizes: torch.Size) -> Frame:
        """A wide ramp tells them apart. A processor that keeps its shape has no way for one size, so that stretches."""
        ramp = torch.linspace(0, 255, 4 * frame.width).to(torch.uint8).expand(3, 2 * frame.height, -1)
        if (found := self._unscaled(picture := read_picture(ramp))).shape != sizes:
            return frame
        found = found.reshape(sizes[-3:])
        padded = dataclasses.replace(frame, fit=PAD, background=tuple(found[:, 0, 0].int().tolist()))
        frames = frame, dataclasses.replace(frame, fit=CROP), padded
        return min(frames, key=lambda each: float((each.around(picture) - found).abs().mean()))

    def _find_normalizer(self, picture: Tensor, expected: Tensor, patch: int) -> Normalizer:
        settings = self._processor.image_processor
        factor = settings.rescale_factor if settings.do_rescale else 1.0
        mean, deviation = (
            torch.tensor(each, dtype=torch.float32).reshape(-1, 1, 1)
            for each in ((settings.image_mean, settings.image_std) if settings.do_normalize else (0, 1))
        )
        normalizer = Normalizer(factor / deviation, -mean / deviation, expected.shape, patch)
        if not torch.allclose(normalizer(picture), expected.float(), 1e-4, 1e-5):
            raise refusal(self._model, "its processor does more to a picture than to resize and normalize it.")
        return normalizer

    def _find_layout(self, picture: Tensor) -> PictureLayout:
        placeholder, token = getattr(self._processor, "image_token", None), self._model.config.image_token_id
        layout, tokenizer = PictureLayout(str(placeholder)), self.tokenizer
        if not placeholder or (text := layout.asking(tokenizer, _QUESTION)).count(layout.placeholder) != 1:
            raise ConfigError(
                f"The chat template does not write {placeholder!r} once for a picture. Give the processor the model's "
                "own template."
            )
        alone = self._called(picture, layout.placeholder, add_special_tokens=False)["input_ids"][0].tolist()
        if token not in alone:
            raise ConfigError(f"The processor never writes the model's picture token, {token}. Pass this model's own.")
        first, count = alone.index(token), alone.count(token)
        if set(alone[first : first + count]) != {token}:
            raise refusal(
                self._model, "it puts text between the tokens of one picture, and the runner sends them as one."
            )
        opening, closing = (
            tokenizer.backend_tokenizer.decode(each, False) for each in (alone[:first], alone[first + count :])
        )
        expected = self._called(picture, text)["input_ids"][0].tolist()
        bos = "".join(tokenizer.convert_ids_to_tokens(chat.first_tokens(tokenizer)))
        for start in ("", bos, f"{bos} "):  # a tokenizer may put a space before the first word
            if (layout := PictureLayout(layout.placeholder, opening, closing, token, count, start)).encode(
                tokenizer, text
            ) == expected:
                return layout
        raise refusal(self._model, "its processor does more to a prompt than to write out the picture's tokens.")


def for_each_token(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tokens, and such inputs as their types."""
    sizes = inputs["input_ids"].shape
    return {
        name: item
        for name, item in inputs.items()
        if isinstance(item, Tensor) and item.shape == sizes and not name.startswith(("pixel", "image"))
    }
