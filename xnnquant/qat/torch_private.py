"""The private names of torch that QAT relies on, most of them to see that a checkpoint runs its function again."""

from collections.abc import Iterator
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch
from torch._dynamo import OptimizedModule
from torch.utils import checkpoint


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def running_checkpoints(frame: FrameType | None) -> Iterator[tuple[object, str]]:
    """For each checkpoint around this frame, an object and its attribute that the backward pass will call."""
    for each, _ in walk_stack(frame):
        if each.f_code.co_filename != checkpoint.__file__:
            continue
        if each.f_code is checkpoint.CheckpointFunction.forward.__code__:
            yield each.f_locals["ctx"], "run_function"
        elif "gen" in each.f_code.co_varnames and (steps := each.f_locals.get("gen")):
            yield steps.gi_frame.f_locals["new_frame"], "recompute_fn"


def version_of(tensor: torch.Tensor) -> int | None:
    """Autograd's count of the writes to a tensor, if it keeps one."""
    return None if tensor.is_inference() else tensor._version


def compiled_module(module: Any) -> Any:
    """The module within a wrapper of `torch.compile`, or anything else as it is."""
    return module._orig_mod if isinstance(module, OptimizedModule) else module
