"""What the results of all tasks have in common."""

from typing import Any

from xnnquant.api.results import Deployable
from xnnquant.backend.lowering import Lowered
from xnnquant.graph import scratch
from xnnquant.graph.tracing import takes_turns


class TaskResult(Deployable):
    """It lowers with its large tensors in files. Its `_runner` is the loaded program, which is made on use."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: item for name, item in vars(self).items() if name != "_runner"}

    @takes_turns
    def _accepted(self, **options: Any) -> Lowered:
        with scratch.in_use():
            return super()._accepted(**options)
