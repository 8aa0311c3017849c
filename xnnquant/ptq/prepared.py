"""Post-training quantization: a module that calibrates when it is called, and its conversion."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import ObserverBase

from xnnquant import pipeline, progress
from xnnquant.algorithms import smoothquant
from xnnquant.algorithms.technique import RoundingCache
from xnnquant.backend.targets import Call
from xnnquant.calibration.gains import Gain
from xnnquant.capture import samples
from xnnquant.capture.exporting import Captured
from xnnquant.capture.signature import Flat
from xnnquant.config.settings import Settings
from xnnquant.errors import CalibrationError
from xnnquant.graph import attributes
from xnnquant.graph.nodes import aten, calls_to
from xnnquant.graph.running import run_through
from xnnquant.graph.torch_private import pytree
from xnnquant.graph.tracing import takes_turns
from xnnquant.observers.fake_quant import ActivationFakeQuant
from xnnquant.program.method import Method
from xnnquant.program.program import FORWARD, Program
from xnnquant.program.scored import Scored
from xnnquant.ptq import held_out, steps
from xnnquant.ptq.calibrator import MOST_REPLAYED, Calibrator, CallLog, Graphs, State, blaming_the_sample
from xnnquant.ptq.constant_inputs import InputWatch
from xnnquant.report.layer_error import output_sqnr
from xnnquant.report.review import warn_of_a_poor_result

_UNCHANGED_DB = 45.0


class PreparedModel(nn.Module):
    """Call it on real samples, as you would the model, and then pass it to `convert`."""

    def __init__(
        self,
        methods: Mapping[str, Captured],
        settings: Settings,
        calibrator: Calibrator,
        *,
        absorbs: bool = False,
        gains: Sequence[Gain] | None = None,
    ) -> None:
        """The `methods` have been through `pipeline.plan`, and are used up.

        With `gains`, they have been through the techniques for float graphs too.
        """
        super().__init__()
        early = settings if absorbs else settings.with_recovery(correct_bias=False)
        graphs: Graphs = {name: method.graph for name, method in methods.items()}
        if gains is None:
            graphs, gains = steps.recover_float_graphs(graphs, early.recovery, calibrator)
        self._gains = list(gains)
        self._calibrator, self._watches = calibrator, {name: InputWatch(method) for name, method in methods.items()}
        self._settings, self._log = settings, CallLog(graphs)
        # Observing edits a graph, and verification and the report need the float one.
        self._float = {
            name: dataclasses.replace(methods[name], graph=attributes.copy_graph(graph))
            for name, graph in graphs.items()
        }
        self._observed: dict[str, GraphModule] = {}
        self._scored: Scored | None = None
        for name, graph in graphs.items():
            self._observed[name] = pipeline.observe(settings, graph)
            if not calibrator.samples:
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
        self._note(call)
        return outputs

    def _note(self, call: Call) -> None:
        self._log.add(call)
        self._watches[call.method].add(call.inputs)

    def _learn_from(self, sample: Flat) -> None:
        """Where the calibrator holds samples, only static ranges need more, so the graph runs up to the last one."""
        if not self._calibrator.samples or not self._log.count:
            self._calibrate(Call(FORWARD, sample), {})
            return
        graph = self._observed[FORWARD]
        if observers := [node for node in graph.graph.find_nodes(op="call_module") if _keeps_ranges(graph, node)]:
            with blaming_the_sample(graph, earlier_calls=0):
                run_through(graph, sample, observers[-1])
        self._note(Call(FORWARD, sample))

    def _convert(self, rounded: RoundingCache | None = None, *, reviews: bool = True) -> Program:
        graphs = {name: attributes.copy_graph(graph) for name, graph in self._observed.items()}  # this stays usable
        for name, graph in graphs.items():
            attributes.load_state(graph, attributes.state_of(self._float[name].graph))  # calibration has changed it
        gains = steps.recover_weights(
            graphs, self._settings.recovery, self._calibrator, {} if rounded is None else rounded
        )
        methods = {name: Method(pipeline.convert(graph), self._float[name]) for name, graph in graphs.items()}
        program = Program(methods, self._settings, list(self._log.calls), self._gains + gains)
        program.samples, program.scored = self._calibrator.samples[:MOST_REPLAYED], self._scored
        if reviews:
            for watch in self._watches.values():
                watch.warn()
            warn_of_a_poor_result(program)
        return program


class _AbsorptionCheck:
    """Whether a graph with absorbed biases still gives the model's results, on samples that come in order."""

    def __init__(self, exact: Captured, absorbed: GraphModule) -> None:
        self._signature, self._count = exact.signature, 0
        self._graphs = [attributes.copy_graph(graph) for graph in (exact.graph, absorbed)]

    def suits(self, sample: Flat) -> bool:
        with blaming_the_sample(self._graphs[0], earlier_calls=self._count):
            exact, absorbed = (pytree.tree_leaves(self._signature.call(graph, sample)) for graph in self._graphs)
        self._count += 1
        return not output_sqnr(exact, absorbed) < _UNCHANGED_DB


def _keeps_ranges(graph: GraphModule, node: Node) -> bool:
    called = graph.get_submodule(str(node.target))
    return any(isinstance(each, ObserverBase | ActivationFakeQuant) for each in called.modules())


def calibrated(
    planned: Captured, settings: Settings, kept: Sequence[Flat], stream: Iterable[Flat], total: int | None = None
) -> PreparedModel:
    """`stream` starts with `kept`, and has `total` samples. Without state, some kept ones are held out."""
    has_state = bool(attributes.state_paths(planned.graph))
    fitted, unseen = (list(kept), []) if has_state else held_out.split(kept)
    calibrator = Calibrator.of_samples(kept) if has_state else Calibrator.of_independent(fitted, unseen)
    with blaming_the_sample(planned.graph, earlier_calls=0):
        scored = Scored.of(planned, unseen) if unseen else None
    later = itertools.islice(stream, len(kept), None)
    first_later = list(itertools.islice(later, 1))
    spare = planned.copy() if calls_to(planned.graph, aten.relu.default) else None
    models, check = [PreparedModel({FORWARD: planned}, settings, calibrator, absorbs=True)], None
    if spare and any(smoothquant.ABSORPTION in gain.technique for gain in models[0]._gains):
        # Biases that were absorbed for the first samples must suit all the others.
        check = _AbsorptionCheck(spare, models[0]._float[FORWARD].graph)
        if not all(map(check.suits, kept if has_state else [*fitted[MOST_REPLAYED:], *unseen])):
            models = [PreparedModel({FORWARD: spare}, settings, calibrator)]
        elif first_later:  # the stream is read once, by both
            models.append(PreparedModel({FORWARD: spare}, settings, calibrator))
    del spare
    check = check if len(models) > 1 else None
    with progress.stage("Calibrating", total) as bar:
        bar.update(len(unseen))
        for index, sample in enumerate(itertools.chain(fitted, first_later, later)):
            for model in models:
                model._learn_from(sample)
            if check and index >= len(fitted) and not check.suits(sample):
                models, check = models[1:], None
            bar.update()
    model, model._scored = models[0], scored
    model._gains += steps.recover_ranges(model._observed, settings.recovery, calibrator)
    return model
