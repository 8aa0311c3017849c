"""For a script in the plugin flow: a safer `prepare_pt2e`, steps to run before it, and a report after conversion."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule
from torchao.quantization.pt2e import quantize_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer

from xnnquant.annotation.modes import training_nodes
from xnnquant.annotation.rewrites import fold_norms, normalize
from xnnquant.annotation.rewrites.misfolds import prevent_misfolds
from xnnquant.annotation.rewrites.movement import unify_movement
from xnnquant.annotation.rewrites.regions import inline_regions
from xnnquant.deploy.report.converted import converted_report
from xnnquant.deploy.report.report import Report
from xnnquant.engine.algorithms import equalization
from xnnquant.engine.plugin_outcome import OUTCOME
from xnnquant.errors import ConfigError, ModelError
from xnnquant.graph.constants import fold_constants
from xnnquant.graph.editing import tidy
from xnnquant.graph.tracing import exclusively
from xnnquant.quantizer import editable_copy


@exclusively
def prepare_pt2e(model: GraphModule, quantizer: Quantizer) -> GraphModule:
    """torchao's function of this name, for any quantizer, with batch norm folded only where the result stays the same.

    torchao's also folds a norm into a layer whose result has a second reader, or whose weight has a second use. Of two
    norms in a row, it drops the second.
    """
    for graph in model.modules():
        if isinstance(graph, GraphModule):
            prevent_misfolds(graph)
    return quantize_pt2e.prepare_pt2e(model, quantizer)


@exclusively
def report(converted: GraphModule, validation: Iterable[Any] | None = None) -> Report:
    """What `convert_pt2e` did: the techniques that it kept, the accuracy against float, and the worst layers.

    Nothing is lowered, so the `Report` has no program and no timings.

    Args:
        converted: What `convert_pt2e` returned in this process, or a deep copy of it.
        validation: Samples to measure the accuracy on. By default it is those that conversion has held out.
    """
    outcome = converted.meta.get(OUTCOME) if isinstance(converted, GraphModule) else None
    if outcome is None:
        raise ModelError(
            f"This {type(converted).__name__} has no record of a conversion by xnnquant. Pass what convert_pt2e "
            "returned for an XNNPACKQuantizer that quantizes something, before any pickling. A result of quantize "
            "has its own .report, and xnnquant.verify measures a program."
        )
    return converted_report(converted, outcome, validation)


@exclusively
def fold_batch_norm(graph: GraphModule | ExportedProgram) -> GraphModule:
    """A copy with batch norm folded wherever that is safe, and written as a multiply and an add elsewhere."""
    module = editable_copy(graph)
    inline_regions(module)
    if any("batch_norm" in str(node.target) for node in training_nodes(module)):
        raise ModelError("A batch norm in training mode cannot be folded. Call model.eval() before exporting.")
    normalize(module)
    fold_norms(module)
    fold_constants(module)
    tidy(module)
    return module


@exclusively
def equalize(
    graph: GraphModule | ExportedProgram, pairs: Sequence[tuple[str, str]] | None = None, *, threshold: float = 1e-4
) -> GraphModule:
    """A copy with batch norm folded and channel ranges evened out between layers. Its float result is the same.

    Args:
        pairs: The names of the layers to equalize. By default, all that the graph allows.
        threshold: Stop when no weight changes by more than this share in a round.
    """
    if not isinstance(threshold, int | float) or not threshold > 0:
        raise ConfigError(f"threshold={threshold!r} must be a positive number, such as 1e-4.")
    module = fold_batch_norm(graph)
    unify_movement(module)
    groups = equalization.equalizable_groups(module) if pairs is None else equalization.named_groups(module, pairs)
    equalization.equalize_groups(module, groups, threshold)
    tidy(module)
    return module
