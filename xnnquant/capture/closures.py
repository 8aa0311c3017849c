"""`copy.deepcopy` shares functions, so a copy's lambda hook or wrapped `forward` would go on using the original."""

import functools
from collections.abc import Mapping
from types import CellType, FunctionType, MethodType
from typing import Any


class _Globals(dict[str, Any]):
    """A script's globals, with some of them replaced."""

    def __init__(self, others: Mapping[str, Any], replaced: Mapping[str, Any]) -> None:
        super().__init__(replaced, __builtins__=others.get("__builtins__"), __name__=others.get("__name__"))
        self._others = others

    def __missing__(self, name: str) -> Any:
        return self._others[name]


def rebind_functions(copies: dict[int, Any]) -> None:
    """Let each function that a deep copy holds refer to the copy. `copies` is that call's memo."""
    for made in [each for key, each in copies.items() if key != id(each)]:
        holder = made if isinstance(made, dict | list) else getattr(made, "__dict__", None)
        if isinstance(holder, dict | list):
            for key, item in list(dict.items(holder) if isinstance(holder, dict) else enumerate(holder)):
                if isinstance(item, FunctionType | MethodType | functools.partial | tuple):
                    holder[key] = _rebound(item, copies, ())


def _rebound(item: Any, copies: dict[int, Any], within: tuple[int, ...]) -> Any:
    """The item itself, unless it leads to something that was copied."""
    if id(item) in copies or id(item) in within:
        return copies.get(id(item), item)
    if isinstance(item, MethodType):
        parts = [item.__func__, item.__self__]
    elif isinstance(item, functools.partial):
        parts = [item.func, item.args, *item.keywords.values()]
    elif isinstance(item, FunctionType):
        return _rebound_function(item, copies, (*within, id(item)))
    elif type(item) in (list, tuple):
        parts = list(item)
    elif type(item) is dict and any(map(callable, item.values())):
        parts = list(item.values())
    else:
        return item
    new = [_rebound(part, copies, (*within, id(item))) for part in parts]
    if all(each is part for each, part in zip(new, parts, strict=True)):
        return item
    if isinstance(item, dict):
        return dict(zip(item, new, strict=True))
    if isinstance(item, functools.partial):
        return functools.partial(new[0], *new[1], **dict(zip(item.keywords, new[2:], strict=True)))
    return MethodType(*new) if isinstance(item, MethodType) else type(item)(new)


def _rebound_function(function: FunctionType, copies: dict[int, Any], within: tuple[int, ...]) -> FunctionType:
    cells, names, empty = function.__closure__ or (), function.__code__.co_names, CellType()
    reached: dict[object, Any] = {name: function.__globals__[name] for name in names if name in function.__globals__}
    reached = {name: each for name, each in reached.items() if not isinstance(each, FunctionType)}  # not all libraries
    reached |= {index: cell.cell_contents for index, cell in enumerate(cells) if cell != empty}
    reached[()] = function.__defaults__
    reached |= {(name,): each for name, each in (function.__kwdefaults__ or {}).items()}
    new = {key: found for key, each in reached.items() if (found := _rebound(each, copies, within)) is not each}
    if not new:
        return function
    script = {name: each for name, each in new.items() if isinstance(name, str)}
    twin = FunctionType(
        function.__code__,
        _Globals(function.__globals__, script) if script else function.__globals__,
        function.__name__,
        new.get((), function.__defaults__),
        tuple(CellType(new[index]) if index in new else cell for index, cell in enumerate(cells)),
    )
    twin.__kwdefaults__ = {name: new.get((name,), each) for name, each in (function.__kwdefaults__ or {}).items()}
    vars(twin).update(vars(function))
    return twin
