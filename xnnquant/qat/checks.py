"""What a model in training is held to: its copy to the caller's model, and its program to what was trained."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor, nn

from xnnquant.backend.targets import Call
from xnnquant.calibration.dataset import Dataset
from xnnquant.capture.exporting import FORWARD, is_exported
from xnnquant.capture.reference import Outputs, Reference
from xnnquant.errors import ModelError
from xnnquant.graph import attributes
from xnnquant.graph.closeness import least_sqnr
from xnnquant.graph.torch_private import shares_storage
from xnnquant.program.truth import Truth, ask_the_model, require_faithful_export
from xnnquant.qat.deployed import Deployed

# Rounding is chaotic, so a right program may be as far from the trained model as that is from float.
_CLOSE_DB, _BEYOND_CHAOS_DB = 20.0, 6.0

Answers = Sequence[Outputs | None]


def truth_of(model: nn.Module, deployed: Deployed, dataset: Dataset) -> Truth:
    """What a float model answers. It raises if the export, before any rewrite, does not."""
    reference = Reference(deployed.exported if is_exported(model) else model, is_private=True)
    reference.fit_to(deployed.captured.signature, Call(FORWARD, deployed.captured.example))
    truth = ask_the_model(reference, {FORWARD: deployed.captured}, dataset)
    exported = dataclasses.replace(deployed.captured, graph=deployed.exported)
    require_faithful_export(truth, reference, {FORWARD: exported})
    return truth


def require_true_copy(original: nn.Module, deployed: Deployed) -> None:
    """`deployed` comes from a copy of the caller's model, before any training."""
    read = [
        attributes.fetch(deployed.exported, node.target) for node in deployed.exported.graph.find_nodes(op="get_attr")
    ]
    for name, parameter in original.named_parameters():
        if any(isinstance(each, Tensor) and shares_storage(each, parameter) for each in read):
            raise ModelError(
                f"A copy of the model still uses the original's {name!r}, so that one would train. Something that "
                "copy.deepcopy does not follow refers to it, such as a weak reference or a class attribute. Reach it "
                "through self."
            )
    if attributes.device_of(original).type == "cpu":  # the export runs there
        truth_of(original, deployed, Dataset())


def untrained_fault(in_float: Answers, trained: Answers, deployed: Answers) -> str | None:
    """Why the converted graph is not the prepared model in eval mode, if it is not."""
    rounding = max(least_sqnr(in_float, trained), least_sqnr(in_float, deployed))
    if (found := least_sqnr(trained, deployed)) < min(_CLOSE_DB, rounding - _BEYOND_CHAOS_DB):
        return (
            f"The program is not what was trained: it has {found:.1f} dB against the prepared model in eval mode. "
            "Something changes that model's result which export does not see, such as a wrapper that was put around "
            "forward after prepare_qat. Make it a part of the model, or remove it."
        )
    return None
