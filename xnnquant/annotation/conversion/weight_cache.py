"""Keep layers from meeting in XNNPACK's weight cache, which on a phone serves all the programs of an app.

A packed weight holds its scales and its bias. But the cache finds it by the bytes of the weight and the bias alone,
and for a dynamic layer by those of the weight. Two layers must therefore agree in all that is packed, or differ in
that key. So a layer is signed: a hash of what the key leaves out decides some bits of the key that do not matter.

1. A static or float layer has its bias moved by a small part of its result's step.
2. A dynamic layer, or one with too few channels for that, has a few weights near a tie rounded the other way.
3. A layer that is too small for either gains spare channels, which change no result.

Dynamic layers of one graph that differ only in their biases add those afterwards, and so share one packed weight.
"""

import math
import random
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.conversion.spare_channels import add_spare_channels, output_quantizer
from xnnquant.annotation.conversion.weights import QuantizedWeight, input_grid, integer_bias, weight_at
from xnnquant.annotation.planning.decisions import scheme_of
from xnnquant.graph import marks
from xnnquant.graph.constants import evaluate, set_argument
from xnnquant.graph.editing import Builder, is_editable
from xnnquant.graph.layers import CONVOLUTIONS, LINEAR, Layer
from xnnquant.graph.nodes import arguments, aten, calls_to, operand, value

_SIGNATURE_BITS = 24
# What a signature may cost.
_SHARE_OF_A_STEP = 1 / 32
_WEIGHTS_FOR_A_FLIP = 32
_FEWEST_WEIGHTS_TO_FLIP = {8: 1024, 4: 8192}  # of a dynamic linear, by its bits
_SEARCHED_WEIGHTS = 1 << 16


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

    @property
    def key(self) -> Hashable:
        if self.bias is None or self.is_dynamic:
            return self.census, b""
        return self.census, _bytes(integer_bias(self.node, self.weight, self.bias) if self.weight else self.bias)

    @property
    def contents(self) -> Hashable:
        """What the key leaves out."""
        return self.settings, _bytes(self.bias) if self.is_dynamic and self.bias is not None else b""


