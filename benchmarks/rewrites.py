"""Time each rewrite between two 1x1 convolutions, beside the stock quantizer, which leaves the operator as it is.

python -m benchmarks.rewrites
"""

import functools

import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as stock
from tabulate import tabulate
from torch import nn

import xnnquant
from benchmarks import measure, peers
from xnnquant.backend.runtime import LoadedMethod

CHANNELS, SIZE = 64, 56
OPERATORS = {
    "SiLU": nn.SiLU(),
    "Hardsigmoid": nn.Hardsigmoid(),
    "Average pool, 2 x 2": nn.AvgPool2d(2),
    "Average pool, 3 x 3, padded": nn.AvgPool2d(3, 1, 1),
    "Nearest upsampling, 2x": nn.Upsample(scale_factor=2),
    "Nearest upsampling, 4x": nn.Upsample(scale_factor=4),
}


def main() -> None:
    measure.use_threads(1)
    sample, rows = (torch.randn(1, CHANNELS, SIZE, SIZE),), []
    for name, operator in OPERATORS.items():
        model = nn.Sequential(nn.Conv2d(CHANNELS, CHANNELS, 1), operator, nn.Conv2d(CHANNELS, CHANNELS, 1)).eval()
        jobs = {}
        for library in (stock, xnnquant):
            quantizer = library.XNNPACKQuantizer().set_global(library.get_symmetric_quantization_config(True))
            method = LoadedMethod(peers.with_plugin(model, quantizer, [sample]))
            jobs[library.__name__] = functools.partial(method, list(sample))
        theirs, ours = measure.interleaved_medians(jobs, seconds=2).values()
        rows.append([name, theirs, ours, theirs / ours])
    print(tabulate(rows, ("Operator", "Stock, ms", "xnnquant, ms", "Speed"), "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
