"""The programs that xnnquant is compared with. Each builder writes one model file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as stock
from executorch.backends.xnnpack.utils.configs import get_transform_passes
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from benchmarks.workloads import FirstOutput, Sample, Workload
from xnnquant.runtime.operators import load_kernels


def lower(model: nn.Module, example: Sample, dynamic_shapes: Any = None, compile_config: Any = None) -> bytes:
    """Lower with ExecuTorch's recommended XNNPACK passes, so that the peers are at their best."""
    load_kernels()  # for a quantize operator that stays outside the delegate
    exported = torch.export.export(model, example, dynamic_shapes=dynamic_shapes)
    edge = to_edge_transform_and_lower(
        exported, get_transform_passes(), [XnnpackPartitioner()], compile_config=compile_config
    )
    return edge.to_executorch().buffer


def calibrated(graph: nn.Module, quantizer: Any, calibration: Sequence[Sample]) -> nn.Module:
    """torchao's three steps, as an export script runs them."""
    prepared = prepare_pt2e(graph, quantizer)
    with torch.no_grad():
        for sample in calibration:
            prepared(*sample)
    return convert_pt2e(prepared)


def with_plugin(
    model: nn.Module,
    quantizer: Any,
    calibration: Sequence[Sample],
    dynamic_shapes: Any = None,
    graph: nn.Module | None = None,
) -> bytes:
    graph = graph or torch.export.export(model, calibration[0], dynamic_shapes=dynamic_shapes).module()
    if dynamic_shapes and isinstance(model, FirstOutput):  # the graph takes its `*inputs` one by one
        (dynamic_shapes,) = dynamic_shapes
    return lower(calibrated(graph, quantizer, calibration), calibration[0], dynamic_shapes)


def float_program(workload: Workload, path: Path) -> None:
    path.write_bytes(lower(workload.model, workload.calibration[0]))


def stock_static(workload: Workload, path: Path) -> None:
    quantizer = stock.XNNPACKQuantizer().set_global(stock.get_symmetric_quantization_config(is_per_channel=True))
    path.write_bytes(with_plugin(workload.model, quantizer, workload.calibration))


def stock_dynamic(workload: Workload, path: Path) -> None:
    config = stock.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=True)
    quantizer = stock.XNNPACKQuantizer().set_operator_type(torch.ops.aten.linear.default, config)
    path.write_bytes(with_plugin(workload.model, quantizer, workload.calibration))


def onnx_runtime(workload: Workload, path: Path) -> None:
    """ONNX Runtime's advice for x86: static int8 for CNNs, and dynamic int8 for transformers."""
    from onnxruntime import quantization

    example, source = workload.calibration[0], path.with_suffix(".float")
    names = [f"input{index}" for index in range(len(example))]
    program = torch.onnx.export(workload.model, example, input_names=names, verbose=False)
    for node in program.model.graph:  # the quantizer infers shapes again, and trips over stored ones
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None
    for value in program.model.graph.initializers.values():
        value.shape = None
    program.save(source, external_data=False)
    # Without VNNI, full-range weights overflow ONNX Runtime's 16-bit partial sums.
    has_vnni = any("vnni" in name and found for name, found in torch.cpu.get_capabilities().items())
    options = {"per_channel": True, "reduce_range": not has_vnni, "weight_type": quantization.QuantType.QInt8}
    if workload.is_convolutional:
        feeds = ({n: t.numpy() for n, t in zip(names, sample, strict=True)} for sample in workload.calibration)

        class Reader(quantization.CalibrationDataReader):
            def get_next(self) -> dict | None:
                return next(feeds, None)

        quantization.quantize_static(source, path, Reader(), activation_type=quantization.QuantType.QUInt8, **options)
    else:
        quantization.quantize_dynamic(source, path, op_types_to_quantize=["MatMul", "Gather"], **options)
    source.unlink()
