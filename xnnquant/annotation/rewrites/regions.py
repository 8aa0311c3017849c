"""Export's subgraphs: `torch.no_grad()` and disabled-autocast blocks are inlined, and closed bodies stay float."""

import operator

import torch
from torch.fx import GraphModule, Node

from xnnquant.annotation.rewrites.misfolds import prevent_misfolds
from xnnquant.graph import attributes
from xnnquant.graph.control_flow import replay_loop
from xnnquant.graph.editing import Builder, bypass
from xnnquant.graph.nodes import arguments, aten, calls, calls_to, is_tensor
from xnnquant.graph.torch_private import pytree

_GRAD_MODE = torch.ops.higher_order.wrap_with_set_grad_enabled
_AUTOCAST = torch.ops.higher_order.wrap_with_autocast


def inline_regions(module: GraphModule, *, trainable: bool = False) -> None:
    def inlinable() -> list[Node]:
        # Training may run under autocast, and then a block that turns it off matters.
        autocasts = [] if trainable else calls_to(module, _AUTOCAST)
        return calls_to(module, _GRAD_MODE) + [node for node in autocasts if not node.args[2]]

    while regions := inlinable():
        for region in regions:
            _inline(module, region, stop_gradients=trainable and not region.args[0])


def guard_control_flow(module: GraphModule) -> None:
    """Write the layers in closed branches and loops so that torchao and the partitioner leave them alone.

    torchao would fail to fold a batch norm there, since the weights are inputs. The partitioner keeps a linear from
    being decomposed, and then fails on one that it cannot take.
    """
    for reader in module.graph.find_nodes(op="get_attr"):
        if isinstance(body := attributes.fetch(module, reader.target), GraphModule):
            body = attributes.copy_graph(body)
            attributes.store(module, reader.target, body)
            guard_control_flow(body)
            if any(calls(user, replay_loop) for user in reader.users):
                continue
            prevent_misfolds(body)
            for linear in calls_to(body, aten.linear.default):
                emit, (source, weight, bias) = Builder(body, linear), arguments(linear).values()
                product = emit(aten.matmul.default, source, emit(aten.t.default, weight))
                emit.replace(emit(aten.add.Tensor, product, bias) if bias else product)
            body.recompile()


def _inline(module: GraphModule, region: Node, stop_gradients: bool) -> None:
    reader, *inputs = region.args[1 if region.target is _GRAD_MODE else 4 :]
    body = attributes.fetch(module, reader.target)  # type: ignore[union-attr]
    copies = dict(zip(body.graph.find_nodes(op="placeholder"), inputs, strict=True))
    with module.graph.inserting_before(region):
        results = pytree.tree_leaves(module.graph.graph_copy(body.graph, copies))  # type: ignore[arg-type]
    for node in body.graph.find_nodes(op="get_attr"):
        path = attributes.unused_path(module, node.target)
        attributes.store(module, path, attributes.fetch(body, node.target))
        copies[node].target = path  # type: ignore[union-attr]
    for user in list(region.users):
        if calls(user, operator.getitem):
            result = results[user.args[1]]  # type: ignore[index]
            if stop_gradients and is_tensor(result):
                result = Builder(module, user)(aten.detach.default, result)
            bypass(user, result)
    module.graph.erase_node(region)
    module.graph.erase_node(reader)  # type: ignore[arg-type]
