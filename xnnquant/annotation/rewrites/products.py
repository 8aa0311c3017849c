"""Any product of a tensor and a learned weight, as linears: einsums, a weight on the left, and stacked experts.

Each is y[s, r, n] = sum over k of x[s, r, k] W[s, n, k], where a letter stands for any number of dimensions. That is
one linear for each s. Experts that the data picks, W[ids], are rows of a table.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node

from xnnquant.config.selectors import choice_of
from xnnquant.graph import attributes, marks
from xnnquant.graph.editing import Builder, editable_calls
from xnnquant.graph.layers import GATHERS, MATMULS, gathered_stack
from xnnquant.graph.nodes import arguments, aten, calls, has_fixed_sizes, is_float32, operand, rank, shape, value

_WITH_ADDEND = (aten.addmm.default, aten.baddbmm.default)
_PRODUCTS = (*MATMULS, *_WITH_ADDEND, aten.bmm.default, aten.mv.default, aten.einsum.default, aten.tensordot.default)
# More matrices than this are each worth a call of their own only if they have this many elements.
_FEW_MATRICES, _LARGE_MATRIX = 64, 4096

Labels = list[Hashable]  # one for each dimension, as in an einsum


@dataclass(frozen=True)
class _Operand:
    node: Node
    labels: Labels

    def size(self, label: Hashable) -> Any:
        return shape(self.node)[self.labels.index(label)] if label in self.labels else 1

    def has(self, label: Hashable) -> bool:
        """Whether it varies along this dimension, and is not just broadcast."""
        return str(self.size(label)) != "1"

    def unexpanded(self) -> "_Operand":
        if not calls(self.node, aten.expand.default, aten.expand_as.default, aten.broadcast_to.default):
            return self
        return _Operand(source := operand(self.node), self.labels[len(self.labels) - rank(source) :])

    def arranged(self, emit: Builder, groups: Sequence[Labels]) -> Node:
        """With a dimension for each group of labels. The labels that no group has are of size 1."""
        sizes = dict(zip(self.labels, emit.sizes(self.node), strict=True))
        wanted = [label for group in groups for label in group if label in sizes]
        order = [label for label in self.labels if label not in wanted] + wanted
        moved = emit.permute(self.node, [self.labels.index(label) for label in order])
        return emit.reshape(moved, [emit.product([sizes.get(label, 1) for label in group]) for group in groups])


@dataclass(frozen=True)
class _Contraction:
    source: _Operand
    weight: _Operand
    result: Labels

    @property
    def stacks(self) -> Labels:
        return [label for label in self.result if self.weight.has(label) and self.source.has(label)]

    @property
    def rows(self) -> Labels:
        return [label for label in self.source.labels if label in self.result and not self.weight.has(label)]

    @property
    def outputs(self) -> Labels:
        return [label for label in self.result if self.weight.has(label) and not self.source.has(label)]

    @property
    def inputs(self) -> Labels:
        return [label for label in self.source.labels if label not in self.result]

    def count(self, labels: Labels) -> int:
        return math.prod(map(self.weight.size, labels))

    @property
    def is_linear(self) -> bool:
        """False for a diagonal, a sum over one operand alone, and a weight that is only a vector or many tiny ones."""
        operands = self.source, self.weight
        if any(len(set(each.labels)) < len(each.labels) for each in operands):
            return False
        summed = [label for each in operands for label in each.labels if label not in self.result]
        if any(str(self.source.size(label)) != str(self.weight.size(label)) for label in summed):
            return False
        inputs, outputs = self.count(self.inputs), self.count(self.outputs)
        is_worth_it = self.count(self.stacks) <= _FEW_MATRICES or inputs * outputs >= _LARGE_MATRIX
        return min(inputs, outputs) > 1 and is_worth_it


def products_to_linears(module: GraphModule) -> None:
    for node in editable_calls(module, *GATHERS):
        if (stack := gathered_stack(node)) and choice_of(node).scheme and _is_learned(module, stack):
            _gather_to_lookup(Builder(module, node), node, stack)
    for node in editable_calls(module, *_PRODUCTS):
        if is_float32(node) and choice_of(node).scheme and not marks.is_constant(node):
            _product_to_linears(Builder(module, node), node)
    module.graph.eliminate_dead_code()


def _is_learned(module: GraphModule, weight: Node) -> bool:
    """A buffer is rather a fixed basis, which int8 would harm. Nor is a weight larger than its parameters."""
    if not (marks.is_constant(weight) and is_float32(weight) and has_fixed_sizes(weight)):
        return False
    sources, pending = set(), [weight]
    while pending:
        pending += (node := pending.pop()).all_input_nodes
        sources |= {node.target} if node.op == "get_attr" else set()
    stored = [each for each in (attributes.fetch(module, path) for path in sources) if isinstance(each, nn.Parameter)]
    return value(weight).numel() <= sum(each.numel() for each in stored)


def _gather_to_lookup(emit: Builder, node: Node, stack: Node) -> None:
    *rows, width = shape(stack)
    positions = emit(aten.arange.default, math.prod(rows), dtype=torch.int32, device=value(stack).device)
    chosen = emit(node.target, emit.reshape(positions, rows), *node.args[1:])
    emit.replace(emit(aten.embedding.default, emit.reshape(stack, [math.prod(rows), width]), chosen))


def _product_to_linears(emit: Builder, node: Node) -> None:
    operands, labels = _operands(node)
    weights = [each.unexpanded() for each in operands if _is_learned(emit.module, each.unexpanded().node)]
    others = [each for each in operands if each.unexpanded() not in weights]
    if len(others) != 1 or not weights:
        return
    # The experts that read one expanded input become one linear. But no dimension may be lost with an expand.
    sources = [
        each for each in (others[0].unexpanded(), others[0]) if _dimensions([each, *weights]) == _dimensions(operands)
    ]
    if not sources:
        return
    source = sources[0]
    while weights:  # as the factors of a low-rank weight, one after the other
        steps = [_step(source, weight, weights, labels) for weight in weights]
        if not (step := next((step for step in steps if step.is_linear), None)):
            return
        source, weights = _Operand(_emit_linears(emit, step), step.result), [w for w in weights if w is not step.weight]
    emit.replace(_with_addend(emit, node, source.node))


def _dimensions(operands: Sequence[_Operand]) -> set[Hashable]:
    return {label for each in operands for label in each.labels if each.has(label)}


def _step(source: _Operand, weight: _Operand, weights: Sequence[_Operand], result: Labels) -> _Contraction:
    later = [label for other in weights if other is not weight for label in other.labels]
    kept = [label for label in dict.fromkeys(source.labels + weight.labels) if label in result + later]
    return _Contraction(source, weight, kept if later else result)


def _emit_linears(emit: Builder, step: _Contraction) -> Node:
    stack, rows = [step.stacks] if step.stacks else [], [[label] for label in step.rows]
    source = step.source.arranged(emit, [*stack, *rows, step.inputs])
    weight = step.weight.arranged(emit, [*stack, step.outputs, step.inputs])
    if stack:
        pieces = [
            emit(aten.linear.default, emit.slice(source, 0, index, 1), emit(aten.select.int, weight, 0, index))
            for index in range(shape(weight)[0])
        ]
        result = emit(aten.cat.default, pieces, 0)
    else:
        result = emit(aten.linear.default, source, weight)
    stacks, outputs = ([step.weight.size(label) for label in labels] for labels in (step.stacks, step.outputs))
    result = emit.reshape(result, [*stacks, *emit.sizes(source)[len(stack) : -1], *outputs])
    return _Operand(result, step.stacks + step.rows + step.outputs).arranged(emit, [[label] for label in step.result])


def _with_addend(emit: Builder, node: Node, product: Node) -> Node:
    if node.target not in _WITH_ADDEND:
        return product
    given = arguments(node)
    if given["alpha"] != 1:
        product = emit(aten.mul.Tensor, product, given["alpha"])
    return emit(aten.add.Tensor, product, given["self"], alpha=given["beta"]) if given["beta"] else product


def _operands(node: Node) -> tuple[list[_Operand], Labels]:
    """Any of the products as an einsum: its operands, and the labels of its result."""
    given = arguments(node)
    if node.target == aten.einsum.default:
        return _parse(given["equation"], given["tensors"], rank(node))
    left, right = (operand(node, index + (node.target in _WITH_ADDEND)) for index in (0, 1))
    if node.target == aten.tensordot.default:
        pairs = {b % rank(right): a % rank(left) for a, b in zip(given["dims_self"], given["dims_other"], strict=True)}
        first: Labels = list(range(rank(left)))
        second: Labels = [pairs.get(dim, rank(left) + dim) for dim in range(rank(right))]
        result = [label for label in first + second if label not in pairs.values()]
        return [_Operand(left, first), _Operand(right, second)], result
    rows, columns = "m" * (rank(left) > 1), "n" * (rank(right) > 1)
    return _parse(f"...{rows}k,...k{columns}->...{rows}{columns}", [left, right], rank(node))


def _parse(equation: str, tensors: Sequence[Node], result_rank: int) -> tuple[list[_Operand], Labels]:
    def labels(term: str, count: int) -> Labels:
        before, _, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - count, 0), *after]

    terms, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in terms if letter.isalpha() and terms.count(letter) == 1))
    operands = [_Operand(each, labels(term, rank(each))) for each, term in zip(tensors, terms.split(","), strict=True)]
    return operands, labels(result, result_rank)
