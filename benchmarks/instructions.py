"""How many instructions a call takes on an emulated Arm processor. That is repeatable, and is no latency."""

import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from xnnquant.backend.targets import Call
from xnnquant.backend.targets.arm import EmulatedArm

PROCESSOR = "cortex-a76"
_PLANNING_VANISHES = 1000  # millions


def millions(program: bytes, calls: Sequence[Call]) -> float:
    """Those of the last call. A method's first call also plans its memory, which counts only in a small program."""
    with tempfile.TemporaryDirectory() as folder:
        plugin, log = Path(folder, "count.so"), Path(folder, "counts")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", Path(__file__).with_name("count.c"), "-o", plugin], check=True)
        EmulatedArm(PROCESSOR, ["-plugin", f"{plugin},log={log}"]).run(program, calls, expected_seconds=1)
        return int(log.read_text().split()[-1]) / 1e6


def of_one_call(program: bytes, call: Call) -> float:
    first = millions(program, [call])
    return first if first > _PLANNING_VANISHES else millions(program, [call, call])
