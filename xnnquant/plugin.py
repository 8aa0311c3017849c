"""The engine in the plugin flow, where torchao prepares and converts, and the user's own loop calibrates.

`annotate` leaves a module in the graph that keeps samples of its calls. torchao's conversion calls our last fake
quantizer, and that runs the engine on those samples and puts the result in the prepared graph's place.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import FakeQuantizeBase, ObserverBase
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from xnnquant import pipeline, ptq
from xnnquant.backend.targets import Call
from xnnquant.calibration.dataset import Collector, Dataset
from xnnquant.calibration.quantized_layers import quantized_layers
from xnnquant.capture.exporting import FORWARD
from xnnquant.capture.reference import copied
from xnnquant.capture.widening import OTHER_FLOATS, as_dtype, compute_in_float32, other_dtypes
from xnnquant.config.selectors import Selectors
from xnnquant.config.settings import Settings
from xnnquant.conversion import convert_fake_quants
from xnnquant.errors import CalibrationError, warn
from xnnquant.graph import attributes
from xnnquant.graph.closeness import RUINED_DB
from xnnquant.graph.constants import evaluate, set_argument
from xnnquant.graph.editing import bypass, tidy
from xnnquant.graph.nodes import is_tensor, operand, value
from xnnquant.graph.quantized import is_quantization
from xnnquant.graph.tracing import takes_turns
from xnnquant.observers.fake_quant import ActivationFakeQuant, FakeQuant, fake_quant_at
from xnnquant.planning.annotation import place_fake_quants
from xnnquant.planning.planner import plan_again

_RECORDER, _UNVARIED = "input_recorder", "unvaried_inputs"


class InputRecorder(nn.Module):
    """Keeps a bounded, even draw of the graph's calls, in float32, for as long as its observers are on."""

    _is_impure = True  # keeps FX from removing a call whose result nothing reads

    def __init__(
        self,
        settings: Settings,
        state: Sequence[str],
        observer: FakeQuant,
        widened: frozenset[torch.dtype],
        foreign: frozenset[torch.dtype],
    ) -> None:
        super().__init__()
        self.settings = Settings(Selectors(), settings.strict, settings.recovery, is_plugin=True)  # fit to pickle
        self.collector, self.may_observe_anew, self.has_all_data = Collector(), not widened, True
        self._state, self._observer, self.widened, self._count = state, [observer], widened, 0
        self._running, self._foreign, self.loaded_unvaried = list[Any](), foreign, list[int]()

    def forward(self, *values: Any) -> None:
        """It gets the graph's inputs and then its state as a call begins, and nothing as it ends without an error."""
        if not self._observer[0].observer_enabled or torch.compiler.is_compiling():
            return
        with torch.inference_mode(False):
            if values:  # under autocast, a float32 graph takes other floats too
                on_cpu = [each.cpu() if isinstance(each, Tensor) else each for each in values]
                self._running = copied(as_dtype(on_cpu, self.widened | self._foreign))
            elif self._running:
                count = len(self._running) - len(self._state)
                state = dict(zip(self._state, self._running[count:], strict=True))
                self.collector.add(Call(FORWARD, self._running[:count]), state, self._count)
                self._running, self._count = [], self._count + 1

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Only where the ranges alone would be wrong, so that other checkpoints have no key of ours."""
        if unvaried := self.collector.dataset().unvaried.get(FORWARD) or self.loaded_unvaried:
            destination[prefix + _UNVARIED] = torch.tensor(unvaried)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *_: Any, **__: Any) -> None:
        """Ranges that were loaded come from samples that this has not seen."""
        self.has_all_data = False
        self.loaded_unvaried = state_dict.get(prefix + _UNVARIED, torch.zeros(0)).long().tolist()


def annotate(settings: Settings, graph: GraphModule, *, trains: bool, may_observe_anew: bool) -> None:
    """`may_observe_anew` is False if a subclass has its own hand in the fake quantizers, so that they must stay."""
    earlier = _take_recorder(graph)  # of another quantizer of our kind
    fake_quants = pipeline.annotate(settings, graph, converter=_convert)
    if trains or not (fake_quants or earlier):
        return
    state = {str(node.target): node for node in sorted(attributes.state_nodes(graph)) if node.op == "get_attr"}
    taken = {
        value(node).dtype for node in filter(is_tensor, (*graph.graph.find_nodes(op="placeholder"), *state.values()))
    }
    foreign = frozenset(OTHER_FLOATS) - taken
    recorder = earlier or InputRecorder(settings, list(state), fake_quants[0], other_dtypes(graph), foreign)
    recorder.may_observe_anew &= may_observe_anew
    graph.add_module(_RECORDER, recorder)
    with graph.graph.inserting_before(next(node for node in graph.graph.nodes if node.op == "call_function")):
        buffers = [graph.graph.node_copy(node) for node in state.values()]
        graph.graph.call_module(_RECORDER, (*graph.graph.find_nodes(op="placeholder"), *buffers))
    with graph.graph.inserting_before(graph.graph.output_node()):
        graph.graph.call_module(_RECORDER)
    graph.recompile()


def _take_recorder(graph: GraphModule) -> InputRecorder | None:
    for node in graph.graph.find_nodes(op="call_module", target=_RECORDER):
        for each in (node, *(source for source in node.all_input_nodes if source.op == "get_attr")):
            graph.graph.erase_node(each)
    if recorder := getattr(graph, _RECORDER, None):
        delattr(graph, _RECORDER)
    return recorder


@takes_turns
@torch.no_grad()
def _convert(module: GraphModule) -> None:
    recorder = _take_recorder(module)
    ours = [each for each in module.modules() if isinstance(each, FakeQuant)]
    if recorder and not any(each.fake_quant_enabled for each in ours):  # or a composed quantizer trains it
        dataset = recorder.collector.dataset()
        has_ranges = any(isinstance(each, ActivationFakeQuant) and each.has_data for each in ours)
        if any(not each.is_cpu for each in (*module.parameters(), *module.buffers())):
            warn("The accuracy techniques run on the CPU, and were left out. Call .cpu() before convert_pt2e.")
        elif recorder.has_all_data and (dataset.fitted or not has_ranges):
            _improve(module, dataset, recorder)
        elif has_ranges and set(recorder.loaded_unvaried) - _varied(dataset):
            _refuse_unvaried(module, recorder.loaded_unvaried)
    convert_fake_quants(module, is_plugin=True)


def _varied(dataset: Dataset) -> set[int]:
    positions = range(len(dataset.fitted[0].inputs)) if dataset.fitted else ()
    return set(positions) - set(dataset.unvaried.get(FORWARD, ()))


def _refuse_unvaried(module: GraphModule, positions: Sequence[int]) -> None:
    """Without the samples, the operators that depend on such an input cannot be planned again."""
    names = ", ".join(repr(module.graph.find_nodes(op="placeholder")[each].target) for each in positions)
    raise CalibrationError(
        f"These ranges were loaded from a calibration in which {names} never varied, so its other values could break "
        "them. Convert the graph that was calibrated, or calibrate on real values of it."
    )


def _improve(module: GraphModule, dataset: Dataset, recorder: InputRecorder) -> None:
    if not recorder.may_observe_anew or (planned := _without_fake_quants(module)) is None:
        _refine_in_place(module, dataset, recorder)
        return
    result = ptq.run({FORWARD: planned}, dataset, recorder.settings)
    observed = result.observed[FORWARD]
    for node in observed.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            attributes.store(module, node.target, attributes.fetch(observed, node.target))
    module.graph = observed.graph
    if result.sqnr < RUINED_DB:
        warn(
            f"The quantized output is poor: {result.sqnr:.1f} dB against float on the calibration samples. "
            "xnnquant.quantize names the cause and the worst layers, and xnnquant.verify checks a program."
        )


def _without_fake_quants(prepared: GraphModule) -> GraphModule | None:
    """The planned float graph again. None if the prepared one holds more than its plan, such as another's observers."""
    graph, names = attributes.copy_graph(prepared), set()
    for node in list(graph.graph.nodes):
        node.meta.pop(Q_ANNOTATION_KEY, None)
        if fake_quant := fake_quant_at(graph, node):
            names.add((fake_quant.name, type(fake_quant)))
            bypass(node, operand(node))
        elif is_quantization(node.target) or _is_observer(graph, node):
            return None
    graph.delete_all_unused_submodules()
    tidy(graph)
    plan_again(graph)
    planned = place_fake_quants(graph, train_all=False).fake_quants()
    return graph if names == {(each.name, type(each)) for each in planned} else None


def _is_observer(graph: GraphModule, node: Node) -> bool:
    return node.op == "call_module" and isinstance(
        graph.get_submodule(str(node.target)), ObserverBase | FakeQuantizeBase
    )


def _refine_in_place(module: GraphModule, dataset: Dataset, recorder: InputRecorder) -> None:
    """Change only ranges, integers and biases. torchao holds the nodes of other observers, which it converts later."""
    compute_in_float32(copy := attributes.copy_graph(module), recorder.widened)
    refined = ptq.refine({FORWARD: copy}, dataset, recorder.settings)[FORWARD]
    for old, new in zip(quantized_layers(module), quantized_layers(refined), strict=True):
        if old.layer and new.layer and new.layer.bias:
            bias = evaluate(refined, new.layer.bias).to(old.weight.dtype)
            set_argument(module, old.node, 2, bias, old.layer.bias_path)
    for node in module.graph.find_nodes(op="call_module"):
        if fake_quant_at(module, node):
            module.set_submodule(node.target, refined.get_submodule(node.target))
