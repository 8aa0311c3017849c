"""`quantize_submodules`, for models that do not export whole."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection

from xnnquant.errors import CalibrationError, ConfigError, ModelError, closest, summary
from xnnquant.files import PathLike, write_atomically
from xnnquant.flow import calibration as data
from xnnquant.flow.capture import Captured, capture, copy_model, require_eval_mode
from xnnquant.flow.finishing import checked_options
from xnnquant.flow.lowering import build_program
from xnnquant.flow.post_training import PreparedModel
from xnnquant.flow.qat import QATModel
from xnnquant.flow.result import QuantizedModel
from xnnquant.flow.signature import split_call
from xnnquant.flow.stand_in import StandIn
from xnnquant.graph import origins
from xnnquant.graph.torch_private import pytree
from xnnquant.quantizer import XNNPACKQuantizer, review_selectors, select
from xnnquant.recovery.options import Recovery

Call = tuple[tuple[Any, ...], dict[str, Any]]


class QuantizedParts:
    """What `quantize_submodules` returns.

    Attributes:
        model: A copy of the model with the quantized parts in place, to evaluate or, with `qat=True`, to train.
    """

    def __init__(self, model: nn.Module, parts: Mapping[str, QuantizedModel | QATModel]) -> None:
        self.model, self._parts = model, parts

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    @property
    def parts(self) -> dict[str, QuantizedModel]:
        """Each part by its name. Parts that train are converted as they are now."""
        return {name: part._convert() if isinstance(part, QATModel) else part for name, part in self._parts.items()}

    def to_pte(self, **options: Any) -> bytes:
        """One program, with a method named after each part. The options are those of `QuantizedModel.to_pte`."""
        return build_program({name: part._method for name, part in self.parts.items()}, **options).program

    def save(self, path: PathLike, **options: Any) -> None:
        write_atomically(path, self.to_pte(**options))


class _ConvertedPart(StandIn):
    def __init__(self, result: QuantizedModel, original: nn.Module) -> None:
        super().__init__(original)
        self.graph, self._signature = result.module, result._method.signature

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._signature.call(self.graph, self._signature.check(self._signature.flatten(args, kwargs)))


def quantize_submodules(
    model: nn.Module,
    names: Sequence[str],
    calibration: Iterable[Any],
    *,
    quantizer: XNNPACKQuantizer | None = None,
    dynamic_shapes: Mapping[str, Any] | None = None,
    recovery: Recovery | None = None,
    qat: bool = False,
) -> QuantizedParts:
    """Quantize the named submodules, on the inputs that they get in ordinary calls of the whole model.

    Args:
        names: The parts, each of which must export.
        calibration: Samples for the whole model.
        quantizer: Its names are paths in the whole model.
        dynamic_shapes: By part. Otherwise a size is variable, up to the largest seen, if it varies in the first calls.
        qat: Put calibrated, trainable parts in place, as from `prepare_qat`.
    """
    quantizer, recovery = checked_options(quantizer, recovery)
    names = _checked_names(model, [names] if isinstance(names, str) else list(names))
    require_eval_mode(model)
    whole, stream = copy_model(model), iter(data.as_iterable(calibration))
    first = list(itertools.islice(stream, data.MOST_KEPT_SAMPLES))
    calls = _first_calls(whole, names, first)
    shapes = {name: (dynamic_shapes or {}).get(name) or _varying_sizes(calls[name]) for name in names}
    captured = {name: _capture_part(whole, name, calls[name][0], shapes[name]) for name in names}
    review_selectors([select(quantizer, part.graph, trainable=False) for part in captured.values()], must_match=True)
    prepared: dict[str, Any] = {}
    for name, part in captured.items():
        if qat:
            example = _as_sample(whole.get_submodule(name), calls[name][0])
            prepared[name] = QATModel(whole.get_submodule(name), example, quantizer, recovery, shapes[name], name)
        else:
            kept = [part.signature.check(part.signature.flatten(*call), CalibrationError) for call in calls[name]]
            prepared[name] = PreparedModel(part, quantizer, recovery, kept)
    with _listening(whole, names, lambda name, call: prepared[name](*call[0], **call[1])):
        _run(whole, data.with_progress(itertools.chain(first, stream), "Calibrating", calibration))
    parts = prepared if qat else {name: part._convert() for name, part in prepared.items()}
    for name, part in parts.items():
        whole.set_submodule(name, part if qat else _ConvertedPart(part, whole.get_submodule(name)))
    return QuantizedParts(whole, parts)


def _checked_names(model: nn.Module, names: list[str]) -> list[str]:
    if not isinstance(model, nn.Module):
        raise ModelError(f"Expected an nn.Module, and got a {type(model).__name__}.")
    known = {name for name, _ in model.named_modules(remove_duplicate=False) if name}
    if not names:
        raise ConfigError("No submodule was named. Pass their paths, such as ['encoder', 'decoder'].")
    for name in names:
        if name not in known:
            raise ConfigError(f"The model has no submodule {name!r}. The closest are {closest(str(name), known)}.")
    for inner, outer in itertools.permutations(names, 2):
        if origins.is_within(inner, outer):
            raise ConfigError(f"{inner!r} is within {outer!r}. Name only one of them.")
    return names


@contextlib.contextmanager
def _listening(model: nn.Module, names: list[str], listener: Callable[[str, Call], object]) -> Iterator[None]:
    def hook(name: str) -> Callable[..., None]:
        def tell(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            listener(name, pytree.tree_map_only(Tensor, Tensor.clone, (args, kwargs)))

        return tell

    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(model.get_submodule(name).register_forward_pre_hook(hook(name), with_kwargs=True))
        yield


def _run(model: nn.Module, samples: Iterable[Any]) -> None:
    signature = inspect.signature(model.forward)
    for index, sample in enumerate(samples):
        args, kwargs = split_call(sample)
        if len(args) == len(signature.parameters) + 1 and "*" not in str(signature):
            args = args[:-1]  # a DataLoader's labels
        try:
            with torch.no_grad():
                model(*args, **kwargs)
        except (RuntimeError, TypeError, IndexError) as error:
            raise CalibrationError(f"The model fails on calibration sample {index}. {summary(error)}") from error


def _first_calls(model: nn.Module, names: list[str], samples: list[Any]) -> dict[str, list[Call]]:
    if not samples:
        raise CalibrationError(data.EMPTY)
    calls: dict[str, list[Call]] = {name: [] for name in names}

    def keep(name: str, call: Call) -> None:
        if len(calls[name]) < 4 * data.MOST_KEPT_SAMPLES:  # a decoder is called many times for each sample
            calls[name].append(call)

    with _listening(model, names, keep):
        _run(model, samples)
    for name in names:
        if not calls[name]:
            raise CalibrationError(
                f"The model never called {name!r} on the first {len(samples)} samples. Leave it out."
            )
    return calls


def _varying_sizes(calls: list[Call]) -> ShapesCollection | None:
    """Also moves the largest call to the front, as the example: export would fix a size that is 1 there."""
    calls.sort(key=lambda call: -sum(leaf.numel() for leaf in pytree.tree_leaves(call) if isinstance(leaf, Tensor)))
    shapes, varies = ShapesCollection(), False
    for leaves in zip(*map(pytree.tree_leaves, calls), strict=False):
        if all(isinstance(leaf, Tensor) for leaf in leaves):
            sizes = enumerate(zip(*(leaf.shape for leaf in leaves), strict=False))
            shapes[leaves[0]] = varying = {dim: Dim.DYNAMIC(max=max(seen)) for dim, seen in sizes if len(set(seen)) > 1}
            varies |= bool(varying)
    return shapes if varies else None


def _as_sample(part: nn.Module, call: Call) -> Any:
    args, kwargs = call
    return dict(inspect.signature(part.forward).bind_partial(*args).arguments, **kwargs) if kwargs else args


def _capture_part(model: nn.Module, name: str, call: Call, shapes: Any) -> Captured:
    part = model.get_submodule(name)
    try:
        return capture(part, _as_sample(part, call), shapes).under(name)
    except ModelError as error:
        raise ModelError(f"In {name!r}: {error}") from error
