"""From what the user passes as a model to a private, exported copy of it."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torchao.quantization.pt2e import FakeQuantizeBase, ObserverBase

from xnnquant.annotation.modes import training_nodes
from xnnquant.capture import recurrent_layers, widening
from xnnquant.capture.closures import rebind_functions
from xnnquant.capture.fingerprint import Fingerprint, fingerprint_of
from xnnquant.capture.samples import additive_masks
from xnnquant.capture.signature import Flat, Signature, is_variable, split_call
from xnnquant.capture.suppression import batched_nms_as_one_operator
from xnnquant.errors import ModelError, summary
from xnnquant.graph import attributes, marks, origins
from xnnquant.graph.layouts import is_channels_last
from xnnquant.graph.module_paths import note_shared_modules
from xnnquant.graph.nodes import is_tensor, value
from xnnquant.graph.quantized import is_quantization
from xnnquant.graph.torch_private import GUARDS, call_structure, pytree
from xnnquant.graph.tracing import any_batch_size
from xnnquant.runtime.dtypes import require_usable_inputs
from xnnquant.runtime.suppression import correct_counts

Model = nn.Module | ExportedProgram
FORWARD = "forward"  # the method of a program that has only one
TRY_PARTS = "If only some of its parts can be exported, use quantize_submodules."
Copies = dict[object, tuple[Tensor, Tensor]]  # each of the caller's tensors, and the one copy that all methods read


@dataclass(frozen=True)
class Captured:
    """One method's private graph, and how it is called."""

    graph: GraphModule
    signature: Signature
    example: Flat
    masks: set[int]  # the positions of the inputs that are additive masks
    fingerprint: Fingerprint
    from_one: frozenset[str] = frozenset()  # the symbols of the sizes that the user lets start at 1

    def copy(self) -> "Captured":
        return dataclasses.replace(self, graph=attributes.copy_graph(self.graph))


@dataclass(frozen=True)
class Place:
    """Where a part is in the whole model."""

    prefix: str
    state: Mapping[str, str]  # for each of its buffers that any part writes, its path here and in the whole model

    def apply(self, captured: Captured) -> Captured:
        """Give the graph's layers their names in the whole model, and its state the same path as in all methods."""
        graph, paths = captured.graph, {path: _shared_path(name) for path, name in self.state.items()}
        add_prefix(graph, self.prefix)
        for node in graph.graph.find_nodes(op="get_attr"):
            if node.target in paths:
                attributes.store(graph, paths[node.target], attributes.fetch(graph, node.target).detach().clone())
                node.target = paths[node.target]
        graph.meta[attributes.SHARED_STATE] = frozenset(paths.values())
        attributes.drop_unused(graph)
        graph.recompile()
        return captured

    def state_in(self, owner: nn.Module) -> dict[str, Tensor]:
        """The part's module's own buffers, by their paths in the graph."""
        return {_shared_path(name): attributes.fetch(owner, path) for path, name in self.state.items()}


def _shared_path(name: str) -> str:
    return f"shared_state.{name}"


def add_prefix(graph: GraphModule, prefix: str) -> None:
    """Name a part's layers by their paths in the whole model, which is how selectors know them."""
    for node in graph.graph.nodes if prefix else ():
        if stack := node.meta.get("nn_module_stack"):
            paths = origins.exported_stack(node)
            node.meta["nn_module_stack"] = {
                key: (f"{prefix}.{path}".rstrip("."), kind) for key, (path, kind) in zip(stack, paths, strict=False)
            }
        if node.op == "get_attr" and is_tensor(node) and (path := origins.parameter_path(node)):
            node.meta[marks.PARAMETER] = f"{prefix}.{path}"


def is_exported(model: object) -> bool:
    return isinstance(model, ExportedProgram) or (isinstance(model, GraphModule) and bool(call_structure(model.graph)))


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module | ExportedProgram):
        raise ModelError(f"Expected an nn.Module or an ExportedProgram, and got a {type(model).__name__}.")
    modules = list(model.modules()) if isinstance(model, nn.Module) else [model.graph_module]
    graphs = [module.graph for module in modules if isinstance(module, GraphModule)]
    if is_exported(model) and any(map(widening.is_torchaos, model.parameters())):
        raise ModelError("The graph is already quantized by torchao's quantize_. Pass the nn.Module, not its export.")
    if any(
        isinstance(module, ObserverBase | FakeQuantizeBase) or ".quantized" in type(module).__module__
        for module in modules
    ) or any(is_quantization(node.target) for graph in graphs for node in graph.nodes):
        raise ModelError("The model is already quantized, or prepared for it. Pass the original float model.")


