"""Small random models, each drawn from its number as plain data that a test can keep."""

import copy
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.scan import scan
from torch.export import Dim

from tests.kit import DYNAMIC, FOUR_BIT, PER_TENSOR, QAT, STATIC, STATIC_FOUR_BIT, Net, config, norm
from xnnquant import XNNPACKQuantizer

CONFIGS = {
    "static": STATIC,
    "per tensor": PER_TENSOR,
    "dynamic": DYNAMIC,
    "4-bit": FOUR_BIT,
    "static 4-bit": STATIC_FOUR_BIT,
    "from -128": config(True, weight_qmin=-128),
    "symmetric": config(True, symmetric_activations=True, power_of_two=True),
    "qat": QAT,
    "float": None,
    "float16": torch.float16,
}


def _as_signal(*layers):
    return Net(lambda m, x: m.inner(x.flatten(2)).reshape(x.shape), inner=nn.Sequential(*layers))


def _as_tokens(function, **parts):
    return Net(lambda m, x: function(m, x.flatten(2).mT).mT.reshape(x.shape), **parts)


def _weighted(function, *sizes):
    return Net(function, w=nn.Parameter(torch.randn(sizes)))


def _cropped(*layers):
    return Net(lambda m, x: m.inner(x)[:, :, : x.shape[2], : x.shape[3]], inner=nn.Sequential(*layers))


def _write(x, y):
    result = x.clone()
    result[..., :1] = y[..., -1:]
    return result.mul_(0.5).relu_()


def _write_through_view(x, y):
    result = x * 2
    result.flatten(2)[:, 0].add_(y.flatten(2)[:, -1])
    return result


def _delay(m, x):
    result = x + m.line[0].view(-1, 1, 1)
    m.line.copy_(torch.cat([m.line[1:], m.fc(x.mean((0, 2, 3)))[None]]))
    return result


def _running_mean(m, x):
    return x - m.level.mul_(0.5).add_(x.mean((0, 2, 3), keepdim=True), alpha=0.5)


def _to_size(m, x):
    fine = m.fine(x).relu()
    return fine + F.interpolate(m.coarse(fine), fine.shape[2:], mode="bilinear")


def _as_volume(*layers):
    return Net(lambda m, x: m.inner(x[:, None])[:, 0], inner=nn.Sequential(*layers))


def _in_branches(m, x):
    if torch.compiler.is_exporting():  # outside an export, cond and scan would compile at each call
        return torch.cond(x.mean() > 0, lambda x: m.left(x).relu(), lambda x: m.right(x), (x,))
    return m.left(x).relu() if x.mean() > 0 else m.right(x)


def _scanned(m, x):
    def turn(state, column):
        state = (m.fc(column) + state / 2).tanh()
        return state, state.clone()

    columns = x.permute(3, 0, 2, 1).contiguous()
    state = torch.zeros_like(columns[0])
    if torch.compiler.is_exporting():
        return scan(turn, state, columns)[1].permute(1, 3, 2, 0)
    states = []
    for column in columns:
        state, _ = turn(state, column)
        states.append(state)
    return torch.stack(states).permute(1, 3, 2, 0)


def _down_the_columns(m, x):
    columns = x.tanh().permute(0, 3, 2, 1)
    states, _ = m.inner(columns.flatten(0, 1))
    return torch.add(*states.chunk(2, -1)).reshape(columns.shape).permute(0, 3, 2, 1)


def _recurrent(kind, channels):
    return Net(_down_the_columns, inner=kind(channels, channels, batch_first=True, bidirectional=True))


def _bags(m, x):
    weights = x.mean((0, 2, 3)).tanh().repeat(2)
    return x + m.bag(m.ids, m.offsets, weights)[:, None]


def _with_bags(channels, width):
    offsets = torch.randint(2 * channels, (channels,)).sort().values
    offsets[0] = 0
    return Net(_bags, bag=nn.EmbeddingBag(9, width, mode="sum"), ids=torch.randint(9, (2 * channels,)), offsets=offsets)


