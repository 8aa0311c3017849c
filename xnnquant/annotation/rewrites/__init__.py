"""Passes that keep the float result, and put a graph in the form that the delegate runs best.

A pass never computes a new weight. It writes the arithmetic into the graph, where constant folding
finds it. So the same passes serve QAT, which leaves that arithmetic in place for the gradients.
"""

from torch.fx import GraphModule

from xnnquant.annotation.rewrites import (
    activations,
    adapters,
    affine,
    attention,
    bags,
    banded,
    batch_norm,
    bounds,
    branches,
    complex_numbers,
    copies,
    decompositions,
    deformable,
    duplicates,
    empty_batches,
    frames,
    in_place,
    layer_forms,
    logarithms,
    loops,
    masks,
    movement,
    no_ops,
    norms,
    operands,
    padding,
    patches,
    picks,
    pooling,
    powers,
    products,
    read_rows,
    recurrent,
    reductions,
    refused_pools,
    regions,
    reshapes,
    resizing,
    roi_align,
    rotary,
    sampled_sums,
    selections,
    short_axes,
    shuffles,
    sizes,
    softmax,
    sorting,
    unshuffle,
    upsampling,
    variable_resizes,
    vector_weights,
    volumes,
)
from xnnquant.annotation.rewrites.bodies import has_weights, replace_items
from xnnquant.graph import attributes, history, marks
from xnnquant.graph.constants import fold_constants
from xnnquant.graph.control_flow import MAP, SCAN, replay_loop
from xnnquant.graph.editing import Builder, editable_calls, tidy
from xnnquant.graph.marks import mark_constants
from xnnquant.graph.nodes import calls_to, operand
from xnnquant.runtime.suppression import correct_counts


def normalize(module: GraphModule, *, trainable: bool = False) -> None:
    """The passes that suit any config: a pure graph, with one spelling for each layer."""
    in_place.remove_mutations(module)
    mark_constants(module)
    no_ops.remove_no_ops(module, trainable=trainable)
    layer_forms.unify_layers(module)
    batch_norm.unify_batch_norms(module)
    module.graph.eliminate_dead_code()
    mark_constants(module)


def fold_norms(module: GraphModule) -> None:
    batch_norm.fold_batch_norms(module)
    batch_norm.spell_out_batch_norms(module)


def open_control_flow(module: GraphModule) -> None:
    """Bring the layers of branches and loops into the graph itself, before the selectors look for them."""
    if module.meta.get(marks.FEWER_REWRITES):
        return
    branches.open_branches(module)
    for node in filter(has_weights, editable_calls(module, SCAN, MAP)):
        emit = Builder(module, node)
        loop = loops.Loop.of(emit, node)
        loops.move_constants_in(emit, loop)
        stays_closed = module.meta.get(marks.USER_LOWERS) and not loops.can_unroll(loop)
        if not stays_closed:
            open_control_flow(loop.body)
        _rewrite_body(loop.body)
        loops.hoist(emit, loop)
        results = loops.emit_loop(emit, loop)
        replace_items(node, results[-len(node.meta["val"]) :])


def _rewrite_body(body: GraphModule) -> None:
    """What is no layer stays in a loop's body, and is delegated there. So it needs the same forms and guards."""
    recurrent.expand_cells(body)
    rewrite(body, trainable=False)


