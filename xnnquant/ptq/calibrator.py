"""The samples of a calibration, and the statistics that the techniques ask of them."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.algorithms.structure.shared_weights import sharing_layers
from xnnquant.algorithms.technique import Channels, Moments, Request, RoundingCache, Statistics
from xnnquant.backend.targets import Call
from xnnquant.calibration import moments, statistics
from xnnquant.calibration.quantized_layers import quantized_layers
from xnnquant.capture.signature import Flat
from xnnquant.errors import CalibrationError, summary
from xnnquant.graph import attributes
from xnnquant.graph.layers import Layer
from xnnquant.planning.planner import fused_chain
from xnnquant.program.program import FORWARD

Graphs = Mapping[str, GraphModule]
State = Mapping[str, Tensor]  # the buffers' values before a call; without any, they carry over from the last call
Listener = Callable[[Call, State], None]

MOST_REPLAYED = 32
_RECORDED, _RECORDED_WITH_STATE = 4, 12  # calls of each method, for verification and the report


class Calibrator:
    def __init__(
        self,
        replay: Callable[[Listener], None],
        counts: Mapping[str, int],
        samples: Sequence[Flat] = (),
        held_out: Sequence[Flat] = (),
    ) -> None:
        """
        Args:
            replay: Shows the first samples to a listener, in order.
            counts: How many of those each method gets.
            samples: For one method whose calls do not depend on each other, samples to run in any order.
            held_out: More of them, which only judge what was fitted to the others.
        """
        self._replay, self._counts, self.samples, self.held_out = replay, counts, samples, held_out

    @staticmethod
    def of_samples(samples: Sequence[Flat] = (), most: int = MOST_REPLAYED) -> "Calibrator":
        """For calls that may depend on those before."""
        return Calibrator(_Samples(samples[:most]), {FORWARD: len(samples[:most])})

    @staticmethod
    def of_independent(samples: Sequence[Flat], held_out: Sequence[Flat], most: int = MOST_REPLAYED) -> "Calibrator":
        return Calibrator(_Samples(samples[:most]), {FORWARD: len(samples[:most])}, samples, held_out)

    def channel_statistics(self, graphs: Graphs, requests: Mapping[str, Iterable[Request]]) -> dict[str, Statistics]:
        """From one pass over the first samples. A layer that several methods share sees the data of all."""
        wanted = {name: [each for each in requests[name] if isinstance(each, Channels)] for name in graphs}
        recorders = {name: statistics.Recorder(wanted[name], self._counts[name]) for name in graphs}
        runnable, count = attributes.runnable_copies(graphs), 0

        def listen(call: Call, state: State) -> None:
            nonlocal count
            attributes.load_state(runnable[call.method], state)
            with blaming_the_sample(runnable[call.method], earlier_calls=0 if state else count):
                recorders[call.method].run(runnable[call.method], call.inputs)
            count += 1

        if any(wanted.values()):
            self._replay(listen)
        found = {
            name: Statistics(recorder.result(), samples=self.samples, held_out=self.held_out)
            for name, recorder in recorders.items()
        }
        _pool_channels(graphs, found)
        return found

    @staticmethod
    def stream_moments(observed: GraphModule, requests: Iterable[Request]) -> None:
        """Let calls of this graph gather the moments that are asked for."""
        for request in requests:
            if isinstance(request, Moments):
                moments.record_moments(observed, Layer(request.layer), with_gram=request.with_gram)
        observed.recompile()

    @staticmethod
    def streamed_moments(observed: Graphs, rounded: RoundingCache) -> dict[str, Statistics]:
        found = {name: Statistics(layers=quantized_layers(graph), rounded=rounded) for name, graph in observed.items()}
        for name, graph in observed.items():
            for each in found[name].layers:
                if each.layer and (seen := moments.find_moments(graph, each.layer)) and seen.is_usable:
                    found[name].moments[each.node] = seen
        _pool_moments(observed, found)
        return found


class _Samples:
    """A replay that can be pickled with a prepared model."""

    def __init__(self, samples: Sequence[Flat]) -> None:
        self.samples = samples

    def __call__(self, listen: Listener) -> None:
        for sample in self.samples:
            listen(Call(FORWARD, sample), {})


class CallLog:
    """The first calls of each method, in the order that they were made, with long runs of one method cut short."""

    def __init__(self, graphs: Graphs) -> None:
        self.calls: list[Call] = []
        self.count = 0  # of all calls, kept or not
        self._most = _RECORDED_WITH_STATE if any(map(attributes.state_paths, graphs.values())) else _RECORDED
        self._longest_run = self._most if len(graphs) == 1 else self._most // 2
        self._kept = dict.fromkeys(graphs, 0)

    def add(self, call: Call) -> None:
        self.count += 1
        is_full = all(self._kept.values()) and max(self._kept.values()) >= self._most
        run = [each.method for each in self.calls[-self._longest_run :]]
        if not is_full and self._kept[call.method] < self._most and run != [call.method] * self._longest_run:
            self._kept[call.method] += 1
            self.calls.append(call)


@contextlib.contextmanager
def blaming_the_sample(graph: GraphModule, *, earlier_calls: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, IndexError) as error:
        state = sorted(attributes.state_paths(graph)) if earlier_calls else []
        raise CalibrationError(
            f"The model fails on a calibration sample. {carried_over(state, earlier_calls)}{summary(error)}"
        ) from error


def carried_over(state: Sequence[str], earlier_samples: int) -> str:
    if not state or not earlier_samples:
        return ""
    return (
        f"Its state ({', '.join(map(repr, state[:3]))}) carries over from sample to sample, so the {earlier_samples} "
        "before may have filled a cache. Pass no more samples than it holds, or use quantize_submodules on a model "
        "whose forward resets the state and then runs a whole sequence. "
    )


def _pool_channels(graphs: Graphs, found: Mapping[str, Statistics]) -> None:
    places: dict[object, list[tuple[Statistics, tuple[Node, int]]]] = defaultdict(list)
    for name, graph in graphs.items():
        for identity, layer in sharing_layers(graph):
            for side, tensor in enumerate((layer.input, fused_chain(layer.node)[-1])):
                if (key := (tensor, layer.channel_dim)) in found[name].channels:
                    places[identity, side, found[name].channels[key].rows.shape[1]].append((found[name], key))
    pools = [(statistics.pooled([own.channels[key] for own, key in each]), each) for each in places.values()]
    for pool, members in pools:
        for own, key in members:
            own.channels[key] = pool


def _pool_moments(graphs: Graphs, found: Mapping[str, Statistics]) -> None:
    places: dict[object, list[tuple[Statistics, Node]]] = defaultdict(list)
    for name, graph in graphs.items():
        for identity, layer in sharing_layers(graph):
            if seen := found[name].moments.get(layer.node):
                places[identity, seen.dim, len(seen.total)].append((found[name], layer.node))
    for members in places.values():
        pool = moments.pooled_moments([own.moments[node] for own, node in members])
        for own, node in members:
            own.moments[node] = pool
