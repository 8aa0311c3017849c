"""`quantize_pretrained`: from a model's name and a folder of pictures or texts to the files that an app needs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xnnquant import progress
from xnnquant.api.options import task_settings
from xnnquant.api.quantizing import quantize
from xnnquant.api.results import QuantizedModel
from xnnquant.api.tuning import check_limit, tuned
from xnnquant.config.precisions import Processor
from xnnquant.config.recovery import Recovery
from xnnquant.deploy.program import Program
from xnnquant.deploy.report.accuracy import AccuracyReport
from xnnquant.deploy.tuning.gate import Gate
from xnnquant.engine.search.sizes import check_max_bytes
from xnnquant.errors import CalibrationError, ConfigError, FileFormatError
from xnnquant.files import PathLike
from xnnquant.graph.tracing import exclusively
from xnnquant.hub.data.examples import Example
from xnnquant.hub.folder import TOKENIZER_FILE, check_folder, write_folder
from xnnquant.hub.pretrained import marking
from xnnquant.hub.pretrained.checkpoints import identify
from xnnquant.hub.pretrained.model import Pretrained
from xnnquant.hub.pretrained.opening import open_pretrained
from xnnquant.hub.pretrained.sentences import BUILT_IN, NOTE_ON_THE_BUILT_IN
from xnnquant.hub.samples import shuffled
from xnnquant.quantizer import XNNPACKQuantizer, quantizer_of

_SET_ASIDE = 48  # of the calibration samples, for the report
_FEWEST_TO_SET_ASIDE = 2 * _SET_ASIDE
_MOST_CHOOSING = 1000  # each trial runs them all, and they are kept in memory
_FEWEST_LABELLED = 4  # two for each part, so that each has a neighbour
_LABELS = "Put the samples into a subfolder for each class, or give a table with a column 'label'."
_NO_LABELS = f"The validation samples have no labels, so the program is only compared with the model. {_LABELS}"


class QuantizedPretrained(QuantizedModel):
    """A `QuantizedModel` that is saved with its tokenizer and its labels."""

    def __init__(self, program: Program, accuracy: AccuracyReport | None, companions: Mapping[str, bytes]) -> None:
        super().__init__(program, accuracy=accuracy)
        self._companions = companions

    def save(self, path: PathLike, **options: Any) -> None:
        """Write the `.pte` and the files beside it, all or none, and make their folder. The options are `to_pte`'s."""
        folder = Path(path).parent
        if Path(path).name in self._companions:
            raise FileFormatError(f"{path} is the name of a file that goes beside the program. End it in .pte.")
        check_folder(folder, writes_a_tokenizer=TOKENIZER_FILE in self._companions)
        beside: dict[PathLike, bytes] = {folder / name: content for name, content in self._companions.items()}
        write_folder(folder, beside | self._files(path, options))


