"""Time each rewrite that is there for speed, and count its Arm instructions, beside the same program without it.

python -m benchmarks.rewrites [NAME ...]

The counts also go into `rewrites.md`, beside this file.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn
from torch._higher_order_ops.scan import scan
from torch.export import Dim
from torchvision.ops import deform_conv2d, nms, roi_align

import xnnquant
from benchmarks import instructions, measure, peers
from xnnquant.annotation.rewrites.loops import emit_scan
from xnnquant.files import write_atomically
from xnnquant.runtime.loading import LoadedMethod
from xnnquant.runtime.targets import Call

PAGE = Path(__file__).with_suffix(".md")
CHANNELS = 64
IMAGE, TOKENS = (1, CHANNELS, 28, 28), (1, 4, 64, CHANNELS)
FRAME, SEQUENCE = (96, 96, 3), (1, 16, CHANNELS)
VOLUME = (1, 4, 8, 14, 14)
VOLUMES = "volumes.volumes_to_planes"
RESIZES = "resizing.resizes_to_matrices"
CONTROL_FLOW = ".annotation.pipeline.open_control_flow"
NORMS = "norms.keep_norms_in_the_delegate"
COMPLEX = "complex_numbers.split_complex_tensors"
DECOMPOSITIONS = "decompositions.decompose_missing_operators"
ROI_ALIGN = "roi_align.expand_roi_align"
PICKS = "picks.pick_whole_rows"
POOLS = "refused_pools.rewrite_refused_pools"
ROWS = "variable_resizes.resize_by_rows"
SOFTMAXES = "softmax.take_softmaxes_into_the_delegate"
REDUCTIONS = "reductions.reduce_in_the_delegate"
COPIES = "copies.avoid_portable_copies"
MASKS = "masks.apply_masks_in_the_delegate"


class Between(nn.Module):
    """An operator between two layers. It may use two more, `a` and `b`."""

    def __init__(self, function: Callable[..., Tensor], make: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.function, self.first, self.a, self.b, self.last = function, make(), make(), make(), make()
        self.conv, self.norm = nn.Conv2d(CHANNELS, CHANNELS, 3, groups=CHANNELS), nn.BatchNorm2d(CHANNELS)
        self.rnn = nn.GRU(CHANNELS, CHANNELS)
        self.deformable = nn.Conv2d(CHANNELS, CHANNELS, 3)
        nn.init.uniform_(self.norm.weight, 0.5, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.function(self, self.first(x)))


@dataclass(frozen=True)
class Case:
    rewrite: str  # its function, within xnnquant.annotation.rewrites or, with a dot first, within xnnquant
    function: Callable[..., Tensor]
    shape: tuple[int, ...] = IMAGE
    has_variable_length: bool = False
    has_variable_sides: bool = False
    instead: Any = mock.DEFAULT  # what takes the function's place, if a program cannot do without it
    in_plugin_flow: bool = False

    def model(self) -> nn.Module:
        layer = functools.partial(nn.Conv2d, kernel_size=1) if self.shape == IMAGE else nn.Linear
        return Between(self.function, functools.partial(layer, CHANNELS, CHANNELS))

    def sample(self) -> Tensor:
        return torch.randn(self.shape)


class Stem(nn.Module):
    """A network's first steps, with layers of its own for them."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function, self.conv, self.patches = function, nn.Conv2d(3, 16, 3, 2), nn.Conv2d(3, CHANNELS, 8, 8)
        self.block = nn.Sequential(nn.LayerNorm(CHANNELS), nn.Linear(CHANNELS, CHANNELS))

    def forward(self, x: Tensor) -> Tensor:
        return self.function(self, x)


class StemCase(Case):
    def model(self) -> nn.Module:
        return Stem(self.function)

    def sample(self) -> Tensor:
        return torch.randint(256, FRAME, dtype=torch.uint8) if self.shape == FRAME else super().sample()


class LookupCase(Case):
    def model(self) -> nn.Module:
        return nn.Sequential(nn.Embedding(CHANNELS, CHANNELS), nn.Linear(CHANNELS, CHANNELS))

    def sample(self) -> Tensor:
        return torch.randint(CHANNELS, self.shape)


