"""The graphs that a `QATModel` runs: one trace for each mode, device and family of shapes, made on first use."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection
from torch.fx import GraphModule

from xnnquant.errors import ModelError
from xnnquant.flow.capture import add_prefix, export_graph, is_exported
from xnnquant.flow.signature import Signature, TensorInput
from xnnquant.graph import attributes
from xnnquant.graph.torch_private import GUARDS, pytree
from xnnquant.graph.tracing import any_batch_size
from xnnquant.quantizer import XNNPACKQuantizer, select
from xnnquant.rewrites import rewrite
from xnnquant.training import modes
from xnnquant.training.twins import Anchors, read_from

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


@dataclass(frozen=True)
class Trace:
    graph: GraphModule
    signature: Signature
    sizes: list[Any]  # of the inputs that it was traced with
    guards: Any  # export's check of a call's sizes, for a trace that has variable ones

    def accepts(self, flat: list[Any], sizes: list[Any]) -> bool:
        if sizes == self.sizes or self.guards is None:
            return sizes == self.sizes
        try:
            self.guards(*flat)
        except AssertionError:
            return False
        return True

    def __call__(self, args: Args, kwargs: Kwargs) -> Any:
        flat = self.signature.flatten(args, kwargs)
        for leaf, wanted in zip(flat, self.signature.inputs, strict=True) if not self.sizes else ():
            if isinstance(wanted, TensorInput) and not wanted.admits(leaf):
                raise ModelError(
                    f"The input {wanted.name!r} is {leaf.dtype} {list(leaf.shape)}, and the program was exported for "
                    f"{wanted}. Give prepare_qat the nn.Module, which trains at any size."
                )
        args, kwargs = self.signature.unflatten(flat)
        return self.graph(*args, **kwargs)


class Traces:
    def __init__(self) -> None:
        self._known: dict[object, list[Trace]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Traces, ()  # traces are bound to one model's tensors, so a copy makes its own

    def find(
        self,
        model: nn.Module,
        mode: tuple[bool, bool],
        args: Args,
        kwargs: Kwargs,
        quantizer: XNNPACKQuantizer,
        anchors: Anchors,
        prefix: str,
    ) -> Trace:
        """`mode` is whether the model is training, and whether the batch norms of an exported one are frozen."""
        flat, structure = pytree.tree_flatten((args, kwargs))
        kinds = [(leaf.dtype, leaf.device, leaf.dim()) if isinstance(leaf, Tensor) else repr(leaf) for leaf in flat]
        sizes = [] if is_exported(model) else [getattr(leaf, "shape", None) for leaf in flat]
        key = mode, tuple(module.training for module in model.modules()), str(structure), tuple(kinds)
        known = self._known.setdefault(key, [])
        if found := next((trace for trace in known if trace.accepts(flat, sizes)), None):
            return found
        devices = {"cpu", attributes.device_of(model).type}
        with contextlib.ExitStack() as stack:
            for context in (torch.inference_mode(False), torch.enable_grad()):
                stack.enter_context(context)
            for device in devices:
                stack.enter_context(torch.autocast(device, enabled=False))
            graph, guards = _export(model, args, kwargs, [trace.sizes for trace in known])
            signature = Signature.of(graph)
            add_prefix(graph, prefix)
            select(quantizer, graph, trainable=True)
            if not mode[0] and is_exported(model):
                modes.switch_to_eval(graph)
            elif mode[1]:
                modes.freeze_norms(graph)
            rewrite(graph, trainable=True)
            anchors.insert_into(graph)
            read_from(graph, model)
        known.append(Trace(graph, signature, sizes, guards))
        return known[-1]


@any_batch_size()
def _export(model: nn.Module, args: Args, kwargs: Kwargs, earlier: list[list[Any]]) -> tuple[GraphModule, Any]:
    """A size that has changed once will change again, so it is traced as a variable if the model allows."""
    args, kwargs = pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), (args, kwargs))
    if earlier:
        shapes = ShapesCollection()
        for leaf, *before in zip(pytree.tree_leaves((args, kwargs)), *earlier, strict=True):
            if isinstance(leaf, Tensor):
                changed = [dim for dim, size in enumerate(leaf.shape) if any(old[dim] != size for old in before)]
                shapes[leaf] = dict.fromkeys(changed, Dim.AUTO)
        with contextlib.suppress(Exception):  # a trace for these sizes alone follows, and reports any error
            exported = torch.export.export(model, args, kwargs, dynamic_shapes=shapes).module()
            return export_graph(exported, args, kwargs, None), getattr(exported, GUARDS, None)
    return export_graph(model, args, kwargs, None), None
