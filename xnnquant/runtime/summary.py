"""What a `.pte` holds, and so how an app must link, load and call it."""

import contextlib
import struct
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from xnnquant.errors import FileFormatError, summary
from xnnquant.runtime import executorch_private
from xnnquant.runtime.arenas import SHARED_ARENA
from xnnquant.runtime.flatbuffer import Table
from xnnquant.runtime.releases import oldest_runtime
from xnnquant.runtime.stack import check_stack

DTYPES = {  # by ExecuTorch's ScalarType
    **dict(enumerate([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.half, torch.float])),
    **{7: torch.double, 9: torch.complex64, 10: torch.complex128, 11: torch.bool, 15: torch.bfloat16},
    **{27: torch.uint16, 28: torch.uint32, 29: torch.uint64},
}
_PLANS, _OPERATORS, _ARENA_SIZES = 1, 6, 8  # positions in the tables of program.fbs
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
    oldest_runtime: str | None = None  # the oldest ExecuTorch that loads it; None in an earlier release's pickle
    newest_features: tuple[str, ...] = ()  # what it uses that the release before that one lacks

    def __str__(self) -> str:
        outside = ", ".join(f"{name} x{count}" for name, count in self.operators_outside.items())
        cause = f", for {', '.join(self.newest_features)}" if self.newest_features else ""
        runtime = f"Oldest runtime: ExecuTorch {self.oldest_runtime}{cause}\n" if self.oldest_runtime else ""
        return (
            f"{runtime}Program: {self.bytes / 1e6:.2f} MB, {self.delegates} delegate{'s' * (self.delegates != 1)}\n"
            f"Operators outside the delegates: {outside or 'none'}\n"
            f"Kernel libraries to link: {', '.join(self.libraries) or 'none'}"
        )


@dataclass(frozen=True)
class TensorSpec:
    dtype: torch.dtype
    sizes: tuple[int, ...]  # the largest, if they may vary
    is_variable: bool  # a program records neither which sizes vary, nor their least values
    dim_order: tuple[int, ...]  # from the outermost in memory: (0, 2, 3, 1) is channels-last

    def __str__(self) -> str:
        order = f" in dim order {list(self.dim_order)}" * (list(self.dim_order) != sorted(self.dim_order))
        return f"{str(self.dtype).removeprefix('torch.')} {'up to ' * self.is_variable}{list(self.sizes)}{order}"


@dataclass(frozen=True)
class MethodSpec:
    inputs: tuple[TensorSpec | bool | int | float | str | None, ...]  # any but a tensor has the value that export saw
    output_count: int  # inputs that the method changes are among them, and come first

    def __str__(self) -> str:
        inputs = (str(each) if isinstance(each, TensorSpec) else repr(each) for each in self.inputs)
        return f"({', '.join(inputs)}) -> {self.output_count} output{'s' * (self.output_count != 1)}"


def method_specs(program: bytes) -> dict[str, MethodSpec]:
    """How each method of any `.pte` is called."""
    return {
        plan.name: MethodSpec(tuple(_input_spec(plan.values[index].val) for index in plan.inputs), len(plan.outputs))
        for plan in _plans(program)
    }


def _input_spec(item: Any) -> Any:
    if not hasattr(item, "sizes"):
        return float(item.double_val) if hasattr(item, "double_val") else next(iter(vars(item).values()), None)
    dtype = DTYPES.get(item.scalar_type) or getattr(torch, item.scalar_type.name.lower(), item.scalar_type.name)
    return TensorSpec(dtype, tuple(item.sizes), bool(item.shape_dynamism), tuple(item.dim_order))


def method_names(program: bytes) -> list[str]:
    return [plan.name for plan in _plans(program)]


