"""Calibrating the parts of a model on the calls that they get when the whole of it runs."""

import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from xnnquant import progress
from xnnquant.backend.targets import Call
from xnnquant.capture import samples
from xnnquant.capture.exporting import copy_model
from xnnquant.capture.parts import Arguments, Example, Part, capture_parts, changed_tensors, listening
from xnnquant.capture.signature import split_call
from xnnquant.errors import CalibrationError, summary
from xnnquant.graph.torch_private import pytree
from xnnquant.ptq.calibrator import MOST_REPLAYED, Calibrator, Listener, State, carried_over

_MOST_KEPT_CALLS = 4 * MOST_REPLAYED  # a decoder is called many times for each sample


class WholeModel:
    """A private copy of the model with its calibration data, which it captures the parts from."""

    def __init__(
        self, model: nn.Module, parts: Sequence[Part], calibration: Iterable[Any], dynamic_shapes: Mapping[str, Any]
    ) -> None:
        self.model, self.parts = copy_model(model), parts
        self._stream = iter(samples.as_iterable(calibration))
        self._first = list(itertools.islice(self._stream, MOST_REPLAYED))
        if not self._first:
            raise CalibrationError(samples.EMPTY)
        calls, self._counts, changed = self._first_calls()
        self.examples = {
            part: Example.of(part.as_module(self.model), calls[part], dynamic_shapes.get(part.name)) for part in parts
        }
        placed = capture_parts(self.model, self.examples, changed)
        self.captured = {part.name: captured for part, (captured, _) in placed.items()}
        self.places = {part: place for part, (_, place) in placed.items()}

    def _first_calls(self) -> tuple[dict[Part, list[Arguments]], Counter[Part], dict[Part, set[str]]]:
        """For each part: one call of each size, how many it got, and the tensors that it found changed."""
        calls: dict[Part, list[Arguments]] = {part: [] for part in self.parts}
        counts, sizes = Counter[Part](), set()
        changed: dict[Part, set[str]] = {part: set() for part in self.parts}

        def keep(part: Part, arguments: Arguments, running: nn.Module) -> None:
            changed[part] |= set(changed_tensors(part.owner(self.model), part.owner(running), changed[part]))
            counts[part] += 1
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
        return calls, counts, changed

    def calibrator(self) -> Calibrator:
        """Over calls that are spread evenly through the first samples."""
        strides = {part: -(-count // _MOST_KEPT_CALLS) for part, count in self._counts.items()}

        def replay(listen: Listener) -> None:
            seen = Counter[Part]()

            def hear(part: Part, arguments: Arguments, running: nn.Module) -> None:
                seen[part] += 1
                for call in self.calls_of(part, arguments) if (seen[part] - 1) % strides[part] == 0 else ():
                    listen(call, self.state_of(part, running))

            self._run(self._first, hear)

        return Calibrator(replay, {part.name: -(-count // strides[part]) for part, count in self._counts.items()})

    def run_all(self, hear: Callable[[Part, Arguments, nn.Module], None]) -> None:
        """`hear` also gets the running model, whose own code may have reset the parts' state. This ends the data."""
        everything = itertools.chain(self._first, self._stream)
        with progress.stage("Calibrating"):
            self._run(everything, hear)

    def calls_of(self, part: Part, arguments: Arguments) -> Iterator[Call]:
        captured = self.captured[part.name]
        return (
            Call(part.name, each) for each in samples.samples_of_call(captured.signature, *arguments, captured.masks)
        )

    def state_of(self, part: Part, model: nn.Module) -> State:
        return self.places[part].state_in(part.owner(model))

    def _run(self, data: Iterable[Any], hear: Callable[[Part, Arguments, nn.Module], None]) -> None:
        """On a copy, since running may change the buffers. It shares the parameters."""
        running = copy_model(self.model, {id(parameter): parameter for parameter in self.model.parameters()}).eval()
        signature = inspect.signature(running.forward)
        with listening(running, self.parts, lambda part, arguments: hear(part, arguments, running)), torch.no_grad():
            for index, sample in enumerate(data):
                args, kwargs = _without_labels(signature, *split_call(sample))
                try:
                    running(*args, **kwargs)
                except (RuntimeError, TypeError, IndexError) as error:
                    raise CalibrationError(
                        f"The model fails on calibration sample {index}. "
                        f"{carried_over(list(changed_tensors(self.model, running)), index)}{summary(error)}"
                    ) from error


def _without_labels(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    if len(args) == len(signature.parameters) + 1 and "*" not in str(signature):
        args = args[:-1]
    if "**" not in str(signature) and kwargs.keys() & signature.parameters.keys():
        kwargs = {name: item for name, item in kwargs.items() if name in signature.parameters}
    return args, kwargs
