"""How the time and memory of `quantize` grow with ten times the layers, and ten times the samples.

    python -m benchmarks.scale

The model is exported beforehand and not lowered, which leaves xnnquant's code and torchao's two steps.
"""

import gc
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
from tabulate import tabulate
from torch import nn

import xnnquant
from benchmarks.memory import peak_megabytes

WIDTH = 16
BLOCKS, SAMPLES = 10, 32


class Residual(nn.Sequential):
    def forward(self, tensor: torch.Tensor) -> torch.Tensor:
        return (tensor + super().forward(tensor)).relu()


def conv_block() -> list[nn.Module]:
    return [nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.BatchNorm2d(WIDTH), nn.ReLU()]


MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "Conv chain": (lambda: nn.Sequential(*conv_block(), *conv_block()), (1, WIDTH, 32, 32)),
    "Residual network": (lambda: Residual(*conv_block(), *conv_block()[:2]), (1, WIDTH, 32, 32)),
    "Transformer": (lambda: nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True), (1, 256, WIDTH)),
}


def cost(name: str, blocks: int, samples: int) -> tuple[float, float]:
    """The lesser processor seconds of two runs, and this process's peak megabytes."""
    torch.set_num_threads(1)
    make, shape = MODELS[name]
    program = torch.export.export(nn.Sequential(*(make() for _ in range(blocks))).eval(), (torch.randn(shape),))
    seconds = []
    for _ in range(2):
        gc.collect()
        gc.freeze()  # or each collection would traverse the libraries too
        start = time.process_time()
        xnnquant.quantize(program, torch.randn(shape), (torch.randn(shape) for _ in range(samples)))
        seconds.append(time.process_time() - start)
    return min(seconds), peak_megabytes()


def main() -> None:
    rows = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh_process:
        for name in MODELS:
            sizes = (BLOCKS, SAMPLES), (10 * BLOCKS, SAMPLES), (BLOCKS, 10 * SAMPLES)
            base, deep, long = (fresh_process.submit(cost, name, *size).result() for size in sizes)
            rows.append([name, base[0], deep[0] / base[0], long[0] / base[0], f"{base[1]:.0f}, {long[1]:.0f}"])
    headers = (
        "Model",
        "Seconds",
        "Time with 10x the layers",
        "With 10x the samples",
        "Peak MB: 1x, 10x samples",
    )
    print(tabulate(rows, headers, "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
