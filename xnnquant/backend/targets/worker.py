"""Runs programs for `host.py`, as a script in a process of its own. It imports nothing of xnnquant."""

import importlib
import os
import pickle
import runpy
import tempfile
from pathlib import Path
from typing import Any

_PRIVATE = runpy.run_path(str(Path(__file__).parents[1] / "executorch_private.py"))


def answer(
    content: bytes,
    data: bytes | None,
    shares_arenas: bool,
    backend_options: dict[str, Any],
    libraries: list[str],
    calls: list[tuple[str, list[Any]]],
) -> list[Any] | str:
    """The program is gone when this returns, so the next one finds the weight cache empty."""
    from executorch.runtime import Runtime

    step, outputs = "loading", []
    try:
        for library in libraries:
            importlib.import_module(library)
        for backend, options in backend_options.items():
            Runtime.get().backend_registry.set_option(backend, options)
        with tempfile.TemporaryDirectory() as folder:
            if shares_arenas:
                if data is not None:
                    (path := Path(folder, "model.ptd")).write_bytes(data)
                program = Runtime.get().load_program(content, **({} if data is None else {"data_path": path}))
                methods = {name: program.load_method(name) for name in sorted(program.method_names)}
            else:
                module = _PRIVATE["default_module"](content, data)
            for count, (name, inputs) in enumerate(calls, 1):
                step = f"call {count}"
                outputs.append(methods[name].execute(inputs) if shares_arenas else module.run_method(name, inputs))
    except Exception as error:
        return f"{step} failed. {type(error).__name__}: {error}"
    return outputs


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
