"""Buffers that change from call to call: their first values, and sharing them among methods."""

import copy
import dataclasses
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule

from xnnquant.backend import executorch_private
from xnnquant.errors import ConfigError
from xnnquant.graph.editing import bypass
from xnnquant.graph.nodes import operand


@torch.library.custom_op("xnnquant::hold", mutates_args=())
def _hold(state: Tensor) -> Tensor:
    return state.clone()


_hold.register_fake(torch.empty_like)


def hold_state(graph: GraphModule, paths: Collection[str]) -> None:
    """Hide buffers that only other methods write from the partitioner, which would take them for constants."""
    for node in graph.graph.find_nodes(op="get_attr"):
        if node.target in paths:
            readers = list(node.users)
            with graph.graph.inserting_before(min(readers, default=graph.graph.output_node())):
                held = graph.graph.call_function(torch.ops.xnnquant.hold.default, (node,))
            for reader in readers:
                reader.replace_input_with(node, held)
    graph.recompile()


def release_state(program: ExportedProgram) -> None:
    """Undo `hold_state`, after partitioning."""
    for node in list(program.graph.nodes):
        if str(getattr(node.target, "__name__", "")).startswith("xnnquant.hold"):
            if any(reader.op == "output" for reader in node.users):  # an output needs memory of its own
                node.target = executorch_private.edge_operators().aten.alias_copy.default
            else:
                bypass(node, operand(node))
    program.graph_module.recompile()


def keep_first_values(program: ExportedProgram) -> None:
    """ExecuTorch stores no value for a buffer that changes, unless told to. A cache of zeros needs none."""
    signature, tensors = program.graph_signature, {**program.state_dict, **program.constants}
    changing = set(signature.buffers_to_mutate.values())
    for node in program.graph.find_nodes(op="placeholder"):
        if (path := signature.inputs_to_buffers.get(node.name)) in changing and tensors[path].any():
            node.meta["et_init_buffer"] = True


def config_for_state(config: Any, programs: Collection[ExportedProgram]) -> Any:
    """The `ExecutorchBackendConfig`, changed so that methods have one of each buffer."""
    stateful = [program for program in programs if program.graph_signature.buffers_to_mutate]
    # Even one method's state needs an arena of its own, where the methods share the one for their activations.
    if stateful and len(programs) > 1 and _can_share(config):
        planning = copy.deepcopy(config.memory_planning_pass)  # it gathers the buffers of all that it plans
        planning.share_mutable_buffers = True
        config = dataclasses.replace(config, memory_planning_pass=planning)
    return config


def _can_share(config: Any) -> bool:
    return getattr(config.memory_planning_pass, "alloc_mutable_buffers", False)


def require_sharing(config: Any) -> None:
    if config.do_quant_fusion_and_const_prop or not _can_share(config):
        raise ConfigError(
            "These methods share state, which this backend_config would undo. Give it one MemoryPlanningPass for all "
            "methods, with alloc_mutable_buffers=True, and leave do_quant_fusion_and_const_prop off."
        )
