"""Take small members of many real model families to the runtime, and count their instructions on Arm.

    python -m benchmarks.architectures [NAME ...] [--programs Float xnnquant Stock] [--again] [--jobs N] [--page FILE]

Weights are random and nothing is downloaded. Each program's record is kept in the work folder, and reused.
"""

import argparse
import copy
import dataclasses
import gc
import json
import math
import multiprocessing
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as stock
from executorch.backends.xnnpack.utils.configs import get_xnnpack_edge_compile_config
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
from xnnquant.files import write_atomically
from xnnquant.graph.layers import CONVOLUTIONS, LINEAR
from xnnquant.graph.nodes import shape
from xnnquant.graph.torch_private import pytree
from xnnquant.graph.tracing import any_batch_size
from xnnquant.runtime.targets import Call

CALIBRATION_SAMPLES = UNSEEN_SAMPLES = 8
# The smaller size, and then the larger one twice: the program has to grow, and has done so before the counted call.
CALLS_ON_ARM = 3
RIGHT = "right"
MOST_OUTSIDE = 0.05
START, END = "<!-- Written by benchmarks/architectures.py -->\n", "<!-- End of the written part -->\n"
_MOSTLY = 0.95
_OBJECTS_BETWEEN_COLLECTIONS = 200_000  # tracing makes many, and Python's default spends much of its time on them
_LISTED_OPERATORS = 8
_COLUMNS_OF_THE_PAGE = ("Family", "Program", "Outside the delegate", "Against float")

Job = tuple[str, str]  # a family's name, and a builder's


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
    scored = with_the_sizes_of(unseen[:CALLS_ON_ARM], verifier.truth.scored)
    outputs = record.count(program, scored.calls)
    record.outcome = "wrong on x86"
    result.to_pte()
    record.outcome = "wrong on Arm"
    require_right_on_arm(verifier, scored, outputs)


def with_the_sizes_of(samples: list[Sample], scored: Answered) -> Answered:
    """For each sample in turn, a scored call of its size. xnnquant shuffles them, and a count depends on it."""

    def sizes(inputs: Any) -> list[torch.Size]:
        return [leaf.shape for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]

    calls, expected = scored.calls, scored.outputs
    chosen: list[int] = []
    for sample in samples:
        alike = [index for index, call in enumerate(calls) if sizes(call.inputs) == sizes(sample)]
        chosen.append(next(index for index in alike if index not in chosen))
    return Answered([calls[index] for index in chosen], [expected[index] for index in chosen])


def require_right_on_arm(verifier: Verifier, scored: Answered, outputs: list[list[Any]]) -> None:
    """Hold these calls to the converted graph and to the model, as `verify_on` does with more calls."""
    calls, expected = scored.calls, scored.outputs
    verifier.check_calls(calls, [Replay(instructions.PROCESSOR, outputs)])
    yardstick = Yardstick(verifier.forms, verifier.float_graphs, calls, expected)
    truth = dataclasses.replace(verifier.truth, scored=scored, unseen=len(calls))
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
        program = peers.lower(family.model, samples[0], family.dynamic_shapes, get_xnnpack_edge_compile_config())
    record.outcome = "fails to run"
    record.count(program, [Call("forward", list(sample)) for sample in unseen[1:CALLS_ON_ARM]])


# Before each step, these set the record's outcome to what a failure there means.
BUILDERS: dict[str, Callable[[Family, list[Sample], list[Sample], Record], None]] = {
    "Float": in_float,
    "xnnquant": with_xnnquant,
    "Stock": with_stock,
}


