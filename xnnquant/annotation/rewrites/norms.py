"""Norms as arithmetic in the delegate, where that takes fewer instructions than their portable kernels.

    norm(x) = d / sqrt(mean(d d) + eps) * weight + bias,        d = x - mean(x)

The delegate has no mean over the last axis. But mean(x) = x u, for a column u of equal entries. A group's mean is the
mean of its channels' means, so a feature map can stay channels-last.

All of it is float32, since a square overflows float16. It comes after accuracy recovery, which looks for the norms as
they were written.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from xnnquant.annotation.rewrites.linear_maps import apply_matrix
from xnnquant.graph import marks
from xnnquant.graph.constants import evaluate, is_constant_number, set_argument
from xnnquant.graph.editing import Builder, bypass, editable_calls
from xnnquant.graph.layouts import maybe_nhwc
from xnnquant.graph.marks import runs_half
from xnnquant.graph.nodes import (
    arguments,
    aten,
    calls,
    example_shape,
    has_fixed_sizes,
    is_float32,
    operand,
    rank,
    shape,
    sole_user,
    squared,
    symbolic_count,
    value,
)

_ROW_NORMS = (aten.layer_norm.default, aten.rms_norm.default)
_GROUP_NORMS = (aten.group_norm.default, aten.instance_norm.default)
_VARIANCES = (aten.var.correction, aten.var.dim)
_DEVIATIONS = (aten.std.correction, aten.std.dim)
VECTORIZED_WIDTH = 256  # from here on, ExecuTorch's layer norm is faster than any form in the delegate
# An operator costs Arm about 2,000 instructions a call, and 30 for each run of elements. Below these, nothing is won.
_FEWEST_ELEMENTS = 4096
_FEWEST_IN_GROUPS = 4096
_SHORTEST_RUN = 32


def keep_norms_in_the_delegate(module: GraphModule) -> None:
    for node in editable_calls(module, *_VARIANCES, *_DEVIATIONS):
        _spell_out_variance(Builder(module, node), node)
    feature_maps = maybe_nhwc(module)
    for node in filter(_is_spelled_out, editable_calls(module, *_ROW_NORMS, *_GROUP_NORMS, aten.mean.dim)):
        emit = Builder(module, node)
        if node.target in _GROUP_NORMS:
            emit.replace(_group_norm(emit, node))
            continue
        source = operand(node)
        if node.target == aten.mean.dim:
            emit.replace(_mean_of_a_norm(emit, node))
            continue
        others = emit.sizes(source)[: -len(arguments(node)["normalized_shape"])]
        if source in feature_maps or len(others) < rank(source) - 1:  # a reshape also ends the channels-last layout
            source = emit.reshape(source, [emit.product(others), _row_width(node)])
        emit.replace(emit.reshape(_row_norm(emit, node, source), emit.sizes(operand(node))))
    module.graph.eliminate_dead_code()


def _is_spelled_out(node: Node) -> bool:
    """Whether this is a norm, or the mean of one that a model spells out itself, that goes into the delegate."""
    if not calls(node, *_ROW_NORMS, *_GROUP_NORMS, aten.mean.dim) or marks.is_constant(node):
        return False
    source, given = operand(node), arguments(node)
    if not is_float32(node) or not is_float32(source) or rank(source) < 2 or "0" in map(str, shape(source)):
        return False
    if not all(given.get(name) is None or marks.is_constant(given[name]) for name in ("weight", "bias")):
        return False
    if node.target in _GROUP_NORMS:
        return _suits_groups(node)
    if node.target == aten.mean.dim and not _is_mean_of_rows(node):
        return False
    width = _row_width(node)
    if not isinstance(width, int):
        return False
    is_rms = node.target == aten.rms_norm.default or (node.target == aten.mean.dim and squared(source))
    if is_rms and not has_fixed_sizes(source):  # as in a model that generates, where each further delegate is dear
        return True
    if node.target == aten.layer_norm.default and width >= VECTORIZED_WIDTH:
        return False
    elements = math.prod(example_shape(source))
    # A mean's weight is as large as a row, so there must be several.
    return _SHORTEST_RUN <= width < elements and elements >= _FEWEST_ELEMENTS


def _is_mean_of_rows(mean: Node) -> bool:
    given = arguments(mean)
    is_int8 = getattr(mean.meta.get(marks.DECISION), "scheme", None)
    axes = [dim % rank(operand(mean)) for dim in given["dim"] or ()]
    return not is_int8 and given["keepdim"] and axes == [rank(mean) - 1]


def _row_width(node: Node) -> Any:
    axes = 1 if node.target == aten.mean.dim else len(arguments(node)["normalized_shape"])
    return math.prod(shape(operand(node))[-axes:])


def _suits_groups(node: Node) -> bool:
    given, sizes = arguments(node), example_shape(operand(node))
    uses_stored_statistics = given.get("running_mean") is not None
    if uses_stored_statistics or len(sizes) < 3 or symbolic_count([shape(node)[1], given.get("num_groups", 1)]):
        return False
    run = sizes[1] if len(sizes) == 4 else math.prod(sizes[2:])
    return math.prod(sizes) >= _FEWEST_IN_GROUPS and run >= _SHORTEST_RUN and not has_free_unbacked_symbols(value(node))


def _spell_out_variance(emit: Builder, node: Node) -> None:
    """As in a norm that a model computes by hand."""
    given, source = arguments(node), operand(node)
    if not is_float32(source) or marks.is_constant(node) or not given["dim"] or not given["keepdim"]:
        return
    if math.prod(example_shape(source)) < _FEWEST_ELEMENTS:
        return
    count = math.prod(shape(source)[dim] for dim in given["dim"])
    correction = given.get("correction", given.get("unbiased"))
    correction = 1 if correction is None else correction
    if correction and (not isinstance(count, int) or count <= correction):
        return
    centred = emit(aten.sub.Tensor, source, emit(aten.mean.dim, source, given["dim"], True))
    variance = emit(aten.mean.dim, emit(aten.pow.Tensor_Scalar, centred, 2), given["dim"], True)
    if correction:
        variance = emit(aten.mul.Tensor, variance, emit.scalar(count / (count - correction), variance))
    emit.replace(emit(aten.sqrt.default, variance) if node.target in _DEVIATIONS else variance)


def _row_means(emit: Builder, source: Node, eps: float | None = None) -> Node:
    """As the bias of the product, `eps` takes no operator."""
    width = shape(source)[-1]
    means = apply_matrix(emit, source, torch.full([1, width], 1 / width, dtype=torch.float64), -1, "a mean")
    if eps is not None:
        set_argument(emit.module, means, 2, torch.tensor([eps]))
    return means


def _mean_of_a_norm(emit: Builder, mean: Node) -> Node:
    """It takes the place of the sum too, where the model adds one constant number to it."""
    total = sole_user(mean)
    if not calls(total, aten.add.Tensor) or total.kwargs or runs_half(mean):  # float16 may lose that number
        return _row_means(emit, operand(mean))
    eps = total.args[1]
    if not is_constant_number(eps) or rank(total) > rank(mean):
        return _row_means(emit, operand(mean))
    bypass(total, mean)
    return _row_means(emit, operand(mean), float(evaluate(emit.module, eps)))


def _stored(emit: Builder, name: str, neutral: float) -> Tensor | None:
    """The norm's weight or bias, unless it changes nothing."""
    node = arguments(emit.origin).get(name)
    if node is None:
        return None
    tensor = evaluate(emit.module, node)
    return None if (tensor == neutral).all() else tensor.clone()


