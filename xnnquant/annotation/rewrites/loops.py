"""Bring the layers of a `scan` or a `map` into the main graph.

What does not depend on a carry is computed before the loop, for all steps at once. The other layers get the open form
of `graph/control_flow.py`, which our own lowering closes again around a delegate.

ExecuTorch's partitioner never looks into a loop, so in the plugin flow a short one is unrolled. A variable length T is
unrolled up to its bound, on sequences that repeat their last step. The results are those of the first T steps.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.rewrites.bodies import (
    BodyCopier,
    items_of,
    private_body,
    replace_items,
    results_of,
    store_body,
)
from xnnquant.annotation.rewrites.bounds import crop, pad_to_bound, padding_positions
from xnnquant.graph import attributes, marks, origins
from xnnquant.graph.constants import evaluate
from xnnquant.graph.control_flow import MAP, SCAN, record_loop, replay_loop
from xnnquant.graph.editing import Builder, bypass, editable_calls, fake_mode, new_input
from xnnquant.graph.layers import Layer, layers
from xnnquant.graph.nodes import (
    aten,
    bound_of,
    calls,
    calls_to,
    example_shape,
    is_tensor,
    operand,
    rank,
    shape,
    symbolic_count,
    value,
)
from xnnquant.graph.torch_private import new_variable_size

# Lowering takes about a minute for so many operators. They are some 128 steps of an LSTM.
_MOST_UNROLLED_OPERATORS = 2048


@dataclass
class Loop:
    """The body takes the carries, one step of each sequence, and the others. It returns carries, and then outputs."""

    body: GraphModule
    carries: list[Node]
    sequences: list[Node]
    others: list[Any]

    @staticmethod
    def of(emit: Builder, node: Node) -> "Loop":
        """A `map` gets a carry that it only hands on, since a scan needs one."""
        body = private_body(emit.module, operand(node))
        operands: Any = node.args[1:]
        if node.target is not MAP:
            return Loop(body, *map(list, operands[:3]))
        carry = emit.constant(torch.zeros(1))
        with body.graph.inserting_before():
            handed_on = new_input(body, value(carry))
        body.graph.output_node().args = ([handed_on, *results_of(body)],)
        return Loop(body, [carry], *map(list, operands))

    @property
    def length(self) -> Any:
        return shape(self.sequences[0])[0]

    @property
    def inputs(self) -> list[Node]:
        return self.body.graph.find_nodes(op="placeholder")

    @property
    def other_inputs(self) -> list[Node]:
        return self.inputs[len(self.carries) + len(self.sequences) :]

    def add_sequence(self, sequence: Node, step: Any) -> Node:
        """Returns the body's new input, whose fake value is `step`."""
        with self.body.graph.inserting_after(self.inputs[len(self.carries) + len(self.sequences) - 1]):
            self.sequences.append(sequence)
            return new_input(self.body, step)

    def add_other(self, other: Node) -> Node:
        with self.body.graph.inserting_after(self.inputs[-1]):
            self.others.append(other)
            return new_input(self.body, value(other))

    def drop_unread_inputs(self) -> None:
        """One sequence stays in any case, for the length."""
        self.body.graph.eliminate_dead_code()
        stepped = self.inputs[len(self.carries) :][: len(self.sequences)]
        for operands, inputs, fewest in ((self.others, self.other_inputs, 0), (self.sequences, stepped, 1)):
            for position in reversed(range(len(inputs))):
                if not inputs[position].users and len(operands) > fewest:
                    self.body.graph.erase_node(inputs[position])
                    del operands[position]


def move_constants_in(emit: Builder, loop: Loop) -> None:
    """Let the body store its weights, so that its layers are layers to the rewrites."""
    body = loop.body
    inner = Builder(body, loop.inputs[-1].next)
    for given, placeholder in zip(loop.others, loop.other_inputs, strict=True):
        if not is_tensor(given) or not marks.is_constant(given):
            continue
        if given.op == "get_attr":
            attributes.store(body, given.target, attributes.fetch(emit.module, given.target))
            reader = inner.read(str(given.target))
        else:
            reader = inner.constant(evaluate(emit.module, given))
        reader.meta[marks.PARAMETER] = origins.parameter_path(given)
        placeholder.replace_all_uses_with(reader)
    loop.drop_unread_inputs()
    marks.mark_constants(body)


def hoist(emit: Builder, loop: Loop) -> None:
    """Compute before the loop what is the same at each step, and the layers that read only a sequence."""
    copier = BodyCopier(emit, loop.body)
    stepped = dict(zip(loop.inputs[len(loop.carries) :], loop.sequences, strict=False))
    fixed = dict(zip(loop.other_inputs, loop.others, strict=True))
    for node in list(loop.body.graph.nodes):
        sources = [source for source in node.all_input_nodes if not marks.is_constant(source)]
        if not sources or not is_tensor(node) or not marks.is_pure(node):
            continue
        if all(isinstance(fixed.get(source), Node) for source in sources):
            result = copier.call(node, fixed)
            replacement = loop.add_other(result)
            fixed[replacement] = result
        elif len(sources) == 1 and sources[0] in stepped and _acts_on_each_step(node, sources[0]):
            result = _for_all_steps(emit, copier, node, sources[0], stepped[sources[0]])
            replacement = loop.add_sequence(result, value(node))
            stepped[replacement] = result
        else:
            continue
        bypass(node, replacement)
    loop.drop_unread_inputs()


