"""From planned methods, their data and the model's answers to a `Program`."""

import dataclasses
from collections.abc import Callable, Mapping

from torch.fx import GraphModule, Node

from xnnquant import pipeline, ptq
from xnnquant.calibration.dataset import Dataset
from xnnquant.calibration.gains import Gain
from xnnquant.capture.exporting import Captured
from xnnquant.capture.signature import Signature, Variable, is_variable
from xnnquant.config.settings import Settings
from xnnquant.graph.nodes import aten, is_size
from xnnquant.program import calls
from xnnquant.program.method import Method
from xnnquant.program.program import Program
from xnnquant.program.truth import Answered, Truth, differences, rewriting_fault


def make_program(
    planned: Mapping[str, Captured],
    dataset: Dataset,
    truth: Truth,
    settings: Settings,
    last_edit: Callable[[GraphModule], None] = lambda _: None,
) -> Program:
    """Run the engine and convert. The graphs are used up. `last_edit` gets each float and each converted graph."""
    result = ptq.run({name: method.graph for name, method in planned.items()}, dataset, settings)
    return converted_program(planned, result, truth, settings, last_edit)


def converted_program(
    planned: Mapping[str, Captured],
    result: ptq.Result,
    truth: Truth,
    settings: Settings,
    last_edit: Callable[[GraphModule], None],
) -> Program:
    """The second half of `make_program`. The result's graphs are used up."""
    methods = {}
    for name, method in planned.items():
        converted, in_float = pipeline.convert(result.observed[name]), result.in_float[name]
        last_edit(converted)
        last_edit(in_float)
        methods[name] = Method(converted, dataclasses.replace(method, graph=in_float))
    program = held_to(truth, methods, settings, result.gains)
    program.notes += result.notes
    return program


def held_to(
    truth: Truth,
    methods: Mapping[str, Method],
    settings: Settings,
    gains: list[Gain],
    exact: Mapping[str, Captured] | None = None,
) -> Program:
    """The program of these methods, which knows where they are not the model.

    `exact` has the rewritten graphs, if the methods' own float graphs hold corrections for the rounding too.
    """
    program, sources = (
        Program(methods, settings, truth, gains),
        exact or {n: each.source for n, each in methods.items()},
    )
    program.fault = rewriting_fault(truth, sources, program.graphs)
    graphs = {name: each.graph for name, each in sources.items()}
    wrong = [each.call for each in differences(graphs, [truth.below], truth.same_db)]
    for name, method in methods.items():
        symbols = {symbol for call in wrong if call.method == name for symbol in calls.sizes_at_one(sources, call)}
        program.notes += [_refuse_size_one(method.graph, method.signature, symbol) for symbol in sorted(symbols)]
    if wrong:
        program.truth = dataclasses.replace(truth, below=Answered())
    return program


def _refuse_size_one(graph: GraphModule, signature: Signature, symbol: str) -> str:
    """The runtime checks no lower bound, so the graph reads the second element of a tensor of that size."""
    position, dim = next(
        (position, dim)
        for position, spec in enumerate(signature.inputs)
        for dim, size in enumerate(spec.sizes if is_variable(spec) else ())
        if isinstance(size, Variable) and size.symbol == symbol
    )
    output, source = graph.graph.output_node(), graph.graph.find_nodes(op="placeholder")[position]
    result: Node = next(each for each in output.all_input_nodes if not is_size(each))
    with graph.graph.inserting_before(output):
        call = graph.graph.call_function
        ones = call(aten.new_ones.default, (result, [call(aten.sym_size.int, (source, dim))]))
        output.replace_input_with(result, call(aten.mul.Tensor, (result, call(aten.select.int, (ones, 0, 1)))))
    graph.recompile()
    return (
        f"The model acts otherwise where dimension {dim} of {signature.inputs[position].name!r} is 1, and export "
        "cannot follow that. So the program fails at that size, and needs 2 or more."
    )
