"""A module that takes the place of one of the user's."""

from typing import Any

from torch import nn


class StandIn(nn.Module):
    """Answers for the float module's attributes, such as a config or a class count, which other code may read."""

    _float: nn.Module

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        vars(self)["_float"] = original  # not as a submodule, so that it stays out of the state_dict

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            return getattr(self._float, name)
