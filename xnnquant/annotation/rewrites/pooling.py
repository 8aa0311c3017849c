"""Pooling and means in the forms that the delegate runs.

It averages in int8 only over the whole of a 4-D tensor's last two dimensions. A small windowed average is
a depthwise conv with equal taps, which is int8 too.
"""

import math
import operator

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from xnnquant.annotation.rewrites.activations import FUSABLE, static_layer_behind
from xnnquant.annotation.rewrites.formulas import adaptive_windows
from xnnquant.config.selectors import choice_of
from xnnquant.graph import marks
from xnnquant.graph.editing import Builder, bypass, can_reshape_to, editable_calls
from xnnquant.graph.nodes import arguments, aten, calls, is_float32, operand, per_dimension, rank, shape, symbolic_count

_AS_2D = {
    aten.max_pool1d.default: aten.max_pool2d.default,
    aten.avg_pool1d.default: aten.avg_pool2d.default,
    aten.adaptive_avg_pool1d.default: aten.adaptive_avg_pool2d.default,
}
# A larger depthwise kernel is slower than the float pool, which is itself slow where it pads.
_MOST_TAPS, _MOST_PADDED_TAPS = 16, 25
_ADAPTIVE = (aten.adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d.default, aten.adaptive_max_pool2d.default)


def unify_pooling(module: GraphModule) -> None:
    steps = (
        (_AS_2D, 3, _lift_to_2d),
        (_ADAPTIVE, 4, _fix_window),
        ([aten.adaptive_max_pool2d.default], 4, _lay_out_windows),
        ([aten.max_pool2d_with_indices.default], 4, _drop_indices),
        ([aten.avg_pool2d.default], 4, _expand_average),
        ([aten.mean.dim], None, _reshape_mean),
    )
    for targets, wanted_rank, step in steps:
        for node in editable_calls(module, *targets):
            source = operand(node)
            if is_float32(source) and wanted_rank in (None, rank(source)) and not marks.is_constant(node):
                step(Builder(module, node), node, source)


def _lift_to_2d(emit: Builder, node: Node, source: Node) -> None:
    if not can_reshape_to(shape(source)):
        return
    given = arguments(node)
    rest = [
        [*per_dimension(item, 1), int(name != "padding")] if isinstance(item, list | tuple) and item else item
        for name, item in list(given.items())[1:]
    ]
    pooled = emit(_AS_2D[node.target], emit.reshape(source, [*shape(source), 1]), *rest)
    emit.replace(emit.reshape(pooled, shape(node)))


def replace_values(node: Node, values: Node) -> None:
    for user in list(node.users):
        bypass(user, values)
    node.graph.erase_node(node)


def ignores_indices(node: Node) -> bool:
    return all(calls(user, operator.getitem) and user.args[1] == 0 for user in node.users)