def plain_tensors(model: nn.Module) -> list[Tensor]:
    """The attributes that are neither parameters nor buffers, also within a list or a dict."""
    tables = ("_parameters", "_buffers")
    items = [item for module in model.modules() for name, item in vars(module).items() if name not in tables]
    return [leaf for leaf in pytree.tree_leaves(items) if isinstance(leaf, Tensor)]


def copy_model(model: Any, replacements: dict[int, Any] | None = None) -> Any:
    """A deep copy in float32, also of a model that keeps a computed weight, as `torch.nn.utils.weight_norm` does."""
    computed = {id(tensor): tensor.detach().clone() for tensor in plain_tensors(model) if not tensor.is_leaf}
    stand_ins = {} if is_exported(model) else widening.float32_stand_ins(model, replacements or ())
    try:
        copied = copy.deepcopy(model, copies := computed | stand_ins | (replacements or {}))
    except Exception as error:
        raise ModelError(
            f"The model cannot be copied, and yours must stay unchanged. Remove what copy.deepcopy refuses. "
            f"{summary(error)}"
        ) from error
    rebind_functions(copies)
    if stand_ins:
        widening.remember_precisions(model, copied)
    return copied


def plain_layout(tensor: Tensor) -> Tensor:
    """A private copy, as export needs of inputs that repeat, in one of the two layouts that the runtime takes."""
    layout = torch.channels_last if is_channels_last(tensor) else torch.contiguous_format
    return tensor.detach().clone(memory_format=layout)


