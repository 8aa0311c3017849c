"""`QuantizationState`: the one submodule that `prepare_qat` adds to its copy of the model, and its checkpoints."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from xnnquant import migrations
from xnnquant.annotation.observers.fake_quant import FakeQuant, PassThroughFakeQuant
from xnnquant.annotation.planning.annotation import Placement
from xnnquant.errors import FileFormatError
from xnnquant.graph import attributes
from xnnquant.qat.scoping import own_modules
from xnnquant.qat.start import Start

PLAIN_VERSION = 13  # of a checkpoint without a start. A version with one is even.
_START = "start."
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_ELEMENTS = 64
_JUMP = 0.7  # of a weight's size. Two independent draws are 1.4 apart, and a step of training far less.


class QuantizationState(nn.Module):
    """Its keys in the model's `state_dict` are layer names, which outlast changes to the graph."""

    version: Tensor
    frozen_norms: Tensor  # one flag for each batch norm module, and a last one for those inside a graph
    steps: Tensor | None  # only with a start: how many training calls there have been

    def __init__(self, training: Any) -> None:
        """`training` is the `Training` that this is the state of."""
        super().__init__()
        self.owner, model = training, training.model
        self.training, self.norms = model.training, _norms(model)
        frozen, device = [model.training and not norm.training for norm in self.norms], attributes.device_of(model)
        self.register_buffer("version", torch.tensor(1, device=device))
        self.register_buffer("steps", None)
        self.register_buffer("frozen_norms", torch.tensor([*frozen, False], dtype=torch.uint8, device=device))

    def forward(self, tensor: Any) -> Any:
        """For code outside the model that chains its children."""
        return tensor

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        """It follows the model to a device, but not to a dtype: in 16 bits a moving average would stand still."""
        return super()._apply(
            lambda each: new if (new := fn(each)).dtype == each.dtype else each.to(new.device), recurse
        )

    def fake_quants(self) -> dict[str, Any]:
        return {each.name: each for each in self.children() if isinstance(each, FakeQuant)}

    def adopt(self, placement: Placement, *, keeps_ranges: bool) -> None:
        """Take these fake quantizers. One that has a namesake here goes on with its very tensors, for the optimizer."""
        known, device = self.fake_quants(), attributes.device_of(self.owner.model)
        self._modules.clear()
        for fake_quant in placement.fake_quants():
            if not isinstance(fake_quant, PassThroughFakeQuant):
                fake_quant.to(device).train(self.training)
                if _has_same_form(fake_quant, old := known.get(fake_quant.name)):
                    for tensors in ("_parameters", "_buffers", "_modules") if keeps_ranges else ["_parameters"]:
                        getattr(fake_quant, tensors).update(getattr(old, tensors))
                if old and not keeps_ranges and self.owner.start:  # the user's switches
                    fake_quant.enable_observer(bool(old.observer_enabled))
                    fake_quant.enable_fake_quant(bool(old.fake_quant_enabled))
                self.add_module(fake_quant.name.replace(".", "-"), fake_quant)
        form = self.owner.deployment.version
        self.version.fill_(migrations.version_of(form, has_start=bool(self.owner.start)))
        if (self.steps is None) == bool(self.owner.start):
            self.steps = torch.zeros((), device=device) if self.owner.start else None
        self._follow_norms()

    def _follow_norms(self) -> None:
        norms, flags = _norms(self.owner.model), self.frozen_norms.tolist()
        if len(norms) != len(self.norms):
            known = dict(zip(self.norms, flags, strict=False))
            self.frozen_norms = self.frozen_norms.new_tensor(
                [*(known.get(norm, flags[-1]) for norm in norms), flags[-1]]
            )
        self.norms = norms

    def train(self, mode: bool = True) -> Self:
        self.refreeze()
        return super().train(mode)

    def freeze_norms(self) -> None:
        self.frozen_norms.fill_(1)
        self.refreeze()

    def refreeze(self) -> None:
        for norm, is_frozen in zip(self.norms, self.frozen_norms.tolist() if self.norms else (), strict=False):
            if is_frozen and norm.training:
                norm.eval()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if start := self.owner.start:
            destination.update({f"{prefix}{_START}{key}": tensor for key, tensor in start.state_dict().items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        begin = prefix + _START
        saved = {key.removeprefix(begin): tensor for key, tensor in state_dict.items() if key.startswith(begin)}
        if f"{prefix}version" in state_dict:
            version = round(float(state_dict[f"{prefix}version"]))
            form = migrations.form_of(version)
            start = _start_of(version, saved)
            self.owner.restart(start, form, has_clipped_weights=migrations.has_clipped_weights(version))
            migrations.upgrade_checkpoint(version, state_dict, prefix, self)
        own = {key: tensor for key, tensor in state_dict.items() if not key.startswith(begin)}
        super()._load_from_state_dict(own, prefix, *args, **kwargs)
        self.owner.watch.note_a_load(is_checkpoint=f"{prefix}version" in state_dict)
        self.refreeze()


def _norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in own_modules(model) if isinstance(module, _NORMS)]


def _has_same_form(new: FakeQuant, old: FakeQuant | None) -> bool:
    sizes = [getattr(each and each.log_gain, "shape", None) for each in (new, old)]
    return type(new) is type(old) and sizes[0] == sizes[1] and hasattr(new, "slack") == hasattr(old, "slack")


def _start_of(version: int, saved: Mapping[str, Tensor]) -> Start | None:
    try:
        return Start.from_state_dict(saved) if version % 2 == 0 else None
    except (KeyError, ValueError) as error:
        raise FileFormatError(
            f"This QAT checkpoint has version {version}, and its keys under 'xnnquant.{_START}' are missing or "
            "damaged. Save and load the whole state_dict."
        ) from error


class Watch:
    """Tells weights that have trained from weights that were replaced, which the ranges no longer suit.

    It keeps a few elements of each parameter, as they were at first and at the last look.
    """

    def __init__(self, model: nn.Module, state: QuantizationState, quantized: Collection[str]) -> None:
        self._model, self._state, self._was_loaded = model, state, False
        names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
        self._is_quantized = torch.tensor([name in quantized for name in names], dtype=torch.bool)
        self._first = self._last = self._elements()
        self._steps = float(state.steps or 0)

    def _elements(self) -> Tensor:
        found = (each.detach().reshape(-1) for _, each in self._model.named_parameters(remove_duplicate=False))
        rows = [each[:: len(each) // _ELEMENTS + 1].float() for each in found]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True).cpu() if rows else torch.zeros(0, 1)

    @property
    def has_trained(self) -> bool:
        return bool(self._state.steps) or not self._elements().equal(self._first)

    def count_a_step(self) -> None:
        if self._state.steps is not None:
            self._steps = float(self._state.steps.add_(1))

    def note_a_load(self, *, is_checkpoint: bool) -> None:
        """A checkpoint brings the ranges for its weights. Other weights are looked at before their first use."""
        self._was_loaded = not is_checkpoint
        if is_checkpoint:
            self._last, self._steps = self._elements(), float(self._state.steps or 0)

    def finds_other_weights(self, has_outgrown_its_ranges: Callable[[], bool]) -> bool:
        """Since the last look. That function decides on a small change, which may have trained on this start."""
        has_start, was_loaded, self._was_loaded = self._state.steps is not None, self._was_loaded, False
        if not has_start and not was_loaded:
            return False
        before, self._last = self._last, self._elements()
        steps, self._steps = self._steps, float(self._state.steps or 0)
        # Other steps come with an average of a model in training, and so do its ranges.
        if steps != self._steps or not len(self._is_quantized) == len(before) == len(self._last):
            return False
        old, new = before[self._is_quantized], self._last[self._is_quantized]
        changes = ((new - old).norm(dim=1) / new.norm(dim=1).maximum(old.norm(dim=1))).nan_to_num(0)
        is_first_change = before.equal(self._first) and not before.equal(self._last)
        if (changes > _JUMP).any() or (has_start and was_loaded and is_first_change and changes.any()):
            return True
        # Before any step, it was loaded into a submodule, or written to.
        return has_start and (was_loaded or (is_first_change and not steps)) and has_outgrown_its_ranges()
