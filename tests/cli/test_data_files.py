"""However the calibration data was saved, it gives the same samples, or a message that names the cause."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.kit import exported
from xnnquant import FileFormatError
from xnnquant.capture.signature import Signature
from xnnquant.cli.data_files import read_calibration

DATA, MASK, LABELS = torch.arange(72.0).view(6, 3, 4), torch.arange(18).view(6, 3), torch.arange(6)
X, WORDS = DATA.numpy(), list("abcdef")


class Masked(nn.Module):
    def forward(self, x, mask=None):
        return x + 1 if mask is None else x * mask[..., None]


@pytest.fixture(scope="module")
def read():
    signatures = {count: Signature.of(exported(Masked(), (DATA[:2], MASK[:2])[:count])) for count in (1, 2)}

    def samples(folder, suffix, content, inputs=1):
        path = folder / f"data.{suffix}"
        if suffix == "npz":
            np.savez(path, **content) if isinstance(content, dict) else np.savez(path, *content)
        else:
            np.save(path, content) if suffix == "npy" else torch.save(content, path)
        signature = signatures[inputs]
        return read_calibration(path, signature, signature.by_name([DATA[:2], MASK[:2]][:inputs]))

    return samples


ONE_INPUT = {
    "npy": ("npy", X),
    "big-endian doubles": ("npy", np.asfortranarray(X.astype(">f8"))),
    "unnamed": ("npz", [X]),
    "unnamed, with labels": ("npz", [LABELS.numpy(), X]),
    "an array for each sample": ("npz", list(X)),
    "text labels": ("npz", {"x": X, "names": np.array(WORDS), "notes": np.array([{}])}),
    "another name": ("npz", {"images": X, "labels": LABELS.numpy(), "count": 6}),
    "list of rows": ("pt", list(DATA)),
    "list of batches": ("pt", list(DATA.split(4))),
    "list of arrays": ("pt", list(X)),
    "dataset": ("pt", list(zip(DATA, WORDS, strict=True))),
    "data and labels": ("pt", (DATA, LABELS)),
    "records": ("pt", [{"x": row, "label": 1} for row in DATA]),
    "dict of lists": ("pt", {"x": DATA.tolist(), "names": WORDS, "meta": {"version": 1}}),
}
TWO_INPUTS = {
    "unnamed": ("npz", [X, MASK.int().numpy()]),
    "columns and labels": ("pt", (DATA, MASK, LABELS)),
    "list of calls": ("pt", list(zip(DATA.split(1), MASK.split(1), strict=True))),
}


@pytest.mark.parametrize("name", ONE_INPUT)
def test_one_input(read, tmp_path, name):
    torch.testing.assert_close(read(tmp_path, *ONE_INPUT[name]), [{"x": x} for x in DATA.split(2)], rtol=0, atol=0)


@pytest.mark.parametrize("name", TWO_INPUTS)
def test_two_inputs(read, tmp_path, name):
    expected = [{"x": x, "mask": mask} for x, mask in zip(DATA.split(2), MASK.split(2), strict=True)]
    torch.testing.assert_close(read(tmp_path, *TWO_INPUTS[name], inputs=2), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("suffix", "content", "inputs", "message"),
    [
        ("npz", {"train": X, "test": X}, 1, "several arrays.*'train', 'test'"),
        ("npz", [X, X], 1, "several arrays"),
        ("npz", {"x": X, "labels": MASK.numpy()}, 2, "no array named 'mask'.*'labels'"),
        ("npz", [MASK.numpy(), X], 2, "no array named 'x'"),
        ("npy", X.astype("uint8"), 1, "uint8.*after any scaling"),
        ("npy", np.array(WORDS), 1, "holds text"),
    ],
)
def test_what_is_ambiguous_is_named(read, tmp_path, suffix, content, inputs, message):
    with pytest.raises(FileFormatError, match=message):
        read(tmp_path, suffix, content, inputs)
