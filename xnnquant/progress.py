"""Showing what a long call is doing: a live line on a terminal, and one line for each slow stage in a log."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from tqdm import tqdm

QUIET_SECONDS = 2.0  # a stage that ends sooner is not shown
_Item = TypeVar("_Item")
_running: ContextVar[bool] = ContextVar("xnnquant.stage", default=False)


@contextlib.contextmanager
def stage(name: str, total: int | None = None) -> Iterator[tqdm]:
    """Yields a bar for counting steps. A stage within another is part of that one, and is not shown."""
    is_shown, start, done = not _running.get() and sys.stderr is not None, time.monotonic(), threading.Event()
    is_live = is_shown and sys.stderr.isatty()
    form = "{desc}: {percentage:3.0f}% {bar:20} {elapsed}{postfix}" if total else "{desc}: {elapsed}{postfix}"
    bar = tqdm(desc=name, total=total, bar_format=form, leave=False, delay=QUIET_SECONDS, disable=not is_live)

    def keep_time() -> None:  # lowering has no steps to count
        while not done.wait(max(QUIET_SECONDS / 2, 0.1)):
            bar.update(0)

    bar.miniters, token = 0, _running.set(True)
    clock = threading.Thread(target=keep_time, daemon=True)
    if is_live:
        clock.start()
    try:
        yield bar
    finally:
        _running.reset(token)
        done.set()
        if is_live:
            clock.join()
        bar.close()
    if is_shown and (seconds := time.monotonic() - start) >= QUIET_SECONDS:
        print(f"{name}: {seconds:.0f} s", file=sys.stderr)


def steps(items: Iterable[_Item], name: str, total: int | None = None) -> Iterator[_Item]:
    """The items, as the steps of a stage."""
    with stage(name, total) as bar:
        for item in items:
            yield item
            bar.update()
