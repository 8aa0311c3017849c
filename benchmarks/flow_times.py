"""How long the steps before lowering take, beside stock's in the same process."""

import copy
import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as stock
from tabulate import tabulate
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import xnnquant
from benchmarks import measure, peers
from benchmarks.workloads import Workload

BATCH = 8


def timed(job: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = job(*args)
    return time.perf_counter() - start, result


def training_step(model: nn.Module, batch: torch.Tensor) -> None:
    model.zero_grad()
    model(batch).square().mean().backward()


def table(workload: Workload) -> str:
    def quantizer(api: Any, **options: bool) -> Any:
        return api.XNNPACKQuantizer().set_global(api.get_symmetric_quantization_config(is_per_channel=True, **options))

    def stock_qat(model: nn.Module) -> nn.Module:
        return prepare_qat_pt2e(torch.export.export(model, (batch,)).module(), quantizer(stock, is_qat=True))

    def own_qat(model: nn.Module) -> nn.Module:
        return xnnquant.prepare_qat(model, (batch,), quantizer(xnnquant, is_qat=True))

    samples, ptq = workload.calibration, []
    for api in (stock, xnnquant):
        graph = torch.export.export(workload.model, samples[0]).module()
        ptq.append(timed(peers.calibrated, graph, quantizer(api), samples)[0])

    batch = torch.cat([image for (image,) in samples[:BATCH]])
    setup, steps, prepared = {}, {}, {}
    for name, prepare in (("stock", stock_qat), ("xnnquant", own_qat)):
        setup[name], prepared[name] = timed(prepare, copy.deepcopy(workload.model).train())
        steps[name] = functools.partial(training_step, prepared[name], batch)
        setup[name] += timed(steps[name])[0]
    step = measure.interleaved_medians(steps)
    setup["stock"] += timed(convert_pt2e, prepared["stock"])[0]
    setup["xnnquant"] += timed(xnnquant.convert, prepared["xnnquant"])[0]
    rows = [
        ("Plugin flow: `prepare_pt2e`, 32 samples, `convert_pt2e`", *ptq),
        ("QAT: export, prepare, the first step, convert", *setup.values()),
        (f"QAT: one training step on {BATCH} images", *(milliseconds / 1000 for milliseconds in step.values())),
    ]
    headers = "MobileNetV2", "Stock, s", "xnnquant, s", "Ratio"
    return tabulate([(*row, row[2] / row[1]) for row in rows], headers, "github", floatfmt=".2f")
