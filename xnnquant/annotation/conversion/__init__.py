"""From an observed graph to quantize and dequantize operators that the delegate runs correctly."""

from torch.fx import GraphModule

from xnnquant.annotation.conversion.barriers import insert_barriers, keep_1d_results_in_float, separate_layers_of_loops
from xnnquant.annotation.conversion.batched_products import keep_products_in_float
from xnnquant.annotation.conversion.channels_last import leave_channels_last
from xnnquant.annotation.conversion.emission import Emitter
from xnnquant.annotation.conversion.layouts import decompose_in_float, enter_channels_last_in_float, separate_1d_weights
from xnnquant.annotation.conversion.range_check import return_to_float
from xnnquant.annotation.conversion.scales import settle_scales
from xnnquant.annotation.conversion.state import FIRST_STATE, set_first_state_aside, start_from_first_state
from xnnquant.annotation.conversion.tanh_gelu import replace_tanh_gelus
from xnnquant.annotation.conversion.weight_cache import separate_cache_keys
from xnnquant.annotation.conversion.wiring import take_apart
from xnnquant.annotation.rewrites import rewrite_float_operators
from xnnquant.annotation.rewrites.branches import select_by_where
from xnnquant.annotation.rewrites.movement import copy_permutes, split_under_a_fixed_batch
from xnnquant.annotation.rewrites.no_ops import copy_twins_outside
from xnnquant.annotation.rewrites.reshapes import flatten_before_tangled_reshapes
from xnnquant.graph import attributes
from xnnquant.graph.constants import evaluate
from xnnquant.graph.layers import Layer
from xnnquant.graph.nodes import aten, is_tensor, operand, shape, symbolic_count
from xnnquant.graph.tracing import exclusively
from xnnquant.runtime.bodies import copy_results_of_branches, keep_bodies_in_order
from xnnquant.runtime.stack import executorch_at_least
from xnnquant.runtime.suppression import use_loops


@exclusively
def convert_fake_quants(module: GraphModule, *, user_lowers: bool) -> None:
    """Replace every fake quantizer of ours, in place. torchao's `convert_pt2e` calls this through the last of them.

    If the user lowers the graph, with ExecuTorch's own partitioner, it must bring along what our lowering would add:
    keys for the weight cache that no other program has, and the first values of its state.
    """
    wiring = take_apart(module)
    return_to_float(module, wiring)
    float_weights = {node: evaluate(module, operand(node, 1)) for node in wiring.weights if Layer.of(node)}
    Emitter(module, wiring, settle_scales(module, wiring)).emit_all()
    if user_lowers:
        select_by_where(module)
    separate_1d_weights(module)
    rewrite_float_operators(module)  # its fixed weights need keys too
    separate_cache_keys(module, float_weights, from_other_programs=user_lowers)
    copy_permutes(module)
    separate_layers_of_loops(module)
    insert_barriers(module)
    replace_tanh_gelus(module)
    keep_1d_results_in_float(module)
    if any(symbolic_count(shape(node)) for node in module.graph.nodes if is_tensor(node)):
        keep_products_in_float(module)
    decompose_in_float(module)
    enter_channels_last_in_float(module)
    _guard_the_runtime(module, user_lowers=user_lowers)
    module.meta.pop(FIRST_STATE, None)
    module.graph.eliminate_dead_code()
    attributes.drop_unused(module)
    attributes.pin_nested_bodies(module)


def convert_float_graph(module: GraphModule, *, user_lowers: bool) -> None:
    """The same for a graph without a fake quantizer of ours, for which torchao calls no hook at conversion.

    If the user lowers it, another quantizer may yet annotate it. So its float operators keep their forms.
    """
    if user_lowers:
        select_by_where(module)
    separate_1d_weights(module)
    if not user_lowers:
        rewrite_float_operators(module)
    copy_permutes(module)
    _guard_the_runtime(module, user_lowers=user_lowers)
    if FIRST_STATE in module.meta:  # calibration is still to come
        set_first_state_aside(module)


def _guard_the_runtime(module: GraphModule, *, user_lowers: bool) -> None:
    """The last guards, which a graph needs whatever its precisions are."""
    copy_twins_outside(module)
    flatten_before_tangled_reshapes(module)
    leave_channels_last(module)
    if user_lowers:
        start_from_first_state(module)
        use_loops(module)
        split_under_a_fixed_batch(module)
        copy_results_of_branches(module, aten.alias_copy.default)
        if not executorch_at_least("1.6"):
            keep_bodies_in_order(module)
