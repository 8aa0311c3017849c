"""Small stand-ins for the delegates' large data, so that ExecuTorch never holds a whole program's weights.

Each partition's data is set aside as soon as it is serialized, and `segments.py` streams it into the finished program.
A stand-in starts with the data's hash, so equal data is still stored once. It is shorter by a multiple of any usual
alignment, so all that follows it stays aligned when the data takes its place.
"""

import contextlib
import hashlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from xnnquant.graph import scratch

_ALIGNMENT = 1 << 16
_LEAST_BYTES = 4 * _ALIGNMENT
_HASH_BYTES = hashlib.sha256().digest_size


class SetAside:
    """The data that has stand-ins. Where graphs keep their weights on disk, so does this."""

    def __init__(self) -> None:
        self._by_hash: dict[bytes, Tensor] = {}

    def add(self, content: bytes) -> bytes:
        """Returns the stand-in."""
        digest = hashlib.sha256(content).digest()
        if digest not in self._by_hash:
            self._by_hash[digest] = scratch.stored(torch.frombuffer(bytearray(content), dtype=torch.uint8))
        return digest.ljust(_ALIGNMENT + len(content) % _ALIGNMENT, b"\0")

    def take(self, content: memoryview) -> memoryview:
        """The data that this stands for, which is then forgotten. Anything else stands for itself."""
        found = self._by_hash.pop(bytes(content[:_HASH_BYTES]), None)
        return content if found is None else found.numpy().data


_current: ContextVar[SetAside | None] = ContextVar("xnnquant.set_aside", default=None)


@contextlib.contextmanager
def setting_aside(segment_alignment: int) -> Iterator[SetAside]:
    """For one program, whose segments will have this alignment."""
    set_aside = SetAside()
    token = _current.set(None if _ALIGNMENT % segment_alignment else set_aside)
    try:
        yield set_aside
    finally:
        _current.reset(token)


def stand_in_for(content: bytes) -> bytes:
    """Small data stands for itself, and so does all data outside `setting_aside`."""
    set_aside = _current.get()
    return content if set_aside is None or len(content) < _LEAST_BYTES else set_aside.add(content)
