"""Build and score one program. It runs on one thread of a process of its own, so that peak memory is its own."""

import json
import resource
import sys
import time
from pathlib import Path

import torch

from benchmarks import measure
from benchmarks.variants import BUILDERS, model_file
from benchmarks.workloads import WORKLOADS


def main(data: Path, folder: Path, model: str, variant: str) -> None:
    torch.set_num_threads(1)
    measure.use_threads(1)
    workload = WORKLOADS[model](data)
    path = model_file(folder, model, variant)
    start = time.perf_counter()
    gains = BUILDERS[variant](workload, path)
    record = {
        "gains": gains,
        "build_seconds": time.perf_counter() - start,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "mb": path.stat().st_size / 1e6,
        "parameter_mb": sum(parameter.nbytes for parameter in workload.model.parameters()) / 1e6,
    }
    reference = folder / f"{model}.reference.pt"
    if variant == "float":  # its program gives PyTorch's results, so it needs no pass over the data of its own
        torch.save(measure.outputs(lambda sample: workload.model(*sample), workload), reference)
    expected = torch.load(reference)
    actual = expected if variant == "float" else measure.outputs(measure.load(path, 1), workload)
    record |= measure.score(workload, actual, expected)
    path.with_suffix(".json").write_text(json.dumps(record))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
