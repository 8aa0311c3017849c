"""The private names of ExecuTorch that xnnquant relies on. A test fails when one moves.

The process that runs programs reads this file too, so it imports nothing of xnnquant. That is why `LoadedProgram`,
the one way in which either process loads a program, is here.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any


def define_embedding_operators() -> None:
    import executorch.exir.passes._quant_patterns_and_replacements  # noqa: F401


def parse_program(program: bytes) -> Any:
    from executorch.exir._serialize._program import deserialize_pte_binary

    return deserialize_pte_binary(program).program


class LoadedProgram:
    """A program on the runtime, from its bytes or its path. The kernels that it calls must be loaded already.

    By default it is C++'s `Module` without options, as Kotlin and Swift make it.

    Args:
        data_path: The `.ptd` file of a program that has external constants.
        shares_arenas: Load all methods now, on one set of memory arenas. Otherwise each loads at its first call.
        options: For `Runtime.load_program`. A `Module` has neither options nor shared arenas, so with either of them
            that function loads it, and `program` is its result.
    """

    def __init__(
        self,
        source: bytes | str,
        data_path: str | None = None,
        *,
        shares_arenas: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        from executorch.extension.pybindings import portable_lib
        from executorch.runtime import Runtime

        self._source = source  # the runtime reads from these bytes, and makes no copy
        self._module: Any = None
        if shares_arenas or options is not None:
            external = {} if data_path is None else {"data_path": data_path}
            self.program = Runtime.get().load_program(source, **external, **(options or {}))
        elif isinstance(source, str):
            self._module = portable_lib._load_for_executorch(source, data_path)
        else:
            self._data = None if data_path is None else Path(data_path).read_bytes()
            self._module = portable_lib._load_for_executorch_from_buffer(source, self._data)
        if shares_arenas:
            for name in sorted(self.program.method_names):
                self.program.load_method(name)  # it may hold the first values of another method's state

    def run_method(self, name: str, inputs: list[Any]) -> Any:
        if self._module is not None:
            return self._module.run_method(name, inputs)
        return self.program.load_method(name).execute(inputs)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """For the whole process. A loaded program keeps its pool, so none may run across either end of this."""
    from executorch.extension.pybindings.portable_lib import _threadpool_get_thread_count, _unsafe_reset_threadpool

    count = _threadpool_get_thread_count()
    _unsafe_reset_threadpool(1)
    try:
        yield
    finally:
        _unsafe_reset_threadpool(count)


def edge_config() -> Any:
    """Skips the check against the core operator set, which refuses programs that run. Verification runs them."""
    from executorch.exir import EdgeCompileConfig

    return EdgeCompileConfig(_check_ir_validity=False)


def decompose_all_but(program: Any, kept: Iterable[Any]) -> Any:
    """A functional program in core operators. It is traced only if it has another."""
    import torch
    from executorch.exir.program import _program

    table = _program._default_decomposition_table()
    for target in kept:
        table.pop(target, None)
    decomposed = table.keys()
    if hasattr(_program, "ReplaceEmptyLikePass"):  # from 1.6
        decomposed -= {torch.ops.aten.empty_like.default}
    if _program.contains_any_call_fn_target_op(program.graph_module, decomposed):
        return program.run_decompositions(table)
    return program


def decompose_call_by_call(program: Any, partitioner: Any) -> Any:
    """The same, where the partitioner wants to keep only some calls of an operator. Those hide under other names."""
    from executorch.exir.program import _program

    table = _program._default_decomposition_table()
    for target in _program._remove_invalid_ops_for_not_decompose(partitioner.ops_to_not_decompose(program)[0]):
        table.pop(target, None)
    program = program.run_decompositions(table)
    _program._replace_aten_ops_with_transformed_ops("", program, {"": [partitioner]})
    program = program.run_decompositions(_program._default_decomposition_table())
    _program._restore_transformed_ops_to_aten_ops(program)
    return program


def run_edge_passes(program: Any, arrange: Callable[[list[Any]], list[Any]]) -> Any:
    """A decomposed program in the edge dialect. `arrange` gets the passes that lead there, and says what to run.

    torch's pass for views is left out, since one of the others turns them into copies too.
    """
    from executorch.exir.program import _program

    config, in_dim_order = edge_config(), _program.convert_constant_dim_order_pass.convert_constant_dim_order_pass
    in_aten, in_edge = _program._get_aten_to_edge_passes(config)
    passes = [_program.RemoveNonCoreAtenOpGraphAssertsPass(), *in_aten]
    if hasattr(_program, "ReplaceEmptyLikePass"):
        passes.append(_program.ReplaceEmptyLikePass())
    passes += [_program.OpReplacePass(), _program.MemoryFormatOpsPass()]
    program = in_dim_order(_program.remove_unused_parameters_pass(program))
    module = program.graph_module
    for step in arrange(passes):
        module = step(module).graph_module
    verifier = _program.EXIREdgeDialectVerifier(edge_compile_config=config, class_only=True)
    program = _program._update_exported_program_graph_module(program, module, [verifier])
    return _program._transform(in_dim_order(_program.lift_constant_tensor_pass(program)), *in_edge)


def require_delegated(method: str, program: Any, partitioner: Any) -> None:
    """Raises a RuntimeError if an operator was kept whole for the partitioner, which has then left it."""
    from executorch.exir.program import _program

    kept, is_taken = partitioner.ops_to_not_decompose(program)
    if is_taken:
        kept = _program._remove_invalid_ops_for_not_decompose(kept)
    _program._sanity_check_graph_for_non_decomp_ops(method, program, set(kept), is_taken, generate_error=True)


def run_xnnpack_passes(program: Any, is_needed: Callable[[str], bool]) -> Any:
    """Those of XNNPACK's passes on a partition whose names are needed, in their order."""
    from executorch.backends.xnnpack._passes import XNNPACKPassManager

    passes = [each for each in XNNPACKPassManager(program).passes if is_needed(each.__name__)]
    return XNNPACKPassManager(program, passes).transform() if passes else program


def traced_again(program: Any) -> Any:
    from executorch.exir.pass_base import ExportPass
    from executorch.exir.program._program import _transform

    return _transform(program, ExportPass())


def new_data_store() -> Any:
    from executorch.exir._serialize._named_data_store import NamedDataStore

    return NamedDataStore()


def copy_layout(source: Any, node: Any) -> None:
    """Tell the serializer that a new node's tensor is channels-last, if that of `source` is."""
    from executorch.backends.xnnpack._passes.channels_last_tagged_reshape_pass import ChannelsLastTaggedReshapePass

    tag = ChannelsLastTaggedReshapePass.XNN_NHWC_NODE
    node.meta[tag] = source.meta.get(tag, False)


def rename_backend(delegate: Any, name: str) -> None:
    delegate._backend_id = name


def replace_partition(delegate: Any, partition: Any) -> None:
    delegate._original_exported_program = partition


def replace_delegate_bytes(delegate: Any, content: bytes) -> None:
    delegate._processed_bytes = content


def rename_data(edge: Any, names: Mapping[str, Iterable[str]]) -> None:
    """Store each of an `EdgeProgramManager`'s named data under its new names, if it has any."""
    old, new = edge._named_data_store, new_data_store()
    for file, entries in [(None, old.pte_data), *old.external_data.items()]:
        for key, entry in entries.items():
            for name in names.get(key, [key]):
                new.add_named_data(name, old.buffers[entry.buffer_index], entry.alignment, file, entry.tensor_layout)
    edge._named_data_store = new


def edge_operators() -> Any:
    from executorch.exir.dialects._ops import ops

    return ops.edge
