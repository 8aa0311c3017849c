"""A last look at a converted program, before it is handed to the user."""

from xnnquant.errors import warn
from xnnquant.planning.decisions import decided_nodes
from xnnquant.program.program import Program
from xnnquant.program.simulation import simulate
from xnnquant.report.layer_error import measure_layers, output_sqnr

POOR_DB = 12.0


def warn_of_a_poor_result(program: Program) -> None:
    if not any(decision.scheme for graph in program.graphs.values() for _, decision in decided_nodes(graph)):
        warn("Nothing was quantized, so the program is float. The report gives the reason for each layer.")
        return
    if program.settings.recovery.check_ranges is False or not program.calls:
        return
    order = [call.method for call in program.calls]
    calls = program.calls[: max(map(order.index, order)) + 1]  # up to each method's first
    pairs = zip(simulate(program.float_graphs, calls), simulate(program.graphs, calls), strict=True)
    sqnr = min((output_sqnr(exact, got) for exact, got in pairs if exact and got), default=POOR_DB)
    if not sqnr >= POOR_DB:
        errors = measure_layers(program.float_graphs, program.graphs, calls)
        worst = ", ".join(repr(name) for _, name in sorted(errors, key=lambda layer: errors[layer].own_sqnr)[:3])
        warn(
            f"The quantized output is poor: {sqnr:.1f} dB against float on a calibration sample. The worst layers "
            f"are {worst}. Print the report, keep those in float with set_module_name(name, None), or use tune."
        )
