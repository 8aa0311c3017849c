"""The graph that a model in training will be deployed as, with a place for each fake quantizer."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node

from xnnquant import migrations, pipeline
from xnnquant.capture.exporting import Captured, Place, capture_as_is, in_mode, is_exported
from xnnquant.config.settings import Settings
from xnnquant.errors import FileFormatError
from xnnquant.graph import attributes, marks
from xnnquant.graph.editing import tidy
from xnnquant.graph.tracing import takes_turns
from xnnquant.observers.fake_quant import ActivationFakeQuant
from xnnquant.planning import planner
from xnnquant.planning.annotation import Placement, place_fake_quants
from xnnquant.planning.automatic import make_lone_patch_convs_dynamic
from xnnquant.qat.recording import Recording, mark_counterparts, recording
from xnnquant.qat.rescaling import apply_start, hold_weights
from xnnquant.qat.start import Start, named_nodes
from xnnquant.rewrites import affine, fold_norms, rewrite
from xnnquant.training.modes import switch_to_eval


@dataclass(frozen=True)
class Deployed:
    captured: Captured  # its graph is planned, and keeps the arithmetic on its weights
    exported: GraphModule  # the same before any rewrite
    recording: Recording
    nodes: dict[str, Node]  # by their names in a `Start`
    placement: Placement


@dataclass(frozen=True)
class Deployment:
    """All that `prepare_qat` was told of the program."""

    settings: Settings
    example: tuple[tuple[Any, ...], dict[str, Any]]
    dynamic_shapes: Any
    place: Place | None = None
    version: int = 1  # of the checkpoint whose form the graph has, which loading an earlier one changes

    @takes_turns
    def plan(self, model: nn.Module, start: Start | None, *, reviews: bool = False) -> Deployed:
        """`model` is a private float copy on the CPU."""
        with plain_torch():
            captured, calls = self._capture(model)
            graph, exported, is_version_1 = captured.graph, [], self.version == 1 and not start

            def remember_and_deploy(graph: GraphModule) -> None:
                switch_to_eval(graph)
                if is_version_1:
                    migrations.keep_patch_convs_static(graph)
                exported.append(attributes.copy_graph(graph))

            pipeline.plan(self.settings, [graph], trainable=True, reviews=reviews, before_rewrites=remember_and_deploy)
            fold_norms(graph)
            if not is_version_1:
                _finish_folding(graph)
            tidy(graph)
            nodes = named_nodes(graph)
            if start:
                _require_operators(start, nodes)
                apply_start(graph, nodes, start)
            placement = place_fake_quants(graph, train_all=True)
        if start:
            hold_weights(nodes, placement, start)
            for fake_quant in placement.fake_quants():
                if isinstance(fake_quant, ActivationFakeQuant):
                    fake_quant.hold()
        return Deployed(captured, exported[0], calls, nodes, placement)

    def _capture(self, model: nn.Module) -> tuple[Captured, Recording]:
        if is_exported(model):  # its calls are its nodes
            captured, calls = capture_as_is(model, *self.example, self.dynamic_shapes), Recording()
        else:
            with in_mode(model, training=False), recording(model) as calls:
                captured = capture_as_is(model, *self.example, self.dynamic_shapes)
            mark_counterparts(captured.graph)
        return self.place.apply(captured) if self.place else captured, calls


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


def _require_operators(start: Start, nodes: dict[str, Node]) -> None:
    if missing := sorted((start.tensors.keys() | start.precisions.keys()) - nodes.keys()):
        raise FileFormatError(
            f"This model lacks {missing[0]!r}, which was calibrated. After calibration=, load a checkpoint only into "
            "the model that it was made from, and replace submodules before prepare_qat."
        )