def _fix_window(emit: Builder, node: Node, source: Node) -> None:
    sizes, wanted = shape(source)[2:], per_dimension(node.args[1], 2)
    is_max = node.target == aten.adaptive_max_pool2d.default
    emit.leave_module()
    if wanted == [1, 1] and not is_max:
        emit.replace(emit(aten.mean.dim, source, [2, 3], True))
    elif not symbolic_count([*sizes, *wanted]) and all(size % n == 0 for size, n in zip(sizes, wanted, strict=True)):
        window = [size // count for size, count in zip(sizes, wanted, strict=True)]
        if not is_max:
            emit.replace(emit(aten.avg_pool2d.default, source, window, window))
        elif ignores_indices(node) and window != [1, 1]:
            replace_values(node, emit(aten.max_pool2d.default, source, window, window))


def _drop_indices(emit: Builder, node: Node, source: Node) -> None:
    if ignores_indices(node):
        replace_values(node, emit(aten.max_pool2d.default, *arguments(node).values()))


def _lay_out_windows(emit: Builder, node: Node, source: Node) -> None:
    """The runtime has no adaptive max pool. Its uneven windows are put side by side, each filled with its last line."""
    sizes = shape(source)[2:]
    wanted = per_dimension(node.args[1], 2)
    if symbolic_count([*sizes, *wanted]) or not ignores_indices(node) or emit.module.meta.get(marks.FEWER_REWRITES):
        return
    window = []
    for dim, size, count in zip((2, 3), sizes, wanted, strict=True):
        places = adaptive_windows(size, count)
        longest = int((places[:, -1] - places[:, 0]).max()) + 1
        window.append(longest)
        lines = places[:, :longest].flatten()
        if not lines.equal(torch.arange(size)):
            source = emit(aten.index_select.default, source, dim, emit.constant(lines))
    emit.leave_module()
    replace_values(node, source if window == [1, 1] else emit(aten.max_pool2d.default, source, window, window))


def _expand_average(emit: Builder, node: Node, source: Node) -> None:
    given, channels, sizes = arguments(node), shape(source)[1], shape(source)[2:]
    window, padding = per_dimension(given["kernel_size"], 2), per_dimension(given["padding"], 2)
    stride = per_dimension(given["stride"] or window, 2)
    if symbolic_count([channels, *window, *stride]) or (given["ceil_mode"] and symbolic_count(sizes)):
        return
    overhang = [0, 0]
    if given["ceil_mode"]:
        spans = zip(shape(node)[2:], stride, window, sizes, padding, strict=True)
        overhang = [max(0, (out - 1) * step + extent - size - 2 * pad) for out, step, extent, size, pad in spans]
    is_uncounted = any(padding) and not given["count_include_pad"]
    is_uniform = not any(overhang) and not is_uncounted
    most_taps = _MOST_PADDED_TAPS if any(padding) else emit.module.meta.get(marks.POOL_TAPS, _MOST_TAPS)
    taps = 1 / (given["divisor_override"] or math.prod(window))
    if window == stride == [1, 1] and taps == 1:
        emit.replace(emit(aten.alias.default, source) if source.op == "placeholder" else source)
    elif is_uniform and choice_of(node).asks_for_static and math.prod(window) <= most_taps:
        weight = emit.constant(torch.full([channels, 1, *window], taps))
        conv = emit(aten.conv2d.default, source, weight, None, stride, padding, [1, 1], channels)
        conv.meta[marks.HELPER] = True
        emit.replace(conv)
    elif given["divisor_override"] is None and not any(overhang) and (is_uncounted or not any(padding)):
        emit.replace(emit(aten.avg_pool2d.default, source, window, stride, padding, False, False))
    elif not symbolic_count(sizes):
        # Pad by hand, then correct the windows whose divisor is not their whole area.
        amounts = [padding[1], padding[1] + overhang[1], padding[0], padding[0] + overhang[0]]
        ones = torch.ones(1, 1, *sizes)
        wanted = aten.avg_pool2d.default(ones, *list(given.values())[1:])
        correction = wanted / F.avg_pool2d(F.pad(ones, amounts), window, stride)
        emit.keep_float("part of an average pool, which the delegate runs in float")
        padded = emit(aten.constant_pad_nd.default, source, amounts) if any(amounts) else source
        pooled = emit(aten.avg_pool2d.default, padded, window, stride)
        emit.replace(emit(aten.mul.Tensor, pooled, emit.constant(correction)))


def _reshape_mean(emit: Builder, node: Node, source: Node) -> None:
    given, sizes = arguments(node), shape(source)
    if given["dtype"] or not given["dim"] or not sizes:
        return
    reduced = sorted(dim % len(sizes) for dim in given["dim"])
    if (len(sizes), reduced) == (4, [2, 3]):
        if not given["keepdim"] and can_reshape_to(shape(node)):
            emit.replace(emit.reshape(emit(aten.mean.dim, source, [2, 3], True), shape(node)))
        return
    # Other means pay for the reshaping only when their input is int8 already.
    follows_layer = static_layer_behind(operand(source) if calls(source, *FUSABLE) else source)
    if follows_layer and choice_of(node).asks_for_static and can_reshape_to(sizes) and not symbolic_count(shape(node)):
        kept = [dim for dim in range(len(sizes)) if dim not in reduced]
        grid = [1, math.prod(sizes[dim] for dim in kept), math.prod(sizes[dim] for dim in reduced), 1]
        pooled = emit(aten.mean.dim, emit.reshape(emit.permute(source, kept + reduced), grid), [2, 3], True)
        emit.replace(emit.reshape(pooled, shape(node)))
