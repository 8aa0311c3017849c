"""The first values of the buffers that a model writes, for a program that the user lowers.

ExecuTorch starts such a buffer from zeros, unless its node has a mark that `torch.export.export` drops. So the graph
sets the first value itself, on the call that finds a flag still at zero.
"""

import torch
from torch.fx import GraphModule

from xnnquant.graph import attributes
from xnnquant.graph.editing import Builder
from xnnquant.graph.nodes import aten

FIRST_STATE = "xnnquant.first_state"  # a key of `GraphModule.meta`: the buffers as they were before calibration


def set_first_state_aside(module: GraphModule) -> None:
    """Let calibration write to copies, which leaves both the caller's model and the first values alone."""
    module.meta[FIRST_STATE] = {path: tensor.detach().clone() for path, tensor in attributes.state_of(module).items()}
    attributes.detach_state(module)


def start_from_first_state(module: GraphModule) -> None:
    """After QAT nothing was set aside, and the first values are those that training left."""
    kept, state = module.meta.get(FIRST_STATE, {}), attributes.state_of(module)
    first = {path: kept.get(path, state[path]) for path in sorted(state)}
    attributes.load_state(module, first)
    emit = Builder(module, next(node for node in module.graph.nodes if node.op == "call_function"))
    for path, tensor in first.items():
        if tensor.any():
            buffer = emit.read(path)
            is_set = emit.constant(torch.zeros((), dtype=torch.bool), f"{path}_is_set")
            value = emit(aten.where.self, is_set, buffer, emit.constant(tensor.detach().clone(), f"{path}_first"))
            emit(aten.copy_.default, buffer, value)
            emit(aten.copy_.default, is_set, emit(aten.ones_like.default, is_set))
