"""A program under other selectors, made from one that is built. It keeps that one's rescaling and its ranges."""

from collections.abc import Mapping
from typing import cast

import torch
from torch.fx import GraphModule

from xnnquant.capture.exporting import FORWARD
from xnnquant.config.selectors import Config, direct_choice
from xnnquant.config.settings import Settings
from xnnquant.deploy.build import program_from
from xnnquant.deploy.program import Program
from xnnquant.deploy.verification.truth import Truth
from xnnquant.engine import ptq
from xnnquant.engine.algorithms import smoothquant, weights
from xnnquant.engine.calibration.dataset import Dataset
from xnnquant.engine.calibration.half_limits import keep_unsafe_operators_float32
from xnnquant.engine.calibration.judge import Graphs
from xnnquant.engine.search.configs import is_int8
from xnnquant.engine.search.observing_again import observed_like
from xnnquant.engine.search.selectable import give_selectors, selected_by


class Amendment:
    """From the `earlier` program's selectors to those of `settings`."""

    def __init__(self, earlier: Program, settings: Settings, dataset: Dataset) -> None:
        self._earlier = earlier
        self._settings = settings
        self._dataset = dataset
        self._old = earlier.settings.selectors.module_names
        self._new = settings.selectors.module_names
        self._changed: Mapping[str, Config] = {
            str(name): config for name, config in self._new.items() if (name, config) not in self._old.items()
        }
        self._choices = [direct_choice(name, config) for name, config in self._changed.items()]

    @property
    def is_possible(self) -> bool:
        """Nothing may become static, since rewrites have to prepare for that. A dropped selector could make it so."""
        if self._old.keys() - self._new.keys() or any(choice.asks_for_static for choice in self._choices):
            return False
        graph = self._earlier.methods[FORWARD].source.graph
        return self._earlier.observed is not None and self._changed.keys() <= selected_by(graph).keys()

    @property
    def needs_rounding(self) -> bool:
        """Int8 does well enough without GPTQ."""
        return any(choice.scheme and not is_int8(choice.scheme) for choice in self._choices)

    @torch.no_grad()
    def program(self, truth: Truth, *, rounds_again: bool) -> Program:
        """Without `rounds_again`, the layers that stay as they are keep their integers and biases."""
        earlier = self._earlier
        settings = self._settings
        source = earlier.methods[FORWARD].source.copy()
        graph = source.graph
        give_selectors(graph, self._changed, settings)
        if any(choice.is_half for choice in self._choices):
            keep_unsafe_operators_float32(graph, self._dataset.fitted, is_strict=settings.strict)
        smoothquant.undo_idle_multiplies(graph)
        plain = {node.name for node in graph.graph.nodes} if rounds_again else ()
        known = cast(GraphModule, earlier.observed)  # as `is_possible` has found
        observed: Graphs = {FORWARD: observed_like(graph, known, self._dataset, settings, plain)}
        gains = [
            gain
            for gain in earlier.gains
            if gain.technique not in weights.TECHNIQUES or not (rounds_again or gain.layer in self._changed)
        ]
        if rounds_again:
            observed, rounded = ptq.refine(observed, self._dataset, settings.with_recovery(check_ranges=False))
            gains += rounded
        return program_from({FORWARD: source}, observed, gains, self._dataset, truth, settings)