@any_batch_size()
@batched_nms_as_one_operator()
def export_graph(model: Model, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> GraphModule:
    """An editable graph, without export's input guards: `Signature` checks inputs, with clearer messages."""
    dtypes = widening.other_dtypes(model) if is_exported(model) else ()
    given = model
    if not is_exported(model):
        try:
            model = recurrent_layers.export(model, args, kwargs, dynamic_shapes)  # type: ignore[arg-type]
        except Exception as error:
            raise ModelError(
                f"torch.export could not trace the model on the example inputs. {summary(error)}\n{TRY_PARTS}"
            ) from error
    try:
        graph = attributes.copy_graph(model.module() if isinstance(model, ExportedProgram) else model)  # type: ignore[arg-type]
    except SyntaxError as error:
        raise ModelError(
            f"torch.export cannot run a module whose name is a Python keyword. Rename it: {(error.text or '').strip()}"
        ) from error
    for node in [node for node in graph.graph.nodes if node.target == GUARDS]:
        graph.graph.erase_node(node)
        delattr(graph, GUARDS)
    if isinstance(given, nn.Module) and not is_exported(given):
        note_shared_modules(graph, given)
    correct_counts(graph)
    graph.recompile()
    if dtypes:
        widening.compute_in_float32(graph, dtypes)
    return graph


def _export_in_float32(model: Model, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> GraphModule:
    if is_exported(model) or not isinstance(model, nn.Module):
        return export_graph(model, args, kwargs, dynamic_shapes)
    dtypes, traced = widening.original_dtypes(model), model
    if widening.needs_plain_copy(model):
        traced = copy_model(model, {id(each): each for each in model.parameters() if widening.is_plain(each)})
    try:
        args, kwargs = widening.as_dtype((args, kwargs), dtypes)
        graph = export_graph(traced, args, kwargs, dynamic_shapes)
    except ModelError:
        if len(own := widening.other_dtypes(model)) != 1:
            raise
        # A forward that casts to its dtype by name runs only with weights of that dtype.
        args, kwargs = widening.as_dtype((args, kwargs), [torch.float32], *own)
        graph = export_graph(model, args, kwargs, dynamic_shapes)
    if dtypes:
        widening.compute_in_float32(graph, dtypes)
    marks.mark_constants(graph)
    widening.mark_quantized_layers(graph, traced)
    return graph


def require_eval_mode(model: nn.Module) -> None:
    # A parametrization that is added after eval(), as torchao adds them, starts in training mode.
    modules = [(name, module) for name, module in model.named_modules() if "parametrizations" not in name.split(".")]
    if training := [name or type(model).__name__ for name, module in modules if module.training]:
        raise ModelError(
            f"The model is in training mode (at {training[0]!r}), so dropout and batch norm would act as in "
            "training. Call model.eval() first, or use prepare_qat to train it."
        )


@contextlib.contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    before = {module: module.training for module in model.modules()}
    try:
        if not is_exported(model):  # an exported module refuses to switch
            model.train(training)
        yield
    finally:
        for module, was_training in before.items():
            module.training = was_training


def by_position(dynamic_shapes: Any, model: Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A ShapesCollection knows tensors by identity, which a copy of the inputs would lose."""
    is_collection = isinstance(dynamic_shapes, torch.export.ShapesCollection) and isinstance(model, nn.Module)
    return dynamic_shapes.dynamic_shapes(model, args, kwargs) if is_collection else dynamic_shapes


def capture(
    model: Model,
    example_inputs: Any,
    dynamic_shapes: Any = None,
    copies: Copies | None = None,
    *,
    is_private: bool = False,
) -> Captured:
    """Export a model that is in eval mode. Nobody changes the weights of a private one, so they need no copy."""
    check_model(model)
    if isinstance(model, nn.Module) and not is_exported(model):
        require_eval_mode(model)
    captured = capture_as_is(model, *example_call(model, example_inputs), dynamic_shapes)
    require_usable_inputs(captured.graph)
    if not is_private:
        own_tensors(captured.graph, {} if copies is None else copies)
    if training_nodes(captured.graph):
        raise ModelError(
            "The graph has dropout or batch norm in training mode. Call model.eval() before exporting it, "
            "or use prepare_qat to train it."
        )
    return captured


def own_tensors(graph: GraphModule, copies: Copies) -> None:
    """Let the graph read copies of the model's tensors, so that a result stays as it is when the model trains on."""
    for path in {str(node.target) for node in graph.graph.find_nodes(op="get_attr")} - attributes.state_paths(graph):
        if isinstance(tensor := attributes.fetch(graph, path), Tensor):
            key = tensor.data_ptr(), tensor.shape, tensor.dtype
            if key not in copies:
                copies[key] = (
                    tensor,
                    copy.deepcopy(tensor) if isinstance(tensor, nn.Parameter) else tensor.detach().clone(),
                )
            attributes.store(graph, path, copies[key][1])


def example_call(model: Model, example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A program's own `example_inputs` are a pair of args and kwargs already."""
    is_its_own = isinstance(model, ExportedProgram) and model.example_inputs and example_inputs is model.example_inputs
    return example_inputs if is_its_own else split_call(example_inputs)


def capture_as_is(model: Model, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> Captured:
    if kwargs and not is_exported(model):  # in forward's order, so that the program's inputs are in it too
        order = {name: index for index, name in enumerate(inspect.signature(model.forward).parameters)}  # type: ignore[union-attr]
        kwargs = dict(sorted(kwargs.items(), key=lambda item: order.get(item[0], len(order))))
    dynamic_shapes = by_position(dynamic_shapes, model, args, kwargs)
    args, kwargs = pytree.tree_map_only(Tensor, plain_layout, (args, kwargs))
    graph = _export_in_float32(model, args, kwargs, dynamic_shapes)
    if any(is_tensor(node) and value(node).device.type != "cpu" for node in graph.graph.nodes):
        raise ModelError("The model or its example inputs are not on the CPU. Move them there with .cpu().")
    signature = Signature.of(graph, widening.original_dtypes(model))
    if is_exported(model) and dynamic_shapes and not any(map(is_variable, signature.inputs)):
        raise ModelError(
            "An exported program keeps the shapes it was exported with. Give dynamic_shapes to torch.export."
        )
    for node in graph.graph.find_nodes(op="get_attr"):
        if is_tensor(node) and not (tensor := attributes.fetch(graph, node.target)).is_contiguous():
            attributes.store(graph, node.target, tensor.detach().contiguous())  # the serializer assumes it
    marks.mark_constants(graph)
    example = signature.check(signature.flatten(args, kwargs))
    from_one = _sizes_from_one(signature, model, dynamic_shapes)
    return Captured(graph, signature, example, additive_masks(graph), fingerprint_of(graph), from_one)


def _sizes_from_one(signature: Signature, model: Model, dynamic_shapes: Any) -> frozenset[str]:
    """The graph records a least size of 2 whether or not the user asked for it, so this looks at what they gave."""
    sizes = [size for size in signature.variables() if size.low <= 2 and (size.factor, size.offset) == (1, 0)]
    if is_exported(model):
        ranges = dict(getattr(model, "range_constraints", ()))
        symbols = {str(symbol) for symbol, bounds in ranges.items() if bounds.lower < 2}
        return frozenset(size.symbol for size in sizes if size.symbol in symbols)
    ends = [dim.max for dim in pytree.tree_leaves(dynamic_shapes) if getattr(dim, "min", None) == 2]
    has_open_end = not all(isinstance(end, int) for end in ends)
    return frozenset(size.symbol for size in sizes if size.high not in ends and (size.high or not has_open_end))