def _deformable(channels):
    from torchvision.ops import DeformConv2d

    inner = DeformConv2d(channels, channels, (1, 3), padding=(0, 1))
    return Net(lambda m, x: m.inner(x, m.offsets(x).tanh()), inner=inner, offsets=nn.Conv2d(channels, 6, 1))


def _filtered(m, x):
    signal = x.flatten(2).flatten(0, 1)
    spectrum = torch.stft(signal, 4, 1, window=m.window, pad_mode="constant", return_complex=True)
    spectrum = spectrum * torch.polar(m.gains(spectrum.abs().tanh()).sigmoid(), m.phases)
    return torch.istft(spectrum, 4, 1, window=m.window).reshape(x.shape)


def _positive_rows(m, x):
    """The data decides the length that the conv sees."""
    rows = F.pad(x.movedim(1, -1).flatten(0, 2), (0, 0, 0, 1), value=1.0)
    kept = rows[rows[:, 0] > 0]
    torch._check(kept.shape[0] > 0)
    return x + m.inner(kept.T[None])[0, :, -1].view(-1, 1, 1)


# Batch norms have no momentum, so that a QAT step leaves the float result as it was.
# Each step keeps the shape [batch, channels, height, width], so that any two results can meet.
LAYERS = {
    "conv": lambda c, w: nn.Conv2d(c, c, 3, padding=1),
    "depthwise": lambda c, w: nn.Conv2d(c, c, 3, padding=1, groups=c, bias=False),
    "dilated": lambda c, w: nn.Conv2d(c, c, (1, 3), padding=(0, 2), dilation=2),
    "same": lambda c, w: nn.Conv2d(c, c, 2, padding="same"),
    "replicated": lambda c, w: nn.Conv2d(c, c, 3, padding=1, padding_mode="replicate"),
    "padded": lambda c, w: nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(c, c, 2), nn.ReLU(inplace=True)),
    "transposed": lambda c, w: nn.ConvTranspose2d(c, c, 3, padding=1),
    "down and up": lambda c, w: _cropped(nn.Conv2d(c, 2 * c, 3, 2, 1), nn.ConvTranspose2d(2 * c, c, 2, 2, groups=c)),
    "subpixel": lambda c, w: _cropped(nn.Conv2d(c, 4 * c, 1, 2), nn.PixelShuffle(2)),
    "conv norm": lambda c, w: nn.Sequential(nn.Conv2d(c, c, 1), norm(c, momentum=0), nn.ReLU6()),
    "bottleneck": lambda c, w: nn.Sequential(nn.Conv2d(c, 5, 1), nn.ReLU(), nn.Conv2d(5, c, 1, bias=False)),
    "conv1d": lambda c, w: _as_signal(nn.Conv1d(c, c, 3, padding=1)),
    "causal conv1d": lambda c, w: _as_signal(
        nn.ConstantPad1d((2, 0), 0.0), nn.Conv1d(c, c, 3, groups=c), norm(c, nn.BatchNorm1d, momentum=0), nn.ReLU()
    ),
    "transposed conv1d": lambda c, w: _as_signal(nn.ConvTranspose1d(c, c, 2, 2), nn.MaxPool1d(2)),
    "linear": lambda c, w: nn.Linear(w, w),
    "mlp": lambda c, w: nn.Sequential(nn.Linear(w, 32), nn.GELU(), nn.Linear(32, w, bias=False), nn.ReLU()),
    "token linear": lambda c, w: _as_tokens(lambda m, x: m.inner(x), inner=nn.Linear(c, c)),
    "self-attention": lambda c, w: _as_tokens(
        lambda m, x: m.inner(*[x.tanh()] * 3)[0], inner=nn.MultiheadAttention(c, 1, batch_first=True)
    ),
    "excite": lambda c, w: Net(lambda m, x: x * m.fc(x.mean((2, 3))).sigmoid()[..., None, None], fc=nn.Linear(c, c)),
    "matmul": lambda c, w: _weighted(lambda m, x: x @ m.w, w, w),
    "einsum": lambda c, w: _weighted(lambda m, x: torch.einsum("bchw,cd->bdhw", x, m.w), c, c),
    "gain": lambda c, w: _weighted(lambda m, x: m.w * x, c, 1, 1),
    "offset": lambda c, w: _weighted(lambda m, x: m.w - x, w),
    "prefix": lambda c, w: _weighted(lambda m, x: torch.cat([m.w.expand(x.shape[0], c, 1, w), x], 2)[:, :, :-1], w),
    "batch norm": lambda c, w: norm(c, momentum=0),
    "layer norm": lambda c, w: nn.LayerNorm(w, eps=0.1),
    "group norm": lambda c, w: nn.GroupNorm(1, c, eps=0.1),
    "prelu": lambda c, w: nn.PReLU(c),
    "instance norm": lambda c, w: nn.InstanceNorm2d(c, eps=0.1, affine=True),
    "reflected": lambda c, w: nn.Conv2d(c, c, (1, 3), padding=(0, 1), padding_mode="reflect"),
    "plain conv": lambda c, w: nn.Conv2d(c, c, 1, bias=False),
    "plain linear": lambda c, w: nn.Linear(w, w, bias=False),
    "pooled gate": lambda c, w: Net(lambda m, x: x * m.fc(x.mean((2, 3), True)).sigmoid(), fc=nn.Conv2d(c, c, 1)),
    "to a size": lambda c, w: Net(_to_size, fine=nn.Conv2d(c, c, 1), coarse=nn.Conv2d(c, c, 3, 2, 1)),
    "delay line": lambda c, w: Net(_delay, fc=nn.Linear(c, c), line=torch.randn(2, c)),
    "running mean": lambda c, w: Net(_running_mean, level=torch.randn(1, c, 1, 1)),
}
# ExecuTorch runs these only as xnnquant rewrites them.
REWRITTEN_LAYERS = {
    "conv3d": lambda c, w: _as_volume(nn.Conv3d(1, 2, 3, padding=1), nn.ReLU(), nn.Conv3d(2, 1, (3, 1, 1), 1, "same")),
    "transposed conv3d": lambda c, w: _as_volume(nn.ConvTranspose3d(1, 1, 2, 2), nn.MaxPool3d(2)),
    "branches": lambda c, w: Net(_in_branches, left=nn.Conv2d(c, c, 3, padding=1), right=nn.Conv2d(c, c, 1)),
    "scan": lambda c, w: Net(_scanned, fc=nn.Linear(c, c)),
    "lstm": lambda c, w: _recurrent(nn.LSTM, c),
    "gru": lambda c, w: _recurrent(nn.GRU, c),
    "bags": _with_bags,
    "deformable": lambda c, w: _deformable(c),
    "stft": lambda c, w: Net(_filtered, gains=nn.Conv1d(3, 3, 1), phases=torch.randn(3, 1), window=torch.rand(4) + 1),
    "positive rows": lambda c, w: Net(_positive_rows, inner=nn.Conv1d(c, c, 1)),
    "circular": lambda c, w: nn.Conv2d(c, c, 3, padding=1, padding_mode="circular"),
}
LAYERS |= REWRITTEN_LAYERS
WITH_CONTROL_FLOW = {"branches", "scan", "lstm", "gru"}
STATE = ("line", "level")


