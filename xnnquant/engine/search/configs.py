"""The integer precisions that a budget may give a layer, as the configs that a selector would name."""

from torch.fx import Node
from torchao.quantization.pt2e.quantizer import QuantizationConfig

from xnnquant.annotation.planning import fallbacks
from xnnquant.annotation.planning.operators import Kind, kind_of
from xnnquant.config.precisions import Precision
from xnnquant.config.presets import get_symmetric_quantization_config as preset
from xnnquant.config.schemes import Scheme, read_config
from xnnquant.graph import marks
from xnnquant.graph.layers import Layer
from xnnquant.graph.nodes import shape

STATIC = preset(is_per_channel=True)
DYNAMIC = preset(is_per_channel=True, is_dynamic=True)
FOUR_BIT = preset(is_per_channel=True, is_dynamic=True, weight_qmin=-8, weight_qmax=7)
FOUR_BIT_GROUPS = preset(is_per_channel=True, is_dynamic=True, weight_qmin=-8, weight_qmax=7, group_size=32)
FOUR_BIT_WIDE_GROUPS = preset(is_per_channel=True, is_dynamic=True, weight_qmin=-8, weight_qmax=7, group_size=64)


def fitted(node: Node, config: QuantizationConfig) -> Scheme | None:
    """The scheme, if this layer can have the config without falling back to another precision."""
    asked = read_config(config)
    scheme: Scheme | None = None
    if kind_of(node) is not Kind.EMBEDDING:
        scheme, _ = fallbacks.fit_layer(Layer(node), asked)
    elif asked.is_dynamic:
        scheme, _ = fallbacks.fit_embedding(shape(node)[-1], asked)
    return scheme if scheme and scheme.weights.bits == asked.weights.bits else None


def is_int8(precision: Precision) -> bool:
    return isinstance(precision, Scheme) and precision.weights.bits == 8


def is_tunable(node: Node) -> bool:
    """Whether this is a quantized layer or table that has a name to select it by."""
    decision = node.meta.get(marks.DECISION)
    if decision is None or decision.scheme is None:
        return False
    has_name = bool(decision.weight) and ":" not in decision.name
    return has_name and kind_of(node) in (Kind.LAYER, Kind.EMBEDDING)
