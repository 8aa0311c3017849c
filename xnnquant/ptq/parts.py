"""One submodule of a model that does not export whole, from its recorded calls to what takes its place."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection

from xnnquant.api.results import QuantizedModel
from xnnquant.capture import samples as data
from xnnquant.capture.exporting import capture, in_mode
from xnnquant.capture.signature import Flat
from xnnquant.config.recovery import Recovery
from xnnquant.errors import ModelError
from xnnquant.graph import attributes
from xnnquant.graph.torch_private import pytree
from xnnquant.ptq.prepared import PreparedModel
from xnnquant.qat.model import QATModel
from xnnquant.qat.proxy import Proxy
from xnnquant.quantizer import XNNPACKQuantizer

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Part:
    prepared: PreparedModel | QATModel

    def __init__(self, whole: nn.Module, name: str, calls: list[Call], shapes: Any) -> None:
        self.name, self.original, self.calls = name, whole.get_submodule(name), calls
        self.shapes = shapes or _varying_sizes(calls)
        self.example = _as_sample(self.original, calls[0])
        try:
            with in_mode(self.original, training=False):
                self.captured = capture(self.original, self.example, self.shapes).under(name)
        except ModelError as error:
            raise ModelError(f"In {name!r}: {error}") from error
        self.state, self.masks = attributes.mutated_paths(self.captured.graph), data.additive_masks(self.captured.graph)

    def prepare(self, quantizer: XNNPACKQuantizer, recovery: Recovery, *, qat: bool) -> None:
        if qat:
            self.prepared = QATModel(self.original, self.example, quantizer, recovery, self.shapes, self.name).eval()
        else:
            kept = [sample for call in self.calls for sample in self._samples_of(call)]
            self.prepared = PreparedModel(self.captured, quantizer, recovery, kept)

    def calibrate(self, call: Call, running: nn.Module) -> None:
        """`running` is the float module that is about to get this call. The model may have reset its state."""
        if isinstance(self.prepared, QATModel):
            self._copy_state(running, self.prepared)
            self.prepared(*call[0], **call[1])
            return
        self._copy_state(running, self.prepared.observed)
        for sample in self._samples_of(call):
            self.prepared._calibrate(sample)

    def put_into(self, whole: nn.Module) -> QuantizedModel | QATModel:
        if isinstance(self.prepared, QATModel):
            self._copy_state(self.original, self.prepared)
            whole.set_submodule(self.name, self.prepared.train(self.original.training))
            return self.prepared
        result = self.prepared._convert()
        whole.set_submodule(self.name, _ConvertedPart(result, self.original))
        return result

    def _samples_of(self, call: Call) -> Iterator[Flat]:
        return data.samples_of_call(self.captured.signature, *call, self.masks)

    def _copy_state(self, source: nn.Module, target: nn.Module) -> None:
        for path in self.state:
            attributes.fetch(target, path).copy_(attributes.fetch(source, path))


class _ConvertedPart(Proxy):
    """It keeps its state in the float module's buffers, where the model's own code may read or reset it."""

    def __init__(self, result: QuantizedModel, original: nn.Module) -> None:
        super().__init__(original)
        self._graph, self._signature = attributes.copy_graph(result.module), result._method.signature
        self._state = attributes.mutated_paths(self._graph)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        flat = self._signature.flatten(args, kwargs)
        self._signature.check(flat)
        for path in self._state:
            attributes.store(self._graph, path, attributes.fetch(self._float, path))
        args, kwargs = self._signature.unflatten(flat)  # not copies: a part may write to a cache that it is given
        with torch.no_grad():
            return self._graph(*args, **kwargs)


def _varying_sizes(calls: list[Call]) -> ShapesCollection | None:
    """Also moves the largest call to the front, as the example: export would fix a size that is 1 there."""
    calls.sort(key=lambda call: -sum(leaf.numel() for leaf in pytree.tree_leaves(call) if isinstance(leaf, Tensor)))
    shapes, varies = ShapesCollection(), False
    for leaves in zip(*map(pytree.tree_leaves, calls), strict=False):
        if all(isinstance(leaf, Tensor) for leaf in leaves):
            sizes = enumerate(zip(*(leaf.shape for leaf in leaves), strict=False))
            # Export counts from 2, so a limit of 2 would fix the size.
            varying = {dim: Dim.DYNAMIC(max=max(*seen, 3)) for dim, seen in sizes if len(set(seen)) > 1}
            shapes[leaves[0]] = varying
            varies |= bool(varying)
    return shapes if varies else None


def _as_sample(part: nn.Module, call: Call) -> Any:
    args, kwargs = call
    return dict(inspect.signature(part.forward).bind_partial(*args).arguments, **kwargs) if kwargs else args
