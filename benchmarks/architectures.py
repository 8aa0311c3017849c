"""Take small members of many real model families to the runtime: in float, with stock, and with xnnquant.

    python -m benchmarks.architectures [NAME ...] [--work FOLDER]

Weights are random and nothing is downloaded. Outcomes already in the work folder are reused.
"""

import argparse
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as stock
from tabulate import tabulate
from torch.utils._pytree import tree_leaves

import xnnquant
from benchmarks import peers
from benchmarks.families import FAMILIES
from xnnquant.analysis.layer_error import output_sqnr
from xnnquant.backend.sandbox import run_isolated
from xnnquant.graph.layers import weight_of
from xnnquant.planning.decisions import decided_nodes


def quantized_share(result: xnnquant.QuantizedModel) -> float:
    """Of the weights of layers and embedding tables, by count."""
    quantized = {name.partition("#")[0]: weight.data.numel() for name, weight in result.weights.items()}
    floats = {
        decision.weight: math.prod(weight_of(node).meta["val"].shape)
        for node, decision in decided_nodes(result.module)
        if decision.weight and decision.precision.startswith("float")
    }
    return sum(quantized.values()) / (sum(quantized.values()) + sum(floats.values()))


def try_family(name: str) -> list[str]:
    torch.manual_seed(0)
    task, make = FAMILIES[name]
    model, draw = make()
    samples, unseen, shares = [draw() for _ in range(8)], draw(), []
    with torch.no_grad():
        expected = tree_leaves(model(*unseen))

    def outcome(build: Callable[[], bytes]) -> str:
        stage = "fails to build"
        try:
            program, stage = build(), "fails to run"
            return f"{output_sqnr(expected, run_isolated(program, 'forward', [list(unseen)])[0]):.0f} dB"
        except Exception as error:
            print(f"{name} {stage}: {type(error).__name__}: {str(error)[:600]}", file=sys.stderr)
            return stage

    def ours() -> bytes:
        result = xnnquant.quantize(model, samples[0], samples)
        shares.append(f"{quantized_share(result):.0%}")
        return result.to_pte()

    quantizer = stock.XNNPACKQuantizer().set_global(stock.get_symmetric_quantization_config(is_per_channel=True))
    builds = lambda: peers.lower(model, unseen), lambda: peers.with_plugin(model, quantizer, samples), ours
    return [name, task, *map(outcome, builds), *shares]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(FAMILIES))
    parser.add_argument("--work", type=Path, default=Path("build/architectures"))
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in arguments.names or FAMILIES:
        if not (record := arguments.work / f"{name}.json").exists():
            record.write_text(json.dumps(try_family(name)))
        rows.append(json.loads(record.read_text()))
    print(tabulate(rows, ("Family", "Task", "Float", "Stock static", "xnnquant", "Weights quantized"), "github"))


if __name__ == "__main__":
    main()