def measured(name: str, builder: str) -> Record:
    record = Record("fails to build")
    try:
        torch.manual_seed(0)
        family = FAMILIES[name][1]()
        larger, smaller = family.draws[0], family.draws[-1]
        samples = [draw() for draw in [larger, smaller] * (CALIBRATION_SAMPLES // 2)]
        unseen = [draw() for draw in [smaller, larger, larger, smaller] * (UNSEEN_SAMPLES // 4)]
        BUILDERS[builder](family, samples, unseen, record)
        record.outcome = RIGHT
    except Exception as error:
        record.cause = summary(error, 1500)
    return record


def prepare_worker() -> None:
    torch.set_num_threads(1)
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def new_worker() -> ProcessPoolExecutor:
    """A pool of its own, since a crash ends all the processes of a pool."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"), prepare_worker)


def write_records(work: Path, jobs: list[Job], processes: int) -> None:
    waiting = jobs[::-1]
    idle = [new_worker() for _ in range(processes)]
    running: dict[Future[Record], tuple[Job, ProcessPoolExecutor, float]] = {}
    while waiting or running:
        while waiting and idle:
            job = waiting.pop()
            worker = idle.pop()
            running[worker.submit(measured, *job)] = job, worker, time.monotonic()
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            job, worker, start = running.pop(future)
            try:
                record = future.result()
            except BrokenProcessPool:
                record = Record("crashes", "its process ended, by a fault in native code or for lack of memory")
                worker = new_worker()
            idle.append(worker)
            write_atomically(record_path(work, *job), json.dumps(dataclasses.asdict(record)))
            print(f"{', '.join(job)}: {record.outcome}, in {time.monotonic() - start:.0f} s", file=sys.stderr)
    for worker in idle:
        worker.shutdown()


def record_path(work: Path, name: str, builder: str) -> Path:
    return work / f"{name}.{builder}.json"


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


def totals(records: dict[str, dict[str, Record]]) -> str:
    right = {name: each["xnnquant"] for name, each in records.items() if "xnnquant" in each}
    right = {name: record for name, record in right.items() if record.outcome == RIGHT}
    inside = sum(record.share_outside < MOST_OUTSIDE for record in right.values())
    in_float = {name: records[name]["Float"].millions for name in right if "Float" in records[name]}
    ratios = [right[name].millions / millions for name, millions in in_float.items() if millions]
    return (
        f"Of {len(records)} programs, {len(right)} are right, and {inside} of those have under {MOST_OUTSIDE:.0%} of "
        f"their instructions outside the delegate.\n{len(ratios)} of the right ones also run in float, and "
        f"{sum(ratio < 1 for ratio in ratios)} of those take fewer instructions than there."
    )


def results(records: dict[str, dict[str, Record]], columns: Sequence[str] = ()) -> str:
    """With only these columns, if any are named."""
    rows = [table_row(name, each) for name, each in records.items()]
    if columns:
        rows = [{column: row.get(column, "") for column in columns} for row in rows]
    return f"{totals(records)}\n\n{tabulate(rows, 'keys', 'github', disable_numparse=True)}"


def write_into(page: Path, text: str) -> None:
    before, rest = page.read_text(encoding="utf-8").split(START)
    write_atomically(page, f"{before}{START}\n{text}\n\n{END}{rest.split(END)[1]}")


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
    parser.add_argument("--page", type=Path, help="a page such as docs/robustness.md, for the table of all records")
    parser.add_argument("--work", type=Path, default=Path("build/architectures"))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(FAMILIES):
        parser.error(f"no family is named {', '.join(sorted(unknown))}; see --help")
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    if arguments.page and not (arguments.page.is_file() and START in arguments.page.read_text(encoding="utf-8")):
        parser.error(f"--page must be a file with the line {START}")
    work, names = arguments.work, arguments.names or list(FAMILIES)
    work.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("always", xnnquant.XnnquantWarning)
    jobs = [(name, builder) for name in names for builder in arguments.programs]
    if not arguments.again:
        jobs = [job for job in jobs if not record_path(work, *job).exists()]
    write_records(work, jobs, arguments.jobs)
    records = {name: read_records(work, name) for name in FAMILIES}
    print(results({name: records[name] for name in names}))
    if arguments.page:
        write_into(arguments.page, results(records, _COLUMNS_OF_THE_PAGE))
    for name in names:
        print_details(name, records[name], with_operators=arguments.operators)


if __name__ == "__main__":
    main()
