"""Notes the calls that a model makes while it is exported, and which of them each node came from."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, traceback
from torch.overrides import TorchFunctionMode

from xnnquant.graph import marks
from xnnquant.qat.calls import Call, Line, frames_from, is_the_users, results_of, users_lines


@dataclass(frozen=True)
class RecordedCall:
    module: str  # the path of the innermost one
    name: str
    lines: tuple[Line, ...]  # innermost first, up to the model's `forward`
    producers: tuple[int | None, ...]  # for each operand, the position of the call that made it
    numbers: tuple[float, ...]


@dataclass
class Recording:
    calls: list[RecordedCall] = field(default_factory=list)
    code: set[CodeType] = field(default_factory=set)  # of the model's functions that the calls were made in


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.recording = Recording()
        self.modules: list[str] = []
        self.outer_lines = 0
        self.producers: dict[int, tuple[Tensor, int]] = {}  # by id, which holding the tensor keeps unique

    def enter(self, path: str) -> None:
        if not self.modules:
            self.outer_lines = len(users_lines(inspect.currentframe()))
            self.__enter__()  # only now, so that it is above export's own modes
        self.modules.append(path)

    def leave(self, *_: object) -> None:
        if len(self.modules) == 1:
            self.__exit__(None, None, None)
        del self.modules[-1:]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call, position = Call(func, tuple(args), kwargs or {}), len(self.recording.calls)
        if call.has_steps:
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        lines = users_lines(inspect.currentframe())
        producers = tuple(self.producers.get(id(each), (each, None))[1] for each in call.operands())
        inner_lines = lines[: len(lines) - self.outer_lines]
        self.recording.calls.append(RecordedCall(self.modules[-1], call.name, inner_lines, producers, call.numbers()))
        running = (frame.f_code for frame in frames_from(inspect.currentframe()))
        # Not the training loop's own methods, which are further out if the model is planned again within a step.
        self.recording.code.update([code for code in running if is_the_users(code.co_filename)][: len(inner_lines)])
        with traceback.preserve_node_meta(), traceback.annotate({marks.COUNTERPART: position}):
            result = call()
        self.producers.update({id(tensor): (tensor, position) for tensor in results_of(result)})
        return result


@contextlib.contextmanager
def recording(model: nn.Module) -> Iterator[Recording]:
    """Export the model within this, and then give the graph to `mark_counterparts`."""
    recorder = _Recorder()
    with contextlib.ExitStack() as hooks:
        for path, module in model.named_modules():
            # A module's own hooks are its caller's work, as they are when it trains.
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, path=path: recorder.enter(path)))
            hooks.enter_context(module.register_forward_hook(recorder.leave, prepend=True, always_call=True))
        yield recorder.recording


def mark_counterparts(graph: GraphModule) -> None:
    """Move each node's note out of the metadata that lowering would put into the program."""
    for body in graph.modules():
        for node in body.graph.nodes if isinstance(body, GraphModule) else ():
            custom = dict(node.meta.pop("custom", {}))
            if (position := custom.pop(marks.COUNTERPART, None)) is not None and node.op == "call_function":
                node.meta[marks.COUNTERPART] = position
            if custom:
                node.meta["custom"] = custom
