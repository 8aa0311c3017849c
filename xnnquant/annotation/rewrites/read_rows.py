"""Compute only the rows that are read: f(X)[rows] = f(X[rows]), for any f that works on each row alone.

A classifier reads one token of its last block. So that block needs keys and values for all tokens, and all else for
that one. A slice moves up through the operators whose other rows nothing reads.
"""

import math
from typing import NamedTuple

from torch.fx import GraphModule, Node, map_arg

from xnnquant.config.selectors import choice_of
from xnnquant.graph import marks
from xnnquant.graph.attention import SOFTMAXES
from xnnquant.graph.editing import Builder, bypass, fake_mode, is_editable
from xnnquant.graph.layers import LINEAR
from xnnquant.graph.nodes import (
    arguments,
    aten,
    calls,
    has_fixed_sizes,
    is_float32,
    is_size,
    operand,
    rank,
    shape,
    tensor_inputs,
    value,
)
from xnnquant.graph.torch_private import call_on_fakes

_FUNCTIONS = ("gelu", "relu", "silu", "sigmoid", "tanh", "hardswish", "hardtanh", "leaky_relu", "clamp", "rsqrt")
_ELEMENTWISE = (
    *(getattr(aten, name).default for name in _FUNCTIONS),
    *(getattr(aten, name).Tensor for name in ("add", "sub", "mul", "div")),
    aten.pow.Tensor_Scalar,
)


class _Rows(NamedTuple):
    dim: int
    start: int  # it may count from the end
    length: int

    def along(self, dim: int) -> "_Rows":
        return self._replace(dim=dim)


_Reads = dict[Node, _Rows]  # the inputs that an operator reads only some rows of


def compute_only_read_rows(module: GraphModule) -> None:
    if module.meta.get(marks.ALL_ROWS):
        return
    narrowed, reads = _find_narrowed(module)
    narrowed = _from_a_linear_on(module, narrowed)
    pickers = [node for node in reads if _picked_rows(node) and operand(node) in narrowed]
    for node in list(module.graph.nodes):
        if node in narrowed:
            _narrow(Builder(module, node), node, narrowed, reads[node])
    for picker in pickers:
        _take_all_rows(picker)


def _find_narrowed(module: GraphModule) -> tuple[dict[Node, _Rows], dict[Node, _Reads]]:
    """The operators whose readers all want the same few rows, and what these operators and the slices then read."""
    narrowed: dict[Node, _Rows] = {}
    reads: dict[Node, _Reads] = {}
    for node in reversed(module.graph.nodes):
        picked = _picked_rows(node)
        if picked:
            reads[node] = {operand(node): picked}
            continue
        wanted = {reads.get(user, {}).get(node) for user in node.users}
        rows = wanted.pop() if len(wanted) == 1 else None
        inputs = _rows_of_inputs(node, rows) if rows and _may_narrow(node) else None
        if rows and inputs:
            narrowed[node] = rows
            reads[node] = inputs
    return narrowed, reads


def _from_a_linear_on(module: GraphModule, narrowed: dict[Node, _Rows]) -> dict[Node, _Rows]:
    """Before the first linear, more slices could cost as much as they save."""
    kept: dict[Node, _Rows] = {}
    for node in module.graph.nodes:
        if node in narrowed and (calls(node, LINEAR) or any(source in kept for source in node.all_input_nodes)):
            kept[node] = narrowed[node]
    return kept


def _may_narrow(node: Node) -> bool:
    """A static operator keeps all rows, since a few would show too little of its range."""
    is_open = is_float32(node) and is_editable(node) and not marks.is_constant(node)
    return is_open and not choice_of(node).asks_for_static


def _picked_rows(node: Node) -> _Rows | None:
    """Those of a slice or a select, if they are a fixed number and at most half of all."""
    if not calls(node, aten.slice.Tensor, aten.select.int) or not is_editable(node):
        return None
    given = arguments(node)
    dim = given["dim"] % rank(operand(node))
    size = shape(operand(node))[dim]
    if calls(node, aten.select.int):
        start, count = given["index"], 1
    else:
        start, count = given["start"] or 0, shape(node)[dim]
    if not isinstance(start, int) or not isinstance(count, int) or given.get("step", 1) != 1:
        return None
    if not isinstance(size, int):  # only its first and its last row are there at any size
        return _Rows(dim, start, 1) if count == 1 and start in (0, -1) else None
    if start < 0:
        start = max(start + size, 0)
    return _Rows(dim, start, count) if 0 < 2 * count <= size else None


def _rows_of_inputs(node: Node, rows: _Rows) -> _Reads | None:
    """What is needed for these rows of the result. None if the operator mixes them with others."""
    if calls(node, *_ELEMENTWISE):
        return _rows_of_broadcast_inputs(node, rows)
    dim = _dim_in_first_input(node, rows.dim)
    if dim is None or operand(node) in node.args[1:]:
        return None
    return {operand(node): rows.along(dim)}


def _rows_of_broadcast_inputs(node: Node, rows: _Rows) -> _Reads:
    found = {}
    for source in tensor_inputs(node):
        dim = rows.dim - (rank(node) - rank(source))
        if dim >= 0 and str(shape(source)[dim]) != "1":
            found[source] = rows.along(dim)
    return found


def _dim_in_first_input(node: Node, dim: int) -> int | None:
    if calls(node, aten.permute.default):
        return arguments(node)["dims"][dim] % rank(node)
    if calls(node, aten.reshape.default):
        return _dim_before_reshape(node, dim)
    mixed = _mixed_dims(node)
    return None if mixed is None or dim in [each % rank(node) for each in mixed] else dim


def _mixed_dims(node: Node) -> list[int] | None:
    """The dimensions of the result that an operator does not take row by row from its first input."""
    if calls(node, LINEAR):
        return [-1]
    if calls(node, aten.bmm.default):
        return [0, 2]
    if calls(node, *SOFTMAXES):
        return [arguments(node)["dim"]]
    if calls(node, aten.layer_norm.default, aten.rms_norm.default):
        return list(range(-len(arguments(node)["normalized_shape"]), 0))
    if calls(node, aten.mean.dim) and arguments(node)["keepdim"]:
        return arguments(node)["dim"] or None
    return None


def _dim_before_reshape(node: Node, dim: int) -> int | None:
    if not has_fixed_sizes(node) or any(map(is_size, node.all_input_nodes)):
        return None
    before, after = shape(operand(node)), shape(node)
    for candidate, size in enumerate(before):
        if size == after[dim] and math.prod(before[:candidate]) == math.prod(after[:dim]):
            return candidate
    return None


def _narrow(emit: Builder, node: Node, narrowed: dict[Node, _Rows], reads: _Reads) -> None:
    for source, rows in reads.items():
        if source not in narrowed:
            end = rows.start + rows.length or None
            node.replace_input_with(source, emit(aten.slice.Tensor, source, rows.dim, rows.start, end))
    if calls(node, aten.reshape.default):
        sizes = list(shape(node))
        sizes[narrowed[node].dim] = narrowed[node].length
        node.update_arg(1, sizes)
    args, kwargs = map_arg((node.args, node.kwargs), value)
    node.meta["val"] = call_on_fakes(fake_mode(node), node.target, args, kwargs)


def _take_all_rows(picker: Node) -> None:
    if calls(picker, aten.select.int):
        picker.update_arg(2, 0)
    else:
        bypass(picker, operand(picker))