def _tied(layer):
    """A layer with the same weights, and biases of its own."""
    other = copy.deepcopy(layer, {id(weight): weight for weight in layer.parameters() if weight.dim() > 1})
    for name, bias in other.named_parameters():
        if name.endswith("bias") and bias.dim() == 1:
            nn.init.uniform_(bias, -0.5, 0.5)
    return other


def _scaled(layer):
    """A layer with the same integers, at other scales."""
    other = copy.deepcopy(layer)
    for weight in other.parameters():
        weight.data *= 4
    return other


# Each makes a layer from the one before it.
RELATIVES = {"again": lambda layer: layer, "equal": copy.deepcopy, "tied": _tied, "scaled": _scaled}
FUNCTIONS = {
    "add": torch.add,
    "add relu": lambda x, y: (x + y).relu(),
    "add in place": lambda x, y: (x * 3).add_(y, alpha=2).clamp_(0, 6),
    "sub": torch.sub,
    "gate": lambda x, y: x * y.mean((2, 3), keepdim=True).sigmoid(),
    "mul": lambda x, y: x * y.tanh(),
    "mul relu": lambda x, y: (x * y.clamp(-1, 1)).relu(),
    "div": lambda x, y: x / (y.abs() + 1),
    "maximum": torch.maximum,
    "where": lambda x, y: torch.where(torch.arange(x.shape[3]) > 0, x, y),
    "cat channels": lambda x, y: torch.cat([x, y], 1)[:, 1 : 1 + x.shape[1]],
    "cat width": lambda x, y: F.avg_pool2d(torch.cat([x, y], 3), (1, 2)),
    "cat batch": lambda x, y: torch.sub(*torch.cat([x, y.relu()]).chunk(2)),
    "glu": lambda x, y: F.glu(torch.cat([x, y], 1), 1),
    "stack": lambda x, y: torch.stack([x, y]).mean(0),
    "unbind": lambda x, y: torch.stack([*x.unbind(1)[1:], y[:, 0]], 1),
    "write": _write,
    "write through a view": _write_through_view,
    "attention": lambda x, y: F.scaled_dot_product_attention(x.tanh(), y.tanh(), y, is_causal=True),
    "bmm": lambda x, y: (x.tanh() @ y.tanh().mT).softmax(-1) @ y,
    "centre": lambda x, y: x - y.mean(-1, keepdim=True),
    "channel mean": lambda x, y: x + y.mean(1, keepdim=True),
    "channel max": lambda x, y: x + y.amax(1, keepdim=True),
    "sum": lambda x, y: x + y.sum(2).unsqueeze(2),
    "broadcast": lambda x, y: F.adaptive_avg_pool2d(y, 1).expand_as(x) + x,
    "global max": lambda x, y: x + F.adaptive_max_pool2d(y, 1),
    "identity": lambda x, _: F.dropout(x.contiguous(), training=False).clone(),
    "relu": lambda x, _: x.relu(),
    "clamp": lambda x, _: x.clamp(-0.5, 2),
    "clamp above zero": lambda x, _: x.clamp(min=0.25),
    "leaky relu": lambda x, _: F.leaky_relu(x, 0.2),
    "sigmoid": lambda x, _: x.sigmoid(),
    "silu": lambda x, _: F.silu(x),
    "hardswish": lambda x, _: F.hardswish(x),
    "hardsigmoid": lambda x, _: F.hardsigmoid(x),
    "gelu": lambda x, _: F.gelu(x),
    "elu": lambda x, _: F.elu(x),
    "neg": lambda x, _: -x,
    "root": lambda x, _: (x.abs() + 1).sqrt(),
    "rms": lambda x, _: x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt(),
    "softmax": lambda x, _: x.softmax(-1),
    "channel softmax": lambda x, _: x.softmax(1),
    "shift": lambda x, _: 2 - x / 3,
    "huge": lambda x, _: x * 1e3,
    "tiny": lambda x, _: x * 1e-4,
    "max pool": lambda x, _: F.max_pool2d(x, 3, 1, 1),
    "average pool": lambda x, _: F.avg_pool2d(x, 3, 1, 1),
    "pad": lambda x, _: F.pad(x, (1, 0, 0, 1))[:, :, 1:, :-1],
    "pad channels": lambda x, _: F.pad(x, (0, 0, 0, 0, 1, 0))[:, :-1],
    "resample": lambda x, _: F.max_pool2d(F.interpolate(x, scale_factor=2), 2),
    "bilinear": lambda x, _: F.interpolate(x, scale_factor=2, mode="bilinear")[:, :, ::2, ::2],
    "shuffle": lambda x, _: x.transpose(1, 3).reshape(x.shape),
    "channels last": lambda x, _: x.permute(0, 2, 3, 1).tanh().permute(0, 3, 1, 2),
    "roll": lambda x, _: x.roll(1, 3),
    "cumsum": lambda x, _: x.cumsum(2),
    "flip": lambda x, _: x.flip(1),
    "cube": lambda x, _: x.tanh() ** 3,
    "log softmax": lambda x, _: x.log_softmax(2),
    "expectation": lambda x, y: x + (y.softmax(1) * torch.arange(y.shape[1]).view(-1, 1, 1)).sum(1, keepdim=True),
    "masked": lambda x, y: x.masked_fill(torch.arange(x.shape[3]) > 2, -torch.inf).softmax(-1) * y,
}
REWRITTEN_FUNCTIONS = {
    "pool3d": lambda x, _: F.max_pool3d(F.avg_pool3d(F.pad(x[:, None], (1,) * 6), 3, 1), 3, 1, 1)[:, 0],
    "bicubic": lambda x, _: F.interpolate(x, scale_factor=2, mode="bicubic")[:, :, 1::2, ::2],
    "sort": lambda x, _: x.sort(-1, descending=True).values,
    "sort channels": lambda x, _: x.sort(1).values,
    "fft": lambda x, y: torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(y.tanh()).conj(), x.shape[3]),
    "warp": lambda x, y: F.grid_sample(x, torch.stack([y[:, 0], y[:, -1]], -1).tanh(), align_corners=True),
}
FUNCTIONS |= REWRITTEN_FUNCTIONS
REWRITTEN = {*REWRITTEN_LAYERS, *REWRITTEN_FUNCTIONS}


