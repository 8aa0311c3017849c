"""The report's rows: what each layer became, and its error, size, work and time."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch.fx import GraphModule, Node

from xnnquant.annotation.conversion.weights import weight_at
from xnnquant.annotation.planning.decisions import Decision, decided_nodes, is_notable, layers_off_plan
from xnnquant.capture.exporting import FORWARD
from xnnquant.config.selectors import FLOAT
from xnnquant.deploy.program import Program
from xnnquant.deploy.report.layer_error import LayerError
from xnnquant.engine.algorithms.structure.shared_weights import digest
from xnnquant.graph import attributes
from xnnquant.graph.quantized import is_quantization
from xnnquant.runtime.lowering import kernel_kind

HEADERS = ("layer", "precision", "own dB", "total dB", "range", "clipped", "bytes", "work", "ms", "selector", "reason")


@dataclass(frozen=True)
class LayerReport:
    """One row of the report. What could not be measured is None.

    Attributes:
        name, operator, precision, selector, reason: As in the plan that `explain` gives.
        position: Its place in running order.
        bytes, milliseconds: Its size, and its kernel's time.
        own_sqnr, accumulated_sqnr: In dB, with exact inputs and with all the error before it.
        low, high, clipped: Its output's range, and the share of values beyond it.
        method: The method that it is in. A layer has a row for each, and its bytes count in the first.
        work_share: Its part of that method's estimated work on a phone, from 0 to 1.
    """

    name: str
    position: int
    operator: str
    precision: str
    selector: str
    reason: str
    bytes: int
    milliseconds: float | None = None
    own_sqnr: float | None = None
    accumulated_sqnr: float | None = None
    low: float | None = None
    high: float | None = None
    clipped: float | None = None
    method: str = FORWARD
    work_share: float | None = None


def cells(layer: LayerReport) -> list[str]:
    def number(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    span = "" if layer.low is None else f"{layer.low:.3g}..{layer.high:.3g}"
    errors = number(layer.own_sqnr, ".1f"), number(layer.accumulated_sqnr, ".1f"), span, number(layer.clipped, ".2%")
    costs = number(layer.bytes or None, ","), number(layer.work_share, ".1%"), number(layer.milliseconds, ".3f")
    return [layer.name, layer.precision, *errors, *costs, layer.selector, layer.reason]


def layer_rows(
    program: Program,
    events: Mapping[str, Sequence[tuple[str, float]]],
    errors: Mapping[tuple[str, str], LayerError],
    work_shares: Mapping[tuple[str, str], float],
) -> Iterator[LayerReport]:
    lowered, positions, counted = program.plain, itertools.count(), set[object]()
    for method, graph in program.graphs.items():
        times = layer_times(lowered.layer_order[method], events.get(method, [])) if lowered else {}
        strays = layers_off_plan(graph, lowered.layers_outside[method]) if lowered else []
        for node, decision in decided_nodes(graph):
            if is_notable(decision):
                size, error = _bytes(graph, node, decision, counted), errors.get((method, decision.name))
                row = _row(next(positions), method, decision, size, times.get(decision.name), error)
                row = dataclasses.replace(row, work_share=work_shares.get((method, decision.name)))
                yield _off_plan(row) if row.name in strays else row


def layer_times(order: Sequence[str], events: Sequence[tuple[str, float]]) -> dict[str, float]:
    """The delegate's events name only their kernels, so they are matched with the layers by their order."""
    times = [time for name, time in events if kernel_kind(name)]
    return dict(zip(order, times, strict=True)) if len(times) == len(order) else {}


def _row(
    position: int, method: str, decision: Decision, size: int, time: float | None, error: LayerError | None
) -> LayerReport:
    described = decision.name, position, decision.operator, decision.precision, decision.selector, decision.reason
    return LayerReport(*described, size, time, **(dataclasses.asdict(error) if error else {}), method=method)


def _off_plan(row: LayerReport) -> LayerReport:
    reason = f"planned as {row.precision}, but the delegate refused it"
    return dataclasses.replace(row, precision=f"{FLOAT}, outside the delegate", reason=reason)


def _bytes(module: GraphModule, node: Node, decision: Decision, counted: set[object]) -> int:
    """The size of a layer's weight, scales and bias. What several calls or methods share counts for the first."""
    if decision.weight is None:
        return 0
    weight = weight_at(module, node) if decision.scheme else None
    if weight and (key := digest(weight.data)) in counted:
        return 0
    if weight:
        counted.add(key)
    plain = [] if is_quantization(node.target) else [s.target for s in node.all_input_nodes if s.op == "get_attr"]
    tensors = {digest(tensor): tensor for tensor in (attributes.fetch(module, path).detach() for path in plain)}
    size = sum(tensor.nbytes for key, tensor in tensors.items() if key not in counted)
    counted.update(tensors)
    return size + (weight.nbytes if weight else 0)
