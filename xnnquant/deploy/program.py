"""`Program`: converted methods with the weights and state that they share, and the way to a verified `.pte`."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import GraphModule

from xnnquant import progress
from xnnquant.annotation.planning.decisions import decided_nodes, layers_off_plan
from xnnquant.capture.reference import Outputs
from xnnquant.capture.signature import Flat
from xnnquant.config.settings import Settings
from xnnquant.deploy import pickling
from xnnquant.deploy.method import Method
from xnnquant.deploy.simulation import simulate_on_arm
from xnnquant.deploy.verification.capacities import check_capacities
from xnnquant.deploy.verification.truth import Truth, forms_by_method
from xnnquant.deploy.verification.verdict import Verdict, verdict_on
from xnnquant.deploy.verification.verifier import Verifier
from xnnquant.deploy.verification.yardstick import Forms, Yardstick
from xnnquant.engine.calibration.dataset import Dataset
from xnnquant.engine.calibration.gains import Gain
from xnnquant.errors import ConfigError, ProgramError, warn
from xnnquant.files import PathLike, replacing
from xnnquant.graph.attributes import state_paths
from xnnquant.graph.tracing import exclusively, stack_traces
from xnnquant.runtime.loading import LoadedMethod
from xnnquant.runtime.lowering import Lowered, lower
from xnnquant.runtime.targets import HOST, Call, Target, arm_targets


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
    observed: GraphModule | None = None  # that method before it was converted, with its ranges and integers
    fault: str | None = None  # why its float graphs are not the model
    constants: Mapping[str, Any] = field(default_factory=dict)  # methods that return a constant
    earlier_verdict: Verdict | None = None  # from before it was pickled, and lost its samples
    plain: Lowered | None = field(default=None, init=False)  # as lowered without options, once that has been done
    _verified_on: set[str] = field(default_factory=set, init=False)
    _plain_verifier: Verifier | None = field(default=None, init=False)
    # Scored calls, and what the simulation of Arm has given for the first few of them.
    _first_on_arm: tuple[Sequence[Call], Sequence[Outputs | None]] = field(default=((), ()), init=False)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Program":
        twin = object.__new__(Program)
        memo[id(self)] = twin
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return pickling.without_samples(vars(self), self._best_known_verdict())

    @exclusively
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(pickling.restored(state))

    def _best_known_verdict(self) -> Verdict | None:
        """Without lowering: the runtime's where it has given one, and otherwise the converted graphs'."""
        verdict = self._plain_verifier.known_verdict if self._plain_verifier else self.earlier_verdict
        if verdict is None and self.truth.scored.calls:
            verdict = self.simulated_verdict()
        return verdict or self.earlier_verdict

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
        decisions = [decision for graph in self.graphs.values() for _, decision in decided_nodes(graph)]
        return any(decision.scheme or decision.is_half for decision in decisions)

    def require_no_fault(self) -> None:
        if self.fault:
            raise ProgramError(self.fault)

    @functools.cached_property
    def forms(self) -> Forms:
        return forms_by_method({name: method.source for name, method in self.methods.items()})

    @exclusively
    def simulated_verdict(self, most_calls: int | None = None, truth: Truth | None = None) -> Verdict:
        """On the converted graphs, for the first scored calls of its truth or of another."""
        truth = truth or self.truth
        yardstick = Yardstick(self.forms, self.float_graphs, truth.scored.calls, truth.scored.outputs)
        results = simulate_on_arm(self.graphs, truth.scored.calls[:most_calls])
        if most_calls:
            self._first_on_arm = truth.scored.calls, results
        return verdict_on(yardstick.errors(results, self.graphs), yardstick, truth)

    @exclusively
    def verdict(self, lowered: Lowered) -> Verdict | None:
        """On the runtime. None if there are no answers of the model to compare with."""
        return self.verifier(lowered).verdict() if self.truth.scored.calls else self.earlier_verdict

    def verifier(self, lowered: Lowered) -> Verifier:
        """The plain program's is kept, with what it has measured."""
        known = self._plain_verifier
        if known and known.program is lowered.program and known.truth is self.truth:
            return known
        if len(lowered.data_files) > 1:
            raise ProgramError(
                f"The program has {len(lowered.data_files)} files of external constants, and ExecuTorch's Python "
                "runtime loads only one. Give all constants one tag, or pass verify=False."
            )
        data = next(iter(lowered.data_files.values()), None)
        signatures = {name: method.signature for name, method in self.methods.items()}
        verifier = Verifier(lowered.program, data, self.truth, signatures, self.forms, self.float_graphs, self.graphs)
        simulated_calls, first_results = self._first_on_arm
        if simulated_calls is self.truth.scored.calls:
            verifier.first_on_arm = first_results
        if lowered is self.plain:
            self._plain_verifier = verifier
        return verifier

    @exclusively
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
                self._check_calls(lowered, targets)
            done.update(target.name for target in targets)
        if etrecord is not None:
            with replacing(etrecord) as scratch:
                lowered.etrecord.save(str(scratch))
        return lowered

    def _check_calls(self, lowered: Lowered, targets: Sequence[Target]) -> None:
        """The graphs were compared with the model before. So an error here is the runtime's or the lowering's."""
        verifier = self.verifier(lowered)
        for name, method in self.methods.items():
            check_capacities(lowered.program, name, method.signature)
        if uncalled := self.methods.keys() - {call.method for each in self.truth.checked for call in each.calls}:
            raise ProgramError(f"{min(uncalled)!r} fails on the example inputs, so its program cannot be verified.")
        for sequence in self.truth.checked:
            verifier.check_calls(sequence.calls, targets, sequence.erratic)
        try:
            verifier.check_calls(self.truth.below.calls, targets)
        except ProgramError as error:
            warn(
                "The runtime does not check the least value of a variable size, so the app must keep to it. Below it: "
                f"{str(error).splitlines()[0]}"
            )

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
        loaded = LoadedMethod(self.build().program, name)
        return functools.partial(loaded.returned, count=self.methods[name].signature.out_spec.num_leaves)


def _targets(verify: bool, verify_on: Iterable[str]) -> list[Target]:
    on_arm = arm_targets(verify_on)
    if on_arm and not verify:
        raise ConfigError("verify_on asks for verification, and verify=False forbids it. Drop one of them.")
    return list(dict.fromkeys([HOST, *on_arm])) if verify else []
