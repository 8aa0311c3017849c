"""A converted graph, and all that is needed to make it a method of a program and to verify that."""

from dataclasses import dataclass

from torch.export import ExportedProgram
from torch.fx import GraphModule

from xnnquant.capture.signature import Flat, Signature
from xnnquant.errors import ProgramError, summary
from xnnquant.graph import attributes


@dataclass(frozen=True)
class Method:
    """Only copies of its graphs are run, so that their mutable buffers keep their first values."""

    graph: GraphModule
    float_graph: GraphModule
    signature: Signature
    example: Flat
    samples: list[Flat]
    is_strict: bool  # whether a layer that misses its plan is an error

    def export(self, *, with_history: bool = True) -> ExportedProgram:
        """A node's history sets its debug handle in the program, and a saved state has none."""
        graph = attributes.copy_graph(self.graph)
        for node in () if with_history else graph.graph.nodes:
            node.meta = {key: item for key, item in node.meta.items() if key == "custom"}
        try:
            return self.signature.export(graph, self.example)
        except Exception as error:
            raise ProgramError(f"The converted graph could not be exported. {summary(error)}") from error
