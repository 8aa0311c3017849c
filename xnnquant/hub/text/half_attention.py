"""Run the products of a decoder's attention in float16, wherever calibration shows that to be harmless.

The search leaves a decoder's float operators alone, as it is judged by KL. A product in float16 reads the cache as it
is stored, so it also saves work for each decoded token. It gets no centre, which would cost that work again.
"""

import dataclasses
from collections.abc import Sequence

import torch
from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.attention import chunk_count, most_terms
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
from xnnquant.graph.nodes import aten, calls, operand, shape
from xnnquant.hub.text.half_cache import HEADROOM

# The variance of a score, or a share of the result's power at the context's end. The next layer's int8 adds as much to
# a token whose largest value is 10 deviations.
_MOST_NOISE = 2.0**-11
# Beyond this, a sum's average term is under half a step of float16. Trying would only take time.
_MOST_TERMS = 4096


@torch.no_grad()
def attend_in_half(
    in_float: GraphModule, observed: GraphModule, samples: Sequence[Sample], *, has_fixed_inputs: bool
) -> None:
    """Change the decisions of both graphs. The program's inputs may be fixed where the graphs' are not."""
    twins = {node.name: node for node in observed.graph.nodes}
    chosen: list[Node] = []

    def choose(attention: Attention, seen: list[Seen]) -> None:
        if any(choice_of(node).selector != AUTOMATIC for node in attention.nodes):
            return
        if has_fixed_inputs and isinstance(shape(attention.scores)[-1], int):
            attention.result.meta[marks.FIXED_IN_PROGRAM] = True
            twins[attention.result.name].meta[marks.FIXED_IN_PROGRAM] = True
        gain = gain_of(in_float, attention)
        if all(_has_safe_scores(each, gain) for each in seen):
            chosen.append(attention.scores)
        if all(_has_safe_result(attention.result, each) for each in seen):
            chosen.append(attention.result)

    visit_attentions(in_float, samples, choose)
    for node in [*chosen, *_transposes_for(chosen)]:
        decision = decision_of(node) or Decision(f"{layer_name(node)}#{node.name}", "bmm", AUTOMATIC)
        decision = dataclasses.replace(decision, is_half=True)
        node.meta[marks.DECISION] = decision
        twins[node.name].meta[marks.DECISION] = decision


def _has_safe_scores(seen: Seen, gain: float) -> bool:
    has_room = _has_room(seen.queries) and _has_room(seen.keys) and _has_room(seen.queries @ seen.keys)
    return has_room and bool(score_noise(seen, NO_CENTRE).mean() * gain**2 <= _MOST_NOISE)


def _has_safe_result(product: Node, seen: Seen) -> bool:
    chunks = chunk_count(product)
    if most_terms(product) / chunks > _MOST_TERMS or not _has_room(seen.values):
        return False
    noise = result_noise(seen.lengthened(most_terms(product)), NO_CENTRE, chunks, has_half_softmax=False)
    return bool(noise.mean() <= _MOST_NOISE * seen.result.square().mean())


def _has_room(tensor: torch.Tensor) -> bool:
    return bool(tensor.abs().max() * HEADROOM < LARGEST)


def _transposes_for(products: list[Node]) -> set[Node]:
    """Those of the keys, which XNNPACK folds into the product if no cast lies between."""
    seconds = {operand(product, 1) for product in products}
    transposes = {node for node in seconds if calls(node, aten.permute.default) and decision_of(node)}
    return {node for node in transposes if set(node.users) <= set(products)}
