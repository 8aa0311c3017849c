"""Loading a prepared graph's `state_dict` that an earlier release saved, in the plugin flow.

torchao numbers the fake quantizers in order, so such a checkpoint fits only the plan it was saved with. Earlier plans
decoded a detector's boxes in int8 after a split, and the first two lack rewrites that came later. The first decoded all
boxes in int8, computed rows that nothing reads, and had export's names for the layers.
A graph that is given a checkpoint of a plan that it does not have is first prepared again, in place, with that plan.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from xnnquant.annotation import modes
from xnnquant.annotation.observers.activations import MAY_KEEP_OWN_SCALE
from xnnquant.annotation.observers.fake_quant import fake_quant_at, fake_quants_of
from xnnquant.engine.calibration.input_recorder import RECORDER
from xnnquant.errors import warn
from xnnquant.graph import attributes, hooks, marks
from xnnquant.graph.nodes import calls_to
from xnnquant.graph.torch_private import TRAINING_FLAG
from xnnquant.graph.tracing import exclusively

Plan = tuple[str, ...]  # the marks that are set on the whole graph

_THIRD_PLAN: Plan = (marks.DECODING_ENDS_AT_TUPLES,)
_SECOND_PLAN: Plan = (*_THIRD_PLAN, marks.FEWER_REWRITES)
_FIRST_PLAN: Plan = (*_SECOND_PLAN, marks.INT8_DECODING, marks.ALL_ROWS, marks.EXPORTED_NAMES)
_PLANS: tuple[Plan, ...] = ((), _THIRD_PLAN, _SECOND_PLAN, _FIRST_PLAN)  # the newest first
_OBSERVER = "activation_post_process_"  # how torchao's name for each one begins

Prepare = Callable[[GraphModule], GraphModule]


class Origin:
    """The exported graph that a prepared one came from, and how. Copies share it, and a pickle leaves it out."""

    def __init__(self, exported: GraphModule | None = None, prepare: Prepare | None = None) -> None:
        self._exported = exported
        self._prepare = prepare

    def prepare_again(self, plan: Plan) -> GraphModule | None:
        if self._exported is None or self._prepare is None:
            return None
        graph = attributes.copy_graph(self._exported)
        graph.meta.update({mark: mark in plan for mark in _FIRST_PLAN})
        return self._prepare(graph)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Origin":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, ()


def follow_checkpoints(annotated: GraphModule, origin: Origin) -> None:
    """For the module that torchao will make of this one."""

    def register(prepared: GraphModule) -> None:
        hooks.before_loading(prepared, functools.partial(_take_the_saved_plan, origin))

    hooks.when_rebuilt(annotated, register)


@exclusively
def _take_the_saved_plan(origin: Origin, module: GraphModule | None, state_dict: dict[str, Any], prefix: str) -> None:
    saved = {key.removeprefix(prefix): each for key, each in state_dict.items() if key.startswith(prefix)}
    has_observers = any(key.startswith(_OBSERVER) for key in saved)
    if module is None or not has_observers:
        return
    own_plan = tuple(mark for mark in _FIRST_PLAN if module.meta.get(mark))
    best = module
    best_fit = _fit(module, saved)
    for plan in _PLANS:
        if all(best_fit) or plan == own_plan:
            continue
        other = origin.prepare_again(plan)
        if other is None:
            continue
        fit = _fit(other, saved)
        if fit > best_fit:
            best = other
            best_fit = fit
    if best is module:
        return
    # A script, a subclass or another quantizer may have had a hand in this graph, and that work must not be lost.
    untouched = origin.prepare_again(own_plan)
    if untouched is not None and _operators(untouched) == _operators(module):
        _take_over(module, best, saved)


def _fit(module: GraphModule, saved: Mapping[str, Tensor]) -> tuple[bool, ...]:
    """In how far a checkpoint is one of this graph, with what matters most first."""
    if not _has_observers_of(module, saved):
        return (False,)
    return True, _has_tensors_of(module, saved), _can_use_result_of(module, saved)


def _has_tensors_of(module: GraphModule, saved: Mapping[str, Tensor]) -> bool:
    """A rewrite among float operators changes no observer, but it may change their constants."""
    read = {str(node.target) for node in module.graph.find_nodes(op="get_attr")}
    own = {path: tensor for path, tensor in module.state_dict().items() if path in read}
    return all(path in saved and saved[path].shape == tensor.shape for path, tensor in own.items())


def _has_observers_of(module: GraphModule, saved: Mapping[str, Tensor]) -> bool:
    own_keys = set()
    for node in module.graph.find_nodes(op="call_module"):
        if str(node.target).startswith(_OBSERVER):
            own_keys.update(attributes.fetch(module, node.target).state_dict(prefix=f"{node.target}."))
    differences = own_keys ^ {key for key in saved if key.startswith(_OBSERVER)}
    return all(key.endswith(MAY_KEEP_OWN_SCALE) for key in differences)  # which follows the checkpoint


def _can_use_result_of(module: GraphModule, saved: Mapping[str, Tensor]) -> bool:
    """A calibrated graph's checkpoint holds the result of its conversion. True also for one that has none."""
    recorder = getattr(module, RECORDER, None)
    return recorder is None or not recorder.is_of_another_plan(module, saved)


def _operators(module: GraphModule) -> list[object]:
    return [node.target for node in module.graph.nodes if node.op in ("call_function", "call_module")]


def _paths(module: GraphModule) -> list[str]:
    """Of what its graph reads and calls, in the order in which torchao registers them."""
    nodes = [node for node in module.graph.nodes if node.op in ("get_attr", "call_module")]
    return list(dict.fromkeys(str(node.target) for node in nodes))


def _take_over(module: GraphModule, other: GraphModule, saved: Mapping[str, Tensor]) -> None:
    """Give `module` the graph of `other`. It keeps its device, its modes, and the parameters of an optimizer."""
    has_learned_ranges = any(each.log_gain is not None for each in fake_quants_of(module))
    is_training = all(each.training for each in fake_quants_of(module))
    norms = calls_to(module, modes.switchable_batch_norm)
    has_frozen_norms = bool(norms) and all(norm.args[5] is False for norm in norms)
    device = attributes.device_of(module)

    items = {path: _item_for(path, module, other, saved) for path in _paths(other)}
    for name in {path.partition(".")[0] for path in _paths(module)}:
        delattr(module, name)
    for path, item in items.items():
        attributes.store(module, path, item)
    module.graph = other.graph
    module.meta.update(other.meta)
    module.to(device)

    for node in module.graph.find_nodes(op="call_module"):
        if fake_quant_at(module, node):
            fake_quant_at(module, node).train(is_training)
    if has_frozen_norms:
        modes.freeze_shielded_norms(module)
    if RECORDER in items:
        items[RECORDER].take_plan_of(getattr(other, RECORDER))
    if has_learned_ranges:
        warn(
            "This checkpoint has the plan of another release, so its learned ranges are new parameters of the graph. "
            "Create the optimizer after load_state_dict."
        )


def _item_for(path: str, module: GraphModule, other: GraphModule, saved: Mapping[str, Tensor]) -> Any:
    item = attributes.fetch(other, path)
    if not attributes.exists(module, path):
        return item
    own = attributes.fetch(module, path)
    will_be_loaded = path in saved and isinstance(own, Tensor) and own.shape == item.shape
    return own if will_be_loaded or path in (RECORDER, TRAINING_FLAG) else item
