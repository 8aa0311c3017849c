"""Give no static range to a branch that calibration never takes, nor to what follows it.

The samples show nothing of its values, so a range that fits them could ruin those.
"""

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.planner import plan_again, runs_static
from xnnquant.engine.calibration import runner
from xnnquant.engine.calibration.dataset import Dataset, Sample
from xnnquant.errors import CalibrationError, warn
from xnnquant.graph import marks
from xnnquant.graph.control_flow import enter_branch
from xnnquant.graph.layers import Layer
from xnnquant.graph.nodes import calls_to, is_size


def apply(module: GraphModule, dataset: Dataset, *, is_strict: bool) -> None:
    samples = [*dataset.fitted, *dataset.covered]  # which the ranges come from
    unknown = _untaken(module, samples) if samples else set()
    if not unknown:
        return
    for node in module.graph.nodes:
        if not is_size(node) and not unknown.isdisjoint(node.all_input_nodes):
            unknown.add(node)
            node.meta[marks.NO_RANGE] = "it depends on a branch that calibration has not taken"
    static_layers = [node for node in sorted(unknown) if Layer.of(node) and runs_static(node)]
    plan_again(module)
    if static_layers:
        message = (
            f"{static_layers[0].meta[marks.DECISION].name!r} depends on a branch of a torch.cond that too few "
            "calibration samples take to give it ranges. That branch and all after it have to be dynamic or float, "
            "which is slower. Calibrate on several samples for each branch."
        )
        if is_strict:
            raise CalibrationError(message)
        warn(message)


def _untaken(module: GraphModule, samples: Sequence[Sample]) -> set[Node]:
    """The nodes that enter those branches."""
    untaken = set(calls_to(module, enter_branch))

    def note(enter: Node, entered: Any) -> None:
        is_taken = entered[0]
        if is_taken:
            untaken.discard(enter)

    if untaken:
        runner.run(module, samples, note, watched=set(untaken))
    return untaken
