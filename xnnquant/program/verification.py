"""The last step of lowering: do with the program what an app will, and compare that with the converted graphs."""

from collections.abc import Mapping, Sequence

from xnnquant.backend.lowering import Lowered
from xnnquant.backend.runtime import input_capacities
from xnnquant.backend.targets import Call, Target
from xnnquant.capture.signature import Flat, Signature, TensorInput, Variable, is_variable
from xnnquant.errors import ProgramError, warn
from xnnquant.graph.attributes import state_paths
from xnnquant.program import calls
from xnnquant.program.comparison import Expectation
from xnnquant.program.method import Method

Capacities = Mapping[int, Sequence[int]]


def verify(
    lowered: Lowered, methods: Mapping[str, Method], recorded: Sequence[Call], targets: Sequence[Target]
) -> None:
    if len(lowered.data_files) > 1:
        raise ProgramError(
            f"The program has {len(lowered.data_files)} files of external constants, and ExecuTorch's Python runtime "
            "loads only one. Give all constants one tag, or pass verify=False."
        )
    capacities = {name: _capacities(lowered.program, name, method.signature) for name, method in methods.items()}
    has_state = any(state_paths(method.graph) for method in methods.values())
    examples = {name: method.source.example for name, method in methods.items()}
    samples = calls.sample_calls(recorded, examples, has_state=has_state)
    samples = [call for call in samples if _fits(call.inputs, capacities[call.method])]
    from_one, from_two = (_size_calls(methods, samples, capacities, from_one=flag) for flag in (True, False))
    if has_state:  # made-up calls would fill a cache, so they get a load of their own
        _run_everywhere(lowered, methods, samples, targets, is_whole=True)
    then = [] if has_state else samples
    try:
        _run_everywhere(lowered, methods, from_one + then, targets, is_whole=not has_state)
    except ProgramError as error:
        if [calls.describe(call.inputs) for call in from_one] == [calls.describe(call.inputs) for call in from_two]:
            raise
        _run_everywhere(lowered, methods, from_two + then, targets, is_whole=not has_state)
        warn(
            "The program is right only where each variable size is at least 2, so the app must not pass a size of 1. "
            f"With one: {str(error).splitlines()[0]}"
        )
    for name, method in methods.items():
        _warn_of_narrowed_sizes(method.signature, capacities[name])


def _capacities(program: bytes, method: str, signature: Signature) -> Capacities:
    positions = [position for position, spec in enumerate(signature.inputs) if is_variable(spec)]
    return dict(zip(positions, input_capacities(program, method, positions), strict=True)) if positions else {}


def _size_calls(
    methods: Mapping[str, Method], samples: Sequence[Call], capacities: Mapping[str, Capacities], *, from_one: bool
) -> list[Call]:
    first = {call.method: call.inputs for call in reversed(samples)}
    return [
        Call(name, inputs)
        for name, method in methods.items()
        for inputs in calls.size_calls(
            method.signature, first.get(name, method.source.example), capacities[name], from_one=from_one
        )
    ]


def _fits(inputs: Flat, capacities: Capacities) -> bool:
    return all(
        size <= room
        for position, capacity in capacities.items()
        for size, room in zip(inputs[position].shape, capacity, strict=True)
    )


def _run_everywhere(
    lowered: Lowered, methods: Mapping[str, Method], sequence: list[Call], targets: Sequence[Target], *, is_whole: bool
) -> None:
    """With `is_whole`, the sequence must call every method."""
    if not sequence:
        return
    graphs = {name: method.graph for name, method in methods.items()}
    expectation = Expectation(graphs, {name: method.source.graph for name, method in methods.items()}, sequence)
    if is_whole and (uncalled := methods.keys() - {call.method for call in expectation.calls}):
        raise ProgramError(
            f"The converted graph of {min(uncalled)!r} fails on the example inputs, so its program cannot be "
            "verified. Call result.module on them to see why."
        )
    inputs = [spec for method in methods.values() for spec in method.signature.inputs]
    layout = ""
    if any(isinstance(spec, TensorInput) and spec.is_channels_last for spec in inputs):
        layout = "\nAn example input is channels-last, which some of ExecuTorch's kernels lack. Pass a contiguous one."
    data = next(iter(lowered.data_files.values()), None)
    for target in targets:
        try:
            results = target.run(lowered.program, expectation.calls, data=data, expected_seconds=expectation.seconds)
        except ProgramError as error:
            raise ProgramError(
                f"{error}\n{_list_sizes(expectation.calls)}Nothing was written. If the program needs kernels that "
                f"exist only in your app, pass verify=False.{layout}"
            ) from None
        if fault := expectation.fault_in(results):
            method, given = expectation.calls[fault.call]
            raise ProgramError(
                f"The program disagrees with the converted graph on {target.name}: in call {fault.call + 1}, on "
                f"{calls.describe(given)}, output {fault.output} of {method!r} {fault.what}.\nThis is a fault of the "
                "delegate or of xnnquant, and nothing was written. To find the layer, keep parts of the model in "
                f"float with set_module_name(name, None).{layout}"
            )


def _list_sizes(sequence: Sequence[Call]) -> str:
    sizes = [calls.describe(call.inputs) for call in sequence]
    numbered = "; ".join(f"{count}: {each}" for count, each in enumerate(sizes, 1))
    return f"The calls had the sizes {numbered}.\n" if len(set(sizes)) > 1 else ""


def _warn_of_narrowed_sizes(signature: Signature, capacities: Capacities) -> None:
    """Lowering traces the graph again, and may narrow a dynamic size without a word."""
    for position, capacity in capacities.items():
        spec = signature.inputs[position]
        for dim, (size, room) in enumerate(zip(spec.sizes, capacity, strict=True)):
            if isinstance(size, Variable) and not size.high:
                warn(
                    f"Dimension {dim} of {spec.name!r} has no upper bound, so the program has room for the example's "
                    f"{room}, and refuses more. Give its Dim a max."
                )
            elif isinstance(size, Variable) and room < size.largest:
                warn(
                    f"Dimension {dim} of {spec.name!r} was to be {size}, and ExecuTorch's lowering has limited it "
                    f"to {room}. Larger inputs will be refused. Example inputs of the largest size may avoid that."
                )
