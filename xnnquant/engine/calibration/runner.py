"""Running a graph on samples, a block of operators at a time. Every measurement of the engine goes through here."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from xnnquant.annotation.observers.fake_quant import WeightFakeQuant, fake_quant_at
from xnnquant.engine.calibration.dataset import CPU, Sample
from xnnquant.errors import CalibrationError, summary
from xnnquant.graph import attributes
from xnnquant.graph.control_flow import IdleBranches
from xnnquant.graph.marks import runs_half
from xnnquant.graph.nodes import before_observers, is_tensor, operand, value, written_inputs
from xnnquant.graph.quantized import lean
from xnnquant.graph.running import Compute, Values, last_reads, run_nodes
from xnnquant.graph.shortcuts import attention_functions, conv_functions
from xnnquant.graph.torch_private import pytree

_BLOCK_WEIGHTS = 1 << 24  # a block's weights are rounded once for all samples, and are in memory together
# Fewer stay in the cache from one sample to the next, which saves a quarter of ResNet-50's time. But at a block's end
# the values of all samples are in memory together, so a block ends that early only where those are few.
_CACHED_WEIGHTS = 1 << 20
_FEW_VALUES = 1 << 24
_SAMPLES_AT_ONCE = 8

Visit = Callable[[Node, Any], Any]  # sees each value, and may return another to go on with
Through = Callable[[nn.Module], Callable[..., Any]]  # what a call of a fake quantizer does


def in_float(_: nn.Module) -> Callable[..., Any]:
    return lambda tensor: tensor


class Runner:
    """Takes several samples through a graph side by side. A layer's weight may change until that layer has run."""

    def __init__(
        self,
        graph: GraphModule,
        samples: Sequence[Sample],
        through: Through = in_float,
        device: torch.device = CPU,
        call: Compute | None = None,
        watched: Collection[Node] | None = None,
    ) -> None:
        """On another device than the CPU, a weight is there only while its block runs.

        Args:
            call: Computes the operators in place of PyTorch.
            watched: The only nodes that a visitor sees, which is quicker. Their values may then have any strides.
        """
        self._call = call
        self._watched = watched
        self._graph, self._samples, self._through, self._device = graph, samples, through, device
        self._shortcuts = self._find_shortcuts()
        self._branches = IdleBranches(graph)
        self._state = attributes.state_paths(graph)
        self._positions = {node: index for index, node in enumerate(graph.graph.find_nodes(op="placeholder"))}
        steps = [node for node in graph.graph.nodes if self._is_step(node)]
        # Each sample has its own copy of the state. Read just before their use, the caches are not all held at once.
        steps.sort(key=lambda node: (min(node.users, default=node), 0) if node.op == "get_attr" else (node, 1))
        self._writes = any(map(written_inputs, steps))
        self._draws = any(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in steps)
        self._waiting = steps[::-1]
        self._alive: dict[str, Node] = {}
        self._last_read = last_reads(steps)
        self.values: list[Values] = [{} for _ in samples]  # those that a later operator reads

    def _find_shortcuts(self) -> dict[Node, Callable[..., Any]]:
        """Where a `call` models float16, that gets the convs in float16, and all attention."""
        if self._watched is None or self._device != CPU:
            return {}
        convs = conv_functions(self._graph, is_repeated=len(self._samples) > 1)
        if self._call:
            return {conv: function for conv, function in convs.items() if not runs_half(conv)}
        return convs | attention_functions(self._graph, self._watched)

    def _is_step(self, node: Node) -> bool:
        """Whether it runs for each sample. The others are fetched when they are read, or have no use."""
        if node.op == "call_module":
            is_weight = isinstance(fake_quant_at(self._graph, node), WeightFakeQuant) and operand(node).op == "get_attr"
            return bool(node.users) and not is_weight
        if node.op == "get_attr":
            return node.target in self._state
        return node.op != "output" and not attributes.is_closing_store(node)

    def run_up_to(self, name: str | None, visit: Visit | None = None) -> None:
        """Stops before the node of this name, or at the end."""
        for block in self._blocks(name):
            constant = functools.cache(self._constant)  # once for all samples, and only while this block runs
            functions = {node: self._function(node) for node in block if node.op.startswith("call")}
            for sample, values in zip(self._samples, self.values, strict=True):
                compute = functools.partial(self._compute, functions, sample, visit)
                run_nodes(block, values, compute, self._last_read, constant)

    def _compute(
        self,
        functions: dict[Node, Callable[..., Any]],
        sample: Sample,
        visit: Visit | None,
        node: Node,
        args: Any,
        kwargs: Any,
    ) -> Any:
        result = _call(functions[node], args, kwargs) if node in functions else self._given(node, sample)
        result = self._branches.shown(node, result, sample)
        is_watched = self._watched is None or node in self._watched
        replacement = visit(node, result) if visit and is_watched else None
        return result if replacement is None else replacement

    def _blocks(self, end: str | None) -> Iterator[list[Node]]:
        block, weights = [], 0
        while self._waiting and self._waiting[-1].name != end:
            block.append(node := self._waiting.pop())
            sources = (operand(each) if each.op == "call_module" else each for each in node.all_input_nodes)
            weights += sum(elements(source) for source in sources if source.op == "get_attr")
            self._alive[node.name] = node
            for name in self._last_read[node]:
                self._alive.pop(name, None)
            if weights > _BLOCK_WEIGHTS or (weights > _CACHED_WEIGHTS and self._may_pause()):
                yield block
                block, weights = [], 0
        yield block

    def _may_pause(self) -> bool:
        """Not among random numbers, since two forms of a graph could then hand them to the samples in another order."""
        tensors = map(before_observers, self._alive.values())
        return not self._draws and len(self._samples) * sum(map(elements, tensors)) <= _FEW_VALUES

    def _function(self, node: Node) -> Callable[..., Any]:
        if node.op == "call_module":
            return self._through(self._graph.get_submodule(str(node.target)))
        if self._device != CPU and torch.device in map(type, (*node.args, *node.kwargs.values())):
            return lambda *args, **kwargs: node.target(*map(self._moved, args), **pytree.tree_map(self._moved, kwargs))  # type: ignore[operator]
        if node in self._shortcuts:
            return self._shortcuts.pop(node)  # a conv's holds its weight, until the block ends
        if call := self._call:
            return lambda *args, **kwargs: call(node, args, kwargs)
        return lean(node.target)

    def _given(self, node: Node, sample: Sample) -> Any:
        if node.op == "placeholder":
            found = sample.inputs[self._positions[node]]
        else:
            found = sample.state[str(node.target)] if node.target in sample.state else self._constant(node)
        return self._moved(found).clone() if self._writes and isinstance(found, Tensor) else self._moved(found)

    def _moved(self, item: Any) -> Any:
        if self._device == CPU:
            return item
        return (
            item.to(self._device) if isinstance(item, Tensor) else self._device if type(item) is torch.device else item
        )

    def _constant(self, node: Node) -> Any:
        if node.op == "call_module":
            return self._function(node)(self._constant(operand(node)))
        item = attributes.fetch(self._graph, node.target)
        return self._moved(item.detach()) if isinstance(item, Tensor) else item


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        raise CalibrationError(f"The model fails on a calibration sample. {summary(error)}") from error


def run(
    graph: GraphModule,
    samples: Sequence[Sample],
    visit: Visit,
    through: Through = in_float,
    end: str | None = None,
    device: torch.device = CPU,
    call: Compute | None = None,
    watched: Collection[Node] | None = None,
) -> None:
    """Show `visit` the `watched` values, or all, before the node named `end`. Each node's come in order."""
    for start in range(0, len(samples), _SAMPLES_AT_ONCE):
        Runner(graph, samples[start : start + _SAMPLES_AT_ONCE], through, device, call, watched).run_up_to(end, visit)


def peak_bytes(graph: GraphModule, sample: Sample, stops: Sequence[str]) -> int:
    """The most memory that one sample's values take at any of these nodes, which are in running order."""
    runner, most = Runner(graph, [sample], watched=()), 1
    for name in stops:
        runner.run_up_to(name)
        most = max(most, sum(leaf.nbytes for leaf in pytree.tree_leaves(runner.values) if isinstance(leaf, Tensor)))
    return most


def elements(node: Node) -> int:
    """How many a tensor had when it was exported."""
    sizes = value(node).shape if is_tensor(node) else [0]
    return math.prod(size if isinstance(size, int) else size.node.hint or 1 for size in sizes)
