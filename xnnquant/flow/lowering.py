"""From converted graphs to a verified `.pte`, with what mobile builds pass along."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from xnnquant.backend import sandbox
from xnnquant.backend.lowering import Lowered, lower
from xnnquant.errors import ProgramError, summary
from xnnquant.files import PathLike, replacing
from xnnquant.flow import verification
from xnnquant.flow.signature import Flat, Signature
from xnnquant.graph import attributes


@dataclass(frozen=True)
class Method:
    """A converted graph, and all that is needed to make it a method of a program."""

    graph: GraphModule  # never run, so that its mutable buffers keep their first values
    signature: Signature
    example: Flat
    probes: list[verification.Probe]

    def export(self, *, with_history: bool = True) -> ExportedProgram:
        """A node's history sets its debug handle in the program, and a saved state has none."""
        graph = attributes.copy_graph(self.graph)
        for node in () if with_history else graph.graph.nodes:
            node.meta = {key: item for key, item in node.meta.items() if key == "custom"}
        try:
            return self.signature.export(graph, self.example)
        except Exception as error:
            raise ProgramError(f"The converted graph could not be exported. {summary(error)}") from error


def build_program(
    methods: Mapping[str, Method],
    *,
    partitioners: Sequence[Any] = (),
    constant_methods: Mapping[str, Any] | None = None,
    backend_config: Any = None,
    etrecord: PathLike | None = None,
    verify: bool = True,
) -> Lowered:
    if verify:
        sandbox.start()
    lowered = lower(
        {name: method.export(with_history=etrecord is not None) for name, method in methods.items()},
        partitioners=partitioners,
        constant_methods=constant_methods,
        backend_config=backend_config,
        etrecord=etrecord is not None,
        initialized_buffers=[path for method in methods.values() for path in _nonzero_state(method.graph)],
    )
    if verify:
        verify_program(lowered, methods)
    if etrecord is not None:
        with replacing(etrecord) as scratch:
            lowered.etrecord.save(str(scratch))
    return lowered


def verify_program(lowered: Lowered, methods: Mapping[str, Method]) -> None:
    for name, method in methods.items():
        verification.verify(lowered.program, name, method.probes, method.signature)
        verification.check_capacity(lowered.program, name, method.signature)


def _nonzero_state(graph: GraphModule) -> list[str]:
    """A KV cache starts as zeros, and storing them would only make the program larger."""
    return [path for path in sorted(attributes.mutated_paths(graph)) if attributes.fetch(graph, path).any()]
