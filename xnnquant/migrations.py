"""What it takes to open the files that earlier releases stored. On a file of this release, nothing here has an effect.

A saved state holds its graph as that release converted it, and gets the guards that came later. A QAT checkpoint of
version 1 is planned as it was trained, so that it deploys the same program: its patch convs are static, and its
constant scales and shifts are operators with ranges of their own. One of version 2 had steps and ranges that
never moved. It deploys what it did, and they follow the weights from there on. Up to version 4, more pools were convs.
Up to version 6, the keys have export's paths for the modules, and a detector's boxes were decoded in int8.
Up to version 8, more operators stayed as they were exported: `marks.FEWER_REWRITES` switches the later rewrites off.
Up to version 12, a cat's operands always shared one scale. The fake quantizers see that by a key that is missing.
A `state_dict` of the plugin flow is loaded below this layer, and gets its plan from `engine/plugin_forms.py`.

A pickle, such as a whole prepared model from `torch.save`, names the modules and classes that its release had.
A `PreparedModel`'s held its graphs as torch pickles them, which still run but cannot be converted.
"""

import contextlib
import dataclasses
import importlib
import importlib.abc
import importlib.machinery
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from xnnquant.annotation.conversion.barriers import insert_after, keep_1d_results_in_float
from xnnquant.annotation.conversion.batched_products import keep_products_in_float
from xnnquant.annotation.conversion.channels_last import leave_channels_last
from xnnquant.annotation.conversion.layouts import decompose_in_float, enter_channels_last_in_float, separate_1d_weights
from xnnquant.annotation.conversion.scales import LARGEST_BIAS
from xnnquant.annotation.conversion.weight_cache import separate_cache_keys
from xnnquant.annotation.conversion.weights import input_grid, integer_bias, weight_at
from xnnquant.annotation.observers.fake_quant import WeightFakeQuant
from xnnquant.annotation.planning.annotation import Placement
from xnnquant.annotation.planning.decisions import decision_of, scheme_of
from xnnquant.annotation.rewrites.no_ops import copy_twins_outside
from xnnquant.capture.exporting import Captured
from xnnquant.capture.pickling import captured_again
from xnnquant.capture.signature import Flat, Signature
from xnnquant.config.presets import get_symmetric_quantization_config
from xnnquant.config.schemes import read_config
from xnnquant.config.selectors import AUTOMATIC, Choice, choice_of
from xnnquant.deploy.verification.calls import resized, size_steps
from xnnquant.errors import FileFormatError, ModelError
from xnnquant.graph import attributes, marks
from xnnquant.graph.constants import evaluate
from xnnquant.graph.layers import CONVOLUTIONS, LINEAR
from xnnquant.graph.nodes import arguments, aten, calls, calls_to, operand
from xnnquant.graph.running import watch
from xnnquant.graph.torch_private import FakeTensorMode, pytree

# Each earlier module that a pickle may name, and where its classes are now. A package stands for all its modules.
_MOVED_MODULES = {
    "xnnquant.backend": "xnnquant.runtime",
    "xnnquant.calibration": "xnnquant.engine.calibration",
    "xnnquant.conversion": "xnnquant.annotation.conversion",
    "xnnquant.observers": "xnnquant.annotation.observers",
    "xnnquant.observers.grids": "xnnquant.config.grids",
    "xnnquant.planning": "xnnquant.annotation.planning",
    "xnnquant.plugin": "xnnquant.engine.plugin",
    "xnnquant.program": "xnnquant.deploy",
    "xnnquant.program.truth": "xnnquant.deploy.verification.truth",
    "xnnquant.qat.siting": "xnnquant.qat.placement",
    "xnnquant.training": "xnnquant.annotation",
}
# A QAT checkpoint's version gives the form of its graph. An even one has a start, and the form of an odd one.
_FORM_OF = {1: 1, 2: 3, 3: 3, 4: 3, 5: 5, 6: 5, 7: 7, 8: 7, 9: 9, 10: 9, 11: 11, 12: 11, 13: 13, 14: 13}
_VERSION_WITH_A_START = {1: 4, 3: 4, 5: 6, 7: 8, 9: 10, 11: 12, 13: 14}  # for each form


def spec_of_a_moved_module(name: str) -> importlib.machinery.ModuleSpec | None:
    """A stand-in under the earlier name, whose attributes are those of today's module."""
    moved = [earlier for earlier in _MOVED_MODULES if f"{name}.".startswith(f"{earlier}.")]
    if not moved:
        return None
    earlier = max(moved, key=len)
    return importlib.machinery.ModuleSpec(
        name, _StandIn(_MOVED_MODULES[earlier] + name[len(earlier) :]), is_package=True
    )


class _StandIn(importlib.abc.Loader):
    def __init__(self, home: str) -> None:
        self._home = home

    def exec_module(self, module: ModuleType) -> None:
        home = importlib.import_module(self._home)
        vars(module).update({name: item for name, item in vars(home).items() if not name.startswith("__")})


