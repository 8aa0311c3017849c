"""What the user is told of a program that misses the bar. Conversion warns of it, and saving refuses it."""

from xnnquant.deploy.program import Program
from xnnquant.deploy.report.layer_error import measure_layers
from xnnquant.deploy.verification.verdict import Verdict
from xnnquant.engine.calibration.sample_counts import enough
from xnnquant.errors import ProgramError, warn

_FIRST_CALLS = 4


def require_accuracy(program: Program, verdict: Verdict, min_sqnr: float | None) -> None:
    if missed := verdict.shortfall(min_sqnr):
        raise ProgramError(
            f"The program is too inaccurate: {missed}. {_causes(program)}Nothing was written. To accept it as it is, "
            "pass a lower min_sqnr."
        )


def warn_of_a_poor_result(program: Program) -> None:
    if not program.is_quantized:
        warn("Nothing was quantized, so the program is float. The report gives the reason for each layer.")
    elif missed := simulated_ruin(program):
        warn(f"The quantized output is poor: {missed}. {_causes(program)}It will not be saved without a min_sqnr.")


def simulated_ruin(program: Program) -> str | None:
    """Without lowering. A few calls settle it for plain values, and decisions need all."""
    if program.fault or not program.truth.scored.calls:
        return None
    first = program.simulated_verdict(max(enough(graph, _FIRST_CALLS) for graph in program.float_graphs.values()))
    if not first.ruin and all(output.found is None for output in first.outputs):
        return None
    return program.simulated_verdict().ruin


def _causes(program: Program) -> str:
    if not program.truth.scored.calls:
        return ""
    causes = program.truth.outlier
    if program.truth.basis == "example":
        causes += "There was only the example to judge by. If it is made up, pass real samples. "
    errors = measure_layers(program.float_graphs, program.graphs, program.truth.first_calls)
    worst = ", ".join(repr(name) for _, name in sorted(errors, key=lambda layer: errors[layer].own_sqnr)[:3])
    if worst:
        causes += f"The worst layers are {worst}. Print the report, keep those in float with "
        causes += "set_module_name(name, None), or use tune. "
    return causes
