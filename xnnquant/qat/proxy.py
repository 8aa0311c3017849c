"""A module that takes the place of one of the user's."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

# The rest, such as `eval`, `parameters` and `to`, are built on these.
_REDIRECTED = ("forward", "train", "named_parameters", "named_buffers", "state_dict", "load_state_dict", "_apply")


class Proxy(nn.Module):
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
        if self._is_the_floats(name):
            setattr(self._float, name, item)
            self._follow()
        else:
            super().__setattr__(name, item)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if self._is_the_floats(name):
            setattr(self, name, module)
        else:
            super().add_module(name, module)

    def _is_the_floats(self, name: str) -> bool:
        is_ours = name.startswith("_") or name in vars(self)
        return not is_ours and (name in vars(self._float) or name in self._float._modules)

    def _follow(self) -> None:
        """Called when the float module may have changed."""

    def _calling_us(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """A method of the float module, in which `self(...)`, `self.train()` and the like reach the proxy."""
        originals = {name: getattr(self._float, name) for name in _REDIRECTED}

        def redirected(name: str) -> Callable[..., Any]:
            @functools.wraps(originals[name])
            def ours(*args: Any, **kwargs: Any) -> Any:
                with _with_methods(self._float, originals):
                    result = getattr(self, name)(*args, **kwargs)
                return self._float if result is self else result

            return ours

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            with _with_methods(self._float, {name: redirected(name) for name in originals}):
                result = method(*args, **kwargs)
            self._follow()
            return self if result is self._float else result

        return call


@contextlib.contextmanager
def _with_methods(module: nn.Module, methods: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    before = {name: vars(module)[name] for name in methods if name in vars(module)}
    vars(module).update(methods)
    try:
        yield
    finally:
        for name in methods:
            del vars(module)[name]
        vars(module).update(before)
