"""Export recurrent layers at a variable length.

Export keeps such a layer as one operator. But it finds the sizes of the results by running every step, which fixes the
length. So while it traces, a stand-in takes the operator's place, and only states those sizes.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from xnnquant.graph.layers import RECURRENT
from xnnquant.graph.nodes import calls_to, operator_name
from xnnquant.graph.torch_private import schema

_LIBRARY = torch.library.Library("xnnquant", "FRAGMENT")


def _fake_results(sequence: Tensor, state: Tensor | list[Tensor], *options: Any) -> tuple[Tensor, ...]:
    states = [state] if isinstance(state, Tensor) else state
    is_bidirectional, is_batch_first = options[-2:]
    width = states[0].shape[-1] * (2 if is_bidirectional else 1)
    if is_batch_first:  # PyTorch computes it with the time first, and returns a view
        output = sequence.new_empty(sequence.shape[1], sequence.shape[0], width).transpose(0, 1)
    else:
        output = sequence.new_empty(*sequence.shape[:2], width)
    return output, *(each.new_empty(each.shape) for each in states)


def _define_stand_in(operator: Any) -> Any:
    name = operator_name(operator)
    signature = str(schema(operator)).partition("(")[2]
    _LIBRARY.define(f"{name}({signature}")
    stand_in = getattr(torch.ops.xnnquant, name).default
    torch.library.register_fake(stand_in, _fake_results, lib=_LIBRARY)
    return stand_in


_STAND_INS = {operator: _define_stand_in(operator) for operator in RECURRENT}
_SPELLINGS = _STAND_INS | {getattr(torch, operator_name(each)): stand_in for each, stand_in in _STAND_INS.items()}


class _StandingIn(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _SPELLINGS and _has_variable_length(args):
            function = _SPELLINGS[function]
        return function(*args, **(kwargs or {}))


def _has_variable_length(args: Any) -> bool:
    is_packed = not isinstance(args[3], bool)
    return not is_packed and isinstance(args[0].shape[1 if args[-1] else 0], torch.SymInt)


def export(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> ExportedProgram:
    """`torch.export.export`, but that a recurrent layer's length may vary."""
    is_recurrent = any(map(_is_recurrent, model.modules()))
    with _StandingIn() if is_recurrent else contextlib.nullcontext():
        program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
    if is_recurrent:
        _restore_operators(program.graph_module)
    return program


def _is_recurrent(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase) or (isinstance(module, GraphModule) and bool(calls_to(module, *RECURRENT)))


def _restore_operators(module: GraphModule) -> None:
    for graph in module.modules():
        if isinstance(graph, GraphModule):
            for operator, stand_in in _STAND_INS.items():
                for node in calls_to(graph, stand_in):
                    node.target = operator
            graph.recompile()
