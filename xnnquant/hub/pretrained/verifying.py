"""Any program beside the pretrained model that it stands for, on pictures or texts."""

from pathlib import Path
from typing import Any

import torch

from xnnquant import progress
from xnnquant.api.tuning import check_limit
from xnnquant.api.verifying import read_program, verified
from xnnquant.capture.exporting import FORWARD
from xnnquant.deploy.report.report import Report
from xnnquant.errors import CalibrationError, ProgramError, warn
from xnnquant.hub.pretrained import marking
from xnnquant.hub.pretrained.checkpoints import Checkpoint, identify
from xnnquant.hub.pretrained.opening import open_pretrained
from xnnquant.hub.pretrained.quantizing import require_labels
from xnnquant.hub.pretrained.sentences import BUILT_IN, NOTE_ON_THE_BUILT_IN
from xnnquant.hub.pretrained.text_models import TextModel
from xnnquant.runtime.summary import MethodSpec, TensorSpec, method_specs


def verify_pretrained(
    program: Path,
    model: Any,
    samples: Any,
    form: dict[str, Any],
    *,
    max_drop: float | None = None,
    method: str = FORWARD,
    **options: Any,
) -> Report:
    """`form` may have `frames`, `size` and `context`. What it lacks, the program's inputs show."""
    check_limit("max_drop", max_drop)
    spec = method_specs(read_program(program)[0]).get(method)
    with progress.stage("Loading the model"):
        checkpoint = identify(model)
        if samples is None and not checkpoint.kind.takes_text:
            raise CalibrationError("The program must be compared on real pictures. Name a folder of them as samples.")
        shown = _form_of(spec, checkpoint) if spec else {}  # verification names the methods that there are
        pretrained, (examples,) = open_pretrained(checkpoint, {"The samples": samples}, **shown | form)
    if isinstance(pretrained, TextModel) and spec:
        pretrained.pads_to_the_context = not spec.inputs[0].is_variable  # type: ignore[union-attr]
    try:
        labelled = marking.with_class_numbers(examples, pretrained)
    except CalibrationError as error:  # the folder for calibration need not be sorted by class
        if max_drop is not None:
            raise
        warn(f"The accuracy was not measured. {error}")
        labelled = []
    if max_drop is not None:
        require_labels(pretrained, labelled)
    marked = marking.labelled_samples(labelled, pretrained) if labelled else None
    inputs = pretrained.samples(examples or BUILT_IN)
    report = verified(program, pretrained.module, inputs, method=method, labelled=marked, **options)
    if not examples:
        report.notes.append(NOTE_ON_THE_BUILT_IN)
    if max_drop is not None and report.accuracy and report.accuracy.drop > max_drop:
        raise ProgramError(f"The program loses more than {max_drop:g} points. {' '.join(str(report.accuracy).split())}")
    return report


def _form_of(spec: MethodSpec, checkpoint: Checkpoint) -> dict[str, Any]:
    first = spec.inputs[0] if spec.inputs else None
    if isinstance(first, TensorSpec) and len(spec.inputs) == (2 if checkpoint.kind.takes_text else 1):
        sizes = first.sizes
        if checkpoint.kind.takes_text and len(sizes) == 2:
            return {"context": sizes[1]}
        if not checkpoint.kind.takes_text and first.dtype == torch.uint8 and len(sizes) == 3:
            return {"frames": True, "size": (sizes[1], sizes[0])}
        if not checkpoint.kind.takes_text and len(sizes) == 4:
            return {"size": (sizes[3], sizes[2])}
    wanted = "ids and a mask" if checkpoint.kind.takes_text else "one picture"
    raise ProgramError(
        f"The program is {spec}, and that of {checkpoint.kind.value} takes {wanted}. Name the model that it was made "
        "from, or that model's .pt2."
    )
