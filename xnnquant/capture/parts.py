"""The submodules and methods of a model that does not export whole: finding, hearing and capturing them."""

import contextlib
import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.export import ShapesCollection

from xnnquant.annotation.rewrites.regions import inline_regions
from xnnquant.capture.exporting import TRY_PARTS, Captured, Copies, Place, capture, in_mode
from xnnquant.capture.functions import no_hooks, with_forward
from xnnquant.capture.signature import size_up_to
from xnnquant.errors import ConfigError, ModelError, closest
from xnnquant.graph import attributes, origins
from xnnquant.graph.nodes import is_tensor
from xnnquant.graph.torch_private import pytree

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Part:
    name: str
    path: str  # of the module that it is, or is a method of
    method: str | None  # None for the module's own call

    def owner(self, model: nn.Module) -> nn.Module:
        return model.get_submodule(self.path)

    def function(self, model: nn.Module) -> Callable[..., Any]:
        return getattr(self.owner(model), self.method) if self.method else self.owner(model)

    def as_module(self, model: nn.Module) -> nn.Module:
        """For export, which traces only `forward`. A method gets a second face of its module, with the same tensors."""
        if self.method is None:
            return self.owner(model)
        return with_forward(self.owner(model), self.function(model))

    def replace(self, model: nn.Module, function: Callable[..., Any]) -> None:
        """Let the model call `function` for this part. It includes the work of the module's hooks, so those go."""
        owner = self.owner(model)
        vars(owner).update({self.method: function} if self.method else no_hooks(owner) | {"forward": function})


def find_parts(model: object, names: Sequence[str]) -> list[Part]:
    if not isinstance(model, nn.Module):
        raise ModelError(f"Expected an nn.Module, and got a {type(model).__name__}.")
    if not names:
        raise ConfigError("No submodule or method was named. Pass their paths, such as ['encoder', 'decoder.step'].")
    modules = dict(model.named_modules(remove_duplicate=False))
    known = {path: Part(path, path, None) for path in modules if path}
    for path, module in modules.items():
        for method, _ in inspect.getmembers_static(type(module), inspect.isfunction):
            if method == "forward" or not (hasattr(nn.Module, method) or method.startswith("__")):
                known.setdefault(name := f"{path}.{method}".lstrip("."), Part(name, path, method))
    for name in names:
        if name not in known:
            raise ConfigError(
                f"The model has no submodule or method {name!r}. The closest are {closest(str(name), known)}."
            )
    parts = [known[name] for name in names]
    for inner, outer in itertools.permutations(parts, 2):
        if inner == outer or (not inner.method and not outer.method and origins.is_within(inner.path, outer.path)):
            raise ConfigError(f"{inner.name!r} is within {outer.name!r}. Name only one of them.")
    return parts


