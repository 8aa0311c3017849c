"""The bar that a program's accuracy must clear. Conversion warns of a miss, and saving refuses it."""

import math
from collections.abc import Callable, Sequence

from xnnquant.errors import ConfigError, ProgramError, warn
from xnnquant.graph.closeness import RUINED_DB
from xnnquant.program.accuracy import OutputError
from xnnquant.program.program import Program
from xnnquant.program.simulation import simulate
from xnnquant.program.truth import Truth
from xnnquant.report.layer_error import measure_layers
from xnnquant.report.outputs import output_reports

_RUINED_AGREEMENT = 0.85
_FIRST_CALLS = 4
_BEYOND_NEAR_TIES = 4  # times the error that near ties alone cause


def check_min_sqnr(min_sqnr: object) -> None:
    is_number = isinstance(min_sqnr, int | float) and not isinstance(min_sqnr, bool) and not math.isnan(min_sqnr)
    if min_sqnr is not None and not is_number:
        raise ConfigError(f"min_sqnr={min_sqnr!r} must be a number of decibels, such as 20.")


def shortfall(
    errors: Sequence[OutputError],
    truth: Truth,
    min_sqnr: float | None,
    near_ties: Callable[[], Sequence[OutputError]] = list,
) -> str | None:
    """In words, the first output that misses the bar.

    `near_ties` gives the errors of a float model that settles its rankings otherwise. Where that is as far off, as
    after a top-k, the elements cannot be paired, and the figure shows no harm.
    """
    for output in output_reports(errors, truth) if min_sqnr is not None else ():
        if output.sqnr is not None and min_sqnr is not None and not output.sqnr >= min_sqnr:
            return f"{output.sqnr:.1f} dB against the model in {output.name!r}, and min_sqnr is {min_sqnr:g}"
    if truth.basis == "example" or (min_sqnr is not None and min_sqnr < RUINED_DB):
        return None
    everything = range(len(truth.scored.calls))
    for calls in (range(truth.unseen), everything, set(everything) - truth.loud):  # a loud sample hides the others
        ruined = [found for each in errors if (found := each.among(calls)) and _is_ruined(found)]
        excuses = {each.name: each.among(calls) for each in (near_ties() if ruined else ())}
        for error in ruined:
            excuse = excuses.get(error.name)
            if not excuse or error.powers[:, 1].sum() > _BEYOND_NEAR_TIES * excuse.powers[:, 1].sum():
                figure = f"{error.sqnr:.1f} dB" if error.is_float else f"{error.agreement:.0%} agreement"
                return f"{figure} against the model in {error.name!r}, on {len(error.calls)} {truth.basis} samples"
    return None


def _is_ruined(error: OutputError) -> bool:
    if error.is_float:
        return not error.sqnr >= RUINED_DB
    is_one_tie = error.powers[:, 1].sum() <= 1 and error.agreement >= 0.5
    return error.agreement < _RUINED_AGREEMENT and not is_one_tie


def _shortfall_of(program: Program, errors: Sequence[OutputError], min_sqnr: float | None) -> str | None:
    calls = program.truth.scored.calls
    return shortfall(
        errors, program.truth, min_sqnr, lambda: program.errors(simulate(program.float_graphs, calls, noise_seed=0))
    )


def _causes(program: Program) -> str:
    errors = measure_layers(program.float_graphs, program.graphs, program.truth.first_calls)
    worst = ", ".join(repr(name) for _, name in sorted(errors, key=lambda layer: errors[layer].own_sqnr)[:3])
    advice = "Print the report, keep those in float with set_module_name(name, None), or use tune. "
    return program.truth.outlier + f"The worst layers are {worst}. {advice}" * bool(worst)


def require_accuracy(program: Program, errors: Sequence[OutputError], min_sqnr: float | None) -> None:
    if missed := _shortfall_of(program, errors, min_sqnr):
        raise ProgramError(
            f"The program is too inaccurate: {missed}. {_causes(program)}Nothing was written. To accept it as it is, "
            "pass a lower min_sqnr."
        )


def warn_of_a_poor_result(program: Program) -> None:
    if not program.is_quantized:
        warn("Nothing was quantized, so the program is float. The report gives the reason for each layer.")
        return
    calls = program.truth.scored.calls if program.truth.basis != "example" and not program.fault else ()
    errors = program.errors(simulate(program.graphs, calls[:_FIRST_CALLS]))
    if any(not each.is_float or _is_ruined(each) for each in errors):  # a few classes say little
        errors = program.errors(simulate(program.graphs, calls))
    if missed := _shortfall_of(program, errors, None):
        warn(f"The quantized output is poor: {missed}. {_causes(program)}It will not be saved without a min_sqnr.")