@torch.no_grad()
def separate_cache_keys(module: GraphModule, exact: Mapping[Node, Tensor], *, from_other_programs: bool) -> None:
    """Sign the layers that would meet in this graph, and all that could meet one elsewhere if `from_other_programs`.

    `exact` has each layer's float weight. A layer that is not in it keeps its integers.
    """
    taken: dict[Hashable, Hashable] = {}
    stored: dict[Hashable, Node] = {}  # so that the calls of one weight go on sharing it
    for packing in _share_weights_between_biases(module, list(_packings(module))):
        node, weight = packing.node, packing.weight
        if packing.is_dynamic and node not in exact:
            continue
        meets_another = taken.get(packing.key, packing.contents) != packing.contents
        would_feel_a_flip = packing.is_dynamic and packing.data.numel() < _WEIGHTS_FOR_A_FLIP
        takes_a_whole_signature = from_other_programs or (meets_another and would_feel_a_flip)
        if takes_a_whole_signature and weight and _needs_spare_channels(packing, weight):
            add_spare_channels(module, Layer(node), weight, repr(packing.contents), _SIGNATURE_BITS)
            continue
        # A float layer's key holds all its numbers, and only a transposed conv is packed for its stride.
        is_exposed = from_other_programs and (weight is not None or Layer(node).is_transposed)
        for attempt in range(1024):  # only a layer of one or two weights can run out of keys
            signed = _signed(packing, exact.get(node), _SIGNATURE_BITS * is_exposed + attempt, slack=attempt // 8)
            if taken.setdefault(signed.key, packing.contents) == packing.contents:
                break
        if signed.bias is not None and signed.bias is not packing.bias:
            set_argument(module, node, 2, signed.bias)
        if signed.data is not packing.data:
            reader = operand(node, 1)
            if (copy := (operand(reader), packing.contents, signed.census)) not in stored:
                stored[copy] = Builder(module, reader).constant(signed.data, str(operand(reader).target))
            reader.update_arg(0, stored[copy])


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
    quantize = output_quantizer(layer)
    return arguments(quantize)["scale"] if quantize else None


def _share_weights_between_biases(module: GraphModule, packings: list[_Packing]) -> Iterator[_Packing]:
    variants = defaultdict(set)
    for each in packings:
        variants[each.census, each.settings].add(each.contents)
    for each in packings:
        if each.bias is None or len(variants[each.census, each.settings]) == 1:
            yield each
            continue
        layer, emit = each.node, Builder(module, each.node)
        bias = emit.constant(each.bias.clone() if layer.target == LINEAR else each.bias.view(1, -1, 1, 1).clone())
        total = emit.untraced(value(layer), aten.add.Tensor, bias, bias)
        total.meta[marks.SEPARATE_BIAS] = True
        layer.append(total)
        layer.replace_all_uses_with(total)
        total.update_arg(0, layer)
        layer.update_arg(2, None)
        yield replace(each, bias=None)


def _needs_spare_channels(packing: _Packing, weight: QuantizedWeight) -> bool:
    """Whether the layer's own numbers have no room for a whole signature, or it would feel one."""
    weights = weight.data.numel()
    if packing.is_dynamic and packing.node.target == LINEAR:
        return weights < _FEWEST_WEIGHTS_TO_FLIP[weight.bits]
    bits = float(_SIGNATURE_BITS)
    if not packing.is_dynamic:
        _, bits = _moved_bias(packing, random.Random(0), bits, slack=0)
    flips = min(weights // _WEIGHTS_FOR_A_FLIP, _SIGNATURE_BITS)
    return math.comb(_candidates(weights), flips) < 2**bits


def _candidates(weights: int) -> int:
    """How many of the weights that are nearest to a tie may be rounded the other way."""
    return min(weights, max(weights // 8, 32))


def _signed(packing: _Packing, exact: Tensor | None, bits: int, slack: int) -> _Packing:
    """The layer with one of about 2**bits keys, which its contents choose. `slack` lets that cost more."""
    if not bits:
        return packing
    chance, left = random.Random(repr((packing.contents, bits))), float(bits)
    if not packing.is_dynamic:
        bias, left = _moved_bias(packing, chance, bits, slack)
        packing = replace(packing, bias=bias)
    most = packing.data.numel() // _WEIGHTS_FOR_A_FLIP + slack
    if packing.weight is None or exact is None or left <= 0 or not most:
        return packing
    data = _flipped(packing.node, packing.weight, exact, chance, left, most)
    return replace(packing, data=data, census=_census(data))


def _moved_bias(packing: _Packing, chance: random.Random, bits: float, slack: int) -> tuple[Tensor, float]:
    """Also returns the bits that it had no room for."""
    layer, weight, grid = Layer(packing.node), packing.weight, input_grid(packing.node)
    channels = packing.data.shape[1] * layer.groups if layer.is_transposed else len(packing.data)
    zeros = packing.data.new_zeros(channels, dtype=torch.float32 if weight else None)
    bias = zeros if packing.bias is None else packing.bias.clone()
    one_step = weight.scale * grid[0] if weight and grid else torch.finfo(bias.dtype).tiny
    units = (bias.abs() * torch.finfo(bias.dtype).eps).clamp(min=one_step)
    room = (_output_scale(layer.node) or 0) * _SHARE_OF_A_STEP
    for done, channel in enumerate(units.argsort(stable=True).tolist()):
        if bits <= 0:
            break
        needed = math.ceil((2 ** min(bits / (channels - done), 30) - 1) / 2)
        reach = min(needed, max(int(room / float(units[channel])), 1) + slack)
        bias[channel] += chance.randint(-reach, reach) * units[channel]
        bits -= math.log2(2 * reach + 1)
    return bias, bits


def _flipped(
    layer: Node, weight: QuantizedWeight, exact: Tensor, chance: random.Random, bits: float, most: int
) -> Tensor:
    """The integers, with as few of them rounded the other way as hold the bits: a wide choice makes each say more."""
    rows, limits = slice(max(_SEARCHED_WEIGHTS // exact[0].numel(), 1)), arguments(operand(layer, 1))
    low, high = limits["quant_min"], limits["quant_max"]
    head = replace(weight, scale=weight.scale[rows]) if weight.axis == 0 else weight
    steps, integers = head.steps(), weight.data[rows].int()
    rest = exact[rows] / steps - integers
    moves = torch.where((integers == high) | ((rest < 0) & (integers > low)), -1, 1)
    added_error = ((1 - 2 * moves * rest) * steps.square()).flatten()
    keys = 2 ** math.ceil(bits)
    width = min(_candidates(len(added_error)), keys)
    count = next((count for count in range(1, min(most, width)) if math.comb(width, count) >= keys), most)
    picks = [pick % width for pick in chance.sample(range(width * math.ceil(count / width)), count)]
    positions, data = added_error.argsort(stable=True)[picks], weight.data.clone()
    moved = integers.flatten().index_add(0, positions, moves.flatten()[positions].int())
    data[rows] = moved.clamp(low, high).view_as(integers)
    return data
