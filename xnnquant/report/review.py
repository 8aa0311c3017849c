"""A last look at a converted program, before it is handed to the user."""

from xnnquant.backend.targets import Call
from xnnquant.errors import warn
from xnnquant.planning.decisions import decided_nodes
from xnnquant.program.program import FORWARD, Program
from xnnquant.program.simulation import simulate
from xnnquant.report.layer_error import measure_layers
from xnnquant.report.outputs import OutputReport, compare

POOR_DB, POOR_AGREEMENT = 12.0, 0.85
_FEWEST_CALLS = 4


def warn_of_a_poor_result(program: Program) -> None:
    if not any(decision.scheme for graph in program.graphs.values() for _, decision in decided_nodes(graph)):
        warn("Nothing was quantized, so the program is float. The report gives the reason for each layer.")
        return
    if program.settings.recovery.check_ranges is False or not program.calls:
        return
    order = [call.method for call in program.calls]
    calls = program.calls[: max(*map(order.index, order), _FEWEST_CALLS - 1) + 1]  # each method's first is among them
    if program.scored:
        calls = [Call(FORWARD, sample) for sample in program.scored.samples[:_FEWEST_CALLS]]
    outputs = _simulated(program, calls)
    if program.samples and any(output.sqnr is None for output in outputs):  # a few classes say little
        outputs = _simulated(program, calls := [Call(FORWARD, sample) for sample in program.samples])
    if poor := next(filter(_is_poor, outputs), None):
        errors = measure_layers(program.float_graphs, program.graphs, calls[: max(_FEWEST_CALLS, len(order))])
        worst = ", ".join(repr(name) for _, name in sorted(errors, key=lambda layer: errors[layer].own_sqnr)[:3])
        figure = f"{poor.sqnr:.1f} dB" if poor.sqnr is not None else f"{poor.agreement:.0%} agreement"
        warn(
            f"The quantized output is poor: {figure} against float in {poor.name!r}, on {poor.samples} of the "
            f"calibration samples. The worst layers are {worst}. Print the report, keep those in float with "
            "set_module_name(name, None), or use tune."
        )


def _simulated(program: Program, calls: list[Call]) -> list[OutputReport]:
    results = simulate(program.float_graphs, calls), simulate(program.graphs, calls)
    return compare(program, calls, *results, is_held_out=False)


def _is_poor(output: OutputReport) -> bool:
    if output.sqnr is not None:
        return not output.sqnr >= POOR_DB
    wrong = 1 - (output.agreement or 0)
    return wrong > 1 - POOR_AGREEMENT and (wrong * output.samples > 1.01 or wrong > 0.5)  # one may be a near tie
