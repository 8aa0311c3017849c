"""The statistics of one layer after another, each on the outputs of the layers that are already quantized.

The float graph runs alongside, which shows the error that each layer inherits. Only the statistics of the layers that
read one tensor are in memory at a time.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.algorithms.technique import Inherited, Moments, Request, Statistics
from xnnquant.calibration.moments import InputMoments
from xnnquant.calibration.quantized_layers import QuantizedLayer, quantized_layers
from xnnquant.calibration.windows import Window
from xnnquant.capture.signature import Flat
from xnnquant.graph import attributes
from xnnquant.graph.layers import Layer
from xnnquant.graph.nodes import aten, calls, sole_user
from xnnquant.observers.fake_quant import fake_quant_at
from xnnquant.planning.planner import runs_static
from xnnquant.ptq.lockstep import Lockstep

_LEAST_BYTES = 256 << 20  # for each graph's values; a large model gets a quarter of its weights' size
_HELD_OUT_ROWS, _HELD_OUT_VALUES = 1024, 1 << 23
_WIDEST_CURE = 4096  # a wider layer has too few rows for its width to learn its inherited error from
Values = dict[str, Any]


def turns(
    graph: GraphModule, requests: Iterable[Request], samples: Sequence[Flat], held_out: Sequence[Flat]
) -> Iterator[Statistics]:
    """The caller must be done with each turn's layers before it asks for the next."""
    with_gram: dict[Node, bool] = defaultdict(bool)
    for request in requests:
        if isinstance(request, Moments):
            with_gram[request.layer] |= request.with_gram
    layers, groups = quantized_layers(graph), defaultdict(list)
    for each in layers:
        if each.layer and each.node in with_gram:
            groups[each.layer.input, Window.of(each.layer)].append(each)
    yield Statistics(layers=[each for each in layers if each.node not in with_gram])
    # Where memory runs short, the last samples go. So the held-out ones are spread among the others.
    places = [
        (index / len(part), part is held_out, index) for part in (samples, held_out) for index in range(len(part))
    ]
    order = [(is_held_out, (held_out if is_held_out else samples)[index]) for _, is_held_out, index in sorted(places)]
    inputs, is_held_out = [sample for _, sample in order], [flag for flag, _ in order]
    runs = [Lockstep(attributes.copy_graph(graph), inputs, rounds=False)]
    if 2 * sum(runs_static(each.node) or each.fake_quant.grid.qmax < 127 for each in layers) >= len(layers):
        runs.append(Lockstep(graph, inputs, rounds=True))  # dynamic int8 alone leaves too little to inherit
    room = max(_LEAST_BYTES, sum(each.weight.nbytes for each in layers) // 4)
    for members in groups.values():
        for run in runs:
            run.run_up_to(members[0].node.name, room, fewest_samples=3)
        for run in runs:
            del run.values[min(len(each.values) for each in runs) :]
        pairs = list(zip(is_held_out, runs[0].values, runs[-1].values, strict=False))
        yield _gather(members, pairs, with_gram=any(with_gram[each.node] for each in members))


def _gather(members: list[QuantizedLayer], pairs: list[tuple[bool, Values, Values]], *, with_gram: bool) -> Statistics:
    layer = Layer(members[0].node)
    moments, heirs = InputMoments.of(layer), [_Heir(each) for each in members]
    if with_gram:
        moments.keep_gram(layer)
    most_rows = min(_HELD_OUT_ROWS, _HELD_OUT_VALUES // max(each.sizes[0] for each in members))
    quota, held_out = max(most_rows // max(sum(flag for flag, _, _ in pairs), 1), 1), []
    for is_held_out, exact, rounded in sorted(pairs, key=lambda pair: pair[0]):
        if not (tensor := rounded[layer.input.name]).numel():
            continue
        factors = moments.row_factors(tensor)
        limited = tensor * factors if layer.is_linear else tensor
        patches = None if is_held_out else moments.add(limited)
        if not moments.window:
            continue
        difference = _difference(exact, rounded, layer.input.name, factors)
        lack = None if difference is None else moments.window.patches(difference)
        if is_held_out:
            patches = moments.window.patches(limited)
            rows = slice(None, None, -(-patches.shape[1] // quota))
            held_out.append(patches[:, rows].clone())
        for heir in heirs:
            in_stream = heir.stream_rows(_difference(exact, rounded, heir.residual, factors), lack)
            if is_held_out:
                heir.hold_out(held_out[-1], lack, in_stream, rows)
            elif lack is not None:
                heir.add(lack, in_stream, patches)
    if not moments.is_usable:
        return Statistics(layers=members)
    inherited = {heir.node: heir.result(held_out) for heir in heirs if heir.count or held_out}
    return Statistics(moments={each.node: moments for each in members}, inherited=inherited, layers=members)


def _difference(exact: Values, rounded: Values, name: str | None, factors: Tensor | float) -> Tensor | None:
    """How far a tensor is from the float graph's, where that is known."""
    if exact is rounded or name not in exact or exact[name].shape != rounded[name].shape:
        return None
    difference = exact[name] - rounded[name]
    if isinstance(factors, Tensor):
        rows = difference.reshape(-1, difference.shape[-1])
        return rows.mul_(factors.reshape(-1, 1)) if len(rows) == factors.numel() else None
    return difference


class _Heir:
    """Gathers what one layer has `Inherited`: what its input lacks, times its weight.

    A layer that writes to a residual stream can make up for what that stream lacks too.
    """

    def __init__(self, quantized: QuantizedLayer) -> None:
        self.node, layer = quantized.node, Layer(quantized.node)
        self.residual = _residual_of(quantized) if layer.groups == 1 else None
        self.spatial = len(quantized.sizes) - 2
        self.weight = quantized.weight.reshape(layer.groups, -1, quantized.weight[0].numel()).mT
        self.total, self.count = self.weight.new_zeros(layer.groups, self.weight.shape[2]), 0
        self.cross: Tensor | None = None
        self.held_out: list[Tensor] = []

    def stream_rows(self, difference: Tensor | None, of_input: Tensor | None) -> Tensor | None:
        """What the stream lacks at the positions of the layer's patches. None if the sum broadcasts."""
        if difference is None or of_input is None:
            return None
        if self.spatial and difference.dim() == self.spatial + 2:
            difference = Window(1, ((1, 1, 0, 1),) * self.spatial).patches(difference)[0]
        return difference if difference.shape == (of_input.shape[1], self.weight.shape[2]) else None

    def _lack(self, of_input: Tensor, in_stream: Tensor | None) -> Tensor:
        found = of_input @ self.weight
        return found if in_stream is None else found.add_(in_stream)

    def add(self, of_input: Tensor, in_stream: Tensor | None, patches: Tensor | None) -> None:
        sums = of_input.sum(1, keepdim=True), None if in_stream is None else in_stream.sum(0, keepdim=True)
        self.total += self._lack(*sums)[:, 0]
        self.count += of_input.shape[1]
        if patches is not None and patches.shape[2] <= _WIDEST_CURE:
            lack = self._lack(of_input, in_stream)
            self.cross = patches.mT @ lack if self.cross is None else self.cross.baddbmm_(patches.mT, lack)

    def hold_out(self, patches: Tensor, of_input: Tensor | None, in_stream: Tensor | None, rows: slice) -> None:
        chosen = torch.zeros_like(patches) if of_input is None else of_input[:, rows]
        self.held_out.append(self._lack(chosen, None if in_stream is None else in_stream[rows]))

    def result(self, patches: list[Tensor]) -> Inherited:
        groups, width, outputs = self.weight.shape
        rows = torch.cat([self.weight.new_zeros(groups, 0, width), *patches], 1)
        lack = torch.cat([self.weight.new_zeros(groups, 0, outputs), *self.held_out], 1)
        return Inherited(self.total.flatten() / max(self.count, 1), self.cross, rows, lack)


def _residual_of(layer: QuantizedLayer) -> str | None:
    """The name of the tensor that this layer's result is added to, and nothing else."""
    result = layer.node
    while (reader := sole_user(result)) and (
        calls(reader, aten.reshape.default) or fake_quant_at(layer.module, reader)
    ):
        result = reader
    is_plain_sum = calls(reader, aten.add.Tensor) and len(reader.all_input_nodes) == 2 and not reader.kwargs
    return next(each.name for each in reader.all_input_nodes if each is not result) if reader and is_plain_sum else None
