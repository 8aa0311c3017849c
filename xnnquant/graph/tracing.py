"""Settings under which a model is traced."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def any_batch_size() -> Iterator[None]:
    """Tracing a conv asks which CPU library would run it, and the answer silently caps a variable batch at 15."""
    unchanged = dict.fromkeys(("deterministic", "allow_tf32", "fp32_precision"))
    with torch.backends.nnpack.flags(enabled=False), torch.backends.mkldnn.flags(enabled=False, **unchanged):
        yield
