"""Every program that the benchmark builds, and for which models."""

import collections
import functools
import math
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import xnnquant
from benchmarks import peers
from benchmarks.workloads import Workload
from xnnquant import XNNPACKQuantizer
from xnnquant import get_symmetric_quantization_config as config
from xnnquant.runtime.targets import HOST


def static(per_channel: bool = True) -> XNNPACKQuantizer:
    return XNNPACKQuantizer().set_global(config(is_per_channel=per_channel))


def four_bit() -> XNNPACKQuantizer:
    """4-bit linears in groups of 32; embeddings and convolutions keep 8 bits."""
    grouped = config(is_per_channel=True, is_dynamic=True, weight_qmin=-8, weight_qmax=7, group_size=32)
    quantizer = XNNPACKQuantizer().set_global(config(is_per_channel=True, is_dynamic=True))
    return quantizer.set_module_type(nn.Linear, grouped)


def in_half() -> XNNPACKQuantizer:
    return XNNPACKQuantizer().set_global(torch.float16)


def ours(
    workload: Workload, path: Path, quantizer: Callable[[], XNNPACKQuantizer] | None = None, **options: str
) -> dict[str, object]:
    """Also returns each recovery technique's gains, and the report's figures."""
    samples, gains = workload.calibration, collections.defaultdict(list)
    HOST.start()  # as `save` does, for the time of lowering
    result = xnnquant.quantize(workload.model, samples[0], samples, quantizer=quantizer and quantizer(), **options)
    result.to_pte(verify=False)
    start = time.perf_counter()
    result.save(path, min_sqnr=-math.inf)  # the tables show a poor program too
    end = time.perf_counter()
    for gain in result.report.recovery:
        gains[gain.technique].append(gain.decibels)
    record = {"gains": gains, "verification_seconds": end - start, "estimate": result.report.work.program["forward"]}
    return record | {"headline": result.report.outputs[0].sqnr, "end": end}


def plugin(workload: Workload, path: Path) -> None:
    """Stock's script with the changed import."""
    path.write_bytes(peers.with_plugin(workload.model, stocks_recipe(workload), workload.calibration))


def stocks_recipe(workload: Workload) -> XNNPACKQuantizer:
    if workload.is_convolutional:
        return static()
    return XNNPACKQuantizer().set_operator_type(torch.ops.aten.linear, config(is_per_channel=True, is_dynamic=True))


def tuned(workload: Workload, path: Path) -> None:
    """The search sees only `workload.tuning`, which is apart from the evaluation data."""

    def top1(model: nn.Module) -> float:
        with torch.no_grad():
            return 100 * sum(int(model(*x).argmax()) == label for x, label in workload.tuning) / len(workload.tuning)

    samples = workload.calibration
    xnnquant.tune(workload.model, samples[0], samples, evaluate=top1, max_drop=1.0).save(path)


BUILDERS: dict[str, Callable[[Workload, Path], dict[str, object] | None]] = {
    "float": peers.float_program,
    "float16": functools.partial(ours, quantizer=in_half),
    "stock-static": peers.stock_static,
    "stock-dynamic": peers.stock_dynamic,
    "onnxruntime": peers.onnx_runtime,
    "xnnquant": ours,
    "xnnquant-x86": functools.partial(ours, target="x86"),
    "xnnquant-plugin": plugin,
    "xnnquant-static": functools.partial(ours, quantizer=static),
    "xnnquant-per-tensor": functools.partial(ours, quantizer=functools.partial(static, per_channel=False)),
    "xnnquant-4bit": functools.partial(ours, quantizer=four_bit),
    "xnnquant-tuned": tuned,
}
ON_ARM = ("float", "float16", "stock-static", "stock-dynamic", "xnnquant")  # whose instructions are counted
_COMPARED = (*ON_ARM, "xnnquant-x86", "xnnquant-plugin", "onnxruntime")
_EXTRA = {
    "resnet50": ("xnnquant-per-tensor",),
    "distilbert": ("xnnquant-4bit", "xnnquant-tuned"),
    "vit-b16": ("xnnquant-static", "xnnquant-4bit"),
}


def variants_of(model: str) -> tuple[str, ...]:
    return _COMPARED + _EXTRA.get(model, ())


def model_file(folder: Path, model: str, variant: str) -> Path:
    return folder / f"{model}.{variant}.{'onnx' if variant == 'onnxruntime' else 'pte'}"
