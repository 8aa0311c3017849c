"""The statistics of one layer after another, each on the outputs of the layers that are already quantized.

The float graph runs alongside, which shows the error that each layer inherits. Only the statistics of the layers that
read one tensor are in memory at a time.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import GraphModule

from xnnquant.annotation.observers.fake_quant import fake_quant_at
from xnnquant.annotation.planning.planner import runs_static
from xnnquant.engine.calibration.dataset import Dataset
from xnnquant.engine.calibration.moments import InputMoments, Window
from xnnquant.engine.calibration.padding import Padding
from xnnquant.engine.calibration.quantized_layers import QuantizedLayer, quantized_layers
from xnnquant.engine.calibration.runner import Runner, peak_bytes
from xnnquant.engine.calibration.sample_counts import affordable, enough
from xnnquant.engine.calibration.simulation import rounding_of
from xnnquant.engine.calibration.statistics import RowLimit
from xnnquant.graph import attributes, marks
from xnnquant.graph.layers import Layer
from xnnquant.graph.nodes import aten, calls, sole_user
from xnnquant.graph.products import ProductSum, matmul
from xnnquant.graph.running import Values

# These trade the fit against time and memory. More samples gain little: 24 give RegNetY-200MF and EfficientNet-Lite0
# 0.1 to 0.2 dB more than 12.
_LEAST_BYTES = 256 << 20  # for each graph's values; a large model gets a quarter of its weights' size
_MOST_FITTED = 128
_MOST_WITH_STATE = 512  # a call with state often has a single row
_FEWEST_SAMPLES = 3
_AMPLE_SAMPLES = 16  # where samples are large; their worth is 8,192 rows
_HELD_OUT_ONE_IN = 6
_HELD_OUT_ROWS = 1024
_HELD_OUT_VALUES = 1 << 23
_WIDEST_PREDICTED = 4096  # a wider layer has too few rows for its width to learn its inherited error from

# True for a layer that needs a Gram matrix, False for one that needs only the other moments, and None for nothing.
Needs = Callable[[QuantizedLayer], bool | None]


@dataclass
class Inherited:
    """What a layer's result lacks because the layers before it are quantized, and held-out rows to try a change on."""

    mean: Tensor  # for each output channel
    cross: Tensor | None  # [groups, width, outputs]: its products with the patches of the Gram matrix
    held_out_patches: Tensor  # [groups, rows, width], with no rows if no sample is held out
    held_out_lack: Tensor  # [groups, rows, outputs]

    def held_out_errors(self, change: Tensor, outputs: slice = slice(None)) -> Tensor:
        """What is left on those rows, if the weights of these outputs change by so much."""
        groups, _, width = self.held_out_patches.shape
        return matmul(self.held_out_patches, change.reshape(groups, -1, width).mT) - self.held_out_lack[..., outputs]


@dataclass
class LayerInput:
    """What is known of one layer's input. A part is None where there was no data, or none that was finite."""

    layer: QuantizedLayer
    moments: InputMoments | None = None
    inherited: Inherited | None = None


