"""Keep GELU's tanh form out of a quantized program, since the delegate has it only from ExecuTorch 1.6.

The erf form takes its place, at the same cost, where the result is rounded to 8 bits anyway, and calibration has found
the two forms closer than that rounding. Elsewhere it is written out exactly:

    x / 2 (1 + tanh(u)) = x sigmoid(2 u),  with  2 u = x (a + b x^2),  a = 2 sqrt(2 / pi),  b = 0.044715 a

That is not done between int8 neighbours, where it would take the place of a table, which is far faster.
"""

import math

from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.decisions import decided_nodes, decision_of, mark_as_step, scheme_of
from xnnquant.graph import marks
from xnnquant.graph.editing import Builder, is_annotated
from xnnquant.graph.nodes import arguments, aten, calls, calls_to, is_float32, is_size, operand
from xnnquant.graph.quantized import CHOOSE_PER_TENSOR, CHOOSE_PER_TOKEN, QUANTIZE

_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_ROUNDINGS = (*QUANTIZE.values(), CHOOSE_PER_TOKEN, CHOOSE_PER_TENSOR)
_ON_THE_WAY = (
    aten.mul.Tensor,
    aten.reshape.default,
    aten.view.default,
    aten.permute.default,
    aten.constant_pad_nd.default,
)


def tanh_gelus(module: GraphModule) -> list[Node]:
    found = calls_to(module, aten.gelu.default)
    return [node for node in found if arguments(node)["approximate"] == "tanh" and is_float32(node)]


def replace_tanh_gelus(module: GraphModule) -> None:
    if not any(decision.scheme or decision.is_half for _, decision in decided_nodes(module)):
        return
    for node in tanh_gelus(module):
        if node.meta.get(marks.ERF_IS_AS_GOOD) and _is_rounded_next(node):
            node.kwargs = {}
        elif not scheme_of(node) and not is_annotated(node):
            _spell_out(module, node)


def _is_rounded_next(node: Node) -> bool:
    """By each reader, which may first multiply it with a gate or rearrange it."""
    readers = [user for user in node.users if not is_size(user)]
    return all(calls(each, *_ROUNDINGS) or (calls(each, *_ON_THE_WAY) and _is_rounded_next(each)) for each in readers)


def _spell_out(module: GraphModule, gelu: Node) -> None:
    emit = Builder(module, gelu)
    source = operand(gelu)

    def step(target: object, *operands: Node) -> Node:
        return mark_as_step(emit(target, *operands), gelu)

    squared = step(aten.mul.Tensor, source, source)
    scaled = step(aten.mul.Tensor, squared, emit.scalar(_CUBIC, source))
    factor = step(aten.add.Tensor, scaled, emit.scalar(_LINEAR, source))
    gate = step(aten.sigmoid.default, step(aten.mul.Tensor, source, factor))
    result = emit(aten.mul.Tensor, source, gate)
    if decision_of(gelu):
        result.meta[marks.DECISION] = decision_of(gelu)
    emit.replace(result)
