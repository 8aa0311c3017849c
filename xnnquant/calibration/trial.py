"""A planned float graph run as if it were quantized, so that a change of plan can be tried without converting."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node, map_arg

from xnnquant.calibration.gains import decibels
from xnnquant.calibration.gradients import answers
from xnnquant.calibration.simulation import Rounding, rounding_of, static_rounding
from xnnquant.capture.signature import Flat
from xnnquant.graph.running import watch
from xnnquant.graph.torch_private import pytree
from xnnquant.observers.fake_quant import ActivationFakeQuant, FakeQuant, PassThroughFakeQuant
from xnnquant.planning.annotation import Placement, place_fake_quants

_RANGE_SAMPLES = 4
_HEADROOM = 1.1  # the real ranges come from more samples


class Trials:
    """Ranges are the extremes of a few samples, the judging ones among them, and weights are rounded plainly."""

    def __init__(self, module: GraphModule, samples: Sequence[Flat], judged_on: Sequence[Flat]) -> None:
        self.module, self.judged_on, self._answers = module, judged_on, answers(module)
        self._extremes: dict[str, Tensor] = {}
        self._expected: list[dict[str, Tensor]] = []
        is_static = any(isinstance(each, ActivationFakeQuant) for each in self.placement().fake_quants())
        for sample in [*samples[: _RANGE_SAMPLES * is_static], *judged_on]:
            self._expected.append({})
            watch(module, sample, self._see if is_static else self._keep)
        del self._expected[: -len(judged_on)]

    def _keep(self, name: str, value: Any) -> None:
        if any(name == node.name for node in self._answers):
            self._expected[-1][name] = value

    def _see(self, name: str, value: Any) -> None:
        self._keep(name, value)
        if isinstance(value, Tensor) and value.is_floating_point() and value.numel():
            low, high = value.aminmax()
            self._extremes[name] = torch.stack([-low, high]).maximum(self._extremes.get(name, low.new_zeros(2)))

    def placement(self) -> Placement:
        return place_fake_quants(self.module, train_all=False)

    def rounding(self, source: Node, fake_quant: FakeQuant) -> Rounding:
        if not isinstance(fake_quant, ActivationFakeQuant) or isinstance(fake_quant, PassThroughFakeQuant):
            return rounding_of(fake_quant)
        below, above = self._extremes.get(source.name, torch.zeros(2)) * _HEADROOM
        if not (below + above).isfinite():  # conversion returns such an operator to float
            return lambda tensor: tensor
        low, high = torch.stack([-below, above]).clamp(*fake_quant.clip or (-torch.inf, torch.inf))
        return static_rounding(fake_quant.grid, low, high)

    def sqnr(self) -> float:
        """Of the worst output, under the graph's present decisions."""
        placement, trials = self.placement(), self
        powers = {node.name: torch.zeros(2, dtype=torch.float64) for node in self._answers}

        class Rounder(Interpreter):
            def fetch_args_kwargs_from_env(self, node: Node) -> Any:
                def read(source: Node) -> Any:
                    fake_quant = None if source in placement.outputs else placement.edges.get((source, node))
                    return trials.rounding(source, fake_quant)(self.env[source]) if fake_quant else self.env[source]

                return map_arg((node.args, node.kwargs), read)

            def run_node(self, node: Node) -> Any:
                result = super().run_node(node)
                if fake_quant := placement.outputs.get(node):
                    result = trials.rounding(node, fake_quant)(result)
                if node.name in expected and expected[node.name].shape == result.shape:
                    exact = expected[node.name]
                    pair = torch.stack([exact, (result - exact).nan_to_num(1e15, 1e15, 1e15)]).where(
                        exact.isfinite(), 0
                    )
                    powers[node.name] += pair.double().square().reshape(2, -1).sum(1)
                return result

        for sample, expected in zip(self.judged_on, self._expected, strict=True):  # noqa: B007  (`Rounder` reads it)
            Rounder(self.module).run(*pytree.tree_map_only(Tensor, Tensor.clone, sample), enable_io_processing=False)
        return min((decibels(*pair) for pair in powers.values() if pair[1]), default=torch.inf)
