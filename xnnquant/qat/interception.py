"""While a prepared model runs, a `TorchFunctionMode` hands each of its calls that has a counterpart to its `Site`."""

import contextlib
import functools
import inspect
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xnnquant.errors import ModelError, warn
from xnnquant.graph import attributes
from xnnquant.qat.calls import Call, results_of, users_lines
from xnnquant.qat.matching import (
    NO_LAYER,
    UNKNOWN_LAYER,
    Clues,
    Counterpart,
    Origin,
    Setting,
    best_match,
    origin_of,
    set_origin,
)
from xnnquant.qat.simulation import Simulation
from xnnquant.qat.sites import LastShared, Notes, Run, Site, names_of
from xnnquant.qat.torch_private import in_backward, running_checkpoints

_LAYERS = {
    "linear",
    "embedding",
    "lstm",
    "gru",
    *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in "12"),
}
_QUERIES = {"dim", "size", "numel", "is_contiguous"}


@dataclass(eq=False)
class Session:
    """A simulation, with the model and the fake quantizers that it is running on."""

    simulation: Simulation
    model: nn.Module
    fake_quants: Mapping[str, Any]
    uses: Counter[int] = field(default_factory=Counter)  # of each counterpart, since the model's `forward` began
    rounded_weights: set[str] = field(default_factory=set)
    read_weights: set[str] = field(default_factory=set)  # the quantized ones, since the model's `forward` began
    weights_with_gradients: set[str] = field(default_factory=set)
    warned_of: set[str] = field(default_factory=set)
    has_trained: bool = False

    def __post_init__(self) -> None:
        paths = [path for path in self.simulation.weights if attributes.exists(self.model, path)]
        self._weights = {path: attributes.fetch(self.model, path) for path in paths}  # which keeps their ids unique
        self.paths = {id(weight): path for path, weight in self._weights.items()}
        for path, weight in self._weights.items():
            if isinstance(weight, nn.Parameter) and weight.requires_grad:
                weight.register_post_accumulate_grad_hook(functools.partial(_note_gradient, weakref.ref(self), path))

    def begin_call(self) -> None:
        self.uses.clear()
        self.read_weights.clear()
        if self.model.training and not self.has_trained:  # what eval mode has rounded says nothing of training
            self.has_trained = True
            self.rounded_weights.clear()
            self.weights_with_gradients.clear()

    def float_fault(self, paths: Iterable[str]) -> str | None:
        for path in sorted(paths):
            if self.rounded_weights.isdisjoint(self.simulation.weights[path]):
                return (
                    f"{path!r} is training in float, and would be deployed quantized. It is not used as the model's "
                    "forward uses it in eval mode. Call its module, in place of reading its weight. Or keep that layer "
                    "in float with set_module_name(name, None)."
                )
        return None

    def require_rounded(self, paths: Iterable[str]) -> None:
        if message := self.float_fault(paths):
            raise ModelError(message)

    def new_run(self, **options: Any) -> Run:
        # A forward within the backward pass repeats one that has been observed.
        return Run(self.model, self.fake_quants, self.rounded_weights, not in_backward(), **options)

    def warn_once(self, module: str, message: str) -> None:
        if module not in self.warned_of:
            self.warned_of.add(module)
            warn(message)


def _note_gradient(find_session: "weakref.ref[Session]", path: str, _: Tensor) -> None:
    """No interception sees a loop that reads a weight itself. That may be only a penalty, so `convert` decides."""
    if session := find_session():
        session.weights_with_gradients.add(path)
        if message := session.float_fault([path]):
            session.warn_once(path.rpartition(".")[0], f"{message} Otherwise convert will refuse it.")


class Scope(NamedTuple):
    """One running call of a module."""

    session: Session
    path: str
    setting: Setting


class _Entry(NamedTuple):
    session: Session
    site: Site | None
    notes: list[Any]


