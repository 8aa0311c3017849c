"""What the own flow returns."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from xnnquant.annotation.conversion.weights import QuantizedWeight, read_weights
from xnnquant.capture.exporting import FORWARD
from xnnquant.capture.signature import Flat
from xnnquant.deploy.method import Method
from xnnquant.deploy.program import Program
from xnnquant.deploy.report.accuracy import AccuracyReport
from xnnquant.deploy.report.accuracy_gate import require_accuracy
from xnnquant.deploy.report.evaluation import ScoreReport
from xnnquant.deploy.report.report import Report, report_of
from xnnquant.deploy.state_file import write_state
from xnnquant.deploy.tuning.advice import tried_advice
from xnnquant.deploy.verification.verdict import check_min_sqnr
from xnnquant.errors import ConfigError, FileFormatError, warn
from xnnquant.files import PathLike, write_together
from xnnquant.graph.attributes import copy_graph
from xnnquant.graph.torch_private import pytree
from xnnquant.graph.tracing import exclusively
from xnnquant.quantizer import comes_from_subclass, quantizer_of
from xnnquant.runtime.lowering import Lowered


class Deployable:
    """A result that can become a `.pte`."""

    _program: Program

    def to_pte(
        self,
        *,
        partitioners: Sequence[Any] = (),
        constant_methods: Mapping[str, Any] | None = None,
        backend_config: Any = None,
        etrecord: PathLike | None = None,
        verify: bool = True,
        verify_on: Iterable[str] = (),
        min_sqnr: float | None = None,
    ) -> bytes:
        """Lower to an ExecuTorch program, run it as an app would, and compare it with the model.

        Args:
            partitioners: Further partitioners, which get what XNNPACK's leaves.
            constant_methods: Names and values of methods that return a constant.
            backend_config: An `ExecutorchBackendConfig`.
            etrecord: Where to write an ETRecord, for ExecuTorch's debugging tools.
            verify: False for a program whose kernels exist only in the app.
            verify_on: Arm processors to verify on as well, by qemu's names, such as "cortex-a76".
            min_sqnr: The least accuracy of any output, in dB. By default only a ruined program, under 12, is refused.

        Raises:
            ProgramError: If the program does not lower, does not run, is not the model, or is too inaccurate.
        """
        lowered = self._accepted(
            partitioners=partitioners,
            constant_methods=constant_methods,
            backend_config=backend_config,
            etrecord=etrecord,
            verify=verify,
            verify_on=verify_on,
            min_sqnr=min_sqnr,
        )
        if lowered.data_files:
            warn("The program has external constants, which these bytes lack. Use save, which writes them beside it.")
        return lowered.program

    def save(self, path: PathLike, **options: Any) -> None:
        """Write the `.pte`, whole or not at all. The options are those of `to_pte`.

        External constants go beside it, as `model.ptd` for `model.pte`. Both files are written, or neither.
        """
        write_together(self._files(path, options))

    @exclusively
    def _accepted(self, *, min_sqnr: float | None = None, verify: bool = True, **options: Any) -> Lowered:
        program = self._program
        check_min_sqnr(min_sqnr)
        if min_sqnr is not None and not verify:
            raise ConfigError("min_sqnr needs a verified run of the program. Drop it, or drop verify=False.")
        # A subclass may change the graph on purpose. Its user then says how far from the model that may take it.
        if verify and (min_sqnr is None or not comes_from_subclass(program.settings)):
            program.require_no_fault()
        lowered = program.build(verify=verify, **options)
        if min_sqnr is not None:
            verdict = program.verdict(lowered)
            if verdict is None:
                raise ConfigError("min_sqnr needs the model's answers. This result has none, so use xnnquant.verify.")
            require_accuracy(program, verdict, min_sqnr)
        elif verify:
            self._require_the_default_accuracy(lowered)
        return lowered

    def _require_the_default_accuracy(self, lowered: Lowered) -> None:
        if verdict := self._program.verdict(lowered):
            require_accuracy(self._program, verdict, None)

    def _files(self, path: PathLike, options: Mapping[str, Any]) -> dict[PathLike, bytes]:
        lowered = self._accepted(**options)
        suffixes = [f".{tag}.ptd" if len(lowered.data_files) > 1 else ".ptd" for tag in lowered.data_files]
        beside = [Path(path).with_suffix(suffix) for suffix in suffixes]
        if Path(path) in beside:
            raise FileFormatError(f"{path} is the name that the program's constants get. End it in .pte.")
        return {**dict(zip(beside, lowered.data_files.values(), strict=True)), path: lowered.program}


class QuantizedModel(Deployable):
    """A quantized model. `quantize`, `convert`, `tune` and `load_state` make one.

    Attributes:
        quantizer: A copy of the selectors that it was made with, to change for the next try.
    """

    _accuracy: AccuracyReport | None = None  # an earlier release's pickle lacks it

    def __init__(
        self, program: Program, score: ScoreReport | None = None, accuracy: AccuracyReport | None = None
    ) -> None:
        self._program = program
        self._score = score
        self._accuracy = accuracy
        self.quantizer = quantizer_of(program.settings)

    def __getstate__(self) -> dict[str, Any]:
        made_on_use = "_runtime", "module", "report", "weights"
        return {name: item for name, item in vars(self).items() if name not in made_on_use}

    @property
    def _method(self) -> Method:
        return self._program.methods[FORWARD]

    @functools.cached_property
    def module(self) -> GraphModule:
        """A copy of the converted graph, which simulates the program in PyTorch.

        A dynamic conv has one range here, and is more exact on the runtime, with one for each image or pixel.
        """
        return copy_graph(self._method.graph)

    def export(self) -> ExportedProgram:
        """The converted graph, exported with the model's dynamic shapes, to lower by hand."""
        self._require_the_model()
        return self._method.export(for_our_lowering=False)

    def save_state(self, path: PathLike) -> None:
        """Write one safetensors file from which `load_state` rebuilds this model without data."""
        self._require_the_model()
        write_state(path, self._program)

    def _require_the_model(self) -> None:
        if not comes_from_subclass(self._program.settings):
            self._program.require_no_fault()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the program on the ExecuTorch runtime, and return what the model's `forward` would."""
        signature = self._method.signature
        outputs = self._runtime(signature.check(signature.flatten(args, kwargs)))
        return pytree.tree_unflatten(outputs, signature.out_spec)

    @functools.cached_property
    def _runtime(self) -> Callable[[Flat], list[Any]]:
        self._require_the_model()
        return self._program.load(FORWARD)

    @functools.cached_property
    def report(self) -> Report:
        """Its `Report`."""
        return report_of(self._program, score=self._score, accuracy=self._accuracy, advise=tried_advice)

    @functools.cached_property
    def weights(self) -> Mapping[str, QuantizedWeight]:
        """A `QuantizedWeight` for each parameter's name, to check another implementation against."""
        return MappingProxyType(read_weights(self._method.graph))
