"""`quantize_submodules`, for models that do not export whole."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from xnnquant.api.results import QuantizedModel
from xnnquant.capture import samples as data
from xnnquant.capture.exporting import copy_model, require_eval_mode
from xnnquant.capture.signature import split_call
from xnnquant.config.recovery import Recovery
from xnnquant.errors import CalibrationError, ConfigError, ModelError, closest, summary
from xnnquant.files import PathLike, write_atomically
from xnnquant.graph import origins
from xnnquant.graph.torch_private import pytree
from xnnquant.program.program import build_program
from xnnquant.ptq.finishing import checked_options
from xnnquant.ptq.parts import Call, Part
from xnnquant.qat.model import QATModel
from xnnquant.quantizer import XNNPACKQuantizer, review_selectors, select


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
    given_shapes = _checked_shapes(dynamic_shapes, names)
    if not qat:
        require_eval_mode(model)
    whole, stream = copy_model(model), iter(data.as_iterable(calibration))
    first = list(itertools.islice(stream, data.MOST_KEPT_SAMPLES))
    calls = _first_calls(_scratch_copy(whole), names, first)
    parts = {name: Part(whole, name, calls[name], given_shapes.get(name)) for name in names}
    resolvers = [select(quantizer, part.captured.graph, trainable=False) for part in parts.values()]
    review_selectors(resolvers, must_match=True)
    for part in parts.values():
        part.prepare(quantizer, recovery, qat=qat)
    scratch = _scratch_copy(whole)
    with _listening(scratch, names, lambda name, call: parts[name].calibrate(call, scratch.get_submodule(name))):
        _run(scratch, data.with_progress(itertools.chain(first, stream), "Calibrating", calibration))
    return QuantizedParts(whole, {name: part.put_into(whole) for name, part in parts.items()})


def _scratch_copy(model: nn.Module) -> nn.Module:
    """A copy to run, since that may change its buffers. It shares the parameters."""
    return copy_model(model, {id(parameter): parameter for parameter in model.parameters()}).eval()


def _checked_shapes(dynamic_shapes: object, names: list[str]) -> Mapping[str, Any]:
    if dynamic_shapes is not None and not (isinstance(dynamic_shapes, Mapping) and dynamic_shapes.keys() <= set(names)):
        raise ConfigError(f"dynamic_shapes must be a dict whose keys are among the parts {names}.")
    return dynamic_shapes or {}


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
        if "**" not in str(signature) and kwargs.keys() & signature.parameters.keys():
            kwargs = {name: item for name, item in kwargs.items() if name in signature.parameters}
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
