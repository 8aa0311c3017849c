"""Equalization for QAT, which must change the parameters that train, and not a graph made from them."""

from typing import Any

import torch
from torch import Tensor, nn

from xnnquant.algorithms import equalization
from xnnquant.algorithms.structure.channels import ChannelGroup, scaled_arguments
from xnnquant.calibration.gains import Gain
from xnnquant.capture.exporting import export_graph, in_mode
from xnnquant.graph import attributes
from xnnquant.graph.torch_private import pytree
from xnnquant.rewrites import normalize
from xnnquant.rewrites.movement import unify_movement
from xnnquant.rewrites.regions import inline_regions
from xnnquant.training import modes


def equalize_in_place(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Gain]:
    """Equalize the QAT model's own parameters, where that is exact in both modes. Batch norms take the scales."""
    device = attributes.device_of(model)
    args, kwargs = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
    found = []
    for training in (True, False):
        # Batch norm refuses to train on a single value for each channel, and its mode does not matter here.
        with in_mode(model, training=training):
            for module in model.modules():
                module.training &= not hasattr(module, "running_mean")
            graph = export_graph(model, args, kwargs, None)
        inline_regions(graph, trainable=True)
        modes.switch_to_eval(graph)
        normalize(graph, trainable=True)
        unify_movement(graph)
        found.append({paths: group for group in equalization.equalizable_groups(graph) if (paths := _own_paths(group))})
    agreed = {paths: group for paths, group in found[1].items() if paths in found[0]}
    gains = equalization.equalize_groups(graph, list(agreed.values()), 1e-3)
    with torch.no_grad():
        for path in frozenset().union(*agreed):
            attributes.fetch(model, path).copy_(attributes.fetch(graph, path))
    return gains


def _own_paths(group: ChannelGroup) -> frozenset[str] | None:
    """The parameters that rescaling changes, unless one is derived from another or has a second reader."""
    tensors = [tensor for node in group.producers for _, tensor in scaled_arguments(node)]
    tensors += [layer.weight for layer in group.consumers]
    is_plain = all(tensor.op == "get_attr" and len(tensor.users) == 1 for tensor in tensors)
    return frozenset(str(tensor.target) for tensor in tensors) if is_plain else None
