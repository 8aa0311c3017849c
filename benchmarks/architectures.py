"""Take small members of many real model families to the runtime, and count their instructions on Arm.

    python -m benchmarks.architectures [NAME ...] [--programs Float xnnquant Stock] [--operators] [--work FOLDER]

Weights are random and nothing is downloaded. Records already in the work folder are reused.
"""

import argparse
import copy
import dataclasses
import json
import math
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as stock
from tabulate import tabulate
from torch.fx import Node

import xnnquant
from benchmarks import instructions, peers
from benchmarks.families import FAMILIES, Family
from benchmarks.workloads import Sample
from xnnquant.deploy.verification.truth import Answered
from xnnquant.deploy.verification.verdict import verdict_on
from xnnquant.deploy.verification.verifier import Verifier
from xnnquant.deploy.verification.yardstick import Yardstick
from xnnquant.errors import summary
from xnnquant.files import write_together
from xnnquant.graph.layers import CONVOLUTIONS, LINEAR
from xnnquant.graph.nodes import shape
from xnnquant.graph.tracing import any_batch_size
from xnnquant.runtime.targets import Call

CALIBRATION_SAMPLES = UNSEEN_SAMPLES = 8
# The smaller size, and then the larger one twice: the program has to grow, and has done so before the counted call.
CALLS_ON_ARM = 3
RIGHT = "right"
_MOSTLY = 0.95
_LISTED_OPERATORS = 8


@dataclasses.dataclass
class Record:
    """What became of one program.

    Attributes:
        outside: The millions of instructions of each operator outside the delegates.
    """

    outcome: str = RIGHT
    cause: str = ""
    millions: float | None = None
    outside: dict[str, float] = dataclasses.field(default_factory=dict)

    def count(self, program: bytes, calls: Sequence[Call]) -> list[list[Any]]:
        """Make these calls on Arm, note the last one's instructions, and return the outputs of all."""
        counted = instructions.run(program, calls)
        self.millions = counted.millions
        self.outside = instructions.outside_the_delegates(program, counted)
        return counted.outputs

    @property
    def share_outside(self) -> float:
        return sum(self.outside.values()) / self.millions


@dataclasses.dataclass
class Replay:
    """A target that has made its calls already."""

    name: str
    outputs: list[list[Any]]

    def run(self, *arguments: Any, **options: Any) -> list[list[Any]]:
        return self.outputs


def with_xnnquant(family: Family, samples: list[Sample], unseen: list[Sample], record: Record) -> None:
    result = xnnquant.quantize(
        family.model, samples[0], samples, dynamic_shapes=family.dynamic_shapes, validation=unseen
    )
    program = result.to_pte(verify=False)
    verifier = result._program.verifier(result._program.plain)
    record.outcome = "fails to run"
    outputs = record.count(program, verifier.truth.scored.calls[:CALLS_ON_ARM])
    record.outcome = "wrong on x86"
    result.to_pte()
    record.outcome = "wrong on Arm"
    require_right_on_arm(verifier, outputs)


def require_right_on_arm(verifier: Verifier, outputs: list[list[Any]]) -> None:
    """Hold the first scored calls to the converted graph and to the model, as `verify_on` does with more calls."""
    calls, expected = (each[: len(outputs)] for each in verifier.truth.scored)
    verifier.check_calls(calls, [Replay(instructions.PROCESSOR, outputs)])
    yardstick = Yardstick(verifier.forms, verifier.float_graphs, calls, expected)
    truth = dataclasses.replace(verifier.truth, scored=Answered(calls, expected), unseen=len(calls))
    verdict = verdict_on(yardstick.errors(outputs, verifier.converted), yardstick, truth)
    if verdict.ruin:
        raise xnnquant.ProgramError(verdict.ruin)


def with_stock(family: Family, samples: list[Sample], unseen: list[Sample], record: Record) -> None:
    model = copy.deepcopy(family.model)  # calibration may change its state
    program = stock_program(family, samples)
    record.outcome = "wrong or fails to run"
    xnnquant.verify(program, model, unseen)


@any_batch_size()
def stock_program(family: Family, samples: list[Sample]) -> bytes:
    """Dynamic linears where those are nearly all the weights, which is then about as small, and otherwise static."""
    graph = torch.export.export(family.model, samples[0], dynamic_shapes=family.dynamic_shapes).module()
    sizes = [
        (node.target == LINEAR, math.prod(shape(weight)))
        for node in graph.graph.nodes
        if (weight := layer_weight(node))
    ]
    is_dynamic = sum(size for is_linear, size in sizes if is_linear) > _MOSTLY * sum(size for _, size in sizes)
    config = stock.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=is_dynamic)
    quantizer = stock.XNNPACKQuantizer()
    quantizer = quantizer.set_operator_type(LINEAR, config) if is_dynamic else quantizer.set_global(config)
    return peers.with_plugin(family.model, quantizer, samples, family.dynamic_shapes, graph)


