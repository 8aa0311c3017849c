"""Quicker ways to run some operators, for a caller that looks at only a few of a graph's values.

The results are the same but for the order of their sums. The values in between may have other strides, or no tensor.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.graph import products, torch_private
from xnnquant.graph.nodes import (
    arguments,
    aten,
    calls,
    calls_to,
    example_shape,
    is_float32,
    operand,
    operator_name,
    per_dimension,
    rank,
    sole_user,
    written_inputs,
)

# These change the time, and not the result.
_SCORES_AT_ONCE = 1 << 18  # a megabyte, which stays in a core's cache
_LEAST_CONV_VALUES = 1 << 12  # of the result. For a smaller conv, setting oneDNN up costs more than it saves.
_HEAVY_WEIGHT = 10  # times its input. Making so large a weight channels-last takes longer than the conv does.

Function = Callable[..., Any]


def conv_functions(module: GraphModule, *, is_repeated: bool) -> dict[Node, Function]:
    """What to call on the CPU in place of each large conv. Preparing its weight pays only if it `is_repeated`."""
    convs = list(filter(_is_large, calls_to(module, aten.conv2d.default)))
    if not convs or not products.HAS_ONEDNN or any(map(_may_rely_on_strides, module.graph.nodes)):
        return {}
    return {conv: _Conv(conv, is_repeated) for conv in convs}


def attention_functions(module: GraphModule, watched: Collection[Node] = ()) -> dict[Node, Function]:
    """What to call in place of the operators of each large attention, so that its scores never exist all at once."""
    functions: dict[Node, Function] = {}
    for product in calls_to(module, aten.bmm.default):
        functions |= _attention_from(product, watched)
    if functions and any(map(written_inputs, module.graph.nodes)):  # the keys could change before they are read
        return {}
    return functions


@dataclasses.dataclass(frozen=True)
class _Scores:
    """Queries times keys, plus a bias, not yet computed. Over a long sequence they are the largest tensor by far."""

    queries: Tensor
    keys: Tensor  # [stacks, width, keys]
    biases: tuple[Tensor, ...] = ()

    def plus(self, bias: Tensor) -> "_Scores":
        return dataclasses.replace(self, biases=(*self.biases, bias))

    def softmax(self, *_: Any) -> "_Scores":
        """`times` takes it."""
        return self

    def times(self, values: Tensor) -> Tensor:
        stacks, rows, _ = self.queries.shape
        count = self.keys.shape[2]
        biases = [each.expand(stacks, rows, count) for each in self.biases]
        if torch.is_grad_enabled():  # this operator keeps no scores for its backward pass either
            query, key, value = (each[None].contiguous() for each in (self.queries, self.keys.mT, values))
            mask = functools.reduce(torch.add, biases) if biases else None
            return F.scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=1.0)[0]
        result = values.new_empty(stacks, rows, values.shape[2])
        step = max(_SCORES_AT_ONCE // max(count, 1), 1)
        for stack in range(stacks):
            own_keys = self.keys[stack].T.contiguous()
            own_values = values[stack].T.contiguous()
            for start in range(0, rows, step):
                tile = stack, slice(start, start + step)
                scores = products.linear(self.queries[tile], own_keys)
                for bias in biases:
                    scores += bias[tile]
                result[tile] = products.linear(scores.softmax(-1), own_values)
        return result


def _attention_from(product: Node, watched: Collection[Node]) -> dict[Node, Function]:
    """The functions for a large product, an optional bias, a softmax and a second product, if those follow it."""
    if not is_float32(product) or math.prod(example_shape(product)[1:]) < _SCORES_AT_ONCE:
        return {}
    functions: dict[Node, Function] = {product: _Scores}
    scores = product
    reader = _first_operand_of(scores)
    if calls(reader, aten.add.Tensor) and _adds_a_bias(reader):
        functions[reader] = _Scores.plus
        scores = reader
        reader = _first_operand_of(scores)
    if not calls(reader, aten.softmax.int) or reader.args[1:] not in ((-1,), (2,)) or reader.kwargs:
        return {}
    functions[reader] = _Scores.softmax
    result = _first_operand_of(reader)
    if not calls(result, aten.bmm.default) or any(node in watched for node in functions):
        return {}
    return functions | {result: _Scores.times}


def _first_operand_of(node: Node) -> Node | None:
    """The one reader of this node, if it reads it first and only once."""
    reader = sole_user(node)
    is_first = reader is not None and reader.args[:1] == (node,) and node not in reader.args[1:]
    return reader if is_first else None


def _adds_a_bias(addition: Node) -> bool:
    if addition.kwargs or not is_float32(addition.args[1]) or rank(addition) != 3:
        return False
    return example_shape(addition) == example_shape(operand(addition))


class _Conv:
    """Keeps the weight in oneDNN's layout, and the result channels-last. Torch would convert both in every call."""

    def __init__(self, conv: Node, is_repeated: bool) -> None:
        self._is_repeated = is_repeated
        given = arguments(conv)
        sides = [per_dimension(given[name], 2) for name in ("padding", "stride", "dilation")]
        self._options = *sides, given["groups"]
        self._weight: Tensor | None = None
        self._prepared = torch.empty(0)

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None = None, *rest: Any, **options: Any) -> Tensor:
        if not input.numel():
            return aten.conv2d.default(input, weight, bias, *rest, **options)
        is_run_once = not self._is_repeated and not torch.is_grad_enabled()
        if is_run_once and weight.numel() > _HEAVY_WEIGHT * input.numel():
            result = aten.mkldnn_convolution.default(input.contiguous(), weight, bias, *self._options)
            return result.contiguous(memory_format=torch.channels_last)
        input = input.contiguous(memory_format=torch.channels_last)
        if torch.is_grad_enabled() or not self._is_repeated:
            return aten.mkldnn_convolution.default(input, weight, bias, *self._options)
        if weight is not self._weight:
            self._weight = weight
            self._prepared = torch_private.onednn_conv_weight(weight, self._options, input.shape)
        return torch_private.onednn_conv(input, self._prepared, bias, self._options)


def _is_large(conv: Node) -> bool:
    return is_float32(conv) and rank(conv) == 4 and math.prod(example_shape(conv)) >= _LEAST_CONV_VALUES


def _may_rely_on_strides(node: Node) -> bool:
    if node.op != "call_function":
        return node.op == "call_method"
    if getattr(node.target, "namespace", "aten") not in ("aten", "quantized_decomposed", "torchao"):
        return True
    name = operator_name(node.target)
    return "view" in name or "stride" in name or bool(written_inputs(node))  # strides decide if a reshape is a view
