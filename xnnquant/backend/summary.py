"""What a `.pte` holds, and so what an app must link to run it."""

from collections import Counter
from dataclasses import dataclass

from xnnquant.backend import executorch_private
from xnnquant.backend.stack import check_stack
from xnnquant.errors import FileFormatError, summary

_BACKEND_LIBRARIES = {"XnnpackBackend": "xnnpack_backend"}
_KERNEL_LIBRARIES = {
    "aten": "portable_ops_lib",
    "dim_order_ops": "portable_ops_lib",
    "quantized_decomposed": "quantized_ops_lib",
    "llama": "custom_ops",
    "executorch_prim": None,  # part of the core runtime
}
_SIZE_ARITHMETIC = ("aten::sym_size", "aten::sym_numel", "aten::_local_scalar_dense")


@dataclass(frozen=True)
class ProgramSummary:
    bytes: int
    methods: list[str]
    delegates: int
    operators_outside: dict[str, int]  # how often each is called
    libraries: list[str]

    def __str__(self) -> str:
        outside = ", ".join(f"{name} x{count}" for name, count in self.operators_outside.items())
        return (
            f"Program: {self.bytes / 1e6:.2f} MB, {self.delegates} delegate{'s' * (self.delegates != 1)}\n"
            f"Operators outside the delegates: {outside or 'none'}\n"
            f"Kernel libraries to link: {', '.join(self.libraries) or 'none'}"
        )


def summarize(program: bytes) -> ProgramSummary:
    check_stack()
    if program[4:6] != b"ET":
        raise FileFormatError("This is not an ExecuTorch program: it lacks the 'ET' header. Pass a .pte file.")
    try:
        plans = executorch_private.parse_program(program).execution_plan
    except Exception as error:
        raise FileFormatError(f"The program is damaged or cut short. Write it again. {summary(error)}") from error
    calls = Counter(
        plan.operators[instruction.instr_args.op_index].name
        for plan in plans
        for chain in plan.chains
        for instruction in chain.instructions
        if hasattr(instruction.instr_args, "op_index")
    )
    backends = [delegate.id for plan in plans for delegate in plan.delegates]
    spaces = {name.partition("::")[0] for name in calls if name not in _SIZE_ARITHMETIC}
    libraries = {_KERNEL_LIBRARIES.get(space, f"your kernels for {space}::") for space in spaces}
    libraries |= {_BACKEND_LIBRARIES.get(backend, backend) for backend in backends}
    names = [plan.name for plan in plans]
    return ProgramSummary(
        len(program), names, len(backends), dict(sorted(calls.items())), sorted(filter(None, libraries))
    )
