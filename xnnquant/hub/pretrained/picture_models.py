"""A model that takes a picture: timm's classifiers and backbones, and transformers' models for pictures."""

import inspect
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from xnnquant.errors import ConfigError, ModelError, summary
from xnnquant.graph.tracing import same_random_numbers
from xnnquant.hub import adapters, loading
from xnnquant.hub.data.examples import Example
from xnnquant.hub.pretrained import picture_outputs
from xnnquant.hub.pretrained.checkpoints import Checkpoint, import_extra, stored_json
from xnnquant.hub.pretrained.model import Around, Inputs, Kind, Pretrained, labels_of
from xnnquant.hub.pretrained.preprocessing import Normalization, Preprocessing, Size
from xnnquant.hub.samples import shuffled
from xnnquant.hub.vision import drawing
from xnnquant.hub.vision.pictures import import_pillow, read_picture

_MOST_PICTURES = 96  # a rule of thumb: more take longer, and gain little
_OVERSAMPLING = 2  # a photo is decoded at least so much finer than it is needed, so the library's filter still decides


class _Loaded(NamedTuple):
    network: Any
    preprocessing: Preprocessing
    labels: Sequence[str]
    options: dict[str, Any]  # for each call


class _OnPixels(Around):
    """`outputs` names the fields that it returns of transformers' answer."""

    def __init__(self, loaded: _Loaded, outputs: Sequence[str]) -> None:
        super().__init__(loaded.network)
        self.options = loaded.options
        self.outputs = tuple(outputs)

    def forward(self, pixel_values: Tensor) -> Any:
        answer = self.network.forward(pixel_values, **self.options)
        if not self.outputs:
            return answer
        found = {name: answer[name] for name in self.outputs}
        return found if len(found) > 1 else found[self.outputs[0]]


class _OnFrames(_OnPixels):
    def __init__(self, loaded: _Loaded, outputs: Sequence[str]) -> None:
        super().__init__(loaded, outputs)
        normalization = loaded.preprocessing.normalization
        self.order = normalization.order
        self.register_buffer("frame_scale", normalization.scale.clone())
        self.register_buffer("frame_offset", normalization.offset.clone())

    def forward(self, frame: Tensor) -> Any:
        return super().forward(Normalization(self.order, self.frame_scale, self.frame_offset).of(frame))  # type: ignore[arg-type]


class PictureModel(Pretrained):
    def __init__(self, checkpoint: Checkpoint, processor: Any, size: Size | None, frames: bool) -> None:
        import_pillow()
        if checkpoint.library == "timm":
            loaded = _from_timm(checkpoint, size)
        else:
            loaded = _from_transformers(checkpoint, processor, size)
        self.kind = checkpoint.kind
        self.labels = loaded.labels
        self._preprocessing = loaded.preprocessing
        self._takes_frames = frames
        answer = self._first_answer(loaded)
        outputs = picture_outputs.names_in(answer, self.kind)
        self.module = (_OnFrames if frames else _OnPixels)(loaded, outputs)
        after = picture_outputs.advice(answer, self.kind, getattr(loaded.network, "config", None))
        self.usage = [f"Before the call: {self._advice()}", f"After the call: {after}"]

    def encode(self, source: Any) -> Tensor:
        least_side = _OVERSAMPLING * max(self._preprocessing.framing.scaled)
        return self._preprocessing.frame(read_picture(source, least_side))

    def inputs(self, encoded: Tensor) -> Inputs:
        return (encoded if self._takes_frames else self._preprocessing.normalization.of(encoded).contiguous(),)

    def example(self) -> Inputs:
        return self.inputs(self.encode(drawing.draw(0)))

    def samples(self, examples: Sequence[Example]) -> Iterator[Inputs]:
        """All are read at once, so that a broken one is named before any long work."""
        frames = [self.encode(example.source) for example in shuffled(examples)[:_MOST_PICTURES]]
        return map(self.inputs, frames)

    @torch.no_grad()
    def _first_answer(self, loaded: _Loaded) -> Any:
        pixels = self._preprocessing.normalization.of(self.encode(drawing.draw(0)))
        try:
            return loaded.network(pixels, **loaded.options)
        except Exception as error:  # each model has checks of its own
            raise ModelError(
                f"The model fails on one picture of {self._preprocessing.framing.size} pixels. Choose a size that it "
                f"takes. If it needs more than a picture, use xnnquant.quantize. {summary(error, 200)}"
            ) from error

    def _advice(self) -> str:
        framing = self._preprocessing.framing
        normalization = self._preprocessing.normalization
        width, height = framing.size
        channels = len(normalization.order)
        if self._takes_frames:
            order = "grey" if channels == 1 else "RGB"
            passing = f"Pass its {order} bytes as uint8 {[height, width, channels]}. The program normalizes them."
        else:
            passing = f"Pass its {normalization.channels} planes as float32 {[1, channels, height, width]}: "
            passing += f"{normalization}."
        return f"{framing}. {passing}"


