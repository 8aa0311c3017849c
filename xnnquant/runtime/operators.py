"""ExecuTorch's own operators, which exist only once their libraries are loaded."""

import functools
import importlib
from typing import Any

import torch

from xnnquant.runtime import executorch_private
from xnnquant.runtime.stack import check_stack


@functools.cache
def load_kernels() -> None:
    check_stack()
    import executorch.runtime  # noqa: I001  (the kernels register with a runtime that is already loaded)
    import executorch.kernels.quantized  # noqa: F401

    executorch_private.define_embedding_operators()


def load_llm_kernels() -> None:
    """The `llama::` operators, which few programs call."""
    load_kernels()
    import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401


def llm_runners() -> Any:
    """The module with `TextLLMRunner` and `MultimodalRunner`. None where the wheel lacks them, as that for Windows."""
    load_kernels()
    try:
        return importlib.import_module("executorch.extension.llm.runner")
    except (ImportError, RuntimeError):  # its package raises the second for the first
        return None


def embedding_operator(bits: int) -> Any:
    load_kernels()
    return getattr(torch.ops.quantized_decomposed, "embedding_4bit" if bits == 4 else "embedding_byte").default
