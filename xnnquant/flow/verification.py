"""The last step of lowering: run the program, and compare it with the converted graph.

Rounding is chaotic: a one-step difference in an early layer changes later roundings, until the
program differs from its graph about as much as the graph does from the float model. So that
distance sets the tolerance.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xnnquant.backend.runtime import input_capacities
from xnnquant.backend.sandbox import run_isolated
from xnnquant.errors import ProgramError, warn
from xnnquant.flow.signature import Flat, Signature, TensorInput, Variable, is_variable

NOISE_FACTOR = 2.0  # times the RMS distance between the graph and the float model
SIGNAL_SHARE = 0.03  # plus this share of the graph's RMS output


@dataclass(frozen=True)
class Probe:
    """One sample, and the flat outputs that the float model and the converted graph give for it."""

    inputs: Flat
    float_outputs: list[Any]
    graph_outputs: list[Any]


def verify(program: bytes, method: str, probes: Sequence[Probe], signature: Signature) -> None:
    advice = "Nothing was written. If the program needs kernels that exist only in your app, pass verify=False."
    layout = ""
    if any(isinstance(spec, TensorInput) and spec.is_channels_last for spec in signature.inputs):
        layout = "\nAn example input is channels-last, which some of ExecuTorch's kernels lack. Pass a contiguous one."
    try:
        results = run_isolated(program, method, [probe.inputs for probe in probes])
    except ProgramError as error:
        raise ProgramError(f"{error}\n{advice}{layout}") from None
    for probe, outputs in zip(probes, results, strict=True):
        outputs = outputs[len(outputs) - len(probe.graph_outputs) :]  # changed inputs are returned first
        for index, triple in enumerate(zip(outputs, probe.graph_outputs, probe.float_outputs, strict=True)):
            if fault := disagreement(*triple):
                raise ProgramError(
                    f"The program disagrees with the converted graph: output {index} of {method!r} {fault}. "
                    "This is a fault of the delegate or of xnnquant, and nothing was written. To find the layer, "
                    "keep parts of the model in float with set_module_name(name, None)." + layout
                )


def check_capacity(program: bytes, method: str, signature: Signature) -> None:
    """Lowering traces the graph again, and may narrow a dynamic size without a word."""
    inputs = {position: spec for position, spec in enumerate(signature.inputs) if is_variable(spec)}
    capacities = input_capacities(program, method, list(inputs)) if inputs else []
    for spec, capacity in zip(inputs.values(), capacities, strict=True):
        for dim, (size, room) in enumerate(zip(spec.sizes, capacity, strict=True)):
            if isinstance(size, Variable) and not size.high:
                warn(
                    f"Dimension {dim} of {spec.name!r} has no upper bound, so the program has room for the example's "
                    f"{room}, and refuses more. Give its Dim a max."
                )
            elif isinstance(size, Variable) and size.high and room < size.factor * size.high + size.offset:
                warn(
                    f"Dimension {dim} of {spec.name!r} was to be {size}, and ExecuTorch's lowering has limited it "
                    f"to {room}. Larger inputs will be refused. Example inputs of the largest size may avoid that."
                )


def disagreement(actual: Any, expected: Any, in_float: Any) -> str | None:
    if not isinstance(expected, Tensor):
        return None
    if not isinstance(actual, Tensor):
        return f"is a {type(actual).__name__}, and not a tensor"
    if (actual.dtype, actual.dim()) != (expected.dtype, expected.dim()):
        return f"is {actual.dtype} {list(actual.shape)}, and not {expected.dtype} {list(expected.shape)}"
    if expected.shape != in_float.shape:  # its size depends on the data, and so on the rounding
        return None
    if actual.shape != expected.shape:
        return f"has the shape {list(actual.shape)}, and not {list(expected.shape)}"
    if not expected.is_floating_point() or not expected.numel():  # a near tie may flip an index either way
        return None
    finite = expected.isfinite() & in_float.isfinite()
    if not actual[finite].isfinite().all():
        return "has NaN or infinite values"
    actual, expected, in_float = (tensor[finite].double() for tensor in (actual, expected, in_float))
    error, size = float(torch.dist(actual, expected)), float(expected.norm())
    allowed = NOISE_FACTOR * float(torch.dist(expected, in_float)) + SIGNAL_SHARE * size + 1e-6
    return (
        None
        if error <= allowed
        else f"is off by {error:.3g}, against a size of {size:.3g} and a tolerance of {allowed:.3g}"
    )
