"""Lets a model's own modules tell when they run. Each keeps its class, and gets its `forward` as an attribute."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator
from types import CodeType
from typing import Any

import torch
from torch import nn

from xnnquant.qat.interception import running
from xnnquant.qat.torch_private import compiled_module

STATE = "xnnquant"  # the name of the submodule that holds what QAT adds

Host = Any  # the `Training` whose `run` gets each call

_METHODS = "_xnnquant_methods"
_OF_A_FUNCTION = ("__name__", "__qualname__", "__code__", "__defaults__", "__kwdefaults__", "__annotations__")
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class ScopedMethod:
    """Looks like the bound method that it runs. Unlike one, it is still there after pickling."""

    def __init__(self, host: Host, module: nn.Module, name: str) -> None:
        self.host, self.__self__, self.name = host, module, name
        self.own = vars(module).get(name)  # what the user had put in the class's place

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.own or getattr(type(self.__self__), self.name).__get__(self.__self__)

    @property
    def __func__(self) -> Callable[..., Any]:
        """Trainers wrap this, as for mixed precision, and bind the result to the model again."""
        name = self.name

        def unbound(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return vars(module)[_METHODS][name](*args, **kwargs)

        unbound.__signature__ = inspect.signature(getattr(type(self.__self__), name))  # type: ignore[attr-defined]
        return unbound

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_A_FUNCTION:
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    # Which calls are rounded, and to what ranges, is decided while they run, so no compiler can trace it.
    @torch.compiler.disable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.host.run(self, args, kwargs)


def own_modules(root: nn.Module) -> dict[nn.Module, str]:
    """With their first paths, as they are without any wrapper of `torch.compile`."""
    found: dict[nn.Module, str] = {}

    def visit(module: nn.Module, path: str) -> None:
        if (module := compiled_module(module)) not in found:
            found[module] = path
            for name, child in dict.items(module._modules):
                if child is not None and name != STATE:
                    visit(child, f"{path}.{name}" if path else name)

    visit(root, "")
    return found


def add_scopes(host: Host, module: nn.Module, code: Collection[CodeType]) -> None:
    """For `forward`, and for each other method that has some of this code."""
    methods = vars(module).setdefault(_METHODS, {})
    names = {each.co_name for each in code if each.co_name != "forward" and _is_method(type(module), each)}
    for name in ("forward", *sorted(names)):
        if name not in methods:
            methods[name] = vars(module)[name] = ScopedMethod(host, module, name)
        methods[name].host = host


def _is_method(kind: type, code: CodeType) -> bool:
    found = getattr(kind, code.co_name, None)
    is_plain = inspect.isfunction(found) and not isinstance(inspect.getattr_static(kind, code.co_name), staticmethod)
    is_the_models = not code.co_name.startswith("__") and not hasattr(nn.Module, code.co_name)
    return is_plain and is_the_models and getattr(inspect.unwrap(found), "__code__", None) is code  # type: ignore[arg-type]


def remove_scopes(root: nn.Module) -> None:
    """Also removes what a trainer has wrapped around them, and `torch.compile` around a submodule."""
    for module in own_modules(root):
        for name, method in vars(module).pop(_METHODS, {}).items():
            vars(module).pop(name, None)
            if method.own:
                vars(module)[name] = method.own
        children = {name: compiled_module(child) for name, child in dict.items(module._modules)}
        vars(module)["_modules"] = {name: child for name, child in children.items() if name != STATE}


class Children(dict[str, Any]):
    """The submodules of a prepared model. Its own code, such as a `Sequential`'s, does not find the added one there.

    `nn.Module` reaches children through `items`, so that `state_dict`, `to`, `train` and the like include it.
    """

    def __iter__(self) -> Iterator[str]:
        return (name for name in super().__iter__() if name != STATE)

    def __len__(self) -> int:
        return super().__len__() - (STATE in self)

    def keys(self) -> Any:
        return dict.fromkeys(iter(self)).keys()

    def values(self) -> Any:
        return [self[name] for name in self]

    def items(self) -> Any:
        is_running = any(scope.session.model._modules is self for scope in running.scopes)
        return [(name, self[name]) for name in self] if is_running else super().items()


@contextlib.contextmanager
def with_spare_statistics(module: nn.Module) -> Iterator[None]:
    """For a norm that checkpointing runs again, whose statistics have had this batch already."""
    kept = {name: buffer for name in _STATISTICS if (buffer := module._buffers.get(name)) is not None}
    module._buffers.update({name: buffer.clone() for name, buffer in kept.items()})
    try:
        yield
    finally:
        module._buffers.update(kept)
