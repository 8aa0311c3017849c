"""Telling a sample's labels from inputs that the example lacks, such as an optional mask, by asking the model."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from xnnquant.capture import samples
from xnnquant.capture.exporting import FORWARD, Captured
from xnnquant.capture.reference import Outputs, Reference
from xnnquant.capture.signature import Flat, Signature, content_key, split_call
from xnnquant.errors import CalibrationError
from xnnquant.graph.closeness import first_difference
from xnnquant.graph.torch_private import pytree


def read_samples(data: Any, method: Captured, reference: Reference) -> Iterator[tuple[int, Flat]]:
    """Each checked call, with the place of its sample in the data."""
    checked = screened(samples.as_iterable(data), method.signature, reference)
    return samples.read_samples(checked, method.signature, method.masks)


def screened(data: Iterable[Any], signature: Signature, reference: Reference) -> Iterator[Any]:
    """The same samples. An extra item may be dropped if `forward` refuses it, answers with a loss, or ignores it."""
    labels, ignored = set[object](), set[object]()
    for number, sample in enumerate(data):
        args, kwargs, extras = samples.split_labels(signature, *split_call(sample))
        for key, item in extras.items():
            if key in labels or (content := (key, content_key(pytree.tree_leaves(item)))) in ignored:
                continue
            whole = (args, kwargs | {key: item}) if isinstance(key, str) else ((*args, item), kwargs)
            with_it = _answer(reference, *whole)
            without = with_it and _answer(reference, args, kwargs)
            if not with_it or not without or len(with_it) != len(without) or _is_loss(with_it[0], without[0]):
                labels.add(key)
            elif first_difference(without, with_it, reference.same_db):
                raise CalibrationError(
                    f"Calibration sample {number} has {repr(key) if isinstance(key, str) else 'one more item'}, which "
                    "the example inputs lack, and which changes what forward returns. If it is an input, such as a "
                    "mask, add it to the example inputs. If it is a label, leave it out of the samples."
                )
            ignored.add(content)
        yield sample


def _answer(reference: Reference, args: Any, kwargs: Any) -> Outputs | None:
    with reference.running():
        try:
            return reference.call(FORWARD, args, kwargs)
        except Exception:  # the model's own code may raise anything
            return None


def _is_loss(output: object, usual: object) -> bool:
    return isinstance(output, Tensor) and isinstance(usual, Tensor) and output.dim() == 0 < usual.dim()
