"""The layers of a 3-D network as 2-D operators on the planes of its volumes. See `planes.py` and `conv3d.py`.

A pool or a resize treats each axis alone, so it is one 2-D operator within the planes, and another across them. What
lies between two such layers stays on the planes where it can: a batch norm, an activation, a residual sum, a cat. So
the first two fuse with their conv, and the volume is put together again only for a reader that needs it.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from xnnquant.annotation.rewrites.activations import FUSABLE
from xnnquant.annotation.rewrites.batch_norm import fold_batch_norm_into
from xnnquant.annotation.rewrites.conv3d import Conv3d
from xnnquant.annotation.rewrites.planes import AXES, Planes, axes_within
from xnnquant.annotation.rewrites.pooling import ignores_indices, replace_values
from xnnquant.annotation.rewrites.sizes import compute_sizes_from_inputs
from xnnquant.config.selectors import choice_of
from xnnquant.graph import marks
from xnnquant.graph.editing import Builder, editable_calls, is_editable
from xnnquant.graph.layers import CONV3D, Layer
from xnnquant.graph.nodes import (
    arguments,
    aten,
    calls,
    has_fixed_sizes,
    is_float32,
    is_tensor,
    operand,
    per_dimension,
    rank,
    same_sizes,
    shape,
    sole_user,
    symbolic_count,
    tensor_inputs,
    value,
)

_POOLS = {
    aten.max_pool3d.default: aten.max_pool2d.default,
    aten.max_pool3d_with_indices.default: aten.max_pool2d.default,
    aten.avg_pool3d.default: aten.avg_pool2d.default,
}
_TO_A_SIZE = {
    aten.adaptive_avg_pool3d.default: aten.adaptive_avg_pool2d.default,
    aten._adaptive_avg_pool3d.default: aten.adaptive_avg_pool2d.default,
    aten.adaptive_max_pool3d.default: aten.adaptive_max_pool2d.default,
    aten.upsample_nearest3d.vec: aten.upsample_nearest2d.vec,
    aten._upsample_nearest_exact3d.vec: aten._upsample_nearest_exact2d.vec,
    aten.upsample_trilinear3d.vec: aten.upsample_bilinear2d.vec,
}
# These treat each element alone too, given its channel, but lack PyTorch's tag for that.
_ELEMENTWISE = (
    *(aten.batch_norm.default, aten.prelu.default, aten.dropout.default, aten.relu6.default, aten.hardtanh.default),
    *(aten.hardswish.default, aten.hardsigmoid.default, aten.leaky_relu.default, aten.gelu.default, aten.silu.default),
)
_PER_CHANNEL = (aten.batch_norm.default, aten.prelu.default)

# The 2-D call for two axes of a volume. None stands for an axis that it must leave as it is.
_Step = Callable[[Node, list[int | None]], Node]


def volumes_to_planes(module: GraphModule, *, trainable: bool) -> None:
    for node in editable_calls(module, *_POOLS, *_TO_A_SIZE):
        if rank(operand(node)) == 4 and (is_tensor(node) or ignores_indices(node)):
            _give_a_batch(Builder(module, node), node)
    cutter = _Cutter(module, trainable)
    for node in list(module.graph.nodes):
        if node.op == "call_function" and node.users and is_editable(node) and not marks.is_constant(node):
            cutter.rewrite(node)
    if cutter.known:
        compute_sizes_from_inputs(module)
        module.graph.eliminate_dead_code()


def _give_a_batch(emit: Builder, pool: Node) -> None:
    batched = emit(pool.target, emit(aten.unsqueeze.default, operand(pool), 0), *pool.args[1:], **pool.kwargs)
    values = batched if is_tensor(batched) else emit(operator.getitem, batched, 0)
    _replace_result(emit, emit(aten.squeeze.dim, values, 0))


def _replace_result(emit: Builder, result: Node) -> None:
    if is_tensor(emit.origin):
        emit.replace(result)
    else:  # a pool whose indices nothing reads
        replace_values(emit.origin, result)


def _is_volume(node: object) -> bool:
    return is_float32(node) and rank(node) == 5 and "0" not in map(str, shape(node))


class _Cutter:
    def __init__(self, module: GraphModule, trainable: bool) -> None:
        self.module = module
        self.trainable = trainable
        self.known: dict[Node, dict[int, Planes]] = {}  # for a volume, by axis; the first is the one it came as
        self.results: set[Node] = set()  # the volumes that were put together from planes

    def rewrite(self, node: Node) -> None:
        emit = Builder(self.module, node)
        if calls(node, *CONV3D) and _is_volume(node) and has_fixed_sizes(operand(node, 1)):
            self._convolve(node)
        elif calls(node, *_POOLS) and _is_volume(operand(node)):
            self._pool(emit, node)
        elif calls(node, *_TO_A_SIZE) and _is_volume(operand(node)):
            self._resize(emit, node)
        elif not self.results.isdisjoint(node.all_input_nodes):
            self._follow(emit, node)

    def _axis_of(self, volume: Node) -> int:
        return next(iter(self.known.get(volume, AXES)))

    def _first_choice(self, volume: Node) -> int:
        """QAT may rewrite one call alone, and must then arrive at the same operators."""
        return AXES[0] if self.trainable else self._axis_of(volume)

    def _planes(self, emit: Builder, volume: Node, axis: int) -> Planes:
        known = self.known.setdefault(volume, {})
        if axis not in known:
            is_result = volume in self.results
            known[axis] = known[self._axis_of(volume)].along(emit, axis) if is_result else Planes.of(emit, volume, axis)
        return known[axis]

    def _replace(self, emit: Builder, planes: Planes) -> None:
        volume = planes.volume(emit)
        for step in (volume, operand(volume)):  # for QAT, nothing must be left of a batch norm that is folded
            step.meta.pop(marks.COUNTERPART, None)
        _replace_result(emit, volume)
        self.known[volume] = {planes.axis: planes}
        self.results.add(volume)

    def _convolve(self, node: Node) -> None:
        conv = Conv3d.of(node, self._first_choice(operand(node)))
        is_divided = not self.trainable and (conv.is_faster_as_a_sum or conv.is_faster_in_phases)
        if is_divided:
            fold_batch_norm_into(self.module, Layer(node))
        emit = Builder(self.module, node)
        planes = self._planes(emit, operand(node), conv.axis)
        if not is_divided:
            self._replace(emit, conv.as_one_conv(emit, planes))
        elif conv.is_faster_as_a_sum:
            self._replace(emit, conv.as_a_sum(emit, planes))
        else:
            self._convolve_in_phases(emit, conv, planes)

    def _convolve_in_phases(self, emit: Builder, conv: Conv3d, planes: Planes) -> None:
        phases = conv.in_phases(emit, planes)
        length = shape(emit.origin)[conv.axis]
        activation = sole_user(emit.origin)
        if calls(activation, *FUSABLE) and is_editable(activation) and not choice_of(activation).is_veto:
            emit = Builder(self.module, activation)
            phases = [emit(activation.target, phase, *activation.args[1:], **activation.kwargs) for phase in phases]
        self._replace(emit, planes.interleaved(emit, phases, length))

    def _separate(self, emit: Builder, changed: list[int], step: _Step) -> Planes:
        """Apply an operator that works on each of the `changed` axes alone."""
        volume = operand(emit.origin)
        axis = self._first_choice(volume)
        if not changed:
            return self._planes(emit, volume, axis)
        if axis in changed and len(changed) < len(AXES):
            axis = next(other for other in AXES if other not in changed)
        planes = self._planes(emit, volume, axis)
        planes = planes.holding(step(planes.node, list(axes_within(axis))))
        if axis in changed:
            planes = planes.along(emit, axes_within(axis)[0])
            remaining = [other if other == axis else None for other in axes_within(planes.axis)]
            planes = planes.holding(step(planes.node, remaining))
        return planes

    def _pool(self, emit: Builder, node: Node) -> None:
        if len(node.all_input_nodes) > 1 or not (is_tensor(node) or ignores_indices(node)):
            return
        given = arguments(node)
        given["stride"] = given["stride"] or given["kernel_size"]
        neutral = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1}
        amounts = {name: per_dimension(given[name], 3) for name in neutral if name in given}

        def step(planes: Node, axes: list[int | None]) -> Node:
            own = given | {"self": planes}
            for name, listed in amounts.items():
                own[name] = [neutral[name] if axis is None else listed[axis - 2] for axis in axes]
            if None in axes and given.get("divisor_override"):  # the first step has divided
                own["divisor_override"] = 1
            return emit(_POOLS[node.target], *own.values())

        changed = [axis for axis in AXES if (amounts["kernel_size"][axis - 2], amounts["stride"][axis - 2]) != (1, 1)]
        if given.get("divisor_override"):
            changed = changed or [AXES[-1]]
        emit.leave_module()
        self._replace(emit, self._separate(emit, changed, step))

    def _resize(self, emit: Builder, node: Node) -> None:
        if not (is_tensor(node) or ignores_indices(node)):
            return
        given = arguments(node)
        source = operand(node)
        factors = given.get("scale_factors") or []
        wanted = None if factors else per_dimension(given["output_size"], 3)

        def step(planes: Node, axes: list[int | None]) -> Node:
            rest = dict(list(given.items())[1:])
            if wanted:
                pairs = zip(axes, emit.sizes(planes)[2:], strict=True)
                rest["output_size"] = [size if axis is None else wanted[axis - 2] for axis, size in pairs]
            else:
                rest["scale_factors"] = [1.0 if axis is None else factors[axis - 2] for axis in axes]
            result = emit(_TO_A_SIZE[node.target], planes, *rest.values())
            return result if is_tensor(result) else emit(operator.getitem, result, 0)

        if wanted:
            sizes = map_arg(wanted, value)
            changed = [axis for axis in AXES if str(sizes[axis - 2]) != str(shape(source)[axis])]
        else:
            changed = [axis for axis in AXES if factors[axis - 2] != 1]
        self._replace(emit, self._separate(emit, changed, step))

    def _follow(self, emit: Builder, node: Node) -> None:
        """Keep on the planes an operator that reads a layer's result."""
        if not is_float32(node) or not all(map(is_float32, tensor_inputs(node))):
            return
        axis = self._axis_of(next(source for source in node.all_input_nodes if source in self.results))
        if calls(node, aten.mean.dim):
            self._average(emit, node)
        elif not _is_volume(node):
            return
        elif calls(node, aten.cat.default, aten.slice.Tensor):
            self._join_or_cut(emit, node, axis)
        elif calls(node, aten.pad.default, aten.constant_pad_nd.default):
            self._pad(emit, node, axis)
        elif calls(node, *_ELEMENTWISE) or torch.Tag.pointwise in getattr(node.target, "tags", ()):
            self._elementwise(emit, node, axis)

    def _elementwise(self, emit: Builder, node: Node, axis: int) -> None:
        sources = [operand(node)] if calls(node, *_PER_CHANNEL) else tensor_inputs(node)
        sizes = {source: [1] * (5 - rank(source)) + list(shape(source)) for source in sources}
        outer = shape(node)[0], shape(node)[axis]
        whole = [source for source in sources if same_sizes((sizes[source][0], sizes[source][axis]), outer)]
        # The batch and the axis have become one dimension, so an operand has both of them, or neither.
        is_broadcast = all(source in whole or same_sizes((own[0], own[axis]), (1, 1)) for source, own in sizes.items())
        if not whole or not is_broadcast:
            return
        planes = {}
        for source in filter(rank, sources):
            missing = [1] * (5 - rank(source))
            planes[source] = self._planes(emit, emit.reshape(source, missing + emit.sizes(source)), axis)
        args, kwargs = map_arg((node.args, node.kwargs), lambda each: planes[each].node if each in planes else each)
        like = next(planes[source] for source in whole if source in planes)
        self._replace(emit, like.holding(emit(node.target, *args, **kwargs)))

    def _join_or_cut(self, emit: Builder, node: Node, axis: int) -> None:
        given = arguments(node)
        dim = given["dim"] % 5
        sources = given.get("tensors") or [operand(node)]
        if dim == 0 or not all(map(_is_volume, sources)):
            return
        if dim == axis and not same_sizes(shape(node)[:1], (1,)):
            axis = axes_within(axis)[0]
        parts = [self._planes(emit, source, axis) for source in sources]
        given["dim"] = [axis, 1, *axes_within(axis)].index(dim)
        _, *rest = given.values()
        first = [part.node for part in parts] if "tensors" in given else parts[0].node
        self._replace(emit, parts[0].holding(emit(node.target, first, *rest)))

    def _pad(self, emit: Builder, node: Node, axis: int) -> None:
        given = arguments(node)
        amounts = [*given["pad"], *[0] * 10]
        by_dim = {dim: amounts[8 - 2 * dim : 10 - 2 * dim] for dim in range(5)}
        batch = shape(node)[0]
        if given.get("mode", "constant") != "constant" or by_dim[0] != [0, 0] or symbolic_count([batch, *amounts]):
            return
        planes = self._planes(emit, operand(node), axis)
        by_dim[axis] = [amount * batch for amount in by_dim[axis]]
        moved = [amount for dim in reversed([axis, 1, *axes_within(axis)]) for amount in by_dim[dim]]
        padded = emit(aten.constant_pad_nd.default, planes.node, moved, given["value"] or 0.0)
        self._replace(emit, planes.holding(padded))

    def _average(self, emit: Builder, node: Node) -> None:
        """Over all of space, as a network's head and a squeeze-and-excitation gate do."""
        given = arguments(node)
        if given["dtype"] or sorted(dim % 5 for dim in given["dim"] or ()) != list(AXES):
            return

        def step(planes: Node, _: Any) -> Node:
            return emit(aten.mean.dim, planes, [2, 3], True)

        planes = self._separate(emit, list(AXES), step)
        if given["keepdim"]:
            self._replace(emit, planes)
        else:
            emit.replace(emit.reshape(planes.node, emit.sizes(planes.node)[:2]))