class Ending(NamedTuple):
    """One more output, of a kind that the measure reads in its own way.

    Attributes:
        make: From the first output.
        read: From what it made and the float model's first output, values that a little noise changes little.
    """

    make: Callable
    read: Callable = lambda made, _: made
    has_free_size: bool = False


def _boxes_and_scores(x):
    return torch.cat([x.tanh() * 300, x.sigmoid()], 1)


def _is_set(x):
    return torch.arange(x.shape[3]) % 2 == 1


def _suppressed(x):
    from torchvision.ops import nms

    corners = x.flatten()[:, None].sigmoid() * torch.tensor([9.0, 5.0])
    return nms(torch.cat([corners, corners + 4], 1), x.flatten(), 0.5)


ENDINGS = {
    "parts": Ending(_boxes_and_scores, lambda made, x: made[:, x.shape[1] :]),
    "offset": Ending(lambda x: x.tanh() + 300, lambda made, _: made - 300),
    "set values": Ending(lambda x: x.masked_fill(_is_set(x), -1e4), lambda made, x: made + 1e4 * _is_set(x)),
    "picture": Ending(lambda x: (x.sigmoid() * 255).to(torch.uint8), lambda made, _: made / 255),
    "labels": Ending(lambda x: x.argmax(1, keepdim=True), lambda made, x: x.gather(1, made)),
    "class scores": Ending(lambda x: x.mean((2, 3)).softmax(1)),
    "best rows": Ending(lambda x: x.flatten(1).topk(2).indices, lambda made, x: x.flatten(1).gather(1, made)),
    "over a threshold": Ending(lambda x: x[x > 0], lambda made, _: made.sum(), has_free_size=True),
    "suppressed": Ending(_suppressed, lambda made, x: x.flatten()[made[0]], has_free_size=True),
    "random": Ending(lambda x: x + torch.rand_like(x), lambda made, _: made.isfinite().float()),
}

