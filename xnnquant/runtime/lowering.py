"""From exported programs to the bytes of a `.pte`."""

import dataclasses
import math
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from xnnquant.errors import ConfigError, ProgramError, summary
from xnnquant.graph.nodes import shape, symbolic_count
from xnnquant.graph.torch_private import pytree
from xnnquant.graph.tracing import any_batch_size
from xnnquant.runtime import executorch_private, state
from xnnquant.runtime.arenas import arrange_state
from xnnquant.runtime.bodies import close_bodies
from xnnquant.runtime.cache_writes import write_in_place
from xnnquant.runtime.casts import use_plain_casts
from xnnquant.runtime.delta_rule import use_the_kernel
from xnnquant.runtime.known_results import use_known_results
from xnnquant.runtime.lookups import scale_rows_in_the_delegate
from xnnquant.runtime.operators import load_kernels
from xnnquant.runtime.segments import finished_program
from xnnquant.runtime.stand_ins import setting_aside
from xnnquant.runtime.weight_names import rename_weights

LAYER_TAG = "xnnquant.layer"  # a key of `node.meta["custom"]`, which survives export and lowering
HALF_TAG = "xnnquant.half"  # another such key, on each operator that is to run in float16
_XNNPACK = "XnnpackBackend"


@dataclass(frozen=True)
class Lowered:
    program: bytes
    layer_order: dict[str, list[str]]  # for each method, its tagged layers in the order that they run
    layers_outside: dict[str, set[str]]  # for each method, the tagged layers that no delegate took
    data_files: dict[str, bytes]  # the external constants, by their tag
    etrecord: Any = None


@any_batch_size()
def lower(
    methods: Mapping[str, ExportedProgram],
    *,
    partitioners: Sequence[Any] = (),
    constant_methods: Mapping[str, Any] | None = None,
    backend_config: Any = None,
    etrecord: bool = False,
) -> Lowered:
    load_kernels()
    from executorch.exir import ExecutorchBackendConfig

    has_state = any(program.graph_signature.buffers_to_mutate for program in methods.values())
    for program in methods.values():
        call: Any = program.module_call_graph[0].signature
        call.in_spec, call.out_spec = _storable(call.in_spec), _storable(call.out_spec)
        use_the_kernel(program)
        if not has_state:  # a model with state mostly looks up one row at a time
            scale_rows_in_the_delegate(program.graph_module)
    config = backend_config or ExecutorchBackendConfig()
    try:
        with setting_aside(config.segment_alignment) as set_aside:
            edge = _delegated(methods, constant_methods, etrecord)
        # Listed beside XNNPACK's, another partitioner would have linears decomposed out of their int8 patterns.
        for partitioner in partitioners:
            edge = edge.to_backend(partitioner)
        programs = {name: edge.exported_program(name) for name in methods}
        rename_weights(edge, [each for program in programs.values() for each in _delegates(program)])
        for program in programs.values():
            state.release_state(program)
            state.keep_first_values(program)
            write_in_place(program)
            use_plain_casts(program)
        order = {name: _layer_order(program.graph_module) for name, program in programs.items()}
        outside = {name: _layers_outside(program) for name, program in programs.items()}
        config = arrange_state(programs, config)
        if any(map(_has_outgrown_view, programs.values())):
            config = dataclasses.replace(config, remove_view_copy=False)
        for program in programs.values():
            close_bodies(program.graph_module, executorch_private.edge_operators().aten.clone.default)
        if not (backend_config or etrecord):  # their passes and records may want all of a partition
            for delegate in (each for program in programs.values() for each in _delegates(program)):
                use_known_results(delegate)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Mutation on a buffer")  # it loses no first value that matters
            manager = edge.to_executorch(config)
        record = manager.get_etrecord() if etrecord else None
        return Lowered(finished_program(bytes(manager.buffer), set_aside), order, outside, _data_files(manager), record)
    except ConfigError:
        raise
    except Exception as error:
        raise ProgramError(
            f"ExecuTorch could not lower the program. {summary(error)}\nIf the float model does not lower either, "
            "replace the operator named there. Otherwise keep its module in float with set_module_name(name, None)."
        ) from error


def _storable(spec: Any) -> Any:
    """A `.pte` records how its inputs and outputs nest. What torch cannot write, such as a namedtuple, is a tuple."""
    if spec.is_leaf():
        return spec
    children = [_storable(child) for child in spec.children()]
    try:
        pytree.treespec_dumps(kept := pytree.TreeSpec(spec.type, spec.context, children))
    except (NotImplementedError, TypeError):
        return pytree.TreeSpec(tuple, None, children)
    return kept


def _delegated(methods: Mapping[str, ExportedProgram], constants: Mapping[str, Any] | None, etrecord: bool) -> Any:
    from executorch.exir import to_edge_transform_and_lower

    from xnnquant.runtime.edge_form import delegate
    from xnnquant.runtime.partitioning import LeanPartitioner, LeanXnnpackBackend

    def lowered(asks_each_call: bool) -> Any:
        partitioners = {name: LeanPartitioner(asks_each_call) for name in methods}
        constant_methods = dict(constants) if constants else None
        if not etrecord:  # a record has the graphs from between ExecuTorch's own steps
            return delegate(methods, partitioners, constant_methods)
        return to_edge_transform_and_lower(
            dict(methods),
            partitioner={name: [partitioner] for name, partitioner in partitioners.items()},
            constant_methods=constant_methods,
            compile_config=executorch_private.edge_config(),
            generate_etrecord=True,
        )

    try:
        edge = lowered(asks_each_call=False)
    except RuntimeError as error:
        if "was not decomposed or delegated" not in str(error):
            raise
        # Only decomposing shows that an operator holds one that the delegate refuses, as selu holds a scaled elu.
        edge = lowered(asks_each_call=True)
    for name in methods:
        for each in _delegates(edge.exported_program(name), LeanXnnpackBackend.__name__):
            executorch_private.rename_backend(each, _XNNPACK)
    return edge


def _delegates(program: ExportedProgram, backend: str = _XNNPACK) -> list[Any]:
    return [each for each in program.graph_module.modules() if getattr(each, "backend_id", "") == backend]


def _data_files(manager: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        manager.write_tensor_data_to_file(folder)
        return {path.stem: path.read_bytes() for path in sorted(Path(folder).iterdir())}


def _has_outgrown_view(program: ExportedProgram) -> bool:
    """Lowering overrates a size such as n * n // n. A view of that size may then not load, and a copy does."""
    from executorch.exir.sym_util import eval_shape_upper_bound

    def room(node: Node) -> int:
        return math.prod(eval_shape_upper_bound(node.meta["val"].shape))

    views = [node for node in program.graph.nodes if "view_copy" in str(node.target)]
    return any(room(view) > room(view.all_input_nodes[0]) for view in views if symbolic_count(shape(view)))


def _kind_of(node: Node) -> str | None:
    return kernel_kind(str(getattr(node.target, "__name__", "")))


def _tag_of(node: Node) -> str:
    return node.meta.get("custom", {}).get(LAYER_TAG, "")


def _layers_outside(program: ExportedProgram) -> set[str]:
    """A linear that the delegate refuses may be decomposed into a bmm."""
    return {_tag_of(node) for node in program.graph.nodes if _kind_of(node) in ("layer", "matmul")}


def _layer_order(module: Any) -> list[str]:
    order = []
    for node in module.graph.nodes:
        if "call_delegate" in str(node.target):
            order += _layer_order(getattr(module, node.args[0].target).original_module)
        elif _kind_of(node):
            order.append(_tag_of(node))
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
