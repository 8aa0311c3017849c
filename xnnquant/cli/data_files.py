"""Calibration files: one array for each input, with samples along the first axis. Reading one runs no code."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from xnnquant.capture.signature import Signature, TensorInput, Variable
from xnnquant.errors import FileFormatError, closest, summary

MOST_BYTES = 8 << 30  # unpacked
MOST_ARRAYS = 4096


def _read_arrays(path: Path) -> Any:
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
    if suffix == ".npz":
        with np.load(path, allow_pickle=False) as arrays:
            return {name: torch.from_numpy(arrays[name]) for name in arrays.files}
    if suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    if suffix in (".pt", ".pth"):
        return torch.load(path, map_location="cpu", weights_only=True)
    raise FileFormatError(
        f"{path} is not a kind of calibration file that xnnquant reads. Use .npz, .safetensors or .pt."
    )


def read_calibration(path: Path, signature: Signature, example: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Keyword samples for the model. They are views of the file's arrays."""
    specs = {spec.name: spec for spec in signature.inputs if isinstance(spec, TensorInput)}
    try:
        arrays = _read_arrays(path)
    except FileFormatError:
        raise
    except OSError as error:
        raise FileFormatError(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:
        raise FileFormatError(f"{path} is damaged, or holds more than plain arrays. {summary(error, 120)}") from error
    if isinstance(arrays, Tensor) and len(specs) == 1:
        arrays = dict.fromkeys(specs, arrays)
    if not isinstance(arrays, dict):
        raise FileFormatError(f"{path} must hold a dict of tensors, named {', '.join(specs)}.")
    columns = {name: _batches(path, arrays, name, spec) for name, spec in specs.items()}
    if len(counts := {len(batches) for batches in columns.values()}) > 1:
        raise FileFormatError(f"The arrays in {path} differ in their numbers of samples. Give each input as many.")
    fixed, samples = signature.flatten((), example), []
    for index in range(min(counts, default=0)):
        flat = [
            columns[s.name][index] if isinstance(s, TensorInput) else leaf
            for s, leaf in zip(signature.inputs, fixed, strict=True)
        ]
        samples.append(signature.by_name(flat))
    return samples


def _batches(path: Path, arrays: dict[Any, Any], name: str, spec: TensorInput) -> tuple[Tensor, ...]:
    if name not in arrays:
        raise FileFormatError(
            f"{path} has no array named {name!r}, an input. Its closest are {closest(name, map(str, arrays))}."
        )
    array = arrays[name]
    if not isinstance(array, Tensor) or not array.dim():
        raise FileFormatError(f"{name!r} in {path} must be one array, with samples along its first axis.")
    if array.is_floating_point() == spec.dtype.is_floating_point:  # NumPy's default widths are rarely the model's
        array = array.to(spec.dtype)
    if array.dim() == len(spec.sizes) + 1:  # whole inputs, stacked
        return array.unbind()
    batch = spec.sizes[0] if spec.sizes else 1
    return (
        array.split(batch.factor * max(batch.low, 1) + batch.offset if isinstance(batch, Variable) else batch)
        if len(array)
        else ()
    )
