"""From exported programs to the bytes of a `.pte`."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram

from xnnquant.backend import executorch_private
from xnnquant.backend.operators import load_kernels
from xnnquant.errors import ProgramError, summary
from xnnquant.graph.tracing import any_batch_size

LAYER_TAG = "xnnquant.layer"  # a key of `node.meta["custom"]`, which survives export and lowering


@dataclass(frozen=True)
class Lowered:
    program: bytes
    layer_order: list[str]  # the tagged layers of the first method, in the order that they run
    etrecord: Any = None


@any_batch_size()
def lower(
    methods: Mapping[str, ExportedProgram],
    *,
    partitioners: Sequence[Any] = (),
    constant_methods: Mapping[str, Any] | None = None,
    backend_config: Any = None,
    etrecord: bool = False,
    initialized_buffers: Sequence[str] = (),
) -> Lowered:
    """The program holds the first value of the `initialized_buffers`, and of no other mutable buffer."""
    load_kernels()
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    config = backend_config or ExecutorchBackendConfig()
    try:
        if initialized_buffers:
            patterns = [f"b_{path.replace('.', '_')}".lower() for path in initialized_buffers]
            config = dataclasses.replace(config, passes=[*config.passes, InitializedMutableBufferPass(patterns)])
        edge = to_edge_transform_and_lower(
            dict(methods),
            partitioner=[XnnpackPartitioner()],
            constant_methods=dict(constant_methods) if constant_methods else None,
            compile_config=executorch_private.edge_config(),
            generate_etrecord=etrecord,
        )
        # Listed beside XNNPACK's, another partitioner would have linears decomposed out of their int8 patterns.
        for partitioner in partitioners:
            edge = edge.to_backend(partitioner)
        order = _layer_order(edge.exported_program(next(iter(methods))).graph_module)
        manager = edge.to_executorch(config)
        return Lowered(bytes(manager.buffer), order, manager.get_etrecord() if etrecord else None)
    except Exception as error:
        raise ProgramError(
            f"ExecuTorch could not lower the program. {summary(error)}\nIf the float model does not lower either, "
            "replace the operator named there. Otherwise keep its module in float with set_module_name(name, None)."
        ) from error


def _layer_order(module: Any) -> list[str]:
    order = []
    for node in module.graph.nodes:
        if "call_delegate" in str(node.target):
            order += _layer_order(getattr(module, node.args[0].target).original_module)
        elif kernel_kind(str(getattr(node.target, "__name__", ""))):
            order.append(node.meta.get("custom", {}).get(LAYER_TAG, ""))
    return order


def kernel_kind(name: str) -> str | None:
    """What weighted work an edge operator, or an event in a profile, does. None for all else."""
    name = name.lower().replace(" ", "")
    words = {
        "matmul": ("bmm", "batchmatrixmultiply"),
        "layer": ("convolution", "linear.", "addmm", ".mm.", "_mm.", "fullyconnected"),
        "embedding": ("embedding",),
    }
    return next((kind for kind, parts in words.items() if any(part in name for part in parts)), None)