def branches(model: Between, x: Tensor) -> Tensor:
    return torch.cond(x.mean() > model.first.bias.mean(), lambda y: model.a(y), lambda y: model.b(y), (x,))


def scanned(model: Between, x: Tensor) -> Tensor:
    def step(state: Tensor, frame: Tensor) -> tuple[Tensor, Tensor]:
        state = (model.a(state) + model.b(frame)).tanh()
        return state, state.clone()

    return scan(step, torch.zeros_like(x[0]), x)[1]


def deformable_attention(_: Between, x: Tensor) -> Tensor:
    """Two heads, with four points on each of two levels."""
    heads = x.view(2, CHANNELS // 2, 28 * 28)
    levels = heads.view(2, -1, 28, 28), heads[..., : 14 * 14].reshape(2, -1, 14, 14)
    grids = heads[:, :16].mT.reshape(2, -1, 8, 2).chunk(2, 2)
    samples = [F.grid_sample(*each, align_corners=False) for each in zip(levels, grids, strict=True)]
    return (torch.cat(samples, -1) * heads[:, None, 16:24].mT.softmax(-1)).sum(-1).view(IMAGE)


def cropped_by_data(model: Between, x: Tensor) -> Tensor:
    """To half of the bound."""
    width = (x[0, 0, 0, :14] > -9).sum().item()
    torch._check(width >= 2)
    torch._check(width <= 28)
    return model.a(x[..., :width])


class VolumeCase(Case):
    def model(self) -> nn.Module:
        return nn.Sequential(nn.Conv3d(4, 16, 1), self.function(), nn.Conv3d(16, 4, 1))


class Bags(nn.Module):
    """Eight bags of one length, which it is given as offsets."""

    def __init__(self, mode: str) -> None:
        super().__init__()
        self.bag = nn.EmbeddingBag(CHANNELS, CHANNELS, mode=mode)
        self.last = nn.Linear(CHANNELS, CHANNELS)

    def forward(self, ids: Tensor) -> Tensor:
        return self.last(self.bag(ids, torch.arange(0, len(ids), len(ids) // 8)))


class BagCase(LookupCase):
    def model(self) -> nn.Module:
        return self.function()


def deformed(model: nn.Module, x: Tensor) -> Tensor:
    return deform_conv2d(x, model.a(x)[:, :18], model.deformable.weight, padding=1)


def spectrogram(_model: nn.Module, x: Tensor) -> Tensor:
    """Of one second at 16 kHz."""
    return torch.stft(x.flatten(), 400, 160, window=torch.hann_window(400), return_complex=True).abs()[:, :CHANNELS]


def vocoded(model: Between, x: Tensor) -> Tensor:
    """From 64 frames of 129 bins."""
    magnitudes, phases = (each.view(-1, CHANNELS)[:129] for each in (x.exp(), model.a(x)))
    return torch.istft(torch.polar(magnitudes, phases), 256, 64, window=torch.hann_window(256)).view(-1, CHANNELS)


def rotated(_model: nn.Module, x: Tensor) -> Tensor:
    turns = torch.polar(torch.ones(64, 32), torch.arange(64.0)[:, None] / torch.arange(1, 33))
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (32, 2))) * turns).flatten(-2)


def regions(x: Tensor, ratio: int) -> Tensor:
    """Of 16 boxes, at 7 x 7."""
    corners = x[0, :2, 0, :16].T.sigmoid() * 14
    return roi_align(x, [torch.cat([corners, corners + 12], 1)], 7, sampling_ratio=ratio)


def suppressed(_model: nn.Module, x: Tensor) -> Tensor:
    """The best 100 of 1,024 boxes."""
    rows = x.view(1024, 16)
    boxes = torch.cat([rows[:, :2], rows[:, :2] + 0.2], 1)
    return x.view(-1, CHANNELS)[nms(boxes, rows[:, 2], 0.5)[:100] // 4]


def decoded_boxes(_: nn.Module, x: Tensor) -> Tensor:
    centres, sizes = x.reshape(1, -1, 4).chunk(2, -1)
    return torch.cat([centres - sizes, centres + sizes], -1).reshape(x.shape)


CASES = {
    "SiLU": Case("activations.unify_activations", lambda _, x: F.silu(x)),
    "Hardsigmoid": Case("activations.unify_activations", lambda _, x: F.hardsigmoid(x)),
    "ReLU after cat": Case(
        "activations.move_activations_before_cat", lambda m, x: torch.cat([m.a(x), m.b(x)], 2).relu()
    ),
    "Scale and shift": Case("affine.fold_scales_and_shifts", lambda _, x: x * 3 + 1),
    "Lone batch norm": Case("batch_norm.spell_out_batch_norms", lambda m, x: m.norm(x.relu())),
    "Padding": Case("layer_forms.absorb_padding", lambda m, x: m.conv(F.pad(x, (1, 1, 1, 1)))),
    "Chunk": Case("movement.unify_movement", lambda _, x: torch.mul(*x.chunk(2, 2))),
    "Average pool, 2 x 2": Case("pooling.unify_pooling", lambda _, x: F.avg_pool2d(x, 2)),
    "Average pool, 3 x 3, padded": Case("pooling.unify_pooling", lambda _, x: F.avg_pool2d(x, 3, 1, 1)),
    "Average pool, 4 x 4": Case("pooling.unify_pooling", lambda _, x: F.avg_pool2d(x, 4)),
    "Average pool, 5 x 5, padded": Case("pooling.unify_pooling", lambda _, x: F.avg_pool2d(x, 5, 1, 2)),
    "Mean over the width": Case("pooling.unify_pooling", lambda _, x: x.mean(3, keepdim=True)),
    "Nearest upsampling, 2x": Case("upsampling.expand_nearest_upsampling", lambda _, x: F.interpolate(x, None, 2)),
    "Nearest upsampling, 4x": Case("upsampling.expand_nearest_upsampling", lambda _, x: F.interpolate(x, None, 4)),
    "Nearest upsampling, 28 to 55": Case("upsampling.expand_nearest_upsampling", lambda _, x: F.interpolate(x, 55)),
    "Linear upsampling in 1-D": Case(
        "upsampling.lift_1d_upsampling", lambda _, x: F.interpolate(x.mT, None, 4, "linear").mT, SEQUENCE
    ),
    "Bicubic resize": Case(RESIZES, lambda _, x: F.interpolate(x, 40, mode="bicubic")),
    "Antialiased resize": Case(RESIZES, lambda _, x: F.interpolate(x, 12, mode="bilinear", antialias=True)),
    "Uneven adaptive pool": Case(RESIZES, lambda _, x: F.adaptive_avg_pool2d(x, 6)),
    "Reflection padding": Case("padding.pads_to_cats", lambda m, x: m.conv(F.pad(x, (1, 1, 1, 1), "reflect"))),
    "Circular padding": Case("padding.pads_to_cats", lambda m, x: m.conv(F.pad(x, (1, 1, 1, 1), "circular"))),
    "Conv3d": VolumeCase(VOLUMES, lambda: nn.Conv3d(16, 16, 3, padding=1), VOLUME),
    "Conv3d, depthwise": VolumeCase(VOLUMES, lambda: nn.Conv3d(16, 16, 3, padding=1, groups=16), VOLUME),
    "ConvTranspose3d": VolumeCase(VOLUMES, lambda: nn.ConvTranspose3d(16, 16, 2, 2), VOLUME),
    "MaxPool3d": VolumeCase(VOLUMES, lambda: nn.MaxPool3d(3, 2, 1), VOLUME),
    "EmbeddingBag, mean": BagCase("bags.bags_to_lookups", lambda: Bags("mean"), (256,)),
    "EmbeddingBag, max": BagCase("bags.bags_to_lookups", lambda: Bags("max"), (256,)),
    "Deformable conv": Case("deformable.expand_deformable_convs", deformed),
    "stft": Case(COMPLEX, spectrogram, TOKENS),
    "polar and istft": Case(COMPLEX, vocoded, TOKENS),
    "Complex product": Case(COMPLEX, rotated, TOKENS),
    "roi_align": Case(ROI_ALIGN, lambda _, x: regions(x, 2)),
    "roi_align, with samples by size": Case(ROI_ALIGN, lambda _, x: regions(x, -1)),
    "nms": Case(".deploy.method.use_loops", suppressed, TOKENS),
    "Rows by a mask": Case("selections.simplify_selections", lambda _, x: x[0, 0][x[0, 0, :, 0] > -9], TOKENS),
    "cumprod": Case(DECOMPOSITIONS, lambda _, x: x.sigmoid().cumprod(1), SEQUENCE),
    "Sort": Case("sorting.sorts_to_topk", lambda _, x: x.sort().values, SEQUENCE),
    "Attention": Case(
        "attention.expand_attention", lambda m, x: F.scaled_dot_product_attention(m.a(x), m.b(x), x), TOKENS
    ),
    "Matmul of activations": Case("attention.use_batched_matmul", lambda m, x: m.a(x) @ x, TOKENS),
    "First token": Case("read_rows.compute_only_read_rows", lambda m, x: m.a(F.gelu(x))[:, 0], SEQUENCE),
    "Cube": Case("operands.unify_arithmetic", lambda _, x: x**3, TOKENS),
    "GRU": Case("recurrent.unroll_recurrent_layers", lambda m, x: m.rnn(x)[0], (2, 16, CHANNELS)),
    "GRU of variable length": Case(
        "loops.emit_loop", lambda m, x: m.rnn(x[0])[0], SEQUENCE, has_variable_length=True, instead=emit_scan
    ),
    "Branches": Case(CONTROL_FLOW, branches),
    "Branches, in the plugin flow": Case(CONTROL_FLOW, branches, in_plugin_flow=True),
    "Scan": Case(CONTROL_FLOW, scanned, (16, 4, CHANNELS)),
    "Scan, in the plugin flow": Case(CONTROL_FLOW, scanned, (16, 4, CHANNELS), in_plugin_flow=True),
    "Width from the data, in the plugin flow": Case(
        "bounds.pad_layers_to_bounds", cropped_by_data, in_plugin_flow=True
    ),
    "RMS norm": Case(NORMS, lambda _, x: x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt(), SEQUENCE, True),
    "Layer norm": Case(NORMS, lambda _, x: F.layer_norm(x, [CHANNELS]), TOKENS),
    "Group norm": Case(NORMS, lambda _, x: F.group_norm(x, 8)),
    "Variance": Case(NORMS, lambda _, x: x / x.std(-1, keepdim=True), TOKENS),
    "Masked scores": Case(
        MASKS, lambda _, x: (x @ x.mT).masked_fill(x[:, :1, :1] < -9, -math.inf).softmax(-1) @ x, TOKENS
    ),
    "Mask of an attention": Case(
        MASKS, lambda _, x: F.scaled_dot_product_attention(x, x, x, attn_mask=x[:, :1] > -9), TOKENS
    ),
    "Deformable attention": Case("sampled_sums.sum_samples_by_products", deformable_attention),
    "Index by a matrix": Case(PICKS, lambda _, x: x[:, torch.arange(16).view(4, 4)], SEQUENCE),
    "Every other element": Case(PICKS, lambda _, x: torch.cat([x[..., 1::2], x[..., ::2]], -1), SEQUENCE),
    "Chunk at a variable length": Case(
        ".runtime.variable_slices._cuts_a_fixed_axis",
        lambda m, x: m.a(torch.cat(x.chunk(2, 2)[::-1], 2)),
        SEQUENCE,
        has_variable_length=True,
        instead=lambda _: False,
    ),
    "Gather for all heads": Case(
        COPIES,
        lambda _, x: x.gather(3, x[0, 0].long().clamp(0, 63).expand(TOKENS)),
        TOKENS,
    ),
    "Softplus": Case("logarithms.spell_out_logarithms", lambda _, x: F.softplus(x), TOKENS),
    "Mish": Case("logarithms.spell_out_logarithms", lambda _, x: F.mish(x)),
    "log1p": Case("logarithms.spell_out_logarithms", lambda _, x: x.abs().log1p(), SEQUENCE),
    "Softmax over 16 bins": Case(SOFTMAXES, lambda _, x: x.view(1, 4, 16, -1).transpose(1, 2).softmax(1).view(IMAGE)),
    "Log-softmax": Case(SOFTMAXES, lambda _, x: x.log_softmax(-1), TOKENS),
    "Power of 1.5": Case("powers.spell_out_powers", lambda _, x: x.abs() ** 1.5, TOKENS),
    "Maximum and mean of the channels": Case(REDUCTIONS, lambda _, x: x * x.amax(1, True) - x.abs().mean(1, True)),
    "Roll and flip": Case(COPIES, lambda _, x: x.roll(3, 3).flip(2)),
    "Decoding of boxes": Case("short_axes.put_short_axes_first", decoded_boxes, TOKENS),
    "Pixel shuffle": Case("shuffles.shuffle_whole_pixels", lambda _, x: F.pixel_shuffle(torch.cat([x] * 4, 1), 2)),
    "Nearest upsampling at variable sides": Case(ROWS, lambda _, x: F.interpolate(x, None, 2), has_variable_sides=True),
    "Bilinear upsampling at variable sides": Case(
        ROWS, lambda _, x: F.interpolate(x, None, 2, "bilinear"), has_variable_sides=True
    ),
    "Max pool with ceil_mode at variable sides": Case(
        POOLS, lambda _, x: F.max_pool2d(x, 3, 2, ceil_mode=True), has_variable_sides=True
    ),
    "Long lookup": LookupCase(".runtime.lowering.scale_rows_in_the_delegate", lambda _, x: x, (1, 256)),
    "Camera frame": StemCase(
        "frames.read_frames_in_place", lambda m, x: m.conv((x.permute(2, 0, 1)[None] / 255 - 0.45) / 0.22), FRAME
    ),
    "Patch conv": StemCase(
        "patches.patches_to_linears", lambda m, x: m.block(m.patches(x).flatten(2).mT), (1, 3, 96, 96)
    ),
}


def program(case: Case, sample: Tensor, *, is_rewritten: bool) -> bytes:
    torch.manual_seed(0)
    target = f"xnnquant{'' if case.rewrite.startswith('.') else '.annotation.rewrites.'}{case.rewrite}"
    shapes = ({1: Dim.DYNAMIC(max=64)},) if case.has_variable_length else None
    if case.has_variable_sides:
        shapes = ({2: Dim.DYNAMIC(max=64), 3: Dim.DYNAMIC(max=64)},)
    samples = [sample, -sample] if case.function is branches else [sample]
    same_precisions = xnnquant.Recovery(smooth=False, rotate=False, check_ranges=False, mix_precisions=False)
    with contextlib.nullcontext() if is_rewritten else mock.patch(target, case.instead):
        model = case.model().eval()
        if case.in_plugin_flow:
            return peers.with_plugin(model, xnnquant.XNNPACKQuantizer.automatic(), [(each,) for each in samples])
        return xnnquant.quantize(model, sample, samples, dynamic_shapes=shapes, recovery=same_precisions).to_pte()


def record_counts(name: str, without: float | None, with_it: float) -> None:
    """Renew this case's row in the page, or add it at the end."""
    before = "no kernel" if without is None else f"{without:.2f}"
    row = f"| {name} | {before} | {with_it:.2f} |"
    lines = [row if line.startswith(f"| {name} |") else line for line in PAGE.read_text(encoding="utf-8").splitlines()]
    if row not in lines:
        lines.append(row)
    write_atomically(PAGE, "\n".join(lines) + "\n")


def main() -> None:
    measure.use_threads(1)
    rows = []
    for name in sys.argv[1:] or CASES:
        sample = CASES[name].sample()
        rewritten = program(CASES[name], sample, is_rewritten=True)
        calls = [Call("forward", [sample])] * 2
        try:
            programs = [program(CASES[name], sample, is_rewritten=False), rewritten]
        except xnnquant.XnnquantError:  # the runtime lacks the operator
            rows.append([name, None, None, instructions.millions(rewritten, calls)])
            continue
        jobs = {str(index): functools.partial(LoadedMethod(each), [sample]) for index, each in enumerate(programs)}
        without, with_it = measure.interleaved_medians(jobs, seconds=1).values()
        counts = [instructions.millions(each, calls) for each in programs]
        rows.append([name, without / with_it, *counts])
    headers = "Rewrite", "Speed on x86", "Arm, M instructions without", "With"
    print(tabulate(rows, headers, "github", floatfmt=".2f", missingval="no kernel"))
    for name, _, *counts in rows:
        record_counts(name, *counts)


if __name__ == "__main__":
    main()
