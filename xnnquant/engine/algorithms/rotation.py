"""Rotate a transformer's residual stream to spread its outliers, as in QuaRot (Ashkboos et al. 2024).

For an orthogonal Q, rms_norm(x Q) = rms_norm(x) Q. So once each norm's factor and shift are folded into the linears
after it, those that write to the stream can give x Q, and those that read it can take that. A layer norm is an RMS norm
of a stream whose mean is zero, and the writers can see to that too.

Embeddings, and an output layer that is tied to them, keep their weights: the stream is turned as it starts and turned
back as it ends. Q is random signs and two small Hartley transforms, so that costs almost no time and no bytes.
"""

import math

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.decisions import scheme_of
from xnnquant.annotation.planning.planner import plan_again
from xnnquant.annotation.planning.rows import layer_name
from xnnquant.config.grids import WeightGrid
from xnnquant.engine.algorithms.structure.channels import add_to_bias
from xnnquant.engine.algorithms.structure.residual_streams import Stream, find_streams
from xnnquant.engine.calibration.gains import Gain
from xnnquant.graph import call_names, history, marks
from xnnquant.graph.closeness import decibels
from xnnquant.graph.constants import evaluate, fold_constants, set_argument
from xnnquant.graph.editing import Builder, bypass
from xnnquant.graph.layers import Layer
from xnnquant.graph.nodes import arguments, aten, calls, operand, rank, tensor_inputs, value

ROTATION = "rotation"
_SAMPLED_ROWS = 128  # that stand for a whole weight; a rule of thumb, which bounds the time


def apply(module: GraphModule, *, is_forced: bool) -> list[Gain]:
    gains: list[Gain] = []
    done: set[Node] = set()
    while True:  # turning one stream changes where the next one starts
        fresh = (each for each in find_streams(module) if each.sums[0] not in done)
        if (stream := next((each for each in fresh if is_forced or _has_coarse_rows(each)), None)) is None:
            break
        done.add(stream.sums[0])
        gains.append(Gain(ROTATION, layer_name(stream.sums[0]), _rotate(module, stream)))
    if gains:
        fold_constants(module)
        plan_again(module)
    return gains


def _has_coarse_rows(stream: Stream) -> bool:
    """With one scale for a row of 4-bit weights, a single outlier leaves the rest a few steps."""
    schemes = [scheme_of(reader.layer.node) for reader in stream.readers]
    coarse = [each for each in schemes if each and each.is_dynamic and each.weights.bits == 4]
    return 2 * sum(not each.weights.group_size for each in coarse) >= len(schemes)


