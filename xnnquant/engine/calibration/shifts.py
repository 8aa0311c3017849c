"""Shifted copies of the samples, which stand for the data that an app meets and calibration did not show.

Held-out samples share every accident of the calibration data: its scale, its offset, its silent or equal channels. A
technique that leans on one of those gains on them, and shows its harm only on a copy without it.
"""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.planner import runs_static
from xnnquant.engine.calibration.dataset import Dataset, Sample
from xnnquant.engine.calibration.sample_counts import is_tiny
from xnnquant.graph.layers import CONVOLUTIONS, LINEAR
from xnnquant.graph.nodes import calls, calls_to, operand, shape

Shift = Callable[[Tensor], Tensor]  # it gets an input with a row for each channel, and leaves that unchanged

MOST_COPIES = 8  # for one shift; as many as the judge takes at least

_LAYERS = (LINEAR, *CONVOLUTIONS)
_OTHER_UNITS = 256.0  # pixels up to 255 against pixels up to 1, the commonest mistake of scale
_MIXED_SHARE = 1 / 2  # with a quarter, one copy of a grey photo did not always show the harm that eight did
_MASKING = -1e4  # the mildest value that attention masks commonly add


def shifts_for(graph: GraphModule, dataset: Dataset) -> list[Shift]:
    """Every way in which the data of one method is shifted. Without static ranges, a model must bear any scale."""
    common = [_mixed, _without_loud_channels, _offset, _half_zero]
    if any(map(runs_static, calls_to(graph, *_LAYERS))):
        return [*common, _quieter, _louder]
    in_other_units = [faint, _blaring, _levelled]
    if dataset.unseen:
        return [*common, *in_other_units]
    return [*common, *in_other_units, _unrelated]


def faint(channels: Tensor) -> Tensor:
    """The same data in far smaller units."""
    return channels / _OTHER_UNITS


def _blaring(channels: Tensor) -> Tensor:
    return channels * _OTHER_UNITS


def _levelled(channels: Tensor) -> Tensor:
    """Each channel is as loud as the typical one, as features are once they have been normalized."""
    sizes = channels.square().mean(1, keepdim=True).sqrt()
    is_live = sizes > 0
    return torch.where(is_live, channels * sizes[is_live].median() / sizes, channels)


def _unrelated(channels: Tensor) -> Tensor:
    """Noise that is as loud. Calls that are too few to hold any out are often made up, and like no real one."""
    size = channels.square().mean().sqrt() if channels.any() else 1.0
    noise = torch.randn(channels.shape, generator=torch.Generator().manual_seed(0))
    return size * noise.to(channels)


def _quieter(channels: Tensor) -> Tensor:
    """A static range is not meant for other units, but it should bear the loss of two bits."""
    return channels / 4


def _louder(channels: Tensor) -> Tensor:
    """A static range then clips from half of the data's own extremes."""
    return channels * 2


def _offset(channels: Tensor) -> Tensor:
    """Each channel moves towards zero by its own typical size, so it loses a mean that it has, or else gets one."""
    size = channels.square().mean(1, keepdim=True).sqrt()
    is_positive = channels.mean(1, keepdim=True) > 0
    return torch.where(is_positive, channels - size, channels + size)


def _mixed(channels: Tensor) -> Tensor:
    """Each channel gets a share of its neighbour. That comes from another place, or equal channels would stay equal."""
    count, length = channels.shape
    distances = torch.randint(length, [count, 1], generator=torch.Generator().manual_seed(0))
    places = (torch.arange(length) + distances) % length
    neighbours = channels.roll(1, 0).gather(1, places.to(channels.device))
    return channels.lerp(neighbours, _MIXED_SHARE)