@contextlib.contextmanager
def listening(
    model: nn.Module, parts: Sequence[Part], listener: Callable[[Part, Arguments], None], after: Callable[[], None]
) -> Iterator[None]:
    """Tell `listener` of each call of a part, before it runs. A call from within another part is that one's work."""
    depth = 0

    def enter(names: list[Part], _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal depth
        depth += 1
        for part in names if depth == 1 else ():
            listener(part, pytree.tree_map_only(Tensor, Tensor.clone, (args, kwargs)))

    def leave(*_: object) -> None:
        nonlocal depth
        depth -= 1
        if not depth:
            after()

    def heard(names: list[Part], method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                enter(names, None, args, kwargs)
                return method(*args, **kwargs)
            finally:
                leave()

        return call

    by_callee = defaultdict(list)  # one module may go by several names
    for part in parts:
        by_callee[part.owner(model), part.method].append(part)
    with contextlib.ExitStack() as stack:
        for (owner, method), names in by_callee.items():
            if method:
                vars(owner)[method] = heard(names, getattr(owner, method))
                stack.callback(vars(owner).pop, method)
            else:
                before = functools.partial(enter, names)
                stack.enter_context(owner.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
                stack.enter_context(owner.register_forward_hook(leave, always_call=True))
        yield


@dataclass(frozen=True)
class Example:
    """What a part is exported with."""

    inputs: Any
    dynamic_shapes: Any

    @staticmethod
    def of(module: nn.Module, calls: Sequence[Arguments], dynamic_shapes: Any) -> "Example":
        if not dynamic_shapes:  # the largest call comes first, since export would fix a size that is 1 in the example
            calls = sorted(calls, key=lambda call: -sum(leaf.numel() for leaf in _tensors(call)))
            dynamic_shapes = _varying_sizes(calls)
        args, kwargs = calls[0]
        named = dict(inspect.signature(module.forward).bind_partial(*args).arguments, **kwargs) if kwargs else args
        return Example(named, dynamic_shapes)


def _tensors(call: Arguments) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, Tensor)]


def _varying_sizes(calls: Sequence[Arguments]) -> ShapesCollection | None:
    shapes, varies = ShapesCollection(), False
    for leaves in zip(*map(pytree.tree_leaves, calls), strict=False):
        if all(isinstance(leaf, Tensor) for leaf in leaves):
            sizes = enumerate(zip(*(leaf.shape for leaf in leaves), strict=False))
            varying = {dim: size_up_to(max(seen)) for dim, seen in sizes if len(set(seen)) > 1}
            shapes[leaves[0]] = varying
            varies |= bool(varying)
    return shapes if varies else None


def capture_parts(
    model: nn.Module, examples: Mapping[Part, Example], changed: Mapping[Part, Collection[str]]
) -> dict[Part, tuple[Captured, Place]]:
    """Each part's graph, named as in the whole model. A tensor that any part writes is state in all that read it.

    `changed` holds the paths of the tensors that a part found changed at one of its calls.
    """
    captured: dict[Part, Captured] = {}
    copies: Copies = {}
    for part, example in examples.items():
        try:
            with in_mode(module := part.as_module(model), training=False):
                captured[part] = capture(module, example.inputs, example.dynamic_shapes, copies)
        except ModelError as error:
            advice = "Name the submodules or methods within it that do export, and keep the rest in your app."
            raise ModelError(f"In {part.name!r}: {str(error).replace(TRY_PARTS, advice)}") from error
    names: dict[int, str] = {}
    for part, each in captured.items():
        inline_regions(each.graph)  # a write may be within `no_grad`
        for path in sorted(attributes.written_paths(each.graph)):
            names.setdefault(id(attributes.fetch(part.owner(model), path)), f"{part.path}.{path}".lstrip("."))
    placed = {}
    for part, each in captured.items():
        owner, state = part.owner(model), {}
        for node in filter(is_tensor, each.graph.graph.find_nodes(op="get_attr")):
            if node.users and attributes.exists(owner, path := str(node.target)):
                if name := names.get(id(attributes.fetch(owner, path))):
                    state[path] = name
                elif path in changed[part]:
                    raise ModelError(
                        f"{part.name!r} reads {path!r}, which the model changes outside all the named parts, so the "
                        "program would keep its first value. Name the method that writes it too, or pass it in."
                    )
        place = Place(part.path, state)
        placed[part] = place.apply(each), place
    return placed


def changed_tensors(before: nn.Module, after: nn.Module, known: Collection[str] = ()) -> Iterator[str]:
    """The buffers and plain tensors that differ between two copies of a module, but for those `known` to."""
    for prefix, module in before.named_modules(remove_duplicate=False):
        for name, old in (*module.named_buffers(recurse=False, remove_duplicate=False), *vars(module).items()):
            if isinstance(old, Tensor) and (path := f"{prefix}.{name}".lstrip(".")) not in known:
                new = attributes.fetch(after, path) if attributes.exists(after, path) else None
                if not isinstance(new, Tensor) or not _is_same(old, new):
                    yield path


def _is_same(old: Tensor, new: Tensor) -> bool:
    is_alike = (new.shape, new.dtype) == (old.shape, old.dtype)
    return is_alike and (old.equal(new) or old.allclose(new, equal_nan=True))
