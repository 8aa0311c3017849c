"""Attention as operators that the delegate runs: softmax(scale * Q K^T + bias) V, on 3-D tensors.

ExecuTorch's own decomposition guards every layer against fully masked rows with portable operators.
Here the bias is finite, so no row is NaN, and such rows are zeroed by a factor built once per mask.
"""

import math
from typing import Any

import torch
from torch.fx import GraphModule, Node

from xnnquant.graph.editing import Builder, editable_calls
from xnnquant.graph.nodes import arguments, aten, is_float32, operand, rank, same_sizes, shape, value

_LOWEST = torch.finfo(torch.float32).min
_Mask = tuple[Node, Node | None]  # the bias, and 1 for each row that may attend to something


def expand_attention(module: GraphModule) -> None:
    masks: dict[object, _Mask] = {}
    for node in editable_calls(module, aten.scaled_dot_product_attention.default):
        given = arguments(node)
        if given["dropout_p"] or not is_float32(node) or not _has_regular_shapes(given):
            continue
        emit, mask = Builder(module, node), None
        if given["attn_mask"] is not None or given["is_causal"]:
            key = given["attn_mask"] or str((shape(given["query"])[-2], shape(given["key"])[-2]))
            mask = masks[key] = masks.get(key) or _build_mask(emit, given)
        emit.keep_float("part of attention")
        emit.replace(_attend(emit, given, mask))


def _has_regular_shapes(given: dict[str, Any]) -> bool:
    query, key, values = (shape(given[name]) for name in ("query", "key", "value"))
    if not (len(query) == len(key) >= 3 and same_sizes(key[:-2], values[:-2])):
        return False
    is_grouped = isinstance(query[-3], int) and isinstance(key[-3], int) and query[-3] % key[-3] == 0
    return same_sizes(query[:-3], key[:-3]) and (is_grouped or same_sizes(query[:-2], key[:-2]))


def _build_mask(emit: Builder, given: dict[str, Any]) -> _Mask:
    mask, alive = given["attn_mask"], None
    if mask is None:
        device = value(given["query"]).device
        rows, columns = (emit(aten.arange.default, emit.sizes(given[n])[-2], device=device) for n in ("query", "key"))
        mask = emit(aten.ge.Tensor, emit(aten.unsqueeze.default, rows, 1), columns)
    else:
        allowed = mask if value(mask).dtype == torch.bool else emit(aten.ne.Scalar, mask, -math.inf)
        alive = emit(aten.to.dtype, emit(aten.any.dim, allowed, -1, True), torch.float32)
    if value(mask).dtype != torch.bool:
        return emit(aten.clamp.default, mask, _LOWEST), alive
    return emit(aten.where.self, mask, emit.scalar(0, mask), emit.scalar(_LOWEST, mask)), alive


def _attend(emit: Builder, given: dict[str, Any], mask: _Mask | None) -> Node:
    *batch, heads, length, width = emit.sizes(given["query"])
    *_, key_heads, keys, value_width = emit.sizes(given["value"])
    # The queries that share a key head are stacked as more rows, so keys and values need no copies.
    sharing = heads // key_heads if isinstance(heads, int) and isinstance(key_heads, int) else 1
    stacks, rows = emit.product([*batch, key_heads]), emit.product([sharing, length])
    scale = _inverse_root(emit, width) if given["scale"] is None else given["scale"]
    query = emit(aten.mul.Tensor, emit.reshape(given["query"], [stacks, rows, width]), scale)
    transposed = emit.reshape(emit(aten.transpose.int, given["key"], -2, -1), [stacks, width, keys])
    scores = emit(aten.bmm.default, query, transposed)
    if mask:
        bias = mask[0]
        if sharing == 1 and same_sizes(shape(bias)[:-2], (1,) * (rank(bias) - 2)):
            scores = emit(aten.add.Tensor, scores, emit.reshape(bias, emit.sizes(bias)[-3:]))
        else:
            scores = emit(aten.add.Tensor, emit.reshape(scores, [*batch, heads, length, keys]), bias)
            scores = emit.reshape(scores, [stacks, rows, keys])
    weights = emit(aten.softmax.int, scores, -1)
    result = emit(aten.bmm.default, weights, emit.reshape(given["value"], [stacks, keys, value_width]))
    result = emit.reshape(result, [*batch, heads, length, value_width])
    return emit(aten.mul.Tensor, result, mask[1]) if mask and mask[1] else result


def _inverse_root(emit: Builder, size: int | Node) -> float | Node:
    """ExecuTorch takes no root of a variable size, but it does of a tensor."""
    if isinstance(size, int):
        return 1 / math.sqrt(size)
    return emit(aten.rsqrt.default, emit(aten.full.default, [1], size, dtype=torch.float32))


def use_batched_matmul(module: GraphModule) -> None:
    """Lowered as it is, a matmul of two activations leaves no-op expands outside the delegate."""
    for node in editable_calls(module, aten.matmul.default):
        left, right = operand(node, 0), operand(node, 1)
        if is_float32(node) and rank(left) >= 3 and same_sizes(shape(left)[:-2], shape(right)[:-2]):
            emit = Builder(module, node)
            (*batch, rows, inner), columns = emit.sizes(left), emit.sizes(right)[-1]
            stacks = emit.product(batch)
            operands = emit.reshape(left, [stacks, rows, inner]), emit.reshape(right, [stacks, inner, columns])
            emit.replace(emit.reshape(emit(aten.bmm.default, *operands), [*batch, rows, columns]))