def _acts_on_each_step(node: Node, source: Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) and rank(node) == rank(source)
    is_lookup = calls(node, aten.embedding.default) and source is operand(node, 1)
    return is_pointwise or is_lookup or Layer.of(node) is not None


def _for_all_steps(emit: Builder, copier: BodyCopier, node: Node, source: Node, sequence: Node) -> Node:
    layer = Layer.of(node)
    if layer is None or layer.is_linear:
        return copier.call(node, {source: sequence})
    length, batch, *rest = emit.sizes(sequence)
    result = copier.call(node, {source: emit.reshape(sequence, [emit.product([length, batch]), *rest])})
    return emit.reshape(result, [length, batch, *emit.sizes(result)[1:]])


def can_unroll(loop: Loop) -> bool:
    bound = bound_of(loop.length)
    graphs = [loop.body, *attributes.bodies(loop.body)]
    operators = sum(node.op == "call_function" for graph in graphs for node in graph.graph.nodes)
    return bound is not None and bound * operators <= _MOST_UNROLLED_OPERATORS


def emit_loop(emit: Builder, loop: Loop) -> list[Node]:
    """The last carries and the stacked outputs, in the form that suits the flow."""
    if emit.module.meta.get(marks.USER_LOWERS):
        return _unroll(emit, loop) if can_unroll(loop) else emit_scan(emit, loop)
    move_constants_in(emit, loop)
    return _with_results_of_fixed_sizes(emit, loop, _open)


def emit_scan(emit: Builder, loop: Loop) -> list[Node]:
    """The same as a closed loop, whose layers stay float."""
    return _with_results_of_fixed_sizes(emit, loop, _scan)


def fix_sizes_of_results(module: GraphModule) -> None:
    """For the closed loops that were never opened: those without layers, and all in QAT."""
    for node in editable_calls(module, SCAN, MAP):
        body = attributes.fetch(module, operand(node).target)
        sizes = [size for result in results_of(body) for size in shape(result)]
        if symbolic_count(sizes):
            emit = Builder(module, node)
            replace_items(node, emit_scan(emit, Loop.of(emit, node))[-len(value(node)) :])


def _unroll(emit: Builder, loop: Loop) -> list[Node]:
    steps: Any = bound_of(loop.length)
    length = emit.sizes(loop.sequences[0])[0]
    sequences = loop.sequences
    if isinstance(length, Node):
        sequences = [pad_to_bound(emit, each, 0) for each in sequences]
    copier = BodyCopier(emit, loop.body)
    count = len(loop.carries)
    carries = loop.carries
    history = []
    for position in range(steps):
        step = [emit(aten.select.int, each, 0, position) for each in sequences]
        history.append(copier.inline([*carries, *step, *loop.others]))
        carries = history[-1][:count]
    stacked = [emit(aten.stack.default, list(results)) for results in zip(*history, strict=True)]
    if not isinstance(length, Node):
        return [*carries, *stacked[count:]]
    last = emit(aten.full.default, [1], emit.less_one(length), dtype=torch.int64)
    carries = [emit(aten.squeeze.dim, emit(aten.index_select.default, each, 0, last), 0) for each in stacked[:count]]
    return [*carries, *(crop(emit, each, 0, length) for each in stacked[count:])]


def _with_results_of_fixed_sizes(emit: Builder, loop: Loop, write: Callable[[Builder, Loop], list[Node]]) -> list[Node]:
    """ExecuTorch cannot resize a carry or a step's output, so one with a variable batch leaves each step padded."""
    output = loop.body.graph.output_node()
    results = results_of(loop.body)
    lengths = _variable_sizes(emit, loop)
    crops = []
    # Each once, since a scan refuses one tensor for two operands, and later passes would merge two that are equal.
    padding = functools.cache(lambda length: loop.add_other(padding_positions(emit, length)))
    unpadded = functools.cache(lambda length: loop.add_other(emit(aten.arange.default, length)))
    for index in range(len(results)):
        for dim, size in enumerate(shape(results[index])):
            if str(size) not in lengths or not bound_of(size):
                continue
            length = lengths[str(size)]
            positions = padding(length)
            results[index] = Builder(loop.body, output)(aten.index_select.default, results[index], dim, positions)
            output.args = (list(results),)
            is_carry = index < len(loop.carries)
            if is_carry:
                _pad_carry(emit, loop, index, dim, unpadded(length))
                results = results_of(loop.body)
            crops.append((index, dim if is_carry else dim + 1, length))
    written = write(emit, loop)
    for index, dim, length in crops:
        written[index] = crop(emit, written[index], dim, length)
    return written


