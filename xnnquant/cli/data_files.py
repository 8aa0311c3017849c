"""Calibration files as people save them, read into samples for the model. Reading one runs no code."""

import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from xnnquant.capture.signature import Signature, TensorInput, Variable, described
from xnnquant.errors import FileFormatError, closest, summary

MOST_BYTES = 8 << 30  # unpacked
MOST_ARRAYS = 4096
_UNNAMED = re.compile(r"arr_\d+")  # as `np.savez` names its positional arguments
# What a pickled NumPy array is made of. None of it can run the file's code.
_NUMPY_TYPES: list[Any] = [np.ndarray, np.dtype, np.empty(0).__reduce__()[0], np.int64().__reduce__()[0]]
_NUMPY_TYPES += [type(np.dtype(code)) for code in "?bBhHiIlLqQefdSU"]

Column = list[Tensor]  # all that a file has for one input: one array, or several that follow each other


def read_calibration(path: Path, signature: Signature, example: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Keyword samples for the model."""
    specs = [spec for spec in signature.inputs if isinstance(spec, TensorInput)]
    try:
        entries = _entries(_load(path), specs)
    except FileFormatError:
        raise
    except OSError as error:
        raise FileFormatError(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:
        raise FileFormatError(f"{path} is damaged, or holds more than plain arrays. {summary(error, 120)}") from error
    columns = _assign(path, entries, specs)
    batches = {spec.name: _batches(path, column, spec) for spec, column in zip(specs, columns, strict=True)}
    if len(counts := {len(each) for each in batches.values()}) > 1:
        raise FileFormatError(f"The arrays in {path} differ in their numbers of samples. Give each input as many.")
    pairs = list(zip(signature.inputs, signature.flatten((), example), strict=True))
    return [
        signature.by_name(
            [batches[spec.name][index] if isinstance(spec, TensorInput) else fixed for spec, fixed in pairs]
        )
        for index in range(min(counts, default=0))
    ]


def _load(path: Path) -> Any:
    size, count = path.stat().st_size, 0
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size, count = sum(entry.file_size for entry in archive.infolist()), len(archive.infolist())
    if size > MOST_BYTES or count > MOST_ARRAYS:
        raise FileFormatError(
            f"{path} is beyond the limit for a calibration file: {MOST_BYTES >> 30} GB unpacked, in {MOST_ARRAYS} "
            "arrays. A few hundred samples are enough."
        )
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz"):
        with path.open("rb") as file:
            found = np.load(file, allow_pickle=False)
            return found if isinstance(found, np.ndarray) else {name: _member(found, name) for name in found.files}
    if suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    if suffix in (".pt", ".pth"):
        with torch.serialization.safe_globals(_NUMPY_TYPES):
            return torch.load(path, map_location="cpu", weights_only=True)
    raise FileFormatError(
        f"{path} is not a kind of calibration file that xnnquant reads. Use .npy, .npz, .safetensors or .pt."
    )


def _member(archive: Any, name: str) -> Any:
    try:
        return archive[name]
    except ValueError:  # Python objects, such as labels, which only unpickling could read
        return None


def _entries(content: Any, specs: Sequence[TensorInput]) -> dict[str, Column | None]:
    """The file's columns by name, with None for what is not numbers."""
    if isinstance(content, list | tuple) and content:
        if all(isinstance(each, Mapping) for each in content):  # a record for each sample
            content = {key: [each.get(key) for each in content] for key in content[0]}
        elif all(isinstance(each, list | tuple) and any(map(_is_array, each)) for each in content):
            content = {f"arr_{index}": list(column) for index, column in enumerate(zip(*content, strict=True))}
        elif len(content) <= len(specs) + 1 and not _are_samples(_column(content), specs):  # the inputs, and labels
            content = {f"arr_{index}": each for index, each in enumerate(content)}
    named = content if isinstance(content, Mapping) else {"arr_0": content}
    return {str(name): _column(each) for name, each in named.items()}


def _is_array(item: object) -> bool:
    return isinstance(item, Tensor | np.ndarray)


def _column(content: Any) -> Column | None:
    """A list holds samples or batches, unless its items are plain numbers."""
    is_listed = isinstance(content, list | tuple) and not all(isinstance(each, int | float) for each in content)
    column = []
    for item in content if is_listed else [content]:
        if not isinstance(item, Tensor):
            if (item := np.asarray(item)).dtype.kind not in "biufc":
                return None
            item = torch.from_numpy(item.astype(item.dtype.newbyteorder("="), copy=False))
        column.append(item.detach())
    return column


def _are_samples(column: Column | None, specs: Sequence[TensorInput]) -> bool:
    return len(specs) == 1 and _fits(column, specs[0])


def _fits(column: Column | None, spec: TensorInput) -> bool:
    """By shape and by kind of number. Labels rarely have both of an input's."""

    def fits(array: Tensor) -> bool:
        whole = torch.empty(_whole_shape(array, spec), dtype=spec.dtype, device="meta")
        return spec.admits(whole, first_dim=1) and array.is_floating_point() == spec.dtype.is_floating_point

    return bool(column) and all(map(fits, column or ()))


def _whole_shape(array: Tensor, spec: TensorInput) -> tuple[int, ...]:
    """The shape of one call's input, but for its batch size, from a stack of those or from a single row."""
    extra = array.dim() - len(spec.sizes)
    return array.shape[1:] if extra == 1 else (1, *array.shape) if extra == -1 else array.shape


def _assign(path: Path, entries: Mapping[str, Column | None], specs: Sequence[TensorInput]) -> list[Column]:
    """Each input's column: by its name, or else wherever only one reading is possible."""
    arrays = {name: column for name, column in entries.items() if column is not None}
    if all(spec.name in arrays for spec in specs):
        return [arrays[spec.name] for spec in specs]
    unnamed = [column for name, column in arrays.items() if _UNNAMED.fullmatch(name)]
    if len(specs) > 1:
        if len(unnamed) in (len(specs), len(specs) + 1) and all(map(_fits, unnamed, specs)):
            return unnamed[: len(specs)]
    elif specs[0].name not in entries:
        fitting = {name: column for name, column in arrays.items() if _fits(column, specs[0])}
        if len(fitting) == 1 or len(entries) == len(arrays) == 1:
            return [*(fitting or arrays).values()]
        if fitting and len(unnamed) == len(entries) and all(_is_one_sample(each, specs[0]) for each in unnamed):
            return [[array for column in unnamed for array in column]]
        if fitting:
            raise FileFormatError(
                f"{path} has several arrays that would fit the input {specs[0].name!r}: "
                f"{', '.join(map(repr, list(fitting)[:5]))}. Save the right one under that name, or alone."
            )
    raise FileFormatError(_missing(path, entries, next(spec for spec in specs if spec.name not in arrays)))


def _is_one_sample(column: Column, spec: TensorInput) -> bool:
    is_one = len(column) == 1 and (column[0].dim() < len(spec.sizes) or column[0].shape[:1] in ((1,), spec.sizes[:1]))
    return is_one and _fits(column, spec)


def _missing(path: Path, entries: Mapping[str, Column | None], spec: TensorInput) -> str:
    arrays = {name: column for name, column in entries.items() if column}
    if spec.name in entries or not arrays:
        return (
            f"{path} holds text, or more than plain arrays, where the input {spec.name!r} needs {spec}. Save numbers."
        )
    nearest = closest(spec.name, arrays)
    found = ", ".join(f"{name!r} is {described(column[0])}" for name, column in arrays.items() if repr(name) in nearest)
    return (
        f"{path} has no array named {spec.name!r}, an input of {spec}. Of its closest, {found}. Save one by that name."
    )


def _batches(path: Path, column: Column, spec: TensorInput) -> Sequence[Tensor]:
    """Samples get the same batches whether they were saved one by one or as one array."""
    if any(array.is_floating_point() != spec.dtype.is_floating_point for array in column):
        raise FileFormatError(
            f"{path} has {column[0].dtype} for the input {spec.name!r}, which is {spec.dtype}. Save the data as the "
            "model gets it, after any scaling."
        )
    # NumPy's default widths are rarely the model's.
    column = [(array[None] if array.dim() < max(len(spec.sizes), 1) else array).to(spec.dtype) for array in column]
    batch = spec.sizes[0] if spec.sizes else 1
    if all(array.dim() == len(spec.sizes) + 1 for array in column):  # whole inputs, stacked
        return [each for array in column for each in array]
    if isinstance(batch, Variable):
        if len(column) > 1 and any(len(array) > 1 for array in column):  # each may be a sequence
            return column
        batch = batch.factor * max(batch.low, 1) + batch.offset
    if len(column) > 1 and len({array.shape[1:] for array in column}) == 1:
        column = [torch.cat(column)]
    return [each for array in column if len(array) for each in array.split(batch)]
