"""How many instructions a call takes on an emulated Arm processor. That is repeatable, and is no latency."""

import dataclasses
import hashlib
import subprocess
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import executorch.runtime

from xnnquant.annotation.planning.decisions import decided_nodes
from xnnquant.files import cache_entry, replacing
from xnnquant.graph import marks
from xnnquant.graph.attributes import copy_graph
from xnnquant.hub.result import TaskResult
from xnnquant.runtime.executorch_private import parse_program
from xnnquant.runtime.targets import Call, arm_runner
from xnnquant.runtime.targets.arm import EmulatedArm

PROCESSOR = "cortex-a76"
WITHOUT_FLOAT16 = "without_float16.pte"  # the file of `without_float16`, beside a task's program
_PLANNING_VANISHES = 1000  # millions
_BEFORE_THE_STEPS = 2**64 - 1  # the position that steps.cpp gives to the start of a call


class Counted(NamedTuple):
    millions: float  # of the last call
    outputs: list[list[Any]]  # of each call
    steps: Counter[int]  # the last call's instructions, by the position of each step in its method


def millions(program: bytes, calls: Sequence[Call], *, with_llama: bool = False) -> float:
    return run(program, calls, with_llama=with_llama).millions


def run(program: bytes, calls: Sequence[Call], *, with_llama: bool = False) -> Counted:
    """Count the last call. A method's first call also plans its memory, which counts only in a small program.

    `with_llama` lets a program run that calls the llama:: operators, and leaves their work out of the count.
    """
    preloaded = [_arm_library("steps.cpp")]
    if with_llama:
        preloaded.append(_arm_library("no_attention.cpp"))
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "counts")
        options = ["-plugin", f"{_library('count.c', 'cc')},log={log}"]
        options += ["-E", f"LD_PRELOAD={':'.join(map(str, preloaded))}"]
        outputs = EmulatedArm(PROCESSOR, options).run(program, calls, expected_seconds=1)
        *step_counts, total = log.read_text().splitlines()[-1].split()
    steps = Counter[int]()
    for mark in step_counts:
        position, count = mark.split(":")
        steps[int(position)] += int(count)
    del steps[_BEFORE_THE_STEPS]
    return Counted(int(total) / 1e6, outputs, steps)


def without_float16(result: TaskResult) -> bytes:
    """The same program, with each float16 operator in float32. Its caches are stored as they were."""
    methods = {}
    for name, method in result._program.methods.items():
        graph = copy_graph(method.graph)
        for node, decision in decided_nodes(graph):
            node.meta[marks.DECISION] = dataclasses.replace(decision, is_half=False)
        methods[name] = dataclasses.replace(method, graph=graph)
    return dataclasses.replace(result._program, methods=methods).build(verify=False).program


def outside_the_delegates(program: bytes, counted: Counted, method: str = "forward") -> dict[str, float]:
    """The millions of each operator, the most first. It is named with the largest shape of its last tensor."""
    (plan,) = [plan for plan in parse_program(program).execution_plan if plan.name == method]
    (chain,) = plan.chains
    found = Counter[str]()
    for position, count in counted.steps.items():
        step = chain.instructions[position].instr_args
        if hasattr(step, "op_index"):
            values = [plan.values[index].val for index in step.args]
            shapes = [list(value.sizes) for value in values if hasattr(value, "sizes")]
            name = plan.operators[step.op_index].name
            found[f"{name} {shapes[-1]}" if shapes else name] += count
        elif not hasattr(step, "delegate_index"):
            found[type(step).__name__] += count
    return {name: count / 1e6 for name, count in found.most_common()}


def _library(source_name: str, compiler: str, *flags: str | Path) -> Path:
    """A file of this folder as a shared library, which is compiled once into the user's cache."""
    source = Path(__file__).with_name(source_name)
    digest = hashlib.sha256(source.read_bytes() + str(flags).encode()).hexdigest()[:12]
    built = cache_entry(f"{source.stem}-{digest}.so")
    if not built.exists():
        with replacing(built) as scratch:
            subprocess.run([compiler, "-O2", "-shared", "-fPIC", source, "-o", scratch, *flags], check=True)
    return built


def _arm_library(source_name: str) -> Path:
    headers = Path(executorch.runtime.__file__).parents[1] / "include"
    libraries = arm_runner.built_runner().parent
    includes = ["-I", headers, "-I", headers / "executorch/runtime/core/portable_type/c10"]
    linking = ["-L", libraries, f"-Wl,-rpath,{libraries}", "-lexecutorch"]
    flags = ["-std=c++17", "-w", "-DC10_USING_CUSTOM_GENERATED_MACROS", *includes, *linking]
    return _library(source_name, arm_runner.COMPILER, *flags)


def of_one_call(program: bytes, call: Call, *, with_llama: bool = False) -> float:
    return run_some(program, [call, call], with_llama=with_llama).millions


def run_some(program: bytes, calls: Sequence[Call], *, with_llama: bool = False) -> Counted:
    """All of these calls, or only the first where that is long."""
    first = run(program, calls[:1], with_llama=with_llama)
    return first if first.millions > _PLANNING_VANISHES else run(program, calls, with_llama=with_llama)
