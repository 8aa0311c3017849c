"""Calibrating the parts of a model on the calls that they get when the whole of it runs."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from xnnquant import progress
from xnnquant.capture import samples
from xnnquant.capture.exporting import copy_model
from xnnquant.capture.parts import Arguments, Example, Part, capture_parts, changed_tensors, listening
from xnnquant.capture.reference import Reference, copied
from xnnquant.capture.signature import split_call
from xnnquant.engine.calibration.dataset import Collector, Dataset, State
from xnnquant.engine.calibration.recording import validation_calls
from xnnquant.errors import CalibrationError, summary
from xnnquant.graph.torch_private import pytree
from xnnquant.runtime.targets import Call

_SURVEYED = 32  # samples that show which sizes vary

Hear = Callable[[Part, Arguments, nn.Module], None]  # it also gets the running model


class WholeModel:
    """A private copy of the model with its calibration data, which it captures the parts from."""

    def __init__(
        self, model: nn.Module, parts: Sequence[Part], calibration: Iterable[Any], dynamic_shapes: Mapping[str, Any]
    ) -> None:
        self.model, self.parts = copy_model(model), parts
        self._stream = iter(samples.as_iterable(calibration))
        self._first = [samples.snapshot(each) for each in itertools.islice(self._stream, _SURVEYED)]
        if not self._first:
            raise CalibrationError(samples.EMPTY)
        calls, changed = self._first_calls()
        self.examples = {
            part: Example.of(part.as_module(self.model), calls[part], dynamic_shapes.get(part.name)) for part in parts
        }
        placed = capture_parts(self.model, self.examples, changed)
        self.captured = {part.name: captured for part, (captured, _) in placed.items()}
        self.places = {part: place for part, (_, place) in placed.items()}

    def _first_calls(self) -> tuple[dict[Part, list[Arguments]], dict[Part, set[str]]]:
        """For each part: one call of each size, and the tensors that it found changed."""
        calls: dict[Part, list[Arguments]] = {part: [] for part in self.parts}
        sizes, changed = set(), {part: set[str]() for part in self.parts}

        def keep(part: Part, arguments: Arguments, running: nn.Module) -> None:
            changed[part] |= set(changed_tensors(part.owner(self.model), part.owner(running), changed[part]))
            size = part, str([getattr(leaf, "shape", None) for leaf in pytree.tree_leaves(arguments)])
            if size not in sizes:
                sizes.add(size)
                calls[part].append(arguments)

        self._run(self._first, keep)
        for part in self.parts:
            if not calls[part]:
                raise CalibrationError(
                    f"The model never called {part.name!r} on the first {len(self._first)} samples, unless from "
                    "within another of the named parts. Leave it out."
                )
        return calls, changed

    def reference(self) -> Reference:
        """It calls the parts one by one, as an app calls the program's methods."""
        parts = {part.name: part for part in self.parts}
        return Reference(self.model, lambda model, name: parts[name].function(model), is_private=True)

    def read(self) -> Dataset:
        """Run the model on all the calibration data, which ends it."""
        return self._read(itertools.chain(self._first, self._stream))

    def read_validation(self, data: Iterable[Any]) -> list[Call]:
        """The calls that the parts get on these samples."""

        def read() -> Dataset:
            dataset = self._read(samples.as_iterable(data))
            if not dataset.everything:
                raise CalibrationError(samples.EMPTY)
            return dataset

        return validation_calls(read)

    @progress.stage("Reading the samples")
    def _read(self, data: Iterable[Any]) -> Dataset:
        """The opening lasts until the model's own code resets state."""
        collector, has_state = Collector(len(self.parts)), any(place.state for place in self.places.values())
        left = self._all_state(self.model)

        def before(part: Part, arguments: Arguments, running: nn.Module) -> None:
            if collector.is_opening and not all(map(torch.equal, left, self._all_state(running))):
                collector.end_opening()
            for call in self._calls_of(part, arguments):
                collector.add(call, self.state_of(part, running), self._number, is_in_order=has_state)

        def after(running: nn.Module) -> None:
            left[:] = copied(self._all_state(running)) if collector.is_opening else []

        self._run(data, before, after)
        return collector.dataset()

    def _calls_of(self, part: Part, arguments: Arguments) -> Iterator[Call]:
        captured = self.captured[part.name]
        return (
            Call(part.name, each) for each in samples.samples_of_call(captured.signature, *arguments, captured.masks)
        )

    def state_of(self, part: Part, model: nn.Module) -> State:
        return self.places[part].state_in(part.owner(model))

    def _all_state(self, model: nn.Module) -> list[torch.Tensor]:
        return list({path: each for part in self.parts for path, each in self.state_of(part, model).items()}.values())

    def _run(self, data: Iterable[Any], before: Hear, after: Callable[[nn.Module], None] = lambda _: None) -> None:
        """On a copy, since running may change the buffers. It shares the parameters."""
        running = copy_model(self.model, {id(parameter): parameter for parameter in self.model.parameters()}).eval()
        signature = inspect.signature(running.forward)
        listeners = (lambda part, arguments: before(part, arguments, running)), lambda: after(running)
        with listening(running, self.parts, *listeners), torch.no_grad():
            for self._number, sample in enumerate(data):
                args, kwargs = _without_labels(signature, *split_call(sample))
                try:
                    running(*args, **kwargs)
                except (RuntimeError, TypeError, IndexError) as error:
                    changed = list(changed_tensors(self.model, running))
                    state = samples.carried_over(changed, self._number, has_parts=True)
                    raise CalibrationError(
                        f"The model fails on calibration sample {self._number}. {state}{summary(error)}"
                    ) from error


def _without_labels(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    if len(args) == len(signature.parameters) + 1 and "*" not in str(signature):
        args = args[:-1]
    if "**" not in str(signature) and kwargs.keys() & signature.parameters.keys():
        kwargs = {name: item for name, item in kwargs.items() if name in signature.parameters}
    return args, kwargs
