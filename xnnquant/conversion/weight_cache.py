"""Keep the layers of a converted graph from meeting in XNNPACK's weight cache, which phones switch on.

A packed weight holds its scales and its bias. But the cache finds it by the bytes of the weight and the bias alone,
and for a dynamic layer by those of the weight. Two layers must therefore agree in all that is packed, or differ in
that key. The cures, in the order that they are tried:

1. Dynamic layers that differ only in their biases add those afterwards, and so share one packed weight.
2. A static or float layer has its bias moved by the least amount that changes its bytes.
3. Any other dynamic layer has the weight that was nearest to a tie rounded the other way.
"""

import gc
import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.conversion.weights import QuantizedWeight, input_grid, integer_bias, weight_at
from xnnquant.graph import marks
from xnnquant.graph.constants import evaluate
from xnnquant.graph.editing import Builder, is_editable
from xnnquant.graph.layers import CONVOLUTIONS, LINEAR, Layer
from xnnquant.graph.nodes import arguments, aten, calls, calls_to, operand, sole_user, value
from xnnquant.graph.quantized import QUANTIZE, Unit
from xnnquant.graph.torch_private import release_graphs
from xnnquant.planning.decisions import scheme_of
from xnnquant.rewrites.activations import FUSABLE

_NUDGED_CHANNELS = 4


@dataclass(frozen=True)
class _Packing:
    """One layer as the cache sees it."""

    node: Node
    data: Tensor
    weight: QuantizedWeight | None  # None for a float layer
    bias: Tensor | None
    census: bytes  # how often each byte occurs in `data`, which no change of layout in lowering alters
    settings: Hashable  # all else that is packed, or decides how

    @property
    def is_dynamic(self) -> bool:
        return self.weight is not None and input_grid(self.node) is None

    def key(self, bias: Tensor | None) -> Hashable:
        if bias is None or self.is_dynamic:
            return self.census, b""
        return self.census, _bytes(integer_bias(self.node, self.weight, bias) if self.weight else bias)

    @property
    def contents(self) -> Hashable:
        return self.settings, _bytes(self.bias) if self.is_dynamic and self.bias is not None else b""


