"""An Arm processor as a target: ExecuTorch's aarch64 kernels, under qemu. Its name decides which XNNPACK picks."""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

from xnnquant.errors import ConfigError, closest
from xnnquant.runtime.summary import needs_shared_arenas
from xnnquant.runtime.targets import arm_runner, target, wire
from xnnquant.runtime.targets.target import Call

_SLOWDOWN = 3000  # against PyTorch, at worst: emulation of a slow portable kernel
_REFUSED = 3  # the runner's exit status when the runtime returns an error
# glibc then fills new memory with this byte's complement, so that reading it unset does not go well by luck.
_DIRTY_MEMORY = ("-E", "MALLOC_PERTURB_=165")
_PROCESSORS = (  # qemu's, for a host that needs no qemu to ask
    *(f"cortex-a{number}" for number in ("35", "53", "55", "57", "72", "76", "78ae", "710")),
    *("neoverse-n1", "neoverse-n2", "neoverse-v1", "a64fx", "max"),
)


def check_processor(name: str, known: Sequence[str] = _PROCESSORS, knower: str = "verify_on") -> None:
    if name.partition(",")[0] not in known or not name.isprintable():
        raise ConfigError(f"{knower} knows no 64-bit Arm processor {name!r}. The closest are {closest(name, known)}.")


class EmulatedArm:
    def __init__(self, processor: str, qemu_options: Sequence[str] = _DIRTY_MEMORY) -> None:
        """`processor` is qemu's name for it, with any properties: 'max,sme=off'.

        Other `qemu_options` replace the default ones, which would add to a count of instructions.
        """
        qemu = arm_runner.find_tool(arm_runner.QEMU)
        listing = subprocess.run([qemu, "-cpu", "help"], capture_output=True, text=True).stdout
        known = re.findall(r"^\s+(cortex-a[3-9]\d+|neoverse-\w+|a64fx|max)\b", listing, re.MULTILINE)
        check_processor(processor, known, "qemu")
        runner = arm_runner.built_runner()
        self.name = f"{processor} under qemu"
        self._command = [qemu, "-L", str(runner.with_name("system")), "-cpu", processor, *qemu_options, str(runner)]
        if (trial := subprocess.run(self._command, capture_output=True, text=True)).returncode:
            raise ConfigError(
                f"qemu cannot start the Arm runner as {processor!r}: {trial.stderr.strip()[-300:]}\n"
                f"Check the processor's properties, or delete {runner.parent} to have it built again."
            )

    def run(
        self,
        program: bytes,
        calls: Sequence[Call],
        *,
        data: bytes | None = None,
        expected_seconds: float = 0,
        shares_arenas: bool | None = None,
    ) -> list[list[Any]]:
        shares_arenas = needs_shared_arenas(program) if shares_arenas is None else shares_arenas
        patience = target.LEAST_PATIENCE + _SLOWDOWN * expected_seconds
        # The calls go through a pipe and the rest through files without a name, so no signal leaves any of it on disk.
        with contextlib.ExitStack() as stack:
            contents = [program, b""] if data is None else [program, b"", data]
            files = [stack.enter_context(_nameless_file(content)) for content in contents]
            descriptors = [file.fileno() for file in files]
            model_path, outputs_path, *data_paths = [f"/dev/fd/{each}" for each in descriptors]
            arguments = ["shared" if shares_arenas else "default", model_path, "/dev/stdin", outputs_path, *data_paths]
            self._emulate(arguments, descriptors, wire.encode_calls(calls), patience)
            return wire.decode_outputs(files[1].read())

    def _emulate(self, arguments: list[str], descriptors: list[int], calls: bytes, patience: float) -> None:
        import resource  # Windows lacks it, and qemu's user mode too

        command = [*self._command, *arguments]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, pass_fds=descriptors) as process:
            try:
                # A core file would hold the calls, so it is ruled out before they are sent.
                resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
                refusal, log = process.communicate(calls, patience)
            except subprocess.TimeoutExpired as late:
                raise target.failure(self, target.hung(patience), late.stderr or b"") from None
            finally:
                process.kill()
        if process.returncode and b"llama::" in log:
            raise ConfigError(
                "The program calls ExecuTorch's llama:: operators, which its aarch64 wheel has only for PyTorch, "
                "so the Arm runner lacks them. Leave verify_on out."
            )
        if process.returncode:
            cause = refusal.decode().strip() if process.returncode == _REFUSED else target.crashed(process.returncode)
            raise target.failure(self, cause, log)


@contextlib.contextmanager
def _nameless_file(content: bytes) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.flush()
        yield file
