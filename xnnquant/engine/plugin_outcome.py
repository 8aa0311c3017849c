"""What `convert_pt2e` has done in the plugin flow, kept with the converted graph until a report is asked for."""

from dataclasses import dataclass, field
from typing import Any

from torch.fx import GraphModule

from xnnquant.engine.calibration.dataset import Dataset
from xnnquant.engine.calibration.gains import Gain

_MOST_SCORED = 32  # a rule of thumb, which bounds the memory that a converted graph holds
OUTCOME = "xnnquant.outcome"  # a key of the converted graph's `meta`


@dataclass(eq=False, repr=False)
class Outcome:
    """It holds samples, so a pickle has None in its place.

    Attributes:
        in_float: The graph without any rounding, under the names that its layers have in the converted one.
        dataset: The samples that the prepared graph has kept.
        is_restored: Whether the result comes from a checkpoint, which has no record of its layers or techniques.
    """

    in_float: GraphModule
    dataset: Dataset
    gains: list[Gain] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_restored: bool = False

    def keep_only_samples_to_score(self) -> None:
        """The held-out ones first, and fitted ones only where those are few."""
        dataset = self.dataset
        unseen = dataset.unseen[:_MOST_SCORED]
        others = dict.fromkeys([*dataset.covered, *reversed(dataset.fitted)])
        fitted = list(others)[: _MOST_SCORED - len(unseen)]
        self.dataset = Dataset(fitted=fitted[::-1], scored=unseen)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, _: dict[int, Any]) -> "Outcome":
        """Export and lowering copy a graph's `meta` many times, and nothing changes this."""
        return self
