"""Growth with depth and data. Work is counted in executed lines, which no busy machine disturbs."""

import gc
import inspect
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import xnnquant
from tests.kit import DYNAMIC, PER_TENSOR, STATIC, Net, calibrate, chain, conv, everywhere, images, norm, sqnr, tokens

PACKAGE = str(Path(xnnquant.__file__).parent)
pytestmark = pytest.mark.filterwarnings("ignore::xnnquant.XnnquantWarning")  # a deep random network is all noise


def lines_run(job):
    count = 0

    def on_line(frame, event, _):
        nonlocal count
        count += 1
        return on_line

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(PACKAGE) else None)
    try:
        job()
    finally:
        sys.settrace(before)
    return count


def repeated(block, count, **parts):
    def forward(m, x):
        for _ in range(count):
            x = block(m, x)
        return x

    return Net(forward, **parts)


def residual():
    return Net(lambda m, x: m.layers(x).add_(x).relu(), layers=chain(conv(), norm(), nn.ReLU(), conv()))


MODELS = {
    "chain": lambda n: (chain(*(chain(conv(), nn.ReLU()) for _ in range(n))), images(), PER_TENSOR),
    "residual": lambda n: (chain(*(residual() for _ in range(n))), images(), STATIC),
    "one layer": lambda n: (
        repeated(lambda m, x: m.a(x).tanh(), n, a=nn.Linear(16, 16)),
        tokens(),
        DYNAMIC,
    ),
    "arithmetic": lambda n: (repeated(lambda m, x: (x + x).relu(), n), images(), STATIC),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_work_is_linear_in_the_depth(name):
    def work(depth):
        model, inputs, chosen = MODELS[name](depth)
        program = torch.export.export(model, inputs)
        return lines_run(lambda: xnnquant.quantize(program, inputs, [inputs], quantizer=everywhere(chosen)))

    work(1)  # imports count as lines too
    assert work(40) <= 12 * work(4)


def test_work_is_linear_in_the_samples():
    def work(count):
        return lines_run(lambda: xnnquant.quantize(residual(), images(), (images() for _ in range(count))))

    work(1)
    assert work(400) <= 12 * work(40)


def test_more_samples_cost_no_more_memory():
    """The first 1,100 go past what is read ahead, and what is kept. Which of them hold extremes may change."""
    held = []

    def samples():
        for count in (1100, 1100):
            yield from (images(size=32) for _ in range(count))
            gc.collect()
            held.append(sum(item.nbytes for item in gc.get_objects() if type(item) is torch.Tensor))

    xnnquant.quantize(chain(conv()), images(size=32), samples())
    assert 0 < held[1] <= 1.01 * held[0]


def test_a_dropped_result_frees_its_graphs():
    def graphs():
        gc.collect()
        return sum(isinstance(item, torch.fx.GraphModule) for item in gc.get_objects())

    before = graphs()
    xnnquant.quantize(residual(), images(), [images()])
    assert graphs() <= before


@pytest.mark.parametrize("flow", ["plugin", "own"])
def test_nothing_recurses_along_the_graph(flow):
    def forward(m, x):
        x = first = m.a(x)
        for _ in range(150):
            x = x[..., 1:]
        first.mul_(2)
        x = m.b(x)
        for _ in range(150):
            x = x[..., 1:]
        return x

    inputs = (torch.randn(1, 4, 1, 320),)
    model, limit = Net(forward, a=conv(), b=conv()), sys.getrecursionlimit()
    program = torch.export.export(model, inputs)
    sys.setrecursionlimit(len(inspect.stack(0)) + 130)
    try:
        if flow == "own":
            converted = xnnquant.quantize(program, inputs, [inputs]).module
        else:
            converted = convert_pt2e(calibrate(prepare_pt2e(program.module(), everywhere(STATIC)), inputs))
    finally:
        sys.setrecursionlimit(limit)
    assert sqnr(model(*inputs), converted(*inputs)) > 25