TWISTS = {  # the dimensions that may vary
    **dict.fromkeys([None, "no stem", "channels last", "writes its input"], ()),
    **{"variable batch": (0,), "variable sizes": (0, 2), "variable image": (2, 3), "even heights": (2,)},
}


def draw(number):
    """The arguments of `build` for one graph."""
    source = random.Random(number)
    pick, steps = source.choice, []
    for _ in range(source.randint(2, 4)):
        # Its kind, how many results back its second operand is, and its selector.
        steps.append((pick([*LAYERS, *FUNCTIONS]), source.randint(0, 3), pick([None] * 14 + [*CONFIGS])))
        if steps[-1][0] in LAYERS and source.random() < 0.3:
            steps.append((pick([*RELATIVES]), source.randint(0, 1), steps[-1][2]))
    if source.random() < 0.15:  # a repeated block
        steps += steps[-2:]
    return {
        "steps": steps,
        "shape": (pick([1, 2, 2]), pick([3, 1, 4]), pick([4, 1, 5, 4]), pick([6, 2, 7, 4])),
        "everything": pick(["static"] * 3 + [*CONFIGS, "dynamic", "automatic", "automatic"]),
        "also_returns": source.randint(0, 3),
        "twist": pick([None] * 3 + [*TWISTS]),
        "vetoed": pick([None] * 12 + ["add", "mul", "relu", "cat", "reshape", "conv2d"]),
        "ending": pick([None] * 2 * len(ENDINGS) + [*ENDINGS]),
    }


