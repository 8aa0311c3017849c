"""Which techniques may run."""

import dataclasses
from dataclasses import dataclass

from xnnquant.errors import ConfigError


@dataclass(frozen=True)
class Recovery:
    """Switches for accuracy recovery. None is automatic, True forces and False forbids.

    Attributes:
        equalize: Even out channel ranges between neighbouring layers.
        smooth: Rescale channels from calibration statistics. Only `quantize` has the data for it.
        correct_bias: Cancel the mean error of weight rounding, and absorb high biases.
        optimize_rounding: Search for clipping, and compensate rounding errors. Automatic for 4-bit weights.
        check_ranges: Return to float an operator whose range wipes out an operand, and warn of a poor result.
        rotate: Rotate a transformer's residual stream, where that is exact. Automatic for 4-bit weights per channel.
    """

    equalize: bool | None = None
    smooth: bool | None = None
    correct_bias: bool | None = None
    optimize_rounding: bool | None = None
    check_ranges: bool | None = None
    rotate: bool | None = None

    def __post_init__(self) -> None:
        for name, switch in dataclasses.asdict(self).items():
            if switch is not None and not isinstance(switch, bool):
                raise ConfigError(f"Recovery({name}={switch!r}) is unknown. Use None, True or False.")
