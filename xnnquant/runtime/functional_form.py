"""An exported program without writes and without operators that may or may not return a view, as lowering needs it.

torch gets there by tracing the whole graph twice more. But a converted graph mostly has only a few such operators, and
its fake tensors show what each has returned. Those are respelled where they stand, as torch would decompose them.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Node
from torch.fx.traceback import NodeSource

from xnnquant.graph import attributes, history
from xnnquant.graph.editing import bypass, fake_mode
from xnnquant.graph.nodes import (
    arguments,
    aten,
    calls_to,
    has_fixed_sizes,
    is_tensor,
    operand,
    rank,
    same_sizes,
    shape,
    value,
)
from xnnquant.graph.torch_private import (
    HigherOrderOperator,
    OpOverload,
    call_on_fakes,
    is_functional,
    pytree,
    shares_storage,
)

Edit = Callable[[], None]
_ONLY_FOR_AUTOGRAD = aten.detach.default, aten.lift_fresh.default, aten.lift_fresh_copy.default


def functional(program: ExportedProgram) -> ExportedProgram:
    """`program` may be edited, and be the result."""
    stores = _closing_stores(program)
    edits = [_edit_for(node) for node in program.graph.nodes if node not in stores and not _may_stay(node)]
    if not all(edits):
        return program.run_decompositions({})
    _note_origins(program)
    for edit in filter(None, edits):
        edit()
    _read_each_size_once(program)
    _return_new_state(program, stores)
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()
    return program


def _note_origins(program: ExportedProgram) -> None:
    """As a trace would. The nodes of one origin get one debug handle, which is among the program's bytes."""
    for node in program.graph.nodes:
        if node.target is operator.getitem:
            history.hand_over(operand(node), node)
        elif not node.meta.get(history.KEY):
            node.meta[history.KEY] = [NodeSource(node)]


def _read_each_size_once(program: ExportedProgram) -> None:
    """As export has, unless the graph was edited since."""
    first_reads: dict[str, Node] = {}
    for node in calls_to(program.graph_module, aten.sym_size.int):
        first = first_reads.setdefault(str(value(node)), node)
        if first is not node and not _is_returned(node):
            bypass(node, first)


def _is_returned(node: Node) -> bool:
    """The signature then knows it by name."""
    return any(user.op == "output" for user in node.users)


def _may_stay(node: Node) -> bool:
    if isinstance(node.target, OpOverload):
        return is_functional(node.target) and node.target not in _ONLY_FOR_AUTOGRAD
    return node.op != "get_attr" and not isinstance(node.target, HigherOrderOperator)


def _edit_for(node: Node) -> Edit | None:
    """None if only tracing will do."""
    if node.target not in _SPELLINGS:
        return None
    return _SPELLINGS[node.target](node)


def _is_view(node: Node) -> bool:
    return shares_storage(value(node), value(operand(node)))


def _retarget(node: Node, target: Any, *args: Any, **kwargs: Any) -> None:
    """The first argument stays."""
    node.target, node.args, node.kwargs = target, (operand(node), *args), kwargs


def _removal(node: Node) -> Edit | None:
    return None if _is_returned(node) else lambda: bypass(node, operand(node))


def _view(node: Node, sizes: Any) -> None:
    if not _is_view(node):
        options: dict[str, Any] = {"memory_format": torch.contiguous_format}
        with node.graph.inserting_before(node):
            copy = node.graph.call_function(aten.clone.default, (operand(node),), options)
        fake = call_on_fakes(fake_mode(node), aten.clone.default, [value(operand(node))], options)
        copy.meta = {**node.meta, "val": fake}
        node.update_arg(0, copy)
    _retarget(node, aten.view.default, sizes)


def _reshape(node: Node) -> Edit | None:
    """After a copy, torch writes a size of -1 out."""
    sizes = arguments(node)["shape"]
    if _is_view(node) or -1 not in sizes:
        return functools.partial(_view, node, sizes)
    return _reshape_to_fixed_sizes(node)


def _reshape_to_fixed_sizes(node: Node) -> Edit | None:
    return functools.partial(_view, node, list(shape(node))) if has_fixed_sizes(node) else None


def _flatten(node: Node) -> Edit | None:
    return _removal(node) if rank(node) == rank(operand(node)) else _reshape_to_fixed_sizes(node)


def _contiguous(node: Node) -> Edit | None:
    if _is_view(node):
        return _removal(node)
    layout = node.kwargs.get("memory_format", torch.contiguous_format)
    return functools.partial(_retarget, node, aten.clone.default, memory_format=layout)


def _cast(node: Node) -> Edit | None:
    if len(node.args) != 2 or node.kwargs:
        return None
    if _is_view(node):
        return _removal(node)
    return functools.partial(_retarget, node, aten._to_copy.default, dtype=node.args[1])


def _narrow(node: Node) -> Edit | None:
    _, dim, start, length = arguments(node).values()
    if start == 0:
        return functools.partial(_retarget, node, aten.slice.Tensor, dim, 0, length)
    if isinstance(start, int) and isinstance(length, int) and start > 0:
        return functools.partial(_retarget, node, aten.slice.Tensor, dim, start, start + length)
    return None


_SPELLINGS: dict[Any, Callable[[Node], Edit | None]] = {
    aten.reshape.default: _reshape,
    aten.flatten.using_ints: _flatten,
    aten.contiguous.default: _contiguous,
    aten.to.dtype: _cast,
    aten.narrow.default: _narrow,
}


def _closing_stores(program: ExportedProgram) -> list[Node]:
    """The graph's last nodes, if they only give buffers their new values, in the order of those buffers."""
    output = program.graph.output_node()
    stores = attributes.last_stores(program.graph)
    written = {operand(store) for store in stores}
    buffers = program.graph_signature.inputs_to_buffers
    if len(written) < len(stores) or any(node.name not in buffers for node in written):
        return []
    sources = [operand(store, 1) for store in stores]
    results = [each for each in pytree.tree_leaves((sources, output.args)) if is_tensor(each)]
    if len(set(results)) < len(results) or not all(map(_is_plain_store, stores)):
        return []
    # What shares a buffer's memory would change with it.
    if any(attributes.viewed_base(each) in written for each in results):
        return []
    return sorted(stores, key=operand)


def _is_plain_store(store: Node) -> bool:
    """Whether it neither converts nor broadcasts, and reads a new tensor."""
    source = operand(store, 1)
    if not is_tensor(source) or attributes.viewed_base(source) is not source or source.op != "call_function":
        return False
    is_alike = value(source).dtype == value(store).dtype and same_sizes(shape(source), shape(store))
    return is_alike and value(source).stride() == value(store).stride()


def _return_new_state(program: ExportedProgram, stores: list[Node]) -> None:
    signature, output = program.graph_signature, program.graph.output_node()
    paths = signature.inputs_to_buffers
    results: Any = output.args[0]
    output.update_arg(0, (*(operand(store, 1) for store in stores), *results))
    signature.output_specs[:0] = [
        OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(operand(store, 1).name), paths[operand(store).name])
        for store in stores
    ]
    for store in stores:
        program.graph.erase_node(store)
