"""What xnnquant records in `node.meta`, and which nodes are constant."""

import operator
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch.fx import GraphModule, Node

from xnnquant.graph.attributes import fetch, state_paths
from xnnquant.graph.nodes import is_tensor, written_inputs

CHOICE = "xnnquant.choice"  # what the selectors ask for
OPERATOR = "xnnquant.operator"  # the exported operator that a rewritten node came from
MODULES = "xnnquant.modules"  # the real path of each module in the node's `nn_module_stack`
CALL = "xnnquant.call"  # the name of the exported call that a node came from
ADDED_FOR = "xnnquant.added_for"  # the technique that has added an operator which the model lacks
COUNTERPART = "xnnquant.counterpart"  # in QAT, the position of the model's call that this node came from
KEEP_FLOAT = "xnnquant.keep_float"  # why a rewrite or a measurement wants this operator in float
KEEP_FLOAT32 = "xnnquant.keep_float32"  # why a rewrite wants this operator out of float16 too
FRAGILE = "xnnquant.fragile"  # why the planner keeps this operator out of float16 too
UNSAFE_IN_HALF = "xnnquant.unsafe_in_half"  # why calibration rules float16 out for this operator
ERF_IS_AS_GOOD = "xnnquant.erf_is_as_good"  # on a tanh GELU: whether calibration found its erf form as good
KEY_CENTRE = "xnnquant.key_centre"  # on an attention's scores: what float16 takes off the keys first
VALUE_CENTRE = "xnnquant.value_centre"  # on its result: the same for the values
HALF_NOISE = "xnnquant.half_noise"  # on each of its nodes: the variance that float16 adds, with those centres
NO_RANGE = "xnnquant.no_range"  # why calibration cannot know the range of this operator's tensors
DECISION = "xnnquant.decision"  # what the planner made of it
CONSTANT = "xnnquant.constant"  # whether the value is independent of the model's inputs
PARAMETER = "xnnquant.parameter"  # the user's name for a constant that was derived from a parameter
KEEP_CALL = "xnnquant.keep_call"  # set on a call that must not be folded, even if its inputs are constant
SHARED_WEIGHT = "xnnquant.shared_weight"  # identifies a layer's weight, if another method has it too
PINNED_WEIGHT = "xnnquant.pinned_weight"  # set on such a layer if its weight must not be rescaled
METHODS = "xnnquant.methods"  # on a stored tensor: which of a program's methods read it
GIVEN_GRID = "xnnquant.given_grid"  # the grid of a layer whose weight was quantized before xnnquant saw it
TIED_TABLE = "xnnquant.tied_table"  # identifies the table of a lookup, and the weight of an output layer that equals it
SEPARATE_BIAS = "xnnquant.separate_bias"  # set on the add that applies the bias of the layer before it
KEEPS_SCALE = "xnnquant.keeps_scale"  # set on what conversion adds between a dequantize and an equal quantize
IN_A_STEP = "xnnquant.in_a_step"  # set on a recurrent layer's linears that each step calls
HELPER = "xnnquant.helper"  # set on a layer that a rewrite made up, whose weight is not the user's
TAPS = "xnnquant.taps"  # on a product with a resize's matrix: how many lines a result reads, or None if unknown
SHARED_MODULES = "xnnquant.shared_modules"  # on a whole graph: the groups of paths that are one module of its model
UNCALLED_NAMES = "xnnquant.uncalled_names"  # on a whole graph: for a module's path, its others that nothing calls
EXPORTED_NAMES = "xnnquant.exported_names"  # set on a whole graph whose rows go by export's paths, and count in order
INT8_DECODING = "xnnquant.int8_decoding"  # set on a whole graph that also rounds what follows its last layers
DECODING_ENDS_AT_TUPLES = "xnnquant.decoding_ends_at_tuples"  # the same, but only after a split, a sort or the like
ALL_ROWS = "xnnquant.all_rows"  # set on a whole graph that also computes the rows that nothing reads
FEWER_REWRITES = "xnnquant.fewer_rewrites"  # set on a whole graph that is planned as for QAT checkpoints up to 8
USER_LOWERS = "xnnquant.user_lowers"  # set on a whole graph that the user's script will lower
VARIABLE_SLICES = "xnnquant.variable_slices"  # on a whole graph: whether the delegate will slice at variable sizes
POOL_TAPS = "xnnquant.pool_taps"  # on a whole graph: its own limit for an unpadded average pool to become a conv


def is_constant(node: object) -> bool:
    return isinstance(node, Node) and node.meta.get(CONSTANT, False)


def is_pure(node: Node) -> bool:
    """Whether equal inputs give an equal result, with no other effect."""
    if node.target is operator.getitem:
        return True
    return (
        node.op == "call_function"
        and getattr(node.target, "namespace", None) == "aten"
        and torch.Tag.nondeterministic_seeded not in node.target.tags  # type: ignore[union-attr]
        and "empty" not in str(node.target)
        and node.meta.get("val") is not None
        and not written_inputs(node)
    )


def runs_half(node: Node) -> bool:
    """Whether the planner has decided that this operator reads and writes float16."""
    return DECISION in node.meta and node.meta[DECISION].is_half


def infer_constant(node: Node) -> None:
    has_constant_inputs = all(map(is_constant, node.all_input_nodes))
    node.meta[CONSTANT] = has_constant_inputs and is_pure(node) and not node.meta.get(KEEP_CALL)


def mark_constants(module: GraphModule) -> None:
    mutated = state_paths(module)
    for node in module.graph.nodes:
        if node.op == "get_attr":
            node.meta[CONSTANT] = is_tensor(node) and node.target not in mutated
        else:
            infer_constant(node)


def mark_methods(graphs: Iterable[GraphModule]) -> None:
    methods: dict[int, set[int]] = defaultdict(set)
    for index, graph in enumerate(graphs):
        for node in graph.graph.find_nodes(op="get_attr"):
            if node.users:
                node.meta[METHODS] = methods[id(fetch(graph, node.target))]
                node.meta[METHODS].add(index)