@exclusively
def quantize_pretrained(
    model: Any,
    calibration: Any = None,
    *,
    validation: Any = None,
    max_drop: float | None = None,
    frames: bool = False,
    size: int | tuple[int, int] | None = None,
    context: int | None = None,
    processor: Any = None,
    min_sqnr: float | None = None,
    max_bytes: int | None = None,
    quantizer: XNNPACKQuantizer | None = None,
    recovery: Recovery | None = None,
    target: Processor | None = None,
) -> QuantizedModel:
    """Quantize a model of timm, transformers or sentence-transformers on pictures or texts.

    The report's notes say what the app does before and after the call. `save` writes `tokenizer.json` and
    `labels.txt` beside the program, where the model has those.

    Args:
        model: A Hugging Face name, a folder, or a loaded model, which is not changed.
        calibration: A folder, a file or a list of pictures or texts. A text model can do with built-in sentences.
        validation: More in the same forms. With labels, the report opens with the accuracy on them.
        max_drop: Find the fastest program whose accuracy is at most so many points below the float model's.
        frames: The program takes a camera's uint8 frame, as [height, width, 3], and normalizes it itself.
        size: The picture's side, or its width and height. By default the model's own.
        context: The most tokens of a text. By default the model's own, up to 512.
        processor: The tokenizer or the image processor, if none is stored with the model.
        min_sqnr, max_bytes: As in `tune`.

    The other arguments are those of `quantize`.

    Raises:
        ConfigError: If no quantized program is within `max_drop`.
    """
    settings = task_settings(quantizer, recovery, target)
    check_limit("max_drop", max_drop)
    check_limit("min_sqnr", min_sqnr)
    check_max_bytes(max_bytes)
    if max_drop is not None and validation is None:
        raise ConfigError(f"A limit on the drop in accuracy needs labelled validation samples. {_LABELS}")
    with progress.stage("Loading the model"):
        data = {"The calibration": calibration, "The validation": validation}
        pretrained, (fitted, held_out) = open_pretrained(
            identify(model), data, frames=frames, size=size, context=context, processor=processor
        )
    notes = list(pretrained.usage)
    labelled = marking.with_class_numbers(held_out, pretrained)
    if max_drop is not None:
        require_labels(pretrained, labelled)
    if held_out and not labelled and marking.has_a_metric(pretrained.kind):
        notes.append(_NO_LABELS)
    if not fitted and pretrained.kind.takes_text:
        fitted = BUILT_IN
        notes.append(NOTE_ON_THE_BUILT_IN)
    elif not held_out:
        fitted, held_out = _with_some_set_aside(fitted)
    with progress.stage("Reading the samples"):
        samples = pretrained.samples(fitted) if fitted else None

    gate = None
    if max_drop is not None:
        choosing, held_out = ([], labelled) if max_bytes else _halves(labelled)
        gate = _gate(pretrained, max_drop, choosing, held_out)
        if choosing:
            notes.append(f"The search chose on {len(choosing)} validation samples, and the figures are of the others.")
    marked = marking.labelled_samples(labelled, pretrained) if labelled and not gate else None

    arguments = pretrained.module, pretrained.example(), samples
    options = {
        "dynamic_shapes": pretrained.dynamic_shapes,
        "validation": pretrained.samples(held_out) if held_out else None,
    }
    if gate or min_sqnr is not None or max_bytes is not None:
        objective: Any = "speed" if gate and max_bytes is None else "size"
        result = tuned(
            *arguments, settings, min_sqnr=min_sqnr, max_bytes=max_bytes, gate=gate, objective=objective, **options
        )
    else:
        result = quantize(*arguments, quantizer=quantizer_of(settings), **options)
    result._program.notes[:0] = notes
    accuracy = marked.report(result) if marked else result._accuracy
    return QuantizedPretrained(result._program, accuracy, pretrained.files())


def _with_some_set_aside(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """To calibrate on, and to report on. The engine holds out too few to show whether the answers agree."""
    if len(examples) < _FEWEST_TO_SET_ASIDE:
        return examples, []
    mixed = shuffled(examples)
    return mixed[_SET_ASIDE:], mixed[:_SET_ASIDE]


def require_labels(pretrained: Pretrained, labelled: Sequence[Example]) -> None:
    """For a limit on the drop in accuracy."""
    if not marking.has_a_metric(pretrained.kind):
        raise ConfigError(
            f"Labels give no accuracy for {pretrained.kind.value}, so there is no drop to limit. Set a least SQNR."
        )
    if len(labelled) < _FEWEST_LABELLED:
        raise CalibrationError(
            f"A limit on the drop in accuracy needs labelled samples, and there are {len(labelled)}. {_LABELS} A few "
            "hundred are enough."
        )


def _halves(labelled: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """To choose on, and to report on."""
    mixed = shuffled(labelled)
    count = min(len(mixed) // 2, _MOST_CHOOSING)
    return mixed[:count], mixed[count:]


def _gate(pretrained: Pretrained, max_drop: float, choosing: list[Example], reported: list[Example]) -> Gate:
    chosen_on = marking.labelled_samples(choosing, pretrained, are_kept=True) if choosing else None
    return Gate(max_drop, chosen_on, marking.labelled_samples(reported, pretrained))