def needs_llm_kernels(program: bytes) -> bool:
    """Whether any `.pte` calls a `llama::` operator. The loader says what is wrong with a damaged one."""
    with contextlib.suppress(struct.error):
        plans = Table.root(program).tables(_PLANS) if program[4:6] == b"ET" else []
        names = (operator.items(0, 1) for plan in plans for operator in plan.tables(_OPERATORS))
        return any(program.startswith(b"llama::", name.start, name.stop) for name in names)
    return False


def needs_shared_arenas(program: bytes) -> bool:
    """Whether two methods of any `.pte` use one buffer, which a default `Module` would give each a copy of."""
    with contextlib.suppress(struct.error):  # parsing it all takes long, and says better what is wrong with a file
        plans = Table.root(program).tables(_PLANS) if program[4:6] == b"ET" else []
        if plans and sum(any(plan.integers(_ARENA_SIZES, "<q")[SHARED_ARENA:][:1]) for plan in plans) < 2:
            return False
    return any(count > 1 for count in Counter(each for plan in _plans(program) for each in _state_of(plan)).values())


def _state_of(plan: Any) -> set[int]:
    """The offsets of the buffers that a method uses in the shared arena."""
    values = [each.val for each in plan.values]
    places = {index: getattr(each, "allocation_info", None) for index, each in enumerate(values)}
    offsets = {index: at.memory_offset for index, at in places.items() if at and at.memory_id == SHARED_ARENA}
    used = {*plan.outputs, *(index for step in _steps(plan) for index in getattr(step, "args", ()))}
    used.update(*(each.items for each in values if type(each).__name__.endswith("TensorList")))
    # A custom plan may put activations there too. Buffers come before the inputs, and a view has its buffer's offset.
    buffers = {offset for index, offset in offsets.items() if index < min(plan.inputs, default=len(values))}
    return buffers & {offsets[index] for index in used & offsets.keys()}


def describe_methods(program: bytes) -> str:
    """Each method's inputs, and the loader that the program needs."""
    loader = "any, such as the Module of Kotlin or Swift"
    if needs_shared_arenas(program):
        loader = "one with shared arenas, such as C++'s Module with share_memory_arenas=true, since methods share state"
    specs = method_specs(program)
    lines = [f"Methods: {', '.join(specs)}", *(f"  {name}{spec}" for name, spec in specs.items()), f"Loader: {loader}"]
    return "\n".join(lines)


def _plans(program: bytes) -> list[Any]:
    return _parsed(program).execution_plan


def _parsed(program: bytes) -> Any:
    check_stack()
    if program[4:6] != b"ET":
        raise FileFormatError("This is not an ExecuTorch program: it lacks the 'ET' header. Pass a .pte file.")
    try:
        return executorch_private.parse_program(program)
    except Exception as error:
        raise FileFormatError(f"The program is damaged or cut short. Write it again. {summary(error)}") from error


def _steps(plan: Any) -> list[Any]:
    return [instruction.instr_args for chain in plan.chains for instruction in chain.instructions]


def summarize(program: bytes) -> ProgramSummary:
    parsed = _parsed(program)
    plans = parsed.execution_plan
    calls = Counter(
        plan.operators[step.op_index].name for plan in plans for step in _steps(plan) if hasattr(step, "op_index")
    )
    backends = [delegate.id for plan in plans for delegate in plan.delegates]
    spaces = {name.partition("::")[0] for name in calls if name not in _SIZE_ARITHMETIC}
    libraries = {_KERNEL_LIBRARIES.get(space, f"your kernels for {space}::") for space in spaces}
    libraries |= {_BACKEND_LIBRARIES.get(backend, backend) for backend in backends}
    try:
        release, features = oldest_runtime(parsed)
    except (struct.error, IndexError) as error:
        raise FileFormatError("A delegate of the program is damaged. Write the program again.") from error
    return ProgramSummary(
        bytes=len(program),
        methods=[plan.name for plan in plans],
        delegates=len(backends),
        operators_outside=dict(sorted(calls.items())),
        libraries=sorted(filter(None, libraries)),
        oldest_runtime=release,
        newest_features=tuple(features),
    )
