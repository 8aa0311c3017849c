"""Telling a sample's labels from inputs that the example lacks, such as an optional mask, by asking the model."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from xnnquant.capture import samples
from xnnquant.capture.exporting import FORWARD, Captured
from xnnquant.capture.reference import Outputs, Reference
from xnnquant.capture.signature import Flat, Signature, content_key, split_call
from xnnquant.errors import CalibrationError
from xnnquant.graph.closeness import first_difference, paired
from xnnquant.graph.torch_private import pytree

Extras = Mapping[int | str, Any]  # by position or keyword


def read_samples(data: Any, method: Captured, reference: Reference) -> Iterator[tuple[int, Flat]]:
    """Each checked call, with the place of its sample in the data."""
    checked = screened(samples.as_iterable(data), method.signature, reference)
    return samples.read_samples(checked, method.signature, method.masks)


def screened(data: Iterable[Any], signature: Signature, reference: Reference) -> Iterator[Any]:
    """The same samples. An extra item may be dropped if `forward` refuses it, answers with a loss, or ignores it."""
    labels, ignored = set[object](), set[object]()
    for number, sample in enumerate(data):
        args, kwargs, extras = samples.split_labels(signature, *split_call(sample))
        for group in _groups_of(extras, reference):
            if (keys := tuple(group)) in labels or (
                content := (keys, content_key(pytree.tree_leaves(group)))
            ) in ignored:
                continue
            more = [item for key, item in group.items() if isinstance(key, int)]
            with_them = (*args, *more), kwargs | {key: item for key, item in group.items() if isinstance(key, str)}
            if (is_input := changes_the_answer(reference, (args, kwargs), with_them)) is None:
                labels.add(keys)
            elif is_input:
                what = "one more item" if isinstance(keys[0], int) else " and ".join(map(repr, keys))
                raise CalibrationError(
                    f"Calibration sample {number} has {what}, which the example inputs lack, and which changes what "
                    "forward returns. If it is an input, such as a mask, add it to the example inputs. If it is a "
                    "label, leave it out of the samples."
                )
            ignored.add(content)
        yield sample


def _groups_of(extras: Extras, reference: Reference) -> list[Extras]:
    """Each item alone, and then all that `forward` names, since two may work only together. No tensor is a flag."""
    parameters = inspect.signature(reference.model.forward).parameters if extras else {}
    known: dict[int | str, Any] = dict([*enumerate(parameters.values()), *parameters.items()])
    kept = {
        key: item
        for key, item in extras.items()
        if not (key in known and isinstance(known[key].default, bool) and isinstance(item, Tensor))
    }
    named = {key: item for key, item in kept.items() if key in known}
    return [{key: item} for key, item in kept.items()] + [named] * (len(named) > 1)


def changes_the_answer(reference: Reference, call: tuple[Any, Any], with_extras: tuple[Any, Any]) -> bool | None:
    """Each call is args and kwargs. None for labels: `forward` refuses them, or its answer is a loss."""
    with_them = _answer(reference, *with_extras)
    if not with_them or not (without := _answer(reference, *call)) or _has_a_loss(with_them, without):
        return None
    return any(all(first_difference([each], [other], reference.same_db) for other in with_them) for each in without)


def _answer(reference: Reference, args: Any, kwargs: Any) -> Outputs | None:
    with reference.running():
        try:
            return [each for each in reference.call(FORWARD, args, kwargs) if isinstance(each, Tensor)]
        except Exception:  # the model's own code may raise anything
            return None


def _has_a_loss(outputs: Outputs, usual: Outputs) -> bool:
    """One more float scalar, or in place of the scores one number for each of their rows, with none below zero."""
    before, after = (sum(each.dim() == 0 and each.is_floating_point() for each in side) for side in (usual, outputs))
    scores, losses = usual[0], outputs[0]
    is_per_row = not paired(scores, losses) and losses.dim() < scores.dim() and bool((losses >= 0).all())
    return after > before or is_per_row