def _row_norm(emit: Builder, node: Node, rows: Node) -> Node:
    eps = arguments(node)["eps"]
    if node.target == aten.layer_norm.default:
        rows = emit(aten.sub.Tensor, rows, _row_means(emit, rows))
    squares = emit(aten.pow.Tensor_Scalar, rows, 2)
    variance = _row_means(emit, squares, torch.finfo(torch.float32).eps if eps is None else eps)
    factor = emit(aten.rsqrt.default, variance)
    result = emit(aten.mul.Tensor, rows, factor)
    for target, tensor in ((aten.mul.Tensor, _stored(emit, "weight", 1)), (aten.add.Tensor, _stored(emit, "bias", 0))):
        if tensor is not None:
            result = emit(target, result, emit.constant(tensor.reshape([1] * (rank(rows) - 1) + [-1])))
    return result


def _group_norm(emit: Builder, node: Node) -> Node:
    given, source = arguments(node), operand(node)
    batch, _, *sides = emit.sizes(source)
    channels = shape(source)[1]
    if len(sides) > 2:
        source = emit.reshape(source, [batch, channels, emit.product(sides)])
    groups = given.get("num_groups", channels)
    by_channel = [batch, channels] + [1] * (rank(source) - 2)
    ones = torch.ones(1, groups, channels // groups)

    def for_each_channel(by_group: Node, factors: Tensor | None) -> Node:
        if factors is not None or groups < channels:
            spread = ones if factors is None else factors.reshape(ones.shape)
            by_group = emit(aten.mul.Tensor, by_group, emit.constant(spread.clone()))
        return emit.reshape(by_group, by_channel)

    centred = emit(aten.sub.Tensor, source, for_each_channel(_group_means(emit, source, groups), None))
    variance = _group_means(emit, emit(aten.pow.Tensor_Scalar, centred, 2), groups)
    variance = emit(aten.add.Tensor, variance, emit.scalar(given["eps"], variance))
    factor = for_each_channel(emit(aten.rsqrt.default, variance), _stored(emit, "weight", 1))
    result = emit(aten.mul.Tensor, centred, factor)
    bias = _stored(emit, "bias", 0)
    if bias is not None:
        result = emit(aten.add.Tensor, result, emit.constant(bias.reshape([1, -1] + [1] * (rank(source) - 2))))
    return emit.reshape(result, emit.sizes(operand(node)))


def _group_means(emit: Builder, source: Node, groups: int) -> Node:
    """As [batch, groups, 1]."""
    batch, _, length, *_ = emit.sizes(source)
    channels = shape(source)[1]
    if rank(source) == 4:
        means = emit(aten.mean.dim, source, [2, 3], True)
    else:  # the portable sum is vectorized, takes any length, and needs no transposes
        sums = emit(aten.sum.dim_IntList, source, [2], True)
        if isinstance(length, int):
            count = emit.scalar(length, sums)
        else:
            count = emit(aten.full.default, [1], length, dtype=torch.float32)
        means = emit(aten.div.Tensor, sums, count)
    means = emit.reshape(means, [batch, groups, channels // groups])
    return means if groups == channels else _row_means(emit, means)
