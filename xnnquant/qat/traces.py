"""The graphs that a `QATModel` runs: one trace for each mode, device and family of shapes, made on first use."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection
from torch.fx import GraphModule

from xnnquant.capture.exporting import add_prefix, export_graph, is_exported
from xnnquant.capture.signature import Signature, TensorInput
from xnnquant.errors import ModelError, warn
from xnnquant.graph import attributes, marks
from xnnquant.graph.torch_private import GUARDS, pytree
from xnnquant.graph.tracing import any_batch_size
from xnnquant.qat import eager
from xnnquant.qat.matching import Template
from xnnquant.qat.portable_placement import PortablePlacement
from xnnquant.rewrites import rewrite
from xnnquant.rewrites.regions import inline_regions
from xnnquant.training import modes

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_MOST_SETTINGS = 16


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


@dataclass
class Traces:
    template: Template
    placement: PortablePlacement
    prefix: str
    known: dict[object, list[Trace]] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Traces, (self.template, self.placement, self.prefix)  # a trace is bound to one model's tensors

    def find(self, model: nn.Module, args: Args, kwargs: Kwargs, *, training: bool, frozen_norms: bool) -> Trace:
        """The last two arguments are for an exported model, which has no modules to hold them."""
        flat, structure = pytree.tree_flatten((args, kwargs))
        kinds = [(leaf.dtype, leaf.device, leaf.dim()) if isinstance(leaf, Tensor) else repr(leaf) for leaf in flat]
        sizes = [] if is_exported(model) else [getattr(leaf, "shape", None) for leaf in flat]
        devices = {"cpu", attributes.device_of(model).type}
        has_autocast = any(map(torch.is_autocast_enabled, devices))
        key = training, frozen_norms, has_autocast, _settings(model), str(structure), tuple(kinds)
        known = self.known[key] = self.known.pop(key, [])
        if found := next((trace for trace in known if trace.accepts(flat, sizes)), None):
            return found
        if len(self.known) > _MOST_SETTINGS:
            del self.known[next(iter(self.known))]
            warn("QAT traces the model again and again, which is slow. Keep a number that changes often in a buffer.")
        with contextlib.ExitStack() as stack:
            for context in (torch.inference_mode(False), torch.enable_grad()):
                stack.enter_context(context)
            for device in devices:
                stack.enter_context(torch.autocast(device, enabled=False))
            averaging_norms = stack.enter_context(eager.with_fixed_momentum(model))
            with model.register_forward_hook(eager.warn_of_custom_gradients) if training else contextlib.nullcontext():
                graph, guards = _export(model, args, kwargs, [trace.sizes for trace in known])
            signature = Signature.of(graph)
            add_prefix(graph, self.prefix)
            inline_regions(graph, trainable=True)
            marks.mark_constants(graph)
            self.template.recognize(graph)
            if has_autocast:
                eager.allow_autocast(graph)
            if is_exported(model) and not training:
                modes.switch_to_eval(graph)
            elif is_exported(model) and frozen_norms:
                modes.freeze_norms(graph)
            rewrite(graph, trainable=True)
            self.placement.insert_into(graph)
            eager.restore_momentum(graph, averaging_norms)
            eager.read_from(graph, model)
        known.append(Trace(graph, signature, sizes, guards))
        return known[-1]


def _settings(model: nn.Module) -> tuple[Any, ...]:
    """What a trace bakes in and a loop may change: modes, and rates such as a dropout's. Integers may be counters."""
    return tuple(
        (id(module), *(item for item in vars(module).items() if isinstance(item[1], bool | float | str | None)))
        for module in model.modules()
    )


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
