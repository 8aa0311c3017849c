"""`InputRecorder`: the module that collects the samples in the plugin flow, where the user's own loop calibrates.

The samples never leave the process. A `state_dict` or a pickle of the graph has its conversion's result in their place.
"""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from xnnquant.annotation.conversion import checkpoints
from xnnquant.annotation.conversion.state import FIRST_STATE
from xnnquant.annotation.observers.fake_quant import FakeQuant, fake_quant_at, fake_quants_of, is_observer
from xnnquant.annotation.planning.decisions import decided_nodes
from xnnquant.capture.exporting import FORWARD
from xnnquant.capture.reference import copied
from xnnquant.capture.signature import content_key
from xnnquant.capture.widening import as_dtype
from xnnquant.config.selectors import Selectors
from xnnquant.config.settings import Settings
from xnnquant.engine.calibration import loaded_ranges
from xnnquant.engine.calibration.dataset import Collector
from xnnquant.engine.calibration.simulation import copy_observed
from xnnquant.errors import ModelError, XnnquantError, XnnquantWarning, warn
from xnnquant.graph import attributes, hooks, marks
from xnnquant.graph.nodes import is_tensor
from xnnquant.graph.tracing import exclusively
from xnnquant.runtime.targets import Call

RECORDER = "input_recorder"
# The recorder's keys in a `state_dict`.
_SAMPLES = "samples"  # how many there were
_UNVARIED = "unvaried_inputs"
_RESULT = "result"
_RESULT_TENSORS = "result_tensors."


@dataclass(frozen=True)
class _Loaded:
    """What a checkpoint told of a calibration whose samples are gone."""

    entries: Mapping[str, Tensor]  # the recorder's part of its `state_dict`

    @property
    def samples(self) -> int:
        return int(self.entries.get(_SAMPLES, 0))

    @property
    def unvaried(self) -> list[int]:
        return self.entries[_UNVARIED].long().tolist() if _UNVARIED in self.entries else []

    def has_result_for(self, digest: int) -> bool:
        return _RESULT in self.entries and checkpoints.record_in(self.entries[_RESULT])["digest"] == digest

    def restore_result(self, module: GraphModule) -> None:
        record, device = checkpoints.record_in(self.entries[_RESULT]), attributes.device_of(module)
        tensors = {path: each.to(device, copy=True) for path, each in _under(_RESULT_TENSORS, self.entries).items()}
        checkpoints.take_over(module, checkpoints.decode(record["operators"], tensors))
        for message in record["warnings"]:
            warn(message)


def _under(prefix: str, entries: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): each for key, each in entries.items() if key.startswith(prefix)}


