"""Runs programs for `host.py`, as a script in a process of its own. It imports nothing of xnnquant."""

import ctypes
import importlib
import os
import pickle
import platform
import runpy
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

_PRIVATE = runpy.run_path(str(Path(__file__).parents[1] / "executorch_private.py"))
_LOADED = None  # what a job yields before its results
_LOADS, _FEWEST_CALLS, _SECONDS_OF_CALLS = 3, 4, 2.0
_M_PERTURB = -6  # in glibc's malloc.h
_DIRTY_BYTE = 165


def call_methods(
    path: Path, data: bytes | None, shares_arenas: bool, calls: list[tuple[str, list[Any]]]
) -> Iterator[Any]:
    file = _ProgramFile.beside(path, data, shares_arenas)
    program = _PRIVATE["LoadedProgram"](file.path, file.data_path, shares_arenas=shares_arenas)
    yield _LOADED
    for name, inputs in calls:
        yield program.run_method(name, inputs)


def chat(path: Path, tokenizer_json: str, chats: list[list[tuple[Any, int]]]) -> Iterator[Any]:
    from executorch.extension.llm import runner as llm

    tokenizer_path = path.with_name("tokenizer.json")
    tokenizer_path.write_text(tokenizer_json, encoding="utf-8")
    takes_parts = any(isinstance(prompt, list) for turns in chats for prompt, _ in turns)
    kind = llm.MultimodalRunner if takes_parts else llm.TextLLMRunner
    runner = kind(str(path), str(tokenizer_path))

    def reply(prompt: Any, count: int) -> tuple[str, int]:
        config, pieces, counts = llm.GenerationConfig(echo=False, max_new_tokens=count, temperature=0), list[str](), [0]
        if takes_parts:
            prompt = [(llm.make_text_input if isinstance(each, str) else llm.make_image_input)(each) for each in prompt]
        if count:
            runner.generate(prompt, config, pieces.append, lambda stats: counts.append(stats.num_prompt_tokens))
        else:
            runner.prefill(prompt) if takes_parts else runner.prefill(prompt, config)
        return "".join(pieces), counts[-1]

    yield _LOADED
    for turns in chats:
        yield [reply(*turn) for turn in turns]
        runner.reset()


class _ProgramFile(NamedTuple):
    """A program as an app has it."""

    path: str
    data_path: str | None
    shares_arenas: bool

    @staticmethod
    def beside(path: Path, data: bytes | None, shares_arenas: bool) -> "_ProgramFile":
        """Writes the program's external constants next to it."""
        if data is None:
            return _ProgramFile(str(path), None, shares_arenas)
        data_path = path.with_suffix(".ptd")
        data_path.write_bytes(data)
        return _ProgramFile(str(path), str(data_path), shares_arenas)

    def load_methods(self) -> Any:
        from executorch.runtime import Verification

        options = {"verification": Verification.Minimal}  # as in an app
        return _PRIVATE["LoadedProgram"](self.path, self.data_path, shares_arenas=True, options=options)

    def caller(self) -> Callable[[str, list[Any]], Any]:
        program = self.load_methods() if self.shares_arenas else _PRIVATE["LoadedProgram"](self.path, self.data_path)
        return program.run_method


def time_programs(
    path: Path, data: bytes | None, shares_arenas: bool, calls: list[Any], others: list[bytes]
) -> Iterator[Any]:
    """For each program, the seconds of its loads and of its first calls. They take turns, so noise hits all alike."""
    files = [_ProgramFile.beside(path, data, shares_arenas)]
    for index, content in enumerate(others):
        other_path = path.with_stem(str(index))
        other_path.write_bytes(content)
        files.append(_ProgramFile(str(other_path), None, shares_arenas))
    with _PRIVATE["one_thread"]():
        loads = [[_seconds_to_load(file) for file in files] for _ in range(_LOADS)]
        yield _LOADED
        times = list(_seconds_of_calls([file.caller() for file in files], calls))
    yield from zip(zip(*loads, strict=True), zip(*times, strict=True), strict=True)


def _seconds_to_load(file: _ProgramFile) -> float:
    _give_back_memory()
    return _seconds(file.load_methods)


def _seconds_of_calls(callers: list[Callable[..., Any]], calls: list[Any]) -> Iterator[list[float]]:
    """Until the time is up, and each method has had a few calls."""
    owed = Counter({name: min(count, _FEWEST_CALLS) for name, count in Counter(name for name, _ in calls).items()})
    deadline = time.monotonic() + _SECONDS_OF_CALLS
    for name, inputs in calls:
        yield [_seconds(call, name, inputs) for call in callers]
        owed[name] -= 1
        if time.monotonic() > deadline and not +owed:
            return


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    _kept = function(*arguments)  # freeing it is no part of the time
    return time.perf_counter() - start


def peak_memory(
    path: Path, data: bytes | None, shares_arenas: bool, calls: list[tuple[str, list[Any]]]
) -> Iterator[Any]:
    """What loading the file and making the calls adds to this process, at most."""
    file = _ProgramFile.beside(path, data, shares_arenas)
    _give_back_memory()
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
    before, call = _peak_bytes(), file.caller()
    yield _LOADED
    for name, inputs in calls:
        call(name, inputs)
    yield _peak_bytes() - before


def _give_back_memory() -> None:
    """An app's first load gets new pages. Freed ones would be quicker to use, and would not count as added."""
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def _dirty_new_memory(is_wanted: bool) -> None:
    """Then reading memory that was never set does not go well by luck. It costs time and pages."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_PERTURB, _DIRTY_BYTE if is_wanted else 0)


def _peak_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


_JOBS: dict[str, Callable[..., Iterator[Any]]] = {
    job.__name__: job for job in (call_methods, chat, time_programs, peak_memory)
}


def answer(
    job: str, path: Path, backend_options: dict[str, Any], libraries: list[str], arguments: tuple[Any, ...]
) -> list[Any] | str:
    """The program is gone when this returns, so the next one finds the weight cache empty."""
    from executorch.runtime import Runtime

    results = []
    try:
        for library in libraries:
            importlib.import_module(library)
        for backend, options in backend_options.items():
            Runtime.get().backend_registry.set_option(backend, options)
        _dirty_new_memory(_JOBS[job] in (call_methods, chat))
        for result in _JOBS[job](path, *arguments):
            results.append(result)  # their number says which step failed
    except Exception as error:
        return f"{f'call {len(results)}' if results else 'loading'} failed. {type(error).__name__}: {error}"
    return results[1:]


def _forbid_core_files() -> None:
    """One would hold the calls, which are the user's samples."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def main() -> None:
    _forbid_core_files()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the runtime prints must not mix with the replies
    import executorch.runtime  # noqa: I001  (the kernels need the runtime loaded first)
    import executorch.kernels.quantized  # noqa: F401

    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        pickle.dump(answer(*pickle.load(requests)), replies)
        replies.flush()
        _give_back_memory()  # the caller may need it while this process waits


if __name__ == "__main__":
    main()
