"""How many instructions a call takes on an emulated Arm processor. That is repeatable, and is no latency."""

import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import executorch.runtime

from xnnquant.runtime.targets import Call, arm_runner
from xnnquant.runtime.targets.arm import EmulatedArm

PROCESSOR = "cortex-a76"
_PLANNING_VANISHES = 1000  # millions


class Counted(NamedTuple):
    millions: float  # of the last call
    outputs: list[list[Any]]  # of each call


def millions(program: bytes, calls: Sequence[Call], *, with_llama: bool = False) -> float:
    return run(program, calls, with_llama=with_llama).millions


def run(program: bytes, calls: Sequence[Call], *, with_llama: bool = False) -> Counted:
    """Count the last call. A method's first call also plans its memory, which counts only in a small program.

    `with_llama` lets a program run that calls the llama:: operators, and leaves their work out of the count.
    """
    with tempfile.TemporaryDirectory() as folder:
        plugin, log = Path(folder, "count.so"), Path(folder, "counts")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", Path(__file__).with_name("count.c"), "-o", plugin], check=True)
        options = ["-plugin", f"{plugin},log={log}"]
        options += ["-E", f"LD_PRELOAD={_without_attention(Path(folder))}"] if with_llama else []
        outputs = EmulatedArm(PROCESSOR, options).run(program, calls, expected_seconds=1)
        return Counted(int(log.read_text().split()[-1]) / 1e6, outputs)


def _without_attention(folder: Path) -> Path:
    headers, libraries = Path(executorch.runtime.__file__).parents[1] / "include", arm_runner.built_runner().parent
    source, built = Path(__file__).with_name("no_attention.cpp"), folder / "no_attention.so"
    includes = ["-I", headers, "-I", headers / "executorch/runtime/core/portable_type/c10"]
    linking = ["-shared", "-fPIC", "-L", libraries, f"-Wl,-rpath,{libraries}", "-lexecutorch"]
    flags = ["-std=c++17", "-w", "-DC10_USING_CUSTOM_GENERATED_MACROS", *includes, *linking]
    subprocess.run([arm_runner.COMPILER, source, "-o", built, *flags], check=True)
    return built


def of_one_call(program: bytes, call: Call, *, with_llama: bool = False) -> float:
    return run_some(program, [call, call], with_llama=with_llama).millions


def run_some(program: bytes, calls: Sequence[Call], *, with_llama: bool = False) -> Counted:
    """All of these calls, or only the first where that is long."""
    first = run(program, calls[:1], with_llama=with_llama)
    return first if first.millions > _PLANNING_VANISHES else run(program, calls, with_llama=with_llama)