class Step(nn.Module):
    def __init__(self, name, layer):
        super().__init__()
        self.name, self.layer = name, layer

    def forward(self, x, y):
        return FUNCTIONS[self.name](x, y) if self.layer is None else self.layer(y if self.name in RELATIVES else x)


class RandomModel(nn.Module):
    def __init__(self, shape, steps, also_returns, twist, ending):
        super().__init__()
        self.writes_its_input = twist == "writes its input"
        self.ending = ending
        self.distances, self.also_returns = [distance for _, distance, _ in steps], also_returns
        layer = nn.Conv2d(shape[1], shape[1], 1)
        self.stem = nn.Tanh() if twist == "no stem" else layer
        self.steps = nn.ModuleList()
        for name, _, _ in steps:
            layer = LAYERS[name](shape[1], shape[3]) if name in LAYERS else layer
            layer = RELATIVES[name](layer) if name in RELATIVES else layer
            self.steps.append(Step(name, None if name in FUNCTIONS else layer))
        self.eval()

    def forward(self, x):
        if self.writes_its_input:
            x.mul_(0.5).add_(0.25)
        results = [x, self.stem(x)]
        for step, distance in zip(self.steps, self.distances, strict=True):
            results.append(step(results[-1], results[max(len(results) - 1 - distance, 0)]))
        outputs = [results[-1]]
        if self.also_returns:
            outputs.append(results[-1 - self.also_returns])
        if self.ending:
            outputs.append(ENDINGS[self.ending].make(results[-1]))
        return tuple(outputs) if len(outputs) > 1 else outputs[0]


def build(steps, shape=(2, 3, 4, 6), everything="static", also_returns=0, twist=None, vetoed=None, ending=None):
    """A model, its inputs, its dynamic shapes and a quantizer. For "automatic", that quantizer is static."""
    torch.manual_seed(0)
    quantizer = XNNPACKQuantizer().set_global(CONFIGS.get(everything, STATIC))
    for index, (_, _, selected) in enumerate(steps):
        if selected:
            quantizer.set_module_name(f"steps.{index}", CONFIGS[selected])
    if vetoed:
        quantizer.set_filter_function(lambda node: not node.name.startswith(vetoed))
    model, example = RandomModel(shape, steps, also_returns, twist, ending), torch.randn(shape)
    if twist == "channels last":
        example = example.contiguous(memory_format=torch.channels_last)
    dims = {dim: Dim.AUTO(max=8) for dim in TWISTS[twist] if shape[dim] > 1}
    if twist == "even heights":
        dims = {2: 2 * Dim("half", min=2, max=4)} if shape[2] == 4 else {}
    return model, (example,), (dims,) if dims else None, quantizer