def _half_zero(channels: Tensor) -> Tensor:
    """The second half of each channel is zero, as padding leaves it."""
    padded = channels.clone()
    padded[:, (channels.shape[1] + 1) // 2 :] = 0
    return padded


def _without_loud_channels(channels: Tensor) -> Tensor:
    """The louder half of the channels is zero, which shows what a technique has taken from the others."""
    loudest = channels.square().mean(1).topk(len(channels) // 2).indices
    return channels.index_fill(0, loudest, 0)


def glance_count(graph: GraphModule) -> int:
    """How many copies a first look takes. A tiny model has few outputs, so one copy would be mostly chance."""
    return MOST_COPIES if is_tiny(graph) else 1


def shifted(graph: GraphModule, dataset: Dataset, shift: Shift, count: int) -> list[Sample]:
    """Copies of up to `count` samples of a dataset of one method. There are none if it takes no signal.

    A language model has none either: the embeddings that it may be given stand for tokens.
    """
    samples = list(dict.fromkeys([*dataset.judging, *dataset.fitted]))[:count]
    if not samples or samples[0].method in dataset.judged_by_kl:
        return []
    positions = _data_positions(samples[0], dataset)
    if not positions:
        return []
    placeholders = graph.graph.find_nodes(op="placeholder")
    dims = {position: _channel_dim(placeholders[position]) for position in positions}
    copies = []
    for sample in samples:
        inputs = list(sample.inputs)
        for position, dim in dims.items():
            inputs[position] = _shifted_input(inputs[position], dim, shift)
        copies.append(dataclasses.replace(sample, inputs=inputs))
    return copies


def _shifted_input(tensor: Tensor, channel_dim: int, shift: Shift) -> Tensor:
    if not tensor.numel():
        return tensor
    channels_first = tensor.movedim(channel_dim, 0)
    channels = shift(channels_first.reshape(len(channels_first), -1).float())
    if not tensor.is_floating_point():
        limits = torch.iinfo(tensor.dtype)
        channels = channels.round().clamp(limits.min, limits.max)
    result = torch.empty_like(tensor)  # the graph's views may rely on its strides
    result.movedim(channel_dim, 0).copy_(channels.reshape(channels_first.shape))
    return result


def _data_positions(sample: Sample, dataset: Dataset) -> list[int]:
    """The signals, but for masks and settings. Those come only beside other data, or beside ids."""
    tensors = {position: leaf for position, leaf in enumerate(sample.inputs) if isinstance(leaf, Tensor)}
    signals = [position for position, leaf in tensors.items() if _is_a_signal(leaf)]
    unvaried = dataset.unvaried.get(sample.method, ())
    data = [position for position in signals if position not in unvaried and not _is_mask_or_setting(tensors[position])]
    has_ids = any(leaf.dtype in (torch.int32, torch.int64) and leaf.numel() > 1 for leaf in tensors.values())
    return data if data or has_ids else signals


def _is_a_signal(tensor: Tensor) -> bool:
    """Floats, a camera's bytes or a microphone's 16-bit samples. Other integers are ids, and so are bytes of text."""
    if tensor.dtype == torch.uint8:
        return tensor.dim() >= 3
    return tensor.dtype in (torch.float32, torch.int16) and tensor.dim() > 0


def _is_mask_or_setting(tensor: Tensor) -> bool:
    is_switch = (tensor == 0) | (tensor == 1) | (tensor.float() <= _MASKING)
    return tensor.numel() == 1 or bool(is_switch.all())


def _channel_dim(placeholder: Node) -> int:
    """As the first layer that depends on this input shows it, or else the last dimension."""
    reached = {placeholder}
    for node in placeholder.graph.nodes:
        if reached.isdisjoint(node.all_input_nodes):
            continue
        reached.add(node)
        if calls(node, *_LAYERS):
            return _dim_read_by(node, shape(placeholder))
    return -1


def _dim_read_by(layer: Node, sizes: Sequence[object]) -> int:
    """The input may be permuted on its way to the layer, so a dimension is known by its size."""
    layer_dim = 1 - len(_operand_sizes(layer, 1))
    channels = _operand_sizes(layer, 0)[layer_dim]
    fitting = [dim for dim in range(-len(sizes), 0) if str(sizes[dim]) == str(channels)]  # a size may be symbolic
    if layer_dim in fitting:
        return layer_dim
    return fitting[-1] if fitting else -1


def _operand_sizes(layer: Node, index: int) -> Sequence[object]:
    """In an observed graph, fake quantizers stand in between, or another quantizer's operators. They have no sizes."""
    source = operand(layer, index)
    while "val" not in source.meta:
        source = operand(source)
    return shape(source)
