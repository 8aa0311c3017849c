"""Programs of one operator each, to which `benchmarks.costs` fits its prices. No real model is among them."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xnnquant import get_symmetric_quantization_config as config

Shape = tuple[int, ...]

_FOUR_BITS = {"is_per_channel": True, "weight_qmin": -8, "weight_qmax": 7}
CONFIGS = {
    "float32": None,
    "float16": torch.float16,
    "static": config(is_per_channel=True),
    "dynamic": config(is_per_channel=True, is_dynamic=True),
    "static 4-bit": config(**_FOUR_BITS),
    "dynamic 4-bit": config(**_FOUR_BITS, is_dynamic=True),
    "dynamic 4-bit groups": config(**_FOUR_BITS, is_dynamic=True, group_size=32),
}
FLOATS = ("float32", "float16")
ELEMENTWISE = (*FLOATS, "static")
IN_HALF = "in_half"  # a module of this name is in float16 in any probe
LAYERS = (*ELEMENTWISE, "dynamic")


@dataclass(frozen=True)
class Probe:
    name: str
    precision: str
    model: nn.Module
    inputs: tuple[Tensor, ...]


class _Call(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


def _tensor(shape: Shape) -> Tensor:
    """A feature map is channels-last, as it is inside a network, so that no transpose is counted with its operator."""
    tensor = torch.rand(shape) + 0.5
    return tensor.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else tensor


def _probes(name: str, precisions: tuple[str, ...], operator: Callable[..., Tensor], *shapes: Shape) -> Iterator[Probe]:
    for precision in precisions:
        inputs = tuple(map(_tensor, shapes))
        yield Probe(f"{name} on {shapes}", precision, _Call(operator).eval(), inputs)


def _followers(name: str, operator: Callable[[Tensor], Tensor], shape: Shape) -> Iterator[Probe]:
    """Such an operator is int8 only between int8 neighbours."""

    def between_products(x: Tensor, before: Tensor, after: Tensor) -> Tensor:
        return operator(x * before) * after

    yield from _probes(name, FLOATS, operator, shape)
    yield from _probes(name, ("static",), between_products, shape, shape, tuple(operator(_tensor(shape)).shape))


def _layers() -> Iterator[Probe]:
    for rows, depth, columns in (
        *((1, 32, 32), (1, 64, 1024), (1, 1024, 128), (1, 768, 768)),
        *((12, 32, 32), (600, 32, 160), (100, 640, 32), (50, 256, 512), (20, 1536, 256)),
    ):
        layer = nn.Linear(depth, columns)
        yield from _probes(repr(layer), tuple(CONFIGS), layer, (rows, depth))
    for rows, width in ((8, 32), (400, 32)):
        layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(3)))
        yield from _probes(f"three linears of {width}", LAYERS, layers, (rows, width))
    for inputs, outputs, window, stride, side in (
        *((12, 72, 1, 1, 40), (56, 32, 1, 1, 30), (160, 20, 1, 1, 20), (256, 256, 1, 1, 9), (64, 128, 1, 2, 20)),
        *((3, 24, 3, 2, 80), (3, 48, 7, 2, 48), (8, 8, 3, 1, 6), (32, 32, 3, 1, 24), (128, 96, 3, 1, 10)),
    ):
        layer = nn.Conv2d(inputs, outputs, window, stride, window // 2)
        yield from _probes(repr(layer), LAYERS, layer, (1, inputs, side, side))
    for channels, window, stride, side in (
        *((16, 3, 1, 4), (16, 3, 2, 80), (56, 3, 1, 30), (320, 3, 1, 10)),
        *((24, 5, 1, 30), (104, 5, 2, 30), (512, 5, 1, 8), (64, 7, 1, 12)),
    ):
        layer = nn.Conv2d(channels, channels, window, stride, window // 2, groups=channels)
        yield from _probes(repr(layer), ELEMENTWISE, layer, (1, channels, side, side))
    for inputs, outputs, window, groups, side in (
        *((4, 4, 2, 1, 2), (24, 12, 2, 1, 24), (96, 48, 2, 1, 10), (8, 40, 4, 1, 16), (128, 32, 4, 1, 8)),
        *((24, 24, 2, 24, 12), (16, 100, 2, 1, 10)),
    ):
        layer = nn.ConvTranspose2d(inputs, outputs, window, 2, window // 2 - 1, groups=groups)
        yield from _probes(repr(layer), LAYERS, layer, (1, inputs, side, side))
    for stacks, rows, depth, columns in (
        *((1, 1, 8, 8), (8, 1, 64, 300), (4, 1, 500, 32), (8, 1, 16, 400)),
        *((1, 6, 8, 8), (4, 100, 32, 100), (2, 60, 400, 64), (6, 8, 64, 200)),
    ):
        yield from _probes("bmm", FLOATS, torch.bmm, (stacks, rows, depth), (stacks, depth, columns))


def _elementwise() -> Iterator[Probe]:
    for shapes in (
        ((2, 8), (2, 8)),
        ((300, 200), (300, 200)),
        ((1, 24, 50, 50), (1, 24, 1, 1)),
        ((1, 400, 12, 12), (1, 400, 1, 1)),
    ):
        yield from _probes("mul", ELEMENTWISE, torch.mul, *shapes)
        yield from _probes("add", ("static",), torch.add, *shapes)
    for shape in ((2, 8), (300, 200)):
        yield from _probes("mul by a number", ELEMENTWISE, lambda x: x * 3, shape)
        yield from _probes("add a number", ("static",), lambda x: x + 3, shape)
        for function in (F.hardswish, torch.sigmoid, F.gelu, F.relu):
            yield from _followers(function.__name__, function, shape)
        # With two operators, the price of dequantizing a result can be told from that of computing it.
        yield from _probes("mul twice", ELEMENTWISE, lambda x, y: x * y * y, shape, shape)
        yield from _probes("silu", FLOATS, F.silu, shape)
        yield from _probes("to float16", ("float32",), lambda x: x.half(), shape)
        for names in ((IN_HALF, "last"), ("first", IN_HALF)):
            pair = nn.Sequential(OrderedDict((name, _Call(lambda x: x * 3)) for name in names))
            for precision in ("float32", "static"):
                yield Probe(f"{names} on {shape}", precision, pair.eval(), (_tensor(shape),))
    for shape in ((2, 8), (600, 50), (40, 1000)):
        yield from _probes("softmax", FLOATS, lambda x: x.softmax(-1), shape)
    for shape in ((1, 16, 2, 2), (1, 24, 50, 50), (1, 128, 20, 20), (1, 800, 6, 6), (1, 256, 30, 30)):
        yield from _probes("mean", ELEMENTWISE, lambda x: x.mean((2, 3), keepdim=True), shape)


def _movement() -> Iterator[Probe]:
    for shape in ((1, 4, 4), (1, 3, 10000), (1, 200, 300), (12, 50, 64), (1, 500, 36), (1, 10000, 3)):
        yield from _followers("transpose", lambda x: x.permute(0, 2, 1), shape)
    for shape in ((100, 8, 32), (20, 10, 256)):
        yield from _probes("permute", FLOATS, lambda x: x.permute(1, 0, 2), shape)
        yield from _probes("cat", FLOATS, lambda x, y: torch.cat([x, y], -1), shape, shape)
    for shape, window in (((1, 16, 60, 60), 2), ((1, 128, 30, 30), 3), ((1, 512, 20, 20), 2)):
        yield from _followers(f"max pool of {window}", nn.MaxPool2d(window, 2), shape)
    yield from _probes("resize", FLOATS, nn.Upsample(scale_factor=2, mode="bilinear"), (1, 32, 20, 20))


def _outside_the_delegate() -> Iterator[Probe]:
    only_float = ("float32",)
    for rows, width in ((600, 16), (300, 64), (100, 240), (100, 256), (40, 1024)):
        yield from _probes("layer norm", only_float, nn.LayerNorm(width), (rows, width))
    yield from _probes("group norm", only_float, nn.GroupNorm(4, 32), (1, 32, 900))
    for shape in ((2, 8), (100, 200)):
        yield from _probes("variance", only_float, lambda x: x.var(-1), shape)
        yield from _probes("row mean", only_float, lambda x: x.mean(-1), shape)
        yield from _probes("erf", only_float, torch.erf, shape)
        yield from _probes("power", only_float, lambda x: x**1.5, shape)
        yield from _probes("cumulative sum", only_float, lambda x: x.cumsum(-1), shape)
        yield from _probes("where in rows", only_float, lambda x, y: torch.where(y > 1, x, y), shape, shape[1:])
        yield from _probes("comparison", only_float, lambda x: x > 1, shape)
        yield from _probes("where", only_float, lambda x, y: torch.where(x > 1, x, y), shape, shape)
        yield from _probes("index select", only_float, lambda x: x.index_select(0, torch.arange(len(x)).flip(0)), shape)
    for precision in ("float32", "dynamic"):
        yield Probe("embedding", precision, nn.Embedding(100, 256).eval(), (torch.randint(100, (1, 60)),))


def all_probes() -> list[Probe]:
    torch.manual_seed(0)
    return [*_layers(), *_elementwise(), *_movement(), *_outside_the_delegate()]