class InputRecorder(nn.Module):
    """Keeps a bounded, even draw of the graph's calls, in float32, for as long as any of its observers is on."""

    _is_impure = True  # keeps FX from removing a call whose result nothing reads

    def __init__(
        self,
        settings: Settings,
        state: Sequence[str],
        widened: frozenset[torch.dtype],
        foreign: frozenset[torch.dtype],
        convert: Callable[[GraphModule], None] | None,
    ) -> None:
        """`convert` turns a prepared graph into the converted one, in place."""
        super().__init__()
        self.settings = Settings(Selectors(), settings.strict, settings.recovery)  # fit to pickle
        self.may_observe_anew = not widened
        self.widened = widened
        self._foreign = foreign
        self._state = state
        self._convert = convert
        self._observer: list[FakeQuant] = []  # the graph's fake quantizers
        self._plan = 0  # a hash of all but the weights that decides the result
        self._weights: list[str] = []  # their paths
        self.owner = hooks.Owner()
        self.loaded = _Loaded({})
        self.loaded_ranges: loaded_ranges.Ranges = {}
        self._forget_samples()

    def _forget_samples(self) -> None:
        self.collector = Collector()
        self.has_stale_ranges = False  # whether the ranges may not be what the samples give in float
        self.has_skipped_calls = False
        self._running: list[Any] = []
        self._count = 0
        self._last_entries: tuple[object, dict[str, Tensor]] = None, {}  # with what they were made from

    def note_plan(self, graph: GraphModule) -> None:
        """For a graph that has just been annotated."""
        precisions = [(each.name, each.precision) for _, each in decided_nodes(graph)]
        inputs = checkpoints.describe_inputs(graph)
        self._plan = content_key([graph.code, precisions, inputs, self.settings.recovery])
        constants = {str(node.target) for node in graph.graph.find_nodes(op="get_attr") if is_tensor(node)}
        self._weights = sorted(constants - set(self._state))

    def join(self, prepared: GraphModule) -> None:
        """For the module that torchao has made of the annotated graph."""
        self.owner = hooks.Owner(prepared)
        self._observer = fake_quants_of(prepared)
        hooks.before_loading(prepared, _before_loading)

    def take_plan_of(self, other: "InputRecorder") -> None:
        """For when its graph has taken on the operators and fake quantizers of the other one's."""
        self._plan = other._plan
        self._weights = other._weights
        self._observer = other._observer

    def digest(self, module: GraphModule, state_dict: Mapping[str, Tensor] | None = None) -> int:
        """A hash that is the same for two graphs if the same samples give them the same result.

        With a `state_dict`, it is the hash that the graph would have after loading that.
        """
        paths = [path for path in self._weights if attributes.exists(module, path)]
        loaded = state_dict or {}
        return content_key([loaded.get(path, attributes.fetch(module, path)) for path in paths], self._plan)

    def is_of_another_plan(self, module: GraphModule, state_dict: Mapping[str, Tensor]) -> bool:
        """Whether a `state_dict` holds the result of a conversion, and this graph could not use it."""
        loaded = _Loaded(_under(f"{RECORDER}.", state_dict))
        return _RESULT in loaded.entries and not loaded.has_result_for(self.digest(module, state_dict))

    @torch.compiler.disable
    def forward(self, *values: Any) -> None:
        """It gets the graph's inputs and then its state as a call begins, and nothing as it ends without an error."""
        if torch.compiler.is_exporting():
            return
        if self._observer and not any(each.observer_enabled for each in self._observer):
            self.has_skipped_calls = True
            return
        with torch.inference_mode(False):
            if values:  # under autocast, a float32 graph takes other floats too
                on_cpu = [each.cpu() if isinstance(each, Tensor) else each for each in values]
                self._running = copied(as_dtype(on_cpu, self.widened | self._foreign))
            elif self._running:
                count = len(self._running) - len(self._state)
                state = dict(zip(self._state, self._running[count:], strict=True))
                self.collector.add(Call(FORWARD, self._running[:count]), state, self._count)
                self._running = []
                self._count += 1
                self.has_stale_ranges = self.has_stale_ranges or any(each.fake_quant_enabled for each in self._observer)

    def _entries(self) -> Mapping[str, Tensor]:
        """What stands in for the samples in a checkpoint. It costs a conversion, so it is kept while it holds."""
        dataset, module = self.collector.dataset(), self.owner.module
        if module is None or self._convert is None or not dataset.fitted:
            return self.loaded.entries
        digest = self.digest(module)
        source = digest, dataset.everything, self._count
        if source != self._last_entries[0]:
            entries = {_SAMPLES: torch.tensor(max(len(dataset.everything), self.loaded.samples))}
            if unvaried := dataset.unvaried.get(FORWARD) or self.loaded.unvaried:
                entries[_UNVARIED] = torch.tensor(unvaried)
            self._last_entries = source, entries | _result_entries(module, self._convert, digest)
        return self._last_entries[1]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: each for key, each in self._entries().items()})
        # What calibration left in a model's state is made of the samples. Those buffers come before this module.
        first_state = self.owner.module.meta.get(FIRST_STATE, {}) if self.owner.module else {}
        for path, tensor in first_state.items():
            key = prefix.removesuffix(f"{RECORDER}.") + path
            if key in destination:
                destination[key] = tensor.clone()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *_: Any, **__: Any) -> None:
        """No key is needed, since a graph that has seen no samples has none."""
        self.has_stale_ranges = self.has_stale_ranges or self._count > 0
        if entries := _under(prefix, state_dict):
            self.loaded = _Loaded(entries)
            self._last_entries = None, {}

    def __getstate__(self) -> dict[str, Any]:
        blank = InputRecorder.__new__(InputRecorder)
        vars(blank).update(vars(self), loaded=_Loaded(self._entries()))
        blank._forget_samples()
        return vars(blank)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An older pickle lacks some attributes."""
        blank = InputRecorder(state["settings"], state["_state"], state["widened"], state["_foreign"], None)
        super().__setstate__(vars(blank) | state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "InputRecorder":
        """Unlike a pickle, a copy has the samples."""
        twin = InputRecorder.__new__(InputRecorder)
        memo[id(self)] = twin
        vars(twin).update(copy.deepcopy(vars(self) | {"_last_entries": (None, {})}, memo))
        return twin


def _before_loading(module: GraphModule, state_dict: dict[str, Any], prefix: str) -> None:
    recorder = getattr(module, RECORDER, None)
    if recorder is None:
        return
    ours = tuple(f"{prefix}{name}." for name, each in module.named_children() if isinstance(each, FakeQuant))
    if not any(key.startswith(ours) for key in state_dict):  # so these are the float model's
        weights = _under(prefix, state_dict)
        if changed := _changed_by(weights, module):
            _refuse_unfolded_weights(module, weights, changed)
            recorder.loaded_ranges = {}  # they were of other weights
    ranges = loaded_ranges.ranges_in(state_dict, prefix, module)
    if ranges is not None:
        recorder.loaded_ranges = ranges


def _changed_by(weights: Mapping[str, Tensor], module: GraphModule) -> list[Node]:
    changed = []
    for node in module.graph.find_nodes(op="get_attr"):
        loaded = weights.get(str(node.target))
        if loaded is not None and not loaded.cpu().equal(attributes.fetch(module, node.target).cpu()):
            changed.append(node)
    return changed


def _refuse_unfolded_weights(module: GraphModule, weights: Mapping[str, Tensor], changed: Sequence[Node]) -> None:
    """A folded weight keeps its name, so the float model's would take its place, and undo the fold."""
    folded = [key for key in weights if key.endswith("running_mean") and not attributes.exists(module, key)]
    folded += [str(node.target) for node in changed if node.meta.get(marks.PARAMETER)]
    if folded:
        raise ModelError(
            f"Preparing has folded {folded[0]!r} together with other tensors, so the float model's weights no longer "
            "fit this graph. Load them into the model, and then export and prepare it."
        )


@exclusively
@torch.inference_mode(False)
@torch.no_grad()
def _result_entries(prepared: GraphModule, convert: Callable[[GraphModule], None], digest: int) -> dict[str, Tensor]:
    """What converting would give now. Nothing if torchao has a part in that, or if converting will raise an error."""
    observers = [node for node in prepared.graph.nodes if is_observer(prepared, node)]
    if not all(fake_quant_at(prepared, node) for node in observers):
        return {}
    converted = copy_observed(prepared)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", XnnquantWarning)
        try:
            convert(converted)
        except XnnquantError:  # a checkpoint must still be written, and `convert_pt2e` will say the same
            return {}
    try:
        operators, tensors = checkpoints.encode(converted)
    except ValueError:  # the user has added modules
        return {}
    messages = [str(each.message) for each in caught if each.category is XnnquantWarning]
    record = checkpoints.as_tensor({"digest": digest, "operators": operators, "warnings": messages})
    return {_RESULT: record} | {_RESULT_TENSORS + path: each for path, each in tensors.items()}