def rewrite(module: GraphModule, *, trainable: bool) -> None:
    """Run every pass in place. Each node's `Choice` says what it is being prepared for.

    A pass sees what those before it have written, so a new one goes above the passes that should tidy up after it.
    """
    exported = history.exported_shapes(module)
    has_all_rewrites = not module.meta.get(marks.FEWER_REWRITES)  # earlier QAT checkpoints keep their plan

    # 1. A pure graph, with one spelling for each layer, and all that folds into a weight.
    sizes.compute_sizes_from_inputs(module)
    normalize(module, trainable=trainable)
    correct_counts(module)
    if has_all_rewrites:
        selections.simplify_selections(module)
        complex_numbers.split_complex_tensors(module, trainable=trainable)
        bags.bags_to_lookups(module)
        deformable.expand_deformable_convs(module)
        padding.pads_to_cats(module)
        volumes.volumes_to_planes(module, trainable=trainable)
    unshuffle.fix_channels(module)
    products.products_to_linears(module)
    adapters.merge_adapters(module)
    if not trainable:
        fold_norms(module)
        layer_forms.lift_variable_conv1d(module)
    patches.patches_to_linears(module)
    duplicates.merge_duplicates(module)

    # 2. Operators that the delegate lacks or runs slowly, as others that it has. Most new passes belong here.
    recurrent.unroll_recurrent_layers(module, trainable=trainable)
    if has_all_rewrites:
        loops.fix_sizes_of_results(module)
    regions.guard_control_flow(module)
    attention.expand_attention(module)
    attention.use_batched_matmul(module)
    frames.read_frames_in_place(module)
    activations.unify_activations(module)
    if has_all_rewrites:
        refused_pools.drop_idle_ceil_mode(module)
    pooling.unify_pooling(module)
    if has_all_rewrites:
        upsampling.lift_1d_upsampling(module)
        decompositions.decompose_missing_operators(module)
        empty_batches.keep_batches_filled(module)
    roi_align.expand_roi_align(module)
    upsampling.expand_nearest_upsampling(module)
    if has_all_rewrites:
        resizing.resizes_to_matrices(module)
        sorting.sorts_to_topk(module)

    # 3. One spelling for movement and for arithmetic, which then folds into the layers beside it.
    movement.unify_movement(module)
    layer_forms.absorb_padding(module)
    operands.unify_arithmetic(module)
    if not trainable:
        affine.fold_scales_and_shifts(module)
        read_rows.compute_only_read_rows(module)
        fold_constants(module)
        no_ops.remove_identity_arithmetic(module)
    if has_all_rewrites and not trainable:
        copies.scatters_to_cats(module)
        short_axes.put_short_axes_first(module)
    activations.move_activations_before_cat(module)
    if has_all_rewrites:
        bounds.pad_layers_to_bounds(module)

    # 4. Guards against the delegate's faults. They come last, so that no pass undoes them.
    activations.keep_clamps_apart(module)
    operands.give_each_call_its_operands(module)
    softmax.guard_feature_map_softmax(module)

    if not trainable:
        fold_constants(module)
    tidy(module)
    history.settle(module, exported)
    mark_constants(module)


def rewrite_float_operators(module: GraphModule) -> None:
    """Give the delegate the operators that have no int8 form, and that it takes only when they are written otherwise.

    This is a step of conversion. So the planner, the accuracy techniques and a checkpoint see these operators as the
    model has them, and QAT deploys them as post-training quantization does.
    """
    decisions = {node.name: node.meta[marks.DECISION] for node in module.graph.nodes if marks.DECISION in node.meta}
    banded.keep_holes_in_place(module)
    masks.apply_masks_in_the_delegate(module)
    norms.keep_norms_in_the_delegate(module)
    sampled_sums.sum_samples_by_products(module)
    picks.pick_whole_rows(module)
    softmax.take_softmaxes_into_the_delegate(module)
    powers.spell_out_powers(module)
    logarithms.spell_out_logarithms(module)
    reductions.reduce_in_the_delegate(module)
    copies.avoid_portable_copies(module)
    vector_weights.vectors_to_matrices(module)
    shuffles.shuffle_whole_pixels(module)
    variable_resizes.resize_by_rows(module)
    refused_pools.rewrite_refused_pools(module)
    rotary.shorten_rotations(module)
    reshapes.merge_reshapes(module)
    for node in module.graph.nodes:  # an operator's result has kept its name, and now keeps its row in the report
        if node.name in decisions:
            node.meta.setdefault(marks.DECISION, decisions[node.name])
    for loop in calls_to(module, replay_loop):
        body = attributes.fetch(module, operand(loop).target)
        rewrite_float_operators(body)
        movement.copy_permutes(body)
        body.recompile()
