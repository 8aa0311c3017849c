"""`Training`: makes a copy of the user's model fake-quantize, in whatever loop runs it."""

import contextlib
import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from xnnquant import migrations
from xnnquant.annotation.observers.distributed import StepReducer
from xnnquant.annotation.observers.fake_quant import ActivationFakeQuant, FakeQuant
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
from xnnquant.capture.widening import other_dtypes
from xnnquant.config.settings import Settings
from xnnquant.deploy.program import Program
from xnnquant.engine.calibration.dataset import Dataset
from xnnquant.engine.calibration.gains import Gain
from xnnquant.engine.measure.comparison import least_sqnr
from xnnquant.engine.measure.forms import Form
from xnnquant.errors import ConfigError
from xnnquant.graph.torch_private import may_be_joining, pytree, running_ddp
from xnnquant.qat import checks, peft, scoping
from xnnquant.qat.calibration import Calibrated, calibrate, equalize_in_place
from xnnquant.qat.conversion import Conversion
from xnnquant.qat.deployment import Deployed, Deployment, plain_torch
from xnnquant.qat.formulas import ExportedModel
from xnnquant.qat.interception import Scope, Session, intercepting, outside_all_models, running
from xnnquant.qat.placement import Simulation, simulation_of
from xnnquant.qat.recent_calls import RecentCalls
from xnnquant.qat.start import Start
from xnnquant.qat.state import PLAIN_VERSION, QuantizationState, Watch
from xnnquant.qat.torch_private import in_backward
from xnnquant.runtime.targets import Call

_SCORED = 8
_STALE_DB = 3.0  # twice the noise that the calibration had


def prepare(
    model: Model,
    example_inputs: Any,
    settings: Settings,
    dynamic_shapes: Any,
    *,
    calibration: Iterable[Any] | None = None,
) -> "Training":
    training = new_training(model, example_inputs, settings, dynamic_shapes, gets_a_start=calibration is not None)
    deployed = training.begin(calibration, reviews=True)
    if isinstance(model, nn.Module) and not is_exported(model):
        checks.require_true_copy(model, deployed)
        peft.keep_state_with_adapters(training.model)
    return training


def new_training(
    model: Model,
    example_inputs: Any,
    settings: Settings,
    dynamic_shapes: Any,
    *,
    gets_a_start: bool,
    place: Place | None = None,
) -> "Training":
    """It has yet to begin. With a `place`, the model is a part of a private copy, and goes on sharing its tensors."""
    check_model(model)
    recovery = settings.recovery
    if not gets_a_start and (recovery.smooth or recovery.correct_bias or recovery.optimize_rounding):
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
    gains = equalize_in_place(live, args, kwargs) if recovery.equalize and not gets_a_start else []
    deployment = Deployment(settings, (args, kwargs), dynamic_shapes, place, PLAIN_VERSION)
    return Training(ExportedModel(live) if is_exported(model) else live, deployment, gains)


def _tensors_and_their_holders(model: nn.Module) -> dict[int, Any]:
    holders = [holder for module in model.modules() for holder in (module._parameters, module._buffers)]
    return {id(each): each for each in (*holders, *model.parameters(), *model.buffers(), *plain_tensors(model))}


def training_of(model: object) -> "Training | None":
    state = peft.holder_of(model)._modules.get(scoping.STATE) if isinstance(model, nn.Module) else None
    return state.owner if isinstance(state, QuantizationState) else None


