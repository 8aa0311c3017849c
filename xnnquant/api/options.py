"""From the arguments of a public function to what its run needs."""

from collections.abc import Iterable
from typing import Any

from xnnquant.capture.exporting import Captured
from xnnquant.capture.samples import read_samples
from xnnquant.config.recovery import Recovery
from xnnquant.config.selectors import Selectors
from xnnquant.config.settings import Settings
from xnnquant.errors import CalibrationError, ConfigError, warn
from xnnquant.program.scored import Scored
from xnnquant.ptq.calibrator import blaming_the_sample
from xnnquant.quantizer import XNNPACKQuantizer, settings_of

_HOOKS = ("transform_for_annotation", "annotate", "validate", "prepare_obs_or_fq_callback")


def checked_settings(quantizer: object, recovery: object, *, trains: bool = False) -> Settings:
    if quantizer is not None and not isinstance(quantizer, XNNPACKQuantizer):
        kind = type(quantizer)
        raise ConfigError(
            f"The quantizer must be xnnquant's XNNPACKQuantizer, and this is a {kind.__module__}.{kind.__name__}. "
            "To compose quantizers, use torchao's prepare_pt2e."
        )
    if recovery is not None and not isinstance(recovery, Recovery):
        raise ConfigError(f"recovery={recovery!r} is not a Recovery. Pass one such as Recovery(smooth=False).")
    if quantizer is None:
        return Settings(Selectors(is_automatic=True), recovery=recovery or Recovery())
    for hook in _HOOKS if trains else ():
        if getattr(type(quantizer), hook) is not getattr(XNNPACKQuantizer, hook):
            warn(
                f"{type(quantizer).__name__} overrides {hook}, which this flow does not call. "
                "Use torchao's prepare_qat_pt2e if that matters."
            )
    return settings_of(quantizer, recovery or Recovery())


def scored_on(method: Captured, validation: Iterable[Any] | None) -> Scored | None:
    if validation is None:
        return None
    try:
        with blaming_the_sample(method.graph, earlier_calls=0):
            return Scored.of(method, read_samples(validation, method.signature, method.masks))
    except CalibrationError as error:
        raise CalibrationError(
            str(error).replace("Calibration", "Validation").replace("calibration", "validation")
        ) from None
