"""`QATModel`: the user's model with fake quantization, for an ordinary training loop."""

import itertools
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from xnnquant import pipeline
from xnnquant.capture.exporting import (
    Captured,
    Model,
    Place,
    by_position,
    capture_as_is,
    check_model,
    copy_model,
    example_call,
    export_graph,
    in_mode,
    is_exported,
    plain_tensors,
)
from xnnquant.config.settings import Settings
from xnnquant.errors import ConfigError, FileFormatError, warn
from xnnquant.graph import attributes
from xnnquant.graph.torch_private import pytree
from xnnquant.observers.distributed import StepReducer
from xnnquant.observers.fake_quant import ActivationFakeQuant, FakeQuant, PassThroughFakeQuant
from xnnquant.planning.annotation import Placement, place_fake_quants
from xnnquant.program.method import Method
from xnnquant.program.program import FORWARD, Program
from xnnquant.qat.equalization import equalize_in_place
from xnnquant.qat.matching import Template
from xnnquant.qat.portable_placement import PortablePlacement
from xnnquant.qat.proxy import Proxy
from xnnquant.qat.traces import Traces
from xnnquant.report.review import warn_of_a_poor_result
from xnnquant.training.modes import switch_to_eval

CHECKPOINT_VERSION = 1
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class _QuantizationState(nn.Module):
    """What QAT adds to the model's `state_dict`. Its keys are layer names, which outlast changes to the graph."""

    version: Tensor
    frozen_norms: Tensor  # one flag for each batch norm module, and a last one for those inside a graph

    def __init__(self, fake_quants: list[FakeQuant], frozen_norms: list[bool]) -> None:
        super().__init__()
        self.register_buffer("version", torch.tensor(CHECKPOINT_VERSION))
        self.register_buffer("frozen_norms", torch.tensor([*frozen_norms, False], dtype=torch.uint8))
        for fake_quant in fake_quants:
            self.add_module(fake_quant.name.replace(".", "-"), fake_quant)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if (version := int(state_dict.get(f"{prefix}version", 0))) > CHECKPOINT_VERSION:
            raise FileFormatError(
                f"This QAT checkpoint has version {version}, and this xnnquant reads up to {CHECKPOINT_VERSION}. "
                "Upgrade xnnquant."
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class QATModel(Proxy):
    """Has the submodules and parameters of a copy of the model, under their own names, and runs traces of it."""

    def __init__(
        self, model: Model, example_inputs: Any, settings: Settings, dynamic_shapes: Any, place: Place | None = None
    ) -> None:
        """With a `place`, the model is a part of a private copy, and may share tensors with the other parts."""
        check_model(model)
        recovery = settings.recovery
        if recovery.smooth or recovery.correct_bias or recovery.optimize_rounding:
            raise ConfigError(
                "In QAT, training does the work of smoothing, bias correction and rounding. Leave them unset."
            )
        is_graph = is_exported(model)
        live: Any = model if place else copy_model(export_graph(model, (), {}, None) if is_graph else model)
        super().__init__(live)
        self._follow()
        self._parameters, self._buffers = live._parameters, live._buffers
        self._non_persistent_buffers_set = live._non_persistent_buffers_set
        self._settings, self._place = settings, place
        example = example_call(model, example_inputs)
        self._dynamic_shapes = by_position(dynamic_shapes, model, *example)
        args, kwargs = pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().cpu().clone(), example)
        self._example = args, kwargs
        self._gains = equalize_in_place(live, args, kwargs) if recovery.equalize else []
        captured, template, placement = self._plan(reviews=not place)
        fake_quants = [each for each in placement.fake_quants() if not isinstance(each, PassThroughFakeQuant)]
        frozen = [live.training and not norm.training for norm in self._norms()]
        self.xnnquant = _QuantizationState(fake_quants, frozen).to(attributes.device_of(live))
        self._reduce = StepReducer([each for each in fake_quants if isinstance(each, ActivationFakeQuant)]).forward
        self._traces = Traces(template, PortablePlacement.of(captured.graph, placement), place.prefix if place else "")
        self.training = is_graph or live.training
        self.xnnquant.train(self.training)
        self.register_load_state_dict_post_hook(_refreeze)

    def _follow(self) -> None:
        self._modules.update(self._float._modules)

    def _norms(self) -> list[nn.Module]:
        return [module for module in self._float.modules() if isinstance(module, _NORMS)]

    def _plan(self, reviews: bool = False) -> tuple[Captured, Template, Placement]:
        """The graph to deploy, made from a CPU copy of the current weights, and new fake quantizers for it."""
        tensors = itertools.chain(self._float.parameters(), self._float.buffers(), plain_tensors(self._float))
        on_cpu: dict[int, Any] = {id(tensor): _cpu_copy(tensor) for tensor in tensors}
        model = copy_model(self._float, on_cpu)
        with in_mode(model, training=False):
            captured = capture_as_is(model, *self._example, self._dynamic_shapes)
        captured, templates = self._place.apply(captured) if self._place else captured, []

        def remember_and_deploy(graph: GraphModule) -> None:
            templates.append(Template.of(graph))
            switch_to_eval(graph)

        pipeline.plan(
            self._settings, [captured.graph], trainable=True, reviews=reviews, before_rewrites=remember_and_deploy
        )
        return captured, templates[0], place_fake_quants(captured.graph, train_all=True)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self._float.train(mode)  # the model's own override, if it has one
        self.xnnquant.train(mode)
        _refreeze(self)
        return self

    def _freeze_norms(self) -> None:
        self.xnnquant.frozen_norms.fill_(1)
        _refreeze(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        frozen = is_exported(self._float) and bool(self.xnnquant.frozen_norms[-1])
        trace = self._traces.find(self._float, args, kwargs, training=self.training, frozen_norms=frozen)
        outputs = trace(args, kwargs)
        self._reduce()
        return outputs

    def _convert(self) -> Program:
        program = Program({FORWARD: self._converted_method()}, self._settings, [], list(self._gains))
        warn_of_a_poor_result(program)
        return program

    def _converted_method(self) -> Method:
        with torch.autocast("cpu", enabled=False):
            captured, _, placement = self._plan()
            trained = {str(each.name): each for each in self.xnnquant.children()}
            for fake_quant in placement.fake_quants():
                if fake_quant.name in trained:
                    fake_quant.load_state_dict(trained[fake_quant.name].state_dict())
            in_float = captured.copy()  # for verification and the report
            observed = pipeline.observe(self._settings, captured.graph, placement).eval()
            _calibrate_eval_only_ranges(observed, placement, captured)
            return Method(pipeline.convert(observed), in_float)


def _cpu_copy(tensor: Tensor) -> Tensor:
    plain = tensor.detach().to("cpu", copy=True)
    return nn.Parameter(plain, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else plain


def _refreeze(model: QATModel, *_: object) -> None:
    for norm, is_frozen in zip(model._norms(), model.xnnquant.frozen_norms.tolist(), strict=False):
        if is_frozen:
            norm.eval()


def _calibrate_eval_only_ranges(observed: Any, placement: Placement, captured: Captured) -> None:
    """Training never reaches a branch that only eval mode runs, so the example inputs give it its ranges."""
    fake_quants = [
        each
        for each in placement.fake_quants()
        if isinstance(each, ActivationFakeQuant) and not isinstance(each, PassThroughFakeQuant)
    ]
    if 0 < len(unseen := [fake_quant.name for fake_quant in fake_quants if not fake_quant.has_data]) < len(fake_quants):
        warn(
            f"Training never reached {', '.join(map(repr, unseen[:3]))}{', ...' * (len(unseen) > 3)}, so the example "
            "inputs alone set those ranges. Before converting, call the model in eval mode on some real samples."
        )
        for fake_quant in fake_quants:
            fake_quant.enable_observer(not fake_quant.has_data)
        captured.signature.call(attributes.runnable_copy(observed), captured.example)
