"""What a model does in eager mode and a trace of it would not, unless it is put back."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.fx import GraphModule

from xnnquant.errors import warn
from xnnquant.graph import attributes, marks
from xnnquant.graph.nodes import arguments, aten, calls_to
from xnnquant.graph.torch_private import pytree
from xnnquant.rewrites.no_ops import CASTS


def read_from(module: GraphModule, live: nn.Module) -> None:
    """Make a trace read `live`'s own parameters and buffers on each call, wherever they have moved since."""
    names = {
        name
        for name, _ in (*live.named_parameters(remove_duplicate=False), *live.named_buffers(remove_duplicate=False))
    }
    readers = [node for node in module.graph.find_nodes(op="get_attr") if node.target in names]
    for node in readers:
        node.target = f"live.{node.target}"
    attributes.drop_unused(module)
    module.add_module("live", live)
    module.recompile()


def allow_autocast(module: GraphModule) -> None:
    """The trace is in float32. Under autocast, casts that changed nothing there matter, and its checks would fail."""
    for node in calls_to(module, *CASTS):
        node.meta[marks.KEEP_CALL] = not marks.is_constant(node.args[0])
    for body in module.modules():
        if isinstance(body, GraphModule):
            for check in calls_to(body, aten._assert_tensor_metadata.default):
                body.graph.erase_node(check)
            body.recompile()


@contextlib.contextmanager
def with_fixed_momentum(model: nn.Module) -> Iterator[set[str]]:
    """Export cannot trace a batch norm's momentum=None, which reads its count of batches. Yields those norms' paths."""
    norms: dict[str, Any] = {
        path: module
        for path, module in model.named_modules(remove_duplicate=False)
        if getattr(module, "momentum", 0) is None and getattr(module, "num_batches_tracked", None) is not None
    }
    try:
        for norm in norms.values():
            norm.momentum = 0.0
        yield set(norms)
    finally:
        for norm in norms.values():
            norm.momentum = None


def _share_of_next_batch(count: Tensor) -> float:
    return 1 / (int(count) + 1)


def restore_momentum(module: GraphModule, paths: set[str]) -> None:
    for norm in calls_to(module, aten.batch_norm.default) if paths else ():
        path, dot, _ = str(arguments(norm)["running_mean"].target).rpartition(".")
        if path in paths:
            with module.graph.inserting_before(norm):
                count = module.graph.create_node("get_attr", f"{path}{dot}num_batches_tracked")
                norm.update_arg(6, module.graph.call_function(_share_of_next_batch, (count,)))


def warn_of_custom_gradients(_: nn.Module, __: object, outputs: object) -> None:
    """A forward hook for the time of tracing. Export records an autograd.Function's forward, and not its backward."""
    seen = {leaf.grad_fn for leaf in pytree.tree_leaves(outputs) if isinstance(leaf, Tensor) and leaf.grad_fn}
    pending = list(seen)
    while pending:
        found = {step for step, _ in pending.pop().next_functions if step and step not in seen}
        seen |= found
        pending += found
    if names := sorted({type(step).__name__ for step in seen if isinstance(step, BackwardCFunction)}):
        warn(
            f"QAT runs a trace of the model, which loses the custom gradients of {', '.join(names)}, and uses those of "
            "the operators in their forward. If they differ, write them with detach(), as in x + (y - x).detach()."
        )