def _from_timm(checkpoint: Checkpoint, size: Size | None) -> _Loaded:
    timm = import_extra("timm")
    if isinstance(checkpoint.model, nn.Module):
        network = loading.private_copy(checkpoint.model)
    else:
        network = _timm_checkpoint(timm, checkpoint, size)
    network = adapters.merged(network)
    if network is None:
        raise ModelError("These adapters do not merge. Use others, such as LoRA.")
    settings = timm.data.resolve_model_data_config(network)
    channels = settings["input_size"][0]
    if size:
        settings["input_size"] = channels, size.height, size.width
    process = timm.data.create_transform(**settings)
    resample = timm.data.str_to_pil_interp(settings["interpolation"])
    preprocessing = Preprocessing(process, channels, int(resample), size)
    return _Loaded(network.requires_grad_(False).eval(), preprocessing, _timm_labels(timm, network), {})


def _timm_checkpoint(timm: Any, checkpoint: Checkpoint, size: Size | None) -> Any:
    name = checkpoint.base or checkpoint.model
    with loading.naming_the_model(checkpoint.model, checkpoint.kind.value), same_random_numbers():
        config = stored_json(name, "config.json")
        has_fixed_size = config.get("pretrained_cfg", config).get("fixed_input_size")
        options = {"img_size": (size.height, size.width)} if size and has_fixed_size else {}
        source = f"local-dir:{name}" if os.path.isdir(name) else f"hf-hub:{name}@{checkpoint.revision or 'main'}"
        network = timm.create_model(source, pretrained=True, **options).float()
        return _with_adapters(network, checkpoint.model) if checkpoint.base else network


def _with_adapters(network: Any, name: str) -> Any:
    """They may bring a head for other classes."""
    head = adapters.saved_shapes(name, None).get(f"base_model.model.{network.pretrained_cfg['classifier']}.weight")
    if head and head[0] != network.num_classes:
        network.reset_classifier(head[0])
    return adapters.attach(network, name, None)


def _timm_labels(timm: Any, network: Any) -> list[str]:
    """timm stores none for ImageNet's classes, and knows them by their number."""
    indices = range(network.num_classes)
    names = network.pretrained_cfg.get("label_names")
    if isinstance(names, dict):
        return [str(names.get(str(index), names.get(index, index))) for index in indices]
    if names and len(names) == len(indices):
        return list(map(str, names))
    subset = timm.data.infer_imagenet_subset({"num_classes": network.num_classes})
    return list(map(timm.data.ImageNetInfo(subset).index_to_description if subset else str, indices))


def _from_transformers(checkpoint: Checkpoint, processor: Any, size: Size | None) -> _Loaded:
    network = loading.load_model(checkpoint.model, [checkpoint.loader], checkpoint.kind.value)
    if not callable(processor):
        processor, cause = loading.find_processor("AutoImageProcessor", callable, processor, network, checkpoint.model)
        if processor is None:
            raise ConfigError(
                "No image processor is stored with this model, so its preprocessing is unknown. Save one into its "
                f"folder, or pass processor=.{cause}"
            )

    def process(picture: Any) -> Tensor:
        try:
            return processor(images=picture, return_tensors="pt")["pixel_values"][0]
        except Exception as error:  # each processor has checks of its own
            raise ModelError(
                f"The model's processor fails on a picture alone. Use xnnquant.quantize. {summary(error, 200)}"
            ) from error

    config = network.config
    resample = int(getattr(processor, "resample", None) or import_pillow().Resampling.BILINEAR)
    preprocessing = Preprocessing(process, getattr(config, "num_channels", 3), resample, size)
    options = {"return_dict": True}
    is_resized = any(side != getattr(config, "image_size", side) for side in preprocessing.framing.size)
    if is_resized and "interpolate_pos_encoding" in inspect.signature(network.forward).parameters:
        options["interpolate_pos_encoding"] = True
    has_classes = checkpoint.kind not in (Kind.PICTURE_FEATURES, Kind.DEPTH)
    return _Loaded(network, preprocessing, labels_of(config) if has_classes else [], options)
