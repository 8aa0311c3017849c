"""Every way to move data, written with the five operators that the delegate has: reshape, permute, slice, cat, pad."""

import operator
from typing import cast

import torch
from torch.fx import GraphModule, Node

from xnnquant.graph import attributes, marks
from xnnquant.graph.editing import Builder, can_reshape_to, editable_calls, is_editable
from xnnquant.graph.layouts import is_channels_last
from xnnquant.graph.nodes import (
    arguments,
    aten,
    calls,
    has_fixed_sizes,
    is_float32,
    operand,
    rank,
    shape,
    sole_user,
    symbolic_count,
    value,
)

RESHAPES = (
    *(aten.reshape.default, aten.view_as.default, aten.reshape_as.default, aten.view_copy.default),
    *(aten.flatten.using_ints, aten.unflatten.int, aten.ravel.default, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.squeeze_copy.dim, aten.unsqueeze_copy.default),
)
PERMUTES = (
    *(aten.permute.default, aten.permute_copy.default, aten.transpose.int, aten.t.default, aten.mT.default),
    *(aten.swapaxes.default, aten.swapdims.default, aten.numpy_T.default, aten.adjoint.default, aten.mH.default),
    *(aten.movedim.int, aten.movedim.intlist, aten.moveaxis.int, aten.moveaxis.intlist),
)
_SPLITS = (
    *(aten.split.Tensor, aten.split.sizes, aten.split_with_sizes.default, aten.chunk.default, aten.unbind.int),
    *(aten.tensor_split.sections, aten.unsafe_split.Tensor, aten.unsafe_chunk.default),
)
_CATS = (aten.cat.default, aten.concat.default, aten.concatenate.default, aten.stack.default)
_STACKS = (aten.hstack.default, aten.vstack.default)
_SLICES = (aten.select.int, aten.narrow.default, aten.slice_copy.Tensor)


def unify_movement(module: GraphModule) -> None:
    is_plain = module.meta.get(marks.USER_LOWERS) or module.meta.get(marks.FEWER_REWRITES)
    module.meta[marks.VARIABLE_SLICES] = not is_plain and not attributes.state_nodes(module)
    for targets, step in (
        ([operator.getitem], _piece_to_slice),
        (_SLICES, _to_slice),
        ((*_CATS, *_STACKS), _to_cat),
        ([aten.pad.default], _to_constant_pad),
        (PERMUTES, _to_permute),
        (RESHAPES, _to_reshape),
    ):
        for node in editable_calls(module, *targets):
            if is_float32(node) and not marks.is_constant(node) and not _is_only_work(node):
                step(Builder(module, node), node)
    module.graph.eliminate_dead_code()


def copy_permutes(module: GraphModule) -> None:
    """Make each permute a copy, as lowering will. This comes last, since the other passes look for the view.

    A reshape of a permuted view lowers to two operators, which would run in float. And with the model's own
    `contiguous` removed, a view can be channels-last, which some decompositions keep and some kernels lack.
    """
    for node in editable_calls(module, aten.permute.default):
        if not marks.is_constant(node) and not _is_read_by_strides(node):
            node.target = aten.permute_copy.default
    if not module.meta.get(marks.VARIABLE_SLICES):
        return
    # Lowering would write out the variable size in a reshape of such a view, and the delegate then refuses it.
    for node in editable_calls(module, aten.slice.Tensor):
        if is_float32(node) and not has_fixed_sizes(node) and not _is_read_by_strides(node):
            node.target = aten.slice_copy.Tensor


def split_under_a_fixed_batch(module: GraphModule) -> None:
    """ExecuTorch's check of a split fixes a variable first size for good. So a split that is left gets an axis of 1."""
    for split in editable_calls(module, *_SPLITS):
        if not any(symbolic_count(piece.shape[:1]) for piece in value(split)):
            continue
        emit = Builder(module, split)
        given = arguments(split)
        given["dim"] = given["dim"] % rank(operand(split)) + 1
        given["self"] = emit(aten.unsqueeze.default, given["self"], 0)
        lifted = emit(split.target, *given.values())
        for piece in list(split.users):
            emit = Builder(module, piece)
            emit.replace(emit(aten.squeeze.dim, emit(operator.getitem, lifted, piece.args[1]), 0))
        module.graph.erase_node(split)


def _is_read_by_strides(node: Node) -> bool:
    return any(calls(user, aten.as_strided.default) for user in node.users)


