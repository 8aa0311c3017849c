"""Mix a linear's input channels at run time with a Hadamard matrix, as QuaRot does before the down projection.

For an orthogonal H, x W^T = (x H) (W H)^T. Rotating the residual stream cannot reach an input that comes out of an
activation. Mixing spreads that input's loud channels, and the weight's outliers, over a block of neighbours. It is
a view and a small matrix product, so it stays in the delegate. Blocks of 32 gain as much as larger ones.

With int8 weights, the input's rounding counts as much as theirs. Once both are mixed, both noises grow with
|x / s| |W s|, which is least where each channel's s is the root of its input's size over its column's.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.decisions import scheme_of
from xnnquant.annotation.planning.planner import plan_again
from xnnquant.annotation.planning.rows import layer_name
from xnnquant.config.grids import WeightGrid, simulate_dynamic
from xnnquant.engine.algorithms.gptq import remaining_noise
from xnnquant.engine.algorithms.noise import relative_magnitude
from xnnquant.engine.algorithms.structure.channels import ChannelGroup, Layout, find_groups, rescale
from xnnquant.engine.calibration.gains import Gain
from xnnquant.engine.calibration.statistics import ByTensor, Request
from xnnquant.graph import call_names, marks, products
from xnnquant.graph.closeness import decibels
from xnnquant.graph.constants import evaluate, set_argument
from xnnquant.graph.editing import Builder, can_reshape_to
from xnnquant.graph.layers import Layer, layers
from xnnquant.graph.nodes import aten, rank, shape

HADAMARD = "Hadamard transform"
# These are rules of thumb.
_BLOCK = 32  # a power of two, as the matrix needs; the app pays this many products for each input
_WORTH_THE_TIME_DB = 0.5
_WORTH_THE_TIME_IN_INT8_DB = 1.0  # over the better of the input as it is, and rescaled alone
_SAMPLED_ROWS = 128
_COARSE = WeightGrid(-8, 7)
_FINE = WeightGrid(-127, 127)


def apply(module: GraphModule, statistics: ByTensor) -> list[Gain]:
    gains, matrix = [], _mixing_matrix()
    for source, readers in _candidates(module, _has_coarse_rows):
        if found := statistics.get((source.name, -1)):
            weight = torch.cat([_some_rows(evaluate(module, layer.weight)) for layer in readers])
            gain = decibels(_noise(found.rows, weight), _noise(_mixed(found.rows, matrix), _mixed(weight, matrix)))
            if gain > _WORTH_THE_TIME_DB:
                _mix(module, source, readers, matrix)
                gains.append(Gain(HADAMARD, layer_name(readers[0].node), gain))
    if gains:
        plan_again(module)
    return gains


def apply_to_int8(module: GraphModule, statistics: ByTensor) -> list[Gain]:
    """Rescale each input's channels, and then mix them."""
    gains = []
    matrix = _mixing_matrix()
    groups = [group for group in find_groups(module) if not group.obstacle]
    for source, readers in _candidates(module, _are_all_int8):
        found = statistics.get((source.name, -1))
        if found is None:
            continue
        weight = torch.cat([evaluate(module, layer.weight) for layer in readers])
        scale = (relative_magnitude(found.power.sqrt()) / relative_magnitude(weight.norm(dim=0))).sqrt()
        rows = found.rows / scale
        columns = _some_rows(weight) * scale
        unmixed = min(_int8_noise(found.rows, _some_rows(weight)), _int8_noise(rows, columns))
        gain = decibels(unmixed, _int8_noise(_mixed(rows, matrix), _mixed(columns, matrix)))
        if gain > _WORTH_THE_TIME_IN_INT8_DB:
            _mix(module, _divided(module, source, readers, scale, groups), readers, matrix)
            gains.append(Gain(HADAMARD, layer_name(readers[0].node), gain))
    if gains:
        plan_again(module)
    return gains


def requests(module: GraphModule, *, with_int8: bool) -> list[Request]:
    candidates = list(_candidates(module, _has_coarse_rows))
    if with_int8:
        candidates += _candidates(module, _are_all_int8)
    return [Request(source, -1, is_per_token=True) for source, _ in candidates]


