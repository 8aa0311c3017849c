"""Which techniques may run."""

import dataclasses
from dataclasses import dataclass

from xnnquant.errors import ConfigError


@dataclass(frozen=True)
class Recovery:
    """Switches for the accuracy techniques. True forces one, and False forbids it. With None, it stays if the whole
    model gains on held-out samples, and loses little on shifted copies of them. No switch turns a safety check off.

    Attributes:
        equalize: Even out the weights' channel ranges between neighbouring layers.
        smooth: Rescale channels from the statistics of the activations, as in SmoothQuant.
        correct_bias: Cancel the mean error of each layer.
        optimize_rounding: Search for clipping, and compensate rounding errors, as in GPTQ.
        check_ranges: Choose each static range by its effect on the output.
        rotate: Rotate a transformer's residual stream, and mix other inputs of linears with a Hadamard transform. Both
            are tried for 4-bit weights per channel. Mixing is also tried for int8, in a model that takes pictures.
        mix_precisions: Search for the precisions that xnnquant chooses. Otherwise convs are static, linears dynamic.
    """

    equalize: bool | None = None
    smooth: bool | None = None
    correct_bias: bool | None = None
    optimize_rounding: bool | None = None
    check_ranges: bool | None = None
    rotate: bool | None = None
    mix_precisions: bool | None = None

    def __post_init__(self) -> None:
        for name, switch in dataclasses.asdict(self).items():
            if switch is not None and not isinstance(switch, bool):
                raise ConfigError(f"Recovery({name}={switch!r}) is unknown. Use None, True or False.")


PLAIN_ROUNDING = Recovery(*[False] * len(dataclasses.fields(Recovery)))


def checked_recovery(recovery: object) -> Recovery | None:
    if recovery is not None and not isinstance(recovery, Recovery):
        raise ConfigError(f"recovery={recovery!r} is not a Recovery. Pass one such as Recovery(smooth=False).")
    return recovery