class Claims:
    """Which contents each key stands for. A claim lapses when its weight is no longer in memory."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._by_weight: weakref.WeakKeyDictionary[object, dict[Hashable, Hashable]] = weakref.WeakKeyDictionary()

    def taken(self) -> dict[Hashable, Hashable]:
        return {key: contents for claims in self._by_weight.values() for key, contents in claims.items()}

    def add(self, packing: _Packing) -> None:
        self._by_weight.setdefault(packing.data.untyped_storage(), {})[packing.key(packing.bias)] = packing.contents


# A script converts the methods of a program one by one, and no hook of torchao's says that they belong together.
_OF_THIS_PROCESS = Claims()


@torch.no_grad()
def separate_cache_keys(module: GraphModule, float_weights: Mapping[Node, Tensor], *, from_other_graphs: bool) -> None:
    """A dynamic layer whose weight is not among the `float_weights` keeps its integers."""
    packings = _share_weights_between_biases(module, list(_packings(module)))
    claims = _OF_THIS_PROCESS if from_other_graphs else Claims()
    with claims.lock:
        taken = claims.taken()
        if any(taken.get(each.key(each.bias), each.contents) != each.contents for each in packings):
            release_graphs()
            gc.collect()  # or the program would depend on whether a discarded graph has been freed yet
            taken = claims.taken()
        for packing in sorted(packings, key=lambda each: not each.is_dynamic):  # the other cure is the cheaper one
            if taken.get(packing.key(packing.bias), packing.contents) != packing.contents:
                if not packing.is_dynamic:
                    _nudge_bias(module, packing, taken)
                elif packing.node in float_weights:
                    _round_the_other_way(module, packing, float_weights[packing.node], taken)
                packing = _packing(module, packing.node, {})
            taken[packing.key(packing.bias)] = packing.contents
            claims.add(packing)


def _bytes(tensor: Tensor) -> bytes:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def _census(data: Tensor) -> bytes:
    return _bytes(data.contiguous().view(-1).view(torch.uint8).bincount(minlength=256))


def _packings(module: GraphModule) -> Iterator[_Packing]:
    censuses: dict[Node, bytes] = {}
    for node in calls_to(module, LINEAR, *CONVOLUTIONS):
        if scheme_of(node) or (Layer.of(node) and is_editable(node)):
            yield _packing(module, node, censuses)


def _packing(module: GraphModule, node: Node, censuses: dict[Node, bytes]) -> _Packing:
    weight, given = weight_at(module, node), arguments(node)
    stored = operand(given["weight"]) if weight else given["weight"]
    data = weight.data if weight else evaluate(module, stored)
    if stored not in censuses:
        censuses[stored] = _census(data)
    settings: tuple[Hashable, ...] = (str(node.target), data.shape, repr(list(given.values())[3:]))
    if weight:
        settings += (weight.bits, _bytes(weight.scale), input_grid(node), input_grid(node) and _output_scale(node))
    bias = given["bias"] and evaluate(module, given["bias"])
    return _Packing(node, data, weight, bias, censuses[stored], settings)


def _output_scale(layer: Node) -> float | None:
    reader = sole_user(layer)
    reader = sole_user(reader) if calls(reader, *FUSABLE) else reader
    return arguments(reader)["scale"] if calls(reader, QUANTIZE[Unit.TENSOR]) else None


def _set_bias(node: Node, bias: Node | None) -> None:
    node.args, node.kwargs = tuple((arguments(node) | {"bias": bias}).values()), {}


def _share_weights_between_biases(module: GraphModule, packings: list[_Packing]) -> list[_Packing]:
    variants = defaultdict(set)
    for each in packings:
        variants[each.census, each.settings].add(each.contents)
    for index, each in enumerate(packings):
        if each.bias is not None and len(variants[each.census, each.settings]) > 1:
            layer, emit = each.node, Builder(module, each.node)
            bias = emit.constant(each.bias.clone() if layer.target == LINEAR else each.bias.view(1, -1, 1, 1).clone())
            total = emit.untraced(value(layer), aten.add.Tensor, bias, bias)
            total.meta[marks.SEPARATE_BIAS] = True
            layer.append(total)
            layer.replace_all_uses_with(total)
            total.update_arg(0, layer)
            _set_bias(layer, None)
            packings[index] = _Packing(layer, each.data, each.weight, None, each.census, each.settings)
    return packings


def _nudge_bias(module: GraphModule, packing: _Packing, taken: Mapping[Hashable, Hashable]) -> None:
    layer, grid = Layer(packing.node), input_grid(packing.node)
    channels = packing.data.shape[1] * layer.groups if layer.is_transposed else len(packing.data)
    bias = packing.data.new_zeros(channels, dtype=torch.float32) if packing.bias is None else packing.bias
    one_step = packing.weight.scale * grid[0] if packing.weight and grid else torch.finfo(bias.dtype).tiny
    units = (bias.abs() * torch.finfo(bias.dtype).eps).clamp(min=one_step)
    finest = units.argsort(stable=True)[:_NUDGED_CHANNELS]
    for reach in itertools.count(1):
        for steps in itertools.product(sorted(range(-reach, reach + 1), key=abs), repeat=len(finest)):
            nudged = bias.index_add(0, finest, units[finest] * bias.new_tensor(steps))
            if taken.get(packing.key(nudged), packing.contents) == packing.contents:
                _set_bias(layer.node, Builder(module, layer.node).constant(nudged))
                return


def _round_the_other_way(
    module: GraphModule, packing: _Packing, exact: Tensor, taken: Mapping[Hashable, Hashable]
) -> None:
    reader, weight = operand(packing.node, 1), packing.weight
    if weight is None:
        return
    data, steps = weight.data.clone(), weight.steps().expand_as(exact)
    rest = exact / steps - data
    moved = data.int() + torch.where(rest < 0, -1, 1)
    low, high = arguments(reader)["quant_min"], arguments(reader)["quant_max"]
    moved = moved.where((low <= moved) & (moved <= high), 2 * data.int() - moved)
    added_error = (moved * steps - exact).square() - (data * steps - exact).square()
    for position in added_error.flatten().topk(min(data.numel(), len(taken) + 1), largest=False).indices:
        data.view(-1)[position] = moved.flatten()[position]
        if taken.get((_census(data), b""), packing.contents) == packing.contents:
            break
    reader.update_arg(0, Builder(module, reader).constant(data, str(operand(reader).target)))
