"""Finds attention in a rewritten graph: a product of queries and keys, a softmax, and a product with values."""

from typing import NamedTuple

from torch.fx import GraphModule, Node

from xnnquant.graph import marks
from xnnquant.graph.constants import is_constant_number
from xnnquant.graph.nodes import aten, calls, calls_to, is_float32, is_size, operand, rank, same_sizes, shape

SOFTMAXES = (aten.softmax.int, aten._softmax.default)
_ELEMENTWISE = (
    aten.add.Tensor,
    aten.sub.Tensor,
    aten.mul.Tensor,
    aten.div.Tensor,
    aten.tanh.default,
    aten.clamp.default,
    aten.maximum.default,
    aten.minimum.default,
    aten.masked_fill.Scalar,
    aten.masked_fill.Tensor,
    aten.where.self,
    aten.where.ScalarOther,
    aten.where.ScalarSelf,
)
_STEPS = (*_ELEMENTWISE, *SOFTMAXES, aten.reshape.default)


class Attention(NamedTuple):
    """Each of its nodes is the only reader of the one before it."""

    scores: Node  # [stacks, rows, width] times [stacks, width, keys]
    before_softmax: list[Node]
    softmax: Node
    after_softmax: list[Node]
    result: Node  # [stacks, rows, keys] times [stacks, keys, width]

    @property
    def steps(self) -> list[Node]:
        """Those between the two products."""
        return [*self.before_softmax, self.softmax, *self.after_softmax]

    @property
    def nodes(self) -> list[Node]:
        return [self.scores, *self.steps, self.result]

    @property
    def is_plain(self) -> bool:
        """Whether it has no mask, bias or cap."""
        return all(map(only_scales, [*self.before_softmax, *self.after_softmax]))


def only_scales(step: Node) -> bool:
    return calls(step, aten.reshape.default) or factor_of(step) is not None


def factor_of(step: Node) -> Node | None:
    """The one constant number that this step multiplies by."""
    if not calls(step, aten.mul.Tensor):
        return None
    numbers = [each for each in step.all_input_nodes if is_constant_number(each)]
    return numbers[0] if numbers else None


def attentions(module: GraphModule) -> list[Attention]:
    found = [_attention_from(product) for product in calls_to(module, aten.bmm.default)]
    # Where several products are added into the scores, the first one counts.
    by_result = {each.result: each for each in reversed(found) if each}
    return list(reversed(by_result.values()))


def attention_of(node: Node) -> Attention | None:
    """The attention that this node is a part of."""
    if not calls(node, aten.bmm.default, *_STEPS):
        return None
    result: Node | None = node
    while calls(result, *_STEPS):
        result = sole_reader(result)
    candidates = [_attention_to(result)] if calls(result, aten.bmm.default) else []
    opened = _attention_from(node) if calls(node, aten.bmm.default) else None
    if opened:
        candidates.append(_attention_to(opened.result))
    return next((each for each in candidates if each and node in each.nodes), None)


def sole_reader(node: Node) -> Node | None:
    """Of its values. Others may read its sizes."""
    readers = [user for user in node.users if not is_size(user)]
    return readers[0] if len(readers) == 1 else None


def _attention_to(result: Node) -> Attention | None:
    products = []
    waiting = [operand(result)]
    while waiting:
        node = waiting.pop()
        if calls(node, aten.bmm.default):
            products.append(node)
        elif calls(node, *_STEPS) and sole_reader(node):
            waiting += node.all_input_nodes
    return next(filter(None, map(_attention_from, sorted(products))), None)


def _attention_from(scores: Node) -> Attention | None:
    if not is_float32(scores) or marks.is_constant(scores):
        return None
    steps: list[Node] = []
    reader = sole_reader(scores)
    while calls(reader, *_STEPS) and same_sizes(shape(reader)[-1:], shape(scores)[-1:]):
        steps.append(reader)
        reader = sole_reader(reader)
    softmaxes = [step for step in steps if calls(step, *SOFTMAXES)]
    if len(softmaxes) != 1 or not calls(reader, aten.bmm.default) or operand(reader) is not steps[-1]:
        return None
    softmax = softmaxes[0]
    is_over_keys = softmax.args[1] in (-1, rank(softmax) - 1)
    if not is_over_keys or not same_sizes(shape(steps[-1]), shape(scores)):
        return None
    place = steps.index(softmax)
    return Attention(scores, steps[:place], softmax, steps[place + 1 :], reader)