def holds_a_whole_job(state: dict[str, Any]) -> bool:
    """Whether this is the pickled state of an earlier release's `PreparedModel`."""
    return "_job" in state


def exported_again(old: Captured, *, has_state: bool) -> Captured:
    """The export in such a state, fit to be planned and converted."""
    if has_state:  # unpickling leaves some writes to a buffer out of the graph
        raise ModelError("An earlier release pickled this model without its state. Prepare the model again.")
    return captured_again(old.graph, old.signature, old.example, old.from_one)


def form_of(version: int) -> int:
    """The version, without a start, whose graph a QAT checkpoint of this one has."""
    if version not in _FORM_OF:
        raise FileFormatError(
            f"This QAT checkpoint has version {version}, and this xnnquant reads up to {max(_FORM_OF)}. "
            "Upgrade xnnquant."
        )
    return _FORM_OF[version]


def version_of(form: int, *, has_start: bool) -> int:
    """The version that a model of this form saves. One that has loaded an earlier checkpoint keeps that form."""
    return _VERSION_WITH_A_START[form] if has_start else form


def select_as_trained(graph: GraphModule, form: int) -> None:
    """Before the selectors, keep the names and the int8 operators that a checkpoint of this form has ranges for."""
    if form <= 10:
        graph.meta[marks.DECODING_ENDS_AT_TUPLES] = True
    if form <= 8:
        graph.meta[marks.FEWER_REWRITES] = True
    if form <= 6:
        graph.meta[marks.EXPORTED_NAMES] = True
        graph.meta[marks.INT8_DECODING] = True


def plan_as_trained(graph: GraphModule, form: int, *, has_start: bool) -> None:
    """Before the rewrites, keep the choices that a checkpoint of this form has trained ranges for."""
    if predates_folding(form, has_start=has_start):
        _keep_patch_convs_static(graph)
    if form <= 4:
        _keep_pools_as_convs(graph)


def predates_folding(form: int, *, has_start: bool) -> bool:
    """Version 1 folded nothing but its batch norms."""
    return form == 1 and not has_start


def upgrade_checkpoint(version: int, saved: dict[str, Tensor], prefix: str, state: nn.Module) -> None:
    """Make `saved` fit the `QuantizationState`, which has taken on the checkpoint's form."""
    if version == 1:
        _round_tables_too(saved, prefix, state)
    if version == 2:
        _add_what_ranges_follow_by(saved, prefix, state)
        saved[f"{prefix}version"] = state.get_buffer("version").clone()


def has_clipped_weights(version: int) -> bool:
    """Whether a checkpoint's start needs `pull_in_clipped_weights`."""
    return version == 2


def _keep_patch_convs_static(graph: GraphModule) -> None:
    """A checkpoint of version 1 has trained ranges for every conv that xnnquant chose for."""
    static = Choice(read_config(get_symmetric_quantization_config(is_per_channel=True)), AUTOMATIC)
    for conv in calls_to(graph, *CONVOLUTIONS):
        if choice_of(conv).selector == AUTOMATIC:
            conv.meta[marks.CHOICE] = static


def _keep_pools_as_convs(graph: GraphModule) -> None:
    """A checkpoint up to version 4 has trained ranges for every average pool of up to 25 taps."""
    graph.meta[marks.POOL_TAPS] = 25


def _round_tables_too(saved: dict[str, Tensor], prefix: str, state: nn.Module) -> None:
    """A checkpoint of version 1 may have its embeddings switched to float, which it then deploys quantized."""
    keys = {f"{prefix}{name}.fake_quant_enabled": each for name, each in state.named_children()}
    present = keys.keys() & saved.keys()
    if any(saved[key].any() for key in present):
        for key in present:
            if isinstance(keys[key], WeightFakeQuant) and keys[key].is_table:
                saved[key] = torch.ones_like(saved[key])


def _add_what_ranges_follow_by(saved: dict[str, Tensor], prefix: str, state: nn.Module) -> None:
    """In a checkpoint of version 2 no range had moved, and nothing counted its steps."""
    for key, tensor in state.state_dict(prefix=prefix).items():
        if key.endswith((".slack", f"{prefix}steps")):
            saved.setdefault(key, tensor.new_full(tensor.shape, key == f"{prefix}steps"))


def move_state_to_the_tuner(_: nn.Module, saved: dict[str, Tensor], prefix: str, *__: object) -> None:
    """A hook for `load_state_dict`. A PEFT model once had its QAT state at its root, and now has it in its tuner."""
    for key in [key for key in saved if key.startswith(f"{prefix}xnnquant.")]:
        saved[f"{prefix}base_model.{key.removeprefix(prefix)}"] = saved.pop(key)


def pull_in_clipped_weights(graph: GraphModule, placement: Placement) -> None:
    """Version 2 clipped a weight that had outgrown its steps. Its offsets now take it back, so that the steps stay."""
    for (source, _), fake_quant in placement.edges.items():
        if isinstance(fake_quant, WeightFakeQuant) and fake_quant.held:
            grid, (scale, offsets), weight = fake_quant.grid, fake_quant.held, evaluate(graph, source)
            reach = scale[:, None] * (1 + grid.tolerated_excess / 2)
            blocks = grid.blocks(weight + offsets)
            offsets += grid.unblock(blocks.clamp(grid.qmin * reach, grid.qmax * reach) - blocks, weight)


