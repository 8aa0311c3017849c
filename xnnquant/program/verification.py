"""The last step of lowering: do with the program what an app will, and compare that with the converted graphs.

Those were compared with the model before. So an error here is the runtime's or the lowering's.
"""

import contextlib
from collections.abc import Mapping, Sequence

from xnnquant.backend.lowering import Lowered
from xnnquant.backend.runtime import input_capacities
from xnnquant.backend.summary import needs_shared_arenas
from xnnquant.backend.targets import Call, Target
from xnnquant.capture.reference import Outputs
from xnnquant.capture.signature import Signature, TensorInput, Variable, is_variable
from xnnquant.errors import ProgramError, warn
from xnnquant.program import calls
from xnnquant.program.comparison import Expectation
from xnnquant.program.method import Method
from xnnquant.program.truth import AT_SIZE_ONE, Truth


def verify(lowered: Lowered, methods: Mapping[str, Method], truth: Truth, targets: Sequence[Target]) -> None:
    if len(lowered.data_files) > 1:
        raise ProgramError(
            f"The program has {len(lowered.data_files)} files of external constants, and ExecuTorch's Python runtime "
            "loads only one. Give all constants one tag, or pass verify=False."
        )
    for name, method in methods.items():
        _check_capacities(lowered.program, name, method.signature)
    if uncalled := methods.keys() - {call.method for sequence in truth.checked for call in sequence.calls}:
        raise ProgramError(f"{min(uncalled)!r} fails on the example inputs, so its program cannot be verified.")
    for sequence in truth.checked:
        _run_everywhere(lowered, methods, sequence.calls, targets)
    try:
        _run_everywhere(lowered, methods, truth.below.calls, targets)
    except ProgramError as error:
        warn(
            "The program's variable sizes start at 2, and the runtime does not check that, so the app must not pass a "
            f"size of 1. With one: {str(error).splitlines()[0]}"
        )


def _check_capacities(program: bytes, method: str, signature: Signature) -> None:
    """Lowering traces the graph again, and may narrow a variable size without a word."""
    positions = [position for position, spec in enumerate(signature.inputs) if is_variable(spec)]
    for position, capacity in zip(
        positions, input_capacities(program, method, positions) if positions else (), strict=True
    ):
        spec = signature.inputs[position]
        for dim, (size, room) in enumerate(zip(spec.sizes, capacity, strict=True)):
            if isinstance(size, Variable) and room < size.largest:
                raise ProgramError(
                    f"Dimension {dim} of {spec.name!r} was to be {size}, and ExecuTorch's lowering has limited it to "
                    f"{room}. Nothing was written. Give its Dim that max, or try example inputs of the largest size."
                )
            if isinstance(size, Variable) and not size.high:
                warn(
                    f"Dimension {dim} of {spec.name!r} has no upper bound, so the program has room for the largest "
                    f"that was seen, {room}, and refuses more. Give its Dim a max."
                )


def run_as_apps_do(
    target: Target, program: bytes, sequence: Sequence[Call], data: bytes | None, seconds: float
) -> list[list[Outputs]]:
    """The results under each loader. Methods that share state may refuse a default `Module`, but not be wrong there."""
    is_several = len({call.method for call in sequence}) > 1
    results = [target.run(program, sequence, data=data, expected_seconds=seconds, shares_arenas=is_several or None)]
    with contextlib.suppress(*[ProgramError] * (is_several and needs_shared_arenas(program))):
        if is_several:
            results.append(target.run(program, sequence, data=data, expected_seconds=seconds, shares_arenas=False))
    return results


def _run_everywhere(
    lowered: Lowered, methods: Mapping[str, Method], sequence: Sequence[Call], targets: Sequence[Target]
) -> None:
    if not sequence:
        return
    sources = {name: method.source for name, method in methods.items()}
    graphs = {name: method.graph for name, method in methods.items()}
    expectation = Expectation(graphs, {name: source.graph for name, source in sources.items()}, sequence)
    inputs = [spec for method in methods.values() for spec in method.signature.inputs]
    hints = ""
    if any(isinstance(spec, TensorInput) and spec.is_channels_last for spec in inputs):
        hints = "\nAn example input is channels-last, which some of ExecuTorch's kernels lack. Pass a contiguous one."
    data = next(iter(lowered.data_files.values()), None)
    for target in targets:
        try:
            runs = run_as_apps_do(target, lowered.program, sequence, data, expectation.seconds)
        except ProgramError as error:
            at_one = f"\n{AT_SIZE_ONE}" * any(calls.sizes_at_one(sources, call) for call in sequence)
            raise ProgramError(
                f"{error}\n{calls.list_sizes(sequence)}Nothing was written. If the program needs kernels that "
                f"exist only in your app, pass verify=False.{hints}{at_one}"
            ) from None
        if fault := next(filter(None, map(expectation.fault_in, runs)), None):
            call = sequence[fault.call]
            at_one = f"\n{AT_SIZE_ONE}" * bool(calls.sizes_at_one(sources, call))
            raise ProgramError(
                f"The program disagrees with the converted graph on {target.name}: in call {fault.call + 1}, on "
                f"{calls.describe(call.inputs)}, output {fault.output} of {call.method!r} {fault.what}.\n"
                "This is a fault of the delegate or of xnnquant, and nothing was written. To find the layer, keep "
                f"parts of the model in float with set_module_name(name, None).{hints}{at_one}"
            )