def layer_weight(node: Node) -> Node | None:
    return node.args[1] if node.target in (LINEAR, *CONVOLUTIONS) else None


def in_float(family: Family, samples: list[Sample], unseen: list[Sample], record: Record) -> None:
    with any_batch_size():
        program = peers.lower(family.model, samples[0], family.dynamic_shapes)
    record.outcome = "fails to run"
    record.count(program, [Call("forward", list(sample)) for sample in unseen[1:CALLS_ON_ARM]])


# Before each step, these set the record's outcome to what a failure there means.
BUILDERS: dict[str, Callable[[Family, list[Sample], list[Sample], Record], None]] = {
    "Float": in_float,
    "xnnquant": with_xnnquant,
    "Stock": with_stock,
}


def measured(name: str, builder: str) -> Record:
    torch.manual_seed(0)
    family = FAMILIES[name][1]()
    larger, smaller = family.draws[0], family.draws[-1]
    samples = [draw() for draw in [larger, smaller] * (CALIBRATION_SAMPLES // 2)]
    unseen = [draw() for draw in [smaller, larger, larger, smaller] * (UNSEEN_SAMPLES // 4)]
    record = Record("fails to build")
    try:
        BUILDERS[builder](family, samples, unseen, record)
        record.outcome = RIGHT
    except Exception as error:
        record.cause = summary(error, 1500)
    return record


def record_path(work: Path, name: str, builder: str) -> Path:
    return work / f"{name}.{builder}.json"


def write_record(work: Path, name: str, builder: str) -> None:
    start = time.process_time()
    record = measured(name, builder)
    write_together({record_path(work, name, builder): json.dumps(dataclasses.asdict(record)).encode()})
    print(f"{name}, {builder}: {record.outcome}, in {time.process_time() - start:.0f} s", file=sys.stderr)


def read_records(work: Path, name: str) -> dict[str, Record]:
    paths = {builder: record_path(work, name, builder) for builder in BUILDERS}
    return {builder: Record(**json.loads(path.read_text())) for builder, path in paths.items() if path.exists()}


def table_row(name: str, records: dict[str, Record]) -> dict[str, str]:
    row = {"Family": name, "Task": FAMILIES[name][0]}
    ours, in_floats = records.get("xnnquant"), records.get("Float")
    if ours:
        row["Program"] = ours.outcome
    if ours and ours.millions:
        row["Outside the delegate"] = f"{ours.share_outside:.1%}"
        row["M instructions"] = f"{ours.millions:.2f}"
    if in_floats:
        row["In float"] = f"{in_floats.millions:.2f}" if in_floats.millions else in_floats.outcome
    if ours and ours.millions and in_floats and in_floats.millions:
        row["Against float"] = f"{ours.millions / in_floats.millions:.2f}"
    if "Stock" in records:
        row["ExecuTorch's quantizer"] = records["Stock"].outcome
    return row


def print_details(name: str, records: dict[str, Record], *, with_operators: bool) -> None:
    for builder, record in records.items():
        if record.cause:
            print(f"\n{name}, {builder}, {record.outcome}: {record.cause}", file=sys.stderr)
    ours = records.get("xnnquant")
    if with_operators and ours and ours.outside:
        print(f"\n{name}: {ours.share_outside:.1%} outside the delegate")
        for operator, millions in list(ours.outside.items())[:_LISTED_OPERATORS]:
            print(f"{millions / ours.millions:8.1%}  {operator}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(FAMILIES))
    parser.add_argument("--programs", nargs="*", choices=BUILDERS, default=["Float", "xnnquant"])
    parser.add_argument("--again", action="store_true", help="measure those programs even if they have records")
    parser.add_argument("--operators", action="store_true", help="list what takes the most outside the delegate")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes measure side by side")
    parser.add_argument("--work", type=Path, default=Path("build/architectures"))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(FAMILIES):
        parser.error(f"no family is named {', '.join(sorted(unknown))}; see --help")
    work, names = arguments.work, arguments.names or list(FAMILIES)
    work.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("always", xnnquant.XnnquantWarning)
    with ProcessPoolExecutor(arguments.jobs, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        jobs = [
            pool.submit(write_record, work, name, builder)
            for name in names
            for builder in arguments.programs
            if arguments.again or not record_path(work, name, builder).exists()
        ]
        for job in jobs:
            job.result()
    records = {name: read_records(work, name) for name in names}
    print(tabulate([table_row(name, records[name]) for name in names], "keys", "github", disable_numparse=True))
    for name in names:
        print_details(name, records[name], with_operators=arguments.operators)


if __name__ == "__main__":
    main()