def mend(graph: GraphModule, signature: Signature, example: Flat) -> None:
    """Give the graph of a saved state the guards of this release."""
    for layer in filter(scheme_of, calls_to(graph, LINEAR, *CONVOLUTIONS)):
        _fit_arm_kernels(graph, layer)
    _restore_ranks_of_means(graph, example)
    for mean in _int8_means_of_variable_size(graph, signature, example):
        insert_after(graph, mean, dimensions=4)
        _redecide(mean, scheme=None, reason="its result's size varies")
    if signature.variables() or calls_to(graph, aten.item.default):
        keep_products_in_float(graph)
    keep_1d_results_in_float(graph)
    with _shapes_of_the_example(graph, example):
        separate_1d_weights(graph)
        decompose_in_float(graph)
        enter_channels_last_in_float(graph)
        copy_twins_outside(graph)
        leave_channels_last(graph)
    separate_cache_keys(graph, {}, from_other_programs=False)
    graph.recompile()


@contextlib.contextmanager
def _shapes_of_the_example(graph: GraphModule, example: Flat) -> Iterator[None]:
    """For the guards that read shapes, which a saved graph lacks. Other calls may have others, so they do not stay."""
    mode = FakeTensorMode()
    nodes = {node.name: node for node in graph.graph.nodes}

    def fake(tensor: Tensor) -> Tensor:
        with mode:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)

    def visit(name: str, result: Any) -> None:
        nodes[name].meta["val"] = pytree.tree_map_only(Tensor, fake, result)

    watch(attributes.runnable_copy(graph), example, visit)
    yield
    for node in graph.graph.nodes:
        node.meta.pop("val", None)


def _redecide(node: Node, **changes: object) -> None:
    node.meta[marks.DECISION] = dataclasses.replace(node.meta[marks.DECISION], **changes)


def _fit_arm_kernels(graph: GraphModule, layer: Node) -> None:
    weight, scheme = weight_at(graph, layer), scheme_of(layer)
    reader, bias = operand(layer, 1), arguments(layer)["bias"]
    if weight is None or scheme is None:
        return
    if weight.data.min() == -128:
        attributes.store(graph, operand(reader).target, weight.data.clamp(min=-127))
    if weight.bits == 4 and input_grid(layer):
        largest = integer_bias(layer, weight, evaluate(graph, bias)).abs().max() if bias else 0
        if weight.data.shape[1] % 2 or largest > 1.5 * LARGEST_BIAS[4]:  # the same integers, in 8 bits
            for position, limit in ((4, -127), (5, 127)):  # of dequantize_per_channel
                reader.update_arg(position, limit)
            eight_bits = scheme.with_weights(qmin=-127, qmax=127)
            _redecide(layer, scheme=eight_bits, reason="8-bit weights, because Arm's 4-bit kernels would be wrong")


def _restore_ranks_of_means(graph: GraphModule, example: Flat) -> None:
    """The barrier after a float mean once had four dimensions, and gave them to a mean that had fewer."""
    barriers = [node for node in calls_to(graph, aten.mul.Tensor) if _is_barrier_after_a_mean(graph, node)]
    if not barriers:
        return
    ranks: dict[str, int] = {}

    def visit(name: str, result: Any) -> None:
        if isinstance(result, Tensor):
            ranks[name] = result.dim()

    watch(attributes.runnable_copy(graph), example, visit)
    for barrier in barriers:
        attributes.store(graph, operand(barrier, 1).target, torch.ones([1] * ranks[operand(barrier).name]))


def _is_barrier_after_a_mean(graph: GraphModule, product: Node) -> bool:
    """Unlike a multiply of the model's own, a barrier has no decision."""
    source, factor = product.args
    if decision_of(product) or not calls(source, aten.mean.dim) or not isinstance(factor, Node):
        return False
    return factor.op == "get_attr" and torch.equal(attributes.fetch(graph, factor.target), torch.ones(1, 1, 1, 1))


def _int8_means_of_variable_size(graph: GraphModule, signature: Signature, example: Flat) -> list[Node]:
    means = {node.name: node for node in calls_to(graph, aten.mean.dim) if scheme_of(node)}
    shapes: dict[str, set[object]] = {name: set() for name in means}

    def visit(name: str, result: Any) -> None:
        if name in shapes:
            shapes[name].add(result.shape)

    steps = size_steps(signature, example, set())[0] if means else []
    for counts in [*steps[:2], *steps[-2:]]:  # the small ones
        with contextlib.suppress(RuntimeError, IndexError):  # not every size suits every model
            watch(attributes.runnable_copy(graph), resized(signature, example, counts), visit)
    return [node for name, node in means.items() if len(shapes[name]) > 1]
