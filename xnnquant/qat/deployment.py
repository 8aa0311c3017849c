"""The graph that a model in training will be deployed as, with a place for each fake quantizer."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from xnnquant import migrations
from xnnquant.annotation import pipeline
from xnnquant.annotation.modes import switch_to_eval
from xnnquant.annotation.observers.fake_quant import ActivationFakeQuant
from xnnquant.annotation.planning import planner
from xnnquant.annotation.planning.annotation import place_fake_quants
from xnnquant.annotation.planning.automatic import make_lone_patch_convs_dynamic
from xnnquant.annotation.rewrites import affine, fold_norms, rewrite
from xnnquant.capture.exporting import Captured, Place, capture_as_is, in_mode, is_exported
from xnnquant.config.settings import Settings
from xnnquant.graph import attributes, marks
from xnnquant.graph.editing import tidy
from xnnquant.graph.tracing import exclusively
from xnnquant.qat.calls import Recorder, mark_counterparts
from xnnquant.qat.start import Start, apply_start, hold_weights, named_nodes


class Deployed:
    """A planned graph with a start written into it. It keeps the arithmetic on its weights."""

    def __init__(self, planned: Captured, exported: GraphModule, recorder: Recorder, start: Start | None) -> None:
        """`exported` is the `planned` graph before any rewrite. Both stay as they are."""
        self.planned, self.exported, self.recorder = planned, exported, recorder
        with plain_torch():
            self.captured = planned.copy()
            self.nodes = named_nodes(self.captured.graph)
            if start:
                apply_start(self.captured.graph, self.nodes, start)
            self.placement = place_fake_quants(self.captured.graph, train_all=True)
        if start:
            hold_weights(self.nodes, self.placement, start)
            for fake_quant in self.placement.fake_quants():
                if isinstance(fake_quant, ActivationFakeQuant):
                    fake_quant.hold()


@dataclass(frozen=True)
class Deployment:
    """All that `prepare_qat` was told of the program."""

    settings: Settings
    example: tuple[tuple[Any, ...], dict[str, Any]]
    dynamic_shapes: Any
    place: Place | None = None
    version: int = 1  # of the checkpoint whose form the graph has, which loading an earlier one changes

    @exclusively
    def plan(self, model: nn.Module, start: Start | None, *, reviews: bool = False) -> Deployed:
        """`model` is a private float copy on the CPU."""
        with plain_torch():
            recorder = Recorder()
            captured = self._capture(model, recorder)
            graph = captured.graph
            migrations.select_as_trained(graph, self.version)
            exported = []

            def remember_and_deploy(graph: GraphModule) -> None:
                switch_to_eval(graph)
                migrations.plan_as_trained(graph, self.version, has_start=bool(start))
                exported.append(attributes.copy_graph(graph))

            pipeline.plan(self.settings, [graph], trainable=True, reviews=reviews, before_rewrites=remember_and_deploy)
            fold_norms(graph)
            if not migrations.predates_folding(self.version, has_start=bool(start)):
                _finish_folding(graph)
            tidy(graph)
        return Deployed(captured, exported[0], recorder, start)

    def _capture(self, model: nn.Module, recorder: Recorder) -> Captured:
        if is_exported(model):  # its calls are its nodes
            captured = capture_as_is(model, *self.example, self.dynamic_shapes)
        else:
            with in_mode(model, training=False), recorder.watching(model):
                captured = capture_as_is(model, *self.example, self.dynamic_shapes)
            mark_counterparts(captured.graph)
        return self.place.apply(captured) if self.place else captured


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Whatever the training loop has switched on around us."""
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        yield


def _finish_folding(graph: GraphModule) -> None:
    """What post-training quantization does once its batch norms are folded, so that both deploy the same operators."""
    marks.mark_constants(graph)
    affine.fold_scales_and_shifts(graph)
    make_lone_patch_convs_dynamic(graph)
    rewrite(graph, trainable=True)
    planner.plan(graph, all_embeddings=True)
