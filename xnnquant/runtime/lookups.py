"""A lookup of many int8 rows, as a copy of those rows that the delegate then converts and scales.

    embedding_byte(table, scales, ids) = float(table[ids]) * scales[ids]

The quantized library's kernel takes ten instructions an element on Arm, and this takes two. Only lowering sees it, so
a converted graph has one operator for each table.
"""

import math

import torch
from torch.fx import GraphModule, Node

from xnnquant.graph.editing import Builder
from xnnquant.graph.nodes import aten, calls_to, example_shape, operand, rank, value
from xnnquant.graph.quantized import DEQUANTIZE, Unit
from xnnquant.runtime.operators import embedding_operator

# The further operators cost about 6,000 instructions a call, and 100 for each row.
_FEWEST_ELEMENTS = 4096
_NARROWEST = 32


def _is_long(lookup: Node) -> bool:
    """A result of four dimensions is left alone, since the delegate may take it for a feature map."""
    sizes = example_shape(lookup)
    return len(sizes) in (2, 3) and sizes[-1] >= _NARROWEST and math.prod(sizes) >= _FEWEST_ELEMENTS


def scale_rows_in_the_delegate(module: GraphModule) -> None:
    for node in filter(_is_long, calls_to(module, embedding_operator(8))):
        table, scales, ids = operand(node), operand(node, 1), operand(node, 5)
        if rank(scales) > 1 or node.args[2] is not None or value(scales).dtype != torch.float32:
            continue
        emit = Builder(module, node)
        rows = emit(aten.embedding.default, table, ids)
        whole_numbers = emit(DEQUANTIZE[Unit.TENSOR], rows, 1.0, 0, -128, 127, torch.int8)
        picked = emit(aten.index_select.default, scales, 0, emit(aten.view.default, ids, [-1]))
        factors = emit(aten.view.default, picked, [*emit.sizes(ids), 1])
        emit.replace(emit(aten.mul.Tensor, whole_numbers, factors))
    module.recompile()
