"""Runs programs for `host.py`, as a script in a process of its own. It imports nothing of xnnquant."""

import ctypes
import importlib
import os
import pickle
import runpy
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_PRIVATE = runpy.run_path(str(Path(__file__).parents[1] / "executorch_private.py"))
_LOADED = None  # what a job yields before its results


def call_methods(
    content: bytes, folder: Path, data: bytes | None, shares_arenas: bool, calls: list[tuple[str, list[Any]]]
) -> Iterator[Any]:
    from executorch.runtime import Runtime

    if shares_arenas:
        if data is not None:
            (folder / "model.ptd").write_bytes(data)
        program = Runtime.get().load_program(content, **({} if data is None else {"data_path": folder / "model.ptd"}))
        methods = {name: program.load_method(name) for name in sorted(program.method_names)}
    else:
        module = _PRIVATE["default_module"](content, data)
    yield _LOADED
    for name, inputs in calls:
        yield methods[name].execute(inputs) if shares_arenas else module.run_method(name, inputs)


def chat(content: bytes, folder: Path, tokenizer_json: str, chats: list[list[tuple[str, int]]]) -> Iterator[Any]:
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    (folder / "model.pte").write_bytes(content)
    (folder / "tokenizer.json").write_text(tokenizer_json, encoding="utf-8")
    runner = TextLLMRunner(str(folder / "model.pte"), str(folder / "tokenizer.json"))

    def reply(prompt: str, count: int) -> tuple[str, int]:
        config, pieces, counts = GenerationConfig(echo=False, max_new_tokens=count, temperature=0), list[str](), [0]
        if count:
            runner.generate(prompt, config, pieces.append, lambda stats: counts.append(stats.num_prompt_tokens))
        else:
            runner.prefill(prompt, config)
        return "".join(pieces), counts[-1]

    yield _LOADED
    for turns in chats:
        yield [reply(*turn) for turn in turns]
        runner.reset()


def peak_memory(content: bytes, folder: Path, calls: list[tuple[str, list[Any]]]) -> Iterator[Any]:
    """What loading the file and making the calls adds to this process, at most."""
    (path := folder / "model.pte").write_bytes(content)
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # or what earlier jobs have freed would not count
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
    before, module = _peak_bytes(), _PRIVATE["default_module_of_file"](str(path))
    yield _LOADED
    for name, inputs in calls:
        module.run_method(name, inputs)
    yield _peak_bytes() - before


def _peak_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


_JOBS: dict[str, Callable[..., Iterator[Any]]] = {job.__name__: job for job in (call_methods, chat, peak_memory)}


def answer(
    job: str, content: bytes, backend_options: dict[str, Any], libraries: list[str], arguments: tuple[Any, ...]
) -> list[Any] | str:
    """The program is gone when this returns, so the next one finds the weight cache empty."""
    from executorch.runtime import Runtime

    results = []
    try:
        for library in libraries:
            importlib.import_module(library)
        for backend, options in backend_options.items():
            Runtime.get().backend_registry.set_option(backend, options)
        with tempfile.TemporaryDirectory() as folder:
            for result in _JOBS[job](content, Path(folder), *arguments):
                results.append(result)  # their number says which step failed
    except Exception as error:
        return f"{f'call {len(results)}' if results else 'loading'} failed. {type(error).__name__}: {error}"
    return results[1:]


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the runtime prints must not mix with the replies
    import executorch.runtime  # noqa: I001  (the kernels need the runtime loaded first)
    import executorch.kernels.quantized  # noqa: F401

    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        pickle.dump(answer(*pickle.load(requests)), replies)
        replies.flush()


if __name__ == "__main__":
    main()
