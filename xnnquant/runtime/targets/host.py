"""This machine as a target. The program runs in another process, so that a native crash cannot end the caller's."""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from xnnquant.graph.scratch import trim_heap
from xnnquant.runtime.loading import phone_options
from xnnquant.runtime.summary import needs_llm_kernels, needs_shared_arenas
from xnnquant.runtime.targets import target
from xnnquant.runtime.targets.target import Call

_LLM_KERNELS = "executorch.extension.llm.custom_ops.custom_ops"
_BYTES_A_SECOND = 5e7  # of a language model, for a few short chats
_SLOWDOWN = 100  # against PyTorch, at worst: some portable kernels are that slow


class Turn(NamedTuple):
    """What an app gives a runner."""

    prompt: str | list[Any]  # a list of texts and pictures goes to `MultimodalRunner`
    max_new_tokens: int  # with none, the prompt is only stored


class Reply(NamedTuple):
    text: str
    prompt_tokens: int  # 0 where the prompt was only stored


class Seconds(NamedTuple):
    loads: Sequence[float]  # each from the file until all methods are ready
    calls: Sequence[float]  # of the first calls, as many as there was time for


class _Worker:
    """One long-lived process, since starting it costs seconds. A fork is unsafe beside torch's threads."""

    def __init__(self, first_folder: str | None) -> None:
        self.owner = os.getpid()
        search_path = os.pathsep.join(filter(None, [first_folder, *sys.path]))
        self.log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115  (closed in `stop`)
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=os.environ | {"PYTHONPATH": search_path},
        )
        atexit.register(self.stop)

    def is_usable(self) -> bool:
        return self.owner == os.getpid() and self.process.poll() is None

    def stop(self) -> None:
        if self.owner == os.getpid():
            self.process.kill()
            self.process.wait()
            for stream in (self.process.stdin, self.process.stdout, self.log):
                with contextlib.suppress(OSError):
                    stream.close()

    def ask(self, request: object, patience: float) -> Any:
        """The reply, or in words why there is none."""
        self.log.seek(0)
        self.log.truncate()
        is_late = threading.Event()

        def give_up() -> None:
            is_late.set()
            self.process.kill()

        watchdog = threading.Timer(patience, give_up)
        watchdog.start()
        try:
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self.process.wait()
            return target.hung(patience) if is_late.is_set() else target.crashed(status)
        except BaseException:
            self.stop()  # its reply would be taken for the next request's
            raise
        finally:
            watchdog.cancel()


class Host:
    """With a `folder` that holds another release of ExecuTorch, programs run on that one, with its default settings."""

    def __init__(self, folder: str | None = None) -> None:
        self.name = f"the ExecuTorch runtime in {folder}" if folder else "the ExecuTorch runtime"
        self._folder = folder
        self._lock = threading.RLock()
        self._worker: _Worker | None = None

    def start(self) -> _Worker:
        """Call this early, to let the process import torch while there is other work to do."""
        with self._lock:
            if self._worker is None or not self._worker.is_usable():
                self._worker = _Worker(self._folder)
            return self._worker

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
        request = data, shares_arenas, [tuple(call) for call in calls]
        return self._ask("call_methods", program, request, expected_seconds)

    def chat(self, program: bytes, tokenizer_json: str, chats: Sequence[Sequence[Turn]]) -> list[list[Reply]]:
        """The likeliest replies of ExecuTorch's runner, which is reset between the chats."""
        request = tokenizer_json, [[tuple(turn) for turn in turns] for turns in chats]
        replies = self._ask("chat", program, request, len(program) / _BYTES_A_SECOND)
        return [[Reply(*reply) for reply in each] for each in replies]

    def seconds(self, programs: Sequence[bytes], calls: Sequence[Call], data: bytes | None = None) -> list[Seconds]:
        """Of programs with the same methods, on one thread. `data` has the first one's external constants."""
        first, *others = programs
        request = data, needs_shared_arenas(first), [tuple(call) for call in calls], others
        expected = len(calls) + sum(map(len, programs)) / _BYTES_A_SECOND
        return [Seconds(*each) for each in self._ask("time_programs", first, request, expected)]

    def peak_bytes(
        self, program: bytes, calls: Sequence[Call], expected_seconds: float = 0, data: bytes | None = None
    ) -> int | None:
        """The most memory that an app's `Module` takes, from the file through these calls. Only Linux tells."""
        if not os.access("/proc/self/clear_refs", os.W_OK):
            return None
        request = data, needs_shared_arenas(program), [tuple(call) for call in calls]
        return self._ask("peak_memory", program, request, expected_seconds)[0]

    def _ask(self, job: str, program: bytes, arguments: tuple[Any, ...], expected_seconds: float) -> Any:
        libraries = [_LLM_KERNELS] if needs_llm_kernels(program) else []
        # From a file, as in an app, the runtime holds no weight once it has packed it.
        # Windows cannot delete a program that a failed job still has open.
        with self._lock, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = Path(folder, "model.pte")
            path.write_bytes(program)
            request = job, path, {} if self._folder else phone_options(), libraries, arguments
            worker = self.start()
            trim_heap()  # the worker may need that memory
            reply = worker.ask(request, target.LEAST_PATIENCE + _SLOWDOWN * expected_seconds)
            if isinstance(reply, str):
                worker.log.seek(0)
                error = target.failure(self, reply, worker.log.read())
                worker.stop()  # a load that failed halfway leaves its weights in the cache
                raise error
            return reply


HOST = Host()
