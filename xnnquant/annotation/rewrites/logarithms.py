"""Logarithms, and the activations made of them, by the delegate's `log` and `exp`.

    log10(x) = log(x) / log(10)
    log1p(x) = log1p(c) + log((1 + x) / (1 + c))    for x clamped to a small c
    log1p(c) = c (1/4 + 9/8 / (c + 3/2))            to within a millionth of it
    softplus(x) = max(x, 0) + log1p(exp(-|x|))
    logsigmoid(x) = -softplus(-x)
    mish(x) = x n / (n + 2)                         for n = e^x (e^x + 2)

Their portable kernels take 100 instructions an element, or more.
"""

import math

from torch.fx import GraphModule, Node

from xnnquant.annotation.rewrites import non_finite
from xnnquant.graph import attributes
from xnnquant.graph.editing import Builder, computed_calls
from xnnquant.graph.nodes import arguments, aten, example_shape, has_fixed_sizes, is_float32, operand

_BASES = {aten.log10.default: 10, aten.log2.default: 2}
_ACTIVATIONS = (aten.softplus.default, aten.log_sigmoid.default, aten.mish.default)
_FEWEST_ELEMENTS = 512  # below it, the further operators cost what they save
_SMALL = 1 / 32
_LINEAR_FROM = 17.0  # beyond it, softplus and mish are the identity in float32


def spell_out_logarithms(module: GraphModule) -> None:
    has_state = bool(attributes.state_nodes(module))  # then most calls are far shorter than the example
    for node in computed_calls(module, *_BASES, aten.log1p.default, *_ACTIVATIONS):
        source = operand(node)
        if not is_float32(source) or math.prod(example_shape(node)) < _FEWEST_ELEMENTS:
            continue
        if has_state and not has_fixed_sizes(node):
            continue
        emit = Builder(module, node)
        if node.target in _BASES:
            emit.replace(_times(emit, non_finite.logarithm(emit, source), 1 / math.log(_BASES[node.target])))
        elif node.target == aten.log1p.default:
            emit.replace(emit(aten.add.Tensor, _log1p(emit, source), non_finite.infinities_of(emit, source)))
        elif node.target == aten.mish.default:
            emit.replace(_mish(emit, source))
        elif node.target == aten.log_sigmoid.default:
            emit.replace(_softplus(emit, source, beta=-1))
        elif arguments(node)["threshold"] >= _LINEAR_FROM and arguments(node)["beta"]:
            emit.replace(_softplus(emit, source, arguments(node)["beta"]))


def _times(emit: Builder, source: Node, factor: float) -> Node:
    return source if factor == 1 else emit(aten.mul.Tensor, source, emit.scalar(factor, source))


def _plus(emit: Builder, source: Node, number: float) -> Node:
    return emit(aten.add.Tensor, source, emit.scalar(number, source))


def _log1p(emit: Builder, source: Node) -> Node:
    """Near one, the delegate's `log` is off by 1e-7, which would be all of a small result."""
    small = emit(aten.clamp.default, source, -_SMALL, _SMALL)
    fraction = emit(aten.div.Tensor, emit.scalar(9 / 8, small), _plus(emit, small, 3 / 2))
    of_small = emit(aten.mul.Tensor, small, _plus(emit, fraction, 1 / 4))
    rest = emit(aten.div.Tensor, _plus(emit, source, 1), _plus(emit, small, 1))
    return emit(aten.add.Tensor, of_small, emit(aten.log.default, rest))


def _softplus(emit: Builder, source: Node, beta: float) -> Node:
    scaled = _times(emit, source, beta)
    tail = _log1p(emit, emit(aten.exp.default, emit(aten.neg.default, emit(aten.abs.default, scaled))))
    return _times(emit, emit(aten.add.Tensor, emit(aten.clamp.default, scaled, 0.0), tail), 1 / beta)


def _mish(emit: Builder, source: Node) -> Node:
    power = emit(aten.exp.default, emit(aten.clamp.default, source, None, _LINEAR_FROM))
    numerator = emit(aten.mul.Tensor, power, _plus(emit, power, 2))
    return emit(aten.mul.Tensor, source, emit(aten.div.Tensor, numerator, _plus(emit, numerator, 2)))
