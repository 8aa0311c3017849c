"""Build, score and count one program. It runs as a process of its own, so that peak memory is its own."""

import json
import sys
import time
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import instructions, measure
from benchmarks.memory import peak_megabytes
from benchmarks.variants import BUILDERS, model_file
from benchmarks.workloads import WORKLOADS, Workload
from xnnquant.files import replacing
from xnnquant.runtime.targets import Call


def main(data: Path, folder: Path, model: str, variant: str, every: int, arm_samples: int) -> None:
    """What the program's record has already is kept."""
    workload = WORKLOADS[model](data)
    workload.evaluation = workload.evaluation[::every]
    workload.labels = None if workload.labels is None else workload.labels[::every]
    workload.transcripts = workload.transcripts[::every]
    path = model_file(folder, model, variant)
    record_path = path.with_suffix(".json")
    record = json.loads(record_path.read_text()) if record_path.exists() else _built(workload, variant, path)
    expected = _float_outputs(workload, folder / f"{model}.reference-{every}.pt")
    if "samples" not in record:
        threads = torch.get_num_threads()
        measure.use_threads(threads)
        # The float program gives PyTorch's results, so it needs no pass over the data of its own.
        actual = expected if variant == "float" else measure.outputs(measure.load(path, threads), workload)
        record |= measure.score(workload, actual, expected) | {"samples": len(workload.evaluation)}
        record_path.write_text(json.dumps(record))
    if arm_samples:
        record |= _on_arm(workload, path, expected, 2 if variant == "float" else max(arm_samples, 2))
        record_path.write_text(json.dumps(record))


def _built(workload: Workload, variant: str, path: Path) -> dict:
    start = time.perf_counter()
    record = BUILDERS[variant](workload, path) or {}
    end = record.pop("end", time.perf_counter())
    return record | {
        "build_seconds": end - start,
        "peak_mb": peak_megabytes(),
        "mb": path.stat().st_size / 1e6,
        "parameter_mb": sum(parameter.nbytes for parameter in workload.model.parameters()) / 1e6,
    }


def _float_outputs(workload: Workload, path: Path) -> Tensor:
    if not path.exists():
        with replacing(path) as scratch:  # another job may be reading it
            torch.save(measure.outputs(lambda sample: workload.model(*sample), workload), scratch)
    return torch.load(path)


def _on_arm(workload: Workload, path: Path, expected: Tensor, samples: int) -> dict:
    calls = [Call("forward", list(sample)) for sample in workload.evaluation[:samples]]
    counted = instructions.run_some(path.read_bytes(), calls)
    actual = torch.cat([outputs[0] for outputs in counted.outputs])
    sqnr = measure.sqnr(actual, expected[: len(actual)])
    return {"arm_millions": counted.millions, "arm_sqnr": sqnr, "arm_samples": len(actual)}


if __name__ == "__main__":
    data, folder, model, variant, every, arm_samples = sys.argv[1:]
    main(Path(data), Path(folder), model, variant, int(every), int(arm_samples))
