"""A module that takes the place of one of the user's."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn


class StandIn(nn.Module):
    """Answers for the float module's attributes and methods, such as a config or a `training_step`."""

    _float: nn.Module

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        vars(self)["_float"] = original  # not as a submodule, so that it stays out of the state_dict

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            found = getattr(self._float, name)
        return self._calling_us(found) if inspect.ismethod(found) and found.__self__ is self._float else found

    def __setattr__(self, name: str, item: Any) -> None:
        if not name.startswith("_") and name not in vars(self) and name in vars(self._float):
            setattr(self._float, name, item)
        else:
            super().__setattr__(name, item)

    def _calling_us(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """A method of the float module, in which `self(...)` runs the stand-in."""
        original = self._float.forward

        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            with _with_forward(self._float, original):
                return self(*args, **kwargs)

        return _with_forward(self._float, forward)(method)


@contextlib.contextmanager
def _with_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    before = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        vars(module)["forward"] = before
        if before is None:
            del vars(module)["forward"]
