"""Which parts of an attention run in float16, when it does.

The two products take four fifths of its work, and go to float16. A mask is applied in float32, and so is the softmax
that reads it. So any mask means what it does in the model, also one of float32's lowest value, or over a whole row.
"""

import math

from torch.fx import Node

from xnnquant.graph import marks
from xnnquant.graph.attention import Attention, attention_of
from xnnquant.graph.nodes import before_observers, has_fixed_sizes, operand, shape
from xnnquant.graph.torch_private import size_range

# Arm adds a product's terms in float16, and loses those that are below 2^-11 of the sum so far. On Whisper's 1,500
# keys, chunks of this length make that error 12 to 20 dB smaller, for 4% more instructions.
_TERMS_IN_A_CHUNK = 256
# Up to here, a term of average size has a bit left.
_MOST_KEYS_IN_ONE_SUM = 1024


def half_nodes(attention: Attention) -> list[Node]:
    """Those that go to float16 together."""
    return [node for node in attention.nodes if not _obstacle(attention, node)]


def attention_obstacle(node: Node) -> str | None:
    """Why this node stays float32 even where its attention runs in float16."""
    attention = attention_of(node)
    return _obstacle(attention, node) if attention else None


def _obstacle(attention: Attention, node: Node) -> str | None:
    if node is attention.scores:
        return None
    if most_terms(attention.result) / chunk_count(attention.result) > _MOST_KEYS_IN_ONE_SUM:
        return "it may sum over too many keys, and a variable size keeps that sum from being cut into chunks"
    if node is attention.result:
        return None
    if marks.UNSAFE_IN_HALF in attention.scores.meta:
        return "it reads scores that float16 cannot hold"
    if not attention.is_plain:
        return "it lies between the products of an attention with a mask or a bias"
    return None


def most_terms(product: Node) -> float:
    """The most that a `bmm` adds up for one element of its result."""
    terms = shape(before_observers(operand(product)))[-1]
    if isinstance(terms, int):
        return terms
    _, most = size_range(terms, terms.node.expr)
    return math.inf if most is None else most


def chunk_count(product: Node) -> int:
    """How many parts a `bmm` in float16 sums on their own. The delegate slices only tensors of fixed sizes."""
    if not all(has_fixed_sizes(before_observers(source)) for source in product.all_input_nodes):
        return 1
    return max(round(most_terms(product) / _TERMS_IN_A_CHUNK), 1)
