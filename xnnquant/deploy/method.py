"""One method of a program."""

from dataclasses import dataclass

from torch.export import ExportedProgram
from torch.fx import GraphModule

from xnnquant.capture.exporting import Captured
from xnnquant.capture.signature import Signature
from xnnquant.errors import ProgramError, summary
from xnnquant.graph import attributes
from xnnquant.graph.marks import runs_half
from xnnquant.graph.nodes import aten
from xnnquant.runtime import bodies
from xnnquant.runtime.core_forms import spell_in_core_operators
from xnnquant.runtime.lowering import HALF_TAG
from xnnquant.runtime.state import hold_state
from xnnquant.runtime.suppression import use_loops


@dataclass(frozen=True)
class Method:
    """Graphs that have state are only run as copies, so that it keeps its first values."""

    graph: GraphModule  # converted
    source: Captured  # the float graph that it was converted from

    @property
    def signature(self) -> Signature:
        return self.source.signature

    def export(
        self, *, with_history: bool = True, shares_state: bool = False, for_our_lowering: bool = True
    ) -> ExportedProgram:
        """A node's history sets its debug handle in the program, and a saved state has none."""
        graph = attributes.copy_graph(self.graph)  # the exported program is the user's to edit and run
        bodies.mark_loops(graph, in_float=not for_our_lowering)
        if for_our_lowering:
            bodies.mark_branches(graph)
        else:  # ExecuTorch's partitioner never looks into a body, and the runtime has no quantized layers
            bodies.close_bodies(graph, aten.clone.default)
        use_loops(graph, {axis: size.largest for axis, size in self.signature.variable_axes().items()})
        for node in filter(runs_half, graph.graph.nodes):
            node.meta["custom"] = {**node.meta.get("custom", {}), HALF_TAG: True}
        if not with_history:
            spell_in_core_operators(graph)
            for node in graph.graph.nodes:
                node.meta = {key: item for key, item in node.meta.items() if key == "custom"}
        if shares_state:
            hold_state(graph, attributes.state_paths(graph) - attributes.written_paths(graph))
        try:
            return self.signature.export(graph, self.source.example)
        except Exception as error:
            raise ProgramError(f"The converted graph could not be exported. {summary(error)}") from error
