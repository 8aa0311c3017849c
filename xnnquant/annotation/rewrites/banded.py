"""A resize's matrix where a NaN or an infinity can reach it, as a sum of the lines that each result reads.

In a product, the matrix's zeros would spread such a value along its whole line. After int8 there is none, and the
product stays. Where the number of lines varies from call to call, it gets zeros for those values, and a second product
shows which results are to be NaN.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.rewrites import non_finite
from xnnquant.annotation.rewrites.linear_maps import weighted_rows
from xnnquant.graph import marks
from xnnquant.graph.constants import evaluate
from xnnquant.graph.editing import Builder, computed_calls
from xnnquant.graph.inlining import emit_formula
from xnnquant.graph.nodes import arguments, aten, operand


def keep_holes_in_place(module: GraphModule) -> None:
    products = [node for node in computed_calls(module, aten.linear.default, aten.bmm.default) if _is_at_risk(node)]
    for node in products:
        emit = Builder(module, node)
        if node.target == aten.linear.default:
            emit.replace(_by_fixed_taps(emit, node))
        elif node.meta[marks.TAPS]:
            emit.replace(emit_formula(emit, _by_computed_taps, [*node.args, node.meta[marks.TAPS]]))
        else:
            emit.replace(emit_formula(emit, _around_holes, node.args))


def _is_at_risk(node: Node) -> bool:
    return marks.TAPS in node.meta and bool(non_finite.origins(operand(node)))


def _by_fixed_taps(emit: Builder, node: Node) -> Node:
    lines, weight, bias = arguments(node).values()
    matrix = evaluate(emit.module, weight)
    places, weights = _taps(matrix, max(int(matrix.count_nonzero(1).max()), 1))
    result = emit_formula(emit, _by_taps, [lines, emit.constant(places), emit.constant(weights)])
    return result if bias is None else emit(aten.add.Tensor, result, bias)


def _taps(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The places and weights of each row's entries. A row with fewer reads the place past the end instead."""
    places = matrix.abs().topk(count).indices
    weights = matrix.gather(1, places)
    return places + (matrix.shape[1] - places) * (weights == 0), weights


def _by_taps(lines: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    *others, length = lines.shape
    rows = F.pad(lines.reshape(math.prod(others), length).permute(1, 0), (0, 0, 0, 1))
    outputs, count = places.shape
    sums = weighted_rows(rows, places, weights.reshape(outputs, 1, count))
    return sums.reshape(outputs, rows.shape[1]).permute(1, 0).reshape(*others, outputs)


def _by_computed_taps(lines: Tensor, columns: Tensor, count: int) -> Tensor:
    return _by_taps(lines, *_taps(columns.squeeze(0).permute(1, 0), count))


def _around_holes(lines: Tensor, columns: Tensor) -> Tensor:
    is_hole = (lines * 0).isnan()
    reached = torch.bmm(is_hole.float(), columns.abs())
    return torch.bmm(lines.masked_fill(is_hole, 0), columns).masked_fill(reached > 0, math.nan)