class Training:
    _has_its_example = True  # a pickle has zeros in its place

    def __init__(self, model: nn.Module, deployment: Deployment, gains: list[Gain]) -> None:
        self.model, self.deployment, self.gains = model, deployment, gains
        self.start: Start | None = None
        self._dataset, self._first_sqnr = Dataset(), -math.inf  # of the calibration
        self._paths: dict[nn.Module, str] = {}  # the model's modules when it was last planned
        self._simulation: Simulation | None = None
        self._session: Session | None = None
        self._extra_inputs, self._has_met_the_ranks = checks.ExtraInputs(), False
        self._recent_calls = RecentCalls()
        self.state = QuantizationState(self)

    def begin(self, calibration: Iterable[Any] | Dataset | None, *, reviews: bool = False) -> Deployed:
        """Plan for the weights as they are now, with new ranges."""
        with outside_all_models(), plain_torch():
            if calibration is not None:
                return self.begin_from(calibrate(self.float_copy(), self.deployment, calibration))
            deployed = self.deployment.plan(self.float_copy(), None, reviews=reviews)
        self.start = None
        self._has_met_the_ranks = False
        self._follow(deployed, keeps_ranges=False)
        return deployed

    def begin_from(self, calibrated: Calibrated) -> Deployed:
        self.start, deployed, self.gains, self._first_sqnr, self._dataset = calibrated
        self.state.freeze_norms()  # the integers and ranges were chosen for these statistics
        self._has_met_the_ranks = False
        self._follow(deployed, keeps_ranges=False)
        return deployed

    def __getstate__(self) -> dict[str, Any]:
        """A session has hooks on one model's parameters, and a simulation has operators. Samples may be private."""
        zeros = pytree.tree_map_only(Tensor, torch.zeros_like, self.deployment.example)
        return vars(self) | {
            "deployment": dataclasses.replace(self.deployment, example=zeros),
            "_has_its_example": False,
            "_dataset": Dataset(),
            "_extra_inputs": checks.ExtraInputs(),
            "_recent_calls": None,
            "_session": None,
            "_simulation": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _recent_calls=RecentCalls())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Training":
        """A copy may be an average of the weights that train here, so it learns of the same inputs."""
        twin = memo[id(self)] = object.__new__(Training)
        names = "deployment", "_has_its_example", "_simulation", "_dataset", "_extra_inputs"
        shared = {name: getattr(self, name) for name in names}
        shared["_recent_calls"] = copy.deepcopy(self._recent_calls, memo)
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo) | shared)
        return twin

    def cpu_copy(self, left_out: Iterable[object] = (), *, lasts: bool = False) -> nn.Module:
        """In float32. Unless it `lasts` while training goes on, it shares memory."""
        modules, dtypes = scoping.own_modules(self.model), other_dtypes(self.model)
        tensors = (each for module in modules for each in (*module._parameters.values(), *module._buffers.values()))
        with plain_torch():
            owned = itertools.chain(tensors, plain_tensors(self.model))
            on_cpu: dict[int, Any] = {
                id(tensor): _on_cpu(tensor, dtypes, lasts) for tensor in owned if tensor is not None
            }
            on_cpu[id(self._recent_calls)] = RecentCalls()  # our own calls of the copy are no batches of training
            return copy_model(self.model, on_cpu | dict.fromkeys(map(id, left_out)))

    def float_copy(self, *, lasts: bool = False) -> nn.Module:
        """The model as the user wrote it."""
        model = self.cpu_copy([self, self.state], lasts=lasts)
        scoping.remove_scopes(model)
        return model.as_graph() if isinstance(model, ExportedModel) else model

    def trained_answers(
        self, calls: Sequence[Call], written: Sequence[int] = (), rounds: Callable[[FakeQuant], bool] = lambda _: True
    ) -> checks.Answers:
        """Of the prepared model in eval mode, with the fake quantizers that `rounds` picks. A copy gives them."""
        twin = self.cpu_copy().cpu()
        for each in twin.modules():
            if isinstance(each, FakeQuant):
                each.disable_observer()
                each.enable_fake_quant(rounds(each))
        return Reference(twin, is_private=True).answers({FORWARD: self._signature}, calls, {FORWARD: written})

    def _follow(self, deployed: Deployed | None = None, *, keeps_ranges: bool = True) -> None:
        """Make the model simulate this graph, or else the one that it would be deployed as now."""
        with outside_all_models(), plain_torch():
            deployed = deployed or self.deployment.plan(self.float_copy(), self.start)
            self._simulation, self._signature = simulation_of(deployed, self.model), deployed.captured.signature
            self.state.adopt(deployed.placement, keeps_ranges=keeps_ranges)
        self._paths = scoping.own_modules(self.model)
        children = dict((holder := peft.holder_of(self.model))._modules.items())
        children.pop(scoping.STATE, None)  # it comes last, so that a checkpoint's weights are loaded before it
        vars(holder)["_modules"] = scoping.Children(children | {scoping.STATE: self.state})
        for module in [self.model] if isinstance(self.model, ExportedModel) else self._paths:
            scoping.add_scopes(self, module, self._simulation.code)
        self.watch = Watch(self.model, self.state, self._simulation.weights)
        self._begin_session(self._simulation)

    def _begin_session(self, simulation: Simulation) -> Session:
        fake_quants = self.state.fake_quants()
        self._session = session = Session(simulation, self.model, fake_quants)
        self._reduce = StepReducer([each for each in fake_quants.values() if isinstance(each, ActivationFakeQuant)])
        return session

    def restart(self, start: Start | None, form: int, *, has_clipped_weights: bool = False) -> None:
        """Before a checkpoint's tensors are loaded, take on its form."""
        deployment = dataclasses.replace(self.deployment, version=form)
        is_same = start.equals(self.start) if start else self.start is None
        if not is_same or has_clipped_weights or form != self.deployment.version or self._has_other_modules():
            deployed = deployment.plan(self.float_copy(), start)
            if has_clipped_weights:
                migrations.pull_in_clipped_weights(deployed.captured.graph, deployed.placement)
            self.deployment, self.start = deployment, start
            self._follow(deployed)

    def _has_other_modules(self) -> bool:
        return scoping.own_modules(self.model) != self._paths

    def _catch_up(self, module: nn.Module) -> None:
        """Since the last call, submodules or weights may have been replaced."""
        is_new = module is self.model or not scoping.own_modules(module).keys() <= self._paths.keys()
        if is_changed := is_new and self._has_other_modules():
            peft.refuse_adapters_without_their_state(self.model)
            changed = scoping.own_modules(self.model).keys() ^ self._paths.keys()
            is_stale = bool(self.start) and any(list(each.parameters(recurse=False)) for each in changed)
        else:
            is_stale = self.watch.finds_other_weights(self._has_outgrown_its_ranges)
        if is_stale:
            self.begin(self._dataset if self._dataset.fitted else None)
        elif is_changed or self._simulation is None:  # as after pickling
            self._follow()

    def _has_outgrown_its_ranges(self) -> bool:
        calls = [each.call for each in self._dataset.judging[:_SCORED]]
        with outside_all_models():
            forms = list(map(Form, self._signature.output_names))
            without_ranges = self.trained_answers(calls, rounds=lambda each: not isinstance(each, ActivationFakeQuant))
            found = least_sqnr(forms, without_ranges, self.trained_answers(calls))
            return bool(calls) and found < self._first_sqnr - _STALE_DB

    def _current_session(self, module: nn.Module) -> Session:
        if not in_backward():
            self._catch_up(module)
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
            if running.is_replaying:
                return method.__wrapped__(*args, **kwargs)
            outer = next((each for each in reversed(running.scopes) if each.session is self._session), None)
            session = outer.session if outer else self._current_session(module)
            if module not in self._paths:  # it has been taken out of the model
                return method.__wrapped__(*args, **kwargs)
            is_whole = module is self.model and method.name == "forward"
            if is_whole:
                session.begin_call()
                self._recent_calls.note(args, kwargs, trains=module.training and torch.is_grad_enabled())
                if torch.is_grad_enabled():
                    self._extra_inputs.note(method.__wrapped__, self.deployment.example, args, kwargs)
            if not outer:
                self.state.refreeze()
            is_direct = not is_whole and (not outer or outer.is_direct)
            with intercepting(Scope(session, self._paths[module], not module._modules, is_direct)):
                result = method.__wrapped__(*args, **kwargs)
            if is_whole and module.training:
                session.require_rounded(session.read_weights)
            if not outer:
                self._reduce()
                if module.training:
                    self.watch.count_a_step()
            return result

    def run_exported(self, inputs: list[Any]) -> Any:
        model: Any = self.model
        session, is_frozen = running.scopes[-1].session, bool(self.state.frozen_norms[-1])
        formulas, mode = session.formulas, (model.training, is_frozen)
        with outside_all_models():
            if mode not in formulas:
                formulas[mode] = model.as_formula(session.simulation.sites, frozen_norms=is_frozen)
            return formulas[mode](inputs, session.new_run())

    def convert(self) -> Program:
        self._catch_up(self.model)
        if self._session:
            self._session.require_rounded(self._session.weights_with_gradients)
        conversion = Conversion(
            self, self._signature, self._dataset, self._recent_calls, self._extra_inputs, self._has_its_example
        )
        return conversion.program()


def _on_cpu(tensor: Tensor, widened: Collection[torch.dtype], copies: bool) -> Tensor:
    plain = tensor.detach().to("cpu", torch.float32 if tensor.dtype in widened else tensor.dtype, copy=copies)
    return nn.Parameter(plain, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else plain
