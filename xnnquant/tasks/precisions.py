"""Which layers of a language model get 4 bits per channel, which get groups, and which get int8."""

import math
from collections.abc import Sequence

from torch.fx import GraphModule, Node

from xnnquant.algorithms.structure.tied_tables import mark_tied_tables
from xnnquant.calibration.dataset import Sample
from xnnquant.calibration.sensitivity import as_kl, weight_noise
from xnnquant.config.presets import get_symmetric_quantization_config as preset
from xnnquant.config.schemes import read_config
from xnnquant.config.selectors import AUTOMATIC, Choice
from xnnquant.graph import attributes, marks
from xnnquant.graph.layers import Layer, weight_of
from xnnquant.graph.nodes import aten, calls, is_tensor, shape
from xnnquant.planning.decisions import decided_nodes
from xnnquant.tuning import size_budget
from xnnquant.tuning.tradeoffs import (
    DYNAMIC,
    FOUR_BIT,
    FOUR_BIT_GROUPS,
    Config,
    Option,
    fitted,
    is_tunable,
    weight_bytes,
)

_WIDE_GROUPS = preset(is_per_channel=True, is_dynamic=True, weight_qmin=-8, weight_qmax=7, group_size=64)
# Beyond the smallest program, by default. Without rotation, that is about what groups everywhere would take.
_SPARE_WITH_ROTATION, _SPARE_WITHOUT = 0.06, 0.15
_BYTES_PER_NODE, _BYTES_PER_PROGRAM = 260, 8000  # of the program's own description, at most
_RANKING_SAMPLES, _RANKING_TOKENS = 12, 64
_STEPS_TO_A_CHOICE = 16  # operators between a router and its top-k, at most


def start_from_four_bits(graph: GraphModule) -> None:
    """A tied table stays int8: at 4 bits it would be stored twice, and so take as many bytes."""
    mark_tied_tables([graph])
    for node in _open_layers(graph):
        _choose(node, None if _is_router(node) else FOUR_BIT if fitted(node, FOUR_BIT) else DYNAMIC)


def _is_router(layer: Node) -> bool:
    """Its scores choose among experts. A small error there swaps a whole expert, and it has few weights."""
    for node in (pending := list(layer.users)):
        if calls(node, aten.topk.default, aten.max.dim):
            return True
        if len(pending) < _STEPS_TO_A_CHOICE and not weight_of(node):
            pending += [user for user in node.users if user not in pending]
    return False


def _open_layers(graph: GraphModule) -> list[Node]:
    ours = [node for node, each in decided_nodes(graph) if each.selector == AUTOMATIC and is_tunable(node)]
    is_linear = [(layer := Layer.of(node)) is None or (layer.is_linear and not layer.has_other_calls) for node in ours]
    return [
        node for node, is_open in zip(ours, is_linear, strict=True) if is_open and marks.TIED_TABLE not in node.meta
    ]


def _choose(node: Node, config: Config) -> None:
    node.meta[marks.CHOICE] = Choice(config and read_config(config), AUTOMATIC)


def smallest_size(graph: GraphModule) -> tuple[int, int]:
    """Bounds on the size of the program that the graph's decisions give: its weights alone, and with all else."""
    quantized, tied, weights = set(), set(), 0.0
    for node, decision in decided_nodes(graph):
        if decision.scheme and decision.weight and (weight := weight_of(node)):
            key = node.meta.get(marks.TIED_TABLE, weight)
            weights += 4 * shape(weight)[0] if key in tied else weight_bytes(node, decision.scheme)
            quantized.add(weight)
            tied.add(key)
    state = attributes.state_nodes(graph)
    constants = [node for node in graph.graph.find_nodes(op="get_attr") if node not in quantized | state]
    floats = sum(attributes.fetch(graph, node.target).nbytes for node in constants if is_tensor(node))
    biases = sum(
        4 * layer.out_channels for node in quantized for layer in map(Layer.of, node.users) if layer and not layer.bias
    )
    rest = floats + biases + _BYTES_PER_NODE * len(graph.graph.nodes) + _BYTES_PER_PROGRAM
    return int(weights), math.ceil(weights + rest)


def spend_bytes(graph: GraphModule, samples: Sequence[Sample], spare: float | None, *, is_rotated: bool) -> None:
    """Upgrade the layers that gain most for their bytes. By default there are no groups where rotation does their work,
    since their kernels are much slower in prefill.
    """
    configs = (
        [DYNAMIC, FOUR_BIT] if spare is None and is_rotated else [DYNAMIC, FOUR_BIT_GROUPS, _WIDE_GROUPS, FOUR_BIT]
    )
    schemes = {
        node: {config: scheme for config in configs if (scheme := fitted(node, config))} for node in _open_layers(graph)
    }
    short = [
        Sample(each.method, [each.inputs[0][:, :_RANKING_TOKENS], each.inputs[1]])
        for each in samples[:_RANKING_SAMPLES]
    ]
    noises = weight_noise(graph, short, {node: list(each.values()) for node, each in schemes.items()}, as_kl)
    options = {
        node.name: [
            Option(config, weight_bytes(node, scheme), noise)
            for (config, scheme), noise in zip(each.items(), noises[node], strict=True)
        ]
        for node, each in schemes.items()
    }
    if spare is None:
        spare = size_budget.least_cost(options) * (_SPARE_WITH_ROTATION if is_rotated else _SPARE_WITHOUT)
    chosen = size_budget.spend(options, spare)
    for node in schemes:
        _choose(node, chosen[node.name])
