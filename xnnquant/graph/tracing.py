"""The settings of the process that xnnquant works under, and puts back afterwards.

While torch traces, it patches `nn.Module` for the whole process. So threads take turns, for a whole call each.
"""

import contextlib
import functools
import gc
import os
import threading
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import torch
import torch.fx.config

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_TURN = threading.RLock()
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def _renew_thread_pool() -> None:
    """A forked process has none. After tracing, autograd starts threads that would race to make it, and abort."""
    torch.set_num_threads(torch.get_num_threads())


@functools.cache
def _keep_thread_pool() -> None:
    """Gives a pool to this process, which may be a fork, and to each later fork, which may train without xnnquant."""
    _renew_thread_pool()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_renew_thread_pool)


@contextlib.contextmanager
def exclusive_access() -> Iterator[None]:
    """No other thread is at work in xnnquant, and tensors are plain float32, whatever modes the caller is in."""
    has_grad = torch.is_grad_enabled()  # leaving inference mode would switch gradients on
    with _TURN, torch.inference_mode(False), torch.set_grad_enabled(has_grad), torch.autocast("cpu", enabled=False):
        _keep_thread_pool()
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(default)


def exclusively(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`exclusive_access` for an entry point. As a decorator itself, it would put contextlib's line into warnings."""

    @functools.wraps(function)
    def in_turn(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with exclusive_access():
            return function(*args, **kwargs)

    return in_turn


def same_random_numbers() -> contextlib.AbstractContextManager[None]:
    """torchao and lowering draw examples for their patterns, which must not move the user's generator on."""
    return torch.random.fork_rng(devices=[])


@contextlib.contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Tracing makes millions of small objects, and Python would search them for cycles again and again."""
    first, *others = gc.get_threshold()
    gc.set_threshold(first and max(first, _OBJECTS_BETWEEN_COLLECTIONS), *others)
    try:
        yield
    finally:
        gc.set_threshold(first, *others)


@contextlib.contextmanager
def stack_traces(are_wanted: bool) -> Iterator[None]:
    """Each trace would walk Python's stack for each node that it makes."""
    before, torch.fx.config.do_not_emit_stack_traces = torch.fx.config.do_not_emit_stack_traces, not are_wanted
    try:
        yield
    finally:
        torch.fx.config.do_not_emit_stack_traces = before


@contextlib.contextmanager
def any_batch_size() -> Iterator[None]:
    """Tracing a conv asks which CPU library would run it, and the answer silently caps a variable batch at 15."""
    unchanged = dict.fromkeys(("deterministic", "allow_tf32", "fp32_precision"))
    with (
        exclusive_access(),
        _collecting_rarely(),
        same_random_numbers(),
        torch.backends.nnpack.flags(enabled=False),
        torch.backends.mkldnn.flags(enabled=False, **unchanged),
    ):
        yield