def _variable_sizes(emit: Builder, loop: Loop) -> dict[str, Node]:
    """Those of the loop's operands, by their expression."""
    operands = filter(is_tensor, [*loop.carries, *loop.sequences, *loop.others])
    return {str(value(size)): size for each in operands for size in emit.sizes(each) if isinstance(size, Node)}


def _pad_carry(emit: Builder, loop: Loop, index: int, dim: int, positions: Node) -> None:
    """The body crops it to these `positions`, which are one of its inputs."""
    loop.carries[index] = pad_to_bound(emit, loop.carries[index], dim)
    carry = loop.inputs[index]
    carry.meta["val"] = value(loop.carries[index])
    cropped = Builder(loop.body, loop.inputs[-1].next)(aten.index_select.default, carry, dim, positions)
    carry.replace_all_uses_with(cropped, lambda user: user is not cropped)


def _scan(emit: Builder, loop: Loop) -> list[Node]:
    """As export writes it: the body stores nothing, and returns no tensor twice."""
    body = loop.body
    copier = BodyCopier(emit, body)
    for reader in list(filter(is_tensor, body.graph.find_nodes(op="get_attr"))):
        bypass(reader, loop.add_other(copier.stored(reader)))
    output = body.graph.output_node()
    inner = Builder(body, output)
    output.args = ([inner(aten.clone.default, each) for each in results_of(body)],)
    attributes.drop_unused(body)
    marks.mark_constants(body)
    body.recompile()
    fakes = _fake_results(loop, results_of(body))
    carries = [_own_copy(emit, each) for each in loop.carries]
    scan = emit.untraced(fakes, SCAN, store_body(emit, body), carries, loop.sequences, tuple(loop.others))
    return items_of(emit, scan)


def _own_copy(emit: Builder, carry: Node) -> Node:
    """A scan refuses one tensor for two carries, and later passes would merge two that are equal."""
    copy = emit(aten.clone.default, carry)
    copy.meta[marks.KEEP_CALL] = True
    marks.infer_constant(copy)
    return copy


def _open(emit: Builder, loop: Loop) -> list[Node]:
    body = loop.body
    for copy in calls_to(body, aten.clone.default):  # closing adds those that are needed, outside the delegate
        bypass(copy, operand(copy))
    fakes = _fake_results(loop, results_of(body))
    for layer in layers(body):
        if rank(layer.input) == 1:  # the steps are joined along the first dimension
            inner = Builder(body, layer.node)
            row = inner(aten.unsqueeze.default, layer.input, 0)
            inner.replace(inner(aten.squeeze.dim, inner(layer.node.target, row, layer.weight, layer.bias), 0))
    found = [layer for layer in layers(body) if not marks.is_constant(layer.node)]
    for layer in found:
        _add_error(loop, layer.node)
    recorded = [each for layer in found for each in (layer.input, layer.node)]
    body.graph.output_node().args = ([*results_of(body), *recorded],)
    body.recompile()

    operands = store_body(emit, body), loop.carries, loop.sequences, loop.others
    joined = [fake for layer in found for fake in _fakes_of_all_steps(loop, layer)]
    record = emit.untraced(joined, record_loop, *operands, len(found))
    copier = BodyCopier(emit, body)
    inputs = items_of(emit, record)[::2]
    layer_results = [copier.call(layer.node, {layer.input: each}) for layer, each in zip(found, inputs, strict=True)]
    _flatten_paths(body)
    return items_of(emit, emit.untraced(fakes, replay_loop, *operands, record, layer_results))


def _flatten_paths(body: GraphModule) -> None:
    """FX's `delete_all_unused_submodules` takes the containers within a body for unused."""
    for reader in filter(is_tensor, body.graph.find_nodes(op="get_attr")):
        tensor = attributes.fetch(body, reader.target)
        reader.meta[marks.PARAMETER] = origins.parameter_path(reader)
        reader.target = attributes.unused_path(body, "_stored")
        attributes.store(body, reader.target, tensor)
    attributes.drop_unused(body)
    body.recompile()


def _add_error(loop: Loop, layer: Node) -> None:
    with loop.body.graph.inserting_after(loop.inputs[-1]):
        error = new_input(loop.body, value(layer))
    corrected = Builder(loop.body, layer.next)(aten.add.Tensor, layer, error)
    layer.replace_all_uses_with(corrected, lambda user: user is not corrected)


def _fakes_of_all_steps(loop: Loop, layer: Layer) -> list[Tensor]:
    """Its input and result. Their first size is variable, so what is written around the layer suits one step too."""
    mode = fake_mode(layer.node)
    rows = new_variable_size(mode, math.prod(example_shape(each)[0] for each in (loop.sequences[0], layer.input)))
    with mode:
        return [value(each).new_empty([rows, *shape(each)[1:]]) for each in (layer.input, layer.node)]


def _fake_results(loop: Loop, results: Sequence[Node]) -> list[Tensor]:
    count = len(loop.carries)
    with fake_mode(loop.sequences[0]):
        carries = [value(each).new_empty(shape(each)) for each in results[:count]]
        return [*carries, *(value(each).new_empty([loop.length, *shape(each)]) for each in results[count:])]
