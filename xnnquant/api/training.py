"""`prepare_qat`, and what a loop does to a prepared model: freezing, syncing and converting it."""

from typing import Any

from torch import nn
from torch.fx import GraphModule

from xnnquant.api.options import checked_settings
from xnnquant.api.results import QuantizedModel
from xnnquant.capture.exporting import Model
from xnnquant.config.recovery import Recovery
from xnnquant.errors import ModelError
from xnnquant.graph.tracing import takes_turns
from xnnquant.observers.distributed import merge_statistics
from xnnquant.observers.fake_quant import ActivationFakeQuant, FakeQuant
from xnnquant.ptq.prepared import PreparedModel
from xnnquant.qat.model import QATModel
from xnnquant.quantizer import XNNPACKQuantizer
from xnnquant.recovery.moments import InputMoments, sum_over_ranks
from xnnquant.training.modes import freeze_shielded_norms


@takes_turns
def prepare_qat(
    model: Model,
    example_inputs: Any,
    quantizer: XNNPACKQuantizer | None = None,
    *,
    dynamic_shapes: Any = None,
    recovery: Recovery | None = None,
) -> nn.Module:
    """A copy of the model that fake-quantizes while it trains. The arguments are those of `prepare`."""
    return QATModel(model, example_inputs, checked_settings(quantizer, recovery, trains=True), dynamic_shapes)


@takes_turns
def convert(prepared: nn.Module) -> QuantizedModel:
    """Check the observed ranges and quantize. `prepared` stays usable, to calibrate or train further."""
    found = _unwrapped(prepared)
    if not isinstance(found, PreparedModel | QATModel):
        raise ModelError(
            f"Expected what xnnquant.prepare or prepare_qat returned, and got a {type(prepared).__name__}. "
            "A graph from prepare_pt2e goes to torchao's convert_pt2e."
        )
    return QuantizedModel(found._convert())


def _unwrapped(prepared: object) -> object:
    is_wrapper = isinstance(prepared, nn.parallel.DistributedDataParallel | nn.DataParallel)
    return prepared.module if is_wrapper else prepared  # type: ignore[attr-defined]


def _prepared_parts(prepared: object) -> list[nn.Module]:
    modules = list(prepared.modules()) if isinstance(prepared, nn.Module) else []
    if not any(isinstance(module, FakeQuant | PreparedModel | QATModel) for module in modules):
        raise ModelError(f"This {type(prepared).__name__} has no observers of xnnquant's. Pass the prepared model.")
    return modules


def freeze_observers(prepared: nn.Module) -> None:
    """Stop ranges from moving, learned ones too. Fake quantization goes on."""
    for module in _prepared_parts(prepared):
        if hasattr(module, "disable_observer"):
            module.disable_observer()  # type: ignore[operator]


def freeze_batch_norm(prepared: nn.Module) -> None:
    """Let every batch norm use its running statistics from now on, in training too."""
    for module in _prepared_parts(prepared):
        if isinstance(module, QATModel):
            module._freeze_norms()
        elif isinstance(module, GraphModule):
            freeze_shielded_norms(module)


def sync_observers(prepared: nn.Module) -> None:
    """Merge the statistics of all ranks after sharded calibration. Every rank must call it."""
    modules = _prepared_parts(prepared)
    merge_statistics([module for module in modules if isinstance(module, ActivationFakeQuant)])
    sum_over_ranks([module for module in modules if isinstance(module, InputMoments)])