class _Turn:
    """x Q, for rows that are seen as matrices: each side gets a transform that is its own inverse."""

    def __init__(self, width: int) -> None:
        short = max(size for size in range(1, math.isqrt(width) + 1) if width % size == 0)
        self.sides = [short, width // short]
        self.transforms = [_hartley(side) for side in self.sides]
        self.signs = torch.randint(2, [width], generator=torch.Generator().manual_seed(0)).float() * 2 - 1

    def of(self, rows: Tensor) -> Tensor:
        matrices = (rows * self.signs).unflatten(-1, self.sides)
        return ((matrices @ self.transforms[1]).mT @ self.transforms[0]).flatten(-2)

    def emit(self, emit: Builder, source: Node, *, back: bool = False) -> Node:
        def transformed(matrices: Node, side: int) -> Node:
            product = emit(aten.linear.default, matrices, emit.constant(self.transforms[side].clone()))
            product.meta[marks.HELPER] = True
            return product

        *outer, width = emit.sizes(source)
        signs = emit.constant(self.signs.view(*[1] * len(outer), -1).clone())
        first, second = (0, 1) if back else (1, 0)
        source = source if back else emit(aten.mul.Tensor, source, signs)
        matrices = emit.reshape(source, [emit.product(outer), self.sides[second], self.sides[first]])
        matrices = transformed(emit.permute(transformed(matrices, first), [0, 2, 1]), second)
        result = emit.reshape(matrices, [*outer, width])
        return emit(aten.mul.Tensor, result, signs) if back else result


def _hartley(size: int) -> Tensor:
    angles = torch.outer(*[torch.arange(size, dtype=torch.float64)] * 2) * (2 * math.pi / size)
    return ((angles.cos() + angles.sin()) / math.sqrt(size)).float()


def _rotate(module: GraphModule, stream: Stream) -> float:
    """Returns by how many decibels that lowers the error of rounding the readers' weights to 4 bits."""
    turn, errors = _Turn(stream.width), torch.zeros(2)
    for layer, factor, shift in stream.readers:
        weight = evaluate(module, layer.weight)
        if shift.any():
            add_to_bias(module, layer, weight @ shift)
        set_argument(module, layer.node, 1, turned := turn.of(weight * factor))
        errors += torch.stack(
            [(_rounding_error(weight) * factor).square().sum(), _rounding_error(turned).square().sum()]
        )
    for layer in stream.writers:
        _turn_outputs(module, layer, turn, is_centred=stream.is_centred)
    for entry in stream.entries:
        users = [user for user in entry.users if user in stream.sums or (entry, user) in stream.branches]
        emit = _builder(module, min(users))
        centred = emit(aten.sub.Tensor, entry, emit(aten.mean.dim, entry, [-1], True)) if stream.is_centred else entry
        _redirect(users, entry, turn.emit(emit, centred))
    for tensor in dict.fromkeys(tensor for tensor, _ in stream.exits):
        users = [user for source, user in stream.exits if source is tensor]
        _redirect(users, tensor, turn.emit(_builder(module, min(users)), tensor, back=True))
    for node in (node for branch in stream.branches.values() for node in branch.affine):
        _strip_affine(module, node)
    history.withdraw(_between(stream))
    return decibels(*errors)


def _between(stream: Stream) -> set[Node]:
    """The tensors from the writers to the readers, which are now turned."""
    found = {*stream.sums, *(layer.node for layer in stream.writers)}
    pending = [reader.layer.input for reader in stream.readers]
    for node in pending:
        if node not in found and node not in stream.entries and not marks.is_constant(node):
            found.add(node)
            pending += tensor_inputs(node)
    return found


def _rounding_error(weight: Tensor) -> Tensor:
    rows = weight[:: -(-len(weight) // _SAMPLED_ROWS)]
    return WeightGrid(-8, 7).simulate(rows) - rows


def _builder(module: GraphModule, before: Node) -> Builder:
    emit = Builder(module, before)
    emit.keep_float("part of the residual stream's rotation")
    emit.add_for(call_names.ROTATION)
    return emit


def _redirect(users: list[Node], old: Node, new: Node) -> None:
    for user in users:
        user.replace_input_with(old, new)


def _turn_outputs(module: GraphModule, layer: Layer, turn: _Turn, *, is_centred: bool) -> None:
    for position, constant in ((1, layer.weight), (2, layer.bias)):
        if constant is not None:
            rows = evaluate(module, constant).t()
            turned = turn.of(rows - rows.mean(-1, keepdim=True) if is_centred else rows)
            set_argument(module, layer.node, position, turned.t().contiguous())


def _strip_affine(module: GraphModule, node: Node) -> None:
    if calls(node, aten.mul.Tensor, aten.add.Tensor):
        bypass(node, next(each for each in node.all_input_nodes if not marks.is_constant(each)))
        return
    emit, source, eps = Builder(module, node), operand(node), arguments(node)["eps"]
    power = emit(aten.mean.dim, emit(aten.mul.Tensor, source, source), [rank(source) - 1], True)
    floor = emit.scalar(torch.finfo(value(node).dtype).eps if eps is None else eps, power)
    emit.replace(emit(aten.mul.Tensor, source, emit(aten.rsqrt.default, emit(aten.add.Tensor, power, floor))))
