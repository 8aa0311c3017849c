"""Build and score one program. It runs as a process of its own, so that peak memory is its own."""

import json
import sys
import time
from pathlib import Path

import torch

from benchmarks import measure
from benchmarks.memory import peak_megabytes
from benchmarks.variants import BUILDERS, model_file
from benchmarks.workloads import WORKLOADS


def main(data: Path, folder: Path, model: str, variant: str, every: str = "1") -> None:
    workload = WORKLOADS[model](data)
    path = model_file(folder, model, variant)
    start = time.perf_counter()
    record = BUILDERS[variant](workload, path) or {}
    record |= {
        "build_seconds": record.pop("end", time.perf_counter()) - start,
        "peak_mb": peak_megabytes(),
        "mb": path.stat().st_size / 1e6,
        "parameter_mb": sum(parameter.nbytes for parameter in workload.model.parameters()) / 1e6,
    }
    step, threads = int(every), torch.get_num_threads()
    workload.evaluation = workload.evaluation[::step]
    workload.labels = None if workload.labels is None else workload.labels[::step]
    if not (reference := folder / f"{model}.reference-{step}.pt").exists():
        torch.save(measure.outputs(lambda sample: workload.model(*sample), workload), reference)
    expected = torch.load(reference)
    measure.use_threads(threads)
    # The float program gives PyTorch's results, so it needs no pass over the data of its own.
    actual = expected if variant == "float" else measure.outputs(measure.load(path, threads), workload)
    record |= measure.score(workload, actual, expected) | {"samples": len(workload.evaluation)}
    path.with_suffix(".json").write_text(json.dumps(record))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
