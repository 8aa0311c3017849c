"""`Program`: converted methods with the weights and state that they share, and the way to a verified `.pte`."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import GraphModule

from xnnquant import progress
from xnnquant.backend.lowering import Lowered, lower
from xnnquant.backend.runtime import LoadedMethod
from xnnquant.backend.targets import HOST, Target, arm_targets
from xnnquant.calibration.dataset import Dataset
from xnnquant.calibration.gains import Gain
from xnnquant.capture.reference import Outputs
from xnnquant.capture.signature import Flat
from xnnquant.config.settings import Settings
from xnnquant.errors import ConfigError, ProgramError, warn
from xnnquant.files import PathLike, replacing
from xnnquant.graph.attributes import state_paths
from xnnquant.graph.tracing import stack_traces, takes_turns
from xnnquant.planning.decisions import decided_nodes, layers_off_plan
from xnnquant.program import verification
from xnnquant.program.accuracy import OutputError, measure
from xnnquant.program.method import Method
from xnnquant.program.truth import Truth


@dataclass
class Program:
    """Its methods share each buffer that has the same path in their graphs."""

    methods: Mapping[str, Method]
    settings: Settings
    truth: Truth
    gains: list[Gain]
    notes: list[str] = field(default_factory=list)
    is_restored: bool = False  # from a saved state, so its float graphs may have other weights
    dataset: Dataset = field(default_factory=Dataset)  # some of what one method was fitted to, for trying advice
    fault: str | None = None  # why its float graphs are not the model
    constants: Mapping[str, Any] = field(default_factory=dict)  # methods that return a constant
    plain: Lowered | None = field(default=None, init=False)  # as lowered without options, once that has been done
    _verified_on: set[str] = field(default_factory=set, init=False)
    _measured: list[OutputError] | None = field(default=None, init=False)  # of the plain program

    @property
    def graphs(self) -> dict[str, GraphModule]:
        return {name: method.graph for name, method in self.methods.items()}

    @property
    def float_graphs(self) -> dict[str, GraphModule]:
        return {name: method.source.graph for name, method in self.methods.items()}

    @property
    def shares_state(self) -> bool:
        paths = [path for graph in self.graphs.values() for path in state_paths(graph)]
        return len(set(paths)) < len(paths)

    @property
    def is_quantized(self) -> bool:
        return any(decision.scheme for graph in self.graphs.values() for _, decision in decided_nodes(graph))

    def require_no_fault(self) -> None:
        if self.fault:
            raise ProgramError(self.fault)

    def errors(self, results: Sequence[Outputs | None]) -> list[OutputError]:
        """Of results for the first scored calls."""
        names = {name: method.signature.output_names for name, method in self.methods.items()}
        return measure(names, self.truth.scored, results)

    @takes_turns
    def errors_on_the_runtime(self, lowered: Lowered) -> list[OutputError]:
        if lowered is self.plain and self._measured is not None:
            return self._measured
        calls, data = self.truth.scored.calls, next(iter(lowered.data_files.values()), None)
        with progress.stage("Scoring"):
            found = self.errors(HOST.run(lowered.program, calls, data=data, expected_seconds=len(calls)))
        self._measured = found if lowered is self.plain else self._measured
        return found

    @takes_turns
    def build(
        self,
        *,
        partitioners: Sequence[Any] = (),
        constant_methods: Mapping[str, Any] | None = None,
        backend_config: Any = None,
        etrecord: PathLike | None = None,
        verify: bool = True,
        verify_on: Iterable[str] = (),
    ) -> Lowered:
        """Lower, hold the result to the plan, and verify it. The plain program goes through each step only once."""
        is_plain = not (partitioners or constant_methods or backend_config or etrecord is not None)
        done = self._verified_on if is_plain else set()
        targets = [target for target in _targets(verify, verify_on) if target.name not in done]
        if HOST in targets:
            HOST.start()  # it imports torch while this process lowers
        known = self.plain if is_plain else None
        with progress.stage("Lowering") if not known else contextlib.nullcontext(), stack_traces(etrecord is not None):
            lowered = known or lower(
                {
                    name: method.export(with_history=etrecord is not None, shares_state=len(self.methods) > 1)
                    for name, method in self.methods.items()
                },
                partitioners=partitioners,
                constant_methods={**self.constants, **(constant_methods or {})},
                backend_config=backend_config,
                etrecord=etrecord is not None,
            )
        if is_plain:
            self.plain = lowered
        if not known or self.settings.strict:
            self._hold_to_plan(lowered)
        if targets:
            with progress.stage("Verifying"):
                verification.verify(lowered, self.methods, self.truth, targets)
            done.update(target.name for target in targets)
        if etrecord is not None:
            with replacing(etrecord) as scratch:
                lowered.etrecord.save(str(scratch))
        return lowered

    def _hold_to_plan(self, lowered: Lowered) -> None:
        for name, graph in self.graphs.items():
            if strays := layers_off_plan(graph, lowered.layers_outside[name]):
                message = (
                    f"The delegate refused {', '.join(map(repr, strays))} of {name!r}, planned as int8. Outside it, a "
                    "layer runs slowly, in float, and has its weight dequantized on each call. Fix the sizes that "
                    "vary there, or keep it in float with set_module_name(name, None)."
                )
                if self.settings.strict:
                    raise ProgramError(f"{message} Drop strict=True to accept the program as it is.")
                warn(message)

    def load(self, name: str) -> Callable[[Flat], list[Any]]:
        """A method of the verified program, in this process and in its first state, as a function of flat inputs."""
        loaded, count = LoadedMethod(self.build().program, name), self.methods[name].signature.out_spec.num_leaves
        return lambda inputs: (outputs := loaded(inputs))[len(outputs) - count :]  # changed inputs come first


def _targets(verify: bool, verify_on: Iterable[str]) -> list[Target]:
    on_arm = arm_targets(verify_on)
    if on_arm and not verify:
        raise ConfigError("verify_on asks for verification, and verify=False forbids it. Drop one of them.")
    return list(dict.fromkeys([HOST, *on_arm])) if verify else []
