"""Build, score, count and time every program, and print the tables of docs/benchmark.md.

    python -m benchmarks DATA [--models resnet18 ...] [--programs xnnquant ...] [--work FOLDER]

Programs, scores and counts already in the work folder are reused; delete them to measure again. Latency is
measured anew on each run.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tabulate import tabulate

from benchmarks import flow_times, measure
from benchmarks.variants import BUILDERS, ON_ARM, model_file, variants_of
from benchmarks.workloads import WORKLOADS, Sample
from xnnquant.runtime.loading import profile
from xnnquant.runtime.lowering import kernel_kind
from xnnquant.runtime.summary import summarize

Records = dict[str, dict[str, dict]]  # by model and program

SPEED_HEADERS = (
    *("Model", "Program", "Arm, M instructions", "Estimate", "Arm's SQNR, dB", "ms, 1 thread", "ms, 2 threads"),
    *("Delegates", "Calls outside", "Time outside weighted kernels", "Build, s", "Verification adds", "Peak MB"),
)
ACCURACY_HEADERS = (
    *("Model", "Program", "MB", "Of float", "Samples", "Metric", "Top-1 change", "Agreement", "SQNR, dB"),
    "Report's dB",
)
TECHNIQUES = {
    "Equalization": ("equalization",),
    "Smoothing": ("activation-aware", "smoothing", "output smoothing"),
    "Bias correction": ("bias",),
    "Rounding": ("clipping", "error-compensating"),
    "Ranges": ("ranges",),
    "Mixed precision": ("mixed",),
}


def record_of(work: Path, model: str, variant: str) -> dict:
    path = model_file(work, model, variant).with_suffix(".json")
    return json.loads(path.read_text()) if path.exists() else {}


def complete(arguments: argparse.Namespace, model: str, variant: str) -> None:
    """Build and count what the work folder lacks. A program that fails is left out of the tables."""
    record = record_of(arguments.work, model, variant)
    needs_count = variant in arguments.arm and "arm_millions" not in record
    if record and not needs_count:
        return
    print(f"Measuring {model}, {variant}", file=sys.stderr)
    samples = arguments.arm_samples if needs_count else 0
    options = [arguments.data, arguments.work, model, variant, str(arguments.every), str(samples)]
    threads = {"OMP_NUM_THREADS": "1"} if arguments.jobs > 1 else {}
    if subprocess.run([sys.executable, "-m", "benchmarks.build", *options], env=os.environ | threads).returncode:
        print(f"FAILED: {model}, {variant}", file=sys.stderr)


def anatomy(path: Path, sample: Sample) -> list:
    if path.suffix != ".pte":
        return [""] * 3
    program = path.read_bytes()
    summary, events = summarize(program), profile(program, list(sample), runs=2)
    rest = sum(time for name, time in events if kernel_kind(name) not in ("layer", "matmul"))
    return [summary.delegates, sum(summary.operators_outside.values()), f"{rest / sum(t for _, t in events):.0%}"]


def verification_share(record: dict) -> str:
    seconds = record.get("verification_seconds")
    return f"{seconds / (record['build_seconds'] - seconds):.0%}" if seconds else ""


def cell(record: dict, name: str, form: str) -> str:
    return form.format(record[name]) if name in record else ""


def millions(count: float | None) -> str:
    return "" if count is None else f"{count:,.0f}" if count >= 100 else f"{count:.1f}"


def table(rows: list[list], headers: tuple[str, ...]) -> str:
    return tabulate(rows, headers, "github", disable_numparse=True)


def counts_table(records: Records) -> str:
    """Millions of instructions on Arm, a model to a row."""
    rows = [
        [model, *(millions(programs.get(variant, {}).get("arm_millions")) for variant in ON_ARM)]
        for model, programs in records.items()
    ]
    return table(rows, ("Model", *ON_ARM))


def timed_cells(arguments: argparse.Namespace, model: str, variants: list[str]) -> dict[str, list]:
    """By program: its latency on one thread and on two, and its anatomy."""
    if not arguments.seconds or not variants:
        return dict.fromkeys(variants, [""] * 5)
    paths = {variant: model_file(arguments.work, model, variant) for variant in variants}
    sample = WORKLOADS[model](arguments.data).evaluation[0]
    latency = {}
    for threads in (2, 1):
        measure.use_threads(threads)
        jobs = {variant: functools.partial(measure.load(path, threads), sample) for variant, path in paths.items()}
        latency[threads] = measure.interleaved_medians(jobs, arguments.seconds)
        del jobs
    return {
        variant: [f"{latency[1][variant]:.1f}", f"{latency[2][variant]:.1f}", *anatomy(path, sample)]
        for variant, path in paths.items()
    }


def speed_table(arguments: argparse.Namespace, records: Records) -> str:
    rows = []
    for model, programs in records.items():
        timed = timed_cells(arguments, model, list(programs))
        for variant, record in programs.items():
            estimate = record["estimate"] / 1e6 if "estimate" in record else None
            has_sqnr = "arm_sqnr" in record and variant != "float"
            sqnr = f"{record['arm_sqnr']:.1f} on {record['arm_samples']}" if has_sqnr else ""
            on_arm = [millions(record.get("arm_millions")), millions(estimate), sqnr]
            build = [f"{record['build_seconds']:.0f}", verification_share(record), f"{record['peak_mb']:.0f}"]
            rows.append([model, variant, *on_arm, *timed[variant], *build])
    return table(rows, SPEED_HEADERS)


def accuracy_table(records: Records) -> str:
    rows = [
        [
            *(model, variant, f"{record['mb']:.1f}", f"{record['mb'] / record['parameter_mb']:.3f}", record["samples"]),
            cell(record, "metric", "{:.2f}"),
            cell(record, "change", "{:+.2f}") + cell(record, "interval", " ± {:.2f}"),
            cell(record, "agreement", "{:.1f}%"),
            "" if variant == "float" else f"{record['sqnr']:.1f}",
            cell(record, "headline", "{:.1f}"),
        ]
        for model, programs in records.items()
        for variant, record in programs.items()
    ]
    return table(rows, ACCURACY_HEADERS)


def gains_table(records: Records) -> str:
    rows = []
    for model, programs in records.items():
        for variant, record in programs.items():
            gains = record.get("gains", {})
            cells = [
                [g for name, found in gains.items() if name.startswith(starts) for g in found]
                for starts in TECHNIQUES.values()
            ]
            if any(cells):
                rows.append([model, variant, *(f"{statistics.mean(c):.1f} dB in {len(c)}" if c else "" for c in cells)])
    return table(rows, ("Model", "Program", *TECHNIQUES))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of images and text; see docs/benchmark.md")
    parser.add_argument("--models", nargs="*", choices=[*WORKLOADS, "flow-times"], default=[*WORKLOADS, "flow-times"])
    parser.add_argument("--programs", nargs="*", choices=BUILDERS, default=BUILDERS)
    counted = [variant for variant in BUILDERS if variant != "onnxruntime"]
    parser.add_argument("--arm", nargs="*", choices=counted, default=ON_ARM, help="whose instructions to count")
    parser.add_argument("--arm-samples", type=int, default=4, metavar="N", help="for Arm's SQNR; a large model gets 1")
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"))
    parser.add_argument("--seconds", type=float, default=5, help="how long to time each model's programs; 0 for never")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="score new programs on each Nth sample only")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="build N programs at once, on a thread each")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    arguments.work.mkdir(parents=True, exist_ok=True)
    models = [model for model in arguments.models if model in WORKLOADS]
    wanted = [(model, variant) for model in models for variant in variants_of(model) if variant in arguments.programs]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(lambda pair: complete(arguments, *pair), wanted))
    records: Records = {model: {} for model in models}
    for model, variant in wanted:
        record = record_of(arguments.work, model, variant)
        if record:
            records[model][variant] = record
    for text in (counts_table(records), speed_table(arguments, records), accuracy_table(records), gains_table(records)):
        print(text, end="\n\n")
    if "flow-times" in arguments.models:
        print(flow_times.table(WORKLOADS["mobilenetv2"](arguments.data)))


if __name__ == "__main__":
    main()
