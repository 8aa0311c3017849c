"""Run the products of a decoder's attention in float16, wherever calibration shows that to be harmless.

The search leaves a decoder's float operators alone, as it is judged by KL. Only a product that reads a cache of float16
is open to this, and it gets no centre. A cast or a subtraction of all keys would cost one token most of what it saves.
"""

import dataclasses
from collections.abc import Collection, Sequence

import torch
from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.attention import most_terms
from xnnquant.annotation.planning.decisions import Decision, decision_of
from xnnquant.annotation.planning.half import LARGEST
from xnnquant.annotation.planning.planner import layer_name
from xnnquant.config.selectors import AUTOMATIC, choice_of
from xnnquant.engine.calibration.dataset import Sample
from xnnquant.engine.calibration.half_attention import (
    NO_CENTRE,
    Seen,
    gain_of,
    result_noise,
    score_noise,
    visit_attentions,
)
from xnnquant.graph import marks
from xnnquant.graph.attention import Attention
from xnnquant.graph.nodes import aten, calls, operand
from xnnquant.hub.text.half_cache import HEADROOM, caches_by_product, transpose_keys

# The variance of a score, or a share of the result's power at the context's end. The next layer's int8 adds as much to
# a token whose largest value is 10 deviations.
_MOST_NOISE = 2.0**-11
# Beyond this, a sum's average term is under half a step of float16. Trying would only take time.
_MOST_TERMS = 4096


@torch.no_grad()
def attend_in_half(
    in_float: GraphModule, observed: GraphModule, half_caches: Collection[str], samples: Sequence[Sample]
) -> None:
    """Change the decisions of both graphs. `half_caches` are the paths of those that will be stored in float16."""
    readers = {product for product, cache in caches_by_product(in_float).items() if cache.path in half_caches}
    chosen: list[Node] = []

    def choose(attention: Attention, seen: list[Seen]) -> None:
        if any(choice_of(node).selector != AUTOMATIC for node in attention.nodes):
            return
        gain = gain_of(in_float, attention)
        if attention.scores in readers and all(_has_safe_scores(each, gain) for each in seen):
            chosen.append(attention.scores)
        if attention.result in readers and all(_has_safe_result(attention.result, each) for each in seen):
            chosen.append(attention.result)

    visit_attentions(in_float, samples, choose)
    # For keys that stay as they are: XNNPACK folds their transpose into the product, if no cast lies between them.
    transposes = [operand(product, 1) for product in chosen if calls(operand(product, 1), aten.permute.default)]
    twins = {node.name: node for node in observed.graph.nodes}
    for node in [*chosen, *transposes]:
        decision = decision_of(node) or Decision(f"{layer_name(node)}#{node.name}", "bmm", AUTOMATIC)
        decision = dataclasses.replace(decision, is_half=True)
        node.meta[marks.DECISION] = decision
        twins[node.name].meta[marks.DECISION] = decision
    transpose_keys(in_float)
    transpose_keys(observed)


def _has_safe_scores(seen: Seen, gain: float) -> bool:
    has_room = _has_room(seen.queries) and _has_room(seen.queries @ seen.keys)
    return has_room and bool(score_noise(seen, NO_CENTRE).mean() * gain**2 <= _MOST_NOISE)


def _has_safe_result(product: Node, seen: Seen) -> bool:
    if most_terms(product) > _MOST_TERMS:
        return False
    noise = result_noise(seen.lengthened(most_terms(product)), NO_CENTRE, chunks=1, has_half_softmax=False)
    return bool(noise.mean() <= _MOST_NOISE * seen.result.square().mean())


def _has_room(tensor: torch.Tensor) -> bool:
    return bool(tensor.abs().max() * HEADROOM < LARGEST)
