"""Take small members of many real model families to the runtime: in float, with stock, and with xnnquant.

    python -m benchmarks.architectures [NAME ...] [--work FOLDER]

Weights are random and nothing is downloaded. Outcomes already in the work folder are reused.
"""

import argparse
import json
import math
import sys
from pathlib import Path

import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as stock
from tabulate import tabulate
from torch import nn
from torch.utils._pytree import tree_leaves
from xnnquant.backend.sandbox import run_isolated

import xnnquant
from benchmarks import peers
from benchmarks.families import FAMILIES
from benchmarks.workloads import Sample
from xnnquant.analysis.layer_error import output_powers, worst_sqnr
from xnnquant.errors import summary
from xnnquant.graph.layers import any_weight_of
from xnnquant.planning.decisions import decided_nodes

CALIBRATION_SAMPLES = UNSEEN_SAMPLES = 8


def quantized_share(result: xnnquant.QuantizedModel) -> float:
    """Of the weights of layers and embedding tables, by count."""
    quantized = {name.partition("#")[0]: weight.data.numel() for name, weight in result.weights.items()}
    floats = {
        decision.weight: math.prod(any_weight_of(node).meta["val"].shape)
        for node, decision in decided_nodes(result.module)
        if decision.weight and decision.precision.startswith("float")
    }
    return sum(quantized.values()) / (sum(quantized.values()) + sum(floats.values()))


def with_xnnquant(model: nn.Module, samples: list[Sample]) -> tuple[bytes, str]:
    result = xnnquant.quantize(model, samples[0], samples)
    return result.to_pte(), f"{quantized_share(result):.0%}"


def with_stock(model: nn.Module, samples: list[Sample]) -> tuple[bytes]:
    quantizer = stock.XNNPACKQuantizer().set_global(stock.get_symmetric_quantization_config(is_per_channel=True))
    return (peers.with_plugin(model, quantizer, samples),)


BUILDERS = {
    "float": lambda model, samples: (peers.lower(model, samples[0]),),
    "stock": with_stock,
    "xnnquant": with_xnnquant,
}


def outcome(family: str, builder: str) -> list[str]:
    """The SQNR of the worst output on unseen samples, or the stage that failed. Then any further cells."""
    torch.manual_seed(0)
    model, draw = FAMILIES[family][1]()
    samples, unseen = ([draw() for _ in range(count)] for count in (CALIBRATION_SAMPLES, UNSEEN_SAMPLES))
    with torch.no_grad():
        expected, stage = [tree_leaves(model(*sample)) for sample in unseen], "fails to build"
    try:
        (program, *cells), stage = BUILDERS[builder](model, samples), "fails to run"
        powers = map(output_powers, expected, run_isolated(program, "forward", [list(sample) for sample in unseen]))
        return [f"{worst_sqnr(sum(powers)):.0f} dB", *cells]
    except Exception as error:
        print(f"{family}, {builder}: {stage}. {summary(error)}", file=sys.stderr)
        return [stage]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(FAMILIES))
    parser.add_argument("--work", type=Path, default=Path("build/architectures"))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(FAMILIES):
        parser.error(f"no family is named {', '.join(sorted(unknown))}; see --help")
    arguments.work.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in arguments.names or FAMILIES:
        rows.append([name, FAMILIES[name][0]])
        for builder in BUILDERS:
            if not (record := arguments.work / f"{name}.{builder}.json").exists():
                record.write_text(json.dumps(outcome(name, builder)))
            rows[-1] += json.loads(record.read_text())
    print(tabulate(rows, ("Family", "Task", "Float", "Stock", "xnnquant", "Weights quantized"), "github"))


if __name__ == "__main__":
    main()