def _has_coarse_rows(grids: list[WeightGrid]) -> bool:
    """With one scale for a row of 4-bit weights."""
    return _COARSE in grids


def _are_all_int8(grids: list[WeightGrid]) -> bool:
    return all(grid == _FINE for grid in grids)


def _candidates(
    module: GraphModule, is_wanted: Callable[[list[WeightGrid]], bool]
) -> Iterator[tuple[Node, list[Layer]]]:
    """Each input of dynamic linears whose weights' grids are wanted, with all that can read it mixed."""
    readers = defaultdict(list)
    for layer in layers(module):
        scheme, sizes = scheme_of(layer.node), shape(layer.input)
        is_free = not layer.shares_weight and not {marks.TIED_TABLE, marks.GIVEN_GRID} & layer.node.meta.keys()
        has_blocks = can_reshape_to(sizes) and isinstance(sizes[-1], int) and sizes[-1] % _BLOCK == 0
        if layer.is_linear and scheme and scheme.is_dynamic and is_free and has_blocks:
            readers[layer.input].append((layer, scheme.weights))
    for source, found in readers.items():
        if is_wanted([grid for _, grid in found]):
            yield source, [layer for layer, _ in found]


def _mixing_matrix() -> Tensor:
    """With random signs first, or inputs that are all positive would pile up in one channel."""
    matrix, pair = torch.ones(1, 1), torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    while len(matrix) < _BLOCK:
        matrix = torch.kron(pair, matrix)
    return matrix * (torch.randint(2, [_BLOCK], generator=torch.Generator().manual_seed(0)) * 2 - 1) / _BLOCK**0.5


def _mixed(rows: Tensor, matrix: Tensor) -> Tensor:
    return products.linear(rows.reshape(-1, _BLOCK), matrix).view_as(rows)


def _some_rows(weight: Tensor) -> Tensor:
    return weight[:: -(-len(weight) // _SAMPLED_ROWS)]


def _noise(rows: Tensor, weight: Tensor) -> float:
    """In proportion to what GPTQ would leave of the rounding's error, with what each block's channels share."""
    blocks = rows.view(len(rows), -1, _BLOCK).transpose(0, 1)
    error = _COARSE.simulate(weight, _COARSE.least_error_scale(weight)) - weight
    return float(error.square().mean()) * remaining_noise(blocks.mT @ blocks, len(rows))


def _int8_noise(rows: Tensor, weight: Tensor) -> float:
    """Of rounding both plainly."""
    of_rows = (simulate_dynamic(rows) - rows).square().mean(0) @ weight.square().sum(0)
    of_weight = (_FINE.simulate(weight) - weight).square().sum(0) @ rows.square().mean(0)
    return float(of_rows + of_weight)


def _divided(
    module: GraphModule, source: Node, readers: list[Layer], scale: Tensor, groups: list[ChannelGroup]
) -> Node:
    """The input over `scale`, which the readers' weights make up for. It is folded where no others would see it."""
    nodes = {layer.node for layer in readers}
    for group in groups:
        if {layer.node for layer in group.consumers} == nodes and group.channels == len(scale):
            rescale(module, group, scale)
            return source
    rescale(module, ChannelGroup(len(scale), [], readers, {source: Layout(-1)}), scale)
    emit = _builder(module, readers)
    return emit(aten.mul.Tensor, source, emit.constant(1 / scale.view(*[1] * (rank(source) - 1), -1)))


def _builder(module: GraphModule, readers: list[Layer]) -> Builder:
    emit = Builder(module, readers[0].node)
    emit.keep_float("part of a Hadamard transform")
    emit.add_for(call_names.ROTATION)
    return emit


def _mix(module: GraphModule, source: Node, readers: list[Layer], matrix: Tensor) -> None:
    emit = _builder(module, readers)
    product = emit(aten.linear.default, emit(aten.reshape.default, source, [-1, _BLOCK]), emit.constant(matrix.clone()))
    product.meta[marks.HELPER] = True
    mixed = emit.reshape(product, shape(source))
    for layer in readers:
        set_argument(module, layer.node, 1, _mixed(evaluate(module, layer.weight), matrix))
        layer.node.update_arg(0, mixed)
