"""Small random models, as plain data that Hypothesis can draw, shrink and print."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

from tests.kit import DYNAMIC, FOUR_BIT, PER_TENSOR, STATIC, config, norm
from xnnquant import XNNPACKQuantizer

CONFIGS = {
    "static": STATIC,
    "per tensor": PER_TENSOR,
    "dynamic": DYNAMIC,
    "4-bit": FOUR_BIT,
    "symmetric": config(True, symmetric_activations=True, power_of_two=True),
    "float": None,
}
# Each step keeps the shape [batch, channels, height, width], so that any two results can meet.
LAYERS = {
    "conv": lambda c, w: nn.Conv2d(c, c, 3, padding=1),
    "depthwise": lambda c, w: nn.Conv2d(c, c, 3, padding=1, groups=c, bias=False),
    "same": lambda c, w: nn.Conv2d(c, c, 2, padding="same"),
    "transposed": lambda c, w: nn.ConvTranspose2d(c, c, 3, padding=1),
    "conv norm": lambda c, w: nn.Sequential(nn.Conv2d(c, c, 1), norm(c), nn.ReLU6()),
    "linear": lambda c, w: nn.Linear(w, w),
    "layer norm": lambda c, w: nn.LayerNorm(w),
    "prelu": lambda c, w: nn.PReLU(c),
}


def _write(x, y):
    result = x.clone()
    result[..., :1] = y[..., -1:]
    return result.mul_(0.5).relu_()


FUNCTIONS = {
    "add": torch.add,
    "add relu": lambda x, y: (x + y).relu(),
    "sub": torch.sub,
    "gate": lambda x, y: x * y.mean((2, 3), keepdim=True).sigmoid(),
    "mul": lambda x, y: x * y.tanh(),
    "maximum": torch.maximum,
    "cat channels": lambda x, y: torch.cat([x, y], 1)[:, 1 : 1 + x.shape[1]],
    "cat width": lambda x, y: F.avg_pool2d(torch.cat([x, y], 3), (1, 2)),
    "stack": lambda x, y: torch.stack([x, y]).mean(0),
    "write": _write,
    "attention": lambda x, y: F.scaled_dot_product_attention(x.tanh(), y.tanh(), y, is_causal=True),
    "relu": lambda x, _: x.relu(),
    "clamp": lambda x, _: x.clamp(-0.5, 2),
    "silu": lambda x, _: F.silu(x),
    "hardswish": lambda x, _: F.hardswish(x),
    "hardsigmoid": lambda x, _: F.hardsigmoid(x),
    "gelu": lambda x, _: F.gelu(x),
    "elu": lambda x, _: F.elu(x),
    "softmax": lambda x, _: x.softmax(-1),
    "shift": lambda x, _: 2 - x / 3,
    "huge": lambda x, _: x * 1e3,
    "tiny": lambda x, _: x * 1e-4,
    "max pool": lambda x, _: F.max_pool2d(x, 3, 1, 1),
    "pad": lambda x, _: F.pad(x, (1, 0, 0, 1))[:, :, 1:, :-1],
    "resample": lambda x, _: F.max_pool2d(F.interpolate(x, scale_factor=2), 2),
    "shuffle": lambda x, _: x.transpose(1, 3).reshape(x.shape),
    "cumsum": lambda x, _: x.cumsum(2),
    "flip": lambda x, _: x.flip(1),
}

_STEP = st.tuples(
    st.sampled_from([*LAYERS, "again"]) | st.sampled_from(list(FUNCTIONS)),
    st.integers(0, 3),  # how many results back its second operand is
    st.sampled_from([None] * 12 + list(CONFIGS)),  # a selector for this step
)
GRAPHS = st.fixed_dictionaries(
    {
        "shape": st.tuples(
            st.integers(1, 2), st.sampled_from([3, 1, 4]), st.sampled_from([4, 1, 5]), st.sampled_from([6, 2, 7])
        ),
        "everything": st.sampled_from(["static", *CONFIGS]),
        "steps": st.lists(_STEP, min_size=3, max_size=8),
        "also_returns": st.integers(0, 3),
    }
)


class Step(nn.Module):
    def __init__(self, name, layer):
        super().__init__()
        self.name, self.layer = name, layer

    def forward(self, x, y):
        return FUNCTIONS[self.name](x, y) if self.layer is None else self.layer(y if self.name == "again" else x)


class RandomModel(nn.Module):
    def __init__(self, shape, steps, also_returns):
        super().__init__()
        self.distances, self.also_returns = [distance for _, distance, _ in steps], also_returns
        self.stem = layer = nn.Conv2d(shape[1], shape[1], 1)
        self.steps = nn.ModuleList()
        for name, _, _ in steps:
            layer = LAYERS[name](shape[1], shape[3]) if name in LAYERS else layer
            self.steps.append(Step(name, None if name in FUNCTIONS else layer))
        self.eval()

    def forward(self, x):
        results = [x, self.stem(x)]
        for step, distance in zip(self.steps, self.distances, strict=True):
            results.append(step(results[-1], results[max(len(results) - 1 - distance, 0)]))
        return (results[-1], results[-1 - self.also_returns]) if self.also_returns else results[-1]


def build(shape, everything, steps, also_returns):
    torch.manual_seed(0)
    quantizer = XNNPACKQuantizer().set_global(CONFIGS[everything])
    for index, (_, _, selected) in enumerate(steps):
        if selected:
            quantizer.set_module_name(f"steps.{index}", CONFIGS[selected])
    return RandomModel(shape, steps, also_returns), (torch.randn(shape),), quantizer
