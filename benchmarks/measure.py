"""Accuracy and latency of a model file on its runtime."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from executorch.extension.pybindings import portable_lib
from torch import Tensor
from torchvision.ops import box_convert, box_iou

from benchmarks.workloads import Sample, Workload
from xnnquant.hub.speech.reporting import word_errors
from xnnquant.runtime.loading import LoadedMethod

Runner = Callable[[Sample], Tensor]
_LEAST_SCORE = 0.7  # of a detection


def use_threads(threads: int) -> None:
    """Size ExecuTorch's one thread pool. Programs loaded before this call must not run again."""
    portable_lib._unsafe_reset_threadpool(threads)


def load(path: Path, threads: int) -> Runner:
    if path.suffix == ".onnx":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next program
        session = onnxruntime.InferenceSession(path, options)
        return lambda sample: torch.from_numpy(
            session.run(None, {f"input{index}": tensor.numpy() for index, tensor in enumerate(sample)})[0]
        )
    method = LoadedMethod(path.read_bytes())
    return lambda sample: method(list(sample))[0]


def outputs(run: Runner, workload: Workload) -> Tensor:
    with torch.no_grad():
        return torch.cat([run(sample) for sample in workload.evaluation])


def sqnr(actual: Tensor, reference: Tensor) -> float:
    signal = sum(float(row.double().square().sum()) for row in reference)
    noise = sum(float((a - b).double().square().sum()) for a, b in zip(actual, reference, strict=True))
    return 10 * math.log10(signal / max(noise, 1e-30))


def score(workload: Workload, actual: Tensor, reference: Tensor) -> dict[str, float]:
    """The task's metric and SQNR. A top-1 difference comes with its paired 95% interval."""
    result = {"sqnr": sqnr(actual, reference)}
    if workload.metric == "top-1":
        hits, float_hits = ((logits.argmax(-1) == workload.labels).double() for logits in (actual, reference))
        change = 100 * (hits - float_hits)
        result |= {
            "metric": 100 * float(hits.mean()),
            "change": float(change.mean()),
            "interval": 1.96 * float(change.std()) / math.sqrt(len(change)),
            "agreement": 100 * float((actual.argmax(-1) == reference.argmax(-1)).double().mean()),
        }
    elif workload.metric == "perplexity":
        pairs = zip(actual, workload.labels, strict=True)
        result["metric"] = math.exp(statistics.mean(float(F.cross_entropy(x[:-1], y[1:])) for x, y in pairs))
    elif workload.metric == "detections":
        result["metric"] = _same_detections(actual, reference)
    elif workload.metric == "word errors":
        result["metric"] = word_error_rate(workload.transcribe(actual), workload.transcripts)
    return result


def word_error_rate(texts: Sequence[str], answers: Sequence[str]) -> float:
    errors, words = word_errors(texts, answers)
    return 100 * errors / words


def _same_detections(actual: Tensor, reference: Tensor) -> float:
    """F1 in percent, with the float model's detections as the truth. A match has their class, and an IoU over 0.5."""
    matched = 0
    detected = 0
    for ours, theirs in zip(actual, reference, strict=True):
        boxes, classes = _detections(ours)
        true_boxes, true_classes = _detections(theirs)
        is_match = (box_iou(true_boxes, boxes) > 0.5) & (true_classes[:, None] == classes)
        matched += int(is_match.any(0).sum() + is_match.any(1).sum())
        detected += len(boxes) + len(true_boxes)
    return 100 * matched / detected


def _detections(rows: Tensor) -> tuple[Tensor, Tensor]:
    scores, classes = rows[:, 4:].max(-1)
    is_found = scores > _LEAST_SCORE
    return box_convert(rows[is_found, :4], "cxcywh", "xyxy"), classes[is_found]


def interleaved_medians(jobs: dict[str, Callable[[], object]], seconds: float = 10) -> dict[str, float]:
    """Median milliseconds of each job, taking turns so that all meet the same disturbances.

    The order changes, because a job is slowed by what the one before has left in the caches.
    """
    times: dict[str, list[float]] = {name: [] for name in jobs}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 8 or time.perf_counter() < deadline:
        for name, job in random.sample(list(jobs.items()), len(jobs)):
            start = time.perf_counter()
            job()
            times[name].append(1000 * (time.perf_counter() - start))
        rounds += 1
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}
