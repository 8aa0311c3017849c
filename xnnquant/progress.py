"""Showing what a long call is doing: a live line on a terminal, and one line for each slow stage in a log."""

import contextlib
import io
import math
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from tqdm import tqdm

_QUIET_SECONDS = 2.0  # a stage that ends sooner leaves no line
_TICK_SECONDS, _LOG_SECONDS = 0.2, 60.0  # between two showings of the time left, on a terminal and in a log
_Item = TypeVar("_Item")
_is_running: ContextVar[bool] = ContextVar("xnnquant.stage", default=False)
_least_seconds: ContextVar[float] = ContextVar("xnnquant.least_seconds", default=_QUIET_SECONDS)


@contextlib.contextmanager
def _setting(variable: ContextVar[_Item], value: _Item) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def every_stage() -> contextlib.AbstractContextManager[None]:
    """For a job that is long as a whole: its short stages get their line too."""
    return _setting(_least_seconds, 0.0)


@contextlib.contextmanager
def stage(name: str, total: int | None = None) -> Iterator[tqdm]:
    """Yields a bar for counting steps. A stage within another is part of that one, and is not shown."""
    is_shown, start, done = not _is_running.get() and sys.stderr is not None, time.monotonic(), threading.Event()
    is_live = is_shown and sys.stderr.isatty()
    form = "{desc}: {percentage:3.0f}% |{bar:20}| {elapsed}, {remaining} left" if total else "{desc}: {elapsed}"
    options: dict[str, Any] = {"file": sys.stderr if is_live else io.StringIO(), "bar_format": form + "{postfix}"}
    delay = _TICK_SECONDS if is_live else math.inf
    bar = tqdm(None, name, total, leave=False, miniters=0, smoothing=0, disable=not is_shown, delay=delay, **options)

    def keep_time() -> None:
        while is_live and not done.wait(_TICK_SECONDS):
            bar.update(0)  # lowering has no steps to count
        while is_shown and total and not done.wait(_LOG_SECONDS):
            if 0 < (steps := bar.n) < total:
                left = (time.monotonic() - start) * (total - steps) / steps
                print(f"{name}: {steps / total:.0%}, about {tqdm.format_interval(left)} left", file=sys.stderr)

    clock = threading.Thread(target=keep_time, daemon=True)
    clock.start()
    try:
        with _setting(_is_running, True):
            yield bar
    finally:
        done.set()
        clock.join()
        bar.close()
    if is_shown and (seconds := time.monotonic() - start) >= _least_seconds.get():
        print(f"{name}: {seconds:.0f} s", file=sys.stderr)