def can_slice(source: Node, dim: int) -> bool:
    """Whether the delegate slices this tensor along `dim`. For variable sizes, see `runtime/variable_slices.py`."""
    if has_fixed_sizes(source):
        return True
    module = source.graph.owning_module
    is_allowed = module is not None and module.meta.get(marks.VARIABLE_SLICES, False)
    return is_allowed and isinstance(shape(source)[dim], int) and "0" not in map(str, shape(source))


def _is_only_work(node: Node) -> bool:
    """Simplifying this could leave an input returned as it is, which a delegate cannot do."""
    return (
        any(user.op == "output" for user in node.users)
        and all(source.op == "placeholder" for source in node.all_input_nodes)
        and node.target not in (*_CATS, *_STACKS)
    )


def _piece_to_slice(emit: Builder, node: Node) -> None:
    split = operand(node)
    if not calls(split, *_SPLITS) or "0" in map(str, shape(node)):
        return
    dim, index = arguments(split)["dim"], cast(int, node.args[1])
    pieces = split.meta["val"]
    lengths = [1 if split.target == aten.unbind.int else piece.shape[dim] for piece in pieces]
    # ExecuTorch's check of a split takes the length of its first piece, which fixes a variable batch for good.
    saves_the_batch = symbolic_count(shape(node)[:1]) and not emit.module.meta.get(marks.FEWER_REWRITES)
    if (can_slice(operand(split), dim) or saves_the_batch) and not symbolic_count(lengths):
        _replace_by_slice(emit, operand(split), dim, sum(lengths[:index]), lengths[index])


def _replace_by_slice(emit: Builder, source: Node, dim: int, start: int, length: int) -> None:
    sizes = shape(emit.origin)
    if len(sizes) == rank(source):
        emit.replace(emit.slice(source, dim, start, length))
    elif can_reshape_to(sizes):
        emit.replace(emit.reshape(emit.slice(source, dim, start, length), sizes))


def _to_slice(emit: Builder, node: Node) -> None:
    given, source = arguments(node), operand(node)
    if node.target == aten.slice_copy.Tensor:
        emit.replace(emit(aten.slice.Tensor, *given.values()))
        return
    dim, start = given["dim"], given.get("index", given.get("start"))
    length = given.get("length", 1)
    if can_slice(source, dim) and isinstance(start, int) and isinstance(length, int) and length and rank(node):
        _replace_by_slice(emit, source, dim, start % shape(source)[dim], length)


def _to_cat(emit: Builder, node: Node) -> None:
    given = arguments(node)
    parts = list(given["tensors"])
    if node.target in _STACKS and any(rank(part) < 2 for part in parts):
        return
    dim = given.get("dim", int(node.target == aten.hstack.default)) % rank(node)
    if node.target == aten.stack.default:
        parts = [emit(aten.unsqueeze.default, part, dim) for part in parts]
    parts = [part for part in parts if "0" not in map(str, shape(part))] or parts
    is_single = len(parts) == 1 and is_float32(parts[0]) and parts[0].op == "call_function"
    emit.replace(parts[0] if is_single else emit(aten.cat.default, parts, dim))


def _to_constant_pad(emit: Builder, node: Node) -> None:
    given = arguments(node)
    if given["mode"] == "constant":
        emit.replace(emit(aten.constant_pad_nd.default, given["self"], given["pad"], given["value"] or 0.0))


def _merges_with(source: Node, target: object) -> bool:
    """Two that cancel would let a channels-last tensor through, to kernels that may lack that layout."""
    is_private = calls(source, target) and sole_user(source) is not None and is_editable(source)
    return is_private and not is_channels_last(value(operand(source)))


def permutation(node: Node) -> list[int]:
    """The order of dimensions that any of `PERMUTES` gives."""
    # Each dimension of the probe has a size of its own, so the result's sizes spell the order.
    probe = torch.empty(list(range(2, rank(node) + 2)), device="meta")
    return [size - 2 for size in node.target(probe, *node.args[1:], **node.kwargs).shape]  # type: ignore[operator]


def _to_permute(emit: Builder, node: Node) -> None:
    source, order = operand(node), permutation(node)
    if _merges_with(source, aten.permute.default) and operand(source).op == "call_function":
        source, order = operand(source), [permutation(source)[dim] for dim in order]
    moved = [dim for dim in order if str(shape(source)[dim]) != "1"]
    if moved == sorted(moved) and can_reshape_to(shape(node)):
        emit.replace(emit.reshape(source, shape(node)))
    else:
        emit.replace(emit.permute(source, order))


def _to_reshape(emit: Builder, node: Node) -> None:
    source = operand(node)
    if _merges_with(source, aten.reshape.default) and operand(source).op == "call_function":
        source = operand(source)
    if can_reshape_to(shape(node)):
        emit.replace(emit.reshape(source, shape(node)))
