"""From planned methods, their data and the model's answers to a `Program`."""

import dataclasses
from collections.abc import Mapping, Sequence

from torch.fx import GraphModule, Node

from xnnquant.annotation import pipeline
from xnnquant.capture.exporting import FORWARD, Captured
from xnnquant.capture.signature import Axis, Signature
from xnnquant.config.settings import Settings
from xnnquant.deploy.method import Method
from xnnquant.deploy.program import Program
from xnnquant.deploy.verification.truth import Answered, Truth, differences, rewriting_fault
from xnnquant.engine import ptq
from xnnquant.engine.calibration.dataset import Dataset, Sample
from xnnquant.engine.calibration.gains import Gain
from xnnquant.engine.calibration.gelu_forms import mark_gelus_that_suit_erf
from xnnquant.engine.calibration.simulation import copy_observed
from xnnquant.graph.nodes import aten, is_size
from xnnquant.runtime.targets import Call


def make_program(planned: Mapping[str, Captured], dataset: Dataset, truth: Truth, settings: Settings) -> Program:
    """Run the engine and convert. The graphs are used up."""
    for name, method in planned.items():
        if not dataset.only(name).fitted:  # otherwise the engine does so, on the data
            mark_gelus_that_suit_erf(method.graph, [Sample(name, method.example)])
    result = ptq.run({name: method.graph for name, method in planned.items()}, dataset, settings)
    observed = copy_observed(result.observed[FORWARD]) if planned.keys() == {FORWARD} and dataset.fitted else None
    methods = {}
    for name, method in planned.items():
        converted, in_float = pipeline.convert(result.observed[name]), result.in_float[name]
        methods[name] = Method(converted, dataclasses.replace(method, graph=in_float))
    program = checked_program(truth, methods, settings, result.gains)
    program.notes += result.notes
    program.observed = observed
    return program


def checked_program(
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
    program.notes += truth.notes
    program.fault = rewriting_fault(truth, sources, program.graphs)
    graphs = {name: each.graph for name, each in sources.items()}
    wrong = [each.call for each in differences(graphs, [truth.below], truth.same_db)]
    for name, method in methods.items():
        own_calls = [call for call in wrong if call.method == name]
        for axis, least in _axes_below_their_range(method.signature, own_calls).items():
            program.notes.append(_refuse_sizes_below(method.graph, method.signature, axis, least))
    if wrong:
        program.truth = dataclasses.replace(truth, below=Answered())
    return program


def _axes_below_their_range(signature: Signature, calls: Sequence[Call]) -> dict[Axis, int]:
    """For each symbol that is too small in one of these calls, one axis that has it, and that axis's least size."""
    found: dict[str, tuple[Axis, int]] = {}
    for (position, dim), size in signature.variable_axes().items():
        least = size.factor * max(size.low, 2) + size.offset  # export never traces a symbol below 2
        if any(call.inputs[position].shape[dim] < least for call in calls):
            found.setdefault(size.symbol, ((position, dim), least))
    return dict(found.values())


def _refuse_sizes_below(graph: GraphModule, signature: Signature, axis: Axis, least: int) -> str:
    """The runtime checks no lower bound, so the graph reads an element that a smaller tensor lacks. Returns a note."""
    position, dim = axis
    source = graph.graph.find_nodes(op="placeholder")[position]
    output = graph.graph.output_node()
    result: Node = next(each for each in output.all_input_nodes if not is_size(each))
    with graph.graph.inserting_before(output):
        call = graph.graph.call_function
        ones = call(aten.new_ones.default, (result, [call(aten.sym_size.int, (source, dim))]))
        one = call(aten.select.int, (ones, 0, least - 1))
        output.replace_input_with(result, call(aten.mul.Tensor, (result, one)))
    graph.recompile()
    return (
        f"The model acts otherwise where dimension {dim} of {signature.inputs[position].name!r} is below {least}, and "
        "export did not follow that. So the program fails at such a size."
    )