class _Recomputation:
    """Stands in for the function that a checkpoint runs again, so that each call in it does as it did at first."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.entries: dict[object, list[_Entry]] = defaultdict(list)  # by function and caller
        self.functions: set[str] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _thread.fresh(), _Replay(self):
            _thread.is_replaying = True
            return self.function(*args, **kwargs)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scopes: list[Scope] = []
        self.is_replaying = False

    @contextlib.contextmanager
    def fresh(self) -> Iterator[None]:
        before = self.scopes, self.is_replaying
        self.scopes, self.is_replaying = [], False
        try:
            yield
        finally:
            self.scopes, self.is_replaying = before


_thread = _Thread()
outside_all_models = _thread.fresh


def running_scopes() -> list[Scope]:
    return _thread.scopes


def is_replaying() -> bool:
    return _thread.is_replaying


@contextlib.contextmanager
def intercepting(scope: Scope) -> Iterator[None]:
    scopes = _thread.scopes
    with contextlib.nullcontext() if scopes else _Matching():
        scopes.append(scope)
        try:
            yield
        finally:
            scopes.pop()


class _Interceptor(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.shared = LastShared()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call = Call(func, tuple(args), kwargs or {})
        if call.has_steps:
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        return self.intercept(call, inspect.currentframe().f_back)  # type: ignore[union-attr]

    def intercept(self, call: Call, caller: Any) -> Any:
        raise NotImplementedError

    def perform(self, call: Call, caller: FrameType, session: Session, site: Site | None, notes: Notes) -> Any:
        """Also tells each checkpoint around the call what to do with it next time."""
        region = None
        for holder, attribute in running_checkpoints(caller):
            if not isinstance(again := getattr(holder, attribute), _Recomputation):
                setattr(holder, attribute, again := _Recomputation(again))
            again.entries[_key(call, caller)].append(_Entry(session, site, notes.values))
            again.functions.add(call.name)
            region = region or again
        if site is None:
            return call()
        return site(call, session.new_run(notes=notes, shared=self.shared, region=(region, torch.is_grad_enabled())))


def _key(call: Call, caller: FrameType) -> object:
    return call.name, caller.f_code.co_filename, caller.f_lineno


class _Replay(_Interceptor):
    def __init__(self, recomputation: _Recomputation) -> None:
        super().__init__()
        self.functions = recomputation.functions
        self.entries = {key: iter(entries) for key, entries in recomputation.entries.items()}

    def intercept(self, call: Call, caller: FrameType) -> Any:
        if call.name not in self.functions or not (entry := next(self.entries.get(_key(call, caller), iter(())), None)):
            return call()
        return self.perform(call, caller, entry.session, entry.site, Notes(entry.notes))


class _Matching(_Interceptor):
    def intercept(self, call: Call, caller: FrameType) -> Any:
        if not _thread.scopes or call.name in _QUERIES or not (operands := call.operands()):
            return call()
        origins = list(map(origin_of, operands))
        scope, name, layers = _thread.scopes[-1], call.name, tuple(origin.layer for origin in origins)
        simulation, site, layer = scope.session.simulation, None, max(layers, default=NO_LAYER)
        if counterpart := self.recognize(call, caller, scope, operands, layers):
            site = simulation.sites.get(counterpart.position)
            layer = counterpart.position if counterpart.is_layer else layer
        elif name in _LAYERS:
            layer = UNKNOWN_LAYER
            _warn_of_a_direct_call(scope)
        result = self.perform(call, caller, scope.session, site, Notes()) if name in simulation.functions else call()
        for tensor in results_of(result):
            set_origin(tensor, Origin(layer, _rounded_by(origins, site)))
            if not call.name.startswith("new_") and not call.name.endswith("_like"):
                read = operands[:1] if call.name in ("to", "type_as") else operands  # the others give only a dtype
                scope.session.read_weights.update(filter(None, map(scope.session.paths.get, map(id, read))))
        return result

    def recognize(
        self, call: Call, caller: FrameType, scope: Scope, operands: list[Tensor], layers: tuple[int, ...]
    ) -> Counterpart | None:
        simulation = scope.session.simulation
        if not (candidates := simulation.places.get((scope.path, call.name))):
            return None
        fitting = [
            each for each in candidates if not (site := simulation.sites.get(each.position)) or site.fits(operands)
        ]
        return best_match(
            fitting, Clues(users_lines(caller), layers, call.numbers()), scope.setting, scope.session.uses
        )


def _rounded_by(origins: Sequence[Origin], site: Site | None) -> frozenset[str]:
    if site and (site.results or site.weight):
        return names_of(site.results)
    own = map(names_of, site.operands.values()) if site else ()
    return frozenset[str]().union(*(origin.rounded_by for origin in origins), *own)


def _warn_of_a_direct_call(scope: Scope) -> None:
    if scope.setting.is_direct and torch.is_grad_enabled():
        scope.session.warn_once(
            scope.path,
            f"This call of {scope.path or type(scope.session.model).__name__!r} runs in float, because the model's "
            "forward makes no such call in eval mode, and so it is no part of the program. If it should be, call it "
            "from forward.",
        )
