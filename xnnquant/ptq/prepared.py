"""Post-training quantization: a module that calibrates when it is called, and its conversion."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.fx import GraphModule

from xnnquant import pipeline
from xnnquant.backend.targets import Call
from xnnquant.capture import samples
from xnnquant.capture.exporting import Captured
from xnnquant.capture.signature import Flat
from xnnquant.config.settings import Settings
from xnnquant.errors import CalibrationError
from xnnquant.graph import attributes
from xnnquant.graph.torch_private import pytree
from xnnquant.graph.tracing import takes_turns
from xnnquant.program.method import Method
from xnnquant.program.program import FORWARD, Program
from xnnquant.ptq import steps
from xnnquant.ptq.calibrator import Calibrator, CallLog, State, blaming_the_sample
from xnnquant.recovery import smoothing
from xnnquant.recovery.technique import RoundingCache
from xnnquant.report.layer_error import output_sqnr
from xnnquant.report.review import warn_of_a_poor_result

_UNCHANGED_DB = 45.0


class PreparedModel(nn.Module):
    """Call it on real samples, as you would the model, and then pass it to `convert`."""

    def __init__(
        self, methods: Mapping[str, Captured], settings: Settings, calibrator: Calibrator, *, absorbs: bool = False
    ) -> None:
        """The `methods` have been through `pipeline.plan`, and are used up."""
        super().__init__()
        early = settings if absorbs else settings.with_recovery(correct_bias=False)
        planned = {name: method.graph for name, method in methods.items()}
        graphs, self._gains = steps.recover_float_graphs(planned, early.recovery, calibrator)
        self._settings, self._log = settings, CallLog(graphs)
        # Observing edits a graph, and verification and the report need the float one.
        self._float = {
            name: dataclasses.replace(methods[name], graph=attributes.copy_graph(graph))
            for name, graph in graphs.items()
        }
        self._observed: dict[str, GraphModule] = {}
        for name, graph in graphs.items():
            self._observed[name] = pipeline.observe(settings, graph)
            steps.stream_statistics(self._observed[name], settings.recovery)
        self.observed = nn.ModuleList(self._observed.values())
        self.eval()

    @takes_turns
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        method = self._float[FORWARD]
        flat = method.signature.flatten(args, kwargs, CalibrationError)
        return self._calibrate(Call(FORWARD, samples.check_sample(method.signature, flat, method.masks)), {})

    def _calibrate(self, call: Call, state: State) -> Any:
        graph = self._observed[call.method]
        attributes.load_state(graph, state)
        with blaming_the_sample(graph, earlier_calls=0 if state else self._log.count):
            outputs = self._float[call.method].signature.call(graph, call.inputs)
        self._log.add(call)
        return outputs

    def _convert(self, rounded: RoundingCache | None = None) -> Program:
        graphs = {name: attributes.copy_graph(graph) for name, graph in self._observed.items()}  # this stays usable
        for name, graph in graphs.items():
            attributes.load_state(graph, attributes.state_of(self._float[name].graph))  # calibration has changed it
        gains = steps.recover_weights(graphs, self._settings.recovery, {} if rounded is None else rounded)
        methods = {name: Method(pipeline.convert(graph), self._float[name]) for name, graph in graphs.items()}
        program = Program(methods, self._settings, list(self._log.calls), self._gains + gains)
        warn_of_a_poor_result(program)
        return program


def calibrated(planned: Captured, settings: Settings, kept: Sequence[Flat], stream: Iterable[Flat]) -> PreparedModel:
    """`stream` starts with `kept`. Biases that were absorbed for those must suit all the others too."""
    calls, calibrator = (Call(FORWARD, sample) for sample in stream), Calibrator.of_samples(kept)
    first, later = list(itertools.islice(calls, len(kept))), list(itertools.islice(calls, 1))
    spare = planned.copy() if later else None

    def prepared(method: Captured, *, absorbs: bool) -> PreparedModel:
        model = PreparedModel({FORWARD: method}, settings, calibrator, absorbs=absorbs)
        for call in first:
            model._calibrate(call, {})
        return model

    models = [prepared(planned, absorbs=True)]
    if spare and any(smoothing.ABSORPTION in gain.technique for gain in models[0]._gains):
        models.append(prepared(spare, absorbs=False))  # the stream cannot be read again, so both see it
    for call in itertools.chain(later, calls):
        outputs = [pytree.tree_leaves(model._calibrate(call, {})) for model in models]
        if len(models) > 1 and output_sqnr(outputs[1], outputs[0]) < _UNCHANGED_DB:
            del models[0]
    return models[0]
