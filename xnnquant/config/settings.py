"""All that decides how a model is quantized, frozen when the call starts."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torchao.quantization.pt2e.quantizer import Quantizer

from xnnquant.config.precisions import PHONE, Processor
from xnnquant.config.recovery import Recovery
from xnnquant.config.selectors import Config, Selectors


@dataclass(frozen=True)
class Settings:
    selectors: Selectors
    strict: bool = False
    recovery: Recovery = field(default_factory=Recovery)
    # A private copy of the user's quantizer, whose hooks the own flow calls.
    quantizer: Quantizer | None = field(default=None, compare=False)
    target: Processor = PHONE
    user_lowers: bool = False  # with ExecuTorch's own partitioner, as in the plugin flow
    mixes_int8_inputs: bool = False  # for a task whose accuracy is worth the time of Hadamard transforms at 8 bits too

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An earlier release's pickle has other fields, and keeps the quantizer as `subclass`."""
        later_fields = {"target": PHONE, "user_lowers": False, "mixes_int8_inputs": False}
        state = {"quantizer": state.get("subclass"), **later_fields, **state}
        vars(self).update({each.name: state[each.name] for each in dataclasses.fields(self)})

    def with_selectors(self, **changes: object) -> "Settings":
        return dataclasses.replace(self, selectors=dataclasses.replace(self.selectors, **changes))  # type: ignore[arg-type]

    def with_names(self, configs: Mapping[str, Config]) -> "Settings":
        """These selectors count as set last."""
        kept = {name: config for name, config in self.selectors.module_names.items() if name not in configs}
        return self.with_selectors(module_names=kept | dict(configs))

    def with_recovery(self, **switches: bool | None) -> "Settings":
        return dataclasses.replace(self, recovery=dataclasses.replace(self.recovery, **switches))

    def without_rescaling(self) -> "Settings":
        """For a graph that has been through that step of the engine."""
        return self.with_recovery(rotate=False, equalize=False, smooth=False)
