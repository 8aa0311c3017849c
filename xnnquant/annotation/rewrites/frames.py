"""Take a camera's uint8 frame, [height, width, channels], to the first conv without moving its pixels.

Any casts and per-channel arithmetic on the way are a * float(x) + b, which runs along whole rows. The frame already has
the layout that the delegate's convs want, and yet would be transposed to channels first and back.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.rewrites.movement import PERMUTES, RESHAPES
from xnnquant.annotation.rewrites.no_ops import CASTS
from xnnquant.config.selectors import choice_of
from xnnquant.graph import marks
from xnnquant.graph.editing import Builder, is_editable
from xnnquant.graph.layers import CONV2D
from xnnquant.graph.nodes import aten, calls, has_fixed_sizes, is_float32, is_tensor, rank, shape, value
from xnnquant.graph.torch_private import GUARDS

_SCALINGS = (aten.mul.Tensor, aten.div.Tensor)
_SHIFTS = (aten.add.Tensor, aten.sub.Tensor)
_COPIES = (*CASTS, aten.clone.default, aten.contiguous.default)
_CHANNELS = range(2, 5)


@dataclass(frozen=True)
class _Path:
    frame: Node
    arithmetic: list[Node]
    end: Node  # [batch, channels, height, width]


def read_frames_in_place(module: GraphModule) -> None:
    for frame in module.graph.find_nodes(op="placeholder"):
        if _is_frame(frame) and (path := _path_to_conv(frame)):
            _rewrite(Builder(module, path.end), path)


def _is_frame(node: Node) -> bool:
    is_bytes = is_tensor(node) and value(node).dtype == torch.uint8 and has_fixed_sizes(node)
    return is_bytes and rank(node) in (3, 4) and shape(node)[-1] in _CHANNELS and value(node).is_contiguous()


def _path_to_conv(frame: Node) -> _Path | None:
    probe = torch.empty(shape(frame), device="meta")  # its strides say where each of the frame's dimensions has gone
    end, arithmetic = frame, []
    while (step := _only_reader(end)) and is_tensor(step) and is_editable(step):
        if calls(step, *PERMUTES):
            probe = step.target(probe, *step.args[1:], **step.kwargs)  # type: ignore[operator]
        elif calls(step, *RESHAPES) and [size for size in shape(step) if size != 1] == list(probe.squeeze().shape):
            probe = probe.view(shape(step))
        elif _is_per_channel(step, end, probe):
            arithmetic.append(step)
        elif not (calls(step, *_COPIES) and value(step).dtype in (torch.float32, value(end).dtype)):
            break
        end = step
    is_picture = is_float32(end) and rank(end) == 4 and probe.permute(0, 2, 3, 1).is_contiguous()
    readers = [user for user in end.users if calls(user, *CONV2D, aten.pad.default, aten.constant_pad_nd.default)]
    is_wanted = any(map(_is_for_the_delegate, readers))
    return _Path(frame, arithmetic, end) if is_picture and is_wanted and shape(end)[1] == shape(frame)[-1] else None


def _is_for_the_delegate(reader: Node) -> bool:
    choice = choice_of(reader)
    is_half = choice.is_half and not reader.graph.owning_module.meta.get(marks.FEWER_REWRITES)  # type: ignore[union-attr]
    return choice.scheme is not None or is_half


def _only_reader(node: Node) -> Node | None:
    readers = [user for user in node.users if user.target != GUARDS]
    return readers[0] if len(readers) == 1 else None


def _is_per_channel(step: Node, source: Node, probe: Tensor) -> bool:
    if not calls(step, *_SCALINGS, *_SHIFTS) or step.kwargs or not is_float32(step) or shape(step) != shape(source):
        return False
    other = _other_operand(step, source)
    if not isinstance(other, Node):
        return other is not None
    varies_along = [dim for dim in range(-rank(other), 0) if shape(other)[dim] != 1]
    return marks.is_constant(other) and all(probe.stride(dim) == 1 for dim in varies_along)


def _other_operand(step: Node, source: Node) -> object:
    left, right = step.args
    return right if left is source else left if step.target in (aten.mul.Tensor, aten.add.Tensor) else None


def _rewrite(emit: Builder, path: _Path) -> None:
    batch, channels, height, width = shape(path.end)
    emit.keep_float("part of a frame's normalization")
    scale, shift = (emit.constant(torch.full([channels], number)) for number in (1.0, 0.0))
    for step in path.arithmetic:
        other = _other_operand(step, next(each for each in step.all_input_nodes if not marks.is_constant(each)))
        other = emit(aten.flatten.using_ints, other) if isinstance(other, Node) else other
        scale = emit(step.target, scale, other) if step.target in _SCALINGS else scale
        shift = emit(step.target, shift, other)
    rows = emit(aten.to.dtype, emit.reshape(path.frame, [batch * height, width * channels]), torch.float32)
    rows = emit(aten.mul.Tensor, rows, emit(aten.repeat.default, scale, [width]))
    rows = emit(aten.add.Tensor, rows, emit(aten.repeat.default, shift, [width]))
    if batch > 1:
        emit.replace(emit.permute(emit.reshape(rows, [batch, height, width, channels]), [0, 3, 1, 2]))
        return
    # With one channel, both layouts are the same bytes. A PReLU of slope one changes nothing, but the delegate runs it
    # channels last, and then keeps that layout, in which the permute is a plain copy.
    planes = emit(aten.prelu.default, emit.reshape(rows, [height, 1, width, channels]), emit.constant(torch.ones(1)))
    emit.replace(emit.permute(planes, [1, 3, 0, 2]))
