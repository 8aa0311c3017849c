"""What a family consists of, and the ways to give a model its inputs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim

from benchmarks.workloads import FirstOutput, Sample

VOCABULARY = 100
# The proportions of MiniLM and Whisper-tiny. In a narrower model, what surrounds the linears would decide the count.
WIDTH, HEADS, LAYERS = 384, 6, 2
TRANSFORMER = {
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "intermediate_size": 4 * WIDTH,
}
TEXT = {**TRANSFORMER, "vocab_size": VOCABULARY}
SEQ2SEQ = {"d_model": WIDTH, "vocab_size": VOCABULARY} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", HEADS), ("ffn_dim", 4 * WIDTH))
}


def fit_batch_norm(model: nn.Module, images: Tensor) -> None:
    """Without real statistics, the activations of a randomly initialized network fade to nothing."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(images)
    model.eval()


@dataclass(frozen=True)
class Family:
    model: nn.Module
    draws: tuple[Callable[[], Sample], ...]  # one for each input size, the larger first
    dynamic_shapes: Any = None  # for exporting with a sample of the first draw


Maker = Callable[[], Family]


@dataclass(frozen=True)
class Axis:
    """An axis that is drawn at two sizes, and may take each multiple of `step` between them."""

    name: str
    larger: int
    smaller: int
    step: int = 1

    def dim(self) -> Dim:
        if self.step == 1:
            return Dim(self.name, min=self.smaller, max=self.larger)
        return self.step * Dim(self.name, min=self.smaller // self.step, max=self.larger // self.step)


@dataclass(frozen=True)
class Input:
    """One input of a model: its shape, and the function that fills a shape with values."""

    shape: tuple[int | Axis, ...]
    fill: Callable[[list[int]], Tensor] = torch.randn

    def draw(self, smaller: bool = False) -> Tensor:
        return self.fill(
            [size if isinstance(size, int) else size.smaller if smaller else size.larger for size in self.shape]
        )

    def dims(self) -> dict[int, Dim]:
        return {index: size.dim() for index, size in enumerate(self.shape) if isinstance(size, Axis)}


def words(length: int | Axis) -> Input:
    return Input((1, length), lambda shape: torch.randint(3, VOCABULARY, shape))


def padding_mask(length: int | Axis) -> Input:
    """Ones for at least half of the sequence, then zeros."""

    def fill(shape: list[int]) -> Tensor:
        tokens = shape[1]
        return (torch.arange(tokens) < torch.randint(tokens // 2, tokens + 1, ())).long()[None]

    return Input((1, length), fill)


def any_image(step: int = 1) -> Input:
    """Its sides differ, and the longer one changes, so that a mix-up of height and width shows."""
    return Input((1, 3, Axis("height", 80, 64, step), Axis("width", 96, 48, step)))


ANY_IMAGE, FIXED_IMAGE = any_image(), Input((1, 3, 64, 64))


def with_inputs(model: nn.Module, *inputs: Input) -> Family:
    def draw(smaller: bool = False) -> Sample:
        return tuple(each.draw(smaller) for each in inputs)

    dims = tuple(each.dims() for each in inputs)
    if not any(dims):
        return Family(model.eval(), (draw,))
    # To torch.export, FirstOutput's `*inputs` is one argument.
    shapes = (dims,) if isinstance(model, FirstOutput) else dims
    return Family(model.eval(), (draw, functools.partial(draw, smaller=True)), shapes)


def from_module(build: Callable[[], nn.Module], source: Input = ANY_IMAGE) -> Maker:
    """For a model with one input, whose first axis is the batch."""

    def make() -> Family:
        model = build()
        fit_batch_norm(model, torch.cat([source.draw() for _ in range(8)]))
        return with_inputs(model, source)

    return make


def from_transformers(class_name: str, inputs: dict[str, Input], **options: Any) -> Maker:
    def make() -> Family:
        model_class = getattr(transformers, class_name)
        config = model_class.config_class(**options)
        config.use_cache = False
        model = model_class(config)
        # Learned tokens and position tables may start as zeros, which would hide their errors.
        for table in model.parameters():
            if table.dim() > 1 and not table.any():
                nn.init.normal_(table, std=0.02)
        return with_inputs(FirstOutput(model, *inputs), *inputs.values())

    return make
