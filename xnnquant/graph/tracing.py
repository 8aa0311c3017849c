"""Settings under which a model is traced."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def any_batch_size() -> Iterator[None]:
    """Tracing a conv asks whether NNPACK would take its batch, and the answer silently caps a variable one at 15."""
    with torch.backends.nnpack.flags(enabled=False):
        yield
