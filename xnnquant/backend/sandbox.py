"""Run a program in another process, so that a native crash cannot end the caller's."""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from xnnquant.errors import ProgramError


class _Worker:
    """One long-lived process, since starting it costs seconds. A fork is unsafe beside torch's threads."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self.log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115  (closed in `stop`)
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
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

    def ask(self, request: object) -> Any:
        self.log.seek(0)
        self.log.truncate()
        try:
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            reply = pickle.load(self.process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self.process.wait()
            reply = f"the runtime crashed ({signal.Signals(-status).name if status < 0 else f'exit status {status}'})"
        except BaseException:
            self.stop()  # its reply would be taken for the next request's
            raise
        if isinstance(reply, str):
            self.log.seek(0)
            lines = self.log.read().decode(errors="replace").replace("\0", "").splitlines()
            said = [line for line in lines if line.strip() and "cpuinfo" not in line][-6:]
            raise ProgramError("\n".join([f"The program does not run on the ExecuTorch runtime: {reply}", *said]))
        return reply


_lock = threading.RLock()
_worker: _Worker | None = None


def start() -> _Worker:
    """Call this early, to let the process import torch while there is other work to do."""
    global _worker
    with _lock:
        if _worker is None or not _worker.is_usable():
            _worker = _Worker()
        return _worker


def run_isolated(program: bytes, method: str, samples: list[list[Any]]) -> list[list[Any]]:
    """The flat outputs for each list of flat inputs. Raises ProgramError if the program does not load or run."""
    with _lock:
        return start().ask((program, method, samples))
