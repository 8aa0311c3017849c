"""One call of a torch function, as a `TorchFunctionMode` sees it."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xnnquant import errors

Line = tuple[str, int]

_LIBRARIES = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, errors))
_KEYWORD_ORDER = {"input": -3, "weight": -2, "bias": -1}
_AUGMENTED = ("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__")


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    @property
    def name(self) -> str:
        """The same for a function, its method and its in-place form."""
        return _plain_name(getattr(self.function, "__name__", ""))

    @property
    def is_in_place(self) -> bool:
        """Whether it writes its result into its first operand."""
        spelling = _spelling(self.function)
        has_suffix = spelling.endswith("_") and not spelling.endswith("__")
        return has_suffix or spelling in _AUGMENTED or bool(self.kwargs.get("inplace"))

    @property
    def has_steps(self) -> bool:
        """Whether it is a whole module's work in Python, whose steps are best taken as calls of their own."""
        return self.function is F.multi_head_attention_forward and hasattr(torch.overrides, "redispatch_function")

    def _keywords(self) -> list[str]:
        return sorted(self.kwargs, key=lambda name: _KEYWORD_ORDER.get(name, 0))

    def _leaves(self) -> Iterator[Any]:
        for item in (*self.args, *map(self.kwargs.get, self._keywords())) if self.kwargs else self.args:
            yield from item if isinstance(item, list | tuple) else (item,)

    def operands(self) -> list[Tensor]:
        """Its float tensors, in the order in which the exported operator takes them."""
        return [leaf for leaf in self._leaves() if _is_operand(leaf)]

    def numbers(self) -> tuple[float, ...]:
        return tuple(leaf for leaf in self._leaves() if type(leaf) in (int, float))

    def with_operands(self, operands: Sequence[Tensor]) -> "Call":
        remaining = iter(operands)

        def replaced(item: Any) -> Any:
            if isinstance(item, list | tuple) and any(map(_is_operand, item)):
                return [replaced(leaf) for leaf in item]
            return next(remaining) if _is_operand(item) else item

        args = tuple(map(replaced, self.args))
        return Call(self.function, args, {name: replaced(self.kwargs[name]) for name in self._keywords()})


def _is_operand(item: object) -> bool:
    return isinstance(item, Tensor) and item.dtype.is_floating_point


def _spelling(function: object) -> str:
    return getattr(function, "__name__", "").partition(".")[0]


@functools.cache
def _plain_name(name: str) -> str:
    return name[3:-2] if name in _AUGMENTED else name.partition(".")[0].strip("_")


def results_of(result: object) -> list[Tensor]:
    """The float tensors that a call returned."""
    items: Sequence[Any] = result if isinstance(result, list | tuple) else (result,)
    return [item for item in items if _is_operand(item)]


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


@functools.cache
def is_the_users(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES)


def users_lines(frame: FrameType | None) -> tuple[Line, ...]:
    """The lines of the model's and the user's code that lead to this frame, innermost first."""
    return tuple(
        (each.f_code.co_filename, each.f_lineno) for each in frames_from(frame) if is_the_users(each.f_code.co_filename)
    )
