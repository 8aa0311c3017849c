"""`QuantizedModel`: what the own flow returns."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from xnnquant.backend.lowering import Lowered
from xnnquant.backend.runtime import LoadedMethod
from xnnquant.backend.targets import HOST, Target
from xnnquant.capture.signature import Flat
from xnnquant.conversion.weights import QuantizedWeight, read_weights
from xnnquant.errors import ProgramError
from xnnquant.files import PathLike, write_atomically
from xnnquant.graph.attributes import copy_graph
from xnnquant.graph.torch_private import pytree
from xnnquant.program import verification
from xnnquant.program.method import Method
from xnnquant.program.program import build_program, hold_to_plan, lower_methods, targets_for
from xnnquant.program.state_file import Fingerprint, write_state
from xnnquant.quantizer import XNNPACKQuantizer
from xnnquant.report.report import Evidence, Report, build_report


class QuantizedModel:
    """A quantized model. `quantize`, `convert`, `tune` and `load_state` make one.

    Attributes:
        module: The converted graph, which simulates the program in PyTorch.
        quantizer: The selectors that it was made with.
    """

    def __init__(
        self, method: Method, quantizer: XNNPACKQuantizer, evidence: Evidence, fingerprint: Fingerprint
    ) -> None:
        self.module: GraphModule = copy_graph(method.graph)
        self.quantizer = quantizer
        self._method, self._evidence, self._fingerprint = method, evidence, fingerprint
        self._lowered: Lowered | None = None
        self._verified_on: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {name: item for name, item in vars(self).items() if name not in ("_runtime", "weights")}  # made on use

    def export(self) -> ExportedProgram:
        """The converted graph, exported with the model's dynamic shapes, to lower by hand."""
        return self._method.export()

    def to_pte(
        self,
        *,
        partitioners: Sequence[Any] = (),
        constant_methods: Mapping[str, Any] | None = None,
        backend_config: Any = None,
        etrecord: PathLike | None = None,
        verify: bool = True,
        verify_on: Iterable[str] = (),
    ) -> bytes:
        """Lower to an ExecuTorch program, run it, and compare it with `module`.

        Args:
            partitioners: Further partitioners, which get what XNNPACK's leaves.
            constant_methods: Names and values of methods that return a constant.
            backend_config: An `ExecutorchBackendConfig`.
            etrecord: Where to write an ETRecord, for ExecuTorch's debugging tools.
            verify: False for a program whose kernels exist only in the app.
            verify_on: Arm processors to verify on as well, by qemu's names, such as "cortex-a76".

        Raises:
            ProgramError: If the program does not lower, does not run, or disagrees.
        """
        if partitioners or constant_methods or backend_config or etrecord is not None:
            return build_program(
                {"forward": self._method},
                partitioners=partitioners,
                constant_methods=constant_methods,
                backend_config=backend_config,
                etrecord=etrecord,
                verify=verify,
                verify_on=verify_on,
            ).program
        return self._plain_program(targets_for(verify, verify_on)).program

    def _plain_program(self, targets: Sequence[Target] = (HOST,)) -> Lowered:
        methods = {"forward": self._method}
        targets = [target for target in targets if target.name not in self._verified_on]
        if HOST in targets:
            HOST.start()
        is_new = self._lowered is None
        self._lowered = self._lowered or lower_methods(methods)
        if is_new or self._method.is_strict:
            hold_to_plan(self._lowered, methods)
        if targets:
            verification.verify(self._lowered.program, methods, targets)
            self._verified_on.update(target.name for target in targets)
        return self._lowered

    def save(self, path: PathLike, **options: Any) -> None:
        """Write the `.pte`, whole or not at all. The options are those of `to_pte`."""
        write_atomically(path, self.to_pte(**options))

    def save_state(self, path: PathLike) -> None:
        """Write one safetensors file from which `load_state` rebuilds this model without data."""
        write_state(path, self._method, self.quantizer, self._evidence, self._fingerprint)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the program on the ExecuTorch runtime, and return what the model's `forward` would."""
        signature = self._method.signature
        outputs = self._runtime(signature.check(signature.flatten(args, kwargs)))
        return pytree.tree_unflatten(outputs, signature.out_spec)

    def _load(self) -> Callable[[Flat], list[Any]]:
        """The program in its first state, as a function of flat inputs."""
        loaded, count = LoadedMethod(self.to_pte()), self._method.signature.out_spec.num_leaves
        return lambda inputs: (outputs := loaded(inputs))[len(outputs) - count :]  # changed inputs come first

    _runtime = functools.cached_property(_load)

    @functools.cached_property
    def report(self) -> Report:
        """Each layer's precision, error, size and time, and what the program holds. The first use lowers it."""
        failure = None
        try:
            self._plain_program()
        except ProgramError as error:
            failure = str(error)
        return build_report(self._method.graph, self._evidence, self._lowered, self._method.example, failure)

    @functools.cached_property
    def weights(self) -> Mapping[str, QuantizedWeight]:
        """The integers and scales that the program holds, by parameter name."""
        return MappingProxyType(read_weights(self._method.graph))
