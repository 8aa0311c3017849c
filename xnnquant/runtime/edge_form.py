"""From exported programs to delegated ones, in ExecuTorch's steps but with few of its traces.

`to_edge_transform_and_lower` traces each graph ten times or more. Eight of those are for passes that each change single
operators, and pass the result on through `super().call_operator`. So a class that inherits from several does the work
of all in one trace. Importing this module imports ExecuTorch.
"""

import inspect
import itertools
from collections.abc import Mapping
from typing import Any

from executorch.exir import EdgeProgramManager
from executorch.exir.pass_base import ExportPass
from torch.export import ExportedProgram

from xnnquant.graph.nodes import aten, calls_to
from xnnquant.runtime import executorch_private
from xnnquant.runtime.functional_form import functional
from xnnquant.runtime.partitioning import LeanPartitioner


def delegate(
    methods: Mapping[str, ExportedProgram], partitioners: Mapping[str, LeanPartitioner], constants: Any
) -> EdgeProgramManager:
    """What `to_edge_transform_and_lower` gives. The programs may be edited, and compute the same afterwards."""
    config = executorch_private.edge_config()
    programs = {name: _in_edge_operators(_decomposed(each, partitioners[name])) for name, each in methods.items()}
    edge = EdgeProgramManager(programs, constants, config).to_backend(dict(partitioners))
    for name, partitioner in partitioners.items():
        executorch_private.require_delegated(name, edge.exported_program(name), partitioner)
    return edge


def _decomposed(program: ExportedProgram, partitioner: LeanPartitioner) -> ExportedProgram:
    program = functional(program)
    kept, is_taken = partitioner.ops_to_not_decompose(program)
    if is_taken:
        return executorch_private.decompose_call_by_call(program, partitioner)
    return executorch_private.decompose_all_but(program, kept)


def _in_edge_operators(program: ExportedProgram) -> ExportedProgram:
    for node in calls_to(program.graph_module, aten._unsafe_view.default):  # which the passes do not take for a view
        node.target = aten.view.default
    return executorch_private.run_edge_passes(program, _joined)


def _joined(passes: list[Any]) -> list[Any]:
    """The same work, with one pass for each run of those that change single operators."""
    joined = []
    for is_by_operator, run in itertools.groupby(map(inspect.unwrap, passes), _changes_single_operators):
        if is_by_operator:
            joined.append(type("JoinedPasses", tuple(map(type, run)), {})())
        else:
            joined += run
    return joined


def _changes_single_operators(step: Any) -> bool:
    return isinstance(step, ExportPass) and "call_operator" in vars(type(step))