def layer_inputs(
    graph: GraphModule, dataset: Dataset, needs: Needs, shared: Mapping[str, InputMoments], notes: dict[str, None]
) -> Iterator[list[LayerInput]]:
    """For the layers that read one tensor at a time. The caller must be done with them before it asks for the next."""
    layers, groups = quantized_layers(graph), defaultdict(list)
    for each in layers:
        if known := shared.get(each.node.meta.get(marks.SHARED_WEIGHT, "")):
            yield [LayerInput(each, known if known.is_usable else None)]
        elif each.layer and dataset.fitted and needs(each) is not None:
            groups[each.layer.input, Window.of(each.layer)].append(each)
        else:
            yield [LayerInput(each)]
    if not groups:
        return
    fitted = dataset.fitted[: _MOST_WITH_STATE if attributes.state_paths(graph) else _MOST_FITTED]
    if enough(graph, _AMPLE_SAMPLES) < _AMPLE_SAMPLES:
        fitted = affordable(graph, fitted, _AMPLE_SAMPLES)
    held_out = [each for each in dataset.judging if each not in fitted][: -(-len(fitted) // (_HELD_OUT_ONE_IN - 1))]
    room = max(_LEAST_BYTES, sum(each.weight.nbytes for each in layers) // 4)
    stops = [members[0].node.name for members in groups.values()]
    count = max(room // peak_bytes(graph, max(fitted, key=lambda each: each.nbytes), stops), _FEWEST_SAMPLES)
    if count < len(fitted) + len(held_out):
        held_out = held_out[: max(count // _HELD_OUT_ONE_IN, 1)]
        fitted = fitted[: count - len(held_out)]
        notes[f"The weights were rounded on {len(fitted)} samples, since more would take over {room >> 20} MB."] = None
    samples = [*fitted, *held_out]
    first_readers = [Layer(members[0].node) for members in groups.values()]
    reads_every_token = fitted[0].method in dataset.judged_by_kl
    padding = Padding(graph, fitted, () if reads_every_token else first_readers)
    runs = [Runner(attributes.copy_graph(graph), samples, device=dataset.device, watched=())]
    coarse = [each for each in layers if runs_static(each.node) or each.fake_quant.grid.qmax < 127]
    # Dynamic int8 leaves too little to inherit. A few 4-bit layers among those leave much.
    if 2 * len(coarse) >= len(layers) or not all(runs_static(each.node) for each in coarse):
        runs.append(Runner(graph, samples, rounding_of, dataset.device, watched=()))
    is_held_out = [False] * len(fitted) + [True] * len(held_out)
    for stop, layer, members in zip(stops, first_readers, groups.values(), strict=True):
        for run in runs:
            run.run_up_to(stop)
        names = [layer.input.name, *filter(None, map(_residual_of, members))]
        real_rows = [padding.real_rows(layer.input, sample) for sample in samples]
        seen = [[_only_rows(*each, names) for each in zip(run.values, real_rows, strict=True)] for run in runs]
        pairs = list(zip(is_held_out, seen[0], seen[-1], strict=True))
        yield _gather(members, pairs, dataset.device, with_gram=any(map(needs, members)))


def _only_rows(values: Values, kept: Tensor | None, names: list[str]) -> Values:
    """The named tensors, each without its other rows if it has one for each of `kept`."""
    if kept is None:
        return values
    found = {name: values[name] for name in names if isinstance(values.get(name), Tensor)}
    for name, tensor in found.items():
        if tensor.dim() > 1 and tensor.shape[:-1].numel() == len(kept):
            found[name] = tensor.flatten(0, -2)[kept]
    return found


def _gather(
    members: list[QuantizedLayer], pairs: list[tuple[bool, Values, Values]], device: torch.device, *, with_gram: bool
) -> list[LayerInput]:
    layer = Layer(members[0].node)
    moments = InputMoments(layer, with_gram=with_gram, device=device)
    errors = [_InheritedError(each, device) for each in members]
    # The patches' products with what they lack serve all the layers, which is cheaper where those have more outputs.
    is_shared = not any(each.residual for each in errors) and layer.is_linear
    is_shared = is_shared and sum(each.sizes[0] for each in members) > members[0].sizes[1] / 2
    of_input: ProductSum | None = None
    most_rows = min(_HELD_OUT_ROWS, _HELD_OUT_VALUES // max(each.sizes[0] for each in members))
    quota, held_out = max(most_rows // max(sum(flag for flag, _, _ in pairs), 1), 1), []
    for is_held_out, exact, rounded in pairs:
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
        if patches is not None and patches.shape[2] > _WIDEST_PREDICTED:
            patches = None
        elif patches is not None and lack is not None and not is_held_out and is_shared:
            of_input = of_input or ProductSum(patches.new_zeros(len(patches), *[patches.shape[2]] * 2))
            of_input.add(patches, lack)
            patches = None
        for error in errors:
            in_stream = error.stream_rows(exact, rounded, factors, lack)
            if is_held_out:
                error.hold_out(held_out[-1], lack, in_stream, rows)
            elif lack is not None:
                error.add(lack, in_stream, patches)
    if not moments.is_usable:
        return [LayerInput(each) for each in members]
    inherited = (error.result(held_out, of_input) if error.count or held_out else None for error in errors)
    return [LayerInput(each, moments, found) for each, found in zip(members, inherited, strict=True)]


def _difference(exact: Values, rounded: Values, name: str | None, factors: Tensor | float) -> Tensor | None:
    """How far a tensor is from the float graph's, where that is known."""
    if exact is rounded or name not in exact or exact[name].shape != rounded[name].shape:
        return None
    difference = exact[name] - rounded[name]
    if isinstance(factors, Tensor):
        rows = difference.reshape(-1, difference.shape[-1])
        return rows.mul_(factors.reshape(-1, 1)) if len(rows) == factors.numel() else None
    return difference


class _InheritedError:
    """Gathers what one layer has `Inherited`: what its input lacks, times its weight.

    A layer that writes to a residual stream can make up for what that stream lacks too.
    """

    def __init__(self, quantized: QuantizedLayer, device: torch.device) -> None:
        layer = Layer(quantized.node)
        self.residual = _residual_of(quantized) if layer.groups == 1 else None
        self.spatial = len(quantized.sizes) - 2
        self.weight = quantized.weight.to(device).reshape(layer.groups, -1, quantized.weight[0].numel()).mT
        self.total, self.count = self.weight.new_zeros(layer.groups, self.weight.shape[2]), 0
        self.cross: ProductSum | None = None
        self.held_out: list[Tensor] = []
        self._limit = RowLimit()

    def stream_rows(
        self, exact: Values, rounded: Values, factors: Tensor | float, of_input: Tensor | None
    ) -> Tensor | None:
        """What the stream lacks at the positions of the layer's patches. None if the sum broadcasts.

        A token such as a text's first can be a hundred times as large as the others, and so is what it lacks. The next
        norm undoes that. Counted in full, it would bend the weights for all other tokens.
        """
        difference = _difference(exact, rounded, self.residual, factors)
        if difference is None or of_input is None or self.residual is None:
            return None
        if not self.spatial:
            own_factors = self._limit.factors(exact[self.residual])
            difference = difference * own_factors.reshape(*difference.shape[:-1], 1)
        if self.spatial and difference.dim() == self.spatial + 2:
            difference = Window(1, ((1, 1, 0, 1),) * self.spatial).patches(difference)[0]
        return difference if difference.shape == (of_input.shape[1], self.weight.shape[2]) else None

    def _lack(self, of_input: Tensor, in_stream: Tensor | None) -> Tensor:
        found = matmul(of_input, self.weight)
        return found if in_stream is None else found.add_(in_stream)

    def add(self, of_input: Tensor, in_stream: Tensor | None, patches: Tensor | None) -> None:
        sums = of_input.sum(1, keepdim=True), None if in_stream is None else in_stream.sum(0, keepdim=True)
        self.total += self._lack(*sums)[:, 0]
        self.count += of_input.shape[1]
        if patches is not None:
            self.cross = self.cross or ProductSum(self.weight.new_zeros(self.weight.shape))
            self.cross.add(patches, self._lack(of_input, in_stream))

    def hold_out(self, patches: Tensor, of_input: Tensor | None, in_stream: Tensor | None, rows: slice) -> None:
        chosen = torch.zeros_like(patches) if of_input is None else of_input[:, rows]
        self.held_out.append(self._lack(chosen, None if in_stream is None else in_stream[rows]))

    def result(self, patches: list[Tensor], of_input: ProductSum | None) -> Inherited:
        groups, width, outputs = self.weight.shape
        rows = torch.cat([self.weight.new_zeros(groups, 0, width), *patches], 1)
        lack = torch.cat([self.weight.new_zeros(groups, 0, outputs), *self.held_out], 1)
        own = self.cross.total() if self.cross else None
        cross = matmul(of_input.total(), self.weight) if of_input else own
        return Inherited(self.total.flatten() / max(self.count, 1), cross, rows, lack)


def _residual_of(layer: QuantizedLayer) -> str | None:
    """The name of the tensor that this layer's result is added to, and nothing else."""
    result = layer.node
    while (reader := sole_user(result)) and (
        calls(reader, aten.reshape.default) or fake_quant_at(layer.module, reader)
    ):
        result = reader
    is_plain_sum = calls(reader, aten.add.Tensor) and len(reader.all_input_nodes) == 2 and not reader.kwargs
    return next(each.name for each in reader.all_input_nodes if each is not result) if reader and is_plain_sum else None
