"""Write recurrent layers as linears, whose weights a dynamic config can quantize.

The input's projection does not depend on the state, so it is one linear over all time steps. A fixed number of
steps is unrolled. A variable one is a loop, which runs for as many steps as each call has. The backward direction is
the forward one on the reversed sequence, with its outputs reversed again.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch.fx import Graph, GraphModule, Node

from xnnquant.annotation.rewrites import loops
from xnnquant.annotation.rewrites.bodies import replace_items
from xnnquant.config.selectors import choice_of
from xnnquant.graph import marks
from xnnquant.graph.editing import Builder, editable_calls, new_input
from xnnquant.graph.layers import CELLS, RECURRENT, weight_of
from xnnquant.graph.nodes import arguments, aten, has_fixed_sizes, is_float32, operand, operator_name, shape, value

State = list[Node]
Step = Callable[[Builder, Node, Node, State], State]
EmitLoop = Callable[[Builder, loops.Loop], list[Node]]


class _Recurrence(NamedTuple):
    """The part of one layer and direction that depends on the state."""

    step: Step
    weight: Node
    bias: Node | None
    projection: Node | None

    def from_state(self, emit: Builder, state: State) -> Node:
        return _linear_of_a_step(emit, state[0], self.weight, self.bias)

    def advance(self, emit: Builder, from_input: Node, from_state: Node, state: State) -> State:
        state = self.step(emit, from_input, from_state, state)
        if self.projection:
            state[0] = _linear_of_a_step(emit, state[0], self.projection)
        return state


def _linear_of_a_step(emit: Builder, *operands: Node | None) -> Node:
    linear = emit(aten.linear.default, *operands)
    linear.meta[marks.IN_A_STEP] = True
    return linear


def unroll_recurrent_layers(module: GraphModule, *, trainable: bool = False) -> None:
    for node in editable_calls(module, *CELLS):
        if choice_of(node).scheme and _has_float_weights(node):
            _expand_cell(module, node)
    for node in editable_calls(module, *RECURRENT):
        given = arguments(node)
        length = shape(given["input"])[given["batch_first"]]
        scheme = choice_of(node).scheme
        if isinstance(length, int):
            # ExecuTorch's own form of the layer would fix a variable batch.
            saves_the_batch = not has_fixed_sizes(operand(node)) and not module.meta.get(marks.FEWER_REWRITES)
            if (saves_the_batch or (scheme and scheme.is_dynamic)) and _has_float_weights(node):
                _expand_layer(module, node, None)
        elif not module.meta.get(marks.FEWER_REWRITES):  # also in float, since lowering would fix the length
            _expand_layer(module, node, loops.emit_scan if trainable else loops.emit_loop)


def expand_cells(body: GraphModule) -> None:
    """For the body of a loop, which the selectors have not seen."""
    for node in filter(_has_float_weights, editable_calls(body, *CELLS)):
        _expand_cell(body, node)


def _has_float_weights(node: Node) -> bool:
    return weight_of(node) is not None and is_float32(operand(node))


def _step_of(node: Node) -> Step:
    return _STEPS[operator_name(node.target).removesuffix("_cell")]


def _expand_cell(module: GraphModule, node: Node) -> None:
    emit = Builder(module, node)
    emit.leave_module()
    results = _cell(emit, node, _step_of(node))
    if len(results) == 1:
        emit.replace(results[0])
    else:
        replace_items(node, results)


def _expand_layer(module: GraphModule, node: Node, emit_loop: EmitLoop | None) -> None:
    """Without `emit_loop`, it is unrolled."""
    emit = Builder(module, node)
    emit.leave_module()
    scheme = choice_of(node).scheme
    if emit_loop or not (scheme and scheme.is_dynamic):
        emit.rule_out_ranges("the steps of a recurrent layer would add up the error of static ranges")
    replace_items(node, _sequence(emit, node, emit_loop))


def _gates(emit: Builder, packed: Node, count: int) -> list[Node]:
    width = shape(packed)[-1] // count
    return [emit.slice(packed, -1, index * width, width) for index in range(count)]


def _lstm(emit: Builder, from_input: Node, from_state: Node, state: State) -> State:
    admit, forget, candidate, release = _gates(emit, emit(aten.add.Tensor, from_input, from_state), 4)
    kept = emit(aten.mul.Tensor, emit(aten.sigmoid.default, forget), state[1])
    added = emit(aten.mul.Tensor, emit(aten.sigmoid.default, admit), emit(aten.tanh.default, candidate))
    cell = emit(aten.add.Tensor, kept, added)
    return [emit(aten.mul.Tensor, emit(aten.sigmoid.default, release), emit(aten.tanh.default, cell)), cell]


def _gru(emit: Builder, from_input: Node, from_state: Node, state: State) -> State:
    inputs, states = _gates(emit, from_input, 3), _gates(emit, from_state, 3)
    reset, update = (emit(aten.sigmoid.default, emit(aten.add.Tensor, inputs[gate], states[gate])) for gate in (0, 1))
    new = emit(aten.tanh.default, emit(aten.add.Tensor, inputs[2], emit(aten.mul.Tensor, reset, states[2])))
    return [emit(aten.add.Tensor, new, emit(aten.mul.Tensor, update, emit(aten.sub.Tensor, state[0], new)))]


def _plain(activation: object) -> Step:
    return lambda emit, from_input, from_state, _: [emit(activation, emit(aten.add.Tensor, from_input, from_state))]


_STEPS: dict[str, Step] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": _plain(aten.tanh.default),
    "rnn_relu": _plain(aten.relu.default),
}


def _listed(state: Node | list[Node]) -> State:
    return [state] if isinstance(state, Node) else list(state)


def _cell(emit: Builder, node: Node, step: Step) -> State:
    given = arguments(node)
    state = _listed(given["hx"])
    from_input = emit(aten.linear.default, given["input"], given["w_ih"], given["b_ih"])
    return step(emit, from_input, emit(aten.linear.default, state[0], given["w_hh"], given["b_hh"]), state)


def _sequence(emit: Builder, node: Node, emit_loop: EmitLoop | None) -> list[Node]:
    given = arguments(node)
    time = int(given["batch_first"])
    directions = 1 + given["bidirectional"]
    sequence = given["input"]
    parameters = list(given["params"])
    per_pass = len(parameters) // (given["num_layers"] * directions)
    order = [1, 0, 2] if emit_loop and time else [0, 1, 2]  # a loop runs over the first dimension
    sequence = emit.permute(sequence, order)
    finals = []
    for layer in range(given["num_layers"]):
        passes = []
        if layer and given["train"] and given["dropout"]:
            sequence = emit(aten.dropout.default, sequence, given["dropout"], True)
        for direction in range(directions):
            index = layer * directions + direction
            w_input, w_state, *rest = parameters[index * per_pass : (index + 1) * per_pass]
            b_input, b_state, *projection = rest if given["has_biases"] else (None, None, *rest)
            recurrence = _Recurrence(_step_of(node), w_state, b_state, projection[0] if projection else None)
            source = _reversed(emit, sequence) if emit_loop and direction else sequence
            projected = emit(aten.linear.default, source, w_input, b_input)
            state = [emit(aten.select.int, part, 0, index) for part in _listed(given["hx"])]
            if emit_loop:
                *state, outputs = emit_loop(emit, _as_loop(recurrence, projected, state))
                outputs = _reversed(emit, outputs) if direction else outputs
            else:
                state, outputs = _unrolled(emit, recurrence, projected, state, time, is_reversed=bool(direction))
            passes.append(outputs)
            finals.append(state)
        sequence = emit(aten.cat.default, passes, 2) if len(passes) > 1 else passes[0]
    states = [emit(aten.stack.default, list(parts), 0) for parts in zip(*finals, strict=True)]
    return [emit.permute(sequence, order), *states]


def _unrolled(
    emit: Builder, recurrence: _Recurrence, projected: Node, state: State, time: int, *, is_reversed: bool
) -> tuple[State, Node]:
    """The last state, and the outputs."""
    outputs = {}
    for position in range(shape(projected)[time])[:: -1 if is_reversed else 1]:
        from_state = recurrence.from_state(emit, state)
        state = recurrence.advance(emit, emit(aten.select.int, projected, time, position), from_state, state)
        outputs[position] = state[0]
    return state, emit(aten.stack.default, [outputs[position] for position in sorted(outputs)], time)


def _reversed(emit: Builder, sequence: Node) -> Node:
    """This copies whole steps, where the kernel of `flip` would place each element."""
    last = emit.less_one(emit.sizes(sequence)[0])
    return emit(aten.index_select.default, sequence, 0, emit(aten.arange.start_step, last, -1, -1))


def _as_loop(recurrence: _Recurrence, projected: Node, state: State) -> loops.Loop:
    body = GraphModule({}, Graph())
    weights = [each for each in recurrence[1:] if isinstance(each, Node)]
    carries = [new_input(body, value(each)) for each in state]
    from_input = new_input(body, value(projected).new_empty(shape(projected)[1:]))
    inputs = {each: new_input(body, value(each)) for each in weights}
    output = body.graph.output([])
    bias = inputs[recurrence.bias] if recurrence.bias else None
    projection = inputs[recurrence.projection] if recurrence.projection else None
    inner = _Recurrence(recurrence.step, inputs[recurrence.weight], bias, projection)
    emit = Builder(body, output)
    advanced = inner.advance(emit, from_input, inner.from_state(emit, carries), carries)
    output.args = ([*advanced, advanced[0]],)
    return loops.Loop(body, state, [projected], weights)
