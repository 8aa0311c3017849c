"""Build, score and time every program, and print the tables of docs/benchmark.md.

    python -m benchmarks DATA [--models resnet18 ...] [--work FOLDER]

Programs and scores already in the work folder are reused; delete them to measure again. Latency is
measured anew on each run.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
from multiprocessing.pool import ThreadPool
from pathlib import Path

from tabulate import tabulate

from benchmarks import flow_times, measure
from benchmarks.variants import model_file, variants_of
from benchmarks.workloads import WORKLOADS, Sample
from xnnquant.backend.lowering import kernel_kind
from xnnquant.backend.program import summarize
from xnnquant.backend.runtime import profile

HEADERS = (
    *("Model", "Program", "Metric", "Top-1 change", "Agreement", "SQNR, dB", "MB", "Of float", "ms, 1 thread"),
    *("ms, 2 threads", "Delegates", "Calls outside", "Time outside weighted kernels", "Build, s", "Peak MB"),
)
TECHNIQUES = {
    "Equalization": ("equalization",),
    "Smoothing": ("activation-aware", "smoothing", "output smoothing"),
    "Bias correction": ("bias",),
    "Rounding": ("clipping", "error-compensating"),
}


def record_file(work: Path, model: str, variant: str) -> Path:
    return model_file(work, model, variant).with_suffix(".json")


def build_all(data: Path, work: Path, models: list[str], jobs: int) -> None:
    def build(model: str, variant: str) -> None:
        if not record_file(work, model, variant).exists():
            print(f"Building {model}, {variant}", file=sys.stderr)
            subprocess.run([sys.executable, "-m", "benchmarks.build", data, work, model, variant], check=True)

    with ThreadPool(jobs) as pool:  # the others are scored against the float model
        pool.starmap(build, [(model, "float") for model in models], 1)
        pool.starmap(build, [(model, variant) for model in models for variant in variants_of(model)], 1)


def anatomy(path: Path, sample: Sample) -> list:
    if path.suffix != ".pte":
        return [""] * 3
    program = path.read_bytes()
    summary, events = summarize(program), profile(program, list(sample), runs=2)
    rest = sum(time for name, time in events if kernel_kind(name) not in ("layer", "matmul"))
    return [summary.delegates, sum(summary.operators_outside.values()), f"{rest / sum(t for _, t in events):.0%}"]


def rows_of(data: Path, work: Path, model: str, seconds: float) -> list[list]:
    records = {variant: json.loads(record_file(work, model, variant).read_text()) for variant in variants_of(model)}
    paths = {variant: model_file(work, model, variant) for variant in records}
    sample, latency = WORKLOADS[model](data).evaluation[0], {}
    for threads in (2, 1):
        measure.use_threads(threads)
        jobs = {variant: functools.partial(measure.load(path, threads), sample) for variant, path in paths.items()}
        latency[threads] = measure.interleaved_medians(jobs, seconds)
        del jobs
    return [
        [
            *(model, variant),
            f"{record['metric']:.2f}" if "metric" in record else "",
            f"{record['change']:+.2f} ± {record['interval']:.2f}" if "change" in record else "",
            f"{record['agreement']:.1f}%" if "agreement" in record else "",
            "" if variant == "float" else f"{record['sqnr']:.1f}",
            *(f"{record['mb']:.1f}", f"{record['mb'] / record['parameter_mb']:.3f}"),
            *(f"{latency[threads][variant]:.1f}" for threads in (1, 2)),
            *anatomy(paths[variant], sample),
            *(f"{record['build_seconds']:.0f}", f"{record['peak_mb']:.0f}"),
        ]
        for variant, record in records.items()
    ]


def gains_table(work: Path, models: list[str]) -> str:
    rows = []
    for model in models:
        for variant in variants_of(model):
            gains = json.loads(record_file(work, model, variant).read_text()).get("gains") or {}
            cells = [
                [g for name, found in gains.items() if name.startswith(starts) for g in found]
                for starts in TECHNIQUES.values()
            ]
            if any(cells):
                rows.append([model, variant, *(f"{statistics.mean(c):.1f} dB in {len(c)}" if c else "" for c in cells)])
    return tabulate(rows, ("Model", "Program", *TECHNIQUES), "github")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of images and text; see docs/benchmark.md")
    parser.add_argument("--models", nargs="*", choices=[*WORKLOADS, "flow-times"], default=[*WORKLOADS, "flow-times"])
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"))
    parser.add_argument("--seconds", type=float, default=5, help="how long to time each model's programs")
    parser.add_argument("--jobs", type=int, default=2, help="how many programs to build at once, each on one thread")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    models = [model for model in arguments.models if model in WORKLOADS]
    build_all(arguments.data, arguments.work, models, arguments.jobs)
    rows = [row for model in models for row in rows_of(arguments.data, arguments.work, model, arguments.seconds)]
    print(tabulate(rows, HEADERS, "github", disable_numparse=True))
    print(f"\n{gains_table(arguments.work, models)}")
    if "flow-times" in arguments.models:
        print(f"\n{flow_times.table(WORKLOADS['mobilenetv2'](arguments.data))}")


if __name__ == "__main__":
    main()
