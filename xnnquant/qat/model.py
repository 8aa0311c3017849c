"""`Training`: makes a copy of the user's model fake-quantize, in whatever loop runs it, and converts it."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from xnnquant.backend.targets import Call
from xnnquant.calibration.dataset import Dataset
from xnnquant.calibration.gains import Gain
from xnnquant.capture.exporting import (
    FORWARD,
    Model,
    Place,
    by_position,
    check_model,
    copy_model,
    example_call,
    export_graph,
    is_exported,
    plain_tensors,
)
from xnnquant.capture.reference import Reference
from xnnquant.config.settings import Settings
from xnnquant.errors import ConfigError
from xnnquant.graph import attributes
from xnnquant.graph.closeness import RUINED_DB
from xnnquant.graph.torch_private import may_be_joining, pytree, running_ddp
from xnnquant.observers.distributed import StepReducer
from xnnquant.observers.fake_quant import ActivationFakeQuant
from xnnquant.program.making import held_to
from xnnquant.program.program import Program
from xnnquant.program.truth import ask_the_model, require_faithful_export, rewriting_fault
from xnnquant.qat import interception, scoping
from xnnquant.qat.calibration import calibrate
from xnnquant.qat.conversion import converted
from xnnquant.qat.deployed import Deployed, Deployment, plain_torch
from xnnquant.qat.equalization import equalize_in_place
from xnnquant.qat.exported import ExportedModel
from xnnquant.qat.interception import Scope, Session
from xnnquant.qat.matching import Setting
from xnnquant.qat.simulation import Simulation
from xnnquant.qat.start import Start
from xnnquant.qat.state import CHECKPOINT_VERSION, QuantizationState
from xnnquant.qat.torch_private import in_backward


def prepare(
    model: Model,
    example_inputs: Any,
    settings: Settings,
    dynamic_shapes: Any,
    *,
    calibration: Iterable[Any] | None = None,
    place: Place | None = None,
) -> "Training":
    """With a `place`, the model is a part of a private copy, and goes on sharing its tensors with the other parts."""
    check_model(model)
    recovery = settings.recovery
    if calibration is None and (recovery.smooth or recovery.correct_bias or recovery.optimize_rounding):
        raise ConfigError(
            "In QAT, smoothing, bias correction and rounding need calibration=. Pass it, or leave them unset: "
            "training does their work."
        )
    if recovery.rotate:
        raise ConfigError("QAT cannot rotate: the model's own code would not follow. Leave Recovery's rotate unset.")
    example = example_call(model, example_inputs)
    dynamic_shapes = by_position(dynamic_shapes, model, *example)
    args, kwargs = pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().cpu().clone(), example)
    source: Any = export_graph(model, (), {}, None) if is_exported(model) else model
    live = copy_model(source, _tensors_and_their_holders(source) if place else None)
    gains = equalize_in_place(live, args, kwargs) if recovery.equalize and calibration is None else []
    deployment = Deployment(settings, (args, kwargs), dynamic_shapes, place, CHECKPOINT_VERSION)
    return Training(ExportedModel(live) if is_exported(model) else live, deployment, gains, calibration)


def _tensors_and_their_holders(model: nn.Module) -> dict[int, Any]:
    holders = [holder for module in model.modules() for holder in (module._parameters, module._buffers)]
    return {id(each): each for each in (*holders, *model.parameters(), *model.buffers(), *plain_tensors(model))}


def training_of(model: object) -> "Training | None":
    state = model._modules.get(scoping.STATE) if isinstance(model, nn.Module) else None
    return state.owner if isinstance(state, QuantizationState) else None


class Training:
    def __init__(
        self, model: nn.Module, deployment: Deployment, gains: list[Gain], calibration: Iterable[Any] | None
    ) -> None:
        self.model, self.deployment, self.gains = model, deployment, gains
        self.start: Start | None = None
        self._paths: dict[nn.Module, str] = {}  # the model's modules when it was last planned
        self._simulation: Simulation | None = None
        self._session: Session | None = None
        self._has_met_the_ranks = False
        self.state = QuantizationState(self)
        if calibration is None:
            deployed = deployment.plan(self._float_copy(), None, reviews=not deployment.place)
        else:
            self.start, deployed, self.gains = calibrate(self._float_copy(), deployment, calibration)
            self.state.freeze_norms()  # the integers and ranges were chosen for these statistics
        self._follow(deployed)

    def __getstate__(self) -> dict[str, Any]:
        """A session has hooks on one model's parameters. A simulation has operators, which cannot be pickled."""
        return vars(self) | {"_session": None, "_simulation": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Training":
        twin = memo[id(self)] = object.__new__(Training)
        vars(twin).update(copy.deepcopy(vars(self) | {"_session": None}, memo))
        return twin

    def _float_copy(self, *, lasts: bool = False) -> nn.Module:
        """The model as the user wrote it, on the CPU. Unless it `lasts` while training goes on, it shares memory."""
        modules = scoping.own_modules(self.model)
        tensors = (each for module in modules for each in (*module._parameters.values(), *module._buffers.values()))
        with plain_torch():
            owned = itertools.chain(tensors, plain_tensors(self.model))
            on_cpu: dict[int, Any] = {id(tensor): _on_cpu(tensor, lasts) for tensor in owned if tensor is not None}
            model = copy_model(self.model, on_cpu | {id(self): None, id(self.state): None})
        scoping.remove_scopes(model)
        return model.as_graph() if isinstance(model, ExportedModel) else model

    def _follow(self, deployed: Deployed | None = None) -> None:
        """Make the model simulate this graph, or else the one that it would be deployed as now."""
        with interception.outside_all_models(), plain_torch():
            deployed = deployed or self.deployment.plan(self._float_copy(), self.start)
            self._simulation = Simulation.of(deployed, self.model)
            self.state.adopt(deployed.placement)
        self._paths = scoping.own_modules(self.model)
        vars(self.model)["_modules"] = scoping.Children(
            [*(item for item in self.model._modules.items() if item[0] != scoping.STATE), (scoping.STATE, self.state)]
        )
        for module in [self.model] if isinstance(self.model, ExportedModel) else self._paths:
            scoping.add_scopes(self, module, self._simulation.code)
        self._begin_session(self._simulation)

    def _begin_session(self, simulation: Simulation) -> Session:
        fake_quants = self.state.fake_quants()
        self._session = session = Session(simulation, self.model, fake_quants)
        self._reduce = StepReducer([each for each in fake_quants.values() if isinstance(each, ActivationFakeQuant)])
        for path, names in simulation.weights.items():
            weight = attributes.fetch(self.model, path) if attributes.exists(self.model, path) else None
            if isinstance(weight, nn.Parameter) and weight.requires_grad:
                weight.register_post_accumulate_grad_hook(
                    functools.partial(_warn_if_float, weakref.ref(session), path, names)
                )
        return session

    def restart(self, start: Start | None, version: int) -> None:
        """Before a checkpoint's tensors are loaded, take on its form."""
        is_same = start.equals(self.start) if start else self.start is None and version == self.deployment.version
        if not is_same or scoping.own_modules(self.model) != self._paths:
            deployment = dataclasses.replace(self.deployment, version=version)
            deployed = deployment.plan(self._float_copy(), start)
            self.deployment, self.start = deployment, start
            self._follow(deployed)

    def _current_session(self, module: nn.Module) -> Session:
        """Submodules may have been replaced since the last call."""
        modules = scoping.own_modules(module)
        is_known = modules == self._paths if module is self.model else modules.keys() <= self._paths.keys()
        if self._simulation is None or (not is_known and scoping.own_modules(self.model) != self._paths):
            self._follow()
        self._take_the_first_ranks_start()
        return self._session or self._begin_session(self._simulation)  # type: ignore[arg-type]

    def _take_the_first_ranks_start(self) -> None:
        """Ranks may have calibrated on different samples, and DistributedDataParallel evens out only their tensors."""
        ddp = running_ddp() if self.start and not self._has_met_the_ranks and torch.is_grad_enabled() else None
        if ddp and not may_be_joining(ddp):
            self._has_met_the_ranks, starts = True, [self.start]
            dist.broadcast_object_list(starts, dist.get_global_rank(ddp.process_group, 0), ddp.process_group)
            self.restart(starts[0], self.deployment.version)

    def run(self, method: scoping.ScopedMethod, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call of one of the model's modules, from anywhere."""
        module = method.__self__
        with scoping.with_spare_statistics(module) if in_backward() else contextlib.nullcontext():
            if interception.is_replaying():
                return method.__wrapped__(*args, **kwargs)
            outer = next(
                (each for each in reversed(interception.running_scopes()) if each.session is self._session), None
            )
            session = outer.session if outer else self._current_session(module)
            if module not in self._paths:  # it has been taken out of the model
                return method.__wrapped__(*args, **kwargs)
            is_whole = module is self.model and method.name == "forward"
            if is_whole:
                session.uses.clear()
            if not outer:
                self.state.refreeze()
            setting = Setting(not module._modules, not is_whole and (not outer or outer.setting.is_direct), set())
            with interception.intercepting(Scope(session, self._paths[module], setting)):
                result = method.__wrapped__(*args, **kwargs)
            if not outer:
                self._reduce()
            return result

    def run_exported(self, inputs: list[Any]) -> Any:
        model: Any = self.model
        session, is_frozen = interception.running_scopes()[-1].session, bool(self.state.frozen_norms[-1])
        formulas, mode = session.simulation.formulas, (model.training, is_frozen)
        with interception.outside_all_models():
            if mode not in formulas:
                formulas[mode] = model.as_formula(session.simulation.sites, frozen_norms=is_frozen)
            return formulas[mode](inputs, session.new_run())

    def convert(self) -> Program:
        """It is held to the model's own code, with the weights as they have trained."""
        with interception.outside_all_models():
            deployed = self.deployment.plan(model := self._float_copy(lasts=True), self.start)
            exported = {FORWARD: dataclasses.replace(deployed.captured, graph=deployed.exported)}
            reference = Reference(deployed.exported if is_exported(model) else model, is_private=True)
            reference.fit_to(deployed.captured.signature, Call(FORWARD, deployed.captured.example))
            truth = ask_the_model(reference, {FORWARD: deployed.captured}, Dataset())
            require_faithful_export(truth, reference, exported)
            method, fault = converted(deployed, self.state.fake_quants().values(), self.deployment.settings), None
            if self.start:  # it corrects the float graph's biases too, so only the graph without it is exact
                plain = self.deployment.plan(model, Start()).captured
                fault = rewriting_fault(truth, {FORWARD: plain}, {FORWARD: method.graph})
                truth = dataclasses.replace(truth, same_db=RUINED_DB)
            program = held_to(truth, {FORWARD: method}, self.deployment.settings, list(self.gains))
        program.fault = fault or program.fault
        return program


def _on_cpu(tensor: Tensor, copies: bool) -> Tensor:
    plain = tensor.detach().to("cpu", copy=copies)
    return nn.Parameter(plain, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else plain


def _warn_if_float(find_session: "weakref.ref[Session]", path: str, fake_quants: list[str], _: Tensor) -> None:
    """Runs when a weight gets its gradient. No interception sees a loop that reads the weight itself."""
    if (session := find_session()) and session.rounded_weights.isdisjoint(fake_quants):
        session.warn_once(
            path.rpartition(".")[0],
            f"{path!r} is training in float, and will be deployed quantized. It is not used as the model's forward "
            "uses it in eval mode. Call its module, in place of reading its weight.",
        )
