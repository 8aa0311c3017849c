"""From the arguments of a public function to what its run needs."""

import dataclasses

import torch

from xnnquant.config.precisions import checked_target
from xnnquant.config.recovery import Recovery, checked_recovery
from xnnquant.config.selectors import Selectors
from xnnquant.config.settings import Settings
from xnnquant.errors import ConfigError, summary, warn
from xnnquant.quantizer import XNNPACKQuantizer, settings_of

_HOOKS = ("transform_for_annotation", "annotate", "validate", "prepare_obs_or_fq_callback")


def checked_settings(quantizer: object, recovery: object, target: object = None, *, trains: bool = False) -> Settings:
    """Where `recovery` or `target` is None, the quantizer's counts."""
    if quantizer is not None and not isinstance(quantizer, XNNPACKQuantizer):
        kind = type(quantizer)
        raise ConfigError(
            f"The quantizer must be xnnquant's XNNPACKQuantizer, and this is a {kind.__module__}.{kind.__name__}. "
            "To compose quantizers, use torchao's prepare_pt2e."
        )
    switches = checked_recovery(recovery)
    if quantizer is None:
        settings = Settings(Selectors(is_automatic=True), recovery=switches or Recovery())
    else:
        settings = settings_of(quantizer, switches)
        if trains:
            _warn_of_uncalled_hooks(type(quantizer))
    return settings if target is None else dataclasses.replace(settings, target=checked_target(target))


def _warn_of_uncalled_hooks(kind: type[XNNPACKQuantizer]) -> None:
    for hook in _HOOKS:
        if getattr(kind, hook) is not getattr(XNNPACKQuantizer, hook):
            warn(
                f"{kind.__name__} overrides {hook}, which this flow does not call. "
                "Use torchao's prepare_qat_pt2e if that matters."
            )


def task_settings(quantizer: object, recovery: object, target: object = None) -> Settings:
    """Unless a quantizer that has selectors has a global config too, xnnquant chooses for all other layers."""
    settings = checked_settings(quantizer, recovery, target)
    selectors = settings.selectors
    has_selectors = selectors.module_names or selectors.module_types or selectors.operator_types or selectors.filter_fn
    return settings.with_selectors(is_automatic=True) if selectors.global_config is None and has_selectors else settings


def checked_device(device: object) -> torch.device:
    try:
        found = torch.device("cpu" if device is None else device)  # type: ignore[call-overload]
        torch.ones(1, dtype=torch.float64, device=found).item()
    except Exception as error:  # torch raises an AssertionError where it was built without the device
        raise ConfigError(
            f"device={device!r} cannot be used here. Name one such as 'cuda', or leave it out. {summary(error, 200)}"
        ) from error
    return found
