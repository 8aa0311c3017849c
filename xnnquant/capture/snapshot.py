"""`Snapshot`: all that a call of a model may change, so that the caller's own model can be run and put back."""

import inspect
import operator
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import Graph

_DEEPEST = 3  # containers within a module's attribute. Beyond that lie such things as a trainer and its data.


class Attribute(NamedTuple):
    path: str
    owner: nn.Module
    name: str


class Snapshot:
    """Each container's items and each tensor's values. With `like`, it shares the copies that are still right."""

    def __init__(self, model: nn.Module, like: "Snapshot | None" = None, *, with_parameters: bool = True) -> None:
        self._kinds = (Tensor, nn.Parameter) if with_parameters else (Tensor,)
        self._containers: list[tuple[Any, Any, Attribute | None]] = []  # with its items, and the attribute it is in
        self._tensors: dict[int, tuple[Tensor, Tensor, Tensor]] = {}  # with its memory, and a copy of that
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []  # with a copy
        self._modules, self._seen, self._like = list[tuple[str, nn.Module]](), set[int](), like
        self._add(model, Attribute("", model, ""), 0)
        self._like = None

    def _add(self, item: Any, within: Attribute, depth: int) -> None:
        if id(item) in self._seen or isinstance(item, str | int | float | type | Graph | None):
            return
        self._seen.add(id(item))
        if isinstance(item, nn.Module):
            self._add_module(item, within.path)
        elif isinstance(item, Tensor):
            self._add_tensor(item)
        elif type(item) is np.ndarray and item.flags.writeable:
            self._arrays.append((item, item.copy()))
        elif depth < _DEEPEST and not inspect.isroutine(item) and not inspect.ismodule(item):
            container = item if isinstance(item, tuple | dict | list | deque | set) else getattr(item, "__dict__", ())
            if isinstance(container, dict | list | deque | set):
                self._containers.append((container, _items(container), within))
            for each in list(container.values() if isinstance(container, dict) else container):
                self._add(each, within, depth + 1)

    def _add_module(self, module: nn.Module, path: str) -> None:
        self._modules.append((path, module))
        for table in (module._modules, module._parameters, module._buffers, vars(module)):
            self._seen.add(id(table))
            self._containers.append((table, _items(table), None))
            for name, item in list(table.items()):
                self._add(item, Attribute(f"{path}.{name}".lstrip("."), module, name), 0)

    def _add_tensor(self, tensor: Tensor) -> None:
        if type(tensor) in self._kinds and tensor.is_cpu and tensor.layout == torch.strided:
            known = self._like._tensors.get(id(tensor)) if self._like else None
            values = known[2] if known and _is_equal(tensor, known[2]) else tensor.detach().clone()
            self._tensors[id(tensor)] = tensor, tensor.data, values

    @property
    def has_inference_tensors(self) -> bool:
        return any(tensor.is_inference() for tensor, _, _ in self._tensors.values())

    def changed_attributes(self) -> list[Attribute]:
        """The plain attributes that now hold other objects. Export follows a buffer, and a write in place."""
        changed = [each for each in self._containers if not _holds(*each[:2])]
        found = {within.path: within for _, _, within in changed if within}
        before = {id(container): dict(items) for container, items, within in changed if not within}
        for path, module in self._modules:
            for table in (vars(module), module._buffers):
                for name, item in table.items() if id(table) in before else ():
                    old = before[id(table)].get(name)
                    if item is not old and (table is vars(module) or old is None):
                        where = f"{path}.{name}".lstrip(".")
                        found[where] = Attribute(where, module, name)
        return list(found.values())

    def restore(self) -> None:
        for container, items, _ in self._containers:
            if not _holds(container, items):
                container.clear()
                if isinstance(container, dict):
                    for key, item in items:  # a Counter's `update` would count the pairs
                        container[key] = item
                else:
                    container.update(items) if isinstance(container, set) else container.extend(items)
        for array, kept in self._arrays:
            np.copyto(array, kept)
        for tensor, memory, values in self._tensors.values():
            if (tensor.data_ptr(), tensor.shape, tensor.dtype) != (memory.data_ptr(), memory.shape, memory.dtype):
                tensor.data = memory
            if not _is_equal(memory, values):
                with torch.inference_mode(memory.is_inference()):
                    memory.copy_(values)


def _items(container: Any) -> list[Any]:
    return list(container.items() if isinstance(container, dict) else container)


def _holds(container: Any, items: list[Any]) -> bool:
    def flat(pairs: Iterable[Any]) -> list[Any]:
        return [each for pair in pairs for each in pair] if isinstance(container, dict) else list(pairs)

    return len(container) == len(items) and all(map(operator.is_, flat(_items(container)), flat(items)))


def _is_equal(first: Tensor, second: Tensor) -> bool:
    return (first.dtype, first.device) == (second.dtype, second.device) and first.equal(second)
